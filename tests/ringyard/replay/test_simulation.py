"""`ringyard replay --simulate`, on traces small enough to work out by hand."""

import json
from random import Random
from xml.etree import ElementTree

import pytest

from ringyard.cli.main import run
from ringyard.replay.simulation.cluster import POLICIES
from ringyard.replay.simulation.formats import read_workload
from ringyard.replay.simulation.run import TraceArrival, TraceWorkload, simulate
from scheduler.model.hosts import HostSpec
from scheduler.model.requests import Member
from scheduler.model.selectors import parse_selector

HOSTS = "name,cpu,memory,zone\n" + "\n".join(f"h{n},4,16Gi,{'ab'[n % 2]}" for n in range(8))
NODES = "sn,cpu_milli,memory_mib,gpu,model\nn1,8000,1024,1,T4"
PODS = "name,cpu_milli,memory_mib,num_gpu,gpu_milli"


@pytest.fixture
def files(tmp_path):
    def write(requests, hosts=HOSTS):
        (tmp_path / "requests.csv").write_text(requests)
        (tmp_path / "hosts").write_text(hosts)
        return [tmp_path / "requests.csv", tmp_path / "hosts"]

    return write


@pytest.fixture
def report(files, capsys):
    def simulated(requests, *options, hosts=HOSTS, form="csv"):
        words = ["replay", "--simulate", "--format", form, *map(str, files(requests, hosts)), *options, "-o", "json"]
        assert run(words) == 0
        return json.loads(capsys.readouterr().out)

    return simulated


@pytest.fixture
def complaint(files, capsys):
    def refused(requests, *options, hosts=HOSTS, form="csv"):
        assert run(["replay", "--format", form, *map(str, files(requests, hosts)), *options]) != 0
        return capsys.readouterr().err

    return refused


def test_room_comes_back_at_the_moment_of_departure(report):
    trace = "id,arrival,duration,count,cpu\nlate,60,,2,4\nall,0,1m,8,4\nearly,59,,1,1\nhuge,70,,1,5"
    found = report(trace)
    assert (found["placed"], found["refusals"], found["escalations"]) == (2, {"no_room": 1, "never_fits": 1}, 1)
    assert (found["first_refusal"]["id"], found["first_refusal"]["seconds"]) == ("early", 59)
    assert found["allocation"]["cpu"] == {"capacity": 32, "peak": 100, "final": 25, "at_first_refusal": 100}
    assert report(trace, "--no-departures")["placed"] == 1


@pytest.mark.parametrize(("strategy", "hosts"), [("pack", 2), ("best-fit", 2), ("first-fit", 2), ("spread", 8)])
def test_another_strategy_uses_other_hosts(report, strategy, hosts):
    found = report("arrival,count,cpu\n0,1,1\n1,7,1", "--strategy", strategy, "--shards", "1")
    assert found["peak_hosts_in_use"] == hosts


@pytest.mark.parametrize("shards", ["1", "3", "16"])
def test_a_request_reaches_every_host_that_it_may_use(report, shards):
    trace = "arrival,cpu,where\n" + "\n".join(f'{n},4,"zone in (a,c)"' for n in range(6))
    assert report(trace, "--shards", shards)["placed"] == 4


def test_fewer_hosts_are_taken_evenly_and_refuse_more(report, files):
    trace = "arrival,cpu\n" + "\n".join(f"{n},4" for n in range(8))
    assert (report(trace)["refused"], report(trace, "--fewer-hosts", "3")["refused"]) == (0, 3)
    assert [host.name for host in read_workload("csv", files(trace)).with_fewer_hosts(4).hosts] == [
        "h0",
        "h2",
        "h4",
        "h6",
    ]


def test_a_host_that_is_out_of_service_takes_no_work(report):
    hosts = "name,cpu,status,cordoned\na,4,up,\nb,4,down,\nc,4,up,yes"
    assert report("arrival,cpu\n0,4\n1,4", hosts=hosts)["placed"] == 1


def test_a_spreadsheet_s_spelling_gives_the_same_request(files):
    trace = (
        "Jobs\nArrival;Duration;Cores;Memory (GiB);resource:fpga;where;\n1970-01-01T01:01:00+01:00;1,5h;0,5;2;1;zone=a;"
    )
    (arrival,) = read_workload("csv", files(trace)).arrivals
    member = Member({"cpu": 500, "fpga": 1000, "memory": 2**31}, where=parse_selector("zone=a", "where"))
    assert arrival[1:] == (member, 60, 5400)


def test_public_traces_keep_their_times(report):
    pods = f"{PODS},creation_time,deletion_time\na,1000,0,1,600,0,10\nb,1000,0,1,600,5,20\nc,1000,0,1,700,10,"
    found = report(pods, hosts=NODES, form="alibaba-gpu")
    assert (found["first_refusal"]["id"], found["allocation"]["gpu"]["final"]) == ("b", 70)
    found = report("vmid,cpu,mem,at,lt\n0,4,16,0.0,5.0\n1,2,8,5.0,1.0", form="huawei-east")
    assert (found["allocation"]["memory"]["peak"], found["allocation"]["memory"]["final"]) == (12.5, 6.25)


@pytest.mark.parametrize(
    ("requests", "message"),
    [
        ("arrival,cpu\n0,1\nsoon,1", "requests.csv, line 3, column 'arrival': 'soon'"),
        ("arrival,cpu,duration\n0,1,-4", "line 2, column 'duration': '-4'"),
        ("arrival,cpu,duration\n0,1", "line 2, column 'duration': is missing"),
        ("arrival,cpu,count\n0,1,0", "line 2, column 'count': must be at least 1"),
        ("arrival,cpu,count\n0,1,99999", "line 2, column 'count': 99999 instances"),
        ("arrival,memory\n0,4", "line 2, column 'memory': '4' has no unit"),
        ("arrival,cpu\n0,", "line 2, column 'cpu': the row asks for no resource"),
        ("arrival,cpu,where\n0,1,zone in", "line 2, column 'where': cannot read"),
        ("arrival,cpu,where\n0,1,zone in (a,b)", "line 2, column 4: 'b)' stands under no header"),
        ("arrival,cpu,priority\n0,1,5", "line 1, column 'priority': cannot be simulated"),
        ("arrival,cpu,cpu\n0,1,2", "line 1"),
        ("arrival,cpu\n0,1\n2025-01-01,1", "line 3, column 'arrival': is a date"),
        ("id,arrival,cpu\na,0,1\na,1,1", "line 3, column 'id': 'a' is also at"),
        ("arrival,cpu", "has no requests"),
    ],
)
def test_a_malformed_row_names_its_file_line_and_column(complaint, requests, message):
    assert message in complaint(requests, "--simulate")


def test_what_cannot_be_simulated_is_refused_by_name(complaint, tmp_path):
    pooled = "hosts: [{name: h, resources: {cpu: 1}}]\npools: [{name: seats, resources: {seat: 1}}]"
    assert "pool 'seats' cannot be simulated" in complaint("arrival,cpu\n0,1", "--simulate", hosts=pooled)
    pods = f"{PODS},colour\na,1,0,0,0,red"
    assert "column 'colour': cannot be simulated" in complaint(pods, "--simulate", hosts=NODES, form="alibaba-gpu")
    (racks := tmp_path / "racks.csv").write_text("host_id,rack_id\nh,r")
    vms, hosts = "flavor_vcpus,flavor_ram,numa,strategy,group,domain\n1,1,1,affinity,0,", "cpu1,ram1,cpu2,ram2\n4,4,4,4"
    assert "has 'affinity'" in complaint(vms, "--simulate", str(racks), hosts=hosts, form="huawei-topology")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "only --simulate"),
        (["--shards", "3"], "--shards: needs --simulate"),
        (["--simulate", "--clients", "2"], "--clients: has no effect"),
        (["--simulate", "--strategy", "tight"], "use pack, spread"),
        (["--simulate", "--fewer-hosts", "8"], "only 8 hosts"),
        (["--simulate", "--plot", "hosts.csv"], "ends in .svg"),
    ],
)
def test_an_option_that_cannot_apply_is_refused(complaint, options, message):
    assert message in complaint("arrival,cpu\n0,1", *options)


def test_the_plot_is_well_formed_whatever_a_resource_is_called(report, tmp_path):
    report("arrival,resource:<b>&\n0,1", "--plot", str(tmp_path / "run.svg"), hosts="name,resource:<b>&\nh,2")
    texts = list(ElementTree.parse(tmp_path / "run.svg").getroot().itertext())
    assert "<b>&" in texts and "1 of 1 requests placed, 0 refused" in texts


def test_pack_allocates_more_gpus_than_best_fit():
    random = Random(1)
    hosts = [HostSpec(f"h{number}", {"cpu": 32_000, "gpu": 4000}) for number in range(60)]
    shapes = [{"cpu": 2000, "gpu": 700}, {"cpu": 12_000, "gpu": 1000}, {"cpu": 3000, "gpu": 450}, {"cpu": 6000}]
    workload = TraceWorkload(hosts, [TraceArrival("p", Member(random.choice(shapes)), number) for number in range(520)])
    pack, best_fit = (simulate(workload, 3, POLICIES[name]).summary.allocation["gpu"] for name in ("pack", "best-fit"))
    assert pack.final > best_fit.final + 1
