"""One run of a probe, for each kind of source.

A probe that only checks for an answer gives the seconds that it took. Any failure becomes one short line that holds no
secret.
"""

import asyncio
import contextlib
import math
import os
import re
import time
import uuid
from collections.abc import Awaitable, Callable
from datetime import datetime
from typing import Any, Generic, TypeVar

import aiohttp
import dns.asyncresolver
import dns.exception
import dns.resolver
import msgspec
from msgspec import Struct

from ringyard.probes import schema
from ringyard.probes.schema import (
    MAX_AGE_SECONDS,
    ClickHouse,
    Dns,
    Http,
    InfluxDb,
    Probe,
    Prometheus,
    Tcp,
    Zabbix,
    split_address,
)
from ringyard.probes.transport import (
    MOST_HOSTS,
    Answer,
    HttpCaller,
    HttpReply,
    ProbeCredentials,
    ProbeFailed,
    Secrets,
    addresses_of,
    answer_from,
    below,
    number,
)
from scheduler.model.names import shown

_DNS_TRIES = 3


async def ask_http(source: Http, caller: HttpCaller) -> float:
    started = time.monotonic()
    needs_body = source.contains is not None or source.field is not None
    reply = await caller.call("GET", source.url, caller.credentials.headers(), read=needs_body)
    if not (reply.status == source.status if source.status else 200 <= reply.status < 300):
        hint = "; redirects are not followed" if 300 <= reply.status < 400 else ""
        raise ProbeFailed(f"the status is {reply.status}, not {source.status or '2xx'}{hint}")
    if source.contains is not None and source.contains.encode() not in reply.body:
        raise ProbeFailed(f"the answer does not contain {shown(source.contains)}")
    return _since(started) if source.field is None else _field(reply.body, source.field)


async def ask_tcp(source: Tcp, _caller: HttpCaller) -> float:
    started = time.monotonic()
    host, port = split_address(source.address)
    refusals = []
    for _family, address in await addresses_of(host):
        try:
            transport, _ = await asyncio.get_running_loop().create_connection(asyncio.Protocol, address, port or 0)
        except OSError as error:
            refusals.append(error)
        else:
            transport.close()
            return _since(started)
    raise refusals[0]


async def ask_dns(source: Dns, caller: HttpCaller) -> float:
    started = time.monotonic()
    try:
        resolver = dns.asyncresolver.Resolver(configure=source.server is None)
        if source.server is not None:
            address, port = split_address(source.server)
            resolver.port, resolver.nameservers = port or 53, [address]
        resolver.timeout = caller.seconds / _DNS_TRIES  # One lost datagram is no outage.
        records = await resolver.resolve(source.name, source.type, lifetime=caller.seconds, search=False)
    except dns.resolver.NXDOMAIN:
        raise ProbeFailed(f"the name {source.name} does not exist") from None
    except dns.resolver.NoAnswer:
        raise ProbeFailed(f"the name {source.name} has no {source.type} record") from None
    except dns.exception.Timeout:
        raise TimeoutError from None
    except dns.exception.DNSException as error:
        raise ProbeFailed(str(error)) from None
    found = sorted(record.to_text() for record in records)
    if source.expect is not None and _plain(source.expect) not in map(_plain, found):
        raise ProbeFailed(f"the answer is {', '.join(found)}, not {source.expect}")
    return _since(started)


def _plain(record: str) -> str:
    return record.strip('"').removesuffix(".").lower()


def _since(started: float) -> float:
    return round(time.monotonic() - started, 6)


def _field(body: bytes, path: str) -> float:
    try:
        value: Any = msgspec.json.decode(body.removeprefix(b"\xef\xbb\xbf"))
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        raise ProbeFailed("the answer is not JSON") from None
    steps = [] if path == "." else [path] if isinstance(value, dict) and path in value else path.split(".")
    for step in steps:
        try:
            value = value[int(step)] if isinstance(value, list) else value[step]
        except (LookupError, TypeError, ValueError):
            raise ProbeFailed(f"the answer has no field {shown(path)}") from None
    return number(value, f"the field {shown(path)}")


_LOOK_BACK = re.compile(r"now\(\s*\)\s*-\s*((?:[0-9]+(?:ns|ms|[uµsmhdw]))+)", re.IGNORECASE)
_WHOLE_UNITS = re.compile(r"([0-9]+)([smhdw])(?!s)")
_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 7 * 86_400}
_SETTING_REFUSED = re.compile(rb"Code: (164|452)\b.*(max_execution_time|timeout_overflow_mode)")
"""To a user with `readonly=1`, or with a constraint on that setting."""
_KILL_SECONDS = 0.5


class _Sample(Struct):
    metric: dict[str, str]
    value: tuple[float, str] | None = None  # A native histogram has none.


class _PrometheusData(Struct, rename="camel"):
    result_type: str
    result: msgspec.Raw


class _PrometheusReply(Struct):
    status: str
    error: str = ""
    data: _PrometheusData | None = None
    warnings: list[str] | None = None
    is_partial: bool = msgspec.field(default=False, name="isPartial")  # VictoriaMetrics says it so.


async def ask_prometheus(source: Prometheus, caller: HttpCaller) -> Answer:
    asked = {"query": source.query, "timeout": f"{caller.seconds:g}"}
    reply = await caller.call("GET", below(source.url, "/api/v1/query"), caller.credentials.headers(), params=asked)
    said = reply.parsed(_PrometheusReply, "Prometheus")
    if said.status != "success" or said.data is None:
        raise ProbeFailed(f"Prometheus answered {reply.status}: {said.error}")
    if said.warnings or said.is_partial:  # As when one of several stores did not answer, and a sum is too low.
        raise ProbeFailed(f"the answer may be incomplete: {'; '.join(said.warnings or ['it is marked as partial'])}")
    kind, result, label = said.data.result_type, said.data.result, source.host_from
    if kind == "scalar":
        return answer_from([(None, msgspec.json.decode(result, type=tuple[float, str])[1])], label)
    if kind != "vector":
        raise ProbeFailed(f"the query gives a {kind}; it must give an instant vector or a scalar")

    def host(sample: _Sample) -> str:
        name = sample.metric.get(label or "", "")
        return split_address(name)[0] if label == "instance" else name

    samples = msgspec.json.decode(result, type=list[_Sample])
    return answer_from(((host(each), each.value[1] if each.value else None) for each in samples), label)


class _Series(Struct):
    columns: list[str]
    values: list[list[Any]] = []
    tags: dict[str, str] = {}
    partial: bool = False


class _Statement(Struct):
    series: list[_Series] = []
    error: str = ""
    partial: bool = False


class _InfluxReply(Struct):
    results: list[_Statement] = []
    error: str = ""
    message: str = ""  # Version 2 explains a refusal here.


async def ask_influxdb(source: InfluxDb, caller: HttpCaller) -> Answer:
    asked = {"db": source.database, "q": source.query}
    reply = await caller.call("GET", below(source.url, "/query"), caller.credentials.headers("Token"), params=asked)
    said = reply.parsed(_InfluxReply, "InfluxDB")
    error = said.error or said.message or next((each.error for each in said.results if each.error), "")
    if error or reply.status != 200:
        raise ProbeFailed(f"InfluxDB answered {reply.status}: {error}")
    if len(said.results) != 1:
        raise ProbeFailed(f"InfluxDB gave {len(said.results)} results; the query must be one statement")
    (statement,) = said.results
    if statement.partial or any(series.partial for series in statement.series):
        raise ProbeFailed("InfluxDB cut the answer short, at its max-row-limit")
    rows, stale, max_age = [], False, _max_age(source)
    for series in statement.series:
        at = _value_column(series.columns, ("time", source.host_from))
        for row in series.values:
            named = series.tags | dict(zip(series.columns, row, strict=True))
            too_old = "time" in named and time.time() - datetime.fromisoformat(named["time"]).timestamp() > max_age
            stale |= too_old
            rows.append((named.get(source.host_from or ""), None if too_old else row[at]))
    if stale and all(value is None for _, value in rows):
        raise ProbeFailed(
            f"the query found no value from the last {max_age:g} s; an aggregate needs `WHERE time > now() - ...`"
        )
    return answer_from(rows, source.host_from)


def _max_age(source: InfluxDb) -> float:
    """An aggregate bears the time at which its range starts, so that range is allowed for."""
    if source.max_age is not None:
        return float(source.max_age)
    spans = (_WHOLE_UNITS.findall(span) for span in _LOOK_BACK.findall(source.query))
    return MAX_AGE_SECONDS + max((sum(int(n) * _UNIT_SECONDS[unit] for n, unit in span) for span in spans), default=0)


class _Column(Struct):
    name: str


class _ClickHouseReply(Struct):
    meta: list[_Column]
    data: list[list[Any]]
    exception: str = ""  # An error that came after the status line had left.


async def ask_clickhouse(source: ClickHouse, caller: HttpCaller) -> Answer:
    """ClickHouse lets a GET only read."""
    asked = {"query": source.query, "default_format": "JSONCompact", "wait_end_of_query": "1"}
    if source.database:
        asked["database"] = source.database
    limit = {"max_execution_time": str(math.ceil(caller.seconds)), "timeout_overflow_mode": "throw"}
    reply = await _query_clickhouse(source, caller, asked | limit)
    if reply.status != 200 and _SETTING_REFUSED.search(reply.body[:1000]):
        reply = await _query_clickhouse(source, caller, asked)
    said = reply.parsed(_ClickHouseReply, "ClickHouse")
    if said.exception or reply.status != 200:
        raise ProbeFailed(f"ClickHouse answered {reply.status}: {said.exception}")
    columns = [column.name for column in said.meta]
    if source.host_from is not None and source.host_from not in columns:
        raise ProbeFailed(f"the answer has no column {shown(source.host_from)}; it has {', '.join(columns)}")
    at, host_at = _value_column(columns, (source.host_from,)), columns.index(source.host_from or columns[0])
    return answer_from(((row[host_at], row[at]) for row in said.data), source.host_from)


async def _query_clickhouse(source: ClickHouse, caller: HttpCaller, asked: dict[str, str]) -> HttpReply:
    """ClickHouse goes on with a query whose caller has gone, so one that is given up is killed."""
    query_id, headers = f"ringyard-{uuid.uuid4()}", caller.credentials.headers()
    try:
        return await caller.call("GET", source.url, headers, params=asked | {"query_id": query_id})
    except asyncio.CancelledError:
        kill = {"query": f"KILL QUERY WHERE query_id = '{query_id}' ASYNC"}
        with contextlib.suppress(aiohttp.ClientError, OSError, ProbeFailed):
            limit = aiohttp.ClientTimeout(total=_KILL_SECONDS)
            await caller.call("POST", source.url, headers, params=kill, timeout=limit)
        raise


def _value_column(columns: list[str], others: tuple[str | None, ...]) -> int:
    left = [at for at, name in enumerate(columns) if name not in others]
    if len(left) != 1:
        raise ProbeFailed(f"the answer must have one column of values; its columns are {', '.join(columns)}")
    return left[0]


T = TypeVar("T")

_FIRST_WITH_HEADER = (6, 4)
"""Earlier versions take the token only in the body, and those from 7.2 on only in a header."""
_SUPPORTED = "0"


class _Error(Struct):
    message: str = ""
    data: str = ""


class _Reply(Struct, Generic[T]):
    jsonrpc: str
    result: T | None = None
    error: _Error | None = None


class _Host(Struct):
    host: str


class _Item(Struct):
    hosts: list[_Host]
    lastvalue: str
    lastclock: str
    state: str = _SUPPORTED


async def ask_zabbix(source: Zabbix, caller: HttpCaller) -> Answer:
    async def call(kind: type[_Reply[T]], method: str, params: Any, headers: dict[str, str], **more: Any) -> T:
        question = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params, **more}
        reply = await caller.call("POST", below(source.url, "/api_jsonrpc.php"), headers, json=question)
        said = reply.parsed(kind, "Zabbix")
        if said.result is None:
            raise ProbeFailed(f"Zabbix answered: {said.error.data or said.error.message if said.error else 'nothing'}")
        return said.result

    version = await call(_Reply[str], "apiinfo.version", {}, {})
    wanted = {
        "output": ["lastvalue", "lastclock", "state"],
        "selectHosts": ["host"],
        "filter": {"key_": source.key},
        "monitored": True,
        "limit": MOST_HOSTS + 1,
        **({"host": source.host} if source.host else {}),
    }
    if tuple(map(int, re.findall(r"[0-9]+", version)[:2])) >= _FIRST_WITH_HEADER:
        items = await call(_Reply[list[_Item]], "item.get", wanted, caller.credentials.headers())
    else:
        items = await call(_Reply[list[_Item]], "item.get", wanted, {}, auth=caller.credentials.token)
    if not items:
        raise ProbeFailed(f"the token sees no monitored item {shown(source.key)} on {source.host or 'any host'}")
    if len(items) > MOST_HOSTS:
        raise ProbeFailed(f"more hosts have the item than the limit of {MOST_HOSTS}")
    # An item that never had a value says 0, at the time 0. One whose agent is gone keeps its last.
    oldest = time.time() - float(source.max_age)
    fresh = [item for item in items if item.state == _SUPPORTED and int(item.lastclock) >= oldest]
    if not fresh:
        raise ProbeFailed(f"{shown(source.key)} is unsupported, or has no value from the last {source.max_age:g} s")
    return answer_from(((item.hosts[0].host, item.lastvalue) for item in fresh), None if source.host else "host")


_ERROR_CHARS = 400
_ASKERS: dict[type, Callable[[Any, HttpCaller], Awaitable[Answer]]] = {
    schema.Http: ask_http,
    schema.Tcp: ask_tcp,
    schema.Dns: ask_dns,
    schema.Prometheus: ask_prometheus,
    schema.InfluxDb: ask_influxdb,
    schema.ClickHouse: ask_clickhouse,
    schema.Zabbix: ask_zabbix,
}


async def ask(probe: Probe, session: aiohttp.ClientSession, secrets: Secrets) -> Answer:
    """Raises only `ProbeFailed`."""
    source, credentials = probe.source, ProbeCredentials()
    try:
        async with asyncio.timeout(probe.timeout):
            if isinstance(source, schema.Web):
                credentials = secrets.credentials(source)
            return await _ASKERS[type(source)](source, HttpCaller(session, credentials, probe.timeout))
    except TimeoutError:
        cause = f"no answer within {probe.timeout:g} s"
    except Exception as error:  # The other side can send anything.
        cause = _cause(error)
    line = " ".join(credentials.hide(cause).split())  # Hidden first: cutting could leave half of a secret.
    raise ProbeFailed(line if len(line) <= _ERROR_CHARS else line[: _ERROR_CHARS - 3] + "...")


def _cause(error: Exception) -> str:
    if isinstance(error, ProbeFailed):
        return str(error)
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return f"the certificate is refused: {getattr(error.certificate_error, 'verify_message', '')}"
    if isinstance(error, aiohttp.ClientSSLError):
        return "the TLS handshake failed; does it speak https?"
    if isinstance(error, OSError):
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror or error
        return f"cannot connect: {cause}"
    if isinstance(error, aiohttp.ClientError):  # Its text may quote a part of the answer.
        return f"the answer is cut short, or is not HTTP ({type(error).__name__})"
    return f"the answer cannot be understood ({type(error).__name__})"
