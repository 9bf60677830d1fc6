"""Debian's Prometheus and promtool, on the files in deploy/monitoring and a real cluster."""

import json
import subprocess
from contextlib import closing, suppress
from pathlib import Path
from urllib.parse import urlencode

import pytest
import yaml

from ringyard.local.process import PortClaims, Process, stop_all
from tests.support import http
from tests.support.cluster import host
from tests.support.waiting import eventually

pytestmark = pytest.mark.integration

MONITORING = Path(__file__).parents[2] / "deploy" / "monitoring"


def promtool(*arguments, text=None):
    done = subprocess.run(["promtool", *arguments], cwd=MONITORING, input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_rules_are_sound_and_each_alert_is_seen_to_fire():
    promtool("check", "config", "prometheus.yml")
    promtool("test", "rules", "alerts.test.yml")
    rules, tests = (yaml.safe_load((MONITORING / name).read_text()) for name in ("alerts.yml", "alerts.test.yml"))
    fired = {check["alertname"] for test in tests["tests"] for check in test["alert_rule_test"] if check["exp_alerts"]}
    assert fired == {rule["alert"] for group in rules["groups"] for rule in group["rules"]}


@pytest.fixture
def query(own_cluster, tmp_path):
    """The values that a query gives on a Prometheus that scrapes the cluster with the shipped settings."""
    config = yaml.safe_load((MONITORING / "prometheus.yml").read_text())
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config["rule_files"] = [str(MONITORING / name) for name in config["rule_files"]]
    config["scrape_configs"][0]["static_configs"] = [{"targets": [url.partition("//")[2] for url in own_cluster.urls]}]
    (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(config))
    with closing(PortClaims()) as ports:
        address = f"127.0.0.1:{ports.claim()}"
        flags = {"config.file": tmp_path / "prometheus.yml", "storage.tsdb.path": tmp_path / "series"}
        command = ["prometheus", f"--web.listen-address={address}", *(f"--{k}={v}" for k, v in flags.items())]
        server = Process("prometheus", command, tmp_path / "prometheus.log")

        def values(expression):
            with suppress(ConnectionError):
                reply = http.call(f"http://{address}", "GET", f"/api/v1/query?{urlencode({'query': expression})}")
                assert reply.status in (200, 503), (expression, reply)
                if reply.status == 200:
                    return sorted(float(each["value"][1]) for each in reply.body["data"]["result"])
            return []

        server.start()
        try:
            yield values
        finally:
            stop_all([server])


def test_prometheus_follows_a_cluster_through_the_loss_of_a_replica(own_cluster, query):
    own_cluster.add(*(host(f"h{number}", 2) for number in range(30)))
    outcomes = [own_cluster.submit(f"x{number}").outcome for number in range(9)]
    outcomes += [own_cluster.submit("huge", 3).outcome, own_cluster.submit("later", 3, wait="1h").outcome]
    assert outcomes == ["placed"] * 9 + ["never_fits", "pending"]
    promtool("check", "metrics", text=own_cluster.ok("GET", "/metrics", via="r1"))

    eventually(lambda: query("sum by (instance) (ringyard_placements_total)") == [3, 3, 3], 60)
    eventually(lambda: query("ringyard_queue_depth") == [1])
    assert query('sum(ringyard_refusals_total{code="never_fits"})') == [1]
    assert query("sum(ringyard_used) / sum(ringyard_capacity)") == [9 / 60]
    for panel in json.loads((MONITORING / "grafana.json").read_text())["panels"]:
        for target in panel["targets"]:
            expression = target["expr"].replace("$job", "ringyard").replace("$__rate_interval", "1m")
            eventually(lambda expression=expression: query(expression))
    assert query('ALERTS{alertname="RingyardReplicaDown"}') == []

    own_cluster.kill(own_cluster.ok("GET", "/v1/cluster")["coordinator"])

    eventually(lambda: query("ringyard_ring_members") == [2, 2] and query("ringyard_queue_depth") == [1], 60)
    eventually(lambda: query("sum(ringyard_hosts)") == [30] and query("sum(ringyard_used)") == [9])
    assert query("max_over_time(ringyard_ring_changes_total[1m]) - min_over_time(ringyard_ring_changes_total[1m])") == [
        0,
        1,
        1,
    ]
    eventually(lambda: query('ALERTS{alertname="RingyardReplicaDown"}') == [1])
