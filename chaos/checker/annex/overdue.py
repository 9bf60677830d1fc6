"""In a healed cluster that nobody disturbs, all that is due comes about: waiters start, leases end, work leaves.

The workload asks the same question to know when it may stop looking. One survey takes several calls, and so proves
nothing. What is overdue in every survey for long enough is a violation.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from chaos.checker.annex.papers import SITE
from chaos.checker.annex.policies import bar_of
from chaos.checker.evidence import NEVER, Document, is_heartbeat, target
from chaos.checker.halves import is_annex
from chaos.checker.inventory import matches
from chaos.checker.verdict import Judgement, Kind, violation
from chaos.history import SECOND, Operation, PhaseName

_LONG_ENOUGH, _LEAST_SURVEYS = 40 * SECOND, 10


class Overdue(NamedTuple):
    kind: Kind
    summary: str


class Survey:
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
        """Those of the annex that are placed or waiting."""
        return [each for each in self._annex("requests") if "ended_at" not in each]

    def overdue(self) -> list[Overdue]:
        return [*self._of_requests(), *self._of_hosts(), *self._of_counters()]

    def _annex(self, collection: str) -> list[Document]:
        return list(filter(is_annex, self._lists.get(collection, ())))

    def _of_requests(self) -> Iterator[Overdue]:
        states = {host["name"]: host["state"] for host in self._annex("state")}
        for view in self.requests:
            id, member = view["id"], view["members"][0]
            if view["state"] == "pending":
                if view.get("wait", "forever") != "forever":
                    yield Overdue(Kind.OVERDUE, f"{id} waits for longer than it asked to")
                elif self._within_quota(view) and self._fits(view, member["count"], evicting="unit" not in view):
                    yield Overdue(Kind.LOST_WAKE_UP, f"{id} stays pending, though it fits")
                continue
            if limit := next((name for name in ("ttl", "max_runtime") if name in view), None):
                yield Overdue(Kind.OVERDUE, f"{id} outlives its {limit}")
            if "phases" in member and member["resources"]["slot"] > member["phases"][-1]["resources"]["slot"]:
                yield Overdue(Kind.OVERDUE, f"{id} keeps the room of a phase that has ended")
            leaves = ("lost", "draining") if "unit" in view else ("lost",) if view.get("reschedule") else ()
            stranded = sum(states[each["host"]] in leaves for each in view["instances"])
            if stranded and self._fits(view, stranded, evicting=False):
                yield Overdue(Kind.OVERDUE, f"{id} stays on a host that it should leave, though it fits elsewhere")

    def _of_hosts(self) -> Iterator[Overdue]:
        for host in self._annex("state"):
            if host["name"] in self._silent and host["grace"] and host["state"] != "lost":
                yield Overdue(Kind.OVERDUE, f"{host['name']} is silent, and is not taken for lost")
        for probe in self._lists.get("probes", ()):
            if probe["status"]["state"] != "ok" and not probe["tcp"]["address"].partition(":")[0].endswith(".invalid"):
                yield Overdue(Kind.OVERDUE, f"the probe {probe['name']} does not run")

    def _of_counters(self) -> Iterator[Overdue]:
        held = _held(self.requests)
        for view in (*self._annex("state"), *self._annex("pools"), *self._lists.get("tenants", ())):
            for resource, used in view["used"].items():
                if used != (due := held[view["name"], resource]):
                    summary = f"{resource} of {view['name']} counts {used} as used, but its requests hold {due}"
                    yield Overdue(Kind.LEAK if used > due else Kind.LOST, summary)

    def _within_quota(self, view: Document) -> bool:
        member, tenant = view["members"][0], view["tenant"]
        quota: Document = next((each["quota"] for each in self._lists["tenants"] if each["name"] == tenant), {})
        wanted = member["count"] * member["resources"]["slot"]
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
            free = (pool["capacity"][resource] - held[pool["name"], resource] for pool in self._annex("pools"))
            if reserved or max(free) < count * amount:
                return False
        mates = [each for each in staying if each is view or (_groups(each) & _groups(view))]
        taken = {host for each in mates for host, _ in _seats(each)} if rules else set()
        for host in self._annex("state"):
            name = host["name"]
            allowed = matches(member.get("where"), host["labels"] | {"host": name}) and self._is_allowed(view, name)
            if allowed and host["state"] == "ready" and name not in reserved | taken:
                room = (host["capacity"]["slot"] - held[name, "slot"]) // member["resources"]["slot"]
                count -= min(room, 1) if rules else room
        return count <= 0

    def _is_allowed(self, view: Document, host: str) -> bool:
        bars = filter(None, (bar_of(policy, view["tenant"], host) for policy in self._lists["policies"]))
        return all(bar.reading and self._readings[bar.reading[0]].get(bar.reading[1]) == 1 for bar in bars)


def _groups(view: Document) -> set[str]:
    return {f"{view['tenant']} {rule['group']}" for rule in view.get("constraints", ()) if "group" in rule}


def _seats(view: Document) -> Iterator[tuple[str, Document]]:
    yield from ((instance["host"], instance) for instance in view["instances"])
    yield from ((move["target"], move) for move in view.get("moves", ()))


def _held(requests: list[Document]) -> Counter[tuple[str, str]]:
    """By host, pool or tenant, and resource."""
    held = Counter[tuple[str, str]]()
    for view in requests:
        member = view["members"][0]
        held[view["tenant"], "slot"] += member["resources"]["slot"] * len(view["instances"])
        for resource, amount in member.get("shared", {}).items():
            held[view["tenant"], resource] += amount * len(view["instances"])
        for host, seat in _seats(view):
            held[host, "slot"] += member["resources"]["slot"]
            for resource, pool in seat.get("pools", {}).items():
                held[pool, resource] += member["shared"][resource]
    return held


def check(operations: Sequence[Operation], phases: dict[PhaseName, int]) -> Judgement:
    start, end = phases.get("settling", NEVER), phases.get("listing", NEVER)
    beats = list(filter(is_heartbeat, operations))
    survey = Survey(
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
