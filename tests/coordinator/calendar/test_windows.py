"""Reservations through the API, the client and the command line, on a real cluster."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

from ringyard import ApiError, Client, Overlap, Refused
from ringyard.cli.main import run
from ringyard.cli.reserving import parse_time
from scheduler.model.errors import Invalid
from tests.support.cluster import host
from tests.support.waiting import eventually

HOUR = 3_600


def at(seconds):
    return datetime.now(UTC).replace(microsecond=0) + timedelta(seconds=seconds)


@pytest.fixture
def client(cluster):
    with Client(cluster.urls) as connected:
        yield connected
        for waiter in connected.list_queue():
            connected.release(waiter)
        for each in connected.list_reservations():
            connected.delete_reservation(each.name)


@pytest.fixture
def in_berlin(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()


def test_before_maintenance_only_work_that_is_gone_in_time_starts(cluster, client):
    cluster.add(host("h1", 64, labels={"rack": "r1"}))
    client.put_reservation("switch", where="rack=r1", start=at(HOUR), end=at(2 * HOUR), reason="new switch")
    grouped = {"constraints": [{"type": "apart", "by": "host", "group": "g"}]}
    shapes = {}, {"count": 2}, {"prefer": "rack=r1"}, {"strategy": "spread"}, {"unit": {}}, grouped
    for fields in (*shapes, {"duration": "10m"}, {"max_runtime": "2h"}):
        refused = cluster.submit("x", **fields).body
        assert (refused["code"], refused["reasons"]) == ("no_room", {"reservation:switch": 1}), fields
    assert cluster.submit("short", max_runtime="30m", **grouped).status == 201
    assert cluster.submit("spot", preemptible=True).status == 201
    (cause,) = client.explain(resources={"cpu": 1}, host="h1").host.members[0].causes
    assert cause.cause == "reservation:switch" and "maintenance from" in cause.detail and "new switch" in cause.detail
    assert [(each.name, each.active) for each in client.get_host("h1").reservations] == [("switch", False)]
    assert client.get_reservation("switch").overlapping == ()


def test_a_loan_evicts_at_its_start_and_wakes_waiters_at_its_end(cluster, client):
    cluster.add(host("board", 2))
    cluster.submit("spot", preemptible=True)
    cluster.submit("patient", preemptible=True, wait="1h")
    loan = client.put_reservation("loan", where="host=board", start=at(2), end=at(5), tenants=["kernel"])
    eventually(lambda: cluster.read("spot").body["state"] == "preempted")
    evicted = cluster.read("spot").body
    assert datetime.fromisoformat(evicted["ended_at"]) >= loan.start and "reservation loan" in evicted["cause"]
    placed_at = eventually(lambda: cluster.read("patient").body.get("placed_at"))
    assert datetime.fromisoformat(placed_at) >= loan.end
    assert client.get_reservation("loan").state == "ended"


def test_a_waiter_takes_nothing_from_a_loan_and_starts_when_it_is_deleted(cluster, client):
    cluster.add(host("board", 2))
    client.put_reservation("loan", where="host=board", end=at(HOUR), tenants=["kernel"])
    assert cluster.submit("next", 2, wait="2h", priority=9).status == 202
    assert cluster.submit("debug", 2, tenant="kernel").status == 201
    cluster.release("debug", tenant="kernel")
    client.put_reservation("repair", where="host=board")
    assert cluster.submit("debug", tenant="kernel").body["reasons"] == {"reservation:repair": 1}
    for name in "repair", "loan":
        assert cluster.read("next").body["state"] == "pending"
        client.delete_reservation(name)
    eventually(lambda: cluster.read("next").body["state"] == "placed")


def expected_starts(client):
    return {each.id: each.expected_start for each in client.list_queue()}


def test_waiters_expect_the_end_of_a_loan_and_its_tenant_does_not_wait_for_them(cluster, client):
    cluster.add(host("board", 1))
    loan = client.put_reservation("loan", where="host=board", end=at(5 * HOUR), tenants=["kernel"])
    running = cluster.submit("running", tenant="kernel", duration="1h").body
    for id in "first", "second":
        cluster.submit(id, wait="1d", duration="1h", priority=1)
    cluster.submit("debug", tenant="kernel", wait="1d", duration="1h")
    starts = eventually(lambda: all((found := expected_starts(client)).values()) and found)
    hour, began = timedelta(hours=1), datetime.fromisoformat(running["submitted_at"])
    assert (starts["first"], starts["second"]) == (loan.end, loan.end + hour)
    assert abs(starts["debug"] - (began + hour)) < timedelta(seconds=1)


def test_a_waiter_that_would_run_into_maintenance_expects_its_end(cluster, client):
    cluster.add(host("h1", 1))
    cluster.submit("running", max_runtime="1h")
    switch = client.put_reservation("switch", where="", start=at(2 * HOUR), end=at(3 * HOUR))
    cluster.submit("long", wait="1d", max_runtime="90m")
    eventually(lambda: expected_starts(client) == {"long": switch.end})
    client.put_reservation("switch", where="", start=at(2 * HOUR))
    eventually(lambda: expected_starts(client) == {"long": None})


def test_a_waiter_that_ends_in_time_is_not_taken_for_one_that_may_not(cluster, client):
    cluster.add(host("h1", 1))
    cluster.submit("running")
    client.put_reservation("switch", where="", start=at(HOUR))
    for id, limit in ("estimated", "duration"), ("bounded", "max_runtime"):
        assert cluster.submit(id, wait="1h", **{limit: "10m"}).status == 202
    cluster.release("running")
    eventually(lambda: cluster.read("bounded").body["state"] == "placed")


def test_work_that_overlaps_stays_but_does_not_grow(cluster, client):
    cluster.add(host("h1", 8))
    cluster.submit("lasting", 2)
    cluster.submit("brief", max_runtime="10m")
    made = client.put_reservation("switch", where="host=h1", start=at(HOUR))
    assert (made.hosts, made.overlapping) == (("h1",), (Overlap(tenant="default", id="lasting"),))
    with pytest.raises(Refused, match="reservation switch"):
        client.resize("lasting", {"cpu": 3})
    client.resize("lasting", {"cpu": 1})
    client.resize("brief", {"cpu": 2})


def test_a_move_goes_by_the_time_that_the_work_has_left(cluster, client):
    cluster.add(host("h1"))
    cluster.submit("lasting")
    began = datetime.fromisoformat(cluster.submit("brief", max_runtime="10m").body["submitted_at"])
    cluster.add(host("h2"))
    client.put_reservation("switch", where="host=h2", start=began + timedelta(minutes=10, milliseconds=5))
    refused, moved = (cluster.call("POST", f"/v1/requests/{id}/move", {"source": "h1"}) for id in ("lasting", "brief"))
    assert (refused.body["reasons"]["reservation:switch"], moved.body["moves"][0]["target"]) == (1, "h2")
    cluster.release("brief")


def test_a_host_that_gains_the_label_loses_its_preemptible_work(cluster, client):
    cluster.add(host("h1"))
    client.put_reservation("repair", where="rack=r1")
    cluster.submit("spot", preemptible=True)
    cluster.add(host("h1", labels={"rack": "r1"}))
    eventually(lambda: cluster.read("spot").body["state"] == "preempted")


def test_a_count_takes_hosts_that_are_free_then_and_keeps_them(cluster, client):
    cluster.add(*(host(f"h{number}") for number in range(5)))
    cluster.submit("lasting", where="host=h0")
    client.put_reservation("theirs", where="host=h1", tenants=["b"])
    client.put_reservation("repair", where="host=h2")
    assert client.put_reservation("ours", count=2, tenants=["a"]).hosts == ("h3", "h4")
    cluster.add(host("a-new-one"))
    assert client.put_reservation("ours", count=2, tenants=["a"], reason="again").hosts == ("h3", "h4")
    assert cluster.submit("x", where="host in (h3,h4)").body["reasons"]["reservation:ours"] == 2
    with pytest.raises(ApiError, match=r"only 5 of the 6 hosts .* theirs"):
        client.put_reservation("ours", count=6, tenants=["a"])


def test_only_different_tenants_at_the_same_time_are_in_use(cluster, client):
    cluster.add(host("h1", labels={"rack": "r1"}))
    day = at(HOUR)
    client.put_reservation("a", where="rack=r1", start=day, end=day + timedelta(hours=12), every="1d", tenants=["a"])

    def status(first_hour, last_hour, tenants):
        start, end = ((day + timedelta(hours=hour)).isoformat() for hour in (first_hour, last_hour))
        body = {"where": "host=h1", "start": start, "end": end, "tenants": tenants}
        return cluster.call("PUT", "/v1/reservations/b", body).status

    asked = (12, 24, ["b"]), (36, 49, ["b"]), (0, 48, []), (0, 48, ["a"])
    assert [status(*each) for each in asked] == [201, 409, 200, 200]


def test_of_rivals_that_race_one_wins(cluster, client):
    cluster.add(host("h1"))

    def put(name):
        return cluster.call("PUT", f"/v1/reservations/{name}", {"where": "host=h1", "tenants": [name]}).status

    with ThreadPoolExecutor(6) as pool:
        assert sorted(pool.map(put, "abcdef")) == [201, *[409] * 5]


def test_bad_input_names_its_field(cluster, client):
    first, last = "2100-01-05T02:00:00Z", "2100-01-05T06:00:00Z"
    for field, body in [
        ("end", {"start": last, "end": first}),
        ("end", {"start": first, "end": first}),
        ("end", {"start": "2001-01-01T00:00:00Z", "end": "2001-01-02T00:00:00Z"}),
        ("end", {"every": "7d"}),
        ("end", {"end": "9999-12-31T23:59:59-23:00"}),
        ("start", {"start": "2100-01-05T02:00:00"}),
        ("start", {"start": 5}),
        ("every", {"start": first, "end": last, "every": "4h"}),
        ("every", {"start": first, "end": last, "every": 0}),
        ("count", {"count": 0}),
        ("count", {"count": 1}),
        ("tenants", {"tenants": ["a b"]}),
        ("where", {"where": None}),
    ]:
        refused = cluster.call("PUT", "/v1/reservations/bad", {"where": "rack=r1"} | body).body
        assert (refused["code"], refused["detail"].partition(":")[0]) == ("invalid", field), body
    assert list(client.list_reservations()) == []


def test_the_commands_take_and_show_local_times(cluster, client, capsys, in_berlin):
    cluster.add(host("h1", labels={"rack": "b0"}))
    cluster.submit("lasting")

    def command(*words):
        assert run([*words, "--url", cluster.urls[0]]) == 0
        return capsys.readouterr().out

    said = command("reserve", "switch", "-l", "rack=b0", "--start", "2100-01-05 02:00", "--for", "4h", "--every", "7d")
    assert "from 2100-01-05 02:00 CET to 2100-01-05 06:00 CET, every 7d" in said and "default/lasting" in said
    (stored,) = json.loads(command("reservations", "-o", "json"))["items"]
    assert (stored["start"], stored["end"]) == ("2100-01-05T01:00:00Z", "2100-01-05T05:00:00Z")
    assert "default/lasting" in command("reservations", "switch")
    assert "switch from 2100-01-05 02:00 CET" in command("hosts")
    command("reserve", "switch", "--delete")
    assert command("reservations") == ""


@pytest.mark.parametrize("text", ["2027-03-28 02:30", "2027-10-31 02:30"])
def test_a_local_time_at_which_the_clocks_change_needs_a_zone(text, in_berlin):
    with pytest.raises(Invalid, match="add a zone"):
        parse_time(text, "--start", at(0))
    assert parse_time(f"{text}+01:00", "--start", at(0)).astimezone(UTC).hour == 1
