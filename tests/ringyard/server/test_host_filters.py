from urllib.parse import urlencode

from tests.support.cluster import host


def pages_of(cluster, **query):
    pages = [cluster.ok("GET", f"/v1/hosts?{urlencode(query)}")]
    while pages[-1]["next"]:
        pages.append(cluster.ok("GET", f"/v1/hosts?{urlencode(query | {'cursor': pages[-1]['next']})}"))
    return [[entry["name"] for entry in page["items"]] for page in pages]


def numbers(cluster, **query):
    return sorted(int(name[1:]) for page in pages_of(cluster, limit=4, **query) for name in page)


def test_filters_pick_hosts_from_every_shard_and_follow_each_change(cluster):
    cluster.add(*(host(f"h{n}", labels={"zone": "abc"[n % 3], "age": str(n)}) for n in range(24)))
    assert [len(page) for page in pages_of(cluster, selector="zone=a", limit=4)] == [4, 4]
    assert pages_of(cluster, selector="zone", limit=5) == pages_of(cluster, limit=5)
    assert numbers(cluster, selector="zone in (a,b), age>17, host!=h19") == [18, 21, 22]
    assert pages_of(cluster, selector="nothing") == pages_of(cluster, state="lost") == [[]]

    cluster.ok("POST", "/v1/hosts/h3/cordon")
    cluster.ok("POST", "/v1/hosts/h4/drain")
    cluster.ok("DELETE", "/v1/hosts/h6")
    cluster.add(host("h9", labels={"zone": "b"}), host("h99", labels={"zone": "a"}))
    assert numbers(cluster, selector="zone=a", state="ready") == [0, 12, 15, 18, 21, 99]
    assert (numbers(cluster, state="cordoned"), numbers(cluster, state="draining")) == ([3], [4])


def test_a_bad_filter_is_named(cluster):
    for query in ("selector=zone%20in%20a", "state=idle", "cursor=x&state=ready"):
        reply = cluster.call("GET", f"/v1/hosts?{query}")
        assert (reply.status, reply.body["detail"].split(":")[0]) == (400, query.split("=")[0])
