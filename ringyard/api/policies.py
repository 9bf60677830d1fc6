"""The API of policies, the readings and probes that feed them, and bundles.

A probe's body is declared with its sources, in `ringyard/probes`.
"""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import msgspec

from ringyard.api.decoding import Body
from ringyard.api.endpoints import DRY_RUN, Flag, Parameter, Section, Takes
from ringyard.api.fields import DurationOrNone, Name, bounded, like, whole_from
from ringyard.api.hosts import Host
from ringyard.api.replies import Amount, ConfigListing, Document, NoContent, Nullable, Omitted, Readings, Time, so_far
from ringyard.api.roles import Access
from ringyard.probes.schema import ProbeBody
from scheduler.policy import documents

HIGHEST_PRIORITY = 2**31 - 1
_NAMED = bounded(required=["name"])


class PolicyBody(Body, kw_only=True):
    """It has one of `filter`, `score`, `gate`, `url` and `command`. Rules are in CEL."""

    name: Name | None = None
    priority: Annotated[float, whole_from(-HIGHEST_PRIORITY, HIGHEST_PRIORITY)] = 0
    """Lower runs first."""
    when: str | None = None
    """The requests that it applies to."""
    filter: str | None = None
    score: str | None = None
    """Higher is better."""
    gate: str | None = None
    open_after: DurationOrNone = None
    close_after: DurationOrNone = None
    wake_rate: Annotated[float, bounded(exclusiveMinimum=0, maximum=HIGHEST_PRIORITY)] | None = None
    """Waiters a second, once the gate opens."""
    url: str | None = None
    """Of a plug-in."""
    command: str | list[str] | None = None
    """A plug-in in --plugins-dir, which Ringyard keeps running."""
    timeout: Annotated[Any, like("Timeout", or_null=True)] = None
    on_error: Literal["hold", "skip"] | None = None
    status: Any = None
    """Replies have it. It is ignored here, so that one can be sent back."""


class ReadingsBody(Body, kw_only=True):
    values: Annotated[dict[str, Any], like("Readings")]
    ttl: DurationOrNone = None
    """They are missing after so long. Default 60s."""


class StateBody(Body):
    hosts: Annotated[list[Name], bounded(maxItems=documents.HOSTS_IN_STATE)] = []


class BundleBody(Body, kw_only=True):
    """With `?delete=true`, only the names are read."""

    policies: list[Annotated[msgspec.Raw, like("PolicyBody"), _NAMED]] = []
    probes: list[Annotated[msgspec.Raw, like("ProbeBody"), _NAMED]] = []
    profiles: list[Annotated[msgspec.Raw, like("ProfileBody"), _NAMED]] = []


@dataclass(frozen=True, kw_only=True, slots=True)
class GateStatus:
    """`state` is `open`, `closed`, `per_request` for a gate that reads the request, or `broken` for any policy."""

    state: Annotated[str, so_far("open", "closed", "per_request", "broken")]
    detail: Omitted[str] = ""


@dataclass(frozen=True, kw_only=True, slots=True)
class Policy(Document):
    """One step of the chain. It has one of `filter`, `score`, `gate`, `url` and `command`."""

    name: str
    priority: int = 0
    when: Omitted[str | None] = None
    filter: Omitted[str | None] = None
    score: Omitted[str | None] = None
    gate: Omitted[str | None] = None
    open_after: Omitted[Amount | None] = None
    close_after: Omitted[Amount | None] = None
    wake_rate: Omitted[Amount | None] = None
    url: Omitted[str | None] = None
    command: Omitted[tuple[str, ...] | None] = None
    timeout: Omitted[Annotated[Any, like("Timeout")]] = None
    on_error: Omitted[Annotated[str, so_far("hold", "skip")] | None] = None
    status: Omitted[GateStatus | None] = None
    """Of a gate or a broken policy, in reads."""


@dataclass(frozen=True, kw_only=True, slots=True)
class MeasuredHost(Host):
    """A host with its readings."""

    metrics: Readings = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True, slots=True)
class State(Document):
    """Those that exist of the hosts asked for, and the site's readings."""

    hosts: tuple[MeasuredHost, ...] = ()
    site: Readings = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True, slots=True)
class ProbeStatus:
    """A probe's last run."""

    state: Annotated[str, so_far("ok", "failed", "starting", "unknown")]
    at: Omitted[Time | None] = None
    seconds: Omitted[Amount | None] = None
    value: Omitted[Amount | None] = None
    hosts: Omitted[int | None] = None
    skipped: Omitted[int | None] = None
    """Hosts in the answer that the cluster lacks."""
    error: Omitted[str | None] = None


@dataclass(frozen=True, kw_only=True, slots=True)
class Probe(Document):
    """A probe. It has one source, and its times are in seconds."""

    name: str
    reading: str
    http: Omitted[Annotated[Any, like("Http")]] = None
    tcp: Omitted[Annotated[Any, like("Tcp")]] = None
    dns: Omitted[Annotated[Any, like("Dns")]] = None
    prometheus: Omitted[Annotated[Any, like("Prometheus")]] = None
    influxdb: Omitted[Annotated[Any, like("InfluxDb")]] = None
    zabbix: Omitted[Annotated[Any, like("Zabbix")]] = None
    clickhouse: Omitted[Annotated[Any, like("ClickHouse")]] = None
    host: Omitted[str | None] = None
    every: Amount | None = None
    timeout: Amount | None = None
    ttl: Amount | None = None
    status: Omitted[ProbeStatus | None] = None
    """In reads."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Change:
    """What became of one entry of a bundle."""

    kind: Annotated[str, so_far("policy", "probe", "profile")]
    name: str
    action: Annotated[str, so_far("created", "changed", "deleted", "unchanged")]
    before: Nullable[dict[str, Any]] = None
    after: Nullable[dict[str, Any]] = None


@dataclass(frozen=True, kw_only=True, slots=True)
class Applied(Document):
    changes: tuple[Change, ...]


_DELETE = Parameter("delete", Flag, "Delete the entries instead.")
_HOSTS = Parameter("hosts", str, "Names, with commas between them.", "h1,h2")


POLICIES = Section("policies", "The policy chain, and the probes that feed it.")
PUT_POLICY, LIST_POLICIES, GET_POLICY, DELETE_POLICY = POLICIES.add_collection(
    "policy", "policies", Policy, ConfigListing[Policy], Takes(PolicyBody, {"score": "-host.instances"})
)
PUT_PROBE, LIST_PROBES, GET_PROBE, DELETE_PROBE = POLICIES.add_collection(
    "probe",
    "probes",
    Probe,
    ConfigListing[Probe],
    Takes(ProbeBody, {"tcp": {"address": "db.example:5432"}}),
    readers=Access.READ_PROBES,
)
APPLY = POLICIES.add(
    "apply",
    "POST /v1/apply",
    Access.ADMINISTER,
    "Set policies, probes and profiles, all or none",
    Applied,
    Takes(BundleBody, {"profiles": [{"name": "tiny", "resources": {"cpu": "100m"}}]}),
    query=(DRY_RUN, _DELETE),
)

READINGS = Section("readings", "What policies read of hosts and of the site.")
PUT_HOST_READINGS = READINGS.add(
    "put_host_readings",
    "PUT /v1/metrics/hosts/{name}",
    Access.REPORT_HOST,
    "Merge a host's readings",
    NoContent,
    Takes(ReadingsBody, {"values": {"load": 0.4}}),
)
PUT_SITE_READINGS = READINGS.add(
    "put_site_readings",
    "PUT /v1/metrics/site",
    Access.ADMINISTER,
    "Merge the site's readings",
    NoContent,
    Takes(ReadingsBody, {"values": {"db_queries": 80}, "ttl": "5m"}),
)
GET_STATE = READINGS.add(
    "get_state", "GET /v1/state", Access.READ_CLUSTER, "Read hosts with their readings", State, query=(_HOSTS,)
)
QUERY_STATE = READINGS.add(
    "query_state",
    "POST /v1/state",
    Access.READ_CLUSTER,
    "Read many hosts with readings",
    State,
    Takes(StateBody, {"hosts": ["h1", "h2"]}),
)
GET_PLUGIN_STATE = READINGS.add(
    "get_plugin_state", "GET /v1/state/{secret}", Access.OPEN, "Read the state as a plug-in", State, query=(_HOSTS,)
)
QUERY_PLUGIN_STATE = READINGS.add(
    "query_plugin_state",
    "POST /v1/state/{secret}",
    Access.OPEN,
    "Read many hosts as a plug-in",
    State,
    Takes(StateBody, {"hosts": ["h1", "h2"]}),
)
