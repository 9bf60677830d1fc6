"""plan, explain, capacity and pools, as a person reads them."""

import json

import pytest

from tests.support.cluster import host


@pytest.fixture(autouse=True)
def hosts(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cluster.add({**host("h1", 4), "cells": [{"cpu": 1}, {"cpu": 3}], "images": ["ci"]}, host("h2", 1))
    cluster.ok("PUT", "/v1/pools/net", {"resources": {"ip": 9}, "where": {"host": "h1"}})


def test_a_plan_shows_cells_pools_and_wishes_and_holds_nothing(ringyard):
    done = ringyard("plan", "--cpu", 2, "--cells", 1, "--shared", "ip=1", "--image", "ci", "--prefer", "ssd")
    assert ["main", "h1", "1", "cpu=2", "1", "ip=net"] in done.rows
    assert [row[:3] for row in done.rows[-2:]] == [["prefer", "ssd", "broken"], ["image", "ci", "met"]]
    assert ringyard("pools").rows == [["NAME", "IP", "WHERE"], ["net", "0/9", "host=h1"]]


def test_explain_takes_a_file_and_its_suggestion_can_be_submitted(ringyard, tmp_path):
    (tmp_path / "big").write_text("{id: web, count: 3, resources: {cpu: 2}}")
    done = ringyard("explain", "big", "--host", "h2")
    assert done.status == 0 and "  2 of 3 fit\n" in done.out and "needs 2; 1 of 1 is free" in done.out
    suggestion = json.loads(ringyard("explain", "big", "-o", "json").out)["suggestions"][0]
    (tmp_path / "smaller.json").write_text(json.dumps(suggestion["request"]))
    assert ringyard("submit", "smaller.json").status == 0
    assert ringyard("explain", "web").out.startswith("web is placed.")


def test_an_id_that_is_also_a_files_name_can_be_explained(ringyard, tmp_path):
    (tmp_path / "web").write_text("not a request")
    ringyard("submit", "--id", "web", "--tenant", "shop", "--cpu", 1)
    assert ringyard("explain", "--id", "web", "--tenant", "shop").out.startswith("web is placed.")
    assert ringyard("explain", "other").failed_with(1, "has no request other")


def test_capacity_names_what_runs_out(ringyard):
    assert ringyard("capacity", "--cpu", 0.5).out.startswith("Exactly 10 more instances fit. The hosts' cpu runs out")
    assert json.loads(ringyard("capacity", "--shared", "ip=2", "-o", "json").out)["limited_by"] == "pool:ip"


def test_a_bad_pool_stores_none_of_the_file(ringyard, cluster, tmp_path):
    pools = "[{name: good, resources: {ip: 1}}, {name: bad, resources: {ip: 1}, where: 'a in ('}]"
    (tmp_path / "site.yaml").write_text(f"hosts: [{{name: h3, resources: {{cpu: 1}}}}]\npools: {pools}")
    assert ringyard("import", "site.yaml").failed_with(2, "site.yaml, line 2, pools[1]: pool.where")
    assert (len(cluster.items("hosts")), len(cluster.items("pools"))) == (2, 1)
