"""The schema of a probe and of its sources. Light to import."""

import ipaddress
import re
from typing import Any
from urllib.parse import urlsplit

from ringyard.api.decoding import Body
from ringyard.api.fields import DurationOrNone, Name, Refused
from scheduler.model.amounts import parse_duration
from scheduler.model.errors import Invalid
from scheduler.model.names import check_name, check_text, shown

RECORD_TYPES = ("A", "AAAA", "CNAME", "MX", "NS", "PTR", "SOA", "SRV", "TXT")
MAX_AGE_SECONDS = 600.0

_TEXT_CHARS, _QUERY_CHARS = 2000, 4000
_LONGEST_AGE_SECONDS = 3650 * 86_400
_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_DOMAIN = re.compile(r"(?=.{1,254}$)[\w-]{1,63}(\.[\w-]{1,63})*\.?", re.ASCII)


class ProbeStruct(Body, omit_defaults=True):
    def check(self, field: str) -> None:
        for name in self.__struct_fields__:
            if isinstance(text := getattr(self, name), str):
                if not text.strip():
                    raise Invalid(f"{field}.{name}: is empty")
                if name == "query":
                    check_text(re.sub(r"[\t\r\n]", " ", text), f"{field}.{name}", _QUERY_CHARS)
                elif name != "url":  # It may hold a password, which no message may repeat.
                    check_text(text, f"{field}.{name}", _TEXT_CHARS)


class Secret(ProbeStruct, kw_only=True):
    """Where a secret is, never the secret."""

    env: str | None = None
    file: str | None = None

    def check(self, field: str) -> None:
        super().check(field)
        if (self.env is None) == (self.file is None):
            raise Invalid(f"{field}: give one of `env` and `file`")
        if self.env is not None and not _VARIABLE.fullmatch(self.env):
            raise Invalid(f"{field}.env: give the name of an environment variable, without a $")
        if self.file is not None and (self.file.startswith("/") or ".." in self.file.split("/")):
            raise Invalid(f"{field}.file: give a path inside the folder that --secrets-dir names, without `..`")


class Web(ProbeStruct, kw_only=True):
    url: str
    token: Secret | Refused | None = None
    user: str | None = None
    password: Secret | Refused | None = None

    def check(self, field: str) -> None:
        for name, secret in (("token", self.token), ("password", self.password)):
            if isinstance(secret, str):
                raise Invalid(f"{field}.{name}: secrets are given by reference: {{env: VARIABLE}} or {{file: NAME}}")
            if secret:
                secret.check(f"{field}.{name}")
        super().check(field)
        _check_url(self.url, f"{field}.url", may_have_query=isinstance(self, Http))
        if self.token and self.user:
            raise Invalid(f"{field}: give `token`, or `user` and `password`, but not both")
        if self.password and not self.user:
            raise Invalid(f"{field}.user: a password needs a user")
        if self.user and ":" in self.user:
            raise Invalid(f"{field}.user: cannot hold a colon")


class Http(Web, kw_only=True):
    status: int | None = None
    contains: str | None = None
    field: str | None = None

    def check(self, field: str) -> None:
        super().check(field)
        if self.status is not None and not 200 <= self.status <= 599:
            raise Invalid(f"{field}.status: {shown(self.status)} is not between 200 and 599")


class Prometheus(Web, kw_only=True):
    query: str
    host_from: str | None = None


class InfluxDb(Web, kw_only=True):
    database: str
    query: str
    host_from: str | None = None
    max_age: float | str | None = None
    """An older value counts as none. By default, 10m more than the query looks back from `now()`."""

    def check(self, field: str) -> None:
        super().check(field)
        if self.max_age is not None:
            self.max_age = seconds_between(self.max_age, f"{field}.max_age", MAX_AGE_SECONDS, 1, _LONGEST_AGE_SECONDS)


class ClickHouse(Web, kw_only=True):
    database: str | None = None
    query: str
    host_from: str | None = None


class Zabbix(Web, kw_only=True):
    key: str
    host: str | None = None
    """As Zabbix names it. Without one, each host that has the item gets a reading."""
    max_age: float | str = MAX_AGE_SECONDS

    def check(self, field: str) -> None:
        super().check(field)
        if not self.token:
            raise Invalid(f"{field}.token: Zabbix needs an API token")
        self.max_age = seconds_between(self.max_age, f"{field}.max_age", MAX_AGE_SECONDS, 1, 86_400)


class Tcp(ProbeStruct, kw_only=True):
    address: str

    def check(self, field: str) -> None:
        super().check(field)
        host, port = split_address(self.address)
        if not port or not (_is_ip(host) or _DOMAIN.fullmatch(host)):
            raise Invalid(f"{field}.address: {shown(self.address)} is not HOST:PORT, such as db.example.org:5432")


class Dns(ProbeStruct, kw_only=True):
    name: str
    type: str = "A"
    server: str | None = None
    expect: str | None = None

    def check(self, field: str) -> None:
        super().check(field)
        self.type = self.type.upper()
        if not _DOMAIN.fullmatch(self.name):
            raise Invalid(f"{field}.name: {shown(self.name)} is not a domain name in ASCII")
        if self.type not in RECORD_TYPES:
            raise Invalid(f"{field}.type: {shown(self.type)} is not one of {', '.join(RECORD_TYPES)}")
        if self.server is not None and not _is_ip(split_address(self.server)[0]):
            raise Invalid(f"{field}.server: {shown(self.server)} is not an IP address, with or without a port")


def split_address(address: str) -> tuple[str, int | None]:
    """`HOST:PORT`, `[IPV6]:PORT` or a host alone. With a port that is none, it is all the host."""
    match = re.fullmatch(r"(?:\[(.+)\]|([^:]+)):([0-9]{1,5})", address)
    return (match[1] or match[2], int(match[3])) if match and 0 < int(match[3]) < 2**16 else (address, None)


def _is_ip(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return True


def seconds_between(value: object, field: str, default: float, least: float, most: float) -> float:
    seconds = default if value is None else parse_duration(value, field)
    if not least <= seconds <= most:
        raise Invalid(f"{field}: must be between {least:g} and {most:g} seconds")
    return seconds


def _check_url(url: str, field: str, may_have_query: bool) -> None:
    try:
        parts = urlsplit(url)
        is_url = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        is_url = False
    if not is_url or len(url) > _TEXT_CHARS or not url.isprintable() or " " in url:
        raise Invalid(f"{field}: must be an http:// or https:// URL of up to {_TEXT_CHARS} characters, with no spaces")
    if "@" in parts.netloc:
        raise Invalid(f"{field}: the URL cannot hold a user or a password; use `user` and `password`")
    if not may_have_query and ("?" in url or "#" in url):
        raise Invalid(f"{field}: give the service's address alone, with no ? or #")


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
    def source(self) -> ProbeStruct:
        return next(source for kind in SOURCES if isinstance(source := getattr(self, kind), ProbeStruct))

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
