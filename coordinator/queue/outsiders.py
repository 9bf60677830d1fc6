"""The queue's order and its evictions, for work that takes room without waiting in it.

That is resizes, units, and instances from a lost host.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from coordinator.context import Context
from coordinator.leader.state import LeaderState
from coordinator.queue.planner import QueuePlanner
from coordinator.queue.preemption import choose_victims
from scheduler.model.records import Claim
from scheduler.model.requests import PENDING, RequestRecord, RequestSpec, Route
from scheduler.placement.fit import FeasibilityMask
from scheduler.placement.place import PlacementResult
from scheduler.placement.policy_result import PolicyResult
from scheduler.placement.snapshot import Snapshot
from scheduler.plan.plan import Change


class Contender(Protocol):
    """A controller with work that lacks room. The queue gives that work its turn among the waiters."""

    def due(self) -> Mapping[str, int]:
        """By key, the priority of the work that has yet to be tried on room that has come. Each is given once."""

    async def try_again(self, key: str) -> None: ...


class Evictor:
    """Chooses victims on one snapshot, by the rules that hold for waiters. They leave the snapshot at once."""

    def __init__(self, context: Context, leader: LeaderState, planner: QueuePlanner, snapshot: Snapshot) -> None:
        self.victims: list[RequestRecord] = []
        self._context, self._requests, self._snapshot = context, leader.requests, snapshot
        self._preemptible, self._now = planner.running.preemptible, context.world.wall_time()
        self._shares = planner.shares(snapshot, leader.requests.used, context.shard.slice.config, self._now)

    def __bool__(self) -> bool:
        """Whether anything at all is preemptible."""
        return bool(self._preemptible)

    def replacing(self, record: RequestRecord) -> None:
        """What is asked for next takes the place of these instances, which so count against no quota."""
        self._shares.remove(record)

    def make_room(
        self, spec: RequestSpec, policy_result: PolicyResult, mask: FeasibilityMask
    ) -> PlacementResult | None:
        """Where it fits once the victims have gone. None if no eviction would help."""
        waiter = RequestRecord(spec, "", (), Route(), self._now, PENDING)
        snapshot, shares, preemptible = self._snapshot, self._shares, self._preemptible
        eviction = choose_victims(snapshot, shares, waiter, policy_result, mask, preemptible, self.victims, self._now)
        if eviction is None or any(each.spec.key == spec.key for each in eviction.victims):
            return None
        for victim in eviction.victims:
            snapshot.credit(victim)
            shares.remove(victim)
        shares.add(spec, eviction.result.grants)
        self.victims += eviction.victims
        return eviction.result

    def changes(self, spec: RequestSpec) -> list[Change]:
        """The evictions, for a plan that goes on to give their room to that request."""
        return evictions(self._context, self._requests.claim, self.victims, spec, self._now)


def evictions(
    context: Context, claim: Callable[[str], Claim], victims: Sequence[RequestRecord], spec: RequestSpec, now: float
) -> list[Change]:
    cause, elapsed = f"a request of priority {spec.priority} needed its room", context.clock.elapsed
    return [Change(v.spec.key, claim(v.spec.key), v, v.evicted(cause, now, elapsed(v.submitted_at))) for v in victims]
