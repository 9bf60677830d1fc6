"""Scaling a member, changing a request's priority and time limits, and listing a group."""

import json
from datetime import UTC, datetime, timedelta

import pytest

from tests.support.cluster import host


def places(document):
    return [(each["member"], each["index"], each["host"]) for each in document["instances"]]


def scale(cluster, id, count, **more):
    return cluster.call("POST", f"/v1/requests/{id}/resize", {"count": count, **more})


def patch(cluster, id, **fields):
    return cluster.call("PATCH", f"/v1/requests/{id}", fields)


def racks(cluster, **sizes):
    cluster.add(*(host(f"{rack}{n}", 1, labels={"rack": rack}) for rack, size in sizes.items() for n in range(size)))


def test_a_member_scales_under_its_rules_and_the_others_stay(cluster, ringyard):
    cluster.add(*(host(f"h{n}") for n in range(4)))
    cluster.ok("PUT", "/v1/pools/net", {"resources": {"ip": 9}})
    body = {
        "id": "app",
        "members": [{"name": "web", "resources": {"cpu": 1}, "shared": {"ip": 1}}, {"name": "db", "resources": {}}],
        "constraints": [{"type": "apart", "by": "host"}],
    }
    first = places(cluster.ok("POST", "/v1/requests", body))
    assert ringyard("resize", "app", "count=4", "--member", "web").status
    assert places(cluster.read("app").body) == first
    grown = places(json.loads(ringyard("resize", "app", "count=3", "--member", "web", "-o", "json").out))
    assert set(first) < set(grown) and len({name for *_, name in grown}) == 4
    assert cluster.ok("GET", "/v1/pools/net")["used"] == {"ip": 3}
    assert cluster.call("POST", "/v1/requests", body).status == 200
    assert places(scale(cluster, "app", 2, member="web").body) == [each for each in grown if each[1] < 2]
    assert cluster.ok("GET", "/v1/pools/net")["used"] == {"ip": 2}
    cluster.recount()


def test_new_instances_keep_together_spread_and_segments(cluster):
    racks(cluster, a=3, b=3)
    for rule, count, sizes in (
        ({"type": "together", "by": "rack"}, 3, [3]),
        ({"type": "together", "by": "rack", "soft": True}, 3, [3]),
        ({"type": "together", "by": "rack", "group": "g"}, 3, [3]),
        ({"type": "spread", "by": "rack"}, 4, [2, 2]),
        ({"type": "together", "by": "rack", "size": 2}, 4, [2, 2]),
    ):
        cluster.submit("x", count=2, constraints=[rule])
        found = [name[0] for *_, name in places(scale(cluster, "x", count).body)]
        assert sorted(map(found.count, set(found))) == sizes, rule
        assert scale(cluster, "x", 6).status == (200 if rule.get("soft") or rule["type"] == "spread" else 409), rule
        if "size" in rule:
            assert found[0] == found[1] and "multiple" in scale(cluster, "x", 3).body["detail"]
        cluster.release("x")


def test_a_spread_counts_the_racks_that_only_another_member_can_have(cluster):
    racks(cluster, a=1, b=3, c=3)
    members = [
        {"name": "db", "resources": {"cpu": 1}, "where": "rack=a"},
        {"name": "web", "count": 2, "resources": {"cpu": 1}, "where": "rack!=a"},
    ]
    cluster.ok(
        "POST", "/v1/requests", {"id": "x", "members": members, "constraints": [{"type": "spread", "by": "rack"}]}
    )
    assert [scale(cluster, "x", count, member="web").status for count in (5, 4)] == [409, 200]
    assert scale(cluster, "x", 5, member="web").body["reasons"]["constraint"] == 2


def test_a_higher_count_evicts_only_where_its_rules_let_it_go(cluster):
    racks(cluster, a=2, b=2)
    cluster.submit(
        "web", priority=1, preemptible=True, prefer="rack=a", constraints=[{"type": "together", "by": "rack"}]
    )
    for rack in ("a", "b"):
        cluster.submit(f"spot-{rack}", where=f"rack={rack}", preemptible=True)
    assert scale(cluster, "web", 3).status == 409 and cluster.read("spot-a").body["state"] == "placed"
    assert scale(cluster, "web", 2).status == 200
    assert [cluster.read(f"spot-{rack}").body["state"] for rack in "ab"] == ["preempted", "placed"]


def test_a_higher_count_leaves_a_waiter_its_room(cluster):
    racks(cluster, a=3)
    cluster.submit("web")
    cluster.submit("wide", count=3, wait="1m")
    assert scale(cluster, "web", 2).body["reasons"]["reserved"] == 2


def test_a_quota_binds_a_higher_count_and_a_lower_one_starts_a_waiter(cluster):
    racks(cluster, a=4)
    cluster.ok("PUT", "/v1/tenants/default", {"quota": {"cpu": 3}})
    cluster.submit("web", count=2)
    assert (scale(cluster, "web", 4).body["code"], scale(cluster, "web", 3).status) == ("quota", 200)
    assert cluster.submit("next", wait="1m").status == 202
    assert scale(cluster, "next", 2).body["code"] == "not_placed"
    scale(cluster, "web", 2)
    assert cluster.ok("GET", "/v1/requests/next?wait=20")["state"] == "placed"
    cluster.ok("DELETE", "/v1/tenants/default")


def test_a_waiter_keeps_its_age_and_goes_by_its_new_priority(cluster, ringyard):
    racks(cluster, a=1)
    cluster.submit("running")
    _, young = (cluster.submit(id, wait="1m").body for id in ("old", "young"))
    assert ringyard("update", "young", "--priority", 5, "--wait", "forever").status == 0
    now = cluster.read("young").body
    assert (now["position"], now["wait"], now["submitted_at"]) == (1, "forever", young["submitted_at"])
    assert patch(cluster, "old", wait=None).status == 400
    patch(cluster, "old", wait="1ms")
    assert cluster.ok("GET", "/v1/requests/old?wait=20")["state"] == "expired"
    assert patch(cluster, "old", wait="1h").body["code"] == "not_placed"


def test_placed_work_gets_a_limit_loses_it_and_becomes_a_victim(cluster, ringyard):
    racks(cluster, a=2)
    cluster.submit("short")
    patch(cluster, "short", max_runtime="1ms")
    assert cluster.ok("GET", "/v1/requests/short?wait=20&state=placed")["state"] == "expired"
    cluster.submit("spot", count=2, preemptible=True, max_runtime="1h")
    assert ringyard("update", "spot", "--max-runtime", "none", "--priority", -77).status == 0
    assert "max_runtime" not in cluster.read("spot").body
    assert [each["id"] for each in cluster.submit("other", priority=-76).body["evicts"]] == ["spot"]


def test_backfilled_work_gets_no_time_that_would_delay_the_waiter(cluster):
    racks(cluster, a=2)
    cluster.submit("running", max_runtime="1h")
    cluster.submit("wide", count=2, wait="2h")
    assert cluster.submit("backfill", max_runtime="10m").status == 201
    assert patch(cluster, "backfill", max_runtime="30m").status == 200
    for longer in ("2h", None):
        assert patch(cluster, "backfill", max_runtime=longer).body["reasons"] == {"reserved": 1}
    assert cluster.read("backfill").body["max_runtime"] == 1800


def test_work_gets_no_time_that_runs_into_maintenance(cluster):
    racks(cluster, a=1)
    start = (datetime.now(UTC) + timedelta(hours=1)).isoformat()
    cluster.ok("PUT", "/v1/reservations/switch", {"where": "rack=a", "start": start})
    cluster.submit("x", max_runtime="10m")
    replies = [patch(cluster, "x", max_runtime=limit) for limit in ("20m", "2h")]
    cluster.ok("DELETE", "/v1/reservations/switch")
    assert (replies[0].status, replies[1].body["reasons"]) == (200, {"reservation:switch": 1})


@pytest.mark.parametrize(
    ("method", "body", "cause"),
    [
        ("POST", {"count": 0}, "release the request"),
        ("POST", {"count": 1.5}, "count"),
        ("POST", {"count": 2, "resources": {"cpu": 1}}, "either"),
        ("POST", {"count": 2, "member": "mian"}, "did you mean"),
        ("PATCH", {}, "at least one"),
        ("PATCH", {"preemptible": True}, "preemptible"),
        ("PATCH", {"priority": 1, "max_runtime": 0}, "max_runtime"),
    ],
)
def test_a_bad_edit_changes_nothing(cluster, method, body, cause):
    racks(cluster, a=2)
    cluster.submit("x")
    before = cluster.read("x").body
    reply = cluster.call(method, "/v1/requests/x" + "/resize" * (method == "POST"), body)
    assert reply.status == 400 and cause in reply.body["detail"]
    assert cluster.read("x").body == before


def test_a_groups_requests_are_listed(cluster, ringyard):
    racks(cluster, a=3)
    for id, group in (("db-1", "db"), ("db-2", "db"), ("web", "web")):
        cluster.submit(id, constraints=[{"type": "apart", "by": "host", "group": group}])
    assert [row[0] for row in ringyard("requests", "--group", "db").rows[1:]] == ["db-1", "db-2"]
