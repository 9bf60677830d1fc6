"""An import: the difference between files and a cluster, and how it is applied or taken back.

Only what a file names changes.
"""

import contextlib
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

from ringyard import ApiError, Client, Host, Pool, RingyardError
from ringyard.api.replies import Amount
from ringyard.bridges.hosts import CORDONED, PLATFORM
from ringyard.client.wire import HOSTS_IN_CALL
from ringyard.inventory.entries import Inventory, InventoryEntry
from ringyard.server.host_parser import parse_host, parse_pool, parse_where
from scheduler.model import hosts as states
from scheduler.model import limits
from scheduler.model.amounts import WHOLE, Amounts, from_thousandths, to_text, units_per_whole
from scheduler.model.errors import InUse, Invalid, NotFound, TooLarge
from scheduler.model.hosts import READY, HostSpec
from scheduler.model.pools import PoolSpec
from scheduler.model.selectors import selector_form


class StoredHost(NamedTuple):
    spec: HostSpec
    state: str
    """Of a lost host, the state that it returns to."""
    instances: int
    managed: bool
    """Whether a bridge or an agent describes it."""
    revision: str | None = None

    @property
    def ready(self) -> bool:
        return self.state == READY


def stored_host(host: Host) -> StoredHost:
    ratios = {name: int(ratio * WHOLE) for name, ratio in host.overcommit.items()}
    cells = tuple(map(_in_units, host.cells))
    spec = HostSpec(
        host.name, _in_units(host.resources), _in_units(host.reserved), ratios, host.labels, host.images, cells
    )
    managed = bool(host.grace) or PLATFORM in host.labels
    return StoredHost(spec, host.resumes or host.state, host.instances, managed, host.revision)


def stored_pool(pool: Pool) -> PoolSpec:
    return PoolSpec(pool.name, _in_units(pool.resources), parse_where(pool.where, "where") if pool.where else ())


def host_document(spec: HostSpec) -> dict[str, Any]:
    optional = {
        "reserved": _as_text(spec.reserved),
        "overcommit": {name: str(from_thousandths(ratio)) for name, ratio in spec.overcommit.items()},
        "labels": dict(spec.labels),
        "images": list(spec.images),
        "cells": [_as_text(cell) for cell in spec.cells],
    }
    return {"name": spec.name, "resources": _as_text(spec.resources)} | {k: v for k, v in optional.items() if v}


def pool_document(spec: PoolSpec) -> dict[str, Any]:
    where = {"where": selector_form(spec.where)} if spec.where else {}
    return {"name": spec.name, "resources": _as_text(spec.resources), **where}


def _in_units(amounts: Mapping[str, Amount]) -> Amounts:
    return {name: int(amount * units_per_whole(name)) for name, amount in amounts.items()}


def _as_text(amounts: Amounts) -> dict[str, str]:
    return {name: to_text(name, units) for name, units in amounts.items()}


T = TypeVar("T")

_MAPS = ("resources", "reserved", "overcommit", "labels")


def merged_host(entry: InventoryEntry, stored: StoredHost) -> HostSpec:
    document = _merged(entry, host_document(stored.spec))
    # The mark would let a later import lift a cordon that an admin set. A host without resources is a half-made import.
    if not stored.ready and stored.spec.resources and CORDONED not in stored.spec.labels:
        document["labels"].pop(CORDONED, None)
    return _parsed(parse_host, document, entry)


def merged_pool(entry: InventoryEntry, stored: PoolSpec) -> PoolSpec:
    document = _merged(entry, pool_document(stored))
    return _parsed(parse_pool, {field: value for field, value in document.items() if value}, entry)


def _merged(entry: InventoryEntry, stored: dict[str, Any]) -> dict[str, Any]:
    document = stored | entry.document
    for section in _MAPS:
        kept = {key: value for key, value in stored.get(section, {}).items() if not entry.covers(section, key)}
        if section in ("reserved", "overcommit"):
            kept = {key: value for key, value in kept.items() if key in document["resources"]}
        document[section] = kept | entry.document.get(section, {})
    return document


def _parsed(parse: Callable[[dict[str, Any]], T], document: dict[str, Any], entry: InventoryEntry) -> T:
    try:
        return parse(document)
    except (Invalid, TooLarge) as error:
        raise type(error)(
            f"{entry.place}: does not agree with what is stored for {document['name']}: {error.detail}; "
            "give that field in the file too, or drop what the file lacks with --replace"
        ) from None


Spec = TypeVar("Spec", HostSpec, PoolSpec)


@dataclass(frozen=True, slots=True)
class Edit(Generic[Spec]):
    entry: InventoryEntry
    old: Spec | None
    new: Spec
    revision: str | None = None
    """Of the stored host that `new` was merged with. It may be written only over that one."""

    def differences(self) -> list[str]:
        before, after = (_flattened(spec) if spec else {} for spec in (self.old, self.new))
        fields = (name for name in before | after if before.get(name) != after.get(name))
        return [f"{name} {before.get(name, '(none)')} -> {after.get(name, '(none)')}" for name in fields]


@dataclass
class Changes:
    hosts: list[Edit[HostSpec]] = field(default_factory=list)
    pools: list[Edit[PoolSpec]] = field(default_factory=list)
    unchanged: int = 0
    cordon: list[str] = field(default_factory=list)
    uncordon: list[str] = field(default_factory=list)
    remove: list[str] = field(default_factory=list)
    keep: dict[str, str] = field(default_factory=dict)
    """Hosts that the files no longer list, and why each stays."""


def plan_changes(
    inventory: Inventory,
    specs: tuple[Sequence[HostSpec], Sequence[PoolSpec]],
    hosts: Mapping[str, StoredHost],
    pools: Mapping[str, PoolSpec],
    *,
    replace: bool = False,
) -> Changes:
    """What the files do not name stays as it is stored, unless they `replace` whole descriptions."""
    changes = Changes()
    for entry, spec in zip(inventory.hosts, specs[0], strict=True):
        old = hosts.get(spec.name)
        if old and not replace and old.spec != spec:
            spec = merged_host(entry, old)
        if old is None:
            changes.hosts.append(Edit(entry, None, spec))
        elif old.spec != spec:
            changes.hosts.append(Edit(entry, old.spec, spec, None if replace else old.revision))
        if entry.cordoned and (old is None or old.ready):
            changes.cordon.append(spec.name)
        elif old and old.state == states.CORDONED and not entry.cordoned and _loses_mark(old.spec, spec):
            changes.uncordon.append(spec.name)
    count = len(pools)
    for entry, pool in zip(inventory.pools, specs[1], strict=True):
        if pool.name in pools and not replace:
            pool = merged_pool(entry, pools[pool.name])
        if pools.get(pool.name) != pool:
            changes.pools.append(Edit(entry, pools.get(pool.name), pool))
        if (count := count + (pool.name not in pools)) > limits.POOLS:
            raise TooLarge(f"{entry.place}: with the pool {pool.name}, there are more than the limit of {limits.POOLS}")
    changes.unchanged = len(inventory.hosts) + len(inventory.pools) - len(changes.hosts) - len(changes.pools)
    return changes


def plan_pruning(changes: Changes, listed: Sequence[HostSpec], hosts: Mapping[str, StoredHost]) -> None:
    if not listed:
        raise Invalid("--prune: the files list no host, so every idle one would be removed")
    for name in sorted(hosts.keys() - {spec.name for spec in listed}):
        if hosts[name].managed:
            changes.keep[name] = "a bridge or an agent describes it"
        elif hosts[name].instances:
            changes.keep[name] = "it has instances"
        else:
            changes.remove.append(name)


def pruning_objection(changes: Changes, hosts: Mapping[str, StoredHost], most: int | None) -> str | None:
    """A file that lacks most of the cluster is more likely the wrong one, or cut short, than the truth."""
    removed = len(changes.remove)
    if most is not None:
        return f"--prune would remove {removed:,}, and --max-prune allows {most:,}" if removed > most else None
    own = [name for name, host in hosts.items() if not host.managed]
    unlisted = removed + sum(name in changes.keep for name in own)
    if not removed or 2 * unlisted <= len(own):
        return None
    return (
        f"--prune: the files lack {unlisted:,} of the cluster's {len(own):,} hosts, such as {changes.remove[0]}; "
        f"if they are the right files, add --max-prune {removed}"
    )


def _loses_mark(old: HostSpec, new: HostSpec) -> bool:
    """The label marks a cordon that came from a file's state. An admin's own has none, and is never lifted."""
    return CORDONED in old.labels and CORDONED not in new.labels


def _flattened(spec: HostSpec | PoolSpec) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in (host_document(spec) if isinstance(spec, HostSpec) else pool_document(spec)).items():
        if isinstance(value, dict):
            flat |= {key if name == "resources" else f"{name}.{key}": each for key, each in value.items()}
        else:
            flat[name] = value
    return flat


_CALLS_AT_ONCE = 16
_CHANGED = "changed"
_FAULTS_OF_AN_ENTRY = (Invalid.code, TooLarge.code, InUse.code)
_NAMED_HOST = re.compile(r"host (\S+)")


def store(client: Client, changes: Changes, stored: Mapping[str, StoredHost], advance: Callable[[int], None]) -> None:
    """Afterwards, `changes.keep` also has the hosts that got work before they could be removed."""
    writer = _Writer(client, advance)
    # Only the cluster knows whether a busy host may grow, or a pool in use; so these go before all else.
    doubtful = {edit.new.name: edit for edit in changes.hosts if _grows(edit) and stored[edit.new.name].instances}
    try:
        try:
            writer.put_hosts(list(doubtful.values()))
            writer.put_pools(changes.pools)
            writer.put_hosts([edit for edit in changes.hosts if edit.new.name not in doubtful])
        except (ApiError, Invalid, TooLarge) as refusal:
            if refusal.code not in _FAULTS_OF_AN_ENTRY:
                raise
            cause = f"{writer.place_of(refusal)}: {refusal.detail}" if isinstance(refusal, ApiError) else refusal.detail
            try:
                writer.undo()
            except RingyardError as error:
                error.add_note(f"this was while undoing the import, after {cause}")
                raise
            raise Invalid(f"{cause}; nothing was stored") from None
        _for_each(client.cordon, [name for name in changes.cordon if name in stored])
        _for_each(client.uncordon, changes.uncordon)
        _prune(client, changes, advance)
    except RingyardError as error:
        if writer.has_stored:
            error.add_note("a part of the files was stored, and importing them again is safe")
        raise


class _Writer:
    """Applies an import's changes, and rolls them back if the cluster refuses one."""

    def __init__(self, client: Client, advance: Callable[[int], None]) -> None:
        self._client, self._advance = client, advance
        self._hosts: list[Edit[HostSpec]] = []
        self._pools: list[Edit[PoolSpec]] = []
        self._in_flight: dict[str, InventoryEntry] = {}
        self.has_stored = False

    def put_hosts(self, edits: Sequence[Edit[HostSpec]]) -> None:
        for first in range(0, len(edits), HOSTS_IN_CALL):
            some = edits[first : first + HOSTS_IN_CALL]
            self._in_flight = {edit.new.name: edit.entry for edit in some}
            _for_each(self._put_merged, [edit for edit in some if edit.revision])
            whole = [edit for edit in some if not edit.revision]
            self._hosts += whole  # A call that is refused for one host may have stored others.
            # A new host gets its resources only once it is cordoned, or a waiter could land on it in between.
            closed = [edit.new.name for edit in whole if edit.old is None and edit.entry.cordoned]
            self._client.put_hosts({"name": name, "resources": {}} for name in closed)
            _for_each(self._client.cordon, closed)
            self._client.put_hosts((edit.entry.document for edit in whole), on_progress=self._stored)

    def _put_merged(self, edit: Edit[HostSpec]) -> None:
        """What someone has set on the host since it was read is merged in too."""
        while True:
            try:
                self._client.put_host(edit.new.name, host_document(edit.new), if_revision=edit.revision)
                break
            except ApiError as error:
                if error.code != _CHANGED:
                    raise
            now = stored_host(self._client.get_host(edit.new.name))
            edit = Edit(edit.entry, now.spec, merged_host(edit.entry, now), now.revision)
        self._hosts.append(edit)
        self._stored(1)

    def put_pools(self, edits: Sequence[Edit[PoolSpec]]) -> None:
        for edit in edits:
            self._in_flight = {edit.new.name: edit.entry}
            self._client.put_pool(edit.new.name, pool_document(edit.new))
            self._pools.append(edit)
            self._stored(1)

    def place_of(self, refusal: ApiError) -> str:
        named, entries = _NAMED_HOST.match(refusal.detail), list(self._in_flight.values())
        if named and named[1] in self._in_flight:
            return self._in_flight[named[1]].place
        return entries[0].place + (f", or one of the {len(entries) - 1:,} after it" if entries[1:] else "")

    def undo(self) -> None:
        self._client.put_hosts(host_document(edit.old) for edit in self._hosts if edit.old)
        _for_each(self._forget, (edit.new.name for edit in self._hosts if edit.old is None))
        for edit in self._pools:
            if edit.old:
                self._client.put_pool(edit.new.name, pool_document(edit.old))
            else:
                self._client.delete_pool(edit.new.name)

    def _stored(self, count: int) -> None:
        self.has_stored = True
        self._advance(count)

    def _forget(self, name: str) -> None:
        try:
            self._client.delete_host(name)
        except ApiError as error:
            if error.code != NotFound.code:
                raise


def _grows(edit: Edit[HostSpec]) -> bool:
    """Whether the host's record of use can become larger."""
    old, new = edit.old, edit.new
    if old is None:
        return False
    return bool(new.resources.keys() - old.resources.keys()) or new.devices > old.devices or new.cells != old.cells


def _prune(client: Client, changes: Changes, advance: Callable[[int], None]) -> None:
    def remove(name: str) -> None:
        try:
            client.delete_host(name)
        except ApiError as error:
            if error.code == InUse.code:
                changes.keep[name] = "it has instances"
            elif error.code != NotFound.code:
                raise
        advance(1)

    _for_each(remove, changes.remove)
    changes.remove = [name for name in changes.remove if name not in changes.keep]


def _for_each(call: Callable[[T], object], items: Iterable[T]) -> None:
    with contextlib.ExitStack() as stack:
        threads = ThreadPoolExecutor(_CALLS_AT_ONCE)
        stack.callback(threads.shutdown, cancel_futures=True)  # After a failure or Ctrl-C, make no further call.
        list(threads.map(call, items))
