"""The client commands, against a real cluster."""

import json
import os
import pty
import socket
import subprocess
import sys
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import pytest

from ringyard.cli import output
from ringyard.cli.main import run
from tests.support.cluster import host

EXAMPLE = Path(__file__).parents[3] / "examples/hosts.csv"
COMMAND = [sys.executable, "-m", "ringyard"]


def test_hosts_are_imported_used_listed_and_freed(ringyard):
    assert ringyard("import", EXAMPLE).out.endswith("Imported 9 hosts.\n")
    placed = ringyard("submit", "--id", "x", "--cpu", 2, "--gpu", 0.5, "--count", 2, "--where", "model=T4")
    assert placed.rows[-1][:4] == ["main", "infer-1", "2", "cpu=2,gpu=0.5"]
    assert ringyard("requests").rows[1] == ["x", "default", "placed", "2", "cpu=4,gpu=1", "infer-1"]
    (used,) = (row[3:] for row in ringyard("hosts").rows if row[0] == "infer-1")
    assert used == ["4/48", "0/188Gi", "0/2Ti", "1/4", "-", "model=T4,rack=r4,zone=b"]
    assert json.loads(ringyard("release", "x", "y", "-o", "json").out) == {"released": ["x"], "absent": ["y"]}
    assert json.loads(ringyard("requests", "-o", "json").out) == {"items": [], "next": None}


def test_a_whole_host_needs_no_amounts_and_is_listed_as_taken(ringyard, cluster):
    cluster.add(host("h1"))
    assert ringyard("submit", "--exclusive").out.startswith("Placed")
    assert ringyard("hosts").rows[1][:2] == ["h1", "ready,exclusive"]


def test_a_release_that_finds_nothing_points_to_the_tenant(ringyard):
    assert ringyard("release", "x").out == "Found no request x; is --tenant missing?\n"
    assert ringyard("release", "x", "--tenant", "ci").out == "Tenant ci has no request x.\n"


def test_a_refused_count_names_each_cause_once(ringyard, cluster, tmp_path):
    cluster.add(*(host(f"h{n}", labels={"zone": zone}) for n, zone in enumerate("aab")))
    rules = "[{type: together, by: zone}, {type: apart, by: host}]"
    (file := tmp_path / "pair.yaml").write_text(f"id: pair\ncount: 2\nresources: {{cpu: 1}}\nconstraints: {rules}")
    ringyard("submit", file)
    assert ringyard("resize", "pair", "count=3").failed_with(1, "(hosts ruled out: 3 by constraint)\n")


def test_status_marks_one_coordinator_among_the_replicas(ringyard, cluster):
    done = ringyard("status")
    assert [row[:2] for row in done.rows[2:]] == [[name, cluster.replicas[name].url] for name in cluster.live]
    assert done.out.count("coordinator") == 1


def test_flags_override_a_request_file(ringyard, cluster, tmp_path):
    cluster.add(host("h1", labels={"rack": "010"}, iops=100))
    (file := tmp_path / "request.yaml").write_text("id: 7\ncount: 9\nresources: {cpu: 1}\nwhere: {rack: 010}\n")
    placed = json.loads(ringyard("submit", file, "--count", 1, "--resource", "iops=5", "-o", "json").out)
    assert (placed["id"], [each["resources"] for each in placed["instances"]]) == ("7", [{"cpu": 1, "iops": 5}])


def test_dry_runs_store_nothing(ringyard, cluster):
    cluster.add(host("h1"))
    assert ringyard("import", EXAMPLE, "--dry-run").out.endswith("Would import 9 hosts.\n")
    assert ringyard("submit", "--cpu", 1, "--dry-run").out.startswith("Would place 1 instance on 1 host")
    assert (list(cluster.owners()), cluster.items("requests")) == (["h1"], [])


def test_a_refusal_gives_its_reasons_and_status_1(ringyard, cluster):
    cluster.add(host("h1", 4))
    done = ringyard("submit", "--cpu", 5, "-o", "json")
    assert done.failed_with(1, "resource:cpu") and json.loads(done.out)["code"] == "never_fits"


def test_one_bad_row_after_many_good_ones_stores_nothing(ringyard, cluster, tmp_path):
    (file := tmp_path / "hosts.csv").write_text("name,cpu\n" + "".join(f"h{n},1\n" for n in range(5001)) + "z,-1\n")
    assert ringyard("import", file).failed_with(2, "line 5003, column 'cpu': '-1'")
    assert cluster.items("hosts") == []


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["submit"], "nothing to place"),
        (["submit", "--memory", "512"], "--memory: '512' has no unit"),
        (["submit", "--cpu", "1", "--resource", "cpu=2"], "given twice"),
        (["submit", "--resource", "iops"], "NAME=AMOUNT"),
        (["submit", "--shared", "ip"], "such as ip=1"),
        (["submit", EXAMPLE.with_name("lab-test.yaml"), "--count", "2"], "has members"),
        (["plan", EXAMPLE.with_name("inventory.yaml")], "ringyard import"),
        (["explain"], "nothing to explain"),
        (["explain", "missing.yaml"], "missing.yaml: cannot be read"),
        (["explain", "web", "--cpu", "1"], "there is no file 'web'"),
        (["capacity", "--cpu", "1", "--budget", "2m"], "at most 60s"),
        (["submit", "--cpu", "1", "--strategy", "best"], "strategy"),
        (["submit", "--cpu", "1", "--id", "\udcff"], "--id"),
        (["submit", "--cpus", "1"], "No such option"),
        (["release", "../x"], "not a valid name"),
        (["import", "no\x1b[2J\nfile.csv"], r"no\x1b[2J\nfile.csv: cannot be read"),
        (["hosts", "--url", "zk://localhost"], "not a replica's URL"),
        (["hosts", "--timeout", "soon"], "--timeout"),
        (["hosts", "-o", "xml"], "xml"),
        (["replay", EXAMPLE], "neither a node list"),
        (["serve", "--store", "x", "--listen", "nowhere"], "--listen"),
    ],
)
def test_bad_input_gives_one_line_and_status_2(ringyard, words, cause):
    done = ringyard(*words)
    assert done.failed_with(2, cause), done


def test_an_unreachable_cluster_gives_one_line_and_status_3():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        url = f"127.0.0.1:{held.getsockname()[1]}"
        done = subprocess.run([*COMMAND, "status", "--url", url], capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (3, 1) and f"{url}: connection refused" in done.stderr


def test_users_text_is_neither_markup_nor_an_escape(capsys):
    output.print_table(["[bold]A"], [["[red]:smile:\x1b[2J\u202e"]])
    output.print_json("\x1b\x9b")
    assert capsys.readouterr().out.splitlines() == ["[bold]A", r"[red]:smile:\x1b[2J\u202e", r'"\u001b\u009b"']


def test_version_is_that_of_the_package(capsys):
    assert (run(["--version"]), capsys.readouterr().out) == (0, f"ringyard {version('ringyard')}\n")


def test_a_progress_bar_goes_to_a_terminal_and_leaves_the_output_alone(ringyard):
    screen, terminal = pty.openpty()
    words, env = [*COMMAND, "import", EXAMPLE, "--dry-run", "-o", "json"], {**os.environ, "TERM": "xterm"}
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=terminal, env=env) as process:
        os.close(terminal)
        shown = b""
        with os.fdopen(screen, "rb", buffering=0) as reader, suppress(OSError):  # Linux ends a terminal with EIO.
            while more := reader.read(4096):
                shown += more
        assert len(json.load(process.stdout)["hosts"]) == 9
    assert b"Checking hosts" in shown


def test_a_reader_that_leaves_early_causes_no_complaint(ringyard):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as closed:
        done = subprocess.run([*COMMAND, "import", EXAMPLE, "--dry-run"], stdout=closed, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (1, b"")
