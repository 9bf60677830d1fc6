"""A tour of the dashboard, on real replicas."""

import re
import subprocess

import pytest

from bench.dashboard import pages
from tests.support.cluster import Cluster, host
from tests.support.up import RINGYARD
from tests.support.waiting import eventually

pytestmark = pytest.mark.integration

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
CODE = re.compile(r"`|[a-z]_[a-z]")


def test_an_empty_cluster_says_what_to_do_on_every_page_and_keys_reach_them(tab, url):
    tab.open(url)
    tab.shows("ringyard import", "coordinator")
    hints = {"h": "No hosts yet", "r": "No requests yet", "q": "Nothing waits", "p": "No pools", "u": "No quotas"}
    for key, hint in (
        hints | {"g": "No gates", "c": "No reservations", "y": "History is off", "n": "Plan first"}
    ).items():
        tab.page.keyboard.type(f"g{key}")
        tab.shows(hint)
    for address, hint in {"hosts/x": "There is no host x", "requests/x": "no request x", "x": "no such page"}.items():
        tab.open(url, address)
        tab.shows(hint)


def test_plan_follow_a_suggestion_submit_and_release(tab, url, cluster):
    hosts = cluster.add_one_host_per_shard(r1=4, r2=4, r3=4)
    tab.open(url, "new")
    tab.fill(count="7", cpu="2", memory="512m")
    tab.button("Plan").click()
    tab.shows("Not accepted", "resources.memory")
    tab.fill(memory="")
    tab.page.reload()  # The draft is in the address.
    tab.button("Submit").click()
    tab.shows("Refused", "What would help")
    tab.page.get_by_role("listitem").filter(has_text="6 of 7").get_by_role("link").click()
    tab.shows("Any field of")
    tab.button("Plan").click()
    tab.shows("It fits", "6 instances on 3 hosts")
    assert cluster.items("requests") == []

    tab.button("Submit").click()
    tab.shows("Coordinator", "What it asks for", *hosts.values())
    (placed,) = cluster.items("requests")
    assert placed["id"] in tab.page.url
    tab.open(url)
    tab.shows("exhausted", "for cpu", "12 of 12")
    tab.open(url, "requests")
    tab.button("Release").click()
    tab.page.keyboard.press("Escape")
    assert cluster.read(placed["id"]).outcome == "placed"
    tab.confirm("Release")
    tab.shows("No requests yet")


def test_a_waiter_says_why_and_is_seen_to_start(tab, url, cluster):
    cluster.add(host("h1", 4), host("h2", 4))
    cluster.ok("POST", "/v1/hosts/h2/cordon")
    assert cluster.submit("train", 4, count=2, wait="1h").status == 202
    tab.open(url, "queue")
    tab.shows("No room")
    assert not CODE.search(tab.text)
    tab.page.get_by_role("link", name="train").click()
    tab.shows("Why it waits: no room", "host cordoned", "h2 is uncordoned")
    assert not CODE.search(tab.text)
    cluster.ok("POST", "/v1/hosts/h2/uncordon")
    tab.shows("2 instances on 2 hosts")
    assert "Why it waits" not in tab.page.inner_text("main")


def test_the_map_leads_to_a_host_that_can_be_cordoned_and_drained(tab, url, cluster):
    cluster.add(*(host(f"h{number}", gpu=2, labels={"rack": f"k{number // 10}"}) for number in range(30)))
    cluster.submit("job", 6, resources={"gpu": 0.5}, prefer={"host": "h10"})
    cluster.ok("PUT", "/v1/metrics/hosts/h10", {"values": {"load": 0.625}})
    tab.open(url, "hosts?resource=cpu")
    tab.shows("30 hosts")
    tab.page.focus(".map")
    for _ in range(11):
        tab.page.keyboard.press("ArrowRight")
    tab.shows("h10, 75% of cpu in use")
    tab.page.keyboard.press("Enter")
    tab.shows("rack=k1", "0.625", "job", "50%")
    tab.button("Cordon").click()
    tab.shows("This host is cordoned")
    tab.confirm("Drain")
    tab.shows("job can move to", within="dialog")
    assert "migrate.sh" not in tab.page.inner_text("dialog")
    tab.button("Close").click()
    tab.shows("This host is draining")
    tab.button("Show the plan").click()
    tab.shows("job can move to", within="dialog")
    tab.button("Close").click()
    eventually(lambda: cluster.ok("GET", "/v1/hosts/h10")["state"] == "draining")

    tab.page.get_by_role("link", name="rack=k1").click()
    tab.shows("10 hosts")
    tab.page.get_by_label("Name").fill("H12")
    tab.page.reload()
    tab.shows("1 host")
    tab.page.click(".map", position={"x": 20, "y": 40})
    tab.shows("h12", within="h1")
    tab.open(url, "hosts?where=rack+in+(")
    tab.shows("The filter was not understood")


def test_a_label_with_spaces_and_quotes_narrows_the_map(tab, url, cluster):
    cluster.add(*(host(f"h{number}", labels={"case": '19" rack, tall' if number else "z"}) for number in range(3)))
    tab.open(url, "hosts/h1")
    tab.page.get_by_role("link", name="case=19").click()
    tab.shows("2 hosts")
    tab.open(url, "hosts?by=case")
    tab.shows("3 hosts")
    tab.page.click(".map", position={"x": 30, "y": 8})
    tab.shows("2 hosts")


def test_users_text_stays_text_on_every_page(tab, own_cluster):
    cluster, url = own_cluster, own_cluster.urls[0]
    cluster.add(host("constructor", constructor=4, labels={"constructor": "x"}))
    cluster.ok("PUT", "/v1/metrics/site", {"values": {"note": MARKUP, "queries": 200}})
    cluster.ok("PUT", "/v1/metrics/hosts/constructor", {"values": {"note": MARKUP}})
    cluster.ok("PUT", "/v1/policies/calm", {"when": f"request.id == '{MARKUP}'", "gate": "site.queries < 100"})
    cluster.ok("PUT", "/v1/pools/net", {"resources": {"ip": 8}})
    cluster.ok("PUT", "/v1/tenants/default", {"quota": {"cpu": 4}})
    assert cluster.submit("x", shared={"ip": 2}, annotations={"note": MARKUP}).status == 201
    expected = {
        "policies": [MARKUP, "closed"],
        "hosts/constructor": [MARKUP],
        "requests/x": [MARKUP],
        f"requests?tenant={MARKUP}": ["Not understood"],
        f"new?document={MARKUP}": [MARKUP],
        "hosts?by=constructor&resource=constructor": ["1 host"],
        "pools": ["2 of 8"],
        "quotas": ["1 of 4"],
        "": ["0 of 4"],
    }
    for address, texts in expected.items():
        tab.open(url, address)
        tab.shows(*texts)
        assert tab.page.locator("main img, main b:text-is('bold')").count() == 0
    with pytest.raises(Exception, match="TrustedHTML"):
        tab.page.evaluate("document.body.innerHTML = 'x'")
    tab.errors = [error for error in tab.errors if "TrustedHTML" not in str(error)]


def test_a_takeover_is_shown_as_it_happens_and_so_is_a_lost_connection(tab, start_cluster):
    cluster = start_cluster(session_timeout="10s")
    cluster.add(*(host(f"h{number}") for number in range(30)))
    coordinator = cluster.ok("GET", "/v1/cluster")["coordinator"]
    watched = next(name for name in cluster.live if name != coordinator)
    url = cluster.replicas[watched].url
    cluster.submit("job")
    tab.open(url)
    tab.shows("on 3 replicas")
    cluster.kill(coordinator)
    tab.shows(f"No answer from {coordinator}")
    tab.open(url, "hosts")
    tab.shows("Some hosts are missing", coordinator)
    tab.open(url, "requests")
    tab.confirm("Release")  # The list comes from the next coordinator.
    tab.shows("No requests yet")
    tab.open(url)
    tab.shows("Takeover complete", f"{coordinator} left", "became the coordinator", "0 of 240")
    cluster.kill(watched)
    tab.shows("Not updated since", "on 2 replicas")
    (survivor,) = cluster.live
    tab.link(survivor).click()
    tab.page.wait_for_url(f"{cluster.replicas[survivor].url}/**")


def test_tokens_decide_what_is_shown_and_offered(tab, tmp_path):
    def token(name, *flags):
        command = [*RINGYARD, "token", "create", name, f"--tokens={tmp_path / 'tokens'}", *flags]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()

    def sign_in(secret):
        tab.page.get_by_label("Token").fill(secret)
        tab.page.keyboard.press("Enter")

    admin, reader = token("root", "--role=admin"), token("eyes", "--role=reader")
    submitter = token("team", "--role=submitter", "--tenant=mine")
    with Cluster(tmp_path / "cluster", 2, flags={"tokens": str(tmp_path / "tokens")}, token=reader) as cluster:
        as_admin = {"headers": {"Authorization": f"Bearer {admin}"}}
        cluster.call("POST", "/v1/hosts", {"hosts": [host("h1")]}, **as_admin)
        for tenant in ("mine", "theirs"):
            cluster.call(
                "POST", "/v1/requests", {"id": f"{tenant}-job", "tenant": tenant, "resources": {"cpu": 1}}, **as_admin
            )
        first, second = cluster.urls
        tab.open(first, "hosts/h1")
        sign_in("wrong")
        tab.shows("That token was not accepted")
        for url, secret, sees_theirs, releases, cordons in (
            (first, reader, True, 0, 0),
            (first, submitter, False, 1, 0),
            (second, submitter, False, 1, 0),
            (second, admin, True, 2, 1),
        ):
            tab.open(url, "hosts/h1")
            sign_in(secret)
            tab.shows("Owned by", "mine-job")
            assert (tab.button("Cordon").count(), "theirs" in tab.page.inner_text("main")) == (cordons, sees_theirs)
            tab.open(url, "requests")
            tab.shows("Submitted", "mine-job")
            assert (tab.button("Release").count(), "theirs" in tab.page.inner_text("main")) == (releases, sees_theirs)
            tab.open(url, "quotas")
            tab.shows("No quotas" if sees_theirs else "Without a cap: 1 cpu")
            tab.button("Sign out").click()
            tab.shows("Sign in")
        assert not any(secret in url for url in tab.calls for secret in (admin, reader, submitter))


def test_themes_and_a_narrow_window(tab, url, cluster):
    def background():
        return tab.page.evaluate("getComputedStyle(document.querySelector('.card')).backgroundColor")

    cluster.add(host(name := "h" * 200))
    cluster.submit("r" * 200)
    cluster.submit("w" * 200, 8, wait="1h")
    tab.page.set_viewport_size({"width": 360, "height": 700})
    for address, text in {
        "": "Ring",
        "hosts": "1 host",
        f"hosts/{name}": "rrr",
        "requests": "rrr",
        f"requests/{'r' * 200}": "What it asks for",
        "queue": "www",
        "new": "Id",
    }.items():
        tab.open(url, address)
        tab.shows(text)
        assert tab.page.evaluate("document.documentElement.scrollWidth") == 360, address
    light = background()
    tab.button("Theme: auto").click()
    tab.button("Theme: light").click()
    tab.page.reload()
    tab.shows("Id")
    assert background() != light


def test_the_benchmark_makes_the_calls_that_the_pages_make(tab, url, cluster):
    cluster.add(host("h1", labels={"rack": "a"}))
    cluster.submit("job")
    for page in pages("h1", "job").values():
        tab.page.goto("about:blank")
        tab.calls.clear()
        tab.open(url, page.address)
        tab.page.wait_for_load_state("networkidle")
        tab.page.locator("main .card").first.wait_for()
        made = {re.sub("&known=.*", "", each.removeprefix(f"{url}/")) for each in tab.calls}
        assert {each for each in made if each.startswith(("v1", "dashboard"))} == {"dashboard/session", *page.calls}
