"""What replicas record, through evictions, outages and gaps."""

import asyncio
from contextlib import closing

import pytest

from coordinator.history import service
from coordinator.history.database import HistoryDatabase
from coordinator.history.messages import DatabaseFailed, Query
from coordinator.history.service import HistorySettings
from coordinator.leader.garbage_collector import read_passes
from ring import codec, journal
from ring.errors import Unavailable
from scheduler.model.config import ConfigChange, Tenant
from scheduler.model.records import Entry
from tests.support.rig import running_rig, until

HOST = {"name": "h1", "resources": {"cpu": 4}}


@pytest.fixture
def database(tmp_path, monkeypatch):
    monkeypatch.setattr(service, "_PAUSE_SECONDS", 0.02)
    with closing(HistoryDatabase.at(f"sqlite:///{tmp_path}/history.db")) as opened:
        yield opened


class Connection:
    """A way to the database that a test can cut, or have lose every reply to a write."""

    def __init__(self):
        self.cut = self.loses_replies = False

    async def __call__(self, work):
        if self.cut:
            raise DatabaseFailed("cut")
        result = work()
        if self.loses_replies and result is True:
            raise DatabaseFailed("no reply")
        return result


def ended(database):
    return {each.id: each for each in database.page(Query(), None, 1000).items}


def gaps(database):
    return database.page(Query(), None, 1).coverage.gaps


async def reaches(rig, id, state):
    async with asyncio.timeout(30):
        while (await rig.any.reads.request("default", id)).state != state:
            await asyncio.sleep(0.01)


async def test_a_request_that_is_evicted_twice_is_one_entry_with_three_runs(tmp_path, database):
    connection = Connection()
    connection.loses_replies = True
    async with running_rig(tmp_path, 2, history=HistorySettings(database, offload=connection)) as rig:
        await rig.add(HOST)
        await rig.submit("low", 4, preemptible=True, wait="1h")
        for id in ("urgent", "pressing"):
            await rig.submit(id, 4, priority=5)
            await rig.release(id)
            await reaches(rig, "low", "placed")
        await rig.submit("patient", 4, wait="1h")
        await rig.submit("hasty", 4, wait="50ms")
        await reaches(rig, "hasty", "expired")
        for id in ("hasty", "patient", "low"):
            await rig.release(id)
        await until(lambda: "low" in ended(database))

    found = ended(database)
    outcomes = {"low": "released", "urgent": "released", "pressing": "released", "patient": "cancelled"}
    assert {id: each.state for id, each in found.items()} == outcomes | {"hasty": "expired"}
    assert [run.evicted_by for run in found["low"].runs] == ["default+urgent", "default+pressing", ""]
    assert list(found["low"].waited) == ["no_room"] and not found["patient"].runs
    assert not any(each.incomplete for each in found.values())


async def test_a_wait_is_counted_under_each_reason_in_turn(tmp_path, database):
    async with running_rig(tmp_path, 1, history=HistorySettings(database)) as rig:
        await rig.add(HOST)
        await rig.submit("other", 3, tenant="other")
        await rig.any.config.change([ConfigChange("tenant", "default", Tenant(quota={"cpu": 2000}))])
        await rig.submit("own", 1)
        await rig.submit("waiter", 2, wait="1h")
        await rig.release("own")
        classes = rig.any.queue.planner.room.equivalence_classes
        await until(lambda: any(each.lacks_room for each in classes.values()))
        await until(database.progress)
        serial = database.progress().serial
        await until(lambda: database.progress().serial > serial + 5)
        await rig.release("waiter")
        await until(lambda: "waiter" in ended(database))

    assert list(ended(database)["waiter"].waited) == ["quota", "no_room"]


@pytest.mark.parametrize("bridged_seconds", [3600, 0])
async def test_an_outage_is_bridged_by_the_journal_or_shown_as_a_gap(tmp_path, database, bridged_seconds):
    connection = Connection()
    history = HistorySettings(database, offload=connection, bridged_seconds=3600)
    async with running_rig(tmp_path, 1, history=history, gc_seconds=0.01) as rig:
        await rig.add(HOST)
        for id in ("stays", "goes", "before"):
            await rig.submit(id)
        await rig.release("before")
        await until(lambda: "before" in ended(database))
        connection.cut = True
        object.__setattr__(history, "bridged_seconds", bridged_seconds)
        await rig.submit("brief")
        for id in ("brief", "goes"):
            await rig.release(id)
        await rig.submit("comes")
        with pytest.raises(Unavailable):
            await rig.any.history.page(Query(), None, 1)
        head = await journal.head(store := rig.stores["r1"])
        while min((await read_passes(store))[0].ends, default=journal.Position()) < head:
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.1)  # For the trim of the next pass.
        object.__setattr__(history, "bridged_seconds", 3600)
        connection.cut = False
        await until(lambda: "goes" in ended(database))
        for id in ("stays", "comes"):
            await rig.release(id)
        await until(lambda: "comes" in ended(database))

    outcomes = {id: each.state for id, each in ended(database).items() if len(each.runs) == 1}
    whole = dict.fromkeys(["stays", "goes", "before", "comes"], "released")
    assert outcomes == whole | ({"brief": "released"} if bridged_seconds else {"goes": "unknown"})
    assert [bool(gap.until) for gap in gaps(database)] == ([] if bridged_seconds else [True])


async def test_history_that_is_turned_on_later_takes_in_what_runs(tmp_path, database):
    async with running_rig(tmp_path, 1) as rig:
        await rig.add(HOST)
        await rig.submit("early", 2)
        page, _ = await journal.read_entries(rig.stores["r1"], journal.Position())
        assert page and not any(codec.decode(data, Entry).history for _, data in page)
    async with running_rig(tmp_path, 1, history=HistorySettings(database)) as rig:
        await until(lambda: any(gap.until for gap in gaps(database)))
        await rig.release("early")
        await until(lambda: ended(database))

    early = ended(database)["early"]
    assert [(run.placed_at, run.hosts) for run in early.runs] == [(early.submitted_at, ["h1"])]


async def test_another_cluster_neither_writes_nor_reads_the_database_until_it_accepts_the_ledger(tmp_path, database):
    history = HistorySettings(database)
    async with running_rig(tmp_path / "first", 1, history=history):
        await until(database.progress)
    async with running_rig(tmp_path / "second", 1, history=history) as rig:
        await until(lambda: "accept-ledger" in rig.any.history.status.error)
        with pytest.raises(Unavailable):
            await rig.any.history.page(Query(), None, 1)

        await rig.any.identities.accept(database.progress().ledger)
        await until(lambda: any("replaced" in gap.cause for gap in gaps(database)))


async def test_what_is_older_than_the_retention_goes(tmp_path, database):
    async with running_rig(tmp_path, 1, history=HistorySettings(database, retention_seconds=0.2)) as rig:
        await rig.add(HOST)
        await rig.submit("old")
        await rig.release("old")
        await until(lambda: any("retention" in gap.cause for gap in gaps(database)))
    assert ended(database) == {}


async def test_an_exclusive_instance_is_charged_its_whole_host(tmp_path, database):
    async with running_rig(tmp_path, 1, history=HistorySettings(database)) as rig:
        await rig.add(HOST | {"resources": {"cpu": 4, "disks": 2}})
        await rig.submit("alone", 1, exclusive=True)
        (stored,) = rig.any.context.shard.slice.table.hosts.values()
        await rig.release("alone")
        await until(lambda: "alone" in ended(database))
    assert ended(database)["alone"].runs[0].resources == stored.spec.capacity
