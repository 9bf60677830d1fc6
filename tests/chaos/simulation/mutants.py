"""Ways to break the product on purpose. Each takes pytest's `monkeypatch`, and removes one whole protection.

`python -m tests.chaos.simulation.mutants [COUNT [--aimed] [NAME...]]` prints the seeds that catch each of them.
"""

import asyncio
import itertools
import sys
from typing import NamedTuple

import pytest
from msgspec import structs

from chaos.simulation.run import simulate
from chaos.workload.lifecycle import catalog
from coordinator import calls
from coordinator.commit import lifecycle
from coordinator.events.service import Events
from coordinator.history.service import History
from coordinator.jobs import dependencies, progress
from coordinator.leader.quotas import Tickets
from coordinator.leader.timers import Timers
from coordinator.moves.failure_detector import FailureDetector
from coordinator.policy.chain import Chain
from coordinator.queue import passes, preemption
from coordinator.queue.forecast import FreedHosts
from coordinator.queue.waiters import WaitingRoom
from coordinator.queue_signals import Entered
from coordinator.request_edits import Scaling, TermEdits
from coordinator.routing.owner import HostOwner
from coordinator.routing.router import Router
from ring import codec, journal
from ring.clock import ClockRecord
from ring.errors import RingMoved, Unreachable
from ring.membership import RING
from ring.store import ANY_VERSION, Check, Committed, Conflict, Create, Delete, Put, Unknown
from ring.writer import Writer
from scheduler.model import booking
from scheduler.model.edits import Terms, with_count, with_terms
from scheduler.model.hosts import HostRecord, Usage
from scheduler.model.records import REQUESTS, RULES, TOMBSTONE, USAGE, Claim, Entry, Reservation, live_request
from scheduler.model.tenants import TenantTree
from scheduler.placement import fit
from scheduler.placement.accounts import Accounts
from scheduler.placement.guarantees import Exposure, exposure
from scheduler.placement.policy_result import PolicyResult
from scheduler.plan import validate
from scheduler.shard.draft import Draft
from scheduler.shard.shard import Shard


def _rewrite_ops(patch, rewrite):
    commit = Writer.commit
    patch.setattr(
        Writer, "commit", lambda self, epoch, ops, entry=None: commit(self, epoch, [*map(rewrite, ops)], entry)
    )


def no_version_check(patch):
    """A host's counters are written whatever their version. Holds, the epoch and the fence stay."""

    def blindly(op):
        guarded = isinstance(op, Put | Delete) and op.path.startswith(USAGE)
        return structs.replace(op, version=ANY_VERSION) if guarded else op

    _rewrite_ops(patch, blindly)


def no_fence_on_refusals(patch):
    """Both guards go: a shard answers from memory, and a dry run makes no trip to the store to look at its id.

    A real send keeps that look, without which a repeat would be refused for another reason than the missing fence.
    """
    standing = Router._standing

    async def survey_from_memory(self, inquiry):
        await self._holds.wait_for_present(only_freeing=True)
        mine = self._shard.slice
        if not self._shard.ready or mine.ring.epoch != inquiry.epoch:
            raise RingMoved(f"ring {inquiry.epoch} is no longer current")
        if mine.stale or mine.settlements:
            await self._shard.barrier()  # It knows that its copy is out of date, which is not the fault in question.
        return calls.Survey([fit.tally(mine.table, member) for member in inquiry.spec.members])

    async def standing_unless_dry(self, call):
        if not call.dry_run:
            return await standing(self, call)
        call.claim = Claim(sweep=sys.maxsize)
        return None

    patch.setattr(HostOwner, "_survey", survey_from_memory)
    patch.setattr(Router, "_standing", standing_unless_dry)


def unknown_taken_as_failed(patch):
    """All three guards go: the fence is not advanced, writes do not move it, and the hosts are not read again."""

    async def commit(self, epoch, ops, entry=None):
        tail = [] if entry is None else [journal.append(epoch, entry)]
        outcome = await self._store.commit([Check(self._fence, ANY_VERSION), Check(RING, epoch), *ops, *tail])
        if isinstance(outcome, Unknown):
            raise Unreachable("the write failed")
        if not isinstance(outcome, Conflict):
            return outcome
        if 2 <= outcome.index < 2 + len(ops):
            return Conflict(outcome.index - 2)
        self._membership.mark_stale()
        raise RingMoved(f"ring {epoch} is no longer current")

    abandon = Shard._abandon

    def abandon_and_trust_memory(self, draft, jobs, failed=(), error=None):
        if isinstance(error, Unreachable):
            self.slice.stale -= draft.before.keys()
            for row in draft.rows:
                row.stale = False
        abandon(self, draft, jobs, failed, error)

    patch.setattr(Writer, "commit", commit)
    patch.setattr(Shard, "_abandon", abandon_and_trust_memory)


def no_tombstone(patch):
    """A release deletes the request's node, and writes nothing for an absent id."""

    def deleting(op):
        if not (isinstance(op, Put | Create) and op.path.startswith(REQUESTS) and op.data == TOMBSTONE):
            return op
        return Delete(op.path, op.version) if isinstance(op, Put) else Check(RULES, ANY_VERSION)

    _rewrite_ops(patch, deleting)


def gang_in_two_parts(patch):
    """The request and its first host are committed, and a moment later its other hosts."""
    commit = Writer.commit

    async def commit_twice(self, epoch, ops, entry=None):
        later = [op for op in ops if isinstance(op, Put) and op.path.startswith(USAGE)][1:]
        if not (later and len(codec.decode(entry, Entry).placed) == 1):
            return await commit(self, epoch, ops, entry)
        outcome = await commit(self, epoch, [op for op in ops if op not in later], entry)
        if not isinstance(outcome, Committed):
            return outcome
        await asyncio.sleep(0.3)
        return await commit(self, epoch, later, entry) and outcome

    patch.setattr(Writer, "commit", commit_twice)


def tickets_are_not_counted(patch):
    """A quota is judged by the use that the leader last saw, so rivals are not kept apart until their commits."""
    patch.setattr(Tickets, "_issue", lambda _self, ticket, *_: ticket)


def ticket_ends_on_time_alone(patch):
    """A ticket is dropped after a while, whether or not the leader has seen what became of its claim."""
    issue = Tickets._issue

    def issue_briefly(self, ticket, *rest):
        asyncio.get_running_loop().call_later(0.02, self.give_back, ticket)
        return issue(self, ticket, *rest)

    patch.setattr(Tickets, "_issue", issue_briefly)


def batch_is_not_validated(patch):
    """A plan on held hosts is booked as the leader's snapshot had it, whether or not it still fits."""
    apply = Draft.apply

    def trusting(self, plan, *more, **options):
        with pytest.MonkeyPatch.context() as unchecked:
            if "rows" in options:
                unchecked.setattr(booking, "_within", lambda *_: True)
            apply(self, plan, *more, **options)

    patch.setattr(Draft, "apply", trusting)


def release_wakes_nobody(patch):
    """Room that comes free on a host wakes no waiter."""
    patch.setattr(FreedHosts, "add", lambda *_: None)


def eviction_ignores_priority(patch):
    """Any preemptible request may be evicted for any waiter."""
    fewest = passes.choose_victims

    def any_victims(snapshot, shares, waiter, *rest):
        spec = waiter.spec if waiter.spec.preemptible else structs.replace(waiter.spec, priority=1_000)
        return fewest(snapshot, shares, structs.replace(waiter, spec=spec), *rest)

    patch.setattr(passes, "choose_victims", any_victims)


def renewal_is_not_written(patch):
    """A renewal is acknowledged, and the lease runs on from its placement."""
    patch.setattr(lifecycle, "_renewed", lambda record: record)


def takeover_forgets_timers(patch):
    """After a change of the ring, the timers that were set are dropped and not started again."""
    patch.setattr(Timers, "restart", lambda self: self._heap.clear())


def release_forgets_the_target(patch):
    """A request that goes in mid-move credits only its sources."""
    patch.setattr(validate, "unbook", lambda hosts, spec, grants: booking.unbook(hosts, spec, _sources(spec, grants)))


def _sources(spec, debits):
    """A request's debits are its grants, and then its moves' targets."""
    counts = itertools.accumulate(grant.count for grant in debits)
    return tuple(grant for grant, count in zip(debits, counts, strict=True) if count <= spec.instances)


def growth_is_not_checked(patch):
    """A resize is booked whether or not it fits."""

    def rebook(hosts, old, new, **_):
        usages = {name: hosts[name].usage for name in (*old.hosts, *new.hosts)}
        for record, sign in (old, -1), (new, 1):
            for grant in record.debits:
                member = record.spec.members[grant.member]
                usages[grant.host] = booking.added(usages[grant.host], member, grant, sign, False)
        return usages

    patch.setattr(validate, "rebook", rebook)
    patch.setattr("coordinator.resizes.rebook", rebook)


def outage_counts_as_silence(patch):
    """An owner that can hear its hosts again takes their grace to have run out meanwhile."""
    restart = FailureDetector.restart

    def run_out(self, graces, now):
        restart(self, graces, now - max(graces.values(), default=0))

    patch.setattr(FailureDetector, "restart", run_out)


def queue_ignores_policies(patch):
    """What a gate or a filter holds back goes to the queue, which takes no notice of either."""

    async def evaluate(self, *_, **__):
        return PolicyResult(config=self.in_force.config)

    patch.setattr(Chain, "evaluate", evaluate)


def stream_resumes_at_the_tail(patch):
    """A reader that comes from another replica gets only what this one has in memory."""
    read = Events._read

    def skip(self, position):
        return read(self, max(position, self._follower.tail.start) if self._follower.tail else position)

    patch.setattr(Events, "_read", skip)


def exclusive_use_is_not_booked(patch):
    """An exclusive instance takes an empty host, but nothing records that it has it to itself."""
    patch.setattr(booking, "Usage", lambda *counters: structs.replace(Usage(*counters), exclusive=0))


def history_resumes_at_the_tail(patch):
    """A new coordinator records from the journal's end, and not from where the last one stopped."""
    resume = History._resume

    async def at_the_tail(self, progress):
        resumed = await resume(self, progress)
        return resumed if self._recorded else structs.replace(resumed, position=await journal.head(self._context.store))

    patch.setattr(History, "_resume", at_the_tail)


def leader_ignores_the_calendar(patch):
    """Shards keep work off reserved hosts, but the leader does not, and no commit checks that."""
    patch.setattr("coordinator.leader.state.calendar_in", lambda *_: None)
    patch.setattr(validate, "check_calendar", lambda *_: None)


def window_evicts_nothing(patch):
    """Preemptible work stays on a host when a reservation starts."""
    patch.setattr("coordinator.calendar.controller.evicting_window", lambda *_: None)


def any_end_counts_as_success(patch):
    """A request goes on once its dependency has ended or gone, whatever became of that."""

    def with_outcomes(record, seen, now):
        over = {key.partition("+")[2] for key, other in seen.items() if other is None or other.ended_at}
        left = tuple(each for each in record.awaited if each[0] not in over)
        return dependencies.awaiting(record, left) if record.state == "pending" and left != record.awaited else record

    patch.setattr(dependencies, "with_outcomes", with_outcomes)


def rank_fails_alone(patch):
    """The other ranks of its gang are neither stopped nor started again."""
    patch.setattr(progress, "_after_failures", lambda record, _failures: record)


def queue_ignores_priority(patch):
    """Waiters are queued as if all had the same priority."""
    add = WaitingRoom.add
    patch.setattr(
        WaitingRoom,
        "add",
        lambda self, each: add(self, structs.replace(each, spec=structs.replace(each.spec, priority=0))),
    )


def reservations_bind_nobody(patch):
    """Whatever fits may take the room that the first waiter is waiting for."""
    patch.setattr(Reservation, "binds", lambda *_: False)


def guaranteed_room_is_given_away(patch):
    """Work that is not preemptible may take room that is guaranteed to another tenant."""
    patch.setattr(Accounts, "_unclaimed", lambda *_: None)


def guarantee_does_not_protect(patch):
    """A higher priority evicts the work of a tenant that is within its guarantee."""
    patch.setattr(preemption, "exposure", lambda *args: max(exposure(*args), Exposure.BY_PRIORITY))


def guarantee_is_not_reclaimed(patch):
    """A request within its tenant's guarantee evicts only what its priority allows."""
    patch.setattr(preemption, "exposure", lambda *args: min(exposure(*args), Exposure.BY_PRIORITY))


def min_runtime_is_ignored(patch):
    """Work may be evicted as soon as it has started."""
    build = TenantTree.__init__

    def without_min_runtimes(self, tenants):
        build(self, {name: structs.replace(each, min_runtime=0.0) for name, each in tenants.items()})

    patch.setattr(TenantTree, "__init__", without_min_runtimes)


def clock_step_counts_as_time(patch):
    """What a step forward skips counts towards every lease and every limit."""
    stepped = ClockRecord.stepped
    patch.setattr(ClockRecord, "stepped", lambda *args: structs.replace(stepped(*args), gaps=()))


def journal_is_not_kept_for_the_history(patch):
    """The journal is trimmed as usual while the history's database is down."""
    patch.setattr(History, "needed_from", lambda _self: None)


def edit_is_not_written(patch):
    """A new priority or time limit is acknowledged, and the old one stays."""
    write = TermEdits.change

    async def change(self, key, uid, terms):
        return with_terms(await write(self, key, uid, Terms()), terms)

    patch.setattr(TermEdits, "change", change)


def scaling_is_not_written(patch):
    """A lower count is acknowledged, and the instances stay."""
    scale = Scaling._scale

    async def only_upwards(self, call):
        node, _ = await self._context.look_up(call.key)
        record = live_request(node)
        if record and record.grants and record.uid == call.uid and call.count < record.spec.instances:
            return Entered(with_count(record, 0, call.count))
        return await scale(self, call)

    patch.setattr(Scaling, "_scale", only_upwards)


def gpu_cordon_is_not_written(patch):
    """A device's cordon is acknowledged, and it takes new work all the same."""
    patch.setattr(HostRecord, "with_gpus", lambda self, *_: self)


class Aim(NamedTuple):
    """What exposes a mutant soonest, and the violation that it must cause."""

    faults: list[str]
    lifecycle: tuple[str, ...] = ()
    kind: str | None = None
    request: dict | None = None
    """What the lifecycle workload submits every time, where its own draws are too rarely of that kind."""

    def simulate(self, seed):
        with pytest.MonkeyPatch.context() as patch:
            if self.request:
                patch.setattr(catalog, "draw_request", lambda *_: self.request)
            return simulate(seed, self.faults, self.lifecycle)


_GANG = {"count": 2, "resources": {"slot": 1}, "run": {"command": ["true"], "gang": True, "stop_timeout": 0}}
MUTANTS = {
    no_version_check: Aim(["break-links"]),
    no_fence_on_refusals: Aim(["replace"]),
    unknown_taken_as_failed: Aim(["lose-reply"]),
    no_tombstone: Aim(["break-links", "delay"]),
    gang_in_two_parts: Aim(["kill"]),
    tickets_are_not_counted: Aim(["lose-reply"], ("quotas", "resizes"), "over-quota"),
    ticket_ends_on_time_alone: Aim(["lose-reply"], ("quotas", "resizes"), "over-quota"),
    batch_is_not_validated: Aim(["delay"], kind="overbooked"),
    exclusive_use_is_not_booked: Aim(["lose-reply"], kind="overbooked"),
    gpu_cordon_is_not_written: Aim(["lose-reply"], kind="broken-constraint"),
    release_wakes_nobody: Aim(["lose-reply"], ("queue",), "lost-wake-up"),
    eviction_ignores_priority: Aim(["lose-reply"], ("queue", "preemption"), "wrongly-evicted"),
    renewal_is_not_written: Aim(["lose-reply"], ("leases",), "ended-early"),
    takeover_forgets_timers: Aim(["kill"], ("leases",), "overdue"),
    release_forgets_the_target: Aim(["lose-reply"], ("moves",), "failed-audit"),
    growth_is_not_checked: Aim(["lose-reply"], ("resizes",), "overbooked"),
    outage_counts_as_silence: Aim(["kill", "lose-reply"], ("heartbeats", "events"), "wrongly-lost-host"),
    queue_ignores_policies: Aim(["lose-reply"], ("queue", "policies"), "broken-policy"),
    history_resumes_at_the_tail: Aim(["kill"], ("history",), "wrong-history"),
    leader_ignores_the_calendar: Aim(["lose-reply"], ("queue", "calendar"), "broken-reservation"),
    window_evicts_nothing: Aim(["lose-reply"], ("preemption", "calendar"), "overdue"),
    any_end_counts_as_success: Aim(["lose-reply"], ("jobs",), "broken-constraint"),
    rank_fails_alone: Aim(["lose-reply"], ("jobs",), "partial", _GANG),
    queue_ignores_priority: Aim(["lose-reply"], ("order",), "out-of-order"),
    reservations_bind_nobody: Aim(["lose-reply"], ("order",), "out-of-order"),
    guaranteed_room_is_given_away: Aim(["lose-reply"], ("guarantees",), "broken-guarantee"),
    guarantee_does_not_protect: Aim(["lose-reply"], ("guarantees",), "wrongly-evicted"),
    guarantee_is_not_reclaimed: Aim(["lose-reply"], ("guarantees",), "broken-guarantee"),
    min_runtime_is_ignored: Aim(["lose-reply"], ("guarantees",), "wrongly-evicted"),
    edit_is_not_written: Aim(["lose-reply"], ("edits",), "lost"),
    scaling_is_not_written: Aim(["lose-reply"], ("scaling",), "lost"),
    clock_step_counts_as_time: Aim(["jump-clocks"], ("leases", "queue"), "ended-early"),
    journal_is_not_kept_for_the_history: Aim(["history-outage"], ("history",), "wrong-history"),
    stream_resumes_at_the_tail: Aim(["kill"], ("events",), "broken-stream"),
}
QUICK = [*(each for each, aim in MUTANTS.items() if not aim.lifecycle), growth_is_not_checked, renewal_is_not_written]
MOST_SEEDS = 200
"""The bound that docs/internals/simulation.md states."""


def catches(mutant, seeds, *, aimed):
    """Each seed whose history has the violation that is due, with all its kinds of violation."""
    aim = MUTANTS[mutant]
    for seed in seeds:
        with pytest.MonkeyPatch.context() as patch:
            mutant(patch)
            run = aim.simulate(seed) if aimed else simulate(seed)
        kinds = sorted({violation.kind.value for violation in run.judgement.violations})
        if aim.kind in kinds or (kinds and aim.kind is None):
            yield seed, kinds


def assert_caught(mutant):
    """By a seed that the unbroken product passes."""
    seed, _ = next(catches(mutant, range(1, MOST_SEEDS + 1), aimed=True), (None, None))
    assert seed, f"none of {MOST_SEEDS} seeds caught it"
    run = MUTANTS[mutant].simulate(seed)
    assert run.passed, run.cause


if __name__ == "__main__":
    count, *words = sys.argv[1:] or ["200"]
    named = [mutant for mutant in MUTANTS if mutant.__name__ in words]
    for mutant in named or MUTANTS:
        for seed, kinds in catches(mutant, range(1, int(count) + 1), aimed="--aimed" in words):
            print(f"{mutant.__name__}: seed {seed}: {', '.join(kinds)}", flush=True)
