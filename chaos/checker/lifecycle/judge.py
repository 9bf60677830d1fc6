"""The lifecycle checks' entry point, with the checks on lost hosts and on progress.

A host that kept sending heartbeats to every replica is never lost. In a healed cluster that nobody disturbs, all that
is due happens: waiters start, leases end, work leaves.

The workload asks the same question to know when it may stop looking. One survey takes several calls, and so proves
nothing. What is overdue in every survey for long enough is a violation.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from chaos.checker.evidence import (
    NEVER,
    Document,
    Judgement,
    Violation,
    ViolationKind,
    gather,
    is_heartbeat,
    is_lifecycle,
    is_stream,
    target,
    violation,
)
from chaos.checker.inventory import InventoryModel, matches
from chaos.checker.lifecycle import calendar, config_model, events
from chaos.checker.lifecycle.config_model import SITE, bar_of, quota_of
from chaos.checker.lifecycle.evictions import check_evictions
from chaos.checker.lifecycle.guarantees import Guarantees
from chaos.checker.lifecycle.histories import demand_of, histories_of
from chaos.checker.lifecycle.jobs import check_jobs
from chaos.checker.lifecycle.order import check_order
from chaos.checker.lifecycle.requests import check_bookings, check_changes, check_expiries
from chaos.checker.placements import Lives, trace
from chaos.checker.reads import check_replies
from chaos.history import AUDIT, SECOND, Operation, PhaseName

_PROBATION = 660 * SECOND  # The longest that a host stays lost after a silence, and a minute.


def check_hosts(operations: Sequence[Operation]) -> Iterator[Violation]:
    beats: dict[str, list[Operation]] = defaultdict(list)
    for beat in sorted(filter(is_heartbeat, operations), key=lambda each: each.invoked):
        beats[target(beat).name].append(beat)
    for host, sent in beats.items():
        # Half a grace is left for a heartbeat's way, and for the ticks in which its owner counts time.
        longest = sent[0].body["grace"] * SECOND / 2
        times = [*(each.invoked for each in sent), float("inf")]
        silences = [(one + longest, other) for one, other in itertools.pairwise(times) if other - one > longest]
        for sign in _signs_of_loss(host, operations):
            if not any(start < sign.completed and sign.invoked < end + _PROBATION for start, end in silences):
                last = [each for each in sent if each.invoked < sign.invoked][-1:]
                summary = f"{host} was taken for lost, though its heartbeats never stopped"
                yield violation(ViolationKind.WRONGLY_LOST_HOST, summary, *last, sign)
                break


def _signs_of_loss(host: str, operations: Sequence[Operation]) -> Iterator[Operation]:
    """Its next heartbeat brings it back before most reads, but the event stream tells of every change."""
    edited = any(target(each).name == host and target(each).action in ("drain", "uncordon") for each in operations)
    for read in (each for each in operations if each.method == "GET" and each.status == 200):
        if is_stream(read):
            if not edited and any((each["kind"], each.get("name")) == ("host", host) for each in read.reply["events"]):
                yield read
        elif target(read).collection in ("hosts", "state"):
            views = read.reply.get("items") or read.reply.get("hosts", ())
            if any((view["name"], view["state"]) == (host, "lost") for view in views):
                yield read


_LONG_ENOUGH, _LEAST_SURVEYS = 40 * SECOND, 10


class Overdue(NamedTuple):
    kind: ViolationKind
    summary: str


class FinalState:
    """The latest of each list. Of its hosts, the `silent` ones send no more heartbeats."""

    def __init__(self, silent: Collection[str]) -> None:
        self._silent = silent
        self._lists: dict[str, list[Document]] = {}
        self._readings: dict[str, Document] = {}

    def take(self, read: Operation) -> None:
        if read.method != "GET" or read.status != 200:
            return
        if (collection := target(read).collection) == "state":
            self._lists["state"] = read.reply["hosts"]
            self._readings = {SITE: read.reply["site"]} | {
                each["name"]: each["metrics"] for each in read.reply["hosts"]
            }
        elif "items" in read.reply:
            self._lists[collection] = read.reply["items"]

    @property
    def requests(self) -> list[Document]:
        """Those of the lifecycle workload that are placed or waiting."""
        return [each for each in self._lifecycle("requests") if "ended_at" not in each]

    def overdue(self) -> list[Overdue]:
        return [*self._of_requests(), *self._of_hosts(), *self._of_counters()]

    def _lifecycle(self, collection: str) -> list[Document]:
        return list(filter(is_lifecycle, self._lists.get(collection, ())))

    def _of_requests(self) -> Iterator[Overdue]:
        states = {host["name"]: host["state"] for host in self._lifecycle("state")}
        for view in self.requests:
            id, member = view["id"], view["members"][0]
            if view["state"] == "pending":
                if view.get("wait", "forever") != "forever":
                    yield Overdue(ViolationKind.OVERDUE, f"{id} waits for longer than it asked to")
                elif view.get("code") == "dependency":
                    if not any(each["id"] in view["after"] for each in self.requests):
                        yield Overdue(ViolationKind.LOST_WAKE_UP, f"{id} waits for a request that has ended or gone")
                elif any(demand_of(member)[0] in each.get("guarantee", ()) for each in self._lists["tenants"]):
                    yield from self._under_guarantees(view)
                elif self._within_quota(view) and self._fits(view, member["count"], evicting="unit" not in view):
                    yield Overdue(ViolationKind.LOST_WAKE_UP, f"{id} stays pending, though it fits")
                continue
            if limit := next((name for name in ("ttl", "max_runtime") if name in view), None):
                yield Overdue(ViolationKind.OVERDUE, f"{id} outlives its {limit}")
            if view.get("preemptible") and any(
                self._is_kept(view, each["host"], "active") for each in view["instances"]
            ):
                yield Overdue(ViolationKind.OVERDUE, f"{id} stays on a host that a reservation has taken")
            if "phases" in member and member["resources"]["slot"] > member["phases"][-1]["resources"]["slot"]:
                yield Overdue(ViolationKind.OVERDUE, f"{id} keeps the room of a phase that has ended")
            leaves = ("lost", "draining") if "unit" in view else ("lost",) if view.get("reschedule") else ()
            stranded = sum(states[each["host"]] in leaves for each in view["instances"])
            if stranded and self._fits(view, stranded, evicting=False):
                yield Overdue(
                    ViolationKind.OVERDUE, f"{id} stays on a host that it should leave, though it fits elsewhere"
                )

    def _under_guarantees(self, view: Document) -> Iterator[Overdue]:
        """For a waiter. On one host, work that can be evicted always holds what a tenant lacks of its guarantee."""
        tenant, (resource, size) = view["tenant"], demand_of(view["members"][0])
        terms = next((each for each in self._lists["tenants"] if each["name"] == tenant), {})
        if _held(self.requests)[tenant, resource] + size <= terms.get("guarantee", {}).get(resource, 0):
            summary = f"{view['id']} stays pending, though it is within its tenant's guarantee"
            yield Overdue(ViolationKind.BROKEN_GUARANTEE, summary)
        elif view.get("preemptible") and self._fits(view, 1, evicting=False):
            yield Overdue(ViolationKind.LOST_WAKE_UP, f"{view['id']} stays pending, though it fits")

    def _of_hosts(self) -> Iterator[Overdue]:
        for host in self._lifecycle("state"):
            if host["name"] in self._silent and host["grace"] and host["state"] != "lost":
                yield Overdue(ViolationKind.OVERDUE, f"{host['name']} is silent, and is not taken for lost")
        for probe in self._lists.get("probes", ()):
            if probe["status"]["state"] != "ok" and not probe["tcp"]["address"].partition(":")[0].endswith(".invalid"):
                yield Overdue(ViolationKind.OVERDUE, f"the probe {probe['name']} does not run")

    def _of_counters(self) -> Iterator[Overdue]:
        held = _held(self.requests)
        for child in (each for each in self._lists.get("tenants", ()) if "parent" in each):
            held.update({(child["parent"], kind): n for (name, kind), n in held.items() if name == child["name"]})
        for view in (*self._lifecycle("state"), *self._lifecycle("pools"), *self._lists.get("tenants", ())):
            for resource, used in view["used"].items():
                if used != (due := held[view["name"], resource]):
                    summary = f"{resource} of {view['name']} counts {used} as used, but its requests hold {due}"
                    yield Overdue(ViolationKind.LEAK if used > due else ViolationKind.LOST, summary)

    def _within_quota(self, view: Document) -> bool:
        member, tenant = view["members"][0], view["tenant"]
        described = {each["name"]: each for each in self._lists["tenants"]}
        quota = quota_of(described.get(tenant), described.get)
        if not quota:
            return True
        # A waiter of its tenant that is not below it may have reserved the quota.
        ahead = (each for each in self.requests if each["tenant"] == tenant and each["state"] == "pending")
        rivals = [each["members"][0] for each in ahead if each.get("priority", 0) >= view.get("priority", 0)]
        sizes = [each["count"] * each["resources"]["slot"] for each in rivals]
        wanted = max([member["count"] * member["resources"]["slot"], *(n for n in sizes if n <= quota.get("slot", 0))])
        return bool(_held(self.requests)[tenant, "slot"] + wanted <= quota.get("slot", NEVER))

    def _fits(self, view: Document, count: int, *, evicting: bool) -> bool:
        """So many more of its instances, in room that no other waiter has reserved."""
        member, priority = view["members"][0], view.get("priority", 0)
        reserved = {host for each in self.requests if each is not view for host in each.get("reserved", ())}
        staying = [
            each
            for each in self.requests
            if not (evicting and each.get("preemptible") and each.get("priority", 0) < priority)
        ]
        held, rules = _held(staying), view.get("constraints", ())
        for resource, amount in member.get("shared", {}).items():
            free = (pool["capacity"][resource] - held[pool["name"], resource] for pool in self._lifecycle("pools"))
            if reserved or max(free) < count * amount:
                return False
        mates = [each for each in staying if each is view or (_groups(each) & _groups(view))]
        taken = {host for each in mates for host, _ in _hosted_instances(each)} if rules else set()
        for host in self._lifecycle("state"):
            name = host["name"]
            allowed = matches(member.get("where"), host["labels"] | {"host": name}) and self._is_allowed(view, name)
            if allowed and host["state"] == "ready" and name not in reserved | taken:
                resource, size = demand_of(member)
                room = int((host["capacity"].get(resource, 0) - held[name, resource]) // size)
                count -= min(room, 1) if rules else room
        return count <= 0

    def _is_kept(self, view: Document, host: str, *states: str) -> bool:
        reservations = (each for each in self._lists.get("reservations", ()) if each["state"] in states)
        return any(calendar.excludes(each, view["tenant"], host) for each in reservations)

    def _is_allowed(self, view: Document, host: str) -> bool:
        if self._is_kept(view, host, "upcoming", "active"):
            return False
        bars = filter(None, (bar_of(policy, view["tenant"], host) for policy in self._lists["policies"]))
        return all(bar.reading and self._readings[bar.reading[0]].get(bar.reading[1]) == 1 for bar in bars)


def _groups(view: Document) -> set[str]:
    return {f"{view['tenant']} {rule['group']}" for rule in view.get("constraints", ()) if "group" in rule}


def _hosted_instances(view: Document) -> Iterator[tuple[str, Document]]:
    yield from ((instance["host"], instance) for instance in view["instances"])
    yield from ((move["target"], move) for move in view.get("moves", ()))


def _held(requests: list[Document]) -> Counter[tuple[str, str]]:
    """By host, pool or tenant, and resource."""
    held = Counter[tuple[str, str]]()
    for view in requests:
        member = view["members"][0]
        ((kind, size),) = member["resources"].items()
        held[view["tenant"], kind] += size * len(view["instances"])
        for resource, amount in member.get("shared", {}).items():
            held[view["tenant"], resource] += amount * len(view["instances"])
        for host, _ in _hosted_instances(view):
            held[host, kind] += size
        for _, resource, pool in {
            (each["index"], *item) for _, each in _hosted_instances(view) for item in each.get("pools", {}).items()
        }:
            held[pool, resource] += member["shared"][resource]  # Once, if both places of a move have it.
    return held


def check_overdue(operations: Sequence[Operation], phases: dict[PhaseName, int]) -> Judgement:
    start, end = phases.get("settling", NEVER), phases.get("listing", NEVER)
    beats = list(filter(is_heartbeat, operations))
    survey = FinalState(
        {target(each).name for each in beats} - {target(each).name for each in beats if each.invoked > start}
    )
    since: dict[Overdue, list[Operation]] = {}
    for read in (each for each in operations if start < each.invoked < end):
        survey.take(read)
        if read.method == "GET" and read.status == 200 and target(read).collection == "requests":  # A survey's last.
            since = {each: [*since.get(each, ()), read] for each in survey.overdue()}
    judgement = Judgement()
    for overdue, reads in since.items():
        span = reads[-1].invoked - reads[0].completed
        if span >= _LONG_ENOUGH and len(reads) >= _LEAST_SURVEYS:
            summary = f"for {span / SECOND:.0f} s after healing, {overdue.summary}"
            judgement.violations.append(violation(overdue.kind, summary, reads[0], reads[-1]))
        else:
            judgement.doubts.append(f"at the last look, {overdue.summary}")
    return judgement


def check(operations: Sequence[Operation], plain: Lives, phases: dict[PhaseName, int], first_jump: float) -> Judgement:
    """The event stream also tells of the `plain` requests."""
    evidence, inventory, config = gather(operations), InventoryModel(operations), config_model.ConfigModel(operations)
    lives = trace(evidence, fixed=False)
    histories, unsettled = histories_of(lives, evidence, first_jump), check_overdue(operations, phases)
    guarantees = Guarantees(histories, lives.phantoms, config)
    streams = [each for each in operations if is_stream(each) and each.status == 200]
    found = [
        *lives.violations,
        *check_changes(histories, operations, inventory),
        *check_jobs(histories, operations),
        *check_expiries(histories),
        *check_evictions(histories, lives.phantoms, config, guarantees),
        *guarantees.check_lending(inventory),
        *check_order(histories, lives.phantoms, inventory),
        *calendar.check_calendar(histories, config),
        *check_bookings(histories, lives.phantoms, operations, inventory, config),
        *config_model.check_policies(histories, operations, config),
        *config_model.check_config(operations, config),
        *check_hosts(operations),
        *events.check(streams, [*plain.placements, *lives.placements], to_the_end="done" in phases),
        *_check_audits(operations),
        *check_replies([each for each in operations if not calendar.is_declined(each)], lifecycle=True),
        *unsettled.violations,
    ]
    return Judgement(found, unsettled.doubts)


def _check_audits(operations: Sequence[Operation]) -> Iterator[Violation]:
    for operation in operations:
        if operation.method == AUDIT and operation.status == 200 and (found := operation.reply["differences"]):
            yield violation(
                ViolationKind.FAILED_AUDIT, f"an audit found {len(found)}, the first in {found[0]}", operation
            )
