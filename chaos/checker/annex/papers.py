"""Config documents, readings and learned profiles: what each may have been at any time, and what was read of them."""

import bisect
from collections import defaultdict
from collections.abc import Iterator, Sequence

from chaos.checker.evidence import Document, is_whole_list, target
from chaos.checker.inventory import Register
from chaos.checker.verdict import Kind, Violation, violation
from chaos.history import Operation

KINDS = "tenants", "policies", "profiles", "probes"
SITE = ""


class Config:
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


def check(operations: Sequence[Operation], config: Config) -> Iterator[Violation]:
    for read in operations:
        if read.method == "GET" and (kind := target(read).collection) in KINDS and is_whole_list(read):
            yield from _check_list(read, kind, config)
    yield from _check_runs([each for each in operations if target(each).action == "usage"])


def _check_list(read: Operation, kind: str, config: Config) -> Iterator[Violation]:
    views, registers = {view["name"]: view for view in read.reply["items"]}, config.documents[kind]
    for name in sorted(registers.keys() | views.keys()):
        view, possible = views.get(name), registers[name].during(read.invoked, read.completed)
        if not (any(each and _says(view, each) for each in possible) if view else None in possible):
            fault = "is not as the edits before left it" if view else "is gone, though nobody deleted it"
            summary = f"{name} among the {kind} {fault}"
            yield violation(
                Kind.STALE_READ if view else Kind.LOST, summary, *config.last_edit(name, read.invoked), read
            )


def _says(view: object, written: object) -> bool:
    """A view may have more fields than were written."""
    if isinstance(written, dict) and isinstance(view, dict):
        return all(_says(view.get(field), value) for field, value in written.items())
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
                Kind.LOST, f"a profile has {runs} of the {least} runs that it took", reports[least - 1], read
            )
        elif runs > (most := bisect.bisect(starts, read.completed)):
            yield violation(Kind.DOUBLED, f"a profile counts {runs} runs, but {most} were reported", read)
