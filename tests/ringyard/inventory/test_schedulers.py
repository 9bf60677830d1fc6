"""What Slurm and kubectl print."""

import json

import pytest
import yaml

from ringyard.bridges.kubernetes.nodes import NO_TAINTS, SOFT_TAINTS, TAINTS
from ringyard.inventory.files import check_work, read_inventory, read_work
from scheduler.model.errors import Invalid, TooLarge

SLURM_CONF = """
ClusterName=lab  # NodeName=old
NodeName=DEFAULT Sockets=2 CoresPerSocket=8 ThreadsPerCore=2 RealMemory=1000
nodename=default tmpdisk=500 State=UNKNOWN
NodeName=gpu[09-10] RealMemory=515000 Gres=gpu:a100:2,gpu:t4:1,bw:lustre:4K,nfs:no_consume:1,shard:12 \\
    Features="ib,avx2" CoreSpecCount=2 MemSpecLimit=4096
Include /etc/elsewhere/more.conf
NodeSet=fast Feature=ib
DownNodes=r1n3 State=DRAIN Reason="bad fan"
PartitionName=DEFAULT Nodes=ALL
PartitionName=all Default=YES
PartitionName=gpu Nodes=fast,login
"""
SCONTROL = """NodeName=gpu01 Arch=x86_64 CoresPerSocket=16
   CPUAlloc=4 CPUEfctv=60 CPUTot=64 CPULoad=0.01
   AvailableFeatures=ib,flat
   ActiveFeatures=ib
   Gres=gpu:a100:4(S:0,1)
   OS=Linux 6.1.0 #1 SMP PREEMPT_DYNAMIC
   RealMemory=515000 AllocMem=0 FreeMem=N/A Sockets=2 Boards=1
   State=MIXED+DRAIN ThreadsPerCore=2 TmpDisk=0 Weight=1 Owner=N/A MCS_label=N/A
   Partitions=gpu
   CfgTRES=cpu=60,mem=515000M,billing=60
   Reason=set MemSpecLimit=9 [root@2024-01-01T00:00:00]

NodeName=c1 CPUTot=8 ActiveFeatures=(null) Gres=(null) RealMemory=2000 State=IDLE
"""


def test_slurm_conf_is_read_with_defaults_ranges_and_included_files(save):
    save("more.conf", "NodeName=login,r[1-2]n[1,3] CPUs=16 CpuSpecList=0-2\n")
    hosts = {host.document["name"]: host for host in read_inventory([save("slurm.conf", SLURM_CONF)]).hosts}
    assert list(hosts) == ["gpu09", "gpu10", "login", "r1n1", "r1n3", "r2n1", "r2n3"]
    flags = ("feature/ib", "feature/avx2", "gres/nfs", "partition/all", "partition/gpu")
    assert hosts["gpu10"].document == {
        "name": "gpu10",
        "resources": {"cpu": 32, "memory": "515000Mi", "disk": "500Mi", "gpu": 3, "bw": 4096},
        "reserved": {"cpu": 4, "memory": "4096Mi"},
        "labels": dict.fromkeys(flags, "true") | {"gpu_model": "a100+t4"},
    }
    assert hosts["r2n1"].document == {
        "name": "r2n1",
        "resources": {"cpu": 16, "memory": "1000Mi", "disk": "500Mi"},
        "reserved": {"cpu": 3},
        "labels": {"partition/all": "true"},
    }
    assert [name for name, host in hosts.items() if host.cordoned] == ["r1n3"]


def test_what_scontrol_prints_is_read_in_both_its_layouts(save):
    drained, idle = read_inventory([save("nodes.txt", SCONTROL)]).hosts
    assert drained.cordoned and drained.document == {
        "name": "gpu01",
        "resources": {"cpu": 64, "memory": "515000Mi", "gpu": 4},
        "reserved": {"cpu": 4},
        "labels": {"feature/ib": "true", "partition/gpu": "true", "gpu_model": "a100", "ringyard/cordoned": "true"},
    }
    assert not idle.cordoned and idle.document["resources"] == {"cpu": 8, "memory": "2000Mi"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("NodeName=n[0-999999][0-999999]", "expands past the limit of 250,000"),
        ("NodeName=n[1-4", "do not pair up"),
        ("\nNodeName=n1 RealMemory=64G", "line 2, RealMemory: '64G' is not a whole number of MiB"),
        ("NodeName=n1 RealMemroy=64", "did you mean 'realmemory'"),
        ("NodeName=n1 CPUs=2\n  RealMemory=64", "belongs to no node"),
        ("NodeName=n1 CPUs=2 CPUs=4", "CPUs is given twice"),
        ("NodeName=n1 Features=a, b", "'b' is not Key=Value"),
        ("NodeName=n1 Gres=gpu:1.5", "'gpu:1.5' is not NAME"),
        ("NodeName=n[1-3]\nNodeName=n3", "'n3' (slurm.conf, line 1 and slurm.conf, line 2)"),
        ("NodeName=n1\nInclude nodes.conf", "'nodes.conf' is missing"),
        ("Include slurm.conf", "does one include itself"),
        (SCONTROL[:100], "is the file cut short"),
    ],
)
def test_bad_slurm_lines_are_refused_with_their_cause(hosts_in, content, message):
    with pytest.raises((Invalid, TooLarge)) as raised:
        hosts_in(content, "slurm.conf")
    assert message in raised.value.detail


def listing(kind, *items):
    return {"apiVersion": "v1", "kind": "List", "items": [{"apiVersion": "v1", "kind": kind, **each} for each in items]}


ALLOCATABLE = {"cpu": "7910m", "memory": "32Gi", "ephemeral-storage": "95491281146", "nvidia.com/gpu": "2"}
NODE = {
    "metadata": {"name": "n1", "labels": {"host": "x", "spot": "", "v": "1.10"}, "creationTimestamp": None},
    "spec": {"unschedulable": True},
    "status": {"allocatable": ALLOCATABLE | {"hugepages-2Mi": "0", "pods": "110"}, "capacity": {"cpu": "8"}},
}


@pytest.mark.parametrize("dump", [json.dumps, yaml.dump])
def test_a_node_gives_what_is_allocatable(save, dump):
    (node,) = read_inventory([save("nodes", dump(listing("Node", NODE)))]).hosts
    assert {name: str(amount) for name, amount in node.document["resources"].items()} == {
        "cpu": "7.91",
        "memory": f"{32 * 2**30}B",
        "disk": "95491281146B",
        "gpu": "2",
        "pods": "110",
    }
    marks = {TAINTS: NO_TAINTS, SOFT_TAINTS: NO_TAINTS, "ringyard/cordoned": "true"}
    assert node.cordoned and node.document["labels"] == {"node/host": "x", "spot": "", "v": "1.10"} | marks


def test_only_pods_that_hold_a_node_are_work(save):
    def pod(name, node, phase):
        containers = [{"resources": {"requests": {"cpu": "1", "nvidia.com/gpu": 1}}}] * 2
        spec = {"nodeName": node, "containers": containers, "initContainers": [{"resources": {"requests": {"cpu": 3}}}]}
        return {"metadata": {"name": name, "namespace": "shop"}, "spec": spec, "status": {"phase": phase}}

    pods = listing("Pod", pod("a", "n1", "Running"), pod("b", None, "Pending"), pod("c", "n1", "Succeeded"))
    (spec,) = check_work(read_work([save("pods.json", json.dumps(pods))]))
    assert (spec.key, spec.members[0].resources) == ("shop+a", {"cpu": 3000, "gpu": 2000, "pods": 1000})


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (listing("Pod", NODE), "pods are for `ringyard adopt`"),
        (listing("Node", NODE | {"status": {"allocatable": {"cpu": "-1"}}}), "'-1' is not a Kubernetes quantity"),
        (listing("Node", NODE | {"status": {}}), "has no status.allocatable"),
        (listing("Node"), "lists no hosts"),
    ],
)
def test_bad_nodes_are_refused_with_their_cause(hosts_in, document, message):
    with pytest.raises(Invalid, match=message):
        hosts_in(json.dumps(document), "nodes.json")
