"""Each violation of a dependency or of a gang is found, and the nearest sound history passes."""

import pytest

from tests.chaos.lifecycle.script import A, B


def pull(script, request, *indices, awaits_peers=False, retries=0):
    common = {"request": request, "awaits_peers": awaits_peers, "retries": retries}
    jobs = [common | {"key": f"k{index}-{retries}", "index": index} for index in indices]
    script.call("GET", f"/v1/hosts/{A}/jobs", None, 200, {"jobs": jobs})


def report(script, request, index, state):
    script.put(f"hosts/{A}/jobs/k{index}-0", {"request": request, "state": state}, 204)


@pytest.mark.parametrize(("state", "kinds"), [("succeeded", []), ("failed", ["broken-constraint"])])
def test_a_request_that_is_placed_though_its_dependency_has_not_succeeded(script, state, kinds):
    script.submit("a", 1, A)
    script.submit("b", 1, after=["a"], wait="forever")
    pull(script, "a", 0)
    report(script, "a", 0, state)
    script.look("b", B)
    assert script.kinds() == kinds


@pytest.mark.parametrize(("state", "kinds"), [("failed", []), ("succeeded", ["ended-early"])])
def test_a_request_that_fails_though_its_dependency_has_succeeded(script, state, kinds):
    script.submit("a", 1, A)
    script.submit("b", 1, after=["a"], wait="forever")
    script.look("a", state=state)
    script.look("b", state="failed", cause="its dependency a was released")
    assert script.kinds() == kinds


@pytest.mark.parametrize(("state", "kinds"), [(None, []), ("succeeded", ["lost-wake-up"])])
def test_a_request_that_waits_for_one_that_has_ended(script, state, kinds):
    script.submit("a", 1, A)
    script.submit("b", 1, after=["a"], wait="forever")
    first = script.shown("a", state=state) if state else script.shown("a", A)
    script.settle([script.host(A, 0 if state else 1)], first, script.shown("b", code="dependency", after=["a"]))
    assert script.kinds() == kinds


@pytest.mark.parametrize(("ready", "kinds"), [([0, 1], []), ([0], ["partial"])])
def test_a_rank_that_begins_before_its_peer_is_ready(script, ready, kinds):
    script.submit("a", 1, A, A, count=2, run={"gang": True})
    pull(script, "a", 0, 1, awaits_peers=True)
    for index in ready:
        report(script, "a", index, "running")
    pull(script, "a", 0, 1)
    assert script.kinds() == kinds


@pytest.mark.parametrize(("retries", "kinds"), [(1, []), (0, ["partial"])])
def test_a_rank_that_goes_on_after_its_peer_has_failed(script, retries, kinds):
    script.submit("a", 1, A, A, count=2, run={"gang": True, "retries": 1})
    pull(script, "a", 0, 1, awaits_peers=True)
    report(script, "a", 0, "failed")
    pull(script, "a", 1, awaits_peers=True, retries=retries)
    assert script.kinds() == kinds
