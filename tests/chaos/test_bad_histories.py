"""Each kind of violation is found, with exactly the operations that prove it."""

import pytest

APART = {"type": "apart", "by": "rack"}
TOGETHER = {"type": "together", "by": "rack"}
SPREAD = {"type": "spread", "by": "zone"}


@pytest.mark.parametrize(
    ("fields", "hosts", "details"),
    [
        ({"cpu": 3}, ["h1", "h1"], {}),
        ({"resources": {"gpu": 0.75}}, ["h1", "h1"], {"gpus": [0]}),
        ({"cpu": 2, "cells": 1}, ["h2", "h2"], {"cells": [1]}),
        ({"shared": {"ip": 1}}, ["h1", "h3"], {"pools": {"ip": "net"}}),
    ],
    ids=["host", "device", "cell", "pool"],
)
def test_overbooking_that_is_over_by_the_end(script, fields, hosts, details):
    first = script.place(script.request("a", **fields), hosts[0], **details)
    second = script.place(script.request("b", **fields), hosts[1], **details)
    script.delete("a")
    assert script.found() == [("overbooked", first, second)]


@pytest.mark.parametrize(("gpu", "is_broken"), [(0, True), (1, False)])
def test_a_placement_on_a_cordoned_gpu(script, gpu, is_broken):
    script.call("POST", "/v1/hosts/h1/cordon", {"gpus": [0]}, 200, {})
    placed = script.place(script.request("a", resources={"gpu": 1}), "h1", gpus=[gpu])
    assert script.found() == [("broken-constraint", placed)] * is_broken


@pytest.mark.parametrize(("gpus", "is_false"), [(1, True), (2, False)])
def test_a_cordoned_gpu_excuses_only_the_refusals_that_need_it(script, gpus, is_false):
    script.call("POST", "/v1/hosts/h1/cordon", {"gpus": [0]}, 200, {})
    refused = script.refuse(script.request("a", resources={"gpu": gpus}))
    assert script.found() == [("false-refusal", refused)] * is_false


@pytest.mark.parametrize("exclusive", ["a", "b", "ab"])
def test_an_exclusive_instance_that_shares_its_host(script, exclusive):
    first, second = (script.place(script.request(id, exclusive=id in exclusive), "h1") for id in "ab")
    assert script.found() == [("overbooked", first, second)]


def test_an_exclusive_instance_is_refused_only_while_its_host_is_in_use(script):
    script.place(script.request("a"), "h1")
    script.refuse(script.request("b", on="h1", exclusive=True))
    released = script.delete("a")
    refused = script.refuse(script.request("c", on="h1", exclusive=True))
    assert script.found() == [("false-refusal", released, refused)]


def test_a_shrunk_host_takes_no_more(script):
    first = script.place(script.request("a", 2), "h3")
    script.resize("h3", 2)
    second = script.place(script.request("b"), "h3")
    assert script.found() == [("overbooked", first, second)]


def test_a_repeat_reveals_overbooking(script):
    first, request = script.place(script.request("a", 4), "h1"), script.request("b")
    script.send(request, 503)
    repeat = script.send(request, 200, script.view(request, "h1"))
    assert script.found() == [("overbooked", first, repeat)]


@pytest.mark.parametrize("ask", [lambda script: script.miss("a"), lambda script: script.list()], ids=["read", "list"])
def test_a_lost_placement(script, ask):
    placed = script.place(script.request("a"), "h1")
    missed = ask(script)
    assert script.found() == [("lost", placed, missed)]


def test_a_slow_release_must_not_free_the_next_holder(script):
    script.place(script.request("a"), "h1")
    script.delete("a", None)
    script.delete("a")
    placed = script.place(script.request("a"), "h1")
    missed = script.miss("a")
    assert script.found() == [("lost", placed, missed)]


def test_a_release_by_uid_must_not_free_another_holder(script):
    placed = script.place(script.request("a"), "h1")
    script.delete("a?uid=former")
    missed = script.miss("a")
    assert script.found() == [("lost", placed, missed)]


def test_a_counter_that_lost_a_placement(script):
    placed = script.place(script.request("a", 2), "h1")
    read = script.read_host("h1", used=1)
    assert script.found() == [("lost", placed, read)]


def test_a_host_deleted_under_a_placement(script):
    placed = script.place(script.request("a"), "h1")
    deleted = script.call("DELETE", "/v1/hosts/h1", None, 204)
    assert script.found() == [("lost", placed, deleted)]


def test_a_repeat_that_is_placed_again(script):
    request = script.request("a")
    first, second = script.place(request, "h1"), script.place(request, "h2", uid="other")
    assert script.found() == [("doubled", first, second)]


def test_a_placement_that_moves(script):
    request = script.request("a")
    placed, seen = script.place(request, "h1"), script.see(script.view(request, "h2"))
    assert script.found() == [("doubled", placed, seen)]


def test_half_a_gang(script):
    placed = script.place(script.request("a", count=3), "h1", "h2")
    assert script.found() == [("partial", placed)]


def test_a_released_placement_that_stands_again(script):
    placed = script.place(script.request("a"), "h1")
    released, listed = script.delete("a"), script.list(placed.reply)
    assert script.found() == [("resurrected", placed, released, listed)]


def test_a_send_that_lands_after_its_id_was_deleted(script):
    request = script.request("a")
    sent, released, seen = script.send(request), script.delete("a"), script.see(script.view(request, "h1"))
    assert script.found() == [("resurrected", sent, released, seen)]


def test_a_conflict_with_a_deleted_id(script):
    script.send(script.request("a"))
    released, conflict = script.delete("a"), script.refuse(script.request("a"), "id_conflict")
    assert script.found() == [("resurrected", released, conflict)]


def test_a_refused_request_that_stands(script):
    request = script.request("a", 5)
    script.refuse(request)
    seen = script.see(script.view(request, "h1"))
    assert script.found() == [("resurrected", seen)]


@pytest.mark.parametrize(
    ("fields", "hosts", "details"),
    [
        ({"on": "h2"}, ["h1"], {}),
        ({"count": 2, "constraints": [APART]}, ["h1", "h3"], {}),
        ({"count": 2, "constraints": [TOGETHER]}, ["h1", "h2"], {}),
        ({"count": 4, "constraints": [TOGETHER | {"size": 2}]}, ["h1", "h2", "h3", "h4"], {}),
        ({"count": 2, "constraints": [SPREAD]}, ["h1", "h2"], {}),
        ({"shared": {"ip": 1}}, ["h4"], {"pools": {"ip": "net"}}),
        ({"resources": {"gpu": 0.5}}, ["h1"], {}),
        ({"cells": 2}, ["h2"], {"cells": [0, 0]}),
    ],
    ids=["where", "apart", "together", "segments", "spread", "reach", "gpus", "cells"],
)
def test_a_broken_constraint(script, fields, hosts, details):
    placed = script.place(script.request("a", **fields), *hosts, **details)
    assert script.found() == [("broken-constraint", placed)]


@pytest.mark.parametrize(("rule", "host"), [(APART, "h3"), (TOGETHER, "h2")])
def test_a_broken_group(script, rule, host):
    constraints = [rule | {"group": "g"}]
    first = script.place(script.request("a", constraints=constraints), "h1")
    second = script.place(script.request("b", constraints=constraints), host)
    assert script.found() == [("broken-constraint", first, second)]


def test_a_placement_on_a_cordoned_host(script):
    script.call("POST", "/v1/hosts/h1/cordon", None, 200, {})
    placed = script.place(script.request("a"), "h1")
    assert script.found() == [("broken-constraint", placed)]


def test_a_read_that_misses_an_acknowledged_placement(script):
    placed = script.place(script.request("a"), "h1")
    missed, seen = script.miss("a"), script.see(placed.reply)
    assert script.found() == [("stale-read", placed, missed, seen)]


def test_a_read_that_misses_an_acknowledged_release(script):
    placed = script.place(script.request("a"), "h1")
    released, seen, missed = script.delete("a"), script.see(placed.reply), script.miss("a")
    assert script.found() == [("stale-read", placed, released, seen, missed)]


def test_a_read_that_misses_an_edit(script):
    script.resize("h3", 8)
    read = script.read_host("h3", used=0, capacity=4)
    assert script.found() == [("stale-read", read)]


def test_a_refusal_of_room_that_was_freed(script):
    script.place(script.request("a", 4), "h1")
    released, refused = script.delete("a"), script.refuse(script.request("b", 4, on="h1"))
    assert script.found() == [("false-refusal", released, refused)]


@pytest.mark.parametrize(
    "fields",
    [
        {"cpu": 4, "count": 4},
        {"count": 2, "constraints": [APART | {"group": "g"}]},
        {"count": 8, "constraints": [TOGETHER]},
        {"count": 9, "constraints": [SPREAD]},
        {"count": 4, "resources": {"gpu": 0.5}},
        {"cpu": 4, "cells": 2},
        {"shared": {"ip": 1}},
    ],
)
@pytest.mark.parametrize("code", ["no_room", "never_fits"])
def test_a_refusal_of_a_set_that_just_fits(script, fields, code):
    refused = script.refuse(script.request("a", **fields), code)
    assert script.found() == [("false-refusal", refused)]


def test_a_counter_that_leaks(script):
    script.place(script.request("a"), "h1")
    script.delete("a")
    read = script.read_host("h1", used=1)
    assert script.found() == [("leak", read)]


def test_a_cell_that_leaks(script):
    read = script.read_host("h2", used=0, cells_used=[{"cpu": 0}, {"cpu": 1}])
    assert script.found() == [("leak", read)]


def test_an_empty_host_that_is_in_use(script):
    refused = script.call("DELETE", "/v1/hosts/h1", None, 409, {"code": "in_use"})
    assert script.found() == [("leak", refused)]


def test_no_progress_after_healing(script):
    script.phase("healed")
    attempts = [script.delete("a", 503) for _ in range(10)]
    script.phase("stalled")
    assert script.found() == [("no-progress", attempts[0], attempts[-1])]


@pytest.mark.parametrize("status", [422, 500])
def test_a_reply_that_no_call_should_get(script, status):
    sent = script.send(script.request("a"), status, {"code": "invalid"})
    assert script.found() == [("unexpected-reply", sent)]
