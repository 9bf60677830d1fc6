"""A probe: one source, the reading that it feeds, and its pace. Light to import."""

import re
from typing import Any

from ringyard.api.decoding import Body
from ringyard.api.fields import DurationOrNone, Name
from ringyard.probes.sources import ClickHouse, Dns, Http, InfluxDb, Part, Prometheus, Tcp, Zabbix, seconds_between
from scheduler.errors import Invalid
from scheduler.names import check_name, shown

KIND = "probe"
SOURCES = ("http", "tcp", "dns", "prometheus", "influxdb", "zabbix", "clickhouse")

_EVERY_SECONDS, _TIMEOUT_SECONDS = 10.0, 5.0
_RUNS_PER_TTL = 3
_READING = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,62}")


class _Sources(Body, kw_only=True):
    http: Http | None = None
    tcp: Tcp | None = None
    dns: Dns | None = None
    prometheus: Prometheus | None = None
    influxdb: InfluxDb | None = None
    zabbix: Zabbix | None = None
    clickhouse: ClickHouse | None = None


class ProbeBody(_Sources, kw_only=True):
    """It has exactly one source."""

    name: Name | None = None
    reading: str | None = None
    host: Name | None = None
    every: DurationOrNone = None
    timeout: DurationOrNone = None
    ttl: DurationOrNone = None
    status: Any = None
    """Replies have it. It is ignored here, so that one can be sent back."""


class Probe(_Sources, kw_only=True, omit_defaults=True):
    reading: str
    host: str | None = None
    every: float
    timeout: float
    ttl: float

    @property
    def source(self) -> Part:
        return next(source for kind in SOURCES if isinstance(source := getattr(self, kind), Part))

    @property
    def per_host(self) -> bool:
        """Whether the answer says which hosts it is about."""
        return not self.zabbix.host if self.zabbix else bool(getattr(self.source, "host_from", None))


def probe_from(name: str, body: ProbeBody) -> Probe:
    if body.name not in (None, name):
        raise Invalid(f"name: the body says {shown(body.name)}, but the path says {name}")
    given = {kind: source for kind in SOURCES if (source := getattr(body, kind)) is not None}
    if len(given) != 1:
        raise Invalid(f"a probe has exactly one of {', '.join(SOURCES)}; this one has {' and '.join(given) or 'none'}")
    for kind, source in given.items():
        source.check(kind)
    reading = re.sub(r"\W", "_", name) if body.reading is None else body.reading
    if not _READING.fullmatch(reading):
        raise Invalid(f"reading: {shown(reading)} must be 1 to 63 of A-Z a-z 0-9 _, and not start with a digit")
    every = seconds_between(body.every, "every", _EVERY_SECONDS, 0.1, 3600)
    timeout = seconds_between(body.timeout, "timeout", _TIMEOUT_SECONDS, 0.01, 60)
    ttl = seconds_between(body.ttl, "ttl", round(_RUNS_PER_TTL * every + timeout, 3), every, 86_400)
    host = None if body.host is None else check_name(body.host, "host")
    probe = Probe(reading=reading, host=host, every=every, timeout=timeout, ttl=ttl, **given)
    if host and probe.per_host:
        raise Invalid("host: the answer to this query already says which hosts it is about")
    return probe
