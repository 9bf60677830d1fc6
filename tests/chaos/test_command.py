"""`ringyard chaos` as a user runs it."""

import contextlib
import itertools
import signal
import subprocess
import sys
import time
from random import Random

import psutil
import pytest

from chaos.history import Fault, Operation, Ownership, Sample, load
from chaos.lab.faults import INJECTORS
from chaos.lab.schedule import rounds
from chaos.plan import FAULTS, MACHINE_FAULTS, MIXED_FAULTS, make_plan
from ringyard.cli.main import run
from tests.support.processes import has_ended
from tests.support.waiting import eventually


@contextlib.contextmanager
def chaos(*words):
    command = [sys.executable, "-m", "ringyard", "chaos", *map(str, words)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def children_once_calls_flow(process, folder):
    history = folder / "history.jsonl"
    while not (history.exists() and b"/v1/requests" in history.read_bytes()):
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.05)
    return psutil.Process(process.pid).children(recursive=True)


def test_a_real_cluster_survives_losing_its_coordinator_in_mid_reservation(tmp_path, capsys):
    with chaos("kill-coordinator", "--seed=1", "--duration=8s", "--out", tmp_path) as process:
        printed, _ = process.communicate(timeout=300)
    assert process.returncode == 0, printed
    history = load(tmp_path / "history.jsonl")
    assert {fault.kind for fault in history.all(Fault) if fault.took_effect} == {"kill-coordinator"}
    assert len({each.epoch for each in history.all(Ownership)}) > 1
    placed = [each.reply for each in history.all(Operation) if each.status == 201 and each.method == "POST"]
    assert {reply["route"]["coordinated"] for reply in placed} == {True, False}
    assert any(len(each.memory) == 3 and each.nodes for each in history.all(Sample))
    assert all(text in (tmp_path / "report.html").read_text() for text in ("No violation was found", "Resident memory"))
    assert run(["chaos", "check", str(tmp_path)]) == 0
    assert "Verdict: valid" in capsys.readouterr().out


@pytest.mark.integration
@pytest.mark.timeout(600)
@pytest.mark.parametrize("fault", [*MACHINE_FAULTS, "jump-clocks", "embedded-disk", "restore"])
def test_each_fault_of_a_machine_takes_effect_and_is_survived(tmp_path, fault):
    with chaos(fault, "--seed=1", "--duration=8s", "--out", tmp_path) as process:
        printed, _ = process.communicate()
    assert process.returncode == 0, printed
    assert {each.kind for each in load(tmp_path / "history.jsonl").all(Fault) if each.took_effect} == {fault}


@pytest.mark.integration
def test_an_error_in_a_replicas_log_fails_the_run(tmp_path):
    with chaos("slow-replica", "--zookeeper-nodes=0", "--duration=5s", "--out", tmp_path) as process:
        children_once_calls_flow(process, tmp_path)
        with (tmp_path / "logs/r1.log").open("a") as log:
            print("2026-01-01 00:00:00,000 ERROR a job failed", file=log)
        printed, _ = process.communicate(timeout=200)
    assert process.returncode == 1 and "Verdict: invalid (1 logged-error)" in printed, printed


@pytest.mark.integration
def test_ctrl_c_leaves_no_process_and_a_history_that_cannot_pass(tmp_path):
    with chaos("pause", "--duration=5m", "--replicas=2", "--out", tmp_path) as process:
        children = children_once_calls_flow(process, tmp_path)
        process.send_signal(signal.SIGINT)
        printed, _ = process.communicate(timeout=60)
    assert process.returncode == 3, printed
    assert "did not reach its end" in printed
    assert len(children) >= 3
    eventually(lambda: all(map(has_ended, children)))
    assert load(tmp_path / "history.jsonl").damage is None


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["kill-shrad"], "the known ones are mixed, soak, network, queue, outage, kill-shard"),
        (["--faults", "pause,flood"], "the known ones are kill-shard, kill-coordinator"),
        (["zookeeper-leader", "--zookeeper-nodes=1"], "needs --zookeeper-nodes 3"),
        (["--faults=pause,cut-peers", "--replicas=1"], "cut-peers needs at least 2 replicas"),
        (["--zookeeper-nodes=2"], "must be 1 or 3"),
        (["embedded-disk", "--zookeeper-nodes=1"], "needs --zookeeper-nodes 0"),
        (["--faults=embedded-disk,cut-zookeeper"], "cut-zookeeper needs ZooKeeper"),
        (["--zookeeper-nodes=0", "--replicas=2"], "must be 1"),
        (["--fault-command=true"], "name that with --url"),
        (["--url=http://127.0.0.1:1"], "give a --fault-command"),
        (["pause", "--url=http://127.0.0.1:1", "--fault-command=true"], "for a cluster that chaos starts"),
        (["--url=ftp://127.0.0.1", "--fault-command=true"], "is not a replica's URL"),
        (["--duration=soon"], "--duration"),
        (["--duration=0"], "at least 1s"),
        (["--rate=nan"], "--rate"),
        (["--out=."], "is not empty"),
        (["--out=notes"], "cannot use"),
        (["check", "absent"], "cannot read absent"),
        (["check", "notes"], "does not begin with the header"),
    ],
)
def test_bad_input_names_its_cause_and_touches_nothing(tmp_path, monkeypatch, capsys, words, complaint):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes").write_text("mine")
    assert run(["chaos", *words]) == 2
    assert complaint in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_checking_again_gives_a_status_for_each_verdict(script, tmp_path):
    path, page = tmp_path / "history.jsonl", tmp_path / "page.html"
    path.write_bytes(script.whole_run().history.to_bytes()[:-30])
    assert run(["chaos", "check", str(path)]) == 3
    script.read_host("h1", used=1)
    path.write_bytes(script.history.to_bytes())
    assert run(["chaos", "check", str(path), "--report", str(path)]) == 2
    assert run(["chaos", "check", str(path), "--report", str(page)]) == 1
    assert "The cluster broke a guarantee" in page.read_text()


def test_a_scenario_makes_do_with_a_small_cluster():
    plan = make_plan("mixed", seed=1, replicas=1, nodes=1, rate=50)
    assert MIXED_FAULTS.keys() - set(plan.faults) == {
        "kill-coordinator",
        "cut-peers",
        "zookeeper-leader",
        "wrong-clock",
    }


def test_a_seed_gives_one_schedule_with_every_fault():
    first, second = (list(itertools.islice(rounds(list(FAULTS), Random(7)), len(FAULTS))) for _ in range(2))
    assert first == second
    assert {kinds[0] for kinds in first} == {*INJECTORS, "restore"}
