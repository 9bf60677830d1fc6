"""An independent check of a replay against the ledger and the trace's groups.

Nothing departs during a replay, so room only shrinks: a pod that was rightly refused still fits nowhere at
the end, and a refused pod that fits at the end also fitted when it was refused.

It shares no code with the scheduler, and checks groups by their meaning in the trace, not by the constraints sent.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from fractions import Fraction

from ringyard import Host, Instance, Refused, Request
from ringyard.api.replies import Amount
from ringyard.replay.trace import RACK, FinalLedger, GroupRule, PodOutcome, TracePod


class Groups:
    def __init__(self) -> None:
        self._standing: dict[tuple[str, int], dict[str | None, set[int]]] = defaultdict(dict)
        """For each group, the domains at each of its racks or hosts."""

    def admit(self, rule: GroupRule | None, host: Host) -> bool:
        """Whether one more pod of the group may go on the host."""
        if rule is None:
            return True
        standing, place = self._standing[rule.kind, rule.group], _place(rule, host)
        if rule.kind == "affinity":
            return place is not None and standing.keys() <= {place}
        if rule.kind == "anti-affinity":
            return place not in standing
        return place is not None and standing.get(place, set()) <= {rule.domain}

    def add(self, rule: GroupRule, host: Host) -> None:
        self._standing[rule.kind, rule.group].setdefault(_place(rule, host), set()).add(rule.domain)


def _place(rule: GroupRule, host: Host) -> str | None:
    return host.name if rule.kind == "anti-affinity" else host.labels.get(RACK)


_PROVEN_REFUSALS = ("no_room", "never_fits")


class _Tally:
    """One host's use, added up from the requests."""

    def __init__(self, host: Host) -> None:
        self.host = host
        self.used: dict[str, Amount] = defaultdict(int)
        self.devices: dict[int, Amount] = defaultdict(int)
        self.device_numbers = range(int(host.capacity.get("gpu", 0)))
        self.cells = [{resource: Fraction(amount) for resource, amount in cell.items()} for cell in host.cells]
        """What is left in each."""

    def add(self, instance: Instance) -> None:
        for resource, amount in instance.resources.items():
            self.used[resource] += amount
        for device in instance.gpus:
            self.devices[device] += min(instance.resources.get("gpu", 0), 1)
        for cell in instance.cells:
            for resource in self.cells[cell]:
                self.cells[cell][resource] -= Fraction(instance.resources.get(resource, 0)) / len(instance.cells)

    def cells_with_room(self, pod: TracePod) -> int:
        parts = {resource: Fraction(amount) / pod.cells for resource, amount in pod.resources.items()}
        return sum(all(part <= cell.get(resource, part) for resource, part in parts.items()) for cell in self.cells)

    def admits(self, pod: TracePod) -> bool:
        return all(self.host.labels.get(label) in values for label, values in pod.where.items())

    def fits(self, pod: TracePod) -> bool:
        capacity, gpu = self.host.capacity, pod.resources.get("gpu", 0)
        return (
            all(self.used.get(name, 0) + amount <= capacity.get(name, 0) for name, amount in pod.resources.items())
            and self.admits(pod)
            and (not pod.cells or self.cells_with_room(pod) >= pod.cells)
            and sum(self.devices.get(device, 0) + min(gpu, 1) <= 1 for device in self.device_numbers) >= math.ceil(gpu)
        )


def find_faults(outcomes: list[PodOutcome], ledger: FinalLedger) -> list[str]:
    """A sentence for each thing that is wrong. None means that the replay was clean."""
    tallies = {host.name: _Tally(host) for host in ledger.hosts}
    for request in ledger.requests:
        for instance in request.instances:
            if instance.host in tallies:
                tallies[instance.host].add(instance)
    groups = Groups()
    return [
        *_rule_faults(outcomes, tallies, groups),
        *_listing_faults(outcomes, ledger),
        *_answer_faults(outcomes, {request.id: request for request in ledger.requests}, tallies),
        *(fault for tally in tallies.values() for fault in _host_faults(tally)),
        *_refusal_faults(outcomes, list(tallies.values()), groups),
    ]


def _rule_faults(outcomes: list[PodOutcome], tallies: dict[str, _Tally], groups: Groups) -> Iterator[str]:
    """Also enters every placed pod in `groups`."""
    for outcome in outcomes:
        rule = outcome.pod.rule
        if rule and isinstance(outcome.answer, Request):
            for host in (tallies[each.host].host for each in outcome.answer.instances if each.host in tallies):
                if not groups.admit(rule, host):
                    yield f"{outcome.pod.id} on {host.name} breaks the {rule.kind} of group {rule.group}"
                groups.add(rule, host)


def _listing_faults(outcomes: list[PodOutcome], ledger: FinalLedger) -> Iterator[str]:
    sent = {outcome.pod.id for outcome in outcomes}
    for id, times in Counter(request.id for request in ledger.requests).items():
        if times > 1:
            yield f"{id} is in the ledger {times} times"
        if id not in sent:
            yield f"{id} is in the ledger, but not in the trace"
    for name, times in Counter(host.name for host in ledger.hosts).items():
        if times > 1:
            yield f"host {name} is listed {times} times"


def _answer_faults(outcomes: list[PodOutcome], stored: dict[str, Request], tallies: dict[str, _Tally]) -> Iterator[str]:
    for outcome in outcomes:
        pod, answer = outcome.pod, outcome.answer
        if isinstance(answer, Request):
            if fault := _placement_fault(pod, answer, stored.get(pod.id), tallies):
                yield f"{pod.id} {fault}"
        elif not (isinstance(answer, Refused) and answer.code in _PROVEN_REFUSALS):
            yield f"{pod.id} was neither placed nor refused with proof: {answer}"
        elif pod.id in stored:
            yield f"{pod.id} was refused, but is in the ledger"


def _placement_fault(pod: TracePod, answer: Request, stored: Request | None, tallies: dict[str, _Tally]) -> str | None:
    if stored is None:
        return "was acknowledged, but is not in the ledger"
    if (stored.uid, stored.instances) != (answer.uid, answer.instances):
        return "is stored with another placement than was acknowledged"
    if len(stored.instances) != 1:
        return f"has {len(stored.instances)} instances instead of one"
    (instance,) = stored.instances
    if _above_zero(instance.resources) != _above_zero(pod.resources):
        return "holds other amounts than it asked for"
    if not len(instance.gpus) == len(set(instance.gpus)) == math.ceil(pod.resources.get("gpu", 0)):
        return f"has the devices {list(instance.gpus)}, which do not match its demand"
    if len(set(instance.cells)) != pod.cells:
        return f"has the cells {list(instance.cells)}, but asked for {pod.cells}"
    if instance.host not in tallies:
        return f"is on the unknown host {instance.host}"
    if not tallies[instance.host].admits(pod):
        return f"is on {instance.host}, which its `where` rules out"
    return None


def _host_faults(tally: _Tally) -> Iterator[str]:
    host = tally.host
    for resource in sorted({*tally.used, *host.used}):
        counted, reported = tally.used.get(resource, 0), host.used.get(resource, 0)
        if counted != reported:
            yield f"host {host.name} reports {reported} {resource} used, but its instances add up to {counted}"
        if counted > host.capacity.get(resource, 0):
            yield f"host {host.name} is past its capacity of {resource}, with {counted}"
    for number, cell in enumerate(tally.cells):
        if min(cell.values(), default=0) < 0:
            yield f"cell {number} of host {host.name} is past its capacity"
    for device, share in tally.devices.items():
        if device not in tally.device_numbers:
            yield f"host {host.name} has no GPU {device}, but an instance holds it"
        elif share > 1:
            yield f"GPU {device} of host {host.name} is given out {share} times"


def _refusal_faults(outcomes: list[PodOutcome], tallies: list[_Tally], groups: Groups) -> Iterator[str]:
    ready = [tally for tally in tallies if tally.host.state == "ready"]
    emptied = [_Tally(tally.host) for tally in tallies]
    verdicts: dict[object, str | None] = {}  # Traces repeat a few shapes, and each verdict scans every host.
    for outcome in outcomes:
        pod, answer = outcome.pod, outcome.answer
        if isinstance(answer, Refused) and answer.code in _PROVEN_REFUSALS:
            shape = answer.code, tuple(pod.resources.items()), tuple(pod.where.items()), pod.cells, pod.rule
            if shape not in verdicts:
                allowed = [tally for tally in ready if groups.admit(pod.rule, tally.host)]
                verdicts[shape] = _refusal_fault(pod, answer.code, allowed, emptied)
            if fault := verdicts[shape]:
                yield f"{pod.id} was refused with {answer.code}, but {fault}"


def _refusal_fault(pod: TracePod, code: str, ready: list[_Tally], emptied: list[_Tally]) -> str | None:
    if roomy := next((tally for tally in ready if tally.fits(pod)), None):
        return f"fits on {roomy.host.name}"
    large_enough = next((tally for tally in emptied if tally.fits(pod)), None)
    if code == "never_fits" and large_enough:
        return f"would fit on an empty {large_enough.host.name}"
    if code == "no_room" and not large_enough:
        return "would not fit on any empty host"
    return None


def _above_zero(amounts: Mapping[str, Amount]) -> dict[str, Amount]:
    return {resource: amount for resource, amount in amounts.items() if amount}
