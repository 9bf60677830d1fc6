"""The probes that put a query to Prometheus, InfluxDB or ClickHouse."""

import asyncio
import contextlib
import math
import re
import time
import uuid
from datetime import datetime
from typing import Any

import aiohttp
import msgspec
from msgspec import Struct

from ringyard.probes.answers import Answer, ProbeFailed, answer_from
from ringyard.probes.sources import MAX_AGE_SECONDS, ClickHouse, InfluxDb, Prometheus, split_address
from ringyard.probes.web import Caller, Reply, below
from scheduler.names import shown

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


async def ask_prometheus(source: Prometheus, caller: Caller) -> Answer:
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


async def ask_influxdb(source: InfluxDb, caller: Caller) -> Answer:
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


async def ask_clickhouse(source: ClickHouse, caller: Caller) -> Answer:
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


async def _query_clickhouse(source: ClickHouse, caller: Caller, asked: dict[str, str]) -> Reply:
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
