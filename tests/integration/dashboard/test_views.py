"""What the dashboard's pages say of requests, hosts, tenants, the calendar and history is so."""

import socket
from datetime import UTC, datetime, timedelta

import pytest

from tests.support.cluster import Cluster, host, request
from tests.support.waiting import eventually

pytestmark = pytest.mark.integration


def test_requests_are_newest_first_across_pages_and_found_by_part_of_an_id(tab, url, cluster):
    cluster.add(host("h1", 200))
    cluster.submit("the-Oldest", tenant="other")
    cluster.ok("POST", "/v1/batch", {"requests": [request(f"job-{number}") for number in range(120)]})
    cluster.submit("newest")
    tab.open(url, "requests")
    tab.shows("122 requests")
    first = tab.page.locator("tbody a").all_inner_texts()
    tab.link("Next page").click()
    tab.shows("the-Oldest")
    listed = first + tab.page.locator("tbody a").all_inner_texts()
    assert (listed[0], listed[-1], len(listed), len(set(listed))) == ("newest", "the-Oldest", 122, 122)
    tab.fill(id="old")
    tab.button("Find").click()
    tab.shows("1 request,", "the-Oldest")


def test_a_host_names_what_is_moving_to_it_and_who_holds_its_gpus(tab, url, cluster):
    cluster.add(host("h1", gpu=1), host("h2", gpu=1))
    cluster.submit("train", resources={"gpu": 1}, prefer={"host": "h1"})
    cluster.ok("POST", "/v1/requests/train/move", {"moves": [{"member": "main", "index": 0}]})
    for name, texts in {"h1": [], "h2": ["Moving here", "train of default"]}.items():
        tab.open(url, f"hosts/{name}")
        tab.shows(name, within="h1")
        tab.shows("train", within="[data-title='Held by']")
        tab.shows(*texts)
    assert "Nothing is placed" not in tab.text
    tab.open(url)
    tab.shows("1 of them moving", "/s")
    assert tab.page.locator(".stat", has_text="Instances").locator("b").inner_text() == "1"
    cluster.ok("POST", "/v1/requests/train/move/abort", {})


def test_room_that_is_kept_for_a_waiter_shows_on_its_host_and_as_the_cause(tab, url, cluster):
    cluster.add(host("h1", 4), host("h2", 2))
    cluster.submit("first", 1, where={"host": "h1"})
    cluster.submit("large", 4, wait="1h", priority=5)
    tab.open(url, "hosts/h1")
    tab.shows("Room here is kept for large")
    tab.open(url, "new?count=4&memory=+")
    tab.button("Plan").click()
    tab.shows("reserved for a waiting request", "2 of 4")
    assert "room for 5" not in tab.text


def test_long_ids_leave_the_cause_and_the_button_on_the_screen(tab, url, cluster):
    cluster.add(host("h1", 4))
    cluster.submit("first", 4)
    cluster.submit("r" * 200, 4, tenant="t" * 60, wait="1h")
    for page in ("queue", "requests"):
        tab.open(url, page)
        tab.shows(page.title(), within="h1")
        tab.button("Cancel").wait_for()
        assert tab.page.locator(".scroller").evaluate("each => each.scrollWidth <= each.clientWidth"), page


def test_a_large_map_is_shared_filtered_and_paged_and_outlasts_the_store(tab, start_cluster):
    cluster = start_cluster(2)
    url = cluster.urls[0]
    for zone in "abc":
        cluster.add(*(host(f"{zone}{n}", labels={"zone": zone, "rack": f"k{n // 40}"}) for n in range(700)))
    cluster.ok("POST", "/v1/hosts/a7/cordon")
    tab.open(url, "hosts")
    tab.shows("2,100 hosts")
    tab.page.get_by_label("Labels").fill("zone=a")
    tab.shows("700 hosts")
    tab.page.reload()
    tab.shows("700 hosts")
    assert tab.page.get_by_label("Group by").input_value() == "zone"
    tab.page.get_by_label("Labels").fill("zone in (")
    tab.shows("The map below is of the last one")
    tab.page.get_by_label("Labels").fill("")
    tab.shows("2,100 hosts")
    tab.button("Next").click()
    tab.shows("16 to 30 of 2,100")
    tab.page.get_by_label("State").select_option("cordoned")
    tab.shows("1 host", "a7")

    cluster.zookeeper.kill()
    eventually(lambda: {each["state"] for each in cluster.ok("GET", "/dashboard/status")["replicas"]} == {"no store"})
    tab.page.goto("about:blank")
    tab.open(url, "hosts")
    tab.shows("This map is old", "2,100 hosts")


@pytest.fixture
def with_history(tmp_path):
    with Cluster(tmp_path / "cluster", 1, flags={"history": f"sqlite:///{tmp_path}/history.db"}) as running:
        yield running


def test_policies_show_exact_readings_and_a_dead_plugin(tab, with_history):
    cluster = with_history
    cluster.add(host("h1"))
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        cluster.ok("PUT", "/v1/policies/vet", {"url": f"http://127.0.0.1:{deaf.getsockname()[1]}/"})
        tab.open(cluster.urls[0], "policies")
        tab.shows("not called yet")
        cluster.submit("x")
        tab.shows("failed", within=".badge")
    cluster.ok("PUT", "/v1/metrics/site", {"values": {"load": 0.80004}})
    cluster.ok("PUT", "/v1/policies/calm", {"gate": "site.load <= 0.8"})
    tab.shows("0.80004", "closed")
    assert "`" not in tab.text


def test_tenants_the_calendar_history_and_topology(tab, with_history):
    cluster, url = with_history, with_history.urls[0]
    cluster.add(*(host(f"h{n}", 4, labels={"block": f"b{n // 4}", "rack": f"k{n // 2}"}) for n in range(10)))
    cluster.ok("PUT", "/v1/tenants/vision", {"parent": "research", "guarantee": {"cpu": 16}, "quota": {"cpu": 30}})
    cluster.ok("PUT", "/v1/tenants/speech", {"parent": "research", "guarantee": {"cpu": 8}})
    rule = {"type": "together", "by": ["block", "rack"], "soft": True}
    gang = {"count": 12, "tenant": "vision", "preemptible": True, "constraints": [rule], "where": "block in (b0,b1)"}
    assert cluster.submit("gang", 2, **gang).status == 201
    cluster.submit("brief", 2, tenant="speech")
    start = datetime.now(UTC) + timedelta(hours=36)
    times = {"start": start.isoformat(), "end": (start + timedelta(hours=12)).isoformat(), "every": "2d"}
    cluster.ok("PUT", "/v1/reservations/patching", {"where": "rack=k0", "reason": "<b>firmware</b>", **times})
    cluster.ok("PUT", "/v1/reservations/loan", {"where": "rack=k4", "tenants": ["speech"]})

    tab.open(url, "tenants")
    tab.shows("24 of 16", "26 of 24")
    assert tab.page.locator(".branch").all_inner_texts() == ["research", "speech", "vision"]
    tab.shows("8 cpu", within="[data-title=Borrows]")
    tab.open(url, "calendar")
    tab.shows("<b>firmware</b>", "for speech")
    assert [each.locator("span").count() for each in tab.page.locator(".track").all()] == [1, 3]
    tab.open(url, "hosts/h9")
    tab.shows("Reserved for speech")
    tab.open(url, "requests/gang?tenant=vision")
    tab.shows("block: 2, rack: 3")
    assert tab.page.locator(".domain .domain .chip").count() == 6
    cluster.release("brief", tenant="speech")
    eventually(lambda: cluster.ok("GET", "/v1/history")["items"])
    tab.open(url, "history?span=1h")
    tab.shows("Use of cpu", "brief", "released")
    assert tab.page.locator("td .key").all_inner_texts() == ["vision", "speech"]
