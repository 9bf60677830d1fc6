"""A placement on reserved hosts is found, and so is work that a reservation should have evicted."""

from datetime import datetime, timedelta

import pytest

from tests.chaos.lifecycle.script import A, B


def window(script, start=None, end=None, tenants=()):
    now = datetime.fromisoformat(script.wall_time())
    times = {"start": start, "end": end}
    body = {field: (now + timedelta(seconds=after)).isoformat() for field, after in times.items() if after}
    return body | {"where": {"host": [A]}, "tenants": list(tenants)}


@pytest.mark.parametrize(
    ("terms", "host", "fields", "is_broken"),
    [
        ({}, A, {}, True),
        ({}, A, {"preemptible": True}, True),
        ({}, B, {}, False),
        ({"tenants": ["t"]}, A, {}, False),
        ({"start": 60}, A, {}, True),
        ({"start": 60}, A, {"max_runtime": 90}, True),
        ({"start": 60}, A, {"max_runtime": 30}, False),
        ({"start": 60}, A, {"preemptible": True}, False),
        ({"end": 5}, A, {}, False),
    ],
)
def test_an_acknowledged_reservation_binds(script, terms, host, fields, is_broken):
    made = script.put("reservations/w", window(script, **terms))
    script.wait(10)
    placed = script.submit("a", 1, host, **fields)
    assert script.found() == [("broken-reservation", made, placed)] * is_broken


def test_a_reservation_without_a_reply_may_not_stand(script):
    script.put("reservations/w", window(script), None)
    script.submit("a", 1, A)
    assert script.kinds() == []


@pytest.mark.parametrize(
    ("terms", "kinds"), [({}, []), ({"start": 60}, ["wrongly-evicted"]), ({"tenants": ["t"]}, ["wrongly-evicted"])]
)
def test_a_reservation_evicts_only_other_tenants_work_and_only_from_its_start(script, terms, kinds):
    script.submit("a", 1, A, preemptible=True)
    script.put("reservations/w", window(script, **terms))
    script.look("a", state="preempted")
    assert script.kinds() == kinds


@pytest.mark.parametrize(("state", "kinds"), [("active", ["overdue"]), ("upcoming", [])])
def test_preemptible_work_leaves_a_reservation_that_is_under_way(script, state, kinds):
    script.submit("a", 1, A, preemptible=True)
    script.put("reservations/w", body := window(script))
    listed = [body | {"name": "w", "state": state}]
    script.settle([script.host(A, 1), script.host(B)], script.shown("a", A), reservations=listed)
    assert script.kinds() == kinds
