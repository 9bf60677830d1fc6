"""The ledger of tests/coordinator/backup/ledgers.py is not only readable: each kind of state in it has its effect."""

from tests.support import http
from tests.support.waiting import eventually


def check_at_work(served):
    for check in (_queue, _quota, _policies, _profiles, _moves, _jobs, _hosts):
        check(served)


def _submit(served, id, cpu=0.25, **fields):
    return http.call(served.url, "POST", "/v1/requests", {"id": id, "resources": {"cpu": cpu}, **fields})


def _get(served, id, tenant="default"):
    return served.ok("GET", f"/v1/requests/{id}?tenant={tenant}")


def _hosts_of(served, id):
    return sorted(each["host"] for each in _get(served, id)["instances"])


def _queue(served):
    wanted = {"use": "wanted"}
    assert _submit(served, "sneak", 1, where=wanted, priority=-5).body["reasons"]["reserved"] == 1
    assert _submit(served, "urgent", 4, where=wanted).status == 201
    assert _get(served, "spot")["state"] == "preempted"
    served.ok("DELETE", "/v1/requests/urgent")
    eventually(lambda: _hosts_of(served, "waiting") == ["wanted"])
    assert served.ok("POST", "/v1/requests/leased/renew")["state"] == "placed"


def _quota(served):
    assert _submit(served, "more", tenant="shop").outcome == "quota"
    served.ok("DELETE", "/v1/requests/db1?tenant=shop")
    eventually(lambda: _get(served, "capped", "shop")["state"] == "placed")


def _policies(served):
    assert "policy:cool" in _submit(served, "warm", tenant="hot").body["reasons"]
    assert _submit(served, "early", tenant="night").outcome == "gate_closed"
    served.ok("PUT", "/v1/metrics/site", {"values": {"ledger_load": 0}})
    eventually(lambda: _get(served, "gated", "night")["state"] == "placed")
    served.ok("PUT", "/v1/metrics/site", {"values": {"ledger_load": 2}})  # The cluster may be a shared one.


def _profiles(served):
    named = served.ok("POST", "/v1/requests", {"id": "named-too", "profile": "render"})
    learned = _submit(served, "learned-too", 1, profile="build", book="learned").body
    assert [float(each["instances"][0]["resources"]["cpu"]) for each in (named, learned)] == [0.5, 0.105]


def _moves(served):
    (move,) = _get(served, "moving")["moves"]
    served.ok("POST", "/v1/requests/moving/move/confirm")
    assert _hosts_of(served, "moving") == [move["target"]]
    assert served.ok("GET", "/v1/pools/net")["used"] == {"ip": 7}


def _jobs(served):
    jobs = [job for job in served.ok("GET", "/v1/hosts/w1/jobs")["jobs"] if job["request"] == "batch"]
    assert [(job["index"], job["attempt"]) for job in jobs] == [(1, "first"), (2, None)]
    for job in jobs:
        report = {"tenant": "default", "request": "batch", "attempt": "first", "state": "succeeded"}
        served.ok("PUT", f"/v1/hosts/w1/jobs/{job['key']}", report)
    assert _get(served, "batch")["state"] == "succeeded"
    served.ok("PUT", "/v1/hosts/w3", {"resources": {"cpu": 4}, "labels": {"ringyard/worker": "true"}})
    eventually(lambda: _hosts_of(served, "log.service") == ["w1", "w2", "w3"])
    assert _submit(served, "db2.service", unit={}, where={"host": "w2"}).body["reasons"]["conflicts"] == 1


def _hosts(served):
    served.ok("PUT", "/v1/hosts/spare", {"resources": {"cpu": 4}, "labels": {"use": "silent"}})
    eventually(lambda: _hosts_of(served, "stranded") == ["spare"])
    served.ok("POST", "/v1/hosts/silent/heartbeat", {"grace": "1d"})
    assert served.ok("GET", "/v1/hosts/silent")["state"] == "cordoned"
