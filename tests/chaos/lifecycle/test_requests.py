"""Each violation by a request that waits or changes is found, and the nearest history that has an excuse passes."""

import pytest

from chaos.history import CLOCK_JUMP
from tests.chaos.lifecycle.script import A, B

HOP = {"moves": [{"index": 0, "target": B}]}
GROW = {"resources": {"slot": 3}}


def test_a_waiter_that_is_placed_in_room_that_is_taken(script):
    script.submit("a", 3, A)
    script.submit("b", 2, wait="forever")
    for id in "bab":
        script.look(id, A)
    assert script.kinds() == ["overbooked"]


def test_a_resize_that_does_not_fit(script):
    script.submit("a", 2, A)
    script.submit("b", 2, A)
    script.act("b", "resize", GROW, A, size=3)
    script.look("a", A)
    script.look("b", A, size=3)
    assert script.kinds() == ["overbooked"]


def test_a_resize_without_a_reply_may_have_made_room(script):
    script.submit("a", 3, A)
    script.act("a", "resize", {"resources": {"slot": 1}})
    script.submit("b", 3, A)
    script.look("b", A)
    script.delete("b?tenant=t")
    script.act("a", "resize", GROW, A)
    assert script.found() == []


def test_a_move_books_its_target(script):
    script.submit("a", 3, A)
    script.act("a", "move", {}, A, to=B)
    script.submit("b", 2, B)
    script.look("b", B)
    script.look("a", A, to=B)
    assert script.kinds() == ["overbooked"]


@pytest.mark.parametrize(("used", "kind"), [(5, "overbooked"), (1, "lost")])
def test_a_counter_that_disagrees(script, used, kind):
    script.submit("a", 2, A)
    script.items("hosts", script.host(A, used))
    script.look("a", A)
    assert script.kinds() == [kind]


def test_a_release_in_mid_move_that_leaves_the_target_booked(script):
    script.submit("a", 2, A)
    script.act("a", "move", {}, A, to=B)
    script.delete("a?tenant=t")
    read = script.items("hosts", script.host(A), script.host(B, 2))
    assert script.found() == [("leak", read)]


@pytest.mark.parametrize(("raised", "kinds"), [(False, ["over-quota"]), (True, [])])
def test_a_quota_binds_unless_a_lost_call_may_have_raised_it(script, raised, kinds):
    script.put("tenants/t", {"quota": {"slot": 4}})
    if raised:
        script.put("tenants/t", {"quota": {"slot": 6}}, None)
    script.submit("a", 3, A)
    script.submit("b", 3, B)
    script.look("a", A)
    script.look("b", B)
    assert script.kinds() == kinds


def test_lowering_a_quota_evicts_nothing(script):
    script.submit("a", 3, A)
    script.put("tenants/t", {"quota": {"slot": 1}})
    script.look("a", A)
    script.look("a", A)
    assert script.found() == []


@pytest.mark.parametrize(
    ("terms", "rival", "kinds"),
    [
        ({"preemptible": True}, 2, []),
        ({"preemptible": True}, 1, ["wrongly-evicted"]),
        ({}, 2, ["wrongly-evicted"]),
        ({"preemptible": True, "wait": "forever"}, 2, ["wrongly-evicted"]),
    ],
    ids=["rightly", "for an equal", "not preemptible", "not queued again"],
)
def test_an_eviction(script, terms, rival, kinds):
    script.submit("a", 4, A, priority=1, **terms)
    script.submit("b", 4, A, priority=rival)
    script.look("a", state="preempted")
    assert script.kinds() == kinds


def test_a_request_that_stood_already_is_no_cause_for_an_eviction(script):
    script.submit("b", 4, B, priority=2)
    placed = script.submit("a", 4, A, preemptible=True, wait="forever")
    waiting = script.look("a")
    assert script.found() == [("wrongly-evicted", placed, waiting)]


@pytest.mark.parametrize("when", ["before", "before, without a reply", "meanwhile"])
def test_a_resize_may_evict(script, when):
    script.submit("b", 1, A, priority=2)
    if when != "meanwhile":
        script.act("b", "resize", GROW, *[A] * (when == "before"), size=3)
    script.submit("a", 1, A, preemptible=True)
    if when == "meanwhile":
        script.act("b", "resize", {"resources": {"slot": 4}}, A, size=4)
    script.look("a", state="preempted")
    assert script.kinds() == ["wrongly-evicted"] * (when == "before")


def test_an_instance_from_a_lost_host_may_evict(script):
    script.submit("b", 4, B, priority=2, reschedule=True)
    script.submit("a", 4, A, preemptible=True)
    script.look("a", state="preempted")
    assert script.kinds() == []


@pytest.mark.parametrize("term", ["ttl", "max_runtime", "wait"])
@pytest.mark.parametrize(("seconds", "kinds"), [(9, ["ended-early"]), (10, [])])
def test_an_expiry(script, term, seconds, kinds):
    script.submit("a", 1, *[A] * (term != "wait"), **{term: 10})
    script.wait(seconds)
    script.look("a", state="expired")
    assert script.kinds() == kinds


@pytest.mark.parametrize(("clocks_jump", "kinds"), [(False, ["ended-early"]), (True, [])])
def test_the_times_in_replies_prove_nothing_once_the_clocks_have_jumped(script, clocks_jump, kinds):
    script.submit("a", 1, A, ttl=10)
    if clocks_jump:
        script.fault(kind=CLOCK_JUMP)
    seems_early = script.wall_time()
    script.wait(10)
    script.look("a", state="expired", ended_at=seems_early)
    assert script.kinds() == kinds


@pytest.mark.parametrize("acknowledged", [True, False])
def test_only_an_acknowledged_renewal_must_extend_a_lease(script, acknowledged):
    script.submit("a", 1, A, ttl=10)
    script.wait(8)
    renewal = script.act("a", "renew", None, *[A] * acknowledged)
    script.wait(8)
    expired = script.look("a", state="expired")
    assert script.found() == [("ended-early", renewal, expired)] * acknowledged


@pytest.mark.parametrize(("seconds", "kinds"), [(1, ["ended-early"]), (5, [])])
def test_the_step_to_a_smaller_phase(script, seconds, kinds):
    script.submit("a", 3, A, phases=[{"duration": 5, "resources": {"slot": 3}}, {"resources": {"slot": 1}}])
    script.wait(seconds)
    script.look("a", A, size=1)
    assert script.kinds() == kinds


def test_an_ended_request_that_is_placed_again(script):
    script.submit("a", 1, A, ttl=1)
    script.wait(1)
    ended, back = script.look("a", state="expired"), script.look("a", A)
    assert script.found() == [("resurrected", ended, back)]


def test_a_waiter_that_is_gone(script):
    queued = script.submit("a", 1, wait="forever")
    missed = script.miss("a?tenant=t")
    assert script.found() == [("lost", queued, missed)]


def test_a_resize_that_is_undone(script):
    script.submit("a", 1, A)
    resize, read = script.act("a", "resize", GROW, A, size=3), script.look("a", A)
    assert script.found() == [("lost", resize, read)]


def test_a_scaling_that_is_undone(script):
    script.submit("a", 1, A)
    scaling, read = script.act("a", "resize", {"count": 2}, A, B, count=2), script.look("a", A)
    assert script.found() == [("lost", scaling, read)]


def test_an_added_instance_that_does_not_fit(script):
    script.submit("a", 3, A)
    script.act("a", "resize", {"count": 2}, A, A, count=2)
    for _ in range(2):
        script.look("a", A, A, count=2)
    assert script.kinds() == ["overbooked"]


def test_an_instance_that_was_dropped_and_added_again_may_be_elsewhere(script):
    script.submit("a", 1, A, A, count=2)
    script.act("a", "resize", {"count": 1})
    script.act("a", "resize", {"count": 2}, A, B)
    assert script.found() == []


@pytest.mark.parametrize("edit", [{"priority": 2}, {"max_runtime": 60}])
def test_an_edit_that_is_undone(script, edit):
    script.submit("a", 1, A)
    edited, read = script.edit("a", edit, A), script.look("a", A)
    assert script.found() == [("lost", edited, read)]


@pytest.mark.parametrize(("priority", "kinds"), [(0, []), (2, ["wrongly-evicted"])])
def test_an_eviction_goes_by_the_edited_priority(script, priority, kinds):
    script.submit("a", 4, A, priority=2 - priority, preemptible=True)
    script.edit("a", {"priority": priority}, A)
    script.look("a", A, priority=priority)
    script.submit("b", 4, A, priority=1)
    script.look("a", state="preempted", priority=priority)
    assert script.kinds() == kinds


@pytest.mark.parametrize(("host", "action"), [(B, "move/confirm"), (A, "move/abort")])
@pytest.mark.parametrize("sent", [False, True])
def test_a_move_ends_only_if_somebody_may_have_ended_it(script, host, action, sent):
    script.submit("a", 1, A)
    script.act("a", "move", {}, A, to=B)
    if sent:
        script.act("a", action, HOP)
    script.look("a", host)
    assert script.kinds() == ([] if sent else ["doubled"])


def test_a_move_that_nobody_began(script):
    script.submit("a", 1, A)
    script.look("a", A, to=B)
    assert script.kinds() == ["doubled"]


def test_a_move_to_a_draining_host(script):
    script.submit("a", 1, A)
    script.call("POST", f"/v1/hosts/{B}/drain", None, 200, {})
    script.look("a", A)
    move = script.act("a", "move", {}, A, to=B)
    assert script.found() == [("broken-constraint", move)]


def test_a_move_that_would_break_a_constraint(script):
    script.submit("a", 1, A, B, count=2, constraints=[{"type": "apart", "by": "host"}])
    move = script.act("a", "move", {}, A, B, to=B)
    assert script.found() == [("broken-constraint", move)]


def test_a_waiter_that_starts_in_part(script):
    script.submit("a", 1, count=2, wait="forever")
    read = script.look("a", A)
    assert script.found() == [("partial", read)]


def test_a_finished_job_that_keeps_its_room(script):
    script.submit("a", 1, A, run={"command": ["true"]})
    script.call("GET", f"/v1/hosts/{A}/jobs", None, 200, {"jobs": [{"key": "k", "index": 0, "request": "a"}]})
    report = script.put(f"hosts/{A}/jobs/k", {"request": "a", "state": "succeeded"}, 204)
    read = script.look("a", A)
    assert script.found() == [("leak", report, read)]


def test_a_quota_is_no_answer_to_a_plain_request(script):
    refused = script.refuse(script.request("a"), "quota")
    assert script.found() == [("unexpected-reply", refused)]
