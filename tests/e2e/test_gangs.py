"""Requests that no single shard can hold."""

from collections import Counter

from tests.support.cluster import host, request


def test_a_gang_reaches_all_the_room_in_the_cluster_and_no_more(cluster):
    hosts = cluster.add_one_host_per_shard(r1=40, r2=40, r3=40)

    first = cluster.submit("first", count=50)
    assert len(first.hosts) == 50 and first.route["coordinated"]
    assert sorted(instance["index"] for instance in first.body["instances"]) == list(range(50))

    assert cluster.submit("one-too-many", count=71).outcome == "no_room"
    assert cluster.read("one-too-many").status == 404
    cluster.recount()

    second = cluster.submit("second", count=70)
    assert Counter(first.hosts + second.hosts) == dict.fromkeys(hosts.values(), 40)


def test_a_gang_that_one_shard_holds_does_not_trouble_the_coordinator(cluster):
    hosts = cluster.add_one_host_per_shard(r1=4, r2=4, r3=30)
    for name in cluster.live:
        reply = cluster.submit(f"via-{name}", count=10, via=name)
        assert reply.hosts == [hosts["r3"]] * 10 and not reply.route["coordinated"]


def test_members_that_need_different_shards_are_placed_together_or_not_at_all(cluster):
    hosts = cluster.add_one_host_per_shard(r1=8, r2=8, r3=8)
    cluster.add(host(hosts["r1"], 8, gpu=2), host(hosts["r3"], 8, disk="1Ti"))

    def pipeline(request_id: str, trainers: int):
        members = [
            {"name": "loader", "resources": {"cpu": 1, "disk": "100Gi"}},
            {"name": "trainer", "count": trainers, "resources": {"cpu": 1, "gpu": 0.5}},
        ]
        return cluster.call("POST", "/v1/requests", {"id": request_id, "members": members})

    placed = pipeline("fits", trainers=3)
    assert placed.route["coordinated"]
    assert Counter((instance["member"], instance["host"]) for instance in placed.body["instances"]) == {
        ("loader", hosts["r3"]): 1,
        ("trainer", hosts["r1"]): 3,
    }
    assert pipeline("too-big", trainers=2).outcome == "no_room"
    assert cluster.ok("GET", f"/v1/hosts/{hosts['r3']}")["used"]["cpu"] == 1


def test_a_dry_run_of_a_gang_holds_nothing(cluster):
    cluster.add_one_host_per_shard(r1=2, r2=2, r3=2)
    for name in cluster.live:
        assert len(cluster.ok("POST", "/v1/requests?dry_run=true", request("all", count=6), via=name)["instances"]) == 6
    assert cluster.items("requests") == []
    assert cluster.submit("all", count=6).status == 201


def test_a_released_gang_frees_every_shard_at_once(cluster):
    cluster.add_one_host_per_shard(r1=3, r2=3, r3=3)
    uids = set()
    for name in cluster.live * 2:
        reply = cluster.submit("all", count=9)
        assert reply.status == 201
        uids.add(reply.body["uid"])
        cluster.release("all", via=name)
    assert len(uids) == 6
