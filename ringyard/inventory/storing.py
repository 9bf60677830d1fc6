"""Carry out an import's changes, and take them back if the cluster refuses one."""

import contextlib
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from ringyard import ApiError, Client, RingyardError
from ringyard.client.wire import HOSTS_IN_CALL
from ringyard.inventory.changes import Changes, Edit
from ringyard.inventory.entries import Entry
from ringyard.inventory.merging import merged_host
from ringyard.inventory.stored import StoredHost, host_document, pool_document, stored_host
from scheduler.errors import InUse, Invalid, NotFound, TooLarge
from scheduler.hosts import HostSpec
from scheduler.shared import PoolSpec

T = TypeVar("T")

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
    def __init__(self, client: Client, advance: Callable[[int], None]) -> None:
        self._client, self._advance = client, advance
        self._hosts: list[Edit[HostSpec]] = []
        self._pools: list[Edit[PoolSpec]] = []
        self._in_flight: dict[str, Entry] = {}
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
