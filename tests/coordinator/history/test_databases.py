"""The history's database, as SQLite and as a real PostgreSQL."""

import random
from contextlib import closing

import pytest
import sqlalchemy

from coordinator.history import service
from coordinator.history.database import HistoryDatabase
from coordinator.history.engine import parse_url
from coordinator.history.messages import Batch, DatabaseFailed, Gap, Progress, Query
from coordinator.history.service import HistorySettings
from coordinator.history.timeline import MICROSECONDS
from ring.journal import Position
from scheduler.model.errors import Invalid
from scheduler.plan.transitions import ReasonChange, Transition
from tests.support.postgresql import running_postgresql
from tests.support.rig import running_rig, until


@pytest.fixture(scope="module")
def postgresql():
    with running_postgresql() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgresql"])
def url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/history.db"
    return request.getfixturevalue("postgresql").empty_database()


@pytest.fixture
def database(url):
    with closing(HistoryDatabase.at(url)) as opened:
        yield opened


def batch(database, changes, until, gap=None, stored=None):
    serial = progress.serial if (progress := database.progress()) else 0
    return Batch(Progress("ledger", 1, Position(), until * MICROSECONDS, None, serial + 1), changes, gap, stored)


def record(database, *arguments, **options):
    assert database.record(batch(database, *arguments, **options))


def placed(uid, at, host="h1", cpu=1, tenant="ml", id=None):
    return Transition(uid, f"{tenant}+{id or uid}", at, "", "placed", at, None, at, (host,), {"cpu": 1000 * cpu})


def ended(start, at, state="released", cause=""):
    return Transition(start.uid, start.key, start.submitted_at, "", state, at, start.started_at, cause=cause)


def listed(database, **filters):
    return database.page(Query(**filters), None, 1000).items


def core_seconds(database, since=0, until=10**9):
    held = database.accounts(Query(since=since * MICROSECONDS, until=until * MICROSECONDS)).held
    return {tenant: amounts["cpu"] / 1000 for tenant, amounts in held.items()}


def test_a_batch_that_is_sent_again_is_recorded_once(database):
    first = batch(database, [start := placed("a", 10), ended(start, 20)], 30)

    assert database.record(first)
    assert not database.record(first)

    assert [each.id for each in listed(database)] == ["a"]
    assert core_seconds(database) == {"ml": 10}


def test_pages_filters_and_accounts_agree_with_a_recount(database):
    chance, now = random.Random(1), 100
    starts = [
        placed(f"u{n:03}", chance.randint(1, 50), chance.choice("xy"), n % 3 + 1, chance.choice("ab"), f"i{n % 4}")
        for n in range(120)
    ]
    ends = {each.uid: ended(each, each.at + chance.randint(1, 9)) for each in starts[:100]}
    record(database, starts[:60], 60)
    record(database, [*starts[60:], *ends.values()], now)

    for _ in range(40):
        tenant, id, host = chance.choice([None, "a"]), chance.choice([None, "i1"]), chance.choice([None, "x"])
        since, before = sorted(chance.sample(range(110), 2))
        query, found, after = Query(tenant, id, host, since * MICROSECONDS, before * MICROSECONDS), [], None
        while page := database.page(query, after, 7).items:
            found, after = [*found, *page], (page[-1].since, page[-1].uid)
        expected = [
            (ends[each.uid].at, each.uid)
            for each in starts[:100]
            if tenant in (None, each.key[0]) and id in (None, each.key[2:]) and host in (None, *each.hosts)
            if since <= ends[each.uid].at < before
        ]
        assert [each.uid for each in found] == [uid for _, uid in sorted(expected, reverse=True)]

        held = {}
        for each in starts:
            end = ends[each.uid].at if each.uid in ends else now
            if (seconds := min(end, before) - max(each.at, since)) > 0:
                held[each.key[0]] = held.get(each.key[0], 0) + seconds * each.resources["cpu"] / 1000
        assert core_seconds(database, since, before) == pytest.approx(held)


def test_waits_are_split_by_code_and_a_resize_is_counted_from_its_moment(database):
    def state(name, at, previous, **fields):
        return Transition("u", "ml+a", 10, "ann", name, at, previous, **fields)

    record(database, [state("pending", 10, None, code="quota"), ReasonChange(["u", "gone"], "no_room", 13)], 14)
    record(database, [state("placed", 20, 0, started_at=20, hosts=("h1",), resources={"cpu": 4000})], 21)
    record(database, [ReasonChange(["u"], "quota", 19)], 22)  # It was noted just before the start.
    record(database, [state("placed", 25, 20, started_at=20, hosts=("h2",), resources={"cpu": 1000})], 26)
    record(database, [state("failed", 30, 20, cause="'); --\x00\u00e9")], 31)

    (timeline,) = listed(database, host="h2")
    assert timeline.waited == {"quota": 3 * MICROSECONDS, "no_room": 7 * MICROSECONDS}
    assert [(run.hosts, run.resources) for run in timeline.runs] == [(["h1", "h2"], {"cpu": 4000})]
    assert (timeline.cause, timeline.incomplete) == ("'); --\x00\u00e9", False)
    assert core_seconds(database) == {"ml": 4 * 5 + 1 * 5}


def test_after_a_gap_the_ledger_says_what_still_runs_and_nothing_is_counted_twice(database):
    stays, goes, restored = (placed(name, 10, tenant=name) for name in ("stays", "goes", "restored"))
    record(database, [stays, goes, restored, ended(restored, 15)], 20)
    gap = Gap(20 * MICROSECONDS, 50 * MICROSECONDS, "trimmed")
    ledger = {each.uid: each for each in (stays, restored, placed("comes", 40, tenant="comes"))}

    record(database, [], 50, gap, ledger)
    record(database, [ended(restored, 60)], 60)

    outcomes = [(each.id, each.state, each.incomplete) for each in listed(database)]
    assert outcomes == [("restored", "released", True), ("goes", "unknown", True)]
    assert core_seconds(database) == {"stays": 50, "goes": 10, "comes": 20, "restored": 5 + 40}
    assert database.page(Query(), None, 1).coverage.gaps == [gap]
    assert database.page(Query(since=51 * MICROSECONDS), None, 1).coverage.gaps == []


def test_retention_deletes_only_what_ended_before_it_and_says_so(database):
    old, long, running = placed("old", 1), placed("long", 2), placed("running", 3)
    record(database, [old, long, running, ended(old, 10), ended(long, 30)], 40)

    assert not database.prune(20 * MICROSECONDS)

    assert [each.id for each in listed(database)] == [each.id for each in listed(database, host="h1")] == ["long"]
    assert core_seconds(database, since=20) == {"ml": 10 + 20}
    assert [gap.until for gap in database.accounts(Query()).coverage.gaps] == [20 * MICROSECONDS]


def test_a_later_schema_is_refused(database, url):
    pending = batch(database, [placed("a", 1)], 2)
    engine = sqlalchemy.create_engine(parse_url(url), poolclass=sqlalchemy.NullPool)
    with engine.begin() as connection:
        connection.exec_driver_sql("UPDATE history_meta SET version = 2")

    with pytest.raises(DatabaseFailed, match=r"schema 2.*Nothing was written"):
        database.record(pending)


def test_deploy_keeps_the_password_in_a_file_and_refuses_plain_connections(postgresql, monkeypatch):
    url = postgresql.empty_database().replace(f":{postgresql.password}", "")
    monkeypatch.setenv("PGSERVICEFILE", str(postgresql.service_file))
    for wrong, cause in ((url, "password"), (url.replace("verify-full", "disable"), "no encryption")):
        with closing(HistoryDatabase.at(wrong)) as database, pytest.raises(DatabaseFailed, match=cause):
            database.progress()

    with closing(HistoryDatabase.at(f"{url}&service=history")) as database:
        assert database.progress() is None


@pytest.mark.parametrize(
    "text", ["history.db", "sqlite://", "sqlite://a/b", "sqlite:////no/such/x.db", "mysql://u:secret@h/d",
             "postgresql://u:secret@h:port/d", "postgresql://u:a@secret@h/d"]
)  # fmt: skip
def test_a_bad_url_is_refused_without_its_password(text):
    with pytest.raises(Invalid, match="--history") as refused:
        parse_url(text)
    assert "secret" not in refused.value.detail


def test_a_server_on_another_machine_must_prove_its_name(monkeypatch):
    monkeypatch.delenv("PGSSLMODE", raising=False)
    assert parse_url("postgresql://db.example.org/ringyard").query["sslmode"] == "verify-full"
    assert parse_url("postgresql://db.example.org/ringyard?sslmode=disable").query["sslmode"] == "disable"
    assert "sslmode" not in parse_url("postgresql://127.0.0.1/ringyard").query


async def test_a_crash_of_the_server_and_a_takeover_meanwhile_lose_nothing(postgresql, tmp_path, monkeypatch):
    monkeypatch.setattr(service, "_PAUSE_SECONDS", 0.05)
    with closing(HistoryDatabase.at(postgresql.empty_database())) as database:
        async with running_rig(tmp_path, history=HistorySettings(database), gc_seconds=0.02) as rig:
            await rig.add({"name": "h1", "resources": {"cpu": 4}})
            for number in range(30):
                leader = rig.any.context.membership.ring.coordinator
                if number == 10:
                    await until(lambda: listed(database))
                    postgresql.crash()
                    await until(lambda name=leader: rig[name].history.status.error)
                if number == 20:
                    await rig.stop(leader)
                    await rig.settle()
                await rig.submit(f"x{number}", via=rig.any.context.name)
                await rig.release(f"x{number}", via=rig.any.context.name)
            await service.in_thread(postgresql.start)
            await until(lambda: listed(database, id="x29"))

            page = await rig.any.history.page(Query(), None, 100)
    assert sorted(each.id for each in page.items) == sorted(f"x{number}" for number in range(30))
    assert page.coverage.gaps == []
