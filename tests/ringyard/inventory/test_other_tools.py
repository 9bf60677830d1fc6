"""What sinfo, OpenStack and RVTools export, and tables that give a host's state."""

import io
import json

import openpyxl
import pytest

from ringyard.inventory.files import check_inventory, read_inventory
from ringyard.inventory.text import Hints
from scheduler.model.errors import Invalid

MI, GI = 2**20, 2**30


@pytest.fixture
def read(save):
    """For each host: its resources, its labels, and whether it is cordoned."""

    def hosts(content, **hints):
        inventory = read_inventory([save("hosts", content)], Hints(**hints))
        pairs = zip(check_inventory(inventory)[0], inventory.hosts, strict=True)
        return {spec.name: (spec.resources, spec.labels, entry.cordoned) for spec, entry in pairs}

    return hosts


def node(name, memory, gres, features, **more):
    return {"name": name, "cpus": 8, "real_memory": memory, "gres": gres, "features": features, **more}


def group(name, memory, gres, features, partition, state):
    return {
        "nodes": {"total": 1, "nodes": [name]},
        "node": {"state": state},
        "cpus": {"total": 8, "minimum": 8, "maximum": 8},
        "memory": {"minimum": memory, "maximum": memory},
        "gres": {"total": gres, "used": "gpu:0"},
        "features": {"total": features, "active": features},
        "partition": {"name": partition},
    }


SINFO = """NODELIST|CPUS|MEMORY|GRES|AVAIL_FEATURES|PARTITION|STATE|REASON
n1|8|64000|gpu:a100:2(S:0-1)|fast,ib|day*|mixed|none
n1|8|64000|gpu:a100:2(S:0-1)|fast,ib|night|mixed|none
n2|8|128000|(null)|(null)|day*|drng|bad fan
"""
N1, N2 = ("n1", 64000, "gpu:a100:2", "fast,ib"), ("n2", 128000, "", "")
PRINTED = {
    "bars": SINFO,
    "semicolons": SINFO.replace("|", ";").replace("NODELIST", "HOSTNAMES"),
    "headers in words": SINFO.replace("AVAIL_FEATURES", "Avail Features"),
    "aligned": "Mon Jan 04 10:00:00 2027\n" + SINFO.replace("|", "   ").replace("\n", " \n"),
    "json, one state": {
        "errors": [],
        "nodes": [
            node(*N1, partitions=["day", "night"], state="mixed", state_flags=[]),
            node(*N2, partitions=["day"], state="idle", state_flags=["DRAIN"]),
        ],
    },
    "json, a list of states": {
        "meta": {},
        "nodes": [
            node(*N1[:3], ["fast", "ib"], partitions=["day", "night"], state=["MIXED"], effective_cpus=8),
            node(*N2, partitions=["day"], state=["IDLE", "MAINTENANCE"]),
        ],
    },
    "json, by partition": {
        "sinfo": [
            group(*N1, "day", ["MIXED"]),
            group(*N1, "night", ["MIXED"]),
            group(*N2, "day", ["IDLE", "NOT_RESPONDING"]),
            {"nodes": {"total": 0, "nodes": []}, "partition": {"name": "empty"}},
        ]
    },
}


@pytest.mark.parametrize("content", PRINTED.values(), ids=PRINTED)
def test_sinfo_reads_the_same_in_each_of_its_forms(read, content):
    flags = dict.fromkeys(("feature/fast", "feature/ib", "partition/day", "partition/night"), "true")
    assert read(content if isinstance(content, str) else json.dumps(content)) == {
        "n1": ({"cpu": 8000, "memory": 64000 * MI, "gpu": 2000}, flags | {"gpu_model": "a100"}, False),
        "n2": ({"cpu": 8000, "memory": 128000 * MI}, {"partition/day": "true", "ringyard/cordoned": "true"}, True),
    }


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("NODELIST|CPUS|MEMORY\nn[1-9]|8|64000+\n", "line 2: stands for nodes of different sizes"),
        (json.dumps({"sinfo": [group(*N1, "day", []) | {"memory": {"minimum": 1, "maximum": 2}}]}), "different sizes"),
        ("HOSTNAMES,CPUS,FEATURES,STATE\nn1,8,fast,ib,down\n", "more values than the header"),
        ("HOSTNAMES|CPUS|MEMORY|STATE\nn1|8|64", "cut short"),
        ("HOSTNAMES|CPUS\nn1|8\nn1|4\n", "line 3: gives 'n1' other resources than hosts, line 2"),
        ('{"errors": [{"error": "timeout"}], "nodes": []}', "Slurm reported an error"),
        ("HOSTNAMES|CPUS\nn1|8\nTotal|8\n", "row of sums"),
        ("HOSTNAMES|CPUS|GRES\nn1|8|two cards\n", "is not NAME"),
        ("Hostnames,CPUs,Memory\nn1,8,256\n", "found no header"),
    ],
)
def test_sinfo_that_could_be_misread_is_refused(read, content, message):
    with pytest.raises(Invalid, match=message):
        read(content)


@pytest.mark.parametrize(
    "shape", ["Boards=2 Sockets=4", "Boards=2 SocketsPerBoard=2", "Sockets=9\nNodeName=DEFAULT SocketsPerBoard=4"]
)
def test_sockets_counts_those_of_all_boards(read, shape):
    assert read(f"NodeName=DEFAULT {shape}\nNodeName=n CoresPerSocket=8 ThreadsPerCore=2")["n"][0] == {"cpu": 64000}


@pytest.mark.parametrize(
    "header",
    ["Hypervisor Hostname,State,vCPUs Used,vCPUs,Memory MB", "hypervisor_hostname,state,vcpus_used,vcpus,memory_mb"],
)
def test_openstack_counts_memory_in_mebibytes(read, header):
    hosts = read(f"{header}\nhv1,up,4,32,131072\nhv2,down,0,32,131072\n")
    assert hosts["hv1"] == ({"cpu": 32000, "memory": 128 * GI}, {"state": "up"}, False) and hosts["hv2"][2]


def test_an_rvtools_workbook_gives_its_hosts_and_not_its_virtual_machines(read):
    book = openpyxl.Workbook()
    sheets = {
        "vInfo": [["VM", "CPUs", "Memory", "Host"], ["web", 2, 4096, "esx1"]],
        "vHost": [
            ["Host", "Cluster", "in Maintenance Mode", "# CPU", "# Cores", "# Memory", "# vCPUs", "CPU usage %"],
            ["esx1", "main", False, 2, 32, 524288, 48, 20],
            ["esx2", "main", True, 2, 32, 524288, 0, 0],
        ],
    }
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(file := io.BytesIO())
    hosts = read(file.getvalue())
    labels = {"cluster": "main", "in_maintenance_mode": "false"}
    assert hosts["esx1"] == ({"cpu": 32000, "memory": 512 * GI}, labels, False) and hosts["esx2"][2]


@pytest.mark.parametrize(
    ("header", "working", "others"),
    [
        (
            "Status",
            ["Active", "up", "Ready", "Office", "default", ""],
            ["DOWN", "Offline", "In Maintenance", "NotReady"],
        ),
        ("Power State", ["poweredOn"], ["poweredOff", "shut down", "out-of-service", "Ready,SchedulingDisabled"]),
        ("Maintenance", ["no", "2027-03-01", ""], ["yes", "TRUE", "x"]),
        ("enabled", ["true"], ["false", "0"]),
        ("label:status", ["down"], []),
    ],
)
def test_a_host_that_its_table_calls_out_of_service_is_cordoned(read, header, working, others):
    hosts = read(f"name;cpu;{header}\n" + "".join(f"h{n};1;{state}\n" for n, state in enumerate(working + others)))
    assert [cordoned for *_, cordoned in hosts.values()] == [False] * len(working) + [True] * len(others)


def test_a_hint_names_the_column_of_state(read):
    assert read("name,cpu,Zustand\nh,1,offline\n", columns={"Zustand": "state"})["h"][2]
