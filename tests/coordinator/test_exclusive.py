"""An exclusive instance has its host to itself: under races, in sets, in the queue, with eviction and through moves."""

from collections import Counter

import pytest

from tests.support.cluster import host, request


def hosts_of(reply):
    return [each["host"] for each in reply.body["instances"]]


def started(cluster, id):
    return cluster.call("GET", f"/v1/requests/{id}?wait=20")


def test_it_takes_only_an_empty_host_and_nothing_joins_it(cluster):
    cluster.add(host("busy"), host("idle"))
    cluster.submit("small", where="host=busy")
    assert cluster.submit("two", count=2, exclusive=True).body["fits"] == 1
    placed = cluster.submit("test", exclusive=True)
    assert hosts_of(placed) == ["idle"] and placed.body["members"][0]["exclusive"]
    assert cluster.ok("GET", "/v1/hosts/idle")["exclusive"]
    for resources in ({"cpu": 1}, {}):
        refused = cluster.call("POST", "/v1/requests", {"resources": resources, "where": "host=idle"})
        assert refused.body["reasons"] == {"where": 1, "exclusive": 1}
    work = {"id": "found", "host": "idle", "resources": {"cpu": 1}}
    assert cluster.ok("POST", "/v1/adoptions", {"work": [work]})["results"][0]["body"]["reasons"] == {"exclusive": 1}
    assert cluster.call("POST", "/v1/requests/test/resize", {"resources": {"cpu": 8}}).status == 200
    cluster.release("test")
    assert cluster.submit("again", count=2, where="host=idle").status == 201


def test_racing_requests_never_share_with_an_exclusive_one(cluster):
    cluster.add(*(host(f"h{n}") for n in range(9)))
    bodies = [request(f"r{n}", exclusive=n % 2 == 0, count=1 + n % 3 // 2, strategy="spread") for n in range(30)]
    placed = [reply for reply in cluster.submit_together(bodies) if reply.status == 201]
    on_host = Counter(name for reply in placed for name in hosts_of(reply))
    alone = [name for reply in placed if reply.body["members"][0].get("exclusive") for name in hosts_of(reply)]
    assert len(on_host) > 1 and all(on_host[name] == 1 for name in alone)


def test_the_members_of_one_set_keep_off_each_others_hosts(cluster):
    members = [
        {"name": "test", "count": 2, "resources": {"cpu": 1}, "exclusive": True},
        {"name": "driver", "count": 2, "resources": {"cpu": 4}},
    ]
    body = {"members": members, "constraints": [{"type": "spread", "by": "host", "soft": True}]}
    cluster.add(host("a"), host("b"))
    assert cluster.call("POST", "/v1/requests", body).body["code"] == "no_room"
    cluster.add(host("c", 2))
    test, other, driver, beside = hosts_of(cluster.call("POST", "/v1/requests", body))
    assert driver == beside and len({test, other, driver}) == 3


def test_a_waiter_is_not_starved_by_small_work(cluster):
    cluster.add(host("h"))
    cluster.submit("small")
    assert cluster.submit("test", exclusive=True, wait="1m").status == 202
    assert cluster.submit("later", wait="1m").status == 202
    cluster.release("small")
    assert started(cluster, "test").body["state"] == "placed"
    assert cluster.read("later").body["state"] == "pending"
    cluster.release("test")
    assert started(cluster, "later").body["state"] == "placed"


def test_it_evicts_a_whole_host_of_the_fewest_and_is_evicted_for_any_joiner(cluster):
    cluster.add(host("pinned"), host("three"), host("two"))
    cluster.submit("stays", where="host=pinned")
    for name, count in (("pinned", 1), ("three", 3), ("two", 2)):
        for number in range(count):
            cluster.submit(f"{name}{number}", where=f"host={name}", preemptible=True)
    placed = cluster.submit("test", exclusive=True, priority=1, preemptible=True)
    assert [each["id"] for each in placed.body["evicts"]] == ["two0", "two1"]
    urgent = cluster.submit("urgent", count=2, where="host=two", priority=2)
    assert [each["id"] for each in urgent.body["evicts"]] == ["test"]
    cluster.release("urgent")
    gang = cluster.submit("gang", count=2, exclusive=True, priority=3)
    assert sorted(hosts_of(gang)) == ["three", "two"] and len(gang.body["evicts"]) == 3


def test_a_quota_counts_the_whole_host(cluster):
    cluster.add(host("gpus", 4, gpu=8), host("large", 16), host("small", 4), host("spare", 4))
    cluster.ok("PUT", "/v1/tenants/lab", {"quota": {"cpu": 10, "gpu": 4}})

    def alone(id, **more):
        return cluster.submit(id, tenant="lab", exclusive=True, **more)

    for where in ("host=gpus", "host=large"):
        refused = alone("x", where=where).body
        assert refused["code"] == "quota" and "whole host" in refused["detail"]
    assert sorted(hosts_of(alone("a")) + hosts_of(alone("b", prefer="host=large"))) == ["small", "spare"]
    assert cluster.ok("GET", "/v1/tenants/lab")["used"]["cpu"] == 8
    assert cluster.submit("plain", 3, tenant="lab").body["code"] == "quota"
    assert alone("c", wait="1m").status == 202
    cluster.release("a", tenant="lab")
    assert cluster.ok("GET", "/v1/requests/c?tenant=lab&wait=20")["state"] == "placed"
    cluster.ok("DELETE", "/v1/tenants/lab")


@pytest.mark.parametrize("more", [{}, {"wait": "1m"}])
def test_a_set_takes_a_mix_of_sizes_that_its_quota_allows(cluster, more):
    cluster.add(host("small", 4), host("medium", 12), host("medium2", 12), host("large", 16), host("large2", 16))
    cluster.ok("PUT", "/v1/tenants/lab", {"quota": {"cpu": 16}})
    placed = cluster.submit("pair", count=2, tenant="lab", exclusive=True, **more)
    assert sorted(name.rstrip("2") for name in hosts_of(placed)) == ["medium", "small"]
    cluster.release("pair", tenant="lab")
    cluster.ok("DELETE", "/v1/tenants/lab")


def test_a_move_keeps_both_hosts_to_itself(cluster):
    cluster.add(host("a"), host("b"))
    cluster.submit("test", exclusive=True, prefer="host=a")
    cluster.submit("small")
    for id, target in (("test", "b"), ("small", "a")):
        assert cluster.call("POST", f"/v1/requests/{id}/move", {"target": target}).body["reasons"] == {"exclusive": 1}
    assert cluster.ok("POST", "/v1/hosts/a/drain?dry_run=true")["steps"] == []
    cluster.add(host("c"))
    assert cluster.ok("POST", "/v1/requests/test/move", {"source": "a"})["moves"][0]["target"] == "c"
    assert cluster.submit("x", where="host!=b").body["reasons"]["exclusive"] == 2
    cluster.ok("POST", "/v1/requests/test/move/confirm")
    assert hosts_of(cluster.submit("x", where="host!=b")) == ["a"]


def test_explain_names_exclusive_use_a_cordons_reason_and_a_hosts_size(cluster):
    cluster.add(host("h", gpu=1))
    cluster.submit("test", exclusive=True)
    cluster.ok("POST", "/v1/hosts/h/cordon", {"reason": "the fan"})
    cluster.ok("POST", "/v1/hosts/h/cordon", {"reason": "ECC", "gpus": [0]})
    body = {"resources": {"gpu": 1}, "where": "resource:cpu>8 or fast"}
    (verdict,) = cluster.ok("POST", "/v1/explain?host=h", body)["host"]["members"]
    details = {each["cause"]: each["detail"] for each in verdict["causes"]}
    assert details.pop("resource:gpu").endswith("GPU 0 is cordoned: ECC")
    assert details == {
        "where": "needs fast or resource:cpu>8; has no fast and resource:cpu=8",
        "cordoned": "it is cordoned: the fan",
        "exclusive": "an instance has it to itself",
    }
