"""The dashboard's buttons do what the user saw and agreed to, once."""

import pytest

from tests.support.cluster import host
from tests.support.waiting import eventually

pytestmark = pytest.mark.integration


def states(cluster):
    return {each["id"]: each["state"] for each in cluster.items("requests")}


def test_a_submit_names_whom_it_will_evict_and_asks(tab, url, cluster):
    cluster.add(host("h1", 4))
    cluster.submit("cheap", 3, tenant="other", preemptible=True)
    tab.open(url, "new?id=big&count=9&memory=+&priority=5")
    tab.button("Plan").click()
    tab.shows("Why not", "4 of 9")
    assert "room for 1" not in tab.text
    tab.page.get_by_role("listitem").filter(has_text="4 of 9").get_by_role("link").click()
    tab.shows("Any field of")
    tab.button("Plan").click()
    tab.shows("It fits only by evicting 1 request", "cheap of other", "The hosts are an example")
    tab.button("Submit").click()
    tab.shows("cheap of other", within="dialog")
    tab.button("Back").click()
    tab.shows("Not submitted")
    assert states(cluster) == {"cheap": "placed"}
    tab.button("Submit").click()
    tab.button("Evict and submit").click()
    tab.shows("What it asks for")
    assert states(cluster) == {"cheap": "preempted", "big": "placed"}


def test_a_suggestion_replaces_its_waiter(tab, url, cluster):
    cluster.add(host("h1", 4))
    cluster.submit("first", 2)
    cluster.submit("train", 1, count=4, wait="1h")
    tab.open(url, "requests/train")
    tab.page.get_by_role("listitem").filter(has_text="2 of 4").get_by_role("link").click()
    tab.button("Submit").click()
    tab.button("Replace").click()
    tab.shows("2 instances on 1 host")
    assert states(cluster) == {"first": "placed", "train": "placed"}


def test_cancelling_a_waiter_that_has_started_asks_again(tab, url, cluster):
    cluster.add(host("h1", 4))
    cluster.submit("first", 4)
    cluster.submit("next", 4, wait="1h")
    tab.open(url, "queue")
    tab.button("Cancel").click()
    cluster.release("first")
    eventually(lambda: states(cluster) == {"next": "placed"})
    tab.button("Cancel", "dialog").click()
    tab.shows("it is placed now", within="dialog")
    assert states(cluster) == {"next": "placed"}
    tab.button("Release", "dialog").click()
    eventually(lambda: states(cluster) == {})


def test_a_double_click_cordons(tab, url, cluster):
    cluster.add(host("h1"))
    tab.open(url, "hosts/h1")
    tab.button("Cordon").click()
    tab.button("Uncordon").wait_for()
    for half in (tab.page.mouse.down, tab.page.mouse.up):
        half(click_count=2)
    tab.button("Drain").click()
    tab.button("Back").click()
    assert not any("uncordon" in each for each in tab.calls)
    assert cluster.ok("GET", "/v1/hosts/h1")["state"] == "cordoned"


def test_a_draft_whose_reply_was_lost_is_placed_once(tab, url, cluster):
    cluster.add(host("h1"))
    tab.open(url, "new?memory=+")
    tab.page.route("**/v1/requests", lambda route: (route.fetch(), route.abort()), times=1)
    tab.button("Submit").click()
    tab.shows("No answer")
    tab.page.reload()
    tab.button("Submit").click()
    tab.shows("What it asks for")
    assert len(states(cluster)) == 1
    tab.open(url, "new?memory=+")  # Once it is known to have arrived, the same draft is a new request.
    tab.button("Submit").click()
    eventually(lambda: len(states(cluster)) == 2)


def test_the_focus_stays_with_its_request_and_a_dialog_with_its_page(tab, url, cluster):
    cluster.add(host("h1"))
    cluster.submit("old")
    tab.open(url, "queue")
    tab.shows("Nothing waits")
    tab.open(url, "requests")
    tab.button("Release").focus()
    cluster.submit("recent")
    tab.shows("recent")
    tab.page.keyboard.press("Enter")
    tab.shows("Release old?", within="dialog")
    tab.page.go_back()
    tab.page.locator("dialog").wait_for(state="detached")
    assert len(states(cluster)) == 2


def test_an_id_that_is_taken_says_what_to_do(tab, url, cluster):
    cluster.add(host("h1"))
    cluster.submit("used", 2)
    cluster.submit("brief", max_runtime="1s")
    eventually(lambda: states(cluster)["brief"] == "expired")
    for name, text in {"used": "is in use", "brief": "has ended"}.items():
        for button in ("Plan", "Submit"):
            tab.open(url, f"new?id={name}&memory=+&by={button}")
            tab.shows("Plan first")
            tab.button(button).click()
            tab.shows(text, "Choose another id")


def test_an_edit_outdates_the_plan_and_a_draft_survives_both_editors(tab, url, cluster):
    cluster.add(host("h1"))
    tab.open(url, "new?memory=+")
    tab.button("Plan").click()
    tab.shows("It fits")
    tab.fill(count="70")
    tab.shows("The request has changed")
    assert "It fits" not in tab.text
    tab.button("Edit as JSON").click()
    tab.fill(document='{"count": 3, "ttl": "1h", "resources": {"cpu": 2}}')
    tab.button("Back to the form").click()
    tab.shows("The form has no field for ttl")
    tab.fill(document='{"count": 3, "where": {"zone": "a"}, "resources": {"cpu": 2, "iops": 5}}')
    tab.button("Back to the form").click()
    wanted = {"count": "3", "cpu": "2", "memory": "", "resources": "iops=5", "where": "zone=a"}
    assert {name: tab.page.input_value(f"[name={name}]") for name in wanted} == wanted
