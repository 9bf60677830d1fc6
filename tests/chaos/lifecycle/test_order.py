"""A start that passes a waiter is found, unless the queue's order or room to spare allows it."""

import pytest

HOST = "queue-host"


@pytest.fixture
def submit(script):
    script.call("POST", "/v1/hosts", {"hosts": [{"name": HOST, "resources": {"ordered": 4}}]}, 200, {})

    def submit(id, size, *hosts, **fields):
        return script.submit(id, size, *hosts, resource="ordered", where={"host": HOST}, **fields)

    return submit


@pytest.mark.parametrize(
    ("order", "priority", "is_broken"),
    [("ab", 0, True), ("ba", 0, True), ("ab", 1, True), ("ba", 1, False), ("ab", 2, False)],
)
def test_the_higher_priority_starts_first_and_then_the_older(script, submit, order, priority, is_broken):
    submit("blocker", 4, HOST)
    queued = {id: submit(id, 3, wait="forever", priority=priority if id == "b" else 1) for id in order}
    script.delete("blocker?tenant=t")
    started, left = script.look("b", HOST), script.look("a")
    assert script.found() == [("out-of-order", queued["a"], started, left)] * is_broken


def test_a_waiter_may_have_started_before_a_higher_one_came(script, submit):
    submit("blocker", 4, HOST)
    submit("b", 3, wait="forever")
    script.delete("blocker?tenant=t")
    submit("a", 3, wait="forever", priority=1)
    script.look("b", HOST)
    script.look("a")
    assert script.found() == []


@pytest.mark.parametrize(
    ("size", "priority", "is_broken"),
    [(2, 0, True), (2, 1, True), (2, 2, False), (1, 0, False)],
    ids=["lower", "equal", "higher", "to spare"],
)
def test_a_newcomer_keeps_out_of_the_first_waiters_room(script, submit, size, priority, is_broken):
    submit("blocker", 2, HOST)
    queued = submit("a", 3, wait="forever", priority=1)
    placed = submit("b", size, HOST, priority=priority)
    left = script.look("a")
    assert script.found() == [("out-of-order", queued, placed, left)] * is_broken


@pytest.mark.parametrize("is_seen", [True, False])
def test_a_waiter_that_may_not_be_the_first_may_have_no_reservation(script, submit, is_seen):
    submit("blocker", 3, HOST)
    if is_seen:
        submit("first", 2, wait="forever", priority=2)
    else:
        script.send(script.request("first", resources={"ordered": 2}, tenant="t", wait="forever", priority=2))
    submit("a", 4, wait="forever", priority=1)
    submit("b", 1, HOST)
    script.look("a")
    assert script.found() == []
