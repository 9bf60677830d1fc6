"""Learned profiles in the store: through any replica, a takeover, a backup and an audit."""

import asyncio

import pytest
from msgspec import structs

from coordinator.profiles import service
from coordinator.profiles.learning import UsageSample, summarise
from ring import codec
from ring.store import ANY_VERSION, Put, Unknown
from ringyard.backup.operations import restore
from scheduler.model.errors import Invalid, NotFound, TooLarge
from scheduler.model.records import profile_path
from tests.coordinator.backup.ledgers import backup_bytes, differences, opened
from tests.support.rig import running_rig


@pytest.fixture
async def rig(tmp_path):
    async with running_rig(tmp_path / "first") as running:
        yield running


async def report(replica, run, name="build", tenant="default", memory=100):
    await replica.profiles.learned.report(tenant, name, summarise(run, {}, [UsageSample(1, {"memory": memory})]))


async def learned(rig, name="build", tenant="default"):
    return await rig.any.profiles.learned.get(tenant, name)


async def test_each_run_counts_once_however_it_is_sent(rig):
    await asyncio.gather(
        *(report(replica, f"run-{n}", memory=n) for n in range(10) for replica in rig.replicas.values())
    )
    await rig.stop(rig.any.context.membership.ring.coordinator)
    await report(rig.any, "run-3", memory=999)
    await report(rig.any, "run-10", memory=1)
    profile = await learned(rig)
    assert (profile.runs, profile.uses["memory"].peak) == (11, 9)


@pytest.mark.parametrize("lands", [True, False])
async def test_a_report_whose_outcome_is_lost_counts_once(rig, lands):
    async def lose(commit, ops):
        if lands:
            await commit(ops)
        return Unknown()

    store = rig.stores[rig.any.context.membership.ring.coordinator]
    store.disturb_once("/profiles/", lose)
    await report(rig["r2"], "only")
    assert store.on_commit is None and (await learned(rig)).runs == 1


async def test_the_number_of_profiles_is_bounded_until_one_is_forgotten(rig, monkeypatch):
    monkeypatch.setattr(service, "IN_TENANT", 2)
    monkeypatch.setattr(service, "IN_CLUSTER", 3)
    for tenant, name in (("a", "one"), ("a", "two")):
        await report(rig.any, "r", name, tenant)
    with pytest.raises(TooLarge, match="tenant a has 2"):
        await report(rig.any, "r", "three", "a")
    await report(rig.any, "r", "one", "ab")
    with pytest.raises(TooLarge, match="the cluster has 3"):
        await report(rig.any, "r", "one", "c")
    await report(rig.any, "another", "one", "a")
    await rig.any.profiles.learned.forget("a", "two")
    await report(rig.any, "r", "three", "a")
    page = await rig.any.profiles.learned.page(None, 10, "a")
    assert sorted((each.name, each.runs) for each in page.items) == [("one", 2), ("three", 1)]
    with pytest.raises(NotFound):
        await rig.any.profiles.learned.forget("a", "two")


async def test_a_restore_brings_back_what_was_learned_and_which_runs_taught_it(rig, tmp_path):
    for name in ("build", "gone"):
        await report(rig.any, "first", name)
    await rig.any.profiles.learned.forget("default", "gone")
    backup = opened(await backup_bytes(rig.any.backups.exports))
    async with running_rig(tmp_path / "second", 1) as second:
        await restore(backup, second.any.backups.restores)
        await report(second.any, "first")
        assert (await second.any.profiles.learned.page(None, 10, None)).items == [await learned(rig)]
        assert await differences(second.any.backups.exports) == []


async def test_an_audit_and_a_restore_both_find_a_peak_below_a_runs_own(rig):
    await report(rig.any, "first")
    sound = await learned(rig)
    damaged = structs.replace(sound, uses={"memory": structs.replace(sound.uses["memory"], peak=99)})
    await rig.any.context.store.commit([Put(profile_path(sound.key), codec.encode(damaged), ANY_VERSION)])
    found = await differences(rig.any.backups.exports)
    assert found == ["profile default+build: its figures for 'memory' cannot all be true"]
    with pytest.raises(Invalid, match="cannot all be true"):
        opened(await backup_bytes(rig.any.backups.exports))
