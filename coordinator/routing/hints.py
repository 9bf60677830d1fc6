"""Hints for a request that can never fit: a misspelt resource, label or value that no host has."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

from coordinator import calls
from coordinator.context import Context
from ring.errors import Unavailable
from ring.hashring import Ring
from scheduler.model.amounts import BYTE_RESOURCES
from scheduler.model.errors import NeverFits
from scheduler.model.names import did_you_mean, shown
from scheduler.model.requests import Member, RequestSpec
from scheduler.model.selectors import leaves
from scheduler.shard.slice import read_pools

_MOST_NAMES = 500
_NO_SLIPS = frozenset({"cpu", "gpu", *BYTE_RESOURCES})


class RefusalHints:
    def __init__(self, context: Context) -> None:
        self._context = context
        context.link.serve(calls.VOCABULARY, self._vocabulary)

    async def added_to(self, refusal: NeverFits, spec: RequestSpec, ring: Ring) -> NeverFits:
        index = next(index for index, member in enumerate(spec.members) if member.name == refusal.facts["member"])
        member = spec.members[index]
        by = [rule.by for rule in spec.constraints if not rule.soft and index in sum(spec.sides(rule), ())]
        try:
            answers, silence = await self._context.ask_all(
                ring.members, calls.VOCABULARY, calls.NameQuestion(member, by)
            )
            pools = (await read_pools(self._context.store)).values()
        except Unavailable:
            return refusal
        in_pools = {resource for pool in pools for resource in pool.spec.resources}
        hint = None if silence else next(_hints(member, by, list(answers.values()), in_pools), None)
        return NeverFits(f"{refusal.detail}; {hint}", **refusal.facts) if hint and refusal.facts["reasons"] else refusal

    async def _vocabulary(self, words: calls.NameQuestion) -> calls.Vocabulary:
        """Some of this shard's names, and always those that the request uses."""
        table, member = self._context.shard.slice.table, words.member
        labels = table.labels.columns
        values: dict[str, list[str]] = {}
        terms = list(leaves(member.where))
        for term in terms:
            if term.key in labels:
                values.setdefault(term.key, []).extend(_some(labels[term.key].code_of, term.values))
        used_labels = [*words.labels, *(term.key for term in terms)]
        used_resources = [*member.resources, *member.shared, *(term.resource for term in terms if term.resource)]
        return calls.Vocabulary(_some(table.columns, used_resources), _some(labels, used_labels), values)


def _some(known: Mapping[str, object], used: Sequence[str]) -> list[str]:
    return [*itertools.islice(known, _MOST_NAMES), *(name for name in used if name in known)]


def _hints(member: Member, by: list[str], answers: list[calls.Vocabulary], in_pools: set[str]) -> Iterator[str]:
    on_hosts = {name for answer in answers for name in answer.resources}
    labels = {name for answer in answers for name in answer.labels}
    terms = [term for term in leaves(member.where) if not term.resource]
    compared = [term.resource for term in leaves(member.where) if term.resource and not term.accepts_units(0)]
    for name in [*member.resources, *compared]:
        if name not in on_hosts:
            slip = "" if name in _NO_SLIPS else did_you_mean(name, on_hosts)
            advice = "; a pool has it, so ask for it under `shared`" if name in in_pools else slip
            yield f"no host has the resource {shown(name)}{advice}"
    for name in member.shared:
        if name not in in_pools:
            advice = (
                "; hosts have it, so ask for it under `resources`" if name in on_hosts else did_you_mean(name, in_pools)
            )
            yield f"no pool has the resource {shown(name)}{advice}"
    for name in [*(term.key for term in terms if not term.accepts(None)), *by]:
        if name not in labels:
            yield f"no host has the label {shown(name)}{did_you_mean(name, labels)}"
    for term in terms:
        values = {value for answer in answers for value in answer.values.get(term.key, ())}
        if term.operator == "in" and values.isdisjoint(term.values):
            yield f"no host has {shown(term.values[0])} as its {shown(term.key)}{did_you_mean(term.values[0], values)}"
