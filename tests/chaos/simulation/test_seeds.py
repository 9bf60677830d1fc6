"""The fixed seeds, and that a seed always gives the same history."""

import asyncio
import contextlib
import hashlib
import os
import re
import subprocess
import sys
import time
from random import Random
from types import SimpleNamespace

import pytest

from chaos.checker.evidence import is_stream, is_submission
from chaos.history import Fault, Operation, Recorder
from chaos.simulation.cluster import _Solver, draw_conditions
from chaos.simulation.faults import FAULTS
from chaos.simulation.loop import VirtualLoop
from chaos.simulation.run import simulate
from chaos.workload import LIFECYCLE_FEATURES, Size
from chaos.workload.clients import Calls
from chaos.workload.lifecycle.clients import HeartbeatSender
from coordinator.routing.shard_picker import ShardPicker
from scheduler.shard.shard import Shard

_DIGESTS = """
import hashlib
from chaos.simulation.run import simulate
from chaos.workload import LIFECYCLE_FEATURES
for seed, lifecycle in (2, ()), (4, LIFECYCLE_FEATURES):
    print(hashlib.sha256(simulate(seed, lifecycle=lifecycle).history.to_bytes()).hexdigest())
"""


_ONCE_FAILED = [(15, ""), (9, "replace")]  # Each also has a direct test, in tests/coordinator/test_ledger.py.


@pytest.mark.parametrize(("seed", "fault"), _ONCE_FAILED)
def test_a_seed_that_once_failed_passes(seed, fault):
    run = simulate(seed, fault.split(), lifecycle=())
    assert run.passed, run.cause


_ONCE_FAILED_AS_DRAWN = (
    *(113, 187, 20143, 20162, 20216, 20224, 20433, 21054, 21114, 21149),
    *(40464, 41625, 43900, 43997, 44311, 44704, 45119, 48827, 49170, 50107, 55283),
)


@pytest.mark.parametrize("seed", [*range(21, 29), *_ONCE_FAILED_AS_DRAWN])
def test_a_fixed_seed_passes(seed):
    run = simulate(seed)
    assert run.passed, f"{run.cause}; see `ringyard chaos simulate {seed}`"


def test_a_run_sends_nothing_after_the_request_that_the_stream_and_the_history_are_read_up_to():
    run = simulate(5, ["lose-reply"], ("events", "history"))
    assert run.passed, run.cause
    operations = run.history.all(Operation)
    last = [each.body["id"] for each in operations if is_submission(each)][-1]
    heard = [event for each in filter(is_stream, operations) if each.status == 200 for event in each.reply["events"]]
    assert ("released", last) in [(event["action"], event.get("name")) for event in heard]
    assert any(each.path == f"/v1/history?id={last}" and each.reply.get("items") for each in operations)


@pytest.mark.parametrize("kind", FAULTS)
def test_each_fault_takes_effect_and_is_survived(kind):
    run = simulate(5, [kind], lifecycle=())
    assert run.passed, run.cause
    assert {fault.kind for fault in run.history.all(Fault) if fault.took_effect} == {kind}


def test_a_seed_that_draws_one_replica_gets_a_peer_to_be_cut_off_from():
    assert draw_conditions(Random(2)).replicas == 1
    assert simulate(2, ["cut-peers"], lifecycle=()).passed


@pytest.mark.integration
def test_a_seed_gives_the_same_bytes_in_any_process_and_after_any_other_seed():
    runs = simulate(4, lifecycle=LIFECYCLE_FEATURES), simulate(2, lifecycle=())
    assert all(run.passed for run in runs)
    assert re.search(rb'"receipt":"[^"]', runs[0].history.to_bytes())  # Encrypted under a key that a replica makes.
    here = [hashlib.sha256(run.history.to_bytes()).hexdigest() for run in runs]
    for hash_seed in "12":
        environment = os.environ | {"PYTHONHASHSEED": hash_seed}
        there = subprocess.run([sys.executable, "-c", _DIGESTS], env=environment, capture_output=True, check=True)
        assert there.stdout.decode().split() == here[::-1]


def test_heartbeats_that_are_unanswered_at_the_end_are_recorded_in_the_order_of_their_sending():
    names = [f"r{number}" for number in range(50)]
    silent = SimpleNamespace(replicas=lambda: names, call=lambda *_: asyncio.Event().wait())
    loop = VirtualLoop()
    recorder = Recorder({}, loop.time)

    async def beat_once():
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(HeartbeatSender("h", Calls(silent, recorder, Size()), Random(1)).beat(), 0.001)

    loop.run(beat_once())
    assert [each.replica for each in recorder.history.all(Operation)] == names


def test_an_error_in_a_replica_fails_the_run_although_no_client_saw_it(monkeypatch):
    async def hear(_self, _gossip):
        raise KeyError("deaf")

    monkeypatch.setattr(ShardPicker, "_hear", hear)
    run = simulate(5, ["lose-reply"], lifecycle=())
    assert (run.judgement.verdict, run.passed) == ("valid", False)
    assert "KeyError: 'deaf'" in run.cause


def test_a_replica_that_never_returns_to_its_loop_fails_the_run_and_is_named(monkeypatch):
    async def hear_for_ever(_self, _gossip):
        while True:
            with contextlib.suppress(Exception):
                sum(range(100))

    monkeypatch.setattr(ShardPicker, "_hear", hear_for_ever)
    monkeypatch.setattr("chaos.simulation.loop._CPU_SECONDS_WITHOUT_TIME", 0.5)
    run = simulate(5, ["lose-reply"], lifecycle=())
    assert "a task spins" in run.cause
    assert "hear_for_ever" in run.errors[0]


def test_a_long_search_is_not_taken_for_code_that_spins(monkeypatch):
    def search_at_length(*_arguments):
        until = time.process_time() + 0.5
        while time.process_time() < until:
            sum(range(10_000))
        return "its verdict"

    monkeypatch.setattr("scheduler.solver.stages.solve", search_at_length)
    monkeypatch.setattr("chaos.simulation.loop._CPU_SECONDS_WITHOUT_TIME", 0.1)
    assert VirtualLoop().run(_Solver(1.0).solve(None, 5.0, "lab")) == "its verdict"


def test_a_cluster_that_never_works_does_not_pass(monkeypatch):
    monkeypatch.setattr(Shard, "run", lambda self: self._membership.changed.wait(1e9))
    assert not simulate(2).passed
