"""Decide where one request goes. This is the only place that orders the stages, from the cheapest to the dearest:

1. the kernel, which works on whole columns;
2. counting, which may prove a refusal;
3. the solver's quick stages, on the hosts that are offered;
4. its search, in another process.

Invariant: `no_room` and `never_fits` are proofs, and a wish never causes a refusal.
"""

from collections.abc import Sequence

from msgspec import Struct

from coordinator.market import Market
from coordinator.solver.problem import Impossible, OutOfTime, Runner, Solved, Verdict
from coordinator.solver.stages import make_do, quick
from coordinator.verdicts import counted_refusal
from scheduler import fit, kernel
from scheduler.errors import GroupConflict, NoRoom, Refusal, Undecided
from scheduler.fit import NO_NEEDS, Needs, Tally
from scheduler.needs import Surroundings
from scheduler.offers import Offer, make_offer
from scheduler.placement.snapshot import UNSCREENED, Snapshot
from scheduler.plan.plan import Counted
from scheduler.requests import Grant, RequestSpec
from scheduler.screening import Screening, Sieve
from scheduler.serving import with_serving
from scheduler.table import HostTable


class PlacementResult(Struct, frozen=True):
    """Grants, or a refusal, or a problem for the solver. On a shard's snapshot it may be none of them: a kick."""

    grants: tuple[Grant, ...] = ()
    refusal: Refusal | None = None
    """With `undecided`, a `search` may settle it."""
    market: Market | None = None
    counted: Counted = {}

    @property
    def undecided(self) -> bool:
        return isinstance(self.refusal, Undecided)


_KICK = PlacementResult()


def place(
    snapshot: Snapshot,
    spec: RequestSpec,
    screening: Screening = UNSCREENED,
    bars: Needs = NO_NEEDS,
    sieve: Sieve | None = None,
) -> PlacementResult:
    """Takes a few milliseconds at most. A shard gives the `sieve`, since it has its hosts' readings."""
    table = snapshot.table
    if sieve is None and not screening.empty:
        sieve = Sieve(table, screening)
    if not snapshot.whole or (spec.plain and (len(spec.members) == 1 or not screening.ranks)):
        if grants := kernel.plan(table, spec, None if bars is NO_NEEDS else bars.passing, sieve):
            return PlacementResult(grants)
        if not snapshot.whole:
            return _KICK
        if refusal := counted_refusal(spec, tallies(table, spec, bars, sieve)):
            return PlacementResult(refusal=refusal)
    try:
        around = snapshot.surroundings(spec, screening)
    except GroupConflict as conflict:
        return PlacementResult(refusal=NoRoom(conflict.detail, reasons={}))
    return place_on_offers(spec, around, [make_offer(table, spec, around, None, bars, sieve)])


def tallies(table: HostTable, spec: RequestSpec, bars: Needs, sieve: Sieve | None) -> list[Tally]:
    """For each member on its own, how many instances fit these hosts, and why the others take none."""
    masks = (with_serving(bars, table, spec.tenant, member) for member in spec.members)
    masks = (sieve.needs(at, mask) if sieve else mask for at, mask in enumerate(masks))
    return [fit.tally(table, member, mask) for member, mask in zip(spec.members, masks, strict=True)]


def place_on_offers(
    spec: RequestSpec, around: Surroundings, offers: Sequence[Offer], *, best: bool = False
) -> PlacementResult:
    """With `best`, a placement that may not meet the wishes as well as another is left to a `search`."""
    return solve_quickly(Market(spec, around, offers), best=best)


def solve_quickly(market: Market, *, best: bool = False) -> PlacementResult:
    if refusal := counted_refusal(market.spec, market.tallies):
        return PlacementResult(refusal=refusal)
    verdict = quick(market.problem)
    if verdict is None and not best and market.spec.has_wishes:
        verdict = make_do(market.problem)
    return _result(market, verdict, 0.0)


async def search(result: PlacementResult, solver: Runner, seconds: float) -> PlacementResult:
    """Settle an undecided result, if the solver can in that time. It needs the snapshot no more."""
    if not (result.undecided and (market := result.market)):
        return result
    verdict = await solver.solve(market.problem, seconds)
    if isinstance(verdict, OutOfTime) and (market.spec.has_wishes or market.problem.wishes):
        verdict = make_do(market.problem) or verdict  # Every worker may have been busy.
    return _result(market, verdict, seconds)


def _result(market: Market, verdict: Verdict | None, seconds: float) -> PlacementResult:
    if isinstance(verdict, Solved):
        counted = dict(zip(market.spec.constraints, market.counted, strict=True))
        return PlacementResult(market.grants(verdict), None, market, counted)
    refusal = market.no_room(verdict) if isinstance(verdict, Impossible) else market.undecided(seconds)
    return PlacementResult((), refusal, market)
