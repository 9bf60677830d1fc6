"""The safety checks: placements are whole, within their rules and within capacity."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import TypeVar

from chaos.checker.evidence import Document, Violation, ViolationKind, violation
from chaos.checker.inventory import USE, InventoryModel, Key, capacities, matches, members_of, shown
from chaos.checker.placements import ObservedPlacement
from chaos.history import Operation


def missing_parts(request: Document, instances: list[Document]) -> str | None:
    wanted = Counter({name: member.get("count", 1) for name, member in members_of(request).items()})
    got = Counter(instance["member"] for instance in instances)
    if got == wanted:
        return None
    name = next(iter((wanted - got) or (got - wanted)))
    return f"has {got[name]} of the {wanted[name]} instances of member {name}"


def broken_rules(
    request: Document, instances: list[Document], inventory: InventoryModel, ready: list[str]
) -> Iterator[str]:
    """`ready` names the hosts over whose labels a spread is measured."""
    members = members_of(request)
    for instance in instances:
        yield from _broken_by_instance(members[instance["member"]], instance, inventory)
    for rule in hard_rules(request):
        if "size" in rule:
            yield from _split_segments(rule, instances, inventory)
            continue
        counts = counts_by_value(rule, instances, inventory)
        if rule["type"] == "spread":
            wheres = [members[name].get("where") for name in rule.get("members", members)]
            for labels in (inventory.labels[host] for host in ready):
                if rule["by"] in labels and any(matches(where, labels) for where in wheres):
                    counts.setdefault(labels[rule["by"]], 0)
        # A group's spread counts other requests too, so these instances alone say nothing of it.
        if not (rule["type"] == "spread" and "group" in rule) and not is_kept(rule, counts):
            yield f"breaks {describe(rule, counts)}"


def _split_segments(rule: Document, instances: list[Document], inventory: InventoryModel) -> Iterator[str]:
    """Each member's instances are listed by index."""
    for member in rule.get("members") or dict.fromkeys(each["member"] for each in instances):
        own = [each for each in instances if each["member"] == member]
        for first in range(0, len(own), rule["size"]):
            if not is_kept(rule, counts := counts_by_value(rule, own[first : first + rule["size"]], inventory)):
                yield f"has a segment that breaks {describe(rule, counts)}"


def hard_rules(request: Document) -> list[Document]:
    return [rule for rule in request.get("constraints", []) if not rule.get("soft")]


def counts_by_value(rule: Document, instances: Iterable[Document], inventory: InventoryModel) -> Counter[str | None]:
    bound = (each for each in instances if "members" not in rule or each["member"] in rule["members"])
    return Counter(inventory.labels[instance["host"]].get(rule["by"]) for instance in bound)


def is_kept(rule: Document, counts: Counter[str | None]) -> bool:
    if None in counts:
        return False
    most, least = max(counts.values(), default=0), min(counts.values(), default=0)
    if rule["type"] == "together":
        return len(counts) <= 1
    return bool(most <= rule.get("max", 1) if rule["type"] == "apart" else most - least <= rule.get("max_skew", 1))


def describe(rule: Document, counts: Counter[str | None]) -> str:
    tally = ", ".join(f"{count} in {value or 'none'}" for value, count in counts.items())
    return f"`{rule['type']}` by {rule['by']}: {tally}"


def _broken_by_instance(member: Document, instance: Document, inventory: InventoryModel) -> Iterator[str]:
    host = instance["host"]
    labels = inventory.labels[host]
    if not matches(member.get("where"), labels):
        yield f"is on {host}, which its `where` rules out"
    for field, wanted in ("gpus", math.ceil(member.get("resources", {}).get("gpu", 0))), ("cells", member.get("cells")):
        got = instance.get(field, [])
        if wanted and not wanted == len(got) == len(set(got)):
            yield f"needs {wanted} {field} on {host}, and got {got}"
    for resource in member.get("shared", {}):
        pool = instance.get("pools", {}).get(resource)
        if pool is None or not matches(inventory.reach[pool], labels):
            yield f"has no {resource} from a pool that {host} reaches"


K = TypeVar("K")


def check_each(placements: Iterable[ObservedPlacement], inventory: InventoryModel) -> Iterator[Violation]:
    for each in placements:
        yield from check_instances(each.request, each.instances, each.shown_by, each.start, inventory)


def check_instances(
    request: Document, instances: list[Document], shown_by: Operation, start: float, inventory: InventoryModel
) -> Iterator[Violation]:
    """They were chosen at some moment from `start` to the end of the call that showed them."""
    id, end = request["id"], shown_by.completed
    if problem := missing_parts(request, instances):
        yield violation(ViolationKind.PARTIAL, f"{id} {problem}", shown_by)
        return
    spreads = any(rule["type"] == "spread" for rule in hard_rules(request))
    ready = [host for host in list(inventory.hosts) if inventory.surely_ready(host, start, end)] if spreads else []
    problems = list(broken_rules(request, instances, inventory, ready))
    for host in dict.fromkeys(instance["host"] for instance in instances):
        if not inventory.maybe_ready(host, start, end):
            problems.append(f"was put on {host}, which was cordoned or absent")
    for host, gpu in ((each["host"], gpu) for each in instances for gpu in each.get("gpus", ())):
        if all(inventory.gpu_cordoned[host, gpu].during(start, end)):
            problems.append(f"was put on GPU {gpu} of {host}, which was cordoned")
    if problems:
        yield violation(ViolationKind.BROKEN_CONSTRAINT, f"{id} {problems[0]}", shown_by)


def check_together(placements: Iterable[ObservedPlacement], inventory: InventoryModel) -> Iterator[Violation]:
    """Look at the moment when each placement became certain, with all others that were certain then."""
    by_counter: dict[Key, list[ObservedPlacement]] = defaultdict(list)
    by_group: dict[str, list[ObservedPlacement]] = defaultdict(list)
    for placement in sorted(placements, key=lambda each: each.sure_from):
        excesses = [_excess(key, _join(by_counter, key, placement), inventory) for key in placement.claims]
        yield from [each for each in excesses if each][:1]
        for rule in hard_rules(placement.request):
            if "group" in rule and rule["type"] != "spread":
                yield from _check_group(rule, _join(by_group, rule["group"], placement), inventory)


def _join(standing: dict[K, list[ObservedPlacement]], key: K, newcomer: ObservedPlacement) -> list[ObservedPlacement]:
    now = newcomer.sure_from
    standing[key] = [each for each in standing[key] if each.sure_until > now]
    if newcomer.sure_until <= now:  # It was being released by the time it was seen.
        return [newcomer]
    standing[key].append(newcomer)
    return standing[key]


def _excess(key: Key, standing: list[ObservedPlacement], inventory: InventoryModel) -> Violation | None:
    # Shrinking evicts nothing, so the capacity that counts is the one that the last of them to be placed met.
    start, end = max(each.start for each in standing), standing[-1].sure_from
    capacity = max(capacities(key, inventory, start, end))
    used = sum(each.claims[key] for each in standing)
    if used <= capacity:
        return None
    ids = ", ".join(each.request["id"] for each in standing)
    summary = f"{key} is {shown(capacity)}, but {shown(used)} was held at once by {ids}"
    if key.resource == USE:
        summary = f"an exclusive instance did not have host {key.name} to itself: {ids} stood there at once"
    return violation(ViolationKind.OVERBOOKED, summary, *(each.shown_by for each in standing))


def _check_group(rule: Document, standing: list[ObservedPlacement], inventory: InventoryModel) -> Iterator[Violation]:
    counts = counts_by_value(rule, (instance for each in standing for instance in each.instances), inventory)
    if len(standing) > 1 and not is_kept(rule, counts):
        summary = f"group {rule['group']} breaks {describe(rule, counts)}"
        yield violation(ViolationKind.BROKEN_CONSTRAINT, summary, *(each.shown_by for each in standing))
