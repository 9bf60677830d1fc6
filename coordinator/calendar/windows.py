"""The decisions about a new window: which hosts it takes, whether it may stand, and what work overlaps it. No I/O."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice

import numpy as np
from msgspec import Struct, structs

from coordinator.leader.request_cache import RequestCache
from scheduler.model.calendar import Calendar, Window
from scheduler.model.errors import InUse, Invalid
from scheduler.model.names import listed
from scheduler.model.requests import RequestRecord
from scheduler.placement.table import HostTable, Mask


class Proposal(Struct, frozen=True):
    """A window as it was asked for."""

    name: str
    window: Window
    count: int = 0
    """How many of the matching hosts it takes; 0 for all."""
    starts_now: bool = False
    """No start was given, so a window that it replaces keeps the one at which it began."""


def decide(proposal: Proposal, calendar: Calendar, table: HostTable, requests: RequestCache) -> Window:
    """The window to store. Raises `InUse` if other tenants have its hosts then, and `Invalid` if too few match."""
    name, window, former = proposal.name, proposal.window, calendar.windows.get(proposal.name)
    if proposal.starts_now and former and former.start <= calendar.now < former.end:
        begun = structs.replace(window, start=former.start)
        window = begun if not window.every or window.end - former.start < window.every else window
    others = {key: each for key, each in calendar.windows.items() if key != name}
    others = {key: each for key, each in others.items() if window.coincides(each, calendar.now)}
    rivals = {key: each for key, each in others.items() if _are_rivals(window, each)}
    if proposal.count:
        free = _free_hosts(table, window, proposal.count, rivals)
        kept = [host for host in (former.hosts if former else ()) if host in table.row_of and free[table.row_of[host]]]
        alone = Calendar({name: window}, calendar.now)
        more = _best_hosts(table, free & ~table.mask_of(kept), others.values(), alone, requests)
        return structs.replace(window, hosts=tuple(sorted(islice(chain(kept, more), proposal.count))))
    for key, rival in rivals.items():
        both = _names(table, _mask(table, window) & _mask(table, rival))
        if both or window.selector == rival.selector:
            hosts = listed(both) if both else "these hosts"
            raise InUse(f"the reservation {key} keeps {hosts} for {listed(rival.tenants)} during that time")
    return window


def hosts_in(table: HostTable, window: Window) -> list[str]:
    return _names(table, _mask(table, window))


def overlaps(record: RequestRecord, calendar: Calendar) -> bool:
    """For work on the hosts of the calendar's windows: whether it may still be there in one, as nothing evicts it."""
    return not record.spec.preemptible and any(calendar.closed_to(record.spec, record.started_at))


def _are_rivals(one: Window, other: Window) -> bool:
    return bool(one.tenants and other.tenants) and one.tenants != other.tenants


def _free_hosts(table: HostTable, window: Window, count: int, rivals: dict[str, Window]) -> Mask:
    matching = _mask(table, window)
    if (found := int(matching.sum())) < count:
        raise Invalid(f"count: it asks for {count} hosts, and `where` matches {found}")
    free, in_the_way = matching.copy(), []
    for key, rival in rivals.items():
        if (taken := matching & _mask(table, rival)).any():
            free &= ~taken
            in_the_way.append(key)
    if (left := int(free.sum())) < count:
        raise InUse(f"only {left} of the {found} hosts are not reserved during that time, by {listed(in_the_way)}")
    return free


def _best_hosts(
    table: HostTable, free: Mask, others: Iterable[Window], calendar: Calendar, requests: RequestCache
) -> Iterator[str]:
    """Best first: ready and in no other window then; without work that would overlap; with the fewest instances."""
    usable = table.ready.copy()
    for each in others:
        usable &= ~_mask(table, each)
    for hosts in (free & usable, free & ~usable):
        busy = []
        for name in sorted(_names(table, hosts), key=lambda name: table.hosts[name].usage.instances):
            if any(overlaps(each.record, calendar) for each in requests.on_host(name)):
                busy.append(name)
            else:
                yield name
        yield from busy


def _mask(table: HostTable, window: Window) -> Mask:
    return table.present & table.labels.matching(window.selector)


def _names(table: HostTable, mask: Mask) -> list[str]:
    return sorted(table.names[row] for row in np.flatnonzero(mask).tolist())
