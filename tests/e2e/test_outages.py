"""Pauses, crashes under load, and a store that goes away."""

import threading
from concurrent.futures import ThreadPoolExecutor, wait

from ringyard import Client
from tests.support.cluster import host
from tests.support.waiting import eventually


def test_a_replica_paused_past_its_expiry_trusts_nothing_that_it_remembers(own_cluster):
    cluster = own_cluster
    hosts = cluster.add_one_host_per_shard(r2=4)
    cluster.add(host(hosts["r2"], 4, licence=1))
    assert cluster.submit("licensed", 0.5, resources={"licence": 1}).status == 201

    cluster.pause("r2")
    cluster.settle()
    # r2 remembers free cores and no free licence. Turn both around.
    cluster.release("licensed")
    assert cluster.submit("usurper", 3).status == 201
    with ThreadPoolExecutor(5) as pool:
        too_late = [pool.submit(cluster.submit_until_answered, f"late-{number}", 3, via="r2") for number in range(4)]
        in_luck = pool.submit(cluster.submit_until_answered, "lucky", 0.5, via="r2", resources={"licence": 1})
        answered, _ = wait([*too_late, in_luck], timeout=0.3)  # The calls reach its socket while it still sleeps.
        cluster.resume("r2")
    assert not answered
    assert [future.result().outcome for future in too_late] == ["no_room"] * 4
    assert in_luck.result().outcome == "placed"

    cluster.settle()
    assert cluster.owners() == {hosts["r2"]: "r2"}
    assert {request["id"] for request in cluster.items("requests")} == {"usurper", "lucky"}
    cluster.recount()


def test_without_zookeeper_replicas_answer_503_and_then_recover_unaided(own_cluster):
    cluster = own_cluster
    cluster.add(*(host(f"h{number}", 1) for number in range(24)))
    gang = cluster.submit("gang", count=20)

    cluster.zookeeper.kill()
    for name in cluster.live:
        eventually(lambda name=name: cluster.call("GET", "/readyz", via=name).status == 503)
        assert cluster.call("GET", "/healthz", via=name).status == 200
        # Shorter than a store call's deadline, so these answers cannot have waited for one.
        for method, path, body in [
            ("POST", "/v1/requests", {"id": "rest", "count": 4, "resources": {"cpu": 1}}),
            ("POST", "/v1/requests", {"id": "huge", "resources": {"cpu": 100}}),
            ("GET", "/v1/hosts", None),
            ("DELETE", "/v1/requests/absent", None),
        ]:
            reply = cluster.call(method, path, body, via=name, timeout=8)
            assert (reply.status, reply.outcome) == (503, "unavailable") and reply.headers["Retry-After"]

    cluster.zookeeper.start()
    cluster.settle()
    assert len(cluster.submit_until_answered("rest", count=4).hosts) == 4
    assert cluster.read("gang").hosts == gang.hosts
    cluster.recount()


def test_what_was_acknowledged_survives_the_death_of_every_process(own_cluster):
    cluster = own_cluster
    cluster.add(*(host(f"h{number}", 4, gpu=2) for number in range(24)))
    cluster.ok("POST", "/v1/hosts/h0/cordon")
    placed = {f"job-{size}": cluster.submit(f"job-{size}", count=size, resources={"gpu": 0.5}) for size in (1, 9, 50)}
    assert cluster.submit("released").status == 201
    cluster.release("released")

    cluster.zookeeper.kill()
    cluster.kill("r1", "r2", "r3")
    cluster.zookeeper.start()
    cluster.start("r3", "newcomer")
    cluster.settle()

    stored = {request["id"]: request["instances"] for request in cluster.items("requests")}
    assert stored == {name: reply.body["instances"] for name, reply in placed.items()}
    assert cluster.ok("GET", "/v1/hosts/h0")["state"] == "cordoned"
    assert cluster.submit("job-9", count=9, resources={"gpu": 0.5}).status == 200
    cluster.recount()
    cluster.release_all()


def test_load_through_the_death_of_a_replica_and_of_zookeepers_leader_is_placed_exactly_once(start_cluster):
    cluster = start_cluster(zookeeper_nodes=3)
    cluster.add(*(host(f"h{number}", 1000) for number in range(30)))
    acknowledged, enough = {}, threading.Event()

    def keep_submitting(caller: int) -> None:
        with Client(cluster.urls[caller % 3 :] + cluster.urls[: caller % 3], timeout=60) as client:
            for number in range(1000):
                placed = client.submit(id=f"job-{caller}-{number}", count=1 + number % 3, resources={"cpu": 1})
                acknowledged[placed.id] = placed.uid
                if enough.wait(0.01):
                    return

    def await_progress() -> None:
        goal = len(acknowledged) + 50
        eventually(lambda: len(acknowledged) >= goal or any(caller.done() for caller in callers), seconds=90)

    with ThreadPoolExecutor(6) as pool:
        callers = [pool.submit(keep_submitting, number) for number in range(6)]
        try:
            await_progress()
            cluster.zookeeper.leader().kill()
            await_progress()
            cluster.kill("r1")
            cluster.settle()
            await_progress()
        finally:
            enough.set()
    for caller in callers:
        caller.result()

    assert {request["id"]: request["uid"] for request in cluster.items("requests")} == acknowledged
    cluster.recount()
