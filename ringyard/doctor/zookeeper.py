"""Judge what the nodes of ZooKeeper answered."""

from collections.abc import Iterator, Sequence

from ringyard.doctor.asking import ZooKeeperNode
from ringyard.doctor.findings import Finding, fine, problem, warning

_SUBJECT = "ZooKeeper"


def judge_zookeeper(nodes: Sequence[ZooKeeperNode]) -> Iterator[Finding]:
    yield from map(_node, nodes)
    modes = [node.mode for node in nodes]
    if len(nodes) > 1 and ("standalone" in modes or modes.count("leader") > 1):
        detail = "these nodes are not one ensemble, so replicas would keep separate ledgers"
        yield problem(_SUBJECT, detail, "List every node as `server.N` in each zoo.cfg.")
    elif modes == ["standalone"]:
        yield warning(_SUBJECT, "one node holds the only copy of the ledger", "Run three for real work.")
    elif len(nodes) == 1 and all(modes):
        yield warning(_SUBJECT, "--store names one node of an ensemble", "List them all, joined by commas.")
    elif len(nodes) % 2 == 0 and all(modes) and "observer" not in modes:
        yield warning(_SUBJECT, f"{len(nodes)} nodes survive no more losses than {len(nodes) - 1}", "Run 3 or 5.")


def _node(node: ZooKeeperNode) -> Finding:
    subject = f"{_SUBJECT} {node.address}"
    if node.mode:
        return fine(subject, node.mode)
    if node.failure:
        return problem(subject, node.failure, "Check --store, and that the node runs and its port is open.")
    if "not currently serving" in node.said:
        return problem(subject, "it is outside a quorum", "Start the other nodes, and check each one's `myid`.")
    detail = f"it takes connections, but does not give its state: {node.said or 'no answer'}"
    return warning(subject, detail, "That is right for a TLS-only port; otherwise check the port, and allow `srvr`.")
