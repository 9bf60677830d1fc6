"""What each route is for, takes and gives. Its roles and the names of its parameters come from the route table."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from coordinator.backup import messages as ledger
from coordinator.events.entries import Event
from coordinator.explain.capacity import Capacity
from coordinator.jobs.calls import LogPage, Recovered
from ringyard.inventory.running import AdoptionsBody
from ringyard.probes.schema import ProbeBody
from ringyard.server.bundle_routes import BundleBody
from ringyard.server.decoding import Body
from ringyard.server.host_routes import HOST_STATES, HeartbeatBody
from ringyard.server.job_routes import JobRecoveryBody, JobReportBody, LogBody
from ringyard.server.move_routes import DefragBody, MoveBody, SettleBody
from ringyard.server.openapi import reply_types as out
from ringyard.server.openapi.parameters import EVENT_ID, IN_QUERY, NAME, TEXT, Parameter
from ringyard.server.policy_schemas import PolicyBody, ReadingsBody, StateBody
from ringyard.server.profile_schemas import ProfileBody, ReportBody
from ringyard.server.queue_routes import ResizeBody
from ringyard.server.replies import REFUSALS
from ringyard.server.request_schemas import BatchBody, RequestBody
from ringyard.server.schemas import HostBody, HostsBody, PoolBody
from ringyard.server.tenant_routes import TenantBody


class Takes(NamedTuple):
    type: type
    example: object
    required: bool = True


class Other(NamedTuple):
    """A reply that is not JSON."""

    media_types: tuple[str, ...]
    description: str
    event: type | None = None


class Operation(NamedTuple):
    id: str
    """Names the method in generated clients, so it is kept for ever."""
    summary: str
    replies: Mapping[int, Any]
    """By status: a type, an `Other`, or None for no body."""
    takes: Takes | None = None
    conflicts: tuple[str, ...] = ()
    """The codes of its 409."""
    misses: bool = False
    """It may give 404 although its path names nothing."""
    query: Mapping[str, Parameter] = {}
    detail: str = ""


class Section(NamedTuple):
    description: str
    operations: dict[str, Operation]
    internal: bool = False


_DONE = {204: None}
_ANY_OBJECT = {200: dict[str, Any]}
_PLACING = (*REFUSALS, "group_conflict")
_MOVING = ("not_placed", "move_conflict")
_SHAPE = {"count": 2, "resources": {"cpu": 2, "memory": "4Gi"}, "where": {"zone": ["a", "b"]}}
_ASKS = Takes(RequestBody, _SHAPE | {"constraints": [{"type": "apart", "by": "rack", "soft": True}]})
_SAMPLES = [{"at": "10s", "used": {"cpu": 0.8, "memory": "900Mi"}}]
_SETTLES = Takes(SettleBody, {}, required=False)
_ASKS_FOR_STATE = Takes(StateBody, {"hosts": ["h1", "h2"]})
_CHECKSUM = "0" * 64


def _host(zone: str, rack: str) -> dict[str, object]:
    return {"resources": {"cpu": 64, "memory": "256Gi"}, "labels": {"zone": zone, "rack": rack}}


def _kept(
    noun: str, plural: str, kind: object, page: object, takes: Takes, *, removal: tuple[str, ...] = ()
) -> dict[str, Operation]:
    """The four calls for what is kept by name."""
    one = f"/v1/{plural}/{{name}}"
    return {
        f"PUT {one}": Operation(f"put_{noun}", f"Create or replace a {noun}", {200: kind, 201: kind}, takes),
        f"GET /v1/{plural}": Operation(f"list_{plural}", f"List {plural}", {200: page}),
        f"GET {one}": Operation(f"get_{noun}", f"Read a {noun}", {200: kind}),
        f"DELETE {one}": Operation(f"delete_{noun}", f"Delete a {noun}", _DONE, conflicts=removal),
    }


_CLUSTER = {
    "GET /healthz": Operation("get_health", "Ask whether the process works", {200: out.Health}),
    "GET /readyz": Operation("get_readiness", "Ask whether it reaches the store and has its slice", {200: out.Health}),
    "GET /v1/cluster": Operation("get_cluster", "List the live replicas", {200: out.Cluster}),
    "GET /v1/identity": Operation(
        "get_identity",
        "Read the ledger's identity",
        {200: out.Identity},
        detail="A call whose header Ringyard-Incarnation names another incarnation gets 409 `other_ledger`.",
    ),
    "GET /v1/hosts/{name}/identity": Operation(
        "get_identity_as_host", "Read the ledger's identity with an agent's token", {200: out.Identity}
    ),
    "PUT /v1/identity/accepted/{ledger}": Operation(
        "accept_ledger",
        "Take over the workers and bridges of another ledger",
        {200: out.Identity},
        detail="They register their hosts here, and stop the work that this ledger lacks.",
    ),
    "GET /v1/events": Operation(
        "stream_events",
        "Follow changes to requests, hosts and pools",
        {200: Other(("text/event-stream",), "Server-sent events. One without data is a heartbeat.", Event)},
        query={"after": Parameter("Resume after this event. The header Last-Event-ID goes first.", EVENT_ID)},
    ),
    "GET /metrics": Operation(
        "get_metrics", "Scrape this replica", {200: Other(("text/plain",), "In Prometheus's text format.")}
    ),
    "GET /openapi.json": Operation("get_openapi", "Read this document", _ANY_OBJECT),
}
_HOSTS = {
    "PUT /v1/hosts/{name}": Operation(
        "put_host",
        "Create a host, or describe it anew",
        {200: out.Host, 201: out.Host},
        Takes(HostBody, _host("a", "r1") | {"reserved": {"memory": "4Gi"}, "overcommit": {"cpu": 4}}),
        ("changed", "in_use"),
        detail="Its instances and its state stay. Shrinking below use evicts nothing.",
    ),
    "POST /v1/hosts": Operation(
        "put_hosts",
        "Create or describe many hosts",
        {200: out.HostCounts},
        Takes(HostsBody, {"hosts": [{"name": "h2", **_host("a", "r2")}, {"name": "h3", **_host("b", "r3")}]}),
        ("in_use",),
        detail="One invalid entry refuses all.",
    ),
    "GET /v1/hosts": Operation(
        "list_hosts",
        "List hosts",
        {200: out.HostPage},
        query={"state": Parameter("Only hosts in this state.", {"type": "string", "enum": list(HOST_STATES)})},
    ),
    "GET /v1/hosts/{name}": Operation("get_host", "Read a host", {200: out.Host}),
    "GET /v1/hosts/{name}/instances": Operation("list_instances", "List what is on a host", {200: out.InstancePage}),
    "POST /v1/hosts/{name}/cordon": Operation("cordon", "Keep new instances off a host", {200: out.Host}),
    "POST /v1/hosts/{name}/uncordon": Operation("uncordon", "Make a host ready again", {200: out.Host}),
    "POST /v1/hosts/{name}/heartbeat": Operation(
        "send_heartbeat", "Say that a host is alive", _DONE, Takes(HeartbeatBody, {"grace": "5m"}, required=False)
    ),
    "DELETE /v1/hosts/{name}/heartbeat": Operation("stop_heartbeats", "Stop expecting a host's heartbeats", _DONE),
    "DELETE /v1/hosts/{name}": Operation("delete_host", "Delete an idle host", _DONE, conflicts=("in_use",)),
}
_POOLS = _kept(
    "pool",
    "pools",
    out.Pool,
    out.PoolPage,
    Takes(PoolBody, {"resources": {"ip": 254}, "where": {"zone": "a"}}),
    removal=("in_use",),
)
_REQUESTS = {
    "POST /v1/requests": Operation(
        "submit",
        "Place a request",
        {200: out.Request, 201: out.Request, 202: out.Request},
        Takes(RequestBody, {"id": "web", **_SHAPE, "ttl": "1h"}),
        (*_PLACING, "id_conflict"),
        misses=True,
        detail="201: placed. 202: pending. 200: a dry run, or the id already stands with this content. "
        "A refusal stores nothing. A request with `run` takes the role executor or admin.",
    ),
    "POST /v1/batch": Operation(
        "submit_batch",
        "Place many requests, each on its own",
        {200: out.BatchResults},
        Takes(BatchBody, {"requests": [{"id": "small", "resources": {"cpu": "500m"}, "where": "zone=b"}]}),
        detail="An entry that is invalid or refused gets its problem in `results`; the call still gives 200.",
    ),
    "POST /v1/adoptions": Operation(
        "adopt",
        "Book work on the hosts where it already runs",
        {200: out.BatchResults},
        Takes(AdoptionsBody, {"work": [{"id": "train-7", "host": "h1", "resources": {"cpu": 8}}]}),
        detail="Each entry becomes a placed request, or gets its problem in `results`.",
    ),
    "GET /v1/requests": Operation("list_requests", "List requests", {200: out.RequestPage}),
    "GET /v1/requests/{id}": Operation(
        "get_request",
        "Read a request, or wait for it",
        {200: out.Request},
        query={
            "state": IN_QUERY["state"]._replace(description="With `wait`: the state to outlast. Default `pending`.")
        },
    ),
    "GET /v1/queue": Operation("list_queue", "List the waiters in their order", {200: out.QueuePage}),
    "POST /v1/requests/{id}/renew": Operation("renew", "Restart a lease", {200: out.Request}, None, ("not_placed",)),
    "POST /v1/requests/{id}/resize": Operation(
        "resize",
        "Resize a member in place",
        {200: out.Request},
        Takes(ResizeBody, {"member": "main", "resources": {"cpu": 4}}),
        ("not_placed", "move_conflict", "no_room", "quota"),
        detail="A refusal keeps the old size.",
    ),
    "DELETE /v1/requests/{id}": Operation(
        "release", "Release or cancel a request", _DONE, detail="Also 204 when there is none."
    ),
}
_EXPLAINING = {
    "POST /v1/plan": Operation("plan", "See where a request would go", {200: out.Placement}, _ASKS, _PLACING, True),
    "POST /v1/explain": Operation(
        "explain", "See whether it fits, and what would help", {200: out.Explanation}, _ASKS, _PLACING, True
    ),
    "GET /v1/requests/{id}/explain": Operation(
        "explain_request", "See why a request waits, or is where it is", {200: out.Explanation}, None, _PLACING
    ),
    "POST /v1/capacity": Operation("capacity", "Count how many would fit", {200: Capacity}, _ASKS, _PLACING, True),
}
_MOVES = {
    "POST /v1/requests/{id}/move": Operation(
        "move",
        "Claim room for instances on other hosts",
        {200: out.Request, 201: out.Request},
        Takes(MoveBody, {"moves": [{"member": "main", "index": 0}]}, required=False),
        (*_MOVING, *_PLACING),
        detail="They hold room on both sides until the move is confirmed or aborted. 200: it was already under way.",
    ),
    "POST /v1/requests/{id}/move/confirm": Operation(
        "confirm_move", "End a move, and free its sources", {200: out.Request}, _SETTLES, _MOVING
    ),
    "POST /v1/requests/{id}/move/abort": Operation(
        "abort_move", "Give a move up, and free its targets", {200: out.Request}, _SETTLES, _MOVING
    ),
    "POST /v1/hosts/{name}/drain": Operation(
        "drain",
        "Close a host, and plan the moves that empty it",
        {200: out.MovePlan},
        Takes(Body, {}, required=False),
    ),
    "POST /v1/defrag": Operation(
        "defrag",
        "Plan moves that free hosts, or admit a request",
        {200: out.MovePlan},
        Takes(DefragBody, {"hosts": 1}, required=False),
        _PLACING,
        misses=True,
    ),
}
_TENANTS = _kept("tenant", "tenants", out.Tenant, out.TenantPage, Takes(TenantBody, {"quota": {"cpu": 100}}))
_POLICIES = {
    **_kept("policy", "policies", out.Policy, out.PolicyPage, Takes(PolicyBody, {"score": "-host.instances"})),
    **_kept("probe", "probes", out.Probe, out.ProbePage, Takes(ProbeBody, {"tcp": {"address": "db.example:5432"}})),
    "POST /v1/apply": Operation(
        "apply",
        "Set policies, probes and profiles, all or none",
        {200: out.BundleChanges},
        Takes(BundleBody, {"profiles": [{"name": "tiny", "resources": {"cpu": "100m"}}]}),
    ),
}
_READINGS = {
    "PUT /v1/metrics/hosts/{name}": Operation(
        "put_host_readings", "Merge a host's readings", _DONE, Takes(ReadingsBody, {"values": {"load": 0.4}})
    ),
    "PUT /v1/metrics/site": Operation(
        "put_site_readings",
        "Merge the site's readings",
        _DONE,
        Takes(ReadingsBody, {"values": {"db_queries": 80}, "ttl": "5m"}),
    ),
    "GET /v1/state": Operation("get_state", "Read hosts with their readings", {200: out.State}),
    "POST /v1/state": Operation("query_state", "Read many hosts with readings", {200: out.State}, _ASKS_FOR_STATE),
    "GET /v1/state/{secret}": Operation("get_plugin_state", "Read the state as a plug-in", {200: out.State}),
    "POST /v1/state/{secret}": Operation(
        "query_plugin_state", "Read many hosts as a plug-in", {200: out.State}, _ASKS_FOR_STATE
    ),
}
_PROFILES = {
    **_kept("profile", "profiles", out.Profile, out.ProfilePage, Takes(ProfileBody, {"resources": {"cpu": 2}})),
    "POST /v1/profiles/{name}/usage": Operation(
        "report_usage", "Report what a run used", _DONE, Takes(ReportBody, {"run": "build-41", "samples": _SAMPLES})
    ),
    "GET /v1/usage": Operation("list_usage", "List what has been learned", {200: out.UsagePage}),
    "GET /v1/profiles/{name}/usage": Operation("get_usage", "Read what has been learned", {200: out.Usage}),
    "DELETE /v1/profiles/{name}/usage": Operation("forget_usage", "Forget what has been learned", _DONE),
}
_JOBS = {
    "GET /v1/hosts/{name}/jobs": Operation(
        "pull_jobs",
        "Fetch what a host is to run",
        {200: out.Work},
        query={"after": Parameter("With `wait`: the `version` that the worker already has.", NAME)},
    ),
    "PUT /v1/hosts/{name}/jobs/{job}": Operation(
        "report_job",
        "Claim a job, or report its end",
        _DONE,
        Takes(JobReportBody, {"tenant": "default", "request": "web", "attempt": "a1", "state": "running"}),
        ("changed",),
    ),
    "PUT /v1/hosts/{name}/jobs/{job}/recovery": Operation(
        "recover_job",
        "Tell a restored ledger of an earlier job",
        {200: Recovered},
        Takes(JobRecoveryBody, {"receipt": "", "attempt": "a1", "state": "running"}),
    ),
    "GET /v1/requests/{id}/log": Operation(
        "read_log", "Read a page of a job's output", {200: LogPage}, conflicts=("worker_silent",)
    ),
    "PUT /v1/hosts/{name}/log-reads/{read}": Operation(
        "send_log",
        "Answer a read of a log",
        _DONE,
        Takes(LogBody, {"text": "done\n", "offset": 0, "next": 5, "ended": True}),
    ),
}
_LEDGER = {
    "GET /v1/ledger": Operation("start_export", "Mark the start of a copy", {200: ledger.Start}, None, ("in_use",)),
    "GET /v1/ledger/records": Operation("list_records", "Read stored records", {200: ledger.Page}),
    "POST /v1/ledger/changes": Operation(
        "read_changes",
        "Read the records written since a mark",
        {200: ledger.Changes},
        Takes(ledger.CatchUp, {"since": {"epoch": 1, "sequence": 0, "restores": 0}}),
        ("in_use",),
        misses=True,
    ),
    "PUT /v1/ledger/restore": Operation(
        "begin_restore",
        "Begin to restore into an empty cluster",
        {200: ledger.Progress},
        Takes(ledger.Begin, {"backup": _CHECKSUM, "format": 1, "total": 0}),
        ("in_use",),
    ),
    "POST /v1/ledger/restore": Operation(
        "write_restore",
        "Write records of a restore",
        {200: ledger.Progress},
        Takes(ledger.Part, {"backup": _CHECKSUM, "first": 0, "records": []}),
        ("in_use",),
    ),
    "DELETE /v1/ledger/restore": Operation("abandon_restore", "Undo an unfinished restore", {200: ledger.Progress}),
}
_FILE = Other(("text/html", "text/css", "text/javascript", "image/svg+xml"), "The file.")
_DASHBOARD = {
    "GET /": Operation("get_page", "Open the dashboard", {200: Other(("text/html",), "The page."), 304: None}),
    "GET /assets/{file}": Operation("get_asset", "Fetch a file of the page", {200: _FILE, 304: None}),
    "GET /dashboard/session": Operation("get_session", "See what the token may do", _ANY_OBJECT),
    "GET /dashboard/pulse": Operation("get_pulse", "Read each replica's state and stock", _ANY_OBJECT),
    "GET /dashboard/history": Operation(
        "get_history",
        "Read rates and latencies over time",
        _ANY_OBJECT,
        query={"span": Parameter("How far back, such as 5m.", TEXT)},
    ),
    "GET /dashboard/map": Operation(
        "get_map",
        "Read the heat map",
        _ANY_OBJECT,
        query={
            "resource": Parameter("By default each host's fullest.", TEXT),
            "by": Parameter("The label to group by.", TEXT),
            "where": IN_QUERY["selector"],
            "known": Parameter("The stamps of layouts that the page has.", TEXT),
        },
    ),
    "GET /dashboard/hosts/{name}": Operation("get_host_page", "Read a host with each device", _ANY_OBJECT),
    "GET /dashboard/requests": Operation("list_summaries", "List requests without their instances", _ANY_OBJECT),
}

SECTIONS = {
    "hosts": Section("What instances are placed on.", _HOSTS),
    "pools": Section("What hosts share: addresses, volume space, a link, licences.", _POOLS),
    "requests": Section("Placing, queueing and releasing.", _REQUESTS),
    "explaining": Section("Questions that change nothing.", _EXPLAINING),
    "moves": Section("Moving instances, and plans for doing so.", _MOVES),
    "tenants": Section("Quotas and weights. Any name is a tenant, described or not.", _TENANTS),
    "policies": Section("The policy chain, and the probes that feed it.", _POLICIES),
    "readings": Section("What policies read of hosts and of the site.", _READINGS),
    "profiles": Section("Named sizes, and learned usage.", _PROFILES),
    "jobs": Section("Work that workers run, and its logs.", _JOBS),
    "cluster": Section("Health, events and metrics.", _CLUSTER),
    "ledger": Section("For `ringyard backup`, `restore` and `audit` only.", _LEDGER, internal=True),
    "dashboard": Section("For the dashboard only. These may change with any release.", _DASHBOARD, internal=True),
}
