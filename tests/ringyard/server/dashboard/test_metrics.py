import asyncio
import json
import re
from pathlib import Path
from types import SimpleNamespace

from prometheus_client.parser import text_string_to_metric_families

from ringyard.server.metrics.collector import MOST_RESOURCES
from tests.support import http
from tests.support.cluster import host, request
from tests.support.up import running_up

ROOT = Path(__file__).parents[4]


def samples(text):
    """By name without the prefix, followed by the values of the labels."""
    found = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    assert all(sample.name.startswith("ringyard_") for sample in found)
    return {" ".join([each.name.removeprefix("ringyard_"), *each.labels.values()]): each.value for each in found}


async def scrape(door):
    return samples((await door.call("GET", "/metrics")).body.decode())


async def scrape_until(door, name, value):
    async with asyncio.timeout(30):
        while (found := await scrape(door)).get(name) != value:
            await asyncio.sleep(0.05)
    return found


async def test_each_outcome_is_counted_once_and_dry_runs_never(door):
    await door.rig.add(host("h1", 4, memory="1Gi"), host("h2", 2))
    await door.call("POST", "/v1/hosts/h2/cordon")
    apart = [{"type": "apart", "by": "host", "group": "db"}]
    batch = [request("a", 1.5), request("a", 1.5), request("set", constraints=apart), request("huge", 5)]
    await door.call("POST", "/v1/batch", {"requests": batch})
    for target, body in [("", request("big", 4)), ("", {"oops": 1}), ("?dry_run=true", request("dry", 4))]:
        await door.call("POST", f"/v1/requests{target}", body)
    expected = {
        "placements_total shard": 1,
        "placements_total coordinator": 1,
        "repeats_total": 1,
        "refusals_total never_fits": 1,
        "refusals_total no_room": 1,
        "refusals_total quota": 0,
        "http_errors_total invalid": 1,
        "submit_seconds_count": 5,
        "submit_seconds_bucket +Inf": 5,
        "hosts ready": 1,
        "hosts cordoned": 1,
        "instances": 2,
        "capacity cpu": 6,
        "capacity memory": 2**30,
        "used cpu": 2.5,
        "free cpu": 1.5,
        "ready": 1,
        "coordinator": 1,
        "queue_depth": 0,
    }
    found = await scrape(door)
    assert {name: found[name] for name in expected} == expected
    assert found["store_commit_seconds_count"] > 0 and found["submit_seconds_sum"] > 0


async def test_a_waiter_is_followed_from_the_queue_to_its_place(door):
    assert (await door.call("POST", "/v1/requests", request("x", wait="1h"))).status == 202
    found = await scrape_until(door, "queue_depth", 1)
    assert found["queued_total"] == 1 and 0 < found["queue_oldest_seconds"] < 60
    await door.rig.add(host("h1"))
    found = await scrape_until(door, "queue_depth", 0)
    assert (found["placements_total queue"], found["queue_wait_seconds_count"]) == (1, 1)


async def test_users_names_add_only_so_many_series(door):
    await door.rig.add(*(host(f"h{number}", **{f"odd{number}": 1}) for number in range(100)))
    await door.call("POST", "/v1/requests", request("mine", tenant="private"))
    found = await scrape(door)
    capacities = [name for name in found if name.startswith("capacity ")]
    assert len(capacities) == MOST_RESOURCES and "capacity cpu" in capacities
    assert not re.search("mine|private|h1", " ".join(found))


async def test_a_full_replica_can_still_be_scraped_and_counts_what_it_sheds(door):
    door.admission.shares.add("default", door.admission.ceiling - 1)
    door.connections.lane.arriving = 1
    await door.connect(b"POST /v1/requests HTTP/1.1\r\nHost: localhost\r\nContent-Length: 2\r\n\r\n{}")
    assert (await door.call("GET", "/v1/hosts")).status == 429
    await scrape_until(door, "http_errors_total busy", 2)


async def test_rules_panels_and_the_manual_name_only_what_is_exported_and_the_manual_all_of_it(door, monkeypatch):
    await door.rig.add(host("h1"))
    with_history = SimpleNamespace(status=SimpleNamespace(lag_seconds=0.0, error="", last_gap_at=0.0))
    monkeypatch.setattr(door.rig.any, "history", with_history)
    exported = {re.sub(r"_(bucket|count|sum)$", "", name.split()[0]) for name in await scrape(door)}

    def named_in(path):
        return set(re.findall(r"\bringyard_(\w+?)(?:_bucket)?\b", (ROOT / path).read_text()))

    assert named_in("deploy/monitoring/alerts.yml") | named_in("deploy/monitoring/grafana.json") <= exported
    assert named_in("docs/reference/observability.md") - {"process_"} == {
        name for name in exported if "process_" not in name
    }


def test_replicas_in_one_process_count_apart_and_their_logs_follow_a_request(tmp_path):
    with running_up(tmp_path / "data", "--log-format=json", "--log-requests") as up:
        urls = {f"r{number + 1}": f"http://127.0.0.1:{up.port + number}" for number in range(3)}
        http.call(up.url, "POST", "/v1/hosts", {"hosts": [host(f"h{number}") for number in range(30)]})
        owners = {each["owner"]: each["name"] for each in http.call(up.url, "GET", "/v1/hosts").body["items"]}
        placed = http.call(urls["r2"], "POST", "/v1/requests", request("web", where={"host": owners["r3"]}))
        found = {name: samples(http.call(url, "GET", "/metrics").body) for name, url in urls.items()}
        http.call(urls["r1"], "DELETE", "/v1/requests/web")

    assert [each["placements_total shard"] for each in found.values()] == [0, 1, 0]
    assert [each["instances"] for each in found.values()] == [0, 0, 1]
    assert sum(each["hosts ready"] for each in found.values()) == 30
    assert sum("queue_depth" in each for each in found.values()) == 1
    *passed, _ = placed.route["shards"]
    assert found["r2"]["kicks_total"] >= len(passed)
    lines = [json.loads(line) for line in up.output.splitlines() if line.startswith("{")]
    steps = [(line["replica"], line["step"], line["outcome"]) for line in lines if line.get("id") == "web"]
    assert {(name, "place", "kicked") for name in passed} <= set(steps)
    assert steps[-3:] == [("r3", "place", "placed"), ("r2", "submit", "placed"), ("r3", "release", "done")]
    assert {line["uid"] for line in lines if line.get("id") == "web"} == {placed.body["uid"]}
