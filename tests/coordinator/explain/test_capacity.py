"""How many more fit, through the client and a real cluster."""

from random import Random

import pytest

from ringyard import Refused
from tests.support.cluster import host


def summary(found):
    return found.fits, found.exact, found.limited_by


def test_the_count_of_identical_instances_is_the_most_that_can_be_placed(client):
    random, counts = Random(3), set()
    for number in range(9):
        cells = [{"cpu": random.randint(4, 12), "gpu": random.randint(0, 3)} for _ in range(random.randint(1, 3))]
        totals = {name: sum(cell[name] for cell in cells) for name in ("cpu", "gpu")}
        client.put_hosts([{**host(f"h{number}", **totals, labels={"zone": "abc"[number % 3]}), "cells": cells}])
    for number, zones in enumerate(["a", "ab", "bc", "c"]):
        sizes = {"ip": random.randint(2, 9), "volume": random.randint(5, 30)}
        client.put_pool(f"p{number}", {"resources": sizes, "where": {"zone": list(zones)}})
    client.submit(count=5, resources={"cpu": 1, "gpu": 0.4}, shared={"ip": 1}, cells=1, strategy="spread")
    for _ in range(25):
        cells = random.choice([None, 1, 2])
        shape = {
            "resources": {"cpu": random.randint(1, 6), "gpu": random.choice([0, 2] if cells == 2 else [0, 0.3, 1, 2])},
            "shared": random.choice([{}, {"ip": 1}, {"ip": 1, "volume": 4}]),
            "cells": cells,
        }
        found = client.capacity(shape)
        assert found.exact and (not found.fits or len(client.plan(shape, count=found.fits).instances) == found.fits)
        with pytest.raises(Refused, match=r"no_room|never_fits"):
            client.plan(shape, count=found.fits + 1)
        counts.add(found.fits)
    assert len(counts) > 5


def test_counting_goes_past_the_size_of_a_request(client):
    client.put_hosts(
        [{**host("h1", 64, memory="1Ti"), "cells": [{"cpu": 32}, {"cpu": 32}]}, host("h2", 8, memory="1Ti")]
    )
    assert summary(client.capacity(resources={"cpu": "1m"}, cells=1)) == (72_000, True, "resource:cpu")
    assert summary(client.capacity(resources={"cpu": "1m", "memory": "1Gi"}, count=100)) == (
        20,
        True,
        "resource:memory",
    )
    client.put_pool("net", {"resources": {"ip": 65_534}})
    assert summary(client.capacity(resources={"cpu": "1m"}, shared={"ip": 1})) == (65_534, True, "pool:ip")
    for constraints in ([], [{"type": "apart", "by": "host"}]):
        endless = client.capacity(resources={}, constraints=constraints)
        assert (endless.exact, endless.at_most) == (False, None)


def test_of_two_resources_that_allow_equally_many_the_one_that_is_used_up_is_named(client):
    client.put_hosts([host("h1", 96, gpu=8), {**host("h2", 12, labels={"split": "y"}), "cells": [{"cpu": 6}] * 2}])
    assert summary(client.capacity(resources={"cpu": 40, "gpu": 4})) == (2, True, "resource:gpu")
    assert summary(client.capacity(resources={"cpu": 4}, cells=1, where="split")) == (2, True, "numa")


def test_each_copy_of_a_set_keeps_its_own_rules_and_all_share_a_group(client):
    client.put_hosts([host("a", 9), host("b", 3)])
    pair, apart = {"count": 2, "resources": {"cpu": 1}}, {"type": "apart", "by": "host"}
    assert summary(client.capacity(pair)) == (6, True, "resource:cpu")
    assert summary(client.capacity(pair, constraints=[apart])) == (3, True, "constraints")
    assert summary(client.capacity(pair, constraints=[{**apart, "max": 2, "group": "g"}])) == (2, True, "constraints")
    members = [{"name": "x", "resources": {"cpu": 2}}, {"name": "y", "resources": {"cpu": 4}}]
    assert summary(client.capacity(members=members)) == (1, True, "packing")


def test_a_set_that_fits_more_often_than_can_be_tried_gets_a_lower_bound(client):
    client.put_hosts([host("h1", 100_000)])
    found = client.capacity(members=[{"name": name, "count": 2_000, "resources": {"cpu": 1}} for name in "ab"])
    assert (found.fits, found.exact, found.at_most) == (2, False, 25) and "lower bound" in found.detail


def test_an_empty_cluster_has_no_room(client):
    found = client.capacity(resources={"cpu": 1})
    assert (found.fits, found.exact, found.detail) == (0, True, "No more fit. The cluster has no hosts.")


def test_no_more_are_counted_than_the_quota_allows(client):
    client.put_hosts([host("h1", 32, gpu=8, gpu_memory="128Gi")])
    client.put_tenant("capped", quota={"cpu": 5, "gpu": 2})
    client.submit(tenant="capped", resources={"cpu": 1})
    assert summary(client.capacity(tenant="capped", resources={"cpu": 2})) == (2, True, "quota")
    assert summary(client.capacity(tenant="capped", resources={"gpu_memory": "4Gi"})) == (8, True, "quota")
    client.delete_tenant("capped")
