"""Each broken rule of guarantees is found, and the nearest sound history passes."""

import pytest

from chaos.history import CLOCK_JUMP

HOST = "shared-host"
TENANTS = {"owner": {"guarantee": {"guaranteed": 4}}, "slow": {"guarantee": {"guaranteed": 1}, "min_runtime": 10}}


@pytest.fixture
def submit(script):
    script.call("POST", "/v1/hosts", {"hosts": [{"name": HOST, "resources": {"guaranteed": 8}}]}, 200, {})
    for name, terms in TENANTS.items():
        script.put(f"tenants/{name}", terms)

    def submit(id, tenant, size, *hosts, **fields):
        return script.submit(id, size, *hosts, resource="guaranteed", tenant=tenant, where={"host": HOST}, **fields)

    return submit


@pytest.mark.parametrize(
    ("size", "terms", "is_broken"), [(4, {}, True), (3, {}, False), (8, {"preemptible": True}, False)]
)
def test_guaranteed_room_is_lent_only_to_preemptible_work(script, submit, size, terms, is_broken):
    placed = submit("a", "guest", size, HOST, **terms)
    assert script.found() == [("broken-guarantee", placed)] * is_broken


@pytest.mark.parametrize(("size", "kinds"), [(4, ["wrongly-evicted"]), (5, [])])
def test_a_tenant_within_its_guarantee_loses_nothing_to_another(script, submit, size, kinds):
    submit("a", "owner", size, HOST, preemptible=True)
    submit("b", "guest", 5, HOST, preemptible=True, priority=9)
    script.look("a", state="preempted")
    assert script.kinds() == kinds


def test_a_tenant_may_evict_its_own_guaranteed_work(script, submit):
    submit("a", "owner", 2, HOST, preemptible=True)
    submit("b", "owner", 7, HOST, priority=1)
    script.look("a", state="preempted")
    assert script.kinds() == []


@pytest.mark.parametrize(("size", "kinds"), [(4, []), (5, ["wrongly-evicted"])])
def test_only_work_within_a_guarantee_evicts_a_higher_priority(script, submit, size, kinds):
    submit("a", "guest", 8, HOST, preemptible=True, priority=9)
    submit("b", "owner", size, HOST)
    script.look("a", state="preempted")
    assert script.kinds() == kinds


@pytest.mark.parametrize("clocks_jump", [False, True])
@pytest.mark.parametrize(("seconds", "kinds"), [(9, ["wrongly-evicted"]), (10, [])])
def test_work_is_not_evicted_before_its_min_runtime(script, submit, seconds, kinds, clocks_jump):
    submit("a", "slow", 8, HOST, preemptible=True)
    script.wait(seconds)
    if clocks_jump:
        script.fault(kind=CLOCK_JUMP)
    submit("b", "owner", 4, HOST)
    script.look("a", state="preempted", **{"ended_at": "1970-01-02T00:00:00Z"} if clocks_jump else {})
    assert script.kinds() == kinds


@pytest.mark.parametrize(("size", "kinds"), [(4, ["broken-guarantee"]), (5, [])])
def test_a_waiter_within_its_guarantee_gets_the_room_back(script, submit, size, kinds):
    submit("a", "guest", 8, HOST, preemptible=True, priority=9)
    submit("b", "owner", size, wait="forever")
    host = script.host(HOST) | {"capacity": {"guaranteed": 8}, "used": {"guaranteed": 8}}
    tenants = [terms | {"name": name, "used": {}} for name, terms in TENANTS.items()]
    script.settle([host], script.shown("a", HOST), script.shown("b"), tenants=tenants)
    assert script.kinds() == kinds
