"""An audit passes a sound ledger, and names each kind of damage that is done to the store."""

import asyncio
import io
from contextlib import closing
from types import SimpleNamespace

import pytest
from msgspec import msgpack, structs

from coordinator.backup.audit import audit
from coordinator.backup.kinds import (
    CONFIG,
    GROUPS,
    HOSTS,
    KINDS,
    NOT_NAMES,
    PAST_USE,
    POOLS,
    PROFILES,
    REQUESTS,
    SKIPPED,
    USAGE,
)
from coordinator.backup.ledger_copy import LedgerCopy
from ring import codec
from ring.store import ANY_VERSION, Committed, Create, Delete, Node, Put
from ringyard.backup.documents import CHECKS
from ringyard.backup.file_format import write_backup
from scheduler.model.config import ConfigItem
from scheduler.model.groups import Group
from scheduler.model.hosts import HostRecord, Usage
from scheduler.model.records import RULES, TOMBSTONE, Entry, Rules, usage_path
from scheduler.model.requests import Constraint, Member, RequestRecord, RequestSpec
from scheduler.shard.slice import read_rules
from tests.coordinator.backup.ledgers import NOT_PLACED, differences, opened


async def read(store, kind, name):
    """A usage record goes by its host's name."""
    path = usage_path((await read(store, HOSTS, name))[1].key) if kind is USAGE else kind.path(name)
    (node,) = await store.read([path])
    return path, codec.decode(node.data, kind.record)


def change(kind, name, /, **fields):
    async def damage(store):
        path, record = await read(store, kind, name)
        values = {field: value(record) if callable(value) else value for field, value in fields.items()}
        return [Put(path, codec.encode(structs.replace(record, **values)), ANY_VERSION)]

    return damage


def overwrite(kind, name, data):
    async def damage(store):
        path, _ = await read(store, kind, name)
        return [Delete(path, ANY_VERSION) if data is None else Put(path, data, ANY_VERSION)]

    return damage


def add(path, record):
    async def damage(_store):
        return [Create(path, codec.encode(record))]

    return damage


def regrant(id, **fields):
    return change(REQUESTS, f"default+{id}", grants=lambda record: (structs.replace(record.grants[0], **fields),))


async def copy_host(store):
    return [Create("/hosts/00/h1", codec.encode((await read(store, HOSTS, "h1"))[1]))]


async def share_usage(store):
    return await change(HOSTS, "h2", key=(await read(store, HOSTS, "h1"))[1].key)(store)


async def take_a_taken_device(store):
    _, pinned = await read(store, REQUESTS, "default+pinned")
    return await regrant("share", devices=(pinned.grants[0].devices[0][:1],))(store)


def request(id, **fields):
    return change(REQUESTS, f"default+{id}", **fields)


def respecify(id, **fields):
    return request(id, spec=lambda record: structs.replace(record.spec, **fields))


def first_of(id, field, **fields):
    return request(id, **{field: lambda record: (structs.replace(getattr(record, field)[0], **fields),)})


def document(key, **fields):
    return change(CONFIG, key, body=lambda item: msgpack.encode(msgpack.decode(item.body) | fields))


def rules(**fields):
    async def damage(store):
        return [Put(RULES, codec.encode(structs.replace((await read_rules(store))[0], **fields)), ANY_VERSION)]

    return damage


def to_its_own_host(record):
    return (structs.replace(record.moves[0], target=record.grants[0]),)


def twice_on_one_host(record):
    return (record.grants[0],) * 2


def booked_off_its_phases(record):
    return structs.replace(record.spec, members=(structs.replace(record.spec.members[0], resources={"cpu": 499}),))


RULE = Constraint("apart", "rack", group="db")
DAMAGE = [
    (change(USAGE, "shrunk", amounts={"cpu": 6001, "iops": 500}), "host shrunk: cpu is stored as 6.001, but the re"),
    (change(USAGE, "shrunk", amounts={"cpu": 6000}), "iops is stored as 0, but the requests add up to 0.5"),
    (change(USAGE, "numa", instances=3), "host numa: instances is stored as 3, but the requests add up to 2"),
    (change(USAGE, "h1", wide_grants=0), "host h1: wide_grants is stored as 0, but the requests add up to 1"),
    (change(USAGE, "numa", device_shares=lambda usage: usage.device_shares[1:]), "host numa: the share of device"),
    (change(USAGE, "numa", device_memory=()), f"is stored as 0, but the requests add up to {3 * 2**30}"),
    (change(USAGE, "numa", cell_cpu=(3000,)), "the cpu of cell 1 is stored as 0, but the requests add up to 1.5"),
    (change(USAGE, "numa", cell_memory=()), "host numa: the memory of cell 0 is stored as 0"),
    (change(USAGE, "h1", revision=7), "host h1: its description has revision 0, but its usage 7"),
    (overwrite(USAGE, "h1", None), "host h1: its usage record"),
    (add(usage_path(5), Usage()), "usage 0000000000000005: it belongs to no host"),
    (overwrite(HOSTS, "numa", None), "host numa: it is missing, but request default+pinned draws on it"),
    (overwrite(HOSTS, "h1", b"\x92\x01"), "host h1: its record cannot be read"),
    (copy_host, "host h1: the record at /hosts/00/h1 belongs at"),
    (share_usage, "host h2: it shares its usage record with host h1"),
    (overwrite(REQUESTS, "default+big", TOMBSTONE), "host shrunk: cpu is stored as 6, but the requests add up to 0"),
    (overwrite(REQUESTS, "default+big", b"\x92\x01\xc4\x01x"), "request default+big: its record cannot be read"),
    (regrant("big", member=1), "request default+big: its grant on host shrunk suits none of its members"),
    (regrant("share", devices=()), "request default+share: its grant on host numa suits none"),
    (regrant("wide"), "request default+wide: it has 1 instances of main, but should have 34"),
    (take_a_taken_device, "1.25 times over"),
    (change(POOLS, "net", used={"ip": 5000}), "pool net: ip is stored as 5, but the requests add up to 7"),
    (change(POOLS, "spare", used={"licence": 1}), "pool spare: licence is stored as 0.001"),
    (overwrite(POOLS, "net", TOMBSTONE), "pool net: it is missing, but request default+moving draws on it"),
    (change(GROUPS, "shop+db", hosts={"numa": 7}, instances=0), "group shop+db: instances is stored as 7, but the"),
    (change(GROUPS, "default+sides", instances=9), "group default+sides: instances is stored as 9"),
    (change(GROUPS, "lab+db", rule=structs.replace(RULE, by="zone")), "group lab+db: its rule is apart by zone, but"),
    (overwrite(GROUPS, "lab+db", TOMBSTONE), "group lab+db: it is missing, but request lab+db1 draws on it"),
    (add(GROUPS.path("x+db"), Group(RULE, 1)), "group x+db: no request is in it"),
    (rules(needs_leader=False), "request default+leased: the rules record does not allow for it, so the coordinator"),
    (rules(needs_leader=False), "request default+waiting: room is reserved for it, but no queue is at work"),
    (
        rules(lowest_preemptible=0),
        "request default+spot: the rules record does not allow for it, so nothing can preempt it",
    ),
    (request("waiting", state="asleep"), "request default+waiting: state: 'asleep' is not one of"),
    (request("waiting", state="placed"), "request default+waiting: it has 0 instances of main, but should have 1"),
    (request("spot", state="pending"), "request default+spot: it has 1 instances of main, but should have 0"),
    (respecify("waiting", wait=0.0), "request default+waiting: it is pending, but has no `wait`"),
    (request("lapsed", ended_at=0.0), "request default+lapsed: it is expired, but has no time at which it ended"),
    (request("leased", ended_at=5.0), "request default+leased: it is placed, but has a time at which it ended"),
    (respecify("leased", ttl=-1.0), "request default+leased: ttl: -1.0 is not from 0"),
    (request("leased", placed_at=1e300), "request default+leased: placed_at: 1e+300 is not from 0"),
    (request("moving", moves=()), "instances is stored as"),
    (request("moving", moves=lambda record: record.moves * 2), "one of its instances has two moves under way"),
    (first_of("moving", "moves", index=1), "is for none of its instances"),
    (request("moving", moves=to_its_own_host), "is for an instance that is there already"),
    (request("moving", grants=(), state="expired"), "request default+moving: it has a move under way, but is expired"),
    (request("batch", jobs=()), "host w1: cpu is stored as 0.75, but the requests add up to 1"),
    (first_of("batch", "jobs", index=3), "request default+batch: it has the status of a job that is none of its"),
    (first_of("batch", "jobs", state="gone"), "request default+batch: jobs: 'gone' is not one of"),
    (respecify("batch", executes=False), "request default+batch: it has a `run`, but is not marked so"),
    (request("log.service", grants=twice_on_one_host), "request default+log.service: it is a unit, but has 2"),
    (request("stepped", spec=booked_off_its_phases), "what it books for main is not what its remaining phases need"),
    (change(HOSTS, "silent", grace=0.0), "host silent: it is lost, but sends no heartbeats"),
    (change(HOSTS, "silent", resumes="lost"), "host silent: resumes: 'lost' is not one of"),
    (change(HOSTS, "leaving", state="gone"), "host leaving: state: 'gone' is not one of"),
    (change(HOSTS, "w1", grace=float("nan")), "host w1: grace: nan is not from 0"),
    (document("tenant+shop", weight=0), "tenant shop: weight: 0 is not from 1"),
    (document("tenant+shop", quota=[]), "tenant shop: it cannot be read"),
    (document("policy+cool", filter="host.("), "policy cool: filter: line 1"),
    (document("policy+cool", gate="true"), "policy cool: it must have one of"),
    (document("probe+db", http=None), "probe db: it must have one source"),
    (document("probe+db", every=0), "probe db: seconds: 0"),
    (document("profile+render", phases=[]), "profile render: it has no needs"),
    (overwrite(CONFIG, "probe+db", b"\x92\x01"), "probe db: its record cannot be read"),
    (change(CONFIG, "tenant+shop", name="other"), "tenant shop: the record at /config/tenant+shop belongs at"),
    (add(CONFIG.path("law+x"), ConfigItem("law", "x", b"")), "law x: there is no kind of document 'law'"),
    (change(PROFILES, "default+build", runs=9), "profile default+build: it counts 9 runs, but remembers 3"),
    (change(PAST_USE, "shop", at=-1.0), "past use shop: at: -1.0 is not from 0"),
    (document("reservation+loan", tenants=["a/b"]), "reservation loan: name: 'a/b' is not a valid name"),
    (change(HOSTS, "shrunk", state="ready"), "host shrunk: it has a cordon's reason, but is not cordoned"),
    (change(HOSTS, "numa", gpu_cordons=lambda host: ((64, host.gpu_cordons[0][1]),)), "host numa: gpu_cordons: 64"),
    (respecify("deploy-0", after=()), "request default+deploy-0: it waits for a request that is not in its `after`"),
    (respecify("deploy-0", array="other"), "request default+deploy-0: array: the id is none of 'other'"),
    (first_of("displaced", "restarts", retries=1), "started again more often than its `retries` allows"),
    (regrant("resized", host="own"), "host own: an exclusive instance shares it with 1 more"),
]


async def test_a_sound_ledger_has_no_difference(full_rig):
    assert await differences(full_rig.any.backups.exports) == []


@pytest.mark.parametrize(("damage", "words"), DAMAGE, ids=[words[:50] for _, words in DAMAGE])
async def test_damage_is_named(original, damage, words):
    """On a copy of the records: a live cluster would mend some of this, and could not start with some."""
    nodes = {path: codec.encode(body) for path, body in original.records.items()} | {RULES: original.rules}
    store = SimpleNamespace(read=lambda paths: asyncio.sleep(0, [Node(nodes[path], 0) for path in paths]))
    nodes |= {
        op.path: None if isinstance(op, Delete) or op.data == TOMBSTONE else op.data for op in await damage(store)
    }
    with closing(LedgerCopy()) as snapshot:
        snapshot.rules = codec.decode(nodes.pop(RULES), Rules)
        snapshot.update(nodes.items())
        found = [str(difference) for difference in audit(snapshot, checks=CHECKS)]
    assert any(words in line for line in found), found


async def test_damage_to_the_rules_of_a_live_cluster_is_named(full_rig):
    store = full_rig.stores["r1"]
    assert await store.commit(await rules(lowest_preemptible=None, reservation=None)(store)) == Committed()
    assert [line.split(":")[0] for line in await differences(full_rig.any.backups.exports)] == [
        "request default+evicted",
        "request default+spot",
    ]


def test_a_backup_keeps_the_reservations_of_those_that_still_wait(original):
    with closing(LedgerCopy()) as snapshot:
        snapshot.rules = codec.decode(original.rules, Rules)
        gone = REQUESTS.path(snapshot.rules.reservation.key)
        snapshot.update((path, codec.encode(body)) for path, body in original.records.items() if path != gone)
        write_backup(file := io.BytesIO(), snapshot, 1_800_000_000)
    assert opened(file.getvalue()).reservation == snapshot.rules.reservations[1]


async def test_every_top_level_node_is_covered_or_knowingly_skipped(full_rig):
    (names,) = await full_rig.stores["r1"].children([""])
    assert {f"/{name}" for name in names} - SKIPPED.keys() == {kind.folder for kind in KINDS}


def test_every_field_of_a_journal_entry_is_followed():
    assert sorted([*NOT_NAMES, *(field for kind in KINDS for field in kind.journaled_as)]) == sorted(
        Entry.__struct_fields__
    )


def test_the_ledger_of_these_tests_has_every_kind(original):
    assert {path.split("/")[1] for path in original.records} == {kind.folder[1:] for kind in KINDS}
    assert opened(original.backup).documents.keys() == CHECKS.keys()
    reservations = Rules(reservation=opened(original.backup).reservation).reservations
    assert [(each.key, each.hosts, each.quota) for each in reservations] == [
        ("shop+capped", (), ("cpu",)),
        ("default+waiting", ("wanted",), ()),
    ]


def test_the_ledger_of_these_tests_uses_every_field(original):
    hosts, requests = (
        [body for path, body in original.records.items() if path.startswith(kind.folder)] for kind in (HOSTS, REQUESTS)
    )
    specs = [each["spec"] for each in requests]
    members = [member for spec in specs for member in spec["members"]]
    for record, bodies in ((HostRecord, hosts), (RequestRecord, requests), (RequestSpec, specs), (Member, members)):
        unused = set(record.__struct_encode_fields__).difference(*bodies)
        assert unused == set(), record
    states = {f"{each['spec'].get('tenant', 'default')}/{each['spec']['id']}": each.get("state") for each in requests}
    assert {key: state for key, state in states.items() if state} == NOT_PLACED
