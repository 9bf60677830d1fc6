"""Each violation of a policy, a document, a heartbeat or the stream is found; so is what never comes about."""

import pytest

from chaos.checker import check
from chaos.history import AUDIT
from tests.chaos.lifecycle.script import A, B

WHEN = {"when": "request.tenant == 't'"}
GATE = {"gate": "site.g == 1", **WHEN}
OPENED = 0, "opened", None


@pytest.mark.parametrize(("status", "host", "kinds"), [(200, A, ["broken-policy"]), (200, B, []), (None, A, [])])
def test_an_acknowledged_filter_binds_a_waiter(script, status, host, kinds):
    script.submit("a", 1, wait="forever")
    script.put("policies/p", {"filter": f"host.name != '{A}'", **WHEN}, status)
    script.look("a")
    script.look("a", host)
    assert script.kinds() == kinds


@pytest.mark.parametrize(("status", "kinds"), [(204, ["broken-policy"]), (None, [])])
def test_a_closed_gate_binds_unless_a_lost_report_may_have_opened_it(script, status, kinds):
    script.put("policies/p", GATE)
    script.put("metrics/site", {"values": {"g": 1}}, status)
    script.put("metrics/site", {"values": {"g": 0}}, 204)
    script.submit("a", 1, A)
    assert script.kinds() == kinds


def test_a_dry_run_through_a_closed_gate(script):
    closed = script.put("policies/p", GATE)
    dry = script.call(
        "POST", "/v1/requests?dry_run=true", {"id": "a", "tenant": "t"}, 200, {"instances": [{"host": A}]}
    )
    assert script.found() == [("broken-policy", closed, dry)]


def test_a_host_without_its_reading_drops_out(script):
    script.put("policies/p", {"filter": "host.metrics.m == 1", **WHEN})
    script.put(f"metrics/hosts/{B}", {"values": {"m": 1}}, 204)
    script.submit("b", 1, B)
    assert script.kinds() == []
    script.submit("a", 1, A)
    assert script.kinds() == ["broken-policy"]


@pytest.mark.parametrize("kind", ["tenants", "policies", "profiles", "probes"])
@pytest.mark.parametrize(("version", "found"), [(None, "lost"), (1, "stale-read"), (2, None)])
def test_a_document_is_as_it_was_last_written(script, kind, version, found):
    script.put(f"{kind}/d", {"priority": 1})
    written = script.put(f"{kind}/d", {"priority": 2})
    read = script.items(kind, *[{"name": "d", "priority": version, "used": {}}] * bool(version))
    assert script.found() == [(found, written, read)] * bool(found)


@pytest.mark.parametrize(("runs", "kinds"), [(0, ["lost"]), (1, []), (2, ["doubled"])])
def test_a_run_that_is_reported_twice_counts_once(script, runs, kinds):
    for status in None, 204:
        script.call("POST", "/v1/profiles/p/usage", {"run": "1"}, status)
    script.call("GET", "/v1/profiles/p/usage", None, 200, {"runs": runs})
    assert script.kinds() == kinds


@pytest.mark.parametrize("sign", ["list", "event"])
@pytest.mark.parametrize(("pause", "kinds"), [(1, ["wrongly-lost-host"]), (4, [])])
def test_a_host_is_lost_only_if_it_fell_silent(script, sign, pause, kinds):
    for seconds in 1, pause, 1, 0:
        script.call("POST", f"/v1/hosts/{A}/heartbeat", {"grace": 4}, 503, {"code": "unavailable"})
        script.wait(seconds)
    if sign == "list":
        script.items("hosts", script.host(A, state="lost"))
    else:
        script.call(
            "GET",
            "/v1/events",
            None,
            200,
            {"events": [{"id": "1-1-1", "kind": "host", "action": "changed", "name": A}]},
        )
    assert script.kinds() == kinds


def test_an_audit_that_finds_a_difference(script):
    audit = script.call(AUDIT, "/v1/ledger", None, 200, {"differences": ["host h1: cpu is counted as 1, not 0"]})
    assert script.found() == [("failed-audit", audit)]


@pytest.mark.parametrize(
    ("events", "sound"),
    [
        (["a pending", "a placed", "b placed"], True),
        (["a pending", "b placed"], False),
        (["a pending", "a placed", "a placed", "b placed"], False),
        (["a placed", "a pending", "b placed"], False),
        (["b placed", "a pending", "a placed"], False),
    ],
    ids=["sound", "missed", "repeated", "one request's reordered", "two requests reordered"],
)
def test_the_stream_tells_what_clients_saw(script, events, sound):
    script.hear(None, OPENED)
    script.submit("a", 1, wait="forever")
    script.look("a", A)
    script.submit("b", 1, A)
    for number, event in enumerate(events, start=1):
        script.hear(number - 1, (number, *reversed(event.split())))
    script.phase("done")
    assert script.kinds() == ([] if sound else ["broken-stream"])


def test_replicas_that_disagree_on_the_stream(script):
    one, other = script.hear(None, OPENED, (1, "released", "a")), script.hear(0, (2, "released", "b"))
    assert script.found() == [("broken-stream", one, other)]


def test_a_stream_that_goes_back(script):
    script.hear(None, OPENED, (2, "released", "a"))
    again = script.hear(2, (1, "released", "b"))
    assert script.found() == [("broken-stream", again)]


@pytest.mark.parametrize(("seconds", "kinds"), [(10, ["broken-stream"]), (400, [])])
def test_only_a_reader_that_fell_behind_is_reset(script, seconds, kinds):
    script.hear(None, OPENED)
    script.wait(seconds)
    script.hear(0, (9, "reset", None))
    assert script.kinds() == kinds


def test_a_waiter_that_fits_and_stays_pending(script):
    script.submit("a", 4, count=2, wait="forever")
    first, last = script.settle([script.host(A), script.host(B)], script.shown("a"))
    assert script.found() == [("lost-wake-up", first, last)]


def test_a_short_look_at_a_waiter_proves_nothing(script):
    script.whole_run()
    assert check(script.history).verdict == "valid"
    script.submit("a", 4, wait="forever")
    script.settle([script.host(A)], script.shown("a"), surveys=3)
    assert check(script.history).verdict == "unknown"


@pytest.mark.parametrize(("priority", "kinds"), [(1, ["lost-wake-up"]), (0, [])])
def test_a_waiter_that_could_evict(script, priority, kinds):
    script.submit("a", 4, A, preemptible=True)
    script.submit("b", 4, wait="forever", priority=priority)
    script.settle([script.host(A, 4)], script.shown("a", A), script.shown("b"))
    assert script.kinds() == kinds


@pytest.mark.parametrize("excuse", ["reservation", "quota", "gate", "draining"])
def test_a_waiter_may_be_held_back(script, excuse):
    script.submit("a", 2, wait="forever")
    views, config = [script.shown("a")], {}
    if excuse == "reservation":
        script.submit("b", 4, count=2, wait="forever")
        views.append(script.shown("b", reserved=[A, B]))
    elif excuse == "quota":
        script.put("tenants/t", {"quota": {"slot": 1}})
        config["tenants"] = [{"name": "t", "quota": {"slot": 1}, "used": {}}]
    elif excuse == "gate":
        script.put("policies/p", GATE)
        config["policies"] = [{"name": "p", **GATE}]
    script.settle([script.host(A, state="draining" if excuse == "draining" else "ready")], *views, **config)
    assert script.found() == []


@pytest.mark.parametrize("terms", [{"ttl": 1}, {"max_runtime": 1}, {"reschedule": True}])
def test_a_request_that_should_have_gone(script, terms):
    script.submit("a", 1, A, **terms)
    script.settle([script.host(A, 1, "lost"), script.host(B)], script.shown("a", A))
    assert script.kinds() == ["overdue"]


def test_a_wait_that_never_runs_out(script):
    script.submit("a", 4, wait=1)
    script.settle([], script.shown("a"))
    assert script.kinds() == ["overdue"]


def test_a_phase_that_never_ends(script):
    phases = [{"duration": 1, "resources": {"slot": 3}}, {"resources": {"slot": 1}}]
    script.submit("a", 3, A, phases=phases)
    view = script.shown("a", A)
    view["members"][0]["phases"] = phases
    script.settle([script.host(A, 3)], view)
    assert script.kinds() == ["overdue"]


def test_a_silent_host_that_is_never_lost(script):
    script.call("POST", f"/v1/hosts/{A}/heartbeat", {"grace": 2}, 204)
    script.settle([script.host(A, grace=2)])
    assert script.kinds() == ["overdue"]


def test_a_probe_that_does_not_run_again(script):
    script.put("probes/p", probe := {"tcp": {"address": "127.0.0.1:1"}})
    script.settle([], probes=[{"name": "p", **probe, "status": {"state": "starting"}}])
    assert script.kinds() == ["overdue"]


def test_a_counter_that_stays_above_what_stands(script):
    script.submit("a", 1, A)
    script.settle([script.host(A, 2)], script.shown("a", A))
    assert script.kinds() == ["leak"]
