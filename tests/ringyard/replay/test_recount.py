"""The recount must find each kind of wrong ledger, or a clean verdict means nothing."""

from dataclasses import replace
from decimal import Decimal

import pytest

from ringyard import ApiError, Host, Instance, Refused, Request, Route
from ringyard.replay.recount import find_faults
from ringyard.replay.report import summarize
from ringyard.replay.trace import FinalLedger, PodOutcome, ReplayRun, TracePod

SHARE = {"cpu": 1, "gpu": Decimal("0.6")}
HOST = Host(
    name="h1",
    state="ready",
    capacity={"cpu": 8, "gpu": 2},
    used={"cpu": 2, "gpu": Decimal("1.2")},
    labels={"model": "T4"},
)


def placed(id, *gpus, host="h1", where=None, **fields):
    instance = Instance(member="main", index=0, host=host, resources=SHARE, gpus=gpus)
    request = Request(id=id, tenant="default", state="placed", uid=id, instances=(instance,), **fields)
    return PodOutcome(TracePod(id, SHARE, where or {}), request, 0.01)


def refused(code, where=None, id="c", **resources):
    return PodOutcome(TracePod(id, resources, where or {}), Refused(409, {"code": code}), 0.03)


def faults(*outcomes, stored=None, host=HOST):
    requests = [each.answer for each in (outcomes if stored is None else stored) if isinstance(each.answer, Request)]
    return find_faults(list(outcomes), FinalLedger([host], requests))


A, B = placed("a", 0), placed("b", 1)


@pytest.mark.parametrize(
    "refusal",
    [
        refused("no_room", cpu=7),
        refused("no_room", gpu=Decimal("0.5")),  # 0.8 is free, but on two devices.
        refused("never_fits", gpu=4),
        refused("never_fits", {"model": ("A10",)}, cpu=1),
    ],
)
def test_a_right_refusal_is_clean(refusal):
    assert faults(A, B, refusal) == []


WRONG = {
    "c was refused with no_room, but fits on h1": lambda: faults(A, B, refused("no_room", cpu=6, gpu=Decimal("0.4"))),
    "would fit on an empty h1": lambda: faults(A, B, refused("never_fits", gpu=2)),
    "would not fit on any empty host": lambda: faults(A, B, refused("no_room", cpu=9)),
    "neither placed nor refused with proof: undecided": lambda: faults(A, B, refused("undecided", cpu=7)),
    "with proof: internal": lambda: faults(A, replace(B, answer=ApiError(500, {"code": "internal"}))),
    "b was refused, but is in the ledger": lambda: faults(A, refused("no_room", id="b", cpu=7), stored=[A, B]),
    "b was acknowledged, but is not in the ledger": lambda: faults(A, B, stored=[A]),
    "a is in the ledger 2 times": lambda: faults(A, stored=[A, A]),
    "b is in the ledger, but not in the trace": lambda: faults(A, stored=[A, B]),
    "another placement": lambda: faults(A, B, stored=[placed("a", 1), placed("b", 0)]),
    "other amounts": lambda: faults(A, replace(B, pod=TracePod("b", {"cpu": 2}))),
    "do not match its demand": lambda: faults(A, placed("b")),
    "unknown host h9": lambda: faults(A, placed("b", 1, host="h9")),
    "its `where` rules out": lambda: faults(A, placed("b", 1, where={"model": ("A10",)})),
    "reports 2 cpu used, but its instances add up to 1": lambda: faults(A),
    "past its capacity of cpu": lambda: faults(A, B, host=replace(HOST, capacity={"cpu": 1, "gpu": 2})),
    "GPU 0 of host h1 is given out 1.2 times": lambda: faults(A, placed("b", 0)),
    "has no GPU 2": lambda: faults(A, placed("b", 2)),
}


@pytest.mark.parametrize("fault", WRONG)
def test_a_wrong_ledger_is_found(fault):
    assert fault in "\n".join(WRONG[fault]())


def test_the_report_counts_routes_allocation_and_latency():
    kicked = placed("b", 1, route=Route(shards=("r1", "r2", "r3"), coordinated=True))
    report = summarize(
        ReplayRun([A, kicked, refused("no_room", cpu=7)], 2.0, FinalLedger([HOST], [A.answer, kicked.answer]))
    )
    assert (report.placed, report.refusals, report.kicks, report.escalations) == (2, {"no_room": 1}, 2, 1)
    assert (report.answers_per_second, report.latency_ms["p50"], report.latency_ms["max"]) == (1.5, 10, 30)
    assert report.allocation["gpu"].percent == 60 and report.clean
