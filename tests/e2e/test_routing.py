"""How a request finds its shard: in turn, by kicks, and past shards that are full."""

from collections import Counter

from tests.support.cluster import host
from tests.support.waiting import eventually


def routes_of_dry_runs(cluster, count: int) -> list[list[str]]:
    body = {"resources": {"cpu": 1}}
    return [cluster.ok("POST", "/v1/requests?dry_run=true", body, via="r1")["route"]["shards"] for _ in range(count)]


def await_turns(cluster, *shards: str) -> None:
    """Wait until r1 has heard who has room, and sends work straight to just these shards."""
    eventually(lambda: sorted(routes_of_dry_runs(cluster, 2 * len(shards))) == sorted([[name] for name in shards] * 2))


def test_the_hosts_are_shared_out_fairly_and_every_replica_tells_the_same(cluster):
    cluster.add(*(host(f"rack{number // 20}-{number % 20}") for number in range(300)))
    shares = Counter(cluster.owners().values())

    assert shares.keys() == {"r1", "r2", "r3"} and all(65 <= share <= 135 for share in shares.values())
    for name in cluster.live:
        replicas = cluster.ok("GET", "/v1/cluster", via=name)["replicas"]
        assert {replica["name"]: replica["url"] for replica in replicas} == dict(
            zip(cluster.live, cluster.urls, strict=True)
        )

    def reported_shares():
        return {replica["name"]: replica["hosts"] for replica in cluster.ok("GET", "/v1/cluster")["replicas"]}

    assert eventually(lambda: reported_shares() == shares)


def test_requests_go_to_the_shards_in_turn(cluster):
    hosts = cluster.add_one_host_per_shard(r1=50, r2=50, r3=50)
    await_turns(cluster, "r1", "r2", "r3")

    replies = [cluster.submit(f"turn-{number}", via="r1") for number in range(30)]

    placers = [reply.route["shards"][-1] for reply in replies]
    assert Counter(placers) == {"r1": 10, "r2": 10, "r3": 10}
    assert [reply.hosts for reply in replies] == [[hosts[placer]] for placer in placers]
    assert [(reply.route["shards"], reply.route["coordinated"]) for reply in replies] == [
        ([name], False) for name in placers
    ]


def test_a_shard_that_cannot_fit_a_request_kicks_it_on(cluster):
    hosts = cluster.add_one_host_per_shard(r1=16, r2=16, r3=16)
    cluster.add(host(hosts["r2"], 16, labels={"disk": "nvme"}))
    await_turns(cluster, "r1", "r2", "r3")

    replies = [cluster.submit(f"picky-{number}", via="r1", where={"disk": "nvme"}) for number in range(6)]

    for reply in replies:
        tried = reply.route["shards"]
        assert reply.hosts == [hosts["r2"]] and not reply.route["coordinated"]
        assert tried[-1] == "r2" and len(set(tried)) == len(tried)
    assert any(len(reply.route["shards"]) > 1 for reply in replies)


def test_a_full_shard_bows_out_and_returns_when_it_has_room(cluster):
    hosts = cluster.add_one_host_per_shard(r1=8, r2=8, r3=8)
    assert cluster.submit("filler", 8, where={"host": hosts["r2"]}).status == 201
    await_turns(cluster, "r1", "r3")

    cluster.release("filler")

    await_turns(cluster, "r1", "r2", "r3")


def test_room_freed_through_one_replica_is_found_at_once_through_any_other(cluster):
    cluster.add_one_host_per_shard(r1=2, r2=2, r3=2)
    placed = {name: cluster.submit(name, 2).hosts for name in ("a", "b", "c")}
    assert cluster.submit("d", 2).outcome == "no_room"

    for releaser in cluster.live:
        for submitter in cluster.live:
            for name, hosts in placed.items():
                cluster.release(name, via=releaser)
                assert cluster.submit(name, 2, via=submitter).hosts == hosts


def test_a_host_can_be_used_the_moment_it_is_acknowledged(cluster):
    for number in range(9):
        cluster.add(host(f"new-{number}", 1))
        assert cluster.submit(f"job-{number}").hosts == [f"new-{number}"]


def test_a_refusal_counts_the_hosts_of_every_shard(cluster):
    cluster.add(*(host(f"east-{number}", 8, labels={"site": "east"}) for number in range(15)))
    cluster.add(*(host(f"west-{number}", 2, labels={"site": "west"}) for number in range(11)))
    cluster.add(host("west-big", 8, labels={"site": "west"}))
    cluster.ok("POST", "/v1/hosts/west-big/cordon")

    for name in cluster.live:
        refusal = cluster.submit("job", 4, via=name, where={"site": "west"})
        assert refusal.outcome == "no_room"
        assert +Counter(refusal.body["reasons"]) == {"where": 15, "cordoned": 1, "resource:cpu": 11}
    assert cluster.submit("job", 9).outcome == "never_fits"
