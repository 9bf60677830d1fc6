"""The largest placement that one transaction must carry, and what lies past it."""

import pytest

from tests.support.cluster import host

HOSTS = 2_500


@pytest.mark.integration
def test_the_largest_gang_is_placed_and_larger_ones_disturb_nobody(start_cluster):
    cluster = start_cluster(session_timeout="30s")
    names = [f"{number:04}.compute.example.".ljust(63, "n") for number in range(HOSTS + 1)]
    cluster.add(*(host(name, 4, memory="16Gi") for name in names[:HOSTS]))
    epoch = cluster.ok("GET", "/v1/cluster")["epoch"]

    gang = cluster.submit("largest", count=10_000, resources={"memory": "4Gi"})
    assert gang.hosts == sorted(names[:HOSTS] * 4)
    assert cluster.read("largest").hosts == gang.hosts
    cluster.recount()
    cluster.release_all()

    cluster.add(host(names[HOSTS], 4))
    for too_many in [{"cpu": "1m", "count": 10_001}, {"cpu": "1m", "count": 10**12}, {"cpu": 4, "count": HOSTS + 1}]:
        refusal = cluster.submit("larger", **too_many)
        assert (refusal.status, refusal.outcome) == (413, "too_large"), too_many

    assert cluster.submit("small").status == 201
    assert cluster.ok("GET", "/v1/cluster")["epoch"] == epoch
    cluster.recount()
