"""The cluster's own history of requests is compared with what the clients saw."""

import pytest


def entry(view, *hosts, **fields):
    whole = {"tenant": "default", "outcome": "released", "runs": [{"hosts": hosts}], "incomplete": False}
    return {"id": view["id"], "uid": view["uid"], **whole, **fields}


def list_history(script, *items, gaps=()):
    reply = {"items": items, "next": None, "coverage": {"gaps": gaps}}
    return script.call("GET", "/v1/history?limit=1000", None, 200, reply)


@pytest.fixture
def placed(script):
    placed = script.place(script.request("a"), "h1")
    script.delete("a")
    return placed


def test_a_true_history_passes(script, placed):
    list_history(script, entry(placed.reply, "h1"))
    assert script.found() == []


@pytest.mark.parametrize("hosts", [None, ["h2"]], ids=["missing", "elsewhere"])
def test_a_request_that_is_missing_or_on_another_host(script, placed, hosts):
    listing = list_history(script, *([entry(placed.reply, *hosts)] if hosts else []))
    assert script.found() == [("wrong-history", placed, listing)]


@pytest.mark.parametrize("fault", ["twice", "never sent", "gap"])
def test_an_entry_too_many_or_a_gap(script, placed, fault):
    true = entry(placed.reply, "h1")
    more = {"twice": [true], "never sent": [entry({"id": "b", "uid": "u9"}, "h1")]}.get(fault, [])
    listing = list_history(script, true, *more, gaps=[{"cause": "trimmed"}] if fault == "gap" else [])
    assert script.found() == [("wrong-history", listing)]
