"""Every kind of record in the ledger, as backup, restore and audit see it. A new kind is one more entry in `KINDS`."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from coordinator.profiles.learning import Learned
from scheduler.model import records
from scheduler.model.config import ConfigItem
from scheduler.model.groups import Group
from scheduler.model.hosts import HostRecord, Usage
from scheduler.model.past_use import PastUse
from scheduler.model.pools import Pool
from scheduler.model.records import Entry
from scheduler.model.requests import RequestRecord

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class RecordKind(Generic[T]):
    noun: str
    folder: str
    record: type[T]
    path: Callable[[str], str]
    """Where the record of that name lives."""
    journaled_as: tuple[str, ...]
    """The fields of a journal entry that name it. A restore uses the first, and the last when it is abandoned."""
    name_of: Callable[[T], str] | None = None
    """None for a kind that holds only counters. A backup leaves those out, and a restore counts them again."""
    bucketed: bool = True
    unused: Callable[[T], T] | None = None
    """For a kind that may stand in a cluster without hosts or requests: the record as it is there."""

    @property
    def parents(self) -> list[str]:
        if not self.bucketed:
            return [self.folder]
        return [records.bucket_path(self.folder, bucket) for bucket in range(records.BUCKETS)]


USAGE = RecordKind("usage", records.USAGE, Usage, lambda name: records.usage_path(int(name, 16)), ("usage",))
HOSTS = RecordKind("host", records.HOSTS, HostRecord, records.host_path, ("hosts",), lambda host: host.spec.name)
REQUESTS = RecordKind(
    "request",
    records.REQUESTS,
    RequestRecord,
    records.request_path,
    ("placed", "changed", "buried", "released"),
    lambda request: request.spec.key,
)
GROUPS = RecordKind("group", records.GROUPS, Group, records.group_path, ("groups",))
POOLS = RecordKind(
    "pool",
    records.POOLS,
    Pool,
    records.pool_path,
    ("pools",),
    lambda pool: pool.spec.name,
    bucketed=False,
    unused=lambda pool: Pool(pool.spec),
)

CONFIG = RecordKind(
    "config",
    records.CONFIG,
    ConfigItem,
    records.config_path,
    ("config",),
    lambda item: item.key,
    bucketed=False,
    unused=lambda item: item,
)

PROFILES = RecordKind(
    "profile",
    records.PROFILES,
    Learned,
    records.profile_path,
    ("profiles",),
    lambda profile: profile.key,
    unused=lambda profile: profile,
)

PAST_USE = RecordKind(
    "past use",
    records.PAST_USE,
    PastUse,
    records.past_use_path,
    ("past_use",),
    lambda past: past.tenant,
    bucketed=False,
    unused=lambda past: past,
)

KINDS: tuple[RecordKind[Any], ...] = (USAGE, HOSTS, REQUESTS, GROUPS, POOLS, CONFIG, PROFILES, PAST_USE)
"""In the order of a restore. Usage is first, so that a replica that starts meanwhile finds no host without it."""

NOT_NAMES = ("became", "history")
"""The fields of a journal entry that name no record."""

SAVED = tuple(kind for kind in KINDS if kind.name_of)
BY_NOUN = {kind.noun: kind for kind in KINDS}

SKIPPED = {
    "/ring": "each cluster has its own replicas",
    "/members": "ephemeral",
    "/fences": "ephemeral",
    "/link-secret": "each cluster makes its own, and it must not leave the store",
    "/clock": "each cluster keeps its own time",
    "/journal": "it only names records, and feeds the history, whose database has backups of its own",
    records.RULES: "its reservation and identity are saved; the rest follows from requests, or guards writes",
}
"""The store's other top-level nodes, and why no backup holds them."""

_BY_FOLDER = {kind.folder: kind for kind in KINDS}


def kind_at(path: str) -> RecordKind[Any] | None:
    return _BY_FOLDER.get(path[: path.find("/", 1)])


def name_at(path: str) -> str:
    return path.rpartition("/")[2]


def subject(kind: RecordKind[Any], name: str) -> tuple[str, str]:
    """A record's noun and name as users know them. To them a config document is a tenant, a policy and so on."""
    if kind is CONFIG and "+" in name:
        noun, _, name = name.partition("+")
        return noun, name
    return kind.noun, name


def touched_paths(entry: Entry) -> list[str]:
    return [kind.path(name) for kind in KINDS for field in kind.journaled_as for name in getattr(entry, field)]


def entry_for(paths: Iterable[str], states: Mapping[str, str], *, removed: bool = False) -> Entry:
    """`states` has, by path, the state of each request that is written and is not placed."""
    entry = Entry()
    for path in paths:
        if path in states:
            entry.changed.append(name_at(path))
            entry.became.append(states[path])
        elif kind := kind_at(path):
            getattr(entry, kind.journaled_as[-1 if removed else 0]).append(name_at(path))
    return entry
