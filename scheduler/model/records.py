"""Where the ledger's records live in the store, and the small ones that belong to no host or request."""

import math
import zlib
from collections.abc import Iterable, Sequence
from itertools import chain, takewhile
from typing import TypeVar

from msgspec import Struct, field, structs

from ring import codec
from ring.errors import FormatTooNew
from ring.store import Node, Op
from scheduler.model.errors import Unreadable
from scheduler.model.pools import pools_of
from scheduler.model.requests import Grant, RequestRecord, RequestSpec

T = TypeVar("T")

BUCKETS = 256
HOSTS, USAGE, REQUESTS = "/hosts", "/usage", "/requests"
POOLS, GROUPS, CONFIG = "/pools", "/groups", "/config"
PROFILES, PAST_USE = "/profiles", "/past-use"
RULES = "/rules"
TOMBSTONE = codec.pack((codec.FIRST_FORMAT, None))  # Known by its bytes, so they are the same in every format.


class Restoring(Struct, frozen=True):
    """A restore that has begun and not ended. No shard works meanwhile."""

    backup: str
    """The file's checksum."""
    total: int
    written: int = 0
    abandoned: bool = False


RESERVED = "reserved"
"""The cause that a refusal gives for room that is kept for a waiter."""


class Reservation(Struct, frozen=True, omit_defaults=True):
    """Where a blocked waiter will start. Only the coordinator knows how much of that room is to spare."""

    key: str
    priority: int
    starts_at: float
    """Infinite if it waits for work that gave no duration."""
    hosts: tuple[str, ...]
    pools: tuple[str, ...] = ()
    quota: tuple[str, ...] = ()
    """The resources of its tenant's quota that it waits for."""
    follows: bool = False
    """Another waiter is ahead of it for the same room, so it binds only lower priorities."""
    overran: tuple[str, ...] = ()
    """The tenants whose `duration` is not believed."""
    sheltered: tuple[str, ...] = ()
    """The tenants with a `min_runtime`. Their preemptible work might not be evicted in time."""
    later: "tuple[Reservation, ...]" = ()
    """The first one carries those of the other waiters, in the queue's order."""

    def binds(self, spec: RequestSpec, now: float) -> bool:
        """Whether the request could delay this one waiter, and has no right to."""
        evictable = spec.preemptible and spec.priority < self.priority and spec.tenant not in self.sheltered
        if spec.priority > self.priority - self.follows or evictable:
            return False
        run = (spec.max_runtime or math.inf) if spec.tenant in self.overran else spec.longest_run
        if now + run <= self.starts_at < math.inf or spec.key == self.key:
            return False
        return not self.quota or (
            self.key.startswith(f"{spec.tenant}+") and not spec.demand.keys().isdisjoint(self.quota)
        )

    def overlaps(self, grants: Sequence[Grant]) -> bool:
        hosts = {grant.host for grant in grants}
        return not (hosts.isdisjoint(self.hosts) and set(pools_of(grants)).isdisjoint(self.pools))


class Outage(Struct, frozen=True):
    """A restore or a restart of every replica. The ledger may lack what happened between the two times."""

    incarnation: str
    """The one that it ended."""
    saved_at: float
    restored_at: float


class Identity(Struct, frozen=True):
    """What tells this ledger from any other at the same address."""

    id: str
    incarnation: str
    """New after every outage."""
    key: bytes
    """Encrypts the receipts that workers keep."""
    accepted: tuple[str, ...] = ()
    """Other ledgers, whose workers and bridges may work under this one."""
    saved_at: float = 0.0
    """In a backup: when that began, by the cluster's clock."""
    outages: tuple[Outage, ...] = ()
    """The latest ones, oldest first."""
    first_epoch: int = 0
    """The first epoch of the ring in which this incarnation can have written."""

    @property
    def restored_at(self) -> float:
        return self.outages[-1].restored_at if self.outages else 0.0

    def outage_after(self, incarnation: str, stamp: float) -> Outage | None:
        """The one that followed a stamp of an earlier incarnation, which may itself have been lost in it."""
        known = (each for each in self.outages if each.incarnation == incarnation)
        later = (each for each in self.outages if each.restored_at > stamp)
        return next(chain(known, later, self.outages[-1:]), None)


class Rules(Struct, frozen=True):
    """Every transaction checks this record's version."""

    sweep: int = 0
    """Raised whenever tombstones are deleted."""
    restoring: Restoring | None = None
    restores: int = 0
    """Raised whenever a restore ends, which makes every owner load its slice again."""
    restored: str = ""
    """The checksum of the file whose restore ended last, if that one was completed."""
    config: int = 0
    """Raised whenever a config document changes."""
    needs_leader: bool = field(default=False, name="attended")
    """Set before the first request that the coordinator may have to act on, so that a new one knows to look."""
    lowest_preemptible: int | None = field(default=None, name="weakest")
    """No preemptible request has a lower priority."""
    reservation: Reservation | None = None
    identity: Identity | None = None
    """None until somebody asks for it."""

    @property
    def reservations(self) -> tuple[Reservation, ...]:
        return (self.reservation, *self.reservation.later) if self.reservation else ()

    def reserves_for(self, key: str) -> bool:
        return any(each.key == key for each in self.reservations)

    def binding(self, spec: RequestSpec, starts_at: float, *, grows: bool = True) -> Reservation | None:
        """The reservations that bind the request, as one. A quota binds only work that `grows`, unlike a move."""
        if self.reservation is None:
            return None
        ahead = takewhile(lambda each: each.key != spec.key, self.reservations)
        found = [each for each in ahead if (grows or not each.quota) and each.binds(spec, starts_at)]
        if len(found) < 2:
            return found[0] if found else None
        hosts, pools, quota = (
            tuple(chain.from_iterable(getattr(each, part) for each in found)) for part in ("hosts", "pools", "quota")
        )
        return structs.replace(found[0], hosts=hosts, pools=pools, quota=quota)

    def expects(self, spec: RequestSpec) -> bool:
        """For an attended request: whether the rules already allow for it."""
        return self.needs_leader and (
            not spec.preemptible or (self.lowest_preemptible is not None and self.lowest_preemptible <= spec.priority)
        )

    def expecting(self, spec: RequestSpec) -> "Rules":
        lowest_preemptible = spec.priority if spec.preemptible and not self.expects(spec) else self.lowest_preemptible
        return structs.replace(self, needs_leader=True, lowest_preemptible=lowest_preemptible)


class Claim(Struct, frozen=True, array_like=True, gc=False):
    """The right to write a request's node: the state it was seen in while the client's call was open."""

    sweep: int
    version: int | None = None
    """None for a node that is absent."""


class Entry(Struct, omit_defaults=True):
    """A journal entry: what one transaction touched."""

    placed: list[str] = []
    released: list[str] = []
    buried: list[str] = []
    """Ids that got a tombstone although no request stood there."""
    hosts: list[str] = []
    pools: list[str] = []
    groups: list[str] = []
    """By tenant and name, joined as a request's key is."""
    changed: list[str] = []
    """Requests that were written, but neither placed nor released: queued, ended, renewed, resized or moved."""
    became: list[str] = []
    """For each of `changed`: its new state, or nothing if that stayed."""
    config: list[str] = []
    profiles: list[str] = []
    past_use: list[str] = []
    """By tenant."""
    usage: list[str] = []
    """The names of the usage records, which `journal_entry` fills in."""
    history: list[bytes] = []
    """Encoded transitions, from a replica that keeps history."""

    def extend(self, other: "Entry") -> None:
        for mine, theirs in zip(structs.astuple(self), structs.astuple(other), strict=True):
            if theirs:
                mine += theirs

    def names(self) -> list[str]:
        return list(chain.from_iterable(structs.astuple(self)))


def journal_entry(entry: Entry, ops: Iterable[Op]) -> bytes | None:
    """What a transaction appends, if anything. A tombstone names no hosts, so an audit needs the usage listed."""
    usage = [op.path.rpartition("/")[2] for op in ops if op.path.startswith(USAGE)]
    return codec.encode(structs.replace(entry, usage=usage), compress=False) if usage or entry.names() else None


def bucket_of(name: str) -> int:
    return zlib.crc32(name.encode()) % BUCKETS


def bucket_path(folder: str, bucket: int) -> str:
    return f"{folder}/{bucket:02x}"


def host_path(name: str) -> str:
    return f"{HOSTS}/{bucket_of(name):02x}/{name}"


def usage_path(key: int) -> str:
    return f"{USAGE}/{key % BUCKETS:02x}/{key:016x}"


def request_path(key: str) -> str:
    return f"{REQUESTS}/{zlib.crc32(key.encode()) % BUCKETS:02x}/{key}"


def pool_path(name: str) -> str:
    return f"{POOLS}/{name}"


def group_path(key: str) -> str:
    return f"{bucket_path(GROUPS, bucket_of(key))}/{key}"


def profile_path(key: str) -> str:
    return f"{bucket_path(PROFILES, bucket_of(key))}/{key}"


def past_use_path(tenant: str) -> str:
    return f"{PAST_USE}/{tenant}"


def config_path(key: str) -> str:
    return f"{CONFIG}/{key}"


def live(node: Node | None, kind: type[T]) -> T | None:
    """The record in a node; None for a tombstone or no node. Raises `Unreadable`."""
    try:
        return None if node is None or node.data == TOMBSTONE else codec.decode(node.data, kind)
    except (FormatTooNew, *codec.DECODE_ERRORS) as error:
        cause = str(error)[:200] or type(error).__name__
        raise Unreadable(f"its stored record cannot be read ({cause}); `ringyard audit` names it") from None


def live_request(node: Node | None) -> RequestRecord | None:
    return live(node, RequestRecord)


def skeleton() -> dict[str, bytes]:
    """The nodes of an empty ledger, parents first."""
    nodes = {RULES: codec.encode(Rules()), POOLS: b"", CONFIG: b"", PAST_USE: b""}
    for folder in (HOSTS, USAGE, REQUESTS, GROUPS, PROFILES):
        nodes[folder] = b""
        nodes |= {bucket_path(folder, bucket): b"" for bucket in range(BUCKETS)}
    return nodes
