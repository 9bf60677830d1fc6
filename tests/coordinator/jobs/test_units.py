"""fleet's rules, on three replicas."""

import asyncio

import pytest

from coordinator.job_calls import JobReport
from coordinator.units import reconciler
from scheduler.model.config import TENANT, ConfigChange, Tenant
from scheduler.model.errors import Conflicted, Invalid, NoRoom, TooLarge
from scheduler.model.hosts import DRAINING, LOST, READY
from tests.support.jobs import machine, soon, worker
from tests.support.rig import running_rig


@pytest.fixture
async def rig(tmp_path):
    async with running_rig(tmp_path) as rig:
        yield rig


async def submit(rig, id, via="r1", wait="forever", fields=None, **rules):
    body = {"id": id, "resources": {}, "unit": rules, "wait": wait} | (fields or {})
    return (await rig.send(body, via)).record


async def hosts_of(rig, id):
    return sorted((await rig.any.reads.request("default", id)).hosts)


async def arrives(rig, id, *hosts):
    async def probe():
        return await hosts_of(rig, id) == list(hosts)

    await soon(probe)


async def test_units_without_resources_go_to_the_hosts_with_the_fewest(rig):
    await rig.add(machine("a"), machine("b"), machine("c"))
    hosts = [(await submit(rig, f"u{number}")).hosts[0] for number in range(6)]
    assert sorted(hosts[:3]) == sorted(hosts[3:]) == ["a", "b", "c"]


async def test_rivals_through_every_replica_never_share_a_host(rig):
    await rig.add(machine("a"), machine("b"), machine("c"))
    racing = (submit(rig, f"web@{n}.service", f"r{n % 3 + 1}", conflicts=["web@*.service"]) for n in range(6))
    records = await asyncio.gather(*racing)
    assert sorted(host for record in records for host in record.hosts) == ["a", "b", "c"]
    waiting = [record for record in records if not record.grants]
    assert [record.pending_reason.reasons for record in waiting] == [{"conflicts": 3}] * 3

    await rig.add(machine("d"))
    await rig.release(next(record.spec.id for record in records if record.hosts == ["a"]))

    async def two_more():
        hosts = sorted([host for record in waiting for host in await hosts_of(rig, record.spec.id)])
        return len(hosts) >= 2 and hosts

    assert await soon(two_more) == ["a", "d"]


async def test_a_conflict_binds_the_unit_that_does_not_state_it_but_no_other_tenant(rig):
    await rig.add(machine("a"))
    await submit(rig, "db.service", conflicts=["web[^0].*"])
    with pytest.raises(NoRoom, match="1 by conflicts"):
        await submit(rig, "web1.service", wait=0)
    assert "web1.service" not in await rig.ids()
    assert (await submit(rig, "web0.service")).hosts == ["a"]
    assert (await submit(rig, "web1.service", fields={"tenant": "other"})).hosts == ["a"]


async def test_a_follower_waits_for_its_target_and_goes_where_it_goes(rig):
    await rig.add(machine("a"), machine("b"))
    follower = await submit(rig, "side.service", machine_of=["main.service"])
    assert follower.pending_reason.reasons == {"machine_of:main.service": 2}
    (first,) = (await submit(rig, "main.service")).hosts
    await arrives(rig, "side.service", first)

    (second,) = {"a", "b"} - {first}
    await rig.any.host_edits.set_state(first, LOST)
    await arrives(rig, "side.service", second)
    assert await hosts_of(rig, "main.service") == [second]

    await rig.release("main.service")
    await arrives(rig, "side.service")
    assert "main.service is no longer on" in (await rig.any.reads.request("default", "side.service")).cause


async def test_a_cycle_is_refused_by_name_and_stores_nothing(rig):
    await rig.add(machine("a"))
    await submit(rig, "a.service", machine_of=["b.service"])
    await submit(rig, "b.service", machine_of=["c.service", "x.service"])
    with pytest.raises(Invalid, match=r"cycle: c\.service -> a\.service -> b\.service -> c\.service"):
        await submit(rig, "c.service", "r2", machine_of=["a.service"])
    assert await rig.ids() == ["a.service", "b.service"]


async def test_a_global_unit_follows_hosts_across_a_takeover(rig):
    await rig.add(machine("a", role="web"), machine("b", role="web"), machine("db", role="db"))
    fields = {"where": {"role": "web"}, "resources": {"cpu": 1}}
    record = await submit(rig, "log.service", fields=fields, **{"global": True})
    assert sorted(record.hosts) == ["a", "b"]

    await rig.stop(rig.any.context.membership.ring.coordinator)
    await rig.settle()
    await rig.add(machine("c", role="web"), machine("a", role="db"))
    await arrives(rig, "log.service", "b", "c")
    repeat = await submit(rig, "log.service", rig.any.context.name, fields=fields, **{"global": True})
    assert (repeat.uid, await rig.cores_used()) == (record.uid, 2)

    for name in "bc":
        await rig.any.host_edits.set_state(name, DRAINING)
    await arrives(rig, "log.service")
    await rig.any.host_edits.set_state("c", READY)
    await arrives(rig, "log.service", "c")
    assert await rig.cores_used() == 1


async def test_a_global_unit_keeps_each_jobs_key_and_does_not_end_with_them(rig):
    await rig.add(worker("a"), worker("b"), machine("no-worker"))
    await submit(rig, "once.service", fields={"run": {"command": ["true"]}}, **{"global": True})
    jobs = rig.any.jobs

    async def instances_on(host):
        return [instance for each in (await jobs.pull(host, "", 0)).assignments for instance in each.instances]

    first, second = sorted([*await instances_on("a"), *await instances_on("b")], key=lambda instance: instance.index)
    await jobs.report(JobReport(second.host, "default+once.service", second.key, "x", "running"))
    await rig.any.host_edits.set_state(first.host, LOST)
    await arrives(rig, "once.service", second.host)
    assert [(instance.key, instance.attempt, instance.index) for instance in await instances_on(second.host)] == [
        (second.key, "x", 0)
    ]

    await jobs.report(JobReport(second.host, "default+once.service", second.key, "x", "succeeded", 0))
    await rig.add(worker("c"))
    await arrives(rig, "once.service", "c")
    assert await instances_on(second.host) == []


async def test_a_drain_moves_a_unit_only_if_another_host_takes_it(rig):
    await rig.add(machine("a"))
    await submit(rig, "u.service")
    await rig.any.host_edits.set_state("a", DRAINING)
    await submit(rig, "late.service")
    assert await hosts_of(rig, "u.service") == ["a"]
    await rig.add(machine("b"))
    await arrives(rig, "u.service", "b")


async def test_units_keep_to_a_quota(rig):
    await rig.add(machine("a"))
    await rig.any.config.change([ConfigChange(TENANT, "default", Tenant({"cpu": 1000}))])
    one = {"resources": {"cpu": 1}}
    await submit(rig, "first", fields=one)
    assert (await submit(rig, "second", fields=one)).pending_reason.code == "quota"
    await rig.release("first")
    await arrives(rig, "second", "a")


async def test_a_global_unit_past_the_limit_is_refused(rig, monkeypatch):
    monkeypatch.setattr("coordinator.units.placement.JOBS_IN_REQUEST", 2)
    await rig.add(machine("a"), machine("b"), machine("c"))
    with pytest.raises(TooLarge, match="narrow it by labels"):
        await submit(rig, "log.service", **{"global": True})


@pytest.mark.parametrize("trouble", [ArithmeticError(), Conflicted("it keeps changing")])
async def test_a_unit_that_cannot_be_judged_holds_up_no_other(rig, monkeypatch, trouble):
    await submit(rig, "odd", fields={"priority": 1})
    await submit(rig, "sound")
    decide = reconciler.decide

    def failing(unit_placement, record, terms):
        if record.spec.id == "odd":
            raise trouble
        return decide(unit_placement, record, terms)

    monkeypatch.setattr(reconciler, "decide", failing)
    await rig.add(machine("a"))
    await arrives(rig, "sound", "a")
    reason = (await rig.any.reads.request("default", "odd")).pending_reason
    assert (reason.code == "internal") == isinstance(trouble, ArithmeticError)
