"""An acknowledged policy binds every later placement and move. Only the workload's rules are understood."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from chaos.checker.annex.courses import Course
from chaos.checker.annex.papers import SITE, Config
from chaos.checker.evidence import Document, is_dry_run
from chaos.checker.verdict import Kind, Violation, violation
from chaos.history import Operation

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


def check(courses: Sequence[Course], operations: Sequence[Operation], config: Config) -> Iterator[Violation]:
    for course in courses:
        for look, hosts, since in course.arrivals():
            yield from islice(
                _check_hosts(course.request, sorted(hosts), look.call, course.life.start, since, config), 1
            )
    for dry in (each for each in operations if is_dry_run(each) and each.status == 200):
        hosts_offered = [instance["host"] for instance in dry.reply["instances"]]
        yield from islice(_check_hosts(dry.body, hosts_offered, dry, dry.invoked, dry.invoked, config), 1)


def _check_hosts(
    request: Document, hosts: list[str], shown_by: Operation, sent: float, since: float, config: Config
) -> Iterator[Violation]:
    """It got them after `since`. Readings are in no transaction, so only those from before it was `sent` bind."""
    until = shown_by.completed
    for name, register in config.documents["policies"].items():
        policies = register.during(since, until)
        for host in hosts if all(policies) else ():
            bars = (bar_of(each, request["tenant"], host) for each in policies if each)
            if all(bar and not _may_lift(bar, config, sent, until) for bar in bars):
                summary = f"{request['id']} was put on {host}, which the policy {name} ruled out"
                yield violation(Kind.BROKEN_POLICY, summary, *config.last_edit(name, since), shown_by)


def _may_lift(bar: Bar, config: Config, start: float, end: float) -> bool:
    return bar.reading is not None and 1 in config.readings[bar.reading].during(start, end)
