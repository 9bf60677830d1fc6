"""What looks wrong and is allowed raises no alarm, and a run that shows too little cannot pass."""

import subprocess
import sys

import pytest

from chaos.checker import check
from chaos.history import UNPLANNED_EXIT


def test_a_whole_clean_run_is_valid(script):
    assert check(script.whole_run().history).verdict == "valid"


@pytest.mark.parametrize(
    ("run", "doubt"), [({"placements": 9}, "only 9 requests"), ({"took_effect": False}, "no fault took effect")]
)
def test_a_run_that_shows_too_little_is_unknown(script, run, doubt):
    judgement = check(script.whole_run(**run).history)
    assert judgement.verdict == "unknown"
    assert [each.startswith(doubt) for each in judgement.doubts] == [True]


def test_a_run_with_fewer_faults_than_were_asked_for_is_unknown(script):
    history = script.whole_run().history
    history.settings["min_faults"] = 2
    assert check(history).doubts == ["only 1 of the 2 faults that were asked for took effect"]


@pytest.mark.parametrize("missing", [-1, -2, -3], ids=["end", "hosts", "requests"])
def test_a_run_without_its_final_state_is_unknown(script, missing):
    del script.whole_run().events[missing]
    assert check(script.history).verdict == "unknown"


def test_a_run_in_which_a_process_ended_by_itself_is_unknown(script):
    script.fault(False, UNPLANNED_EXIT, "r2 exited with status 1")
    assert check(script.whole_run().history).doubts == ["r2 exited with status 1"]


def test_a_reply_of_unknown_shape_is_unknown(script):
    script.send(script.request("a"), 201, ["surprise"])
    assert check(script.whole_run().history).verdict == "unknown"


@pytest.mark.parametrize("status", [None, 503])
def test_a_send_in_doubt_may_land_long_after_even_past_a_refusal(script, status):
    request = script.request("a", 4, on="h1")
    script.send(request, status)
    script.miss("a")
    script.refuse(request)
    script.refuse(script.request("b", on="h1"))
    script.read_host("h1", used=4)
    script.see(script.view(request, "h1"))
    assert script.found() == []


def test_a_send_that_nobody_saw_excuses_a_refusal_only_until_it_is_deleted(script):
    script.send(script.request("a", 4))
    script.refuse(script.request("b", on="h3"))
    script.refuse(script.request("a"), "id_conflict")
    script.delete("a")
    refused = script.refuse(script.request("b", on="h3"))
    assert script.found() == [("false-refusal", refused)]


def test_a_release_in_doubt_may_land_late_or_never(script):
    placed = script.place(script.request("a", 4), "h1")
    script.delete("a", None)
    script.see(placed.reply)
    script.refuse(script.request("b", on="h1"))
    script.place(script.request("c", 4), "h1")
    script.miss("a")
    assert script.found() == []


def test_a_release_without_uid_frees_whoever_holds_the_id(script):
    sent = script.tick()
    script.place(script.request("a"), "h1")
    script.miss("a")
    script.delete("a", since=sent)
    assert script.found() == []


def test_room_may_be_taken_before_its_release_is_acknowledged(script):
    script.place(script.request("a", 4), "h1")
    sent = script.tick()
    script.place(script.request("b", 4), "h1")
    script.delete("a", since=sent)
    assert script.found() == []


def test_a_slow_reply_may_show_what_was_released_meanwhile(script):
    placed, sent = script.place(script.request("a", 4), "h1"), script.tick()
    script.delete("a")
    script.place(script.request("b", 4), "h1")
    script.see(placed.reply, since=sent)
    assert script.found() == []


def test_shrinking_evicts_nothing(script):
    sent = script.tick()
    script.place(script.request("a", 2), "h3")
    script.resize("h3", 1)
    script.place(script.request("b", 2), "h3", since=sent)
    script.read_host("h3", used=4, capacity=1)
    assert script.found() == []


def test_an_edit_in_doubt_may_land_after_a_later_one(script):
    script.resize("h3", 1, None)
    script.resize("h3", 4)
    script.refuse(script.request("a", 2, on="h3"))
    script.read_host("h3", used=0, capacity=1)
    assert script.found() == []


def test_room_that_was_taken_for_part_of_the_call_may_be_refused(script):
    sent = script.tick()
    script.place(script.request("a", 4), "h1")
    script.delete("a")
    script.refuse(script.request("b", on="h1"), since=sent)
    assert script.found() == []


@pytest.mark.parametrize(
    "fields",
    [
        {"cpu": 4, "count": 5},
        {"count": 3, "constraints": [{"type": "apart", "by": "rack"}]},
        {"count": 9, "constraints": [{"type": "together", "by": "rack"}]},
        {"count": 10, "constraints": [{"type": "spread", "by": "zone"}]},
        {"count": 3, "resources": {"gpu": 0.6}},
        {"cpu": 3, "cells": 1, "on": "h2"},
        {"shared": {"ip": 1}, "on": "h4"},
    ],
)
def test_a_set_that_just_does_not_fit_may_be_refused(script, fields):
    script.refuse(script.request("a", **fields))
    assert script.found() == []


def test_a_group_may_refuse_a_free_host_and_forgets_those_who_left(script):
    constraints = [{"type": "apart", "by": "rack", "group": "g"}]
    script.place(script.request("a", constraints=constraints), "h1")
    script.refuse(script.request("b", on="h3", constraints=constraints))
    script.delete("a")
    script.place(script.request("b", constraints=constraints), "h3")
    assert script.found() == []


def test_one_page_of_several_denies_nothing(script):
    script.place(script.request("a"), "h1")
    script.list(next="cursor")
    assert script.found() == []


def test_a_machine_that_stood_still_is_no_lack_of_progress(script):
    script.phase("healed")
    script.now += 10**9
    script.delete("a", None)
    script.phase("stalled")
    assert check(script.history).verdict == "unknown"


def test_the_checker_loads_nothing_of_the_product():
    program = "import sys, chaos.checker; print(*{name.partition('.')[0] for name in sys.modules})"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert "chaos" in loaded
    assert not {"ring", "scheduler", "coordinator", "ringyard"} & set(loaded)
