"""A restore brings back exactly what was saved, or leaves the cluster stopped with a way out."""

import asyncio

import msgpack
import pytest

from coordinator.backup import service
from coordinator.backup.messages import LedgerBegin, LedgerCatchUp, LedgerPart
from coordinator.events.entries import Commit
from ring import codec, journal
from ring.errors import Unavailable, Unreachable
from ring.store import Unknown
from ringyard.backup import operations
from ringyard.backup.operations import abandon, restore
from scheduler.model.config import ConfigItem
from scheduler.model.errors import InUse, Invalid, NoRoom
from scheduler.model.records import PAST_USE, RULES
from tests.coordinator.backup.ledgers import NOT_PLACED, SENT, backup_bytes, differences, opened, put_pool, stored
from tests.support.jobs import soon
from tests.support.rig import running_rig


@pytest.fixture(autouse=True)
def small_steps(monkeypatch):
    monkeypatch.setattr(operations, "RECORDS_PER_PART", 50)
    monkeypatch.setattr(service, "RECORDS_PER_PART", 50)
    monkeypatch.setattr(service, "_RECORDS_PER_STEP", 32)


STEPS = 7  # The beginning, five of records, and the end.


class Died(Exception):
    pass


def disturb_step(rig, number, action):
    """Run `action(commit, ops)` in place of one of r1's writes to the rules."""
    seen = []

    async def on_commit(commit, ops):
        if ops[0].path == RULES:
            seen.append(ops)
            if len(seen) == number + 1:
                return await action(commit, ops)
        return await commit(ops)

    rig.stores["r1"].on_commit = on_commit


async def die_after(commit, ops):
    await commit(ops)
    raise Died


async def interrupt(rig, backup, step):
    disturb_step(rig, step, die_after)
    with pytest.raises(Died):
        await restore(backup, rig["r1"].backups.restores)


async def release_all(rig):
    for body in reversed(SENT):
        await rig.any.releases.release(f"{body.get('tenant', 'default')}+{body['id']}", None, lambda: True)


async def test_every_record_comes_back_and_is_released_to_zero(either_rig, original):
    rig = either_rig
    await rig.release("big")  # A tombstone where a request is to go.
    await put_pool(rig, "net", {"resources": {"ip": 1}})
    await restore(opened(original.backup), rig["r2"].backups.restores)

    assert await stored(rig) == original.records
    assert sum(len(replica.context.shard.slice.table.hosts) for replica in rig.replicas.values()) == 43
    with pytest.raises(NoRoom):
        await rig.submit("more", 2.5, where={"plain": "yes"})
    await release_all(rig)
    assert await differences(rig.any.backups.exports) == []
    assert (await rig.ids(), await rig.cores_used()) == ([], 0)


async def test_the_rules_are_in_force_from_the_first_moment(rig, original):
    await interrupt(rig, opened(original.backup), STEPS - 2)
    for replica in rig.replicas.values():
        replica.queue._has_work = lambda: False  # So the reservation cannot be a new one.
    await restore(opened(original.backup), rig["r2"].backups.restores)
    for replica in rig.replicas.values():
        rules = replica.context.shard.slice.rules
        assert (rules.needs_leader, rules.lowest_preemptible, rules.reservation) == (
            True,
            -9,
            opened(original.backup).reservation,
        )


async def test_the_journal_gives_each_request_in_its_own_state(rig, original):
    store = rig.stores["r1"]
    start = await journal.head(store)
    await restore(opened(original.backup), rig["r2"].backups.restores)
    entries, _ = await journal.read_entries(store, start)
    events = [event for entry in entries for event in Commit(*entry, 0).events if event.kind == "request"]
    assert len(events) == len(SENT)
    assert {f"{each.tenant}/{each.name}": each.action for each in events if each.action != "placed"} == NOT_PLACED


async def test_an_empty_backup_restores_and_other_pools_stay(rig):
    backup = opened(await backup_bytes(rig.any.backups.exports))
    await put_pool(rig, "mine", {"resources": {"ip": 1}})
    await restore(backup, rig.any.backups.restores)
    assert (await rig.any.pools.get("mine")).spec.resources == {"ip": 1000}


async def test_live_data_is_never_touched(full_rig, original):
    with pytest.raises(InUse, match="this one has the host"):
        await restore(opened(original.backup), full_rig.any.backups.restores)
    assert await stored(full_rig) == original.records
    assert await abandon(full_rig.any.backups.restores) == 0
    assert (await full_rig.submit("still-works", 0.1)).created


async def test_a_host_that_arrives_after_the_look_stops_the_restore(rig, original):
    async def add_first(commit, ops):
        await rig.add_on("r2", 4)
        return await commit(ops)

    disturb_step(rig, 0, add_first)
    with pytest.raises(InUse, match="this one has the host r2-"):
        await restore(opened(original.backup), rig["r1"].backups.restores)
    assert (await rig.submit("x")).created


@pytest.mark.parametrize("step", range(STEPS - 1))
async def test_an_interrupted_restore_goes_on_through_other_replicas(rig, original, step):
    await interrupt(rig, opened(original.backup), step)
    await rig.stop("r1")
    rig.start("r4")
    await rig.settle()  # They are ready meanwhile, or a balancer would not pass the restore on.

    await restore(opened(original.backup), rig["r4"].backups.restores)
    assert await stored(rig) == original.records
    await release_all(rig)
    assert await rig.cores_used() == 0


async def test_a_restore_that_had_ended_says_so_when_it_is_run_again(rig, original):
    await interrupt(rig, opened(original.backup), STEPS - 1)
    with pytest.raises(InUse, match="restore of this very file was completed"):
        await restore(opened(original.backup), rig.any.backups.restores)
    assert len(await rig.ids()) == len(SENT)


@pytest.mark.parametrize("step", [0, 3, STEPS - 1])
async def test_a_step_that_lands_late_changes_nothing(rig, original, step):
    late = []

    async def lose(commit, ops):
        late.append(lambda: commit(ops))
        return Unknown()

    disturb_step(rig, step, lose)
    await restore(opened(original.backup), rig["r1"].backups.restores)
    await release_all(rig)

    async def past_use_is_saved():
        return not any(body["held"] for path, body in (await stored(rig)).items() if path.startswith(PAST_USE))

    await soon(past_use_is_saved)
    before = await stored(rig)
    await late[0]()
    assert await stored(rig) == before
    assert (await rig.submit("x")).created


async def test_two_restores_of_one_file_at_once_write_it_once(rig, original):
    await asyncio.gather(*(restore(opened(original.backup), rig[name].backups.restores) for name in ("r1", "r2")))
    assert await stored(rig) == original.records


async def test_a_half_restored_cluster_answers_nothing_until_it_is_whole(rig, original):
    mark = (await rig.any.backups.exports.start()).mark
    await interrupt(rig, opened(original.backup), 4)  # The hosts are there, but not every request.
    half = await stored(rig)
    for replica in rig.replicas.values():
        with pytest.raises(Unreachable, match="a restore is under way"):
            await replica.context.shard.barrier()
    with pytest.raises(InUse, match="a restore is under way"):
        await differences(rig.any.backups.exports)
    assert (await rig.any.reads.cluster())[0].members.keys() == rig.replicas.keys()

    calls = [rig.submit("x", 0.1, where="plain"), rig.release("web", "r2"), rig["r3"].reads.request("shop", "db2")]
    waiting = list(map(asyncio.ensure_future, calls))
    assert not (await asyncio.wait(waiting, timeout=0.3))[0]
    assert await stored(rig) == half
    await restore(opened(original.backup), rig["r2"].backups.restores)
    await asyncio.gather(*waiting)
    assert "web" not in await rig.ids()
    assert await differences(rig.any.backups.exports) == []
    with pytest.raises(InUse, match="restored while it was being read"):
        await rig.any.backups.exports.changes(LedgerCatchUp(mark))


async def test_another_file_needs_the_partial_restore_to_be_abandoned(either_rig, original, tmp_path):
    rig = either_rig
    async with running_rig(tmp_path / "other", 1) as other_rig:
        await other_rig.add({"name": "only", "resources": {"cpu": 1}})
        other = opened(await backup_bytes(other_rig.any.backups.exports))
    await interrupt(rig, opened(original.backup), STEPS - 2)
    with pytest.raises(InUse, match=r"another file.*restore --abandon"):
        await restore(other, rig.any.backups.restores)

    assert not (await rig["r2"].backups.restores.abandon()).ended
    with pytest.raises(InUse, match="being abandoned"):
        await restore(opened(original.backup), rig.any.backups.restores)
    await abandon(rig["r3"].backups.restores)
    assert {path.split("/")[1] for path in await stored(rig)} == {"pools", "config", "profiles", "past-use"}

    await restore(other, rig.any.backups.restores)
    assert (await rig.submit("x")).record.hosts == ["only"]
    assert await differences(rig.any.backups.exports) == []


async def test_a_store_that_keeps_failing_ends_the_call(rig, original):
    async def lose(_commit, _ops):
        return Unknown()

    rig.stores["r1"].on_commit = lose
    with pytest.raises(Unavailable):
        await restore(opened(original.backup), rig["r1"].backups.restores)


async def test_a_replica_refuses_records_that_it_could_not_load(rig, original):
    target, checksum = rig.any.backups.restores, "0" * 64
    with pytest.raises(Invalid, match=f"has format {codec.FORMAT + 1}, but the cluster writes format {codec.FORMAT}"):
        await target.begin(LedgerBegin(checksum, codec.FORMAT + 1, 1))
    await target.begin(LedgerBegin(checksum, 1, 1))
    host = next(data for noun, _, data in opened(original.backup).stored() if noun == "host")
    for record in [
        ("ring", "x", host),
        ("host", "../ring", host),
        ("host", "another-name", host),
        ("host", "h0", b"\x92\x01"),
        ("config", "policy+x", codec.encode(ConfigItem("policy", "x", msgpack.packb({"wake_rate": -1})))),
        ("usage", "not-a-number", codec.encode([])),
    ]:
        with pytest.raises(Invalid):
            await target.write(LedgerPart(checksum, 0, [record]))
    with pytest.raises(InUse, match="has written 0 of 1"):
        await target.write(LedgerPart(checksum, 1, []))
    assert await stored(rig) == {}
