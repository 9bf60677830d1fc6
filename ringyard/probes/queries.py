"""The probes that put a query to Prometheus, InfluxDB or ClickHouse."""

from typing import Any

import msgspec
from msgspec import Struct

from ringyard.probes.answers import Answer, ProbeFailed, answer_from
from ringyard.probes.sources import ClickHouse, InfluxDb, Prometheus, split_address
from ringyard.probes.web import Caller, below
from scheduler.names import shown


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


async def ask_prometheus(source: Prometheus, caller: Caller) -> Answer:
    asked = {"query": source.query, "timeout": f"{caller.seconds:g}"}
    reply = await caller.call("GET", below(source.url, "/api/v1/query"), caller.credentials.headers(), params=asked)
    said = reply.parsed(_PrometheusReply, "Prometheus")
    if said.status != "success" or said.data is None:
        raise ProbeFailed(f"Prometheus answered {reply.status}: {said.error}")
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
    rows = []
    for series in statement.series:
        at = _value_column(series.columns, ("time", source.host_from))
        for row in series.values:
            named = series.tags | dict(zip(series.columns, row, strict=True))
            rows.append((named.get(source.host_from or ""), row[at]))
    return answer_from(rows, source.host_from)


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
    reply = await caller.call("GET", source.url, caller.credentials.headers(), params=asked)
    said = reply.parsed(_ClickHouseReply, "ClickHouse")
    if said.exception or reply.status != 200:
        raise ProbeFailed(f"ClickHouse answered {reply.status}: {said.exception}")
    columns = [column.name for column in said.meta]
    if source.host_from is not None and source.host_from not in columns:
        raise ProbeFailed(f"the answer has no column {shown(source.host_from)}; it has {', '.join(columns)}")
    at, host_at = _value_column(columns, (source.host_from,)), columns.index(source.host_from or columns[0])
    return answer_from(((row[host_at], row[at]) for row in said.data), source.host_from)


def _value_column(columns: list[str], others: tuple[str | None, ...]) -> int:
    left = [at for at, name in enumerate(columns) if name not in others]
    if len(left) != 1:
        raise ProbeFailed(f"the answer must have one column of values; its columns are {', '.join(columns)}")
    return left[0]
