"""Constraints, groups, pools, wishes and cells, over HTTP against real processes."""

from collections import Counter

import pytest

from tests.support.cluster import host, request


def member(name, cpu, count=1, **fields):
    return {"name": name, "count": count, "resources": {"cpu": cpu}, **fields}


def submit_set(cluster, *members, **fields):
    return cluster.call("POST", "/v1/requests", {"id": "set", "members": members, **fields})


def test_a_tight_set_is_found_across_shards_and_a_tighter_one_is_disproved(cluster):
    cluster.add_one_host_per_shard(r1=10, r2=10, r3=10)
    assert submit_set(cluster, member("a", 7, 3), member("b", 4), member("c", 1)).outcome == "no_room"
    placed = submit_set(cluster, member("a", 5, 2), member("b", 4, 2), member("c", 3, 4))
    assert len(placed.hosts) == 8 and placed.route["coordinated"]


def test_racing_requests_keep_their_group_and_their_pool(cluster):
    cluster.add(*(host(f"h{n}", labels={"rack": f"r{n % 5}"}) for n in range(20)))
    cluster.ok("PUT", "/v1/pools/licences", {"resources": {"matlab": 7}})
    rule = {"type": "apart", "by": "rack", "max": 2, "group": "g"}
    replies = cluster.submit_together([request(f"x{n}", shared={"matlab": 1}, constraints=[rule]) for n in range(16)])
    assert Counter(reply.outcome for reply in replies) == {"placed": 7, "no_room": 9}
    assert max(Counter(int(reply.hosts[0][1:]) % 5 for reply in replies if reply.status == 201).values()) == 2
    assert cluster.submit("more", shared={"matlab": 1}).body["reasons"] == {"pool:matlab": 20}
    assert cluster.submit("other", constraints=[{**rule, "max": 3}]).outcome == "group_conflict"
    assert cluster.submit("other", constraints=[{**rule, "max": 3}], tenant="elsewhere").status == 201


def test_a_pool_is_described_shrunk_and_deleted(cluster):
    cluster.add(host("h1", labels={"zone": "a"}))
    statuses = [
        cluster.call("PUT", "/v1/pools/san", {"resources": {"volume": "1Ti"}, "where": "zone=a"}).status for _ in "12"
    ]
    assert statuses == [201, 200]
    assert cluster.submit("x", shared={"volume": "600Gi"}).body["instances"][0]["pools"] == {"volume": "san"}
    shrunk = cluster.ok("PUT", "/v1/pools/san", {"resources": {"volume": "100Gi"}})
    assert (shrunk["used"], shrunk["capacity"]) == ({"volume": 600 * 2**30}, {"volume": 100 * 2**30})
    assert cluster.submit("y", shared={"volume": "1Gi"}).outcome == "no_room"
    assert cluster.call("DELETE", "/v1/pools/san").outcome == "in_use"
    assert "did you mean 'san'" in cluster.call("GET", "/v1/pools/sam").body["detail"]
    cluster.release("x")
    assert [cluster.call("DELETE", "/v1/pools/san").status for _ in "12"] == [204, 404]
    assert cluster.items("pools") == []


def test_room_in_total_but_in_no_cell_is_its_own_reason(cluster):
    cell = {"cpu": 4, "memory": "8Gi", "gpu": 2}
    cluster.add({**host("h1", memory="16Gi", gpu=4), "cells": [cell, cell]})
    assert cluster.submit("wide", 5, cells=1).outcome == "never_fits"
    spanning = cluster.submit("both", 4, cells=2, resources={"gpu": 2}).body["instances"][0]
    assert (spanning["cells"], spanning["gpus"]) == ([0, 1], [0, 2])
    refused = cluster.submit("one", 3, cells=1)
    assert (refused.outcome, refused.body["reasons"]) == ("no_room", {"numa": 1})
    assert cluster.submit("unbound", 3).status == 201
    assert cluster.ok("GET", "/v1/hosts/h1")["cells_used"] == [{"cpu": 2, "memory": 0}] * 2


def test_wishes_rank_soft_constraints_then_prefer_then_image(cluster):
    cluster.add(
        host("fast", labels={"disk": "ssd"}), {**host("warm"), "images": ["app:1"]}, *(host(f"h{n}") for n in range(9))
    )
    wishes = {"count": 2, "prefer": {"disk": "ssd"}, "image": "app:1"}
    assert cluster.submit("a", **wishes).hosts == ["fast", "fast"]
    assert cluster.submit("b", **wishes, constraints=[{"type": "apart", "by": "host", "soft": True}]).hosts == [
        "fast",
        "warm",
    ]


def test_a_stored_set_can_be_sent_again_as_it_is_shown(cluster):
    cluster.add(host("h1", labels={"rack": "a"}), host("h2", labels={"rack": "b"}))
    rules = [{"type": "apart", "by": "rack", "between": ["b", "a"]}, {"type": "spread", "by": "host", "soft": True}]
    shown = submit_set(cluster, member("a", 1, where="!spot"), member("b", 1, cells=1), constraints=rules).body
    assert submit_set(cluster, *reversed(shown["members"]), constraints=shown["constraints"][::-1]).status == 200


@pytest.mark.parametrize(
    ("fields", "hint"),
    [
        ({"resources": {"memroy": 1}}, "no host has the resource 'memroy'; did you mean 'memory'?"),
        ({"resources": {"gpu": 1}}, "no host has the resource 'gpu'"),
        ({"resources": {"ip": 1}}, "ask for it under `shared`"),
        ({"shared": {"ips": 1}}, "no pool has the resource 'ips'; did you mean 'ip'?"),
        ({"where": {"zoen": "east"}}, "no host has the label 'zoen'; did you mean 'zone'?"),
        ({"where": {"zone": "East"}}, "did you mean 'east'?"),
        ({"constraints": [{"type": "together", "by": "zones"}]}, "did you mean 'zone'?"),
    ],
)
def test_a_name_that_nothing_has_gets_a_suggestion(cluster, fields, hint):
    cluster.add(host("h1", memory="8Gi", labels={"zone": "east"}))
    cluster.ok("PUT", "/v1/pools/net", {"resources": {"ip": 4}})
    refused = cluster.submit("x", **fields)
    assert refused.outcome == "never_fits" and refused.body["detail"].endswith(hint)


def test_a_malformed_set_or_cell_is_invalid_and_names_the_place(cluster):
    for fields, place in [
        ({"constraints": [{"type": "apart", "by": "rack", "members": ["mian"]}]}, "constraints[0].members: "),
        ({"constraints": [{"type": "near", "by": "rack"}]}, "constraints[0].type: "),
        ({"constraints": [{"type": "together", "by": "rack", "max": 2}]}, "constraints[0].max: "),
        ({"constraints": [{"type": "apart", "by": "rack", "max": 0}]}, "constraints[0].max: "),
        ({"constraints": [{"type": "apart", "by": "rack", "between": ["main", "x"]}]}, "constraints[0].between: "),
        ({"constraints": [{"type": "apart", "by": "rack", "group": "g"}] * 2}, "constraints[1].group: "),
        ({"prefer": "zone in (a"}, "prefer: "),
        ({"cells": 0}, "cells: "),
        ({"cells": 2, "resources": {"gpu": 3}}, "cells: "),
    ]:
        refused = cluster.submit("x", **fields)
        assert refused.outcome == "invalid" and refused.body["detail"].startswith(place), refused
    for cells in ([{"cpu": 5}, {"cpu": 4}], [{"disk": "1Gi"}], [{"cpu": 4, "gpu": 1}]):
        refused = cluster.call("PUT", "/v1/hosts/h1", {**host("h1", gpu=2), "cells": cells})
        assert refused.outcome == "invalid" and refused.body["detail"].startswith("cells"), refused
