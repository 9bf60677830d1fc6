"""Run every check, and decide whether finding nothing means anything."""

import itertools
from collections.abc import Iterator, Sequence

from chaos.checker import growth, lifecycle, reads, recorded, refusals, safety
from chaos.checker.evidence import (
    NEVER,
    Judgement,
    Violation,
    ViolationKind,
    gather,
    is_dry_run,
    is_whole_list,
    split,
    target,
)
from chaos.checker.inventory import InventoryModel
from chaos.checker.placements import Lives, moments, trace
from chaos.history import CLOCK_JUMP, UNPLANNED_EXIT, Fault, Finding, History, Operation

_MOST_FALSE_REFUSALS = 100  # One leak can make every later refusal false, and each proof takes a search.
_NEED_ALL_RULES = (
    ViolationKind.BROKEN_GUARANTEE,
    ViolationKind.FALSE_REFUSAL,
    ViolationKind.LOST_WAKE_UP,
    ViolationKind.NO_PROGRESS,
    ViolationKind.OUT_OF_ORDER,
    ViolationKind.OVERDUE,
    ViolationKind.UNEXPECTED_REPLY,
    ViolationKind.WRONGLY_EVICTED,
)
"""What a user's own config can rightly cause, since the checker knows only the workload's."""


def check(history: History, *, least_placements: int = 10) -> Judgement:
    if history.damage:  # A missing operation could explain any anomaly, or be one.
        return Judgement(doubts=[f"the history is incomplete: {history.damage}"])
    operations, phases = history.all(Operation), history.phases()
    try:
        calls = [each for each in operations if not recorded.is_history_read(each)]
        plain, others = split(calls)
        lives = trace(gather(plain))
        first_jump = min((each.started for each in history.all(Fault) if each.kind == CLOCK_JUMP), default=NEVER)
        of_lifecycle = lifecycle.check(others, lives, phases, first_jump)
        found = [*_violations(plain, lives), *of_lifecycle.violations]
        if history_reads := [*filter(recorded.is_history_read, operations)]:
            found += recorded.check(history_reads, calls)
        if "healed" in phases:
            found += reads.check_progress(operations, phases["healed"], phases.get("stalled"))
        doubts = [*_doubts(history, lives, least_placements), *of_lifecycle.doubts]
    except (KeyError, TypeError, AttributeError, IndexError, ValueError) as error:
        return Judgement(doubts=[f"a call or reply has a shape that the checker does not know ({error!r})"])
    found += (Violation(ViolationKind(each.kind), each.summary, (), each.at) for each in history.all(Finding))
    found += growth.check(history)
    if (rules := history.settings.get("other_rules")) and (unsure := [v for v in found if v.kind in _NEED_ALL_RULES]):
        doubts.append(f"the cluster's own config ({rules}) may explain {len(unsure)} findings: {unsure[0].summary}")
        found = [each for each in found if each.kind not in _NEED_ALL_RULES]
    return Judgement(sorted(found, key=lambda each: each.at), doubts)


def _violations(operations: Sequence[Operation], lives: Lives) -> Iterator[Violation]:
    inventory = InventoryModel(operations)
    yield from lives.violations
    yield from safety.check_each(lives.placements, inventory)
    yield from safety.check_together(lives.placements, inventory)
    for dry in (each for each in operations if is_dry_run(each) and each.status == 200):
        yield from safety.check_instances(dry.body, dry.reply["instances"], dry, dry.invoked, inventory)
    for moment in moments(filter(reads.is_reading, operations), lives, inventory):
        yield from reads.check_reading(moment)
    refused = moments(filter(refusals.is_refusal, operations), lives, inventory)
    false_refusals = (each for moment in refused for each in refusals.check_refusal(moment, lives.placements))
    yield from itertools.islice(false_refusals, _MOST_FALSE_REFUSALS)
    yield from reads.check_replies(operations, lifecycle=False)


def _doubts(history: History, lives: Lives, least_placements: int) -> Iterator[str]:
    phases = history.phases()
    if "done" not in phases:
        yield "the run did not reach its end, so its final state is not known"
    else:
        last_reads = [each for each in history.all(Operation) if each.invoked > phases.get("empty", phases["done"])]
        listed = {target(each).collection for each in last_reads if each.method == "GET" and is_whole_list(each)}
        if not listed >= {"requests", "hosts"}:
            yield "the final lists of requests and hosts are missing or incomplete"
    placed = sum(each.sure_from < phases.get("healed", NEVER) for each in lives.placements)
    if placed < least_placements:
        yield f"only {placed} requests were placed before healing; it takes {least_placements} to pass"
    felt, wanted = sum(fault.took_effect for fault in history.all(Fault)), history.settings.get("min_faults", 1)
    if not felt:
        yield "no fault took effect"
    elif felt < wanted:
        yield f"only {felt} of the {wanted} faults that were asked for took effect"
    for fault in history.all(Fault):
        if fault.healed and not fault.recovered:
            yield f"the cluster was not seen to recover from {fault.kind}"
    yield from (fault.detail for fault in history.all(Fault) if fault.kind == UNPLANNED_EXIT)
