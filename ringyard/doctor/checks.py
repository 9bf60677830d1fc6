"""The doctor's checks on what replicas and ZooKeeper answered. No I/O."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum

from yarl import URL

from ringyard.client.transport import NOT_HTTP, UNTRUSTED
from ringyard.doctor.asking import SAMPLE, Visit, ZooKeeperVisit
from ringyard.doctor.tenants import tenant_warnings
from ringyard.server.settings import is_loopback


class Level(StrEnum):
    OK = "ok"
    WARNING = "warning"
    PROBLEM = "problem"


@dataclass(frozen=True)
class Finding:
    level: Level
    subject: str
    detail: str
    remedy: str = ""


def fine(subject: str, detail: str) -> Finding:
    return Finding(Level.OK, subject, detail)


def warning(subject: str, detail: str, remedy: str) -> Finding:
    return Finding(Level.WARNING, subject, detail, remedy)


def problem(subject: str, detail: str, remedy: str) -> Finding:
    return Finding(Level.PROBLEM, subject, detail, remedy)


_CLOCK_SECONDS = 10
_REPLACE = "Set it again, or delete it. Until then, the requests that depend on it are held back."
_RECENT_SECONDS = 60
_REMEDIES = {
    "request": "Stop its work and release it; `ringyard audit --repair` then frees its room.",
    "group": "Run `ringyard audit --repair`.",
    "profile": "Forget it; it is learned anew.",
}
_EMBEDDED = "the embedded store"


def judge_replicas(visits: Sequence[Visit], has_token: bool) -> Iterator[Finding]:
    for visit in visits:
        yield _reach(visit, has_token)
        yield from _placement_context(visit, has_token)
    if serving := [visit for visit in visits if visit.cluster.status == 200]:
        yield from _ring(serving, only_url=len(visits) == 1)
        yield from _hosts(serving[0])
        yield from _rules(serving[0])
        yield from (warning(*each) for each in tenant_warnings(serving[0].tenants.items))
        yield from _controllers(serving[0])
        yield from _unreadable(serving[0])
        yield from _misplaced(serving[0])
        yield from _history(serving[0])


def _reach(visit: Visit, has_token: bool) -> Finding:
    url, cluster = visit.url, visit.cluster
    if visit.health.failure:
        return problem(url, visit.health.failure, _remedy_for_silence(visit))
    if not visit.is_replica:
        return problem(url, f"this is no Ringyard replica ({visit.health.detail})", "Check the port in RINGYARD_URL.")
    if visit.readiness.status != 200:
        return problem(url, visit.readiness.detail, _remedy_for_unready(visit.readiness.detail))
    if cluster.status == 401:
        remedy = "Check RINGYARD_TOKEN" if has_token else "Set RINGYARD_TOKEN"
        return problem(url, cluster.detail, f"{remedy}; `ringyard token create` makes one.")
    if cluster.status == 403 and has_token:
        return warning(url, cluster.detail, "Use a reader's token to check the cluster too.")
    if cluster.status == 403:
        return problem(url, cluster.detail, "Start the replica with --tokens, or name this host in --allowed-host.")
    if cluster.status != 200:
        if _EMBEDDED in cluster.detail:
            return problem(url, cluster.detail, _remedy_for_unready(cluster.detail))
        return problem(url, cluster.detail, "Check that each replica reaches the others at their --advertise URLs.")
    return fine(url, "ready")


def _remedy_for_unready(detail: str) -> str:
    if _EMBEDDED in detail:
        return "Free space on its disk, or check its file there with `ringyard doctor --store sqlite:FOLDER`."
    return "Run `ringyard doctor --store URL` on the replica's machine."


def _remedy_for_silence(visit: Visit) -> str:
    failure, secure = visit.health.failure, visit.url.startswith("https:")
    if UNTRUSTED in failure:
        return "Check RINGYARD_CA, and that the certificate names the URL's host."
    if secure and failure.startswith("TLS failed"):
        return "If the replica has no --tls-cert, write http://."
    if not secure and failure == NOT_HTTP:
        return "If the replica has --tls-cert, write https://. ZooKeeper's port is no URL for clients."
    return "Check --url or RINGYARD_URL, or start a cluster with `ringyard up`."


def _placement_context(visit: Visit, has_token: bool) -> Iterator[Finding]:
    if not visit.is_replica:
        return
    if abs(ahead := visit.health.clock_ahead_seconds) > _CLOCK_SECONDS:
        detail = f"its clock is {abs(ahead):.0f} s {'ahead of' if ahead > 0 else 'behind'} this machine's"
        yield warning(visit.url, detail, "Run NTP on both: the cluster's time follows most replicas' clocks.")
    if _is_local(visit.url):
        return
    if has_token and visit.url.startswith("http:"):
        yield warning(visit.url, "the token crosses the network in the clear", "Serve HTTPS, with --tls-cert.")
    if not has_token and visit.cluster.status == 200:
        yield warning(visit.url, "anyone who reaches it can change everything", "Start the replicas with --tokens.")


def _ring(visits: Sequence[Visit], only_url: bool) -> Iterator[Finding]:
    rings = [{(each["name"], each["url"]) for each in visit.cluster.document["replicas"]} for visit in visits]
    if strangers := [visit.url for visit, ring in zip(visits, rings, strict=True) if not ring & rings[0]]:
        detail = f"{visits[0].url} and {strangers[0]} are in different clusters"
        yield problem("ring", detail, "Give every replica the same --store, its root included.")
    elif len(rings[0]) == 1:
        yield warning("ring", "one replica: nothing is placed while it is down", "Run three for real work.")
    else:
        yield fine("ring", f"{len(rings[0])} replicas; {visits[0].cluster.document['coordinator']} coordinates")
    local = sorted(name for name, url in rings[0] if _is_local(url))
    if 0 < len(local) < len(rings[0]):
        detail = f"{', '.join(local)} can be reached only from the same machine"
        yield warning("ring", detail, "Give each replica an --advertise URL that the others reach.")
    if only_url and not _is_local(visits[0].url) and len(rings[0]) > 1 and visits[0].url in dict(rings[0]).values():
        yield warning("RINGYARD_URL", "names one replica only", "List them all, joined by commas, to fail over.")


def _hosts(visit: Visit) -> Iterator[Finding]:
    hosts = visit.hosts.items
    if visit.hosts.status != 200:
        yield problem("hosts", visit.hosts.detail, "Look at the replicas' logs.")
        return
    if not hosts:
        yield warning("hosts", "there are none, so nothing fits", "Add some with `ringyard import FILE`.")
        return
    scope = f"of the first {SAMPLE:,}, " if visit.hosts.document.get("next") else ""
    states = Counter(host["state"] for host in hosts)
    detail = scope + ", ".join(f"{count:,} {state}" for state, count in states.most_common())
    if states["lost"]:
        yield warning("hosts", detail, "`ringyard hosts --state lost` lists those whose agents fell silent.")
    elif not states["ready"]:
        yield warning("hosts", detail, "None takes work; `ringyard uncordon HOST` opens one.")
    else:
        yield fine("hosts", detail)
    for resource in ("cpu", "memory"):
        if bare := [host["name"] for host in hosts if not host["capacity"].get(resource)]:
            detail = f"{scope}{len(bare):,} with no {resource}, such as {bare[0]}"
            yield warning("hosts", detail, "`ringyard import FILE --dry-run` shows how each column is read.")


def _rules(visit: Visit) -> Iterator[Finding]:
    pages = {"policy": visit.policies, "probe": visit.probes, "tenant": visit.tenants, "profile": visit.profiles}
    for kind, page in pages.items():
        for name, cause in page.document.get("unreadable", {}).items():
            yield problem(f"{kind} {name}", cause, _REPLACE)
    for policy in visit.policies.items:
        if (status := policy.get("status") or {}).get("state") == "broken":
            yield problem(f"policy {policy['name']}", status["detail"], _REPLACE)
        elif status.get("state") == "closed":
            detail = f"the gate is closed: {status.get('detail', 'its rule is false')}"
            yield warning(f"policy {policy['name']}", detail, "`ringyard readings` shows what it reads.")
    for probe in visit.probes.items:
        if (status := probe.get("status") or {}).get("state") == "failed":
            detail = f"fails: {status.get('error')}"
            yield warning(f"probe {probe['name']}", detail, "Its reading is missing until it works again.")


def _controllers(visit: Visit) -> Iterator[Finding]:
    health = visit.failures.document
    for replica in health.get("replicas", ()):
        for name, status in replica["controllers"].items():
            if status["last_error"]:
                ago = max(health["at"] - status["failed_at"], 0)
                counts = f"restarts: {status['restarts']:,}; items passed over: {status['item_failures']:,}"
                detail = f"failed {ago:,.0f} s ago with {status['last_error']} ({counts})"
                judge = problem if ago < _RECENT_SECONDS else warning
                yield judge(f"controller {name} on {replica['name']}", detail, "That replica's log has the traceback.")


def _unreadable(visit: Visit) -> Iterator[Finding]:
    records = (record for replica in visit.failures.document.get("replicas", ()) for record in replica["unreadable"])
    for (kind, name), detail in {(each["kind"], each["name"]): each["detail"] for each in records}.items():
        yield problem(f"{kind} {name}", detail, _REMEDIES.get(kind, "Describe it again, or delete it."))


def _history(visit: Visit) -> Iterator[Finding]:
    health = visit.failures.document
    statuses = {replica["name"]: replica.get("history") for replica in health.get("replicas", ())}
    if not (kept := [status for status in statuses.values() if status]):
        return
    lag, error = max((status["lag_seconds"], status["error"]) for status in kept)
    if off := [name for name, status in statuses.items() if not status]:
        yield problem("history", f"it is off on {', '.join(off)}", "Give every replica the same --history.")
    elif error:
        detail = f"its database cannot be written, and is {lag:,.0f} s behind: {error}"
        yield problem("history", detail, "Placement goes on. Mend it soon, and the history catches up without a gap.")
    elif lag > _RECENT_SECONDS:
        yield warning("history", f"it is {lag:,.0f} s behind", "Check that its database answers, and its load.")
    elif found_at := max(status["last_gap_at"] for status in kept):
        detail = f"a gap was found {max(health['at'] - found_at, 0):,.0f} s ago"
        yield warning("history", detail, "`ringyard history` says when and why.")
    else:
        yield fine("history", f"{lag:,.0f} s behind")


def _misplaced(visit: Visit) -> Iterator[Finding]:
    for wish, fault in (False, "a rule is broken"), (True, "a wish is missed"):
        if found := [each for each in visit.misplaced.items if each["wish"] == wish]:
            first, count = found[0], len({(each["tenant"], each["id"]) for each in found})
            least = "at least " * visit.misplaced.document["cut_short"]
            detail = f"{fault} by {least}{count:,}, such as {first['tenant']}/{first['id']}: "
            remedy = "`ringyard audit` lists them, and `ringyard defrag --restore` proposes moves."
            yield warning("placed requests", f"{detail}'{first['rule']}', {first['detail']}", remedy)


def _is_local(url: str) -> bool:
    return is_loopback(URL(url).host or "")


_SUBJECT = "ZooKeeper"


def judge_zookeeper(nodes: Sequence[ZooKeeperVisit]) -> Iterator[Finding]:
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


def _node(node: ZooKeeperVisit) -> Finding:
    subject = f"{_SUBJECT} {node.address}"
    if node.mode:
        return fine(subject, node.mode)
    if node.failure:
        return problem(subject, node.failure, "Check --store, and that the node runs and its port is open.")
    if "not currently serving" in node.said:
        return problem(subject, "it is outside a quorum", "Start the other nodes, and check each one's `myid`.")
    detail = f"it takes connections, but does not give its state: {node.said or 'no answer'}"
    return warning(subject, detail, "That is right for a TLS-only port; otherwise check the port, and allow `srvr`.")
