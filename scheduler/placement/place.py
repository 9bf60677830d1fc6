"""Decide where one request goes. This is the only place that orders the stages, from the cheapest to the dearest:

1. on whole columns: the kernel, a greedy pass for a small request with rules or wishes, or a gang's choice of domains;
2. counting, which may prove a refusal;
3. the solver's quick stages, on the hosts that are offered;
4. its search, in another process.

Invariant: `no_room` and `never_fits` are proofs, and a wish never causes a refusal.
"""

from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from scheduler.model.errors import GroupConflict, NeverFits, NoRoom, Refusal, Undecided
from scheduler.model.requests import Grant, RequestSpec
from scheduler.placement import fit, kernel
from scheduler.placement.admission import admitted, with_admission
from scheduler.placement.constraints import PlacementContext
from scheduler.placement.fit import NO_MASK, FeasibilityMask, Tally
from scheduler.placement.gangs import is_gang, place_gang
from scheduler.placement.offers import Offer, make_offer
from scheduler.placement.policy_result import PolicyMask, PolicyResult
from scheduler.placement.problem_builder import ProblemBuilder
from scheduler.placement.refusals import counted_refusal
from scheduler.placement.small_sets import is_small, place_small
from scheduler.placement.snapshot import NO_POLICIES, Snapshot
from scheduler.placement.table import HostTable, Mask
from scheduler.plan.plan import Counted
from scheduler.solver.problem import Impossible, OutOfTime, Runner, Solved, Verdict
from scheduler.solver.stages import best_effort, quick


class PlacementResult(Struct, frozen=True):
    """Grants, or a refusal, or a problem for the solver. On a shard's snapshot it may be none of them: a kick."""

    grants: tuple[Grant, ...] = ()
    refusal: Refusal | None = None
    """With `undecided`, a `search` may settle it."""
    builder: ProblemBuilder | None = None
    counted: Counted = {}

    @property
    def undecided(self) -> bool:
        return isinstance(self.refusal, Undecided)


_KICK = PlacementResult()


def place(
    snapshot: Snapshot,
    spec: RequestSpec,
    policy_result: PolicyResult = NO_POLICIES,
    base_mask: FeasibilityMask = NO_MASK,
    policy_mask: PolicyMask | None = None,
    *,
    best: bool = False,
    reasons: bool = True,
) -> PlacementResult:
    """Takes a few milliseconds at most. A shard gives the `policy_mask`, since it has its hosts' readings.

    With `best`, a placement that may not meet the wishes as well as another is left to a `search`. Without
    `reasons`, a request that counting rules out gets a kick, which costs far less than a refusal.
    """
    table, plain = snapshot.table, spec.plain
    allowed = None if base_mask is NO_MASK else base_mask.passing
    if policy_mask is None and not policy_result.empty:
        policy_mask = PolicyMask(table, policy_result)
    by_kernel = plain and (len(spec.members) == 1 or not policy_result.ranks)
    if by_kernel and (grants := kernel.plan(table, spec, allowed, policy_mask)):
        return PlacementResult(grants)
    if not reasons and _too_few_slots(table, spec, allowed):
        return _KICK
    try:
        if not plain and is_small(spec) and (grants := place_small(snapshot, spec, allowed, policy_mask)):
            return PlacementResult(grants, counted=_counted(snapshot, spec))
        if not snapshot.whole:
            return _KICK
        if is_gang(spec) and (grants := place_gang(table, spec, allowed, policy_mask)):
            return PlacementResult(grants)
        placement_context = snapshot.placement_context(spec, policy_result)
    except GroupConflict as conflict:
        return PlacementResult(refusal=NoRoom(conflict.detail, reasons={}))
    if by_kernel and (refusal := counted_refusal(spec, tallies(table, spec, base_mask, policy_mask))):
        return PlacementResult(refusal=refusal)
    return place_on_offers(
        spec,
        placement_context,
        [make_offer(table, spec, placement_context, None, base_mask, policy_mask)],
        best=best,
    )


def _too_few_slots(table: HostTable, spec: RequestSpec, allowed: Mask | None) -> bool:
    allowed = admitted(table, spec, allowed) if table.calendar and not spec.executes else allowed
    for member in spec.members:
        hosts = fit.fitting(table, member) if allowed is None else fit.fitting(table, member) & allowed
        if np.count_nonzero(hosts) < member.count and fit.slots(table, member, hosts).sum() < member.count:
            return True
    return False


def tallies(
    table: HostTable, spec: RequestSpec, base_mask: FeasibilityMask, policy_mask: PolicyMask | None
) -> list[Tally]:
    """For each member on its own, how many instances fit these hosts, and why the others take none."""
    masks = (with_admission(base_mask, table, spec, member) for member in spec.members)
    masks = (policy_mask.feasibility(at, mask) if policy_mask else mask for at, mask in enumerate(masks))
    return [fit.tally(table, member, mask) for member, mask in zip(spec.members, masks, strict=True)]


def place_on_offers(
    spec: RequestSpec, placement_context: PlacementContext, offers: Sequence[Offer], *, best: bool = False
) -> PlacementResult:
    """As `place`, on the hosts that shards have offered."""
    return solve_quickly(ProblemBuilder(spec, placement_context, offers), best=best)


def solve_quickly(builder: ProblemBuilder, *, best: bool = False) -> PlacementResult:
    refusal = counted_refusal(builder.spec, builder.tallies)
    if refusal := refusal if isinstance(refusal, NeverFits) else builder.impossible(refusal) or refusal:
        return PlacementResult(refusal=refusal)
    verdict = quick(builder.problem)
    if verdict is None and not best and builder.spec.has_wishes:
        verdict = best_effort(builder.problem)
    return _result(builder, verdict, 0.0)


async def search(result: PlacementResult, solver: Runner, seconds: float) -> PlacementResult:
    """Settle an undecided result, if the solver can in that time. It needs the snapshot no more."""
    if not (result.undecided and (builder := result.builder)):
        return result
    verdict = await solver.solve(builder.problem, seconds, builder.spec.tenant)
    if isinstance(verdict, OutOfTime) and (builder.spec.has_wishes or builder.problem.wishes):
        verdict = best_effort(builder.problem) or verdict  # Every worker may have been busy.
    return _result(builder, verdict, seconds)


def _counted(snapshot: Snapshot, spec: RequestSpec) -> Counted:
    spreads = (rule for rule in spec.constraints if rule.type == "spread")
    values = snapshot.table.labels.values
    return {rule: [str(values(rule.by)[code]) for code in snapshot.counted(spec, rule).tolist()] for rule in spreads}


def _result(builder: ProblemBuilder, verdict: Verdict | None, seconds: float) -> PlacementResult:
    if isinstance(verdict, Solved):
        counted = dict(zip(builder.spec.constraints, builder.counted, strict=True))
        return PlacementResult(builder.grants(verdict), None, builder, counted)
    refusal = builder.no_room(verdict) if isinstance(verdict, Impossible) else builder.undecided(seconds)
    return PlacementResult((), refusal, builder)
