"""Explanations and plans, through the client and a real cluster."""

import pytest

from ringyard import ApiError, Refused
from tests.support.cluster import host


def member(name, count=1, cpu=1, **fields):
    return {"name": name, "count": count, "resources": {"cpu": cpu}, **fields}


def suggested(client, found):
    """The suggestions' texts, once each has been followed to a real placement and undone."""
    assert not found.cut_short
    for suggestion in found.suggestions:
        for name in suggestion.uncordon:
            client.uncordon(name)
        client.release(client.submit(suggestion.request))
        for name in suggestion.uncordon:
            client.cordon(name)
    return [suggestion.text for suggestion in found.suggestions]


def test_fewer_smaller_elsewhere_or_uncordoned(client):
    client.put_hosts([host(f"h{n}", 64, memory="140Gi", labels={"zone": "a" if n < 4 else "b"}) for n in range(5)])
    client.cordon("h3")
    found = client.explain(count=15, resources={"cpu": 1, "memory": "32Gi"}, where={"zone": "a"})
    assert found.outcome == "no_room"
    assert [(each.fits, each.hosts, each.reasons) for each in found.members] == [(12, 3, {"where": 1, "cordoned": 1})]
    assert suggested(client, found) == [
        "fits if h3 is uncordoned",
        "fits with memory 28Gi instead of 32Gi",
        "12 of 15 fit",
        'fits without "where zone=a"',
    ]
    assert list(client.list_requests()) == []


def test_only_the_cordoned_hosts_that_are_needed_are_named(client):
    racks = {"up": "r1", "big1": "r1", "big2": "r1", "small": "r2"}
    client.put_hosts([host(name, 1 if name == "small" else 8, labels={"rack": rack}) for name, rack in racks.items()])
    for name in ("big1", "big2", "small"):
        client.cordon(name)
    found = client.explain(count=2, resources={"cpu": 1}, constraints=[{"type": "apart", "by": "rack"}])
    assert suggested(client, found) == [
        "fits if small is uncordoned",
        'fits without "apart by rack"',
        "1 of 2 fits",
    ]


def test_the_conflict_leaves_out_members_and_constraints_that_play_no_part(client):
    client.put_hosts([host(f"h{n}", labels={"zone": "ab"[n % 2], "rack": f"r{n % 4}"}) for n in range(8)])
    found = client.explain(
        members=[member("web", 4), member("db", 2), member("log"), member("cache")],
        constraints=[
            {"type": "apart", "by": "host", "members": ["web"]},
            {"type": "apart", "by": "rack", "members": ["db", "cache"]},
            {"type": "together", "by": "host", "soft": True},
            {"type": "together", "by": "zone"},
        ],
    )
    assert (found.conflict.members, found.conflict.constraints, found.conflict.minimal) == (
        ("db", "cache"),
        (1, 3),
        True,
    )
    assert {
        'fits without "together by zone"',
        "fits with 1 of 2 db",
        "fits without the member cache",
    } <= set(suggested(client, found))


def test_members_that_compete_are_cut_in_proportion_or_one_at_a_time(client):
    client.put_hosts([host("h1", 12), host("h2", 0, gpu=1)])
    others = {"name": "render", "resources": {"gpu": 1}}
    found = client.explain(members=[member("web", 10), others, member("db", 5)])
    assert (found.conflict.members, found.conflict.minimal) == (("web", "db"), True)
    counts = [text for text in suggested(client, found) if "cpu" not in text]
    assert counts == ["fits with 8 of 10 web and 4 of 5 db", "fits with 7 of 10 web", "fits with 2 of 5 db"]


def test_the_smallest_skew_that_fits_is_suggested(client):
    client.put_hosts([host("a", 8, labels={"zone": "a"}), host("b", 2, labels={"zone": "b"})])
    found = client.explain(count=7, resources={"cpu": 1}, constraints=[{"type": "spread", "by": "zone"}])
    assert 'fits with max_skew 3 instead of 1 in "spread by zone"' in suggested(client, found)


def test_several_changes_are_combined_when_no_one_is_enough(client):
    client.put_hosts([host("h1", 8, memory="16Gi")])
    found = client.explain(resources={"cpu": 12, "memory": "1Ti"}, where="ssd")
    assert (found.outcome, suggested(client, found)) == (
        "never_fits",
        ['fits without "where ssd", with cpu 8 instead of 12 and with memory 16Gi instead of 1Ti'],
    )


def test_cells_and_pools_are_explained(client):
    client.put_hosts([{**host("h1", 16), "cells": [{"cpu": 8}, {"cpu": 8}]}])
    client.put_pool("san", {"resources": {"volume": "300Gi"}})
    found = client.explain(resources={"cpu": 12}, cells=1, host="h1")
    assert suggested(client, found) == ["fits across 2 NUMA cells", "fits with cpu 8 instead of 12"]
    assert [cause.cause for cause in found.host.members[0].causes] == ["numa"]
    found = client.explain(count=2, resources={"cpu": 1}, shared={"volume": "200Gi"})
    assert suggested(client, found) == ["fits with shared volume 150Gi instead of 200Gi", "1 of 2 fits"]


def test_a_host_is_told_all_that_rules_it_out(client):
    client.put_hosts([host("h1", 8, gpu=2, labels={"zone": "b"})])
    client.submit(count=2, resources={"cpu": 3, "gpu": 0.6})
    client.cordon("h1")
    request = {"resources": {"cpu": 4, "gpu": 0.5, "iops": 1}, "where": {"zone": "a"}, "shared": {"ip": 1}}
    found = client.explain(request, constraints=[{"type": "apart", "by": "rack"}], host="h1")
    assert {cause.cause: cause.detail for cause in found.host.members[0].causes} == {
        "where": "needs zone=a; has zone=b",
        "cordoned": "it is cordoned",
        "resource:cpu": "needs 4; 2 of 8 is free",
        "resource:gpu": "needs 0.5; no device has more than 0.4 free",
        "resource:iops": "needs 1; has none",
        "label:rack": "a constraint goes by rack, and it has no such label",
        "pool:ip": "needs 1; reaches no such pool",
    }
    with pytest.raises(ApiError, match="there is no host h2"):
        client.explain(request, host="h2")


def test_a_plan_and_the_stored_request_show_which_wishes_are_met(client):
    client.put_hosts([{**host("a", 2, labels={"zone": "a"}), "images": ["ci"]}, host("b", 1, labels={"zone": "b"})])
    rules = [{"type": kind, "by": "zone", "soft": True} for kind in ("apart", "together", "spread")]
    request = {"id": "x", "count": 3, "resources": {"cpu": 1}, "prefer": "zone", "image": "ci", "constraints": rules}
    plan = client.plan(request)
    assert [(wish.met, wish.detail) for wish in plan.wishes] == [
        (False, "up to 2 in one zone"),
        (False, "in zone a and b"),
        (True, "1 to 2 in each zone"),
        (True, "3 of 3 on such hosts"),
        (False, "2 of 3 on such hosts"),
    ]
    assert list(client.list_requests()) == []
    placed = client.submit(request)
    for found in (client.explain(placed, host="a"), client.explain(request, host="a")):
        assert (found.outcome, found.instances, found.route) == ("placed", placed.instances, placed.route)
        assert (found.wishes, found.host.members[0].placed) == (plan.wishes, 2)
    assert "Another request has the id x" in client.explain(request, count=1).detail
    with pytest.raises(Refused):
        client.plan(request)


def test_a_soft_group_counts_each_instance_once(client):
    client.put_hosts([host("h1")])
    request = {"resources": {"cpu": 1}, "constraints": [{"type": "apart", "by": "host", "soft": True, "group": "g"}]}
    assert client.explain(client.submit(request)).wishes[0].met
    assert client.plan(request).wishes[0].detail == "up to 2 in one host"


def test_ids_and_groups_stay_within_their_tenant(client):
    client.put_hosts([host("h1")])
    request = {"resources": {"cpu": 1}, "constraints": [{"type": "apart", "by": "host", "group": "g"}]}
    client.submit(request, id="x", tenant="a")
    assert client.explain("x", tenant="a").outcome == "placed"
    assert client.explain(request, id="x", tenant="b").detail == "It fits."
    assert client.explain(request, tenant="a").members[0].reasons == {"group:g": 1}
    with pytest.raises(ApiError, match="not_found"):
        client.explain("x", tenant="b")


def test_a_spent_budget_is_admitted_and_proves_nothing(client):
    client.put_hosts([host("h1", 2)])
    found = client.explain(count=3, resources={"cpu": 1}, budget=1e-6)
    assert (found.outcome, found.cut_short, found.conflict, found.suggestions) == ("undecided", True, None, ())
    counted = client.capacity(members=[member("a"), member("b")], budget=1e-6)
    assert (counted.fits, counted.exact, counted.at_most, counted.cut_short) == (0, False, 1, True)


def test_a_taint_is_named_with_the_way_past_it(client):
    client.put_hosts([host("n1", 4, labels={"ringyard/platform": "openstack"})])
    found = client.explain(resources={"cpu": 1}, host="n1")
    assert (found.outcome, found.members[0].reasons) == ("never_fits", {"taint": 1})
    assert "asks for ringyard/platform=openstack, or names the host" in found.host.members[0].causes[0].detail
