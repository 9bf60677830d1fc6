"""Whether one set of instances is what its request asked for: whole, on allowed hosts, and within its constraints."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator

from chaos.checker.counters import members_of
from chaos.checker.evidence import Document
from chaos.checker.inventory import Inventory, matches


def missing_parts(request: Document, instances: list[Document]) -> str | None:
    wanted = Counter({name: member.get("count", 1) for name, member in members_of(request).items()})
    got = Counter(instance["member"] for instance in instances)
    if got == wanted:
        return None
    name = next(iter((wanted - got) or (got - wanted)))
    return f"has {got[name]} of the {wanted[name]} instances of member {name}"


def broken_rules(request: Document, instances: list[Document], inventory: Inventory, ready: list[str]) -> Iterator[str]:
    """`ready` names the hosts over whose labels a spread is measured."""
    members = members_of(request)
    for instance in instances:
        yield from _broken_by_instance(members[instance["member"]], instance, inventory)
    for rule in hard_rules(request):
        counts = counts_by_value(rule, instances, inventory)
        if rule["type"] == "spread":
            wheres = [members[name].get("where") for name in rule.get("members", members)]
            for labels in (inventory.labels[host] for host in ready):
                if rule["by"] in labels and any(matches(where, labels) for where in wheres):
                    counts.setdefault(labels[rule["by"]], 0)
        # A group's spread counts other requests too, so these instances alone say nothing of it.
        if not (rule["type"] == "spread" and "group" in rule) and not is_kept(rule, counts):
            yield f"breaks {describe(rule, counts)}"


def hard_rules(request: Document) -> list[Document]:
    return [rule for rule in request.get("constraints", []) if not rule.get("soft")]


def counts_by_value(rule: Document, instances: Iterable[Document], inventory: Inventory) -> Counter[str | None]:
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


def _broken_by_instance(member: Document, instance: Document, inventory: Inventory) -> Iterator[str]:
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
