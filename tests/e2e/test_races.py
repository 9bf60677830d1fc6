"""Many callers at once. Each outcome is exact: a lost race is no excuse for a refusal, or for overbooking."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from tests.support.cluster import host, request


def outcomes(replies) -> Counter:
    return Counter(reply.outcome for reply in replies)


def test_a_stampede_takes_every_slot_once(cluster):
    cluster.add(*(host(f"h{number}", 12) for number in range(15)))
    replies = cluster.submit_together([request(f"job-{number}") for number in range(240)])
    assert outcomes(replies) == {"placed": 180, "no_room": 60}


def test_a_stampede_for_gpu_shares_overbooks_no_device(cluster):
    cluster.add(*(host(f"h{number}", 64, gpu=2) for number in range(8)))
    replies = cluster.submit_together([request(f"job-{number}", resources={"gpu": 0.3}) for number in range(64)])
    assert outcomes(replies) == {"placed": 48, "no_room": 16}


def test_of_rival_gangs_as_many_win_as_fit(cluster):
    cluster.add_one_host_per_shard(r1=4, r2=4, r3=4)
    for size, winners in [(7, 1), (5, 2), (12, 1), (6, 2)]:
        replies = cluster.submit_together([request(f"gang-{number}", count=size) for number in range(6)])
        assert outcomes(replies) == {"placed": winners, "no_room": 6 - winners}
        cluster.recount()
        cluster.release_all()


def test_gangs_and_singles_that_just_fit_are_all_placed(cluster):
    cluster.add_one_host_per_shard(r1=20, r2=20, r3=20)
    for _ in range(3):
        rivals = [request(f"single-{number}") for number in range(18)]
        rivals[3:3] = [request("gang-a", count=21), request("gang-b", count=21)]
        assert outcomes(cluster.submit_together(rivals)) == {"placed": 20}
        cluster.release_all()


def test_one_id_sent_to_every_replica_is_placed_once(cluster):
    cluster.add_one_host_per_shard(r1=4, r2=4, r3=4)
    for count in (1, 4, 6, 12):
        replies = cluster.submit_together([request("same", count=count)] * 12)

        assert Counter(reply.status for reply in replies) == {201: 1, 200: 11}
        assert len({(reply.body["uid"], *reply.hosts) for reply in replies}) == 1
        cluster.recount()
        cluster.release("same")


def test_of_different_requests_under_one_id_only_one_stands(cluster):
    cluster.add_one_host_per_shard(r1=16, r2=16, r3=16)
    replies = cluster.submit_together([request("contested", cpu) for cpu in range(1, 10)])

    assert outcomes(replies) == {"placed": 1, "id_conflict": 8}
    (winner,) = (reply for reply in replies if reply.status == 201)
    assert cluster.read("contested").body["instances"] == winner.body["instances"]


def test_a_release_sent_to_every_replica_is_credited_once(cluster):
    cluster.add_one_host_per_shard(r1=4, r2=4, r3=4)
    assert cluster.submit("stays", count=5).status == 201
    assert cluster.submit("goes", count=7).status == 201

    with ThreadPoolExecutor(9) as pool:
        list(pool.map(lambda name: cluster.release("goes", via=name), cluster.live * 3))

    assert sum(entry["used"].get("cpu", 0) for entry in cluster.items("hosts")) == 5


def test_callers_who_never_ask_for_more_than_there_is_are_never_refused(cluster):
    cluster.add_one_host_per_shard(r1=4, r2=4, r3=4)

    def place_and_release(caller: int) -> Counter:
        seen = Counter()
        for _ in range(15):
            seen[cluster.submit(f"caller-{caller}", count=2).status] += 1
            cluster.release(f"caller-{caller}")
        return seen

    with ThreadPoolExecutor(6) as pool:
        assert sum(pool.map(place_and_release, range(6)), Counter()) == {201: 90}
