"""The live units, and the hosts that their rules leave to each other. No I/O."""

import fnmatch
from collections import Counter
from collections.abc import Iterator

from scheduler.jobs import Unit
from scheduler.requests import RequestRecord, RequestSpec, hosts_of, request_key

_NO_RULES = Unit()


class Neighbours:
    def __init__(self) -> None:
        self.units: dict[str, RequestRecord] = {}
        """Pending or placed, by key."""
        self.crowd = Counter[str]()
        """How many each host has."""

    def observe(self, key: str, _old: RequestRecord | None, new: RequestRecord | None) -> None:
        if key in self.units:
            self.crowd.subtract(self.units.pop(key).hosts)
        if new and new.spec.unit and not new.ended_at:
            self.units[key] = new
            self.crowd.update(new.hosts)

    def cycle(self, spec: RequestSpec) -> list[str]:
        """The ids by which its `machine_of` leads back to it, if it does."""
        paths, seen = [[spec.id, target] for target in rules_of(spec).machine_of], set[str]()
        for path in paths:
            if path[-1] == spec.id:
                return path
            if path[-1] not in seen and (unit := self.units.get(request_key(spec.tenant, path[-1]))):
                paths += [[*path, target] for target in rules_of(unit.spec).machine_of]
            seen.add(path[-1])
        return []

    def conflicting_hosts(self, spec: RequestSpec) -> Iterator[str]:
        """A conflict binds both sides, whichever states it."""
        for other in self.units.values():
            theirs = other.spec
            if theirs.tenant == spec.tenant and theirs.id != spec.id and (_shuns(spec, theirs) or _shuns(theirs, spec)):
                yield from hosts_of(other.debits)


def rules_of(spec: RequestSpec) -> Unit:
    return spec.unit or _NO_RULES


def _shuns(spec: RequestSpec, other: RequestSpec) -> bool:
    # fleet's globs are Go's, which turn a class around with ^.
    return any(fnmatch.fnmatchcase(other.id, glob.replace("[^", "[!")) for glob in rules_of(spec).conflicts)
