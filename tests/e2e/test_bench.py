"""The benchmark counts only real placements."""

from xml.etree import ElementTree

import pytest

from bench import site
from bench.load import LoadFailed, Outcome, send_all
from bench.speed import measure_speed
from bench.targets import plot, targets
from ringyard import Client


@pytest.mark.integration
def test_a_small_run_measures_and_is_held_against_the_targets():
    speed = measure_speed(hosts=60, requests=100)
    assert speed["batch_per_second"] > 0 and 0 < speed["single_p50_ms"] <= speed["single_p99_ms"]
    peer = {
        "end_to_end_per_s": speed["per_second"] / 9,
        "single_p50_ms": speed["single_p50_ms"] * 3,
        "failover_s": 0.001,
    }
    results = {"speed": speed, "kube-scheduler": peer, "gangs": {"instances_per_second": 0}}
    rate, _, latency, failover, _ = targets(results)
    assert (rate.met, latency.met, failover.met) == (False, True, False)
    assert ElementTree.fromstring(plot(results)).tag.endswith("svg")


def test_a_refusal_or_a_missing_request_spoils_a_run(cluster):
    cluster.add(*site.standard_hosts(1))
    ids = [f"job-{number}" for number in range(site.REQUESTS_IN_HOST + 3)]

    outcome = send_all([replica.port for replica in cluster.replicas.values()], site.placing_calls(ids), clients=5)

    assert outcome.statuses == {201: site.REQUESTS_IN_HOST, 409: 3}
    with pytest.raises(LoadFailed, match="3 replies were 409"):
        outcome.require_only(201)
    with Client(cluster.urls) as client, pytest.raises(LoadFailed, match="not the 35 acknowledged"):
        site.recount(client, ids)


def test_percentiles_go_by_nearest_rank():
    outcome = Outcome(latencies_seconds=[float(number) for number in range(300, 0, -1)])
    assert (outcome.percentile_ms(50), outcome.percentile_ms(99)) == (150_000, 297_000)
