from decimal import Decimal

import pytest

from ringyard.bridges.kubernetes.nodes import amounts, demand
from tests.ringyard.bridges.harness import container, make_pod


def sidecar(name, cpu):
    return container(name, cpu, restartPolicy="Always")


@pytest.mark.parametrize(
    ("spec", "cpu"),
    [
        ({"containers": [container("a", "1"), container("b", "250m")]}, "1.25"),
        ({"initContainers": [container("i", "3"), container("j", "2")]}, "3"),
        ({"initContainers": [sidecar("s", "2")]}, "3"),
        ({"initContainers": [sidecar("s", "2"), container("i", "4")]}, "6"),
        ({"initContainers": [container("i", "4"), sidecar("s", "2")]}, "4"),
        ({"initContainers": [container("i", "4")], "overhead": {"cpu": "100m"}}, "4.1"),
        ({"resources": {"requests": {"cpu": "5"}}, "overhead": {"cpu": "1"}}, "6"),
    ],
)
def test_a_pod_takes_what_kubernetes_counts(spec, cpu):
    assert demand(make_pod("p", "1", **spec)) == {"cpu": Decimal(cpu), "pods": 1}


def test_each_resource_has_its_own_largest_step():
    setup = container("i", "100m", requests={"memory": "1Gi"})
    assert demand(make_pod("p", "2", initContainers=[setup])) == {"cpu": 2, "memory": 2**30, "pods": 1}


@pytest.mark.parametrize(("asked", "reason", "counted"), [("1", "", 3), ("5", "Deferred", 5), ("5", "Infeasible", 3)])
def test_a_resize_counts_at_the_larger_size_unless_it_cannot_happen(asked, reason, counted):
    status = {
        "containerStatuses": [{"name": "main", "resources": {"requests": {"cpu": "3"}}}],
        "conditions": [{"type": "PodResizePending", "reason": reason}],
    }
    assert demand(make_pod("p", asked, status=status))["cpu"] == counted


@pytest.mark.parametrize(("asked", "reason", "counted"), [("1", "", 4), ("5", "Deferred", 6), ("5", "Infeasible", 4)])
def test_so_does_a_resize_of_the_whole_pod_whose_status_includes_the_overhead(asked, reason, counted):
    status = {"allocatedResources": {"cpu": "4"}, "conditions": [{"type": "PodResizePending", "reason": reason}]}
    pod = make_pod("p", resources={"requests": {"cpu": asked}}, overhead={"cpu": "1"}, status=status)
    assert demand(pod)["cpu"] == counted


@pytest.mark.parametrize(
    ("text", "value"), [("1Ki", 1024), ("12e6", 12_000_000), ("1E", 10**18), ("1.5G", 15 * 10**8), ("100m", 1)]
)
def test_quantities_are_exact_and_round_up(text, value):
    assert amounts({"ephemeral-storage": text, "cpu": "1500u", "x/y": "0"}) == {"disk": value, "cpu": Decimal("0.002")}
