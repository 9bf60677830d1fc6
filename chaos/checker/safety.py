"""No placement is partial, breaks a rule, or takes a counter or a group past its limit."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import TypeVar

from chaos.checker import rules
from chaos.checker.counters import Key, capacities, shown
from chaos.checker.evidence import Document
from chaos.checker.inventory import Inventory
from chaos.checker.lives import Placement
from chaos.checker.verdict import Kind, Violation, violation
from chaos.history import Operation

K = TypeVar("K")


def check_each(placements: Iterable[Placement], inventory: Inventory) -> Iterator[Violation]:
    for each in placements:
        yield from check_instances(each.request, each.instances, each.shown_by, each.start, inventory)


def check_instances(
    request: Document, instances: list[Document], shown_by: Operation, start: float, inventory: Inventory
) -> Iterator[Violation]:
    """They were chosen at some moment from `start` to the end of the call that showed them."""
    id, end = request["id"], shown_by.completed
    if problem := rules.missing_parts(request, instances):
        yield violation(Kind.PARTIAL, f"{id} {problem}", shown_by)
        return
    spreads = any(rule["type"] == "spread" for rule in rules.hard_rules(request))
    ready = [host for host in list(inventory.hosts) if inventory.surely_ready(host, start, end)] if spreads else []
    problems = list(rules.broken_rules(request, instances, inventory, ready))
    for host in dict.fromkeys(instance["host"] for instance in instances):
        if not inventory.maybe_ready(host, start, end):
            problems.append(f"was put on {host}, which was cordoned or absent")
    if problems:
        yield violation(Kind.BROKEN_CONSTRAINT, f"{id} {problems[0]}", shown_by)


def check_together(placements: Iterable[Placement], inventory: Inventory) -> Iterator[Violation]:
    """Look at the moment when each placement became certain, with all others that were certain then."""
    by_counter: dict[Key, list[Placement]] = defaultdict(list)
    by_group: dict[str, list[Placement]] = defaultdict(list)
    for placement in sorted(placements, key=lambda each: each.sure_from):
        excesses = [_excess(key, _join(by_counter, key, placement), inventory) for key in placement.claims]
        yield from [each for each in excesses if each][:1]
        for rule in rules.hard_rules(placement.request):
            if "group" in rule and rule["type"] != "spread":
                yield from _check_group(rule, _join(by_group, rule["group"], placement), inventory)


def _join(standing: dict[K, list[Placement]], key: K, newcomer: Placement) -> list[Placement]:
    now = newcomer.sure_from
    standing[key] = [each for each in standing[key] if each.sure_until > now]
    if newcomer.sure_until <= now:  # It was being released by the time it was seen.
        return [newcomer]
    standing[key].append(newcomer)
    return standing[key]


def _excess(key: Key, standing: list[Placement], inventory: Inventory) -> Violation | None:
    # Shrinking evicts nothing, so the capacity that counts is the one that the last of them to be placed met.
    start, end = max(each.start for each in standing), standing[-1].sure_from
    capacity = max(capacities(key, inventory, start, end))
    used = sum(each.claims[key] for each in standing)
    if used <= capacity:
        return None
    ids = ", ".join(each.request["id"] for each in standing)
    summary = f"{key} is {shown(capacity)}, but {shown(used)} was held at once by {ids}"
    return violation(Kind.OVERBOOKED, summary, *(each.shown_by for each in standing))


def _check_group(rule: Document, standing: list[Placement], inventory: Inventory) -> Iterator[Violation]:
    counts = rules.counts_by_value(rule, (instance for each in standing for instance in each.instances), inventory)
    if len(standing) > 1 and not rules.is_kept(rule, counts):
        summary = f"group {rule['group']} breaks {rules.describe(rule, counts)}"
        yield violation(Kind.BROKEN_CONSTRAINT, summary, *(each.shown_by for each in standing))
