from decimal import Decimal

from tests.support.cluster import host, request


def test_a_host_shows_exact_capacity_and_use(cluster):
    described = {"resources": {"cpu": 10, "memory": "8Gi"}, "reserved": {"cpu": 2}, "overcommit": {"cpu": 1.15}}
    assert [cluster.call("PUT", "/v1/hosts/h1", described).status for _ in range(2)] == [201, 200]
    cluster.submit("x", "50m", count=3)
    shown = cluster.ok("GET", "/v1/hosts/h1")
    assert shown["capacity"] == {"cpu": Decimal("9.2"), "memory": 8 * 2**30}
    assert shown["used"] == {"cpu": Decimal("0.15"), "memory": 0}
    assert sum(replica["hosts"] for replica in cluster.ok("GET", "/v1/cluster")["replicas"]) == 1


def test_gpu_memory_comes_from_one_device(cluster):
    cluster.add(host("h1", gpu=2, gpu_memory="32Gi"))
    assert cluster.submit("wide", resources={"gpu": 0.1, "gpu_memory": "17Gi"}).outcome == "never_fits"
    placed = cluster.submit("pair", count=2, resources={"gpu_memory": "10Gi"})
    assert sorted(instance["gpus"] for instance in placed.body["instances"]) == [[0], [1]]
    assert cluster.submit("third", resources={"gpu_memory": "10Gi"}).body["reasons"] == {"resource:gpu_memory": 1}


def test_an_id_belongs_to_its_tenant(cluster):
    cluster.add(host("h1"))
    assert [cluster.submit("x", tenant=tenant).status for tenant in "ab"] == [201, 201]
    assert cluster.read("x").status == 404
    cluster.release("x", tenant="a")
    assert [entry["tenant"] for entry in cluster.items("requests")] == ["b"]
    assert cluster.ok("GET", "/v1/requests?tenant=a")["items"] == []
    assert cluster.ok("GET", "/v1/requests?state=pending")["items"] == []


def test_pages_list_everything_once_and_say_when_they_end(cluster):
    cluster.add(*(host(f"h{number}") for number in range(21)))
    pages = [cluster.ok("GET", "/v1/hosts?limit=7")]
    while pages[-1]["next"]:
        pages.append(cluster.ok("GET", f"/v1/hosts?limit=7&cursor={pages[-1]['next']}"))
    assert [len(page["items"]) for page in pages] == [7, 7, 7]
    assert len({entry["name"] for page in pages for entry in page["items"]}) == 21


def test_a_batch_answers_each_request_in_order(cluster):
    cluster.add(host("h1", 4))
    batch = [request("a"), request("a"), request("a", 2), "nonsense", request("big", 5), request("b")]
    results = cluster.ok("POST", "/v1/batch", {"requests": batch})["results"]
    assert [(result["status"], result["body"].get("code")) for result in results] == [
        (201, None),
        (200, None),
        (409, "id_conflict"),
        (400, "invalid"),
        (409, "never_fits"),
        (201, None),
    ]


def test_a_bad_tenant_in_the_query_refuses_the_call_even_where_it_is_not_needed(cluster):
    for path, body in (("batch", {"requests": []}), ("defrag", {})):
        reply = cluster.call("POST", f"/v1/{path}?tenant=a%20b", body)
        assert reply.status == 400 and reply.body["detail"].startswith("tenant:")


def test_a_dry_run_across_shards_holds_nothing(cluster):
    hosts = cluster.add_one_host_per_shard(r1=2, r2=2, r3=2)
    planned = cluster.call("POST", "/v1/requests?dry_run=true", request("x", 2, count=3))
    assert (planned.status, planned.hosts) == (200, sorted(hosts.values()))
    assert cluster.read("x").status == 404
    refused = cluster.call("POST", "/v1/requests?dry_run=true", request("x", 2, count=4))
    assert (refused.outcome, refused.body["fits"]) == ("no_room", 3)
