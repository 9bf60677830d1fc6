"""The checker's model of guarantees, and the check that guaranteed room is lent only to preemptible work.

The workload's guarantees never change, and their tenants have no parents. Requests for a guaranteed resource are single
instances on one host, and keep their size.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from chaos.checker.evidence import NEVER, Document, Violation, ViolationKind, violation
from chaos.checker.inventory import InventoryModel
from chaos.checker.lifecycle.config_model import ConfigModel
from chaos.checker.lifecycle.histories import RequestHistory, demand_of
from chaos.checker.lifecycle.order import capacity_for
from chaos.checker.placements import Phantom


class _Use(NamedTuple):
    start: float
    end: float
    size: float
    request: Document


class Guarantees:
    """What each tenant is guaranteed, and the most and the least that it can have used."""

    def __init__(self, histories: Sequence[RequestHistory], phantoms: Sequence[Phantom], config: ConfigModel) -> None:
        written = ((name, each.during(NEVER, NEVER)) for name, each in config.documents["tenants"].items())
        self._terms = {name: each for name, documents in written for each in documents if each and "guarantee" in each}
        self.resources = {resource for each in self._terms.values() for resource in each["guarantee"]}
        self._histories = [each for each in histories if each.resource in self.resources]
        self._possible: dict[str, list[_Use]] = defaultdict(list)
        self._certain: dict[str, list[_Use]] = defaultdict(list)
        for each in self._histories:
            ended = next((look.call.completed for look in each.looks if "ended_at" in look.view), each.life.end)
            self._possible[each.request["tenant"]].append(_Use(each.life.start, ended, each.size, each.request))
            self._certain[each.request["tenant"]] += _runs(each)
        for unseen in phantoms:
            use = _Use(unseen.start, unseen.end, demand_of(unseen.request)[1], unseen.request)
            self._possible[unseen.request["tenant"]].append(use)

    def amount(self, tenant: str) -> float:
        return float(sum(self._terms.get(tenant, {}).get("guarantee", {}).values()))

    def min_runtime(self, tenant: str) -> float:
        return float(self._terms.get(tenant, {}).get("min_runtime", 0))

    def may_have_borrowed(self, tenant: str, start: float, end: float) -> bool:
        """Whether it can have been above its guarantee at some moment between the two."""
        uses = [each for each in self._possible[tenant] if each.start < end and start < each.end]
        moments = (max(each.start, start) for each in uses)
        return any(
            sum(each.size for each in uses if each.start <= at < each.end) > self.amount(tenant) for at in moments
        )

    def may_have_reclaimed(self, request: Document, start: float, end: float) -> bool:
        """Whether the request can have been within its tenant's guarantee at some moment between the two."""
        uses = (each for each in self._certain[request["tenant"]] if each.request is not request)
        held = sum(each.size for each in uses if each.start < start and end < each.end)
        return held + demand_of(request)[1] <= self.amount(request["tenant"])

    def check_lending(self, inventory: InventoryModel) -> Iterator[Violation]:
        """Work that cannot be evicted leaves room for all that the other tenants are guaranteed."""
        lasting = (each for each in self._histories if not each.request.get("preemptible"))
        starts = [(look.call, each) for each in lasting if (look := next((x for x in each.looks if x.run), None))]
        standing: list[RequestHistory] = []
        for call, history in sorted(starts, key=lambda start: start[0].completed):
            standing = [each for each in (*standing, history) if each.life.sure_until > call.completed]
            held: dict[str, float] = defaultdict(float)
            for each in standing:
                held[each.request["tenant"]] += each.size
            claimed = sum(max(held[tenant], self.amount(tenant)) for tenant in {*held, *self._terms})
            if claimed > capacity_for(history, inventory):
                ids = ", ".join(each.id for each in standing)
                summary = f"room that is guaranteed to another tenant went to work that is not preemptible: {ids}"
                yield violation(ViolationKind.BROKEN_GUARANTEE, summary, *(x.life.shown_by for x in standing), call)
                return


def _runs(history: RequestHistory) -> Iterator[_Use]:
    """The spans between two looks that show the same run."""
    for run in dict.fromkeys(look.run for look in history.looks if look.run):
        calls = [look.call for look in history.looks if look.run == run]
        yield _Use(calls[0].completed, max(each.invoked for each in calls), history.size, history.request)
