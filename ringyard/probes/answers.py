"""What every source's answer comes to: one number, or one for each host."""

import math
from collections.abc import Iterable

from scheduler.names import shown

MOST_HOSTS = 20_000

Answer = float | dict[str, float]


class ProbeFailed(Exception):
    """Its text is shown as the probe's error."""


def number(value: object, what: str = "the value") -> float:
    """Services send numbers as text too: Prometheus and Zabbix always, ClickHouse those of 64 bits."""
    if (found := _finite(value)) is None:
        raise ProbeFailed(f"{what} is {'null' if value is None else 'not a finite number'}")
    return found


def answer_from(rows: Iterable[tuple[object, object]], host_from: str | None) -> Answer:
    """Each row is a host and a value. A host without a finite value has no reading, and the others keep theirs."""
    listed = list(rows)
    if not listed:
        raise ProbeFailed("the query found nothing")
    if host_from is None:
        if len(listed) > 1:
            raise ProbeFailed(f"the query found {len(listed)} values; make it find one, or give `host_from`")
        return number(listed[0][1])
    if len(listed) > MOST_HOSTS:
        raise ProbeFailed(f"the query found {len(listed)} values; the limit is {MOST_HOSTS}")
    by_host: dict[str, float | None] = {}
    for host, value in listed:
        if host in (None, ""):
            continue
        if str(host) in by_host:
            raise ProbeFailed(f"the query found several values for the host {shown(host)}; make it find one")
        by_host[str(host)] = _finite(value)
    if not by_host:
        raise ProbeFailed(f"nothing that the query found has a {shown(host_from)} to name its host")
    if not (values := {host: value for host, value in by_host.items() if value is not None}):
        raise ProbeFailed("no host's value is a finite number")
    return values


def _finite(value: object) -> float | None:
    try:
        found = float(value) if isinstance(value, str | int | float) else math.nan
    except (ValueError, OverflowError):
        return None
    return found if math.isfinite(found) else None
