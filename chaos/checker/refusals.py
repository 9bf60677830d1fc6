"""The check on refusals: one is false if the request fits in room that was certainly free throughout the call.

The search is greedy, so it can miss a way to fit. What it does find is checked against every rule.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from chaos.checker import safety
from chaos.checker.evidence import Document, Violation, ViolationKind, violation
from chaos.checker.inventory import WHOLE, Key, capacities, cells_of, instance_claims, matches, members_of, thousandths
from chaos.checker.placements import Moment, ObservedPlacement, total_claims
from chaos.history import Operation

_RELEASES_SHOWN = 3


def is_refusal(operation: Operation) -> bool:
    return operation.code in ("no_room", "never_fits")


def check_refusal(moment: Moment, all_placements: list[ObservedPlacement]) -> Iterator[Violation]:
    operation = moment.operation
    if operation.code == "never_fits":  # That speaks of empty hosts.
        moment = replace(moment, placements=[], phantoms=[])
    if instances := _Search(moment).find():
        hosts = list(dict.fromkeys(instance["host"] for instance in instances))
        summary = (
            f"{operation.body['id']} got {operation.code}, but it fitted on {', '.join(hosts)} throughout the call"
        )
        yield violation(
            ViolationKind.FALSE_REFUSAL, summary, *_last_releases(operation, hosts, all_placements), operation
        )


def _last_releases(refusal: Operation, hosts: list[str], placements: list[ObservedPlacement]) -> list[Operation | None]:
    ended = sorted((each for each in placements if each.end < refusal.invoked), key=lambda each: -each.end)
    last = (next((p for p in ended if any(each["host"] == host for each in p.instances)), None) for host in hosts)
    return [placement.ended_by for placement in last if placement][:_RELEASES_SHOWN]


class _Search:
    """A search for a placement of one refused request in the room that was certainly free."""

    def __init__(self, moment: Moment) -> None:
        self._moment = moment
        self._inventory = inventory = moment.inventory
        self._request = moment.operation.body
        self._window = window = moment.operation.invoked, moment.operation.completed
        self._rules = safety.hard_rules(self._request)
        self._used = total_claims(moment.placements)
        self._free = cache(self._surely_free)
        wheres = [member.get("where") for member in members_of(self._request).values()]
        allowed = [host for host in inventory.hosts if any(matches(each, inventory.labels[host]) for each in wheres)]
        self._maybe_ready = [host for host in allowed if inventory.maybe_ready(host, *window)]
        self._hosts = [host for host in self._maybe_ready if inventory.surely_ready(host, *window)]

    def find(self) -> list[Document] | None:
        groups = [rule["group"] for rule in self._rules if "group" in rule]
        if any(_is_in(phantom.request, group) for phantom in self._moment.phantoms for group in groups):
            return None
        together = next((rule["by"] for rule in self._rules if rule["type"] == "together"), None)
        by_value: dict[str | None, list[str]] = {}
        for host in self._hosts:
            by_value.setdefault(self._inventory.labels[host].get(together or ""), []).append(host)
        for hosts in by_value.values():
            instances = self._fill(hosts)
            if instances and not any(safety.broken_rules(self._request, instances, self._inventory, self._maybe_ready)):
                return instances
        return None

    def _fill(self, hosts: list[str]) -> list[Document] | None:
        taken: Counter[Key] = Counter()
        instances: list[Document] = []
        for name, member in members_of(self._request).items():
            allowed = [host for host in hosts if matches(member.get("where"), self._inventory.labels[host])]
            for _ in range(member.get("count", 1)):
                options = (
                    option
                    for host in self._emptiest_first(allowed, instances)
                    for option in self._options({"member": name, "host": host}, member)
                    if all(taken[key] + amount <= self._free(key) for key, amount in instance_claims(member, option))
                    and self._keeps_limits([*instances, option])
                )
                if (instance := next(options, None)) is None:
                    return None
                instances.append(instance)
                taken.update(dict(instance_claims(member, instance)))
        return instances

    def _emptiest_first(self, hosts: list[str], instances: list[Document]) -> list[str]:
        for rule in self._rules:
            if rule["type"] == "spread":
                counts = safety.counts_by_value(rule, instances, self._inventory)
                return sorted(hosts, key=lambda host: counts[self._inventory.labels[host].get(rule["by"])])
        return hosts

    def _options(self, instance: Document, member: Document) -> Iterator[Document]:
        """Each choice of devices, cells and pools on one host."""
        description = self._inventory.hosts[instance["host"]].during(*self._window)[0] or {}
        labels, shared = self._inventory.labels[instance["host"]], list(member.get("shared", {}))
        devices = [
            gpu
            for gpu in range(thousandths(description["resources"].get("gpu", 0)) // WHOLE)
            if not any(self._inventory.gpu_cordoned[instance["host"], gpu].during(*self._window))
        ]
        pools = [pool for pool in self._inventory.pools if shared and matches(self._inventory.reach[pool], labels)]
        for gpus, cells, chosen in itertools.product(
            itertools.combinations(devices, math.ceil(member.get("resources", {}).get("gpu", 0))),
            itertools.combinations(range(len(cells_of(description))), member.get("cells", 0)),
            itertools.product(pools, repeat=len(shared)),
        ):
            yield instance | {"gpus": gpus, "cells": cells, "pools": dict(zip(shared, chosen, strict=True))}

    def _keeps_limits(self, instances: list[Document]) -> bool:
        for rule in self._rules:
            if rule["type"] == "spread":
                if "group" in rule:
                    return False  # How a group is spread changes with every release, so nothing is certain.
                continue
            mates = [
                each for each in self._moment.placements if "group" in rule and _is_in(each.request, rule["group"])
            ]
            counted = [*instances, *(instance for mate in mates for instance in mate.instances)]
            if not safety.is_kept(rule, safety.counts_by_value(rule, counted, self._inventory)):
                return False
        return True

    def _surely_free(self, key: Key) -> int:
        used = self._used[key] + self._moment.unseen_claim(key)
        return min(capacities(key, self._inventory, *self._window)) - used


def _is_in(request: Document, group: str) -> bool:
    return any(rule.get("group") == group for rule in request.get("constraints", []))
