"""The checker's model of config documents and readings, and the check that policies bind.

An acknowledged policy binds every later placement and move. Only the workload's rules are understood.
"""

import bisect
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime, timedelta
from itertools import islice
from typing import NamedTuple

from chaos.checker.evidence import Document, Violation, ViolationKind, is_dry_run, is_whole_list, target, violation
from chaos.checker.inventory import Register
from chaos.checker.lifecycle.histories import RequestHistory
from chaos.history import Operation

KINDS = "tenants", "policies", "profiles", "probes", "reservations"
SITE = ""


class ConfigModel:
    """What each config document, reading and learned profile may have been at any time, and what was read of it."""

    def __init__(self, operations: Sequence[Operation]) -> None:
        self.documents: dict[str, dict[str, Register[Document | None]]] = {
            kind: defaultdict(lambda: Register(None)) for kind in KINDS
        }
        self.readings: dict[tuple[str, str], Register[float | None]] = defaultdict(lambda: Register(None))
        """By host, or `SITE`, and name. Any of them may also have gone missing."""
        self.edits: dict[str, list[Operation]] = defaultdict(list)
        """The acknowledged ones, by the name of the document or the reading."""
        self.described: dict[str, float] = {}
        """By tenant, a moment just after it was first described."""
        for operation in operations:
            if operation.method in ("PUT", "DELETE") and (operation.in_doubt or operation.status in (200, 201, 204)):
                self._apply(operation)

    def last_edit(self, name: str, moment: float) -> list[Operation]:
        return [each for each in self.edits[name] if each.completed < moment][-1:]

    def _apply(self, operation: Operation) -> None:
        named, names = target(operation), []
        if named.collection == "metrics":
            for name, value in operation.body["values"].items():
                self.readings[named.action, name].write(value, operation)
                names.append(name)
        elif named.collection in KINDS and not named.action:
            self.documents[named.collection][named.name].write(operation.body, operation)
            names.append(named.name)
        for name in () if operation.in_doubt else names:
            self.edits[name].append(operation)
            if named.collection == "tenants":
                self.described.setdefault(name, operation.completed + 0.5)


def quota_of(tenant: Document | None, described: Callable[[str], Document | None]) -> Document:
    """The workload gives a tenant one quota: its own, that of a class of all its hosts, or that of its parent."""
    if not tenant:
        return {}
    terms = (tenant, *tenant.get("classes", ()), described(tenant["parent"]) if "parent" in tenant else None)
    return next((each["quota"] for each in terms if each and each.get("quota")), {})


def check_config(operations: Sequence[Operation], config: ConfigModel) -> Iterator[Violation]:
    for read in operations:
        if read.method == "GET" and (kind := target(read).collection) in KINDS and is_whole_list(read):
            yield from _check_list(read, kind, config)
    yield from _check_runs([each for each in operations if target(each).action == "usage"])


def _check_list(read: Operation, kind: str, config: ConfigModel) -> Iterator[Violation]:
    views, registers = {view["name"]: view for view in read.reply["items"]}, config.documents[kind]
    for name in sorted(registers.keys() | views.keys()):
        view, possible = views.get(name), registers[name].during(read.invoked, read.completed)
        if not (any(each and _says(view, each) for each in possible) if view else None in possible):
            fault = "is not as the edits before left it" if view else "is gone, though nobody deleted it"
            summary = f"{name} among the {kind} {fault}"
            yield violation(
                ViolationKind.STALE_READ if view else ViolationKind.LOST,
                summary,
                *config.last_edit(name, read.invoked),
                read,
            )


def _says(view: object, written: object) -> bool:
    """A view may have more fields than were written."""
    if isinstance(written, dict) and isinstance(view, dict):
        return all(_says(view.get(field), value) for field, value in written.items())
    if isinstance(view, str) and isinstance(written, str) and written.endswith("+00:00"):  # Kept in milliseconds.
        return abs(datetime.fromisoformat(view) - datetime.fromisoformat(written)) < timedelta(milliseconds=1)
    if isinstance(written, list) and isinstance(view, list):
        return len(view) == len(written) and all(map(_says, view, written))
    return view == written


def _check_runs(calls: Sequence[Operation]) -> Iterator[Violation]:
    """A profile counts each run that was reported to it, and once."""
    sent: dict[str, int] = {}
    taken: dict[str, Operation] = {}
    for call in calls:
        if call.method == "POST":
            sent.setdefault(call.body["run"], call.invoked)
            if call.status == 204:
                taken.setdefault(call.body["run"], call)
    starts, reports = sorted(sent.values()), list(taken.values())
    for read in (each for each in calls if each.method == "GET" and not each.in_doubt):
        runs = read.reply["runs"] if read.status == 200 else 0
        least = bisect.bisect(reports, read.invoked, key=lambda report: report.completed)
        if runs < least:
            yield violation(
                ViolationKind.LOST, f"a profile has {runs} of the {least} runs that it took", reports[least - 1], read
            )
        elif runs > (most := bisect.bisect(starts, read.completed)):
            yield violation(ViolationKind.DOUBLED, f"a profile counts {runs} runs, but {most} were reported", read)


_NEEDS_READING = re.compile(r"(site|host\.metrics)\.(\w+) == 1")


class Bar(NamedTuple):
    """It keeps a request off a host: always, or unless this reading of that host or of the site is 1."""

    reading: tuple[str, str] | None


def bar_of(policy: Document, tenant: str, host: str) -> Bar | None:
    rule = policy.get("gate") or policy["filter"]
    if policy["when"] != f"request.tenant == '{tenant}'":
        return None
    if match := _NEEDS_READING.fullmatch(rule):
        return Bar((SITE if match[1] == "site" else host, match[2]))
    return Bar(None) if rule == f"host.name != '{host}'" else None


def check_policies(
    histories: Sequence[RequestHistory], operations: Sequence[Operation], config: ConfigModel
) -> Iterator[Violation]:
    for history in histories:
        for look, hosts, since in history.arrivals():
            yield from islice(
                _check_hosts(history.request, sorted(hosts), look.call, history.life.start, since, config), 1
            )
    for dry in (each for each in operations if is_dry_run(each) and each.status == 200):
        hosts_offered = [instance["host"] for instance in dry.reply["instances"]]
        yield from islice(_check_hosts(dry.body, hosts_offered, dry, dry.invoked, dry.invoked, config), 1)


def _check_hosts(
    request: Document, hosts: list[str], shown_by: Operation, sent: float, since: float, config: ConfigModel
) -> Iterator[Violation]:
    """It got them after `since`. Readings are in no transaction, so only those from before it was `sent` bind."""
    until = shown_by.completed
    for name, register in config.documents["policies"].items():
        policies = register.during(since, until)
        for host in hosts if all(policies) else ():
            bars = (bar_of(each, request["tenant"], host) for each in policies if each)
            if all(bar and not _may_lift(bar, config, sent, until) for bar in bars):
                summary = f"{request['id']} was put on {host}, which the policy {name} ruled out"
                yield violation(ViolationKind.BROKEN_POLICY, summary, *config.last_edit(name, since), shown_by)


def _may_lift(bar: Bar, config: ConfigModel, start: float, end: float) -> bool:
    return bar.reading is not None and 1 in config.readings[bar.reading].during(start, end)
