"""The arithmetic of phases, on hosts with devices and cells."""

import msgspec
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from coordinator.profiles.learning import Learned, UsageSample, entitled, sized, summarise, with_run
from ringyard.client import wire
from ringyard.server.config_routes import parse_profile, profile_view
from ringyard.server.host_parser import parse_host
from ringyard.server.replies import reply
from ringyard.server.request_parser import parse_request
from ringyard.server.views import spec_view
from scheduler.model import phases as stepping
from scheduler.model.booking import book, unbook
from scheduler.model.errors import Invalid, TooLarge
from scheduler.model.hosts import Host, HostRecord, Usage
from scheduler.model.requests import Grant, Member, RequestRecord, Route
from scheduler.placement import kernel
from scheduler.placement.table import HostTable

GI = 2**30
BURST = [{"duration": "5m", "resources": {"cpu": 2}}, {"resources": {"cpu": 0.5}}]


def request(**fields):
    return parse_request(msgspec.json.encode({"id": "job", **fields}), lambda: "made-up")


def named(**fields):
    return {"kind": parse_profile("kind", wire.encode(fields))}


def timeline(spec):
    member = spec.members[0]
    return [(0, member.resources), *((at, booked.resources) for at, booked in stepping.steps(member))]


def test_the_booking_is_the_most_that_any_remaining_phase_needs():
    wave = [{"duration": 10, "resources": {"cpu": cpu}} for cpu in (1, 4, 1, 2)]
    spec = request(phases=[*wave, {"resources": {"cpu": 1}}])
    assert timeline(spec) == [(0, {"cpu": 4000}), (20, {"cpu": 2000}), (40, {"cpu": 1000})]
    assert stepping.next_step_seconds(spec) == 20
    assert stepping.stepped(spec, 19.999) == spec
    assert stepping.next_step_seconds(stepping.stepped(spec, 20)) == 40
    assert stepping.next_step_seconds(last := stepping.stepped(spec, 1000)) is None
    assert last.rewound == spec


def test_a_phase_inherits_the_members_amounts_unless_it_names_them():
    spec = request(resources={"memory": "1Gi", "cpu": 3}, phases=[{"duration": 1}, {"resources": {"cpu": 0}}])
    assert timeline(spec) == [(0, {"cpu": 3000, "memory": GI}), (1, {"memory": GI})]


def test_a_requests_document_reads_back_as_the_same_request():
    download = {"duration": "1500ms", "resources": {"gpu_memory": "2G"}, "shared": {"internet": "10Mb/s"}}
    spec = request(phases=[download, *BURST], profile="kind", book="learned", margin="12.5%")
    assert spec.members[0].margin == 125
    assert parse_request(reply(spec_view(spec)).body, lambda: "") == spec


def test_a_dropped_pool_leaves_the_grant_and_the_others_keep_theirs():
    old, new = Member({}, shared={"a": 1, "b": 1, "c": 1}), Member({}, shared={"a": 1, "c": 1})
    grant = Grant("h", 0, 2, pools=(("p", "q", "r"), ("s", "t", "u")))
    assert stepping.shrunk(grant, old, new).pools == (("p", "r"), ("s", "u"))
    assert stepping.shrunk(grant, old, Member({})).pools == ()


AMOUNTS = st.fixed_dictionaries(
    {"cpu": st.sampled_from([0, 0.001, 1, 3]), "gpu": st.sampled_from([0, 0.25, 1, 2, 4])},
    optional={"gpu_memory": st.sampled_from(["1Gi", "5Gi", f"{GI + 1}B"])},
)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(AMOUNTS, min_size=2, max_size=4), st.sampled_from([None, 1, 2]))
def test_no_step_needs_more_of_any_device_or_cell_and_each_covers_its_phase(amounts, cells):
    bodies = [{"resources": each, "duration": 1} for each in amounts[:-1]] + [{"resources": amounts[-1]}]
    try:
        spec = request(count=2, cells=cells, phases=bodies)
    except Invalid:
        assume(False)
    cell, table = {"cpu": 8, "gpu": 4}, HostTable()
    described = {"name": "h", "resources": {"cpu": 16, "gpu": 8, "gpu_memory": "128Gi"}, "cells": [cell, cell]}
    record = HostRecord(parse_host(described), 1)
    table.put(Host(record, Usage(), 0))
    grants = kernel.plan(table, spec)
    usage = book(table.hosts, spec, grants)["h"]
    for second, phase in enumerate(spec.members[0].phases):
        later = stepping.stepped(spec, second)
        member = later.members[0]
        assert unbook({"h": Host(record, usage, 0)}, spec, grants)["h"] == Usage()
        grants = tuple(stepping.shrunk(grant, spec.members[0], member) for grant in grants)
        spec, before, usage = later, usage, book(table.hosts, later, grants)["h"]
        for name in ("device_shares", "device_memory", "cell_cpu"):
            old, new = getattr(before, name), getattr(usage, name)
            assert len(new) <= len(old) and all(now <= then for now, then in zip(new, old, strict=False))
        assert all(amount <= before.amounts[name] for name, amount in usage.amounts.items())
        assert all(amount <= member.resources[name] for name, amount in phase.resources.items())
        if need := Member(phase.resources).device_need:
            assert need.memory <= member.device_need.memory
    assert member.resources == phase.resources


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"phases": []}, "phases: the list is empty"),
        ({"phases": [{"resources": {"cpu": 1}}, {}]}, r"phases\[0\].duration: every phase but the last"),
        ({"phases": [{"duration": "5m"}]}, r"phases\[0\].duration: the last phase lasts"),
        ({"phases": [{"duration": 0}, {}]}, "at least 1ms"),
        ({"phases": [{"duration": 1, "resources": {"memory": 4}}, {}]}, r"phases\[0\].resources.memory: .*no unit"),
        ({"phases": [{"durations": 1}]}, "unknown field"),
        ({"phases": [{"duration": 1}] * 32 + [{}]}, "33 phases"),
        ({"members": [{"name": f"m{n}", "phases": BURST} for n in range(129)]}, "258 phases"),
        ({"cells": 2, "phases": [{"duration": 1, "resources": {"gpu": 2}}, {"resources": {"gpu": 1}}]}, "evenly"),
        ({"resources": {}, "book": "learned"}, "book: .*needs a `profile`"),
        ({"profile": "kind", "margin": 0.1}, "margin: applies only"),
        ({"profile": "kind", "book": "learned", "margin": 20}, 'write 0.2 or "20%"'),
        ({"profile": "kind", "book": "learned", "margin": "100m"}, "is not a margin"),
        ({"profile": "kind", "book": "learned", "margin": -0.1}, "below 0"),
        ({"profile": "no good"}, "profile: .*not a valid name"),
    ],
)
def test_bad_input_names_its_cause(fields, cause):
    with pytest.raises((Invalid, TooLarge), match=cause):
        request(**fields)


def test_a_named_profile_gives_its_phases_and_the_members_amounts_win():
    profiles = named(resources={"memory": "1Gi"}, phases=BURST)
    spec = sized(request(profile="kind", resources={"memory": "2Gi"}), profiles, {})
    assert timeline(spec) == [(0, {"cpu": 2000, "memory": 2 * GI}), (300, {"cpu": 500, "memory": 2 * GI})]
    view = profile_view("kind", profiles["kind"])
    assert named(**view) == profiles


def test_a_members_own_phases_take_the_rest_from_the_profiles_peak():
    own = [{"duration": 9, "resources": {"iops": 5}}, {}]
    spec = sized(request(profile="kind", phases=own), named(phases=BURST), {})
    assert timeline(spec) == [(0, {"cpu": 2000, "iops": 5000}), (9, {"cpu": 2000})]


def test_asking_for_gpu_memory_keeps_the_profiles_devices():
    spec = sized(request(profile="kind", resources={"gpu_memory": "2G"}), named(resources={"gpu": 2}), {})
    assert spec.members[0].resources == {"gpu": 2000, "gpu_memory": 2 * 10**9}


def test_a_misspelt_profile_is_not_taken_for_needing_nothing():
    with pytest.raises(Invalid, match=r"no named profile kinds.*kind"):
        sized(request(profile="kinds"), named(resources={"cpu": 1}), {})


def test_learning_cuts_what_is_booked_but_not_what_a_task_may_use():
    profile, profiles = Learned("default", "kind"), named(phases=BURST)
    for run in "abc":
        profile = with_run(profile, summarise(run, {}, [UsageSample(1, {"cpu": 100, "memory": 2 * GI})]))
    asked = request(profile="kind", resources={"memory": "1Gi"}, book="learned", margin=0)
    record = RequestRecord(sized(asked, profiles, {"kind": profile}), "uid", (), Route(), 0, asked=asked)
    assert record.spec.members[0].resources == {"cpu": 100, "memory": 2 * GI}
    assert entitled(record, 0) == {"cpu": 2000, "memory": 2 * GI}


def test_no_phase_books_memory_below_its_observed_peak():
    profile = Learned("default", "kind")
    for run in "abc":
        profile = with_run(profile, summarise(run, {}, [UsageSample(1, {"memory": 2 * GI, "internet": 1000})]))
    first = {"duration": 5, "resources": {"memory": "8Gi", "cpu": 2}}
    fields = {"resources": {"memory": "1Gi"}, "shared": {"internet": 50}, "phases": [first, {}], "profile": "kind"}
    spec = sized(request(**fields, book="learned", margin=0), {}, {"kind": profile})
    assert timeline(spec) == [(0, {"cpu": 2000, "memory": 2 * GI}), (5, {"memory": 2 * GI})]
    assert spec.members[0].shared == {"internet": 1000}
    assert sized(plain := request(**fields), {}, {"kind": profile}) == plain
