"""The endpoints that only Ringyard's own commands and dashboard call. The client does not load them."""

from typing import Any

from coordinator.backup import messages
from ringyard.api.endpoints import CURSOR, PAGING, TENANT, UID, Media, Parameter, Section, SelectorText, Takes
from ringyard.api.replies import NoContent
from ringyard.api.requests import STATE
from ringyard.api.roles import Access

_SPAN = Parameter("span", str, "How far back, such as 5m.")
_RESOURCE = Parameter("resource", str, "By default each host's fullest.")
_BY = Parameter("by", str, "The label to group by.")
_WHERE = Parameter("where", SelectorText, "Only hosts with these labels.", "zone=a")
_KNOWN = Parameter("known", str, "The stamps of layouts that the page has.")
_FIND = Parameter("find", str, "A part of the id.")
_CHECKSUM = "0" * 64


LEDGER = Section("ledger", "For `ringyard backup`, `restore`, `audit` and `doctor` only.", internal=True)
START_EXPORT = LEDGER.add(
    "start_export",
    "GET /v1/ledger",
    Access.ADMINISTER,
    "Mark the start of a copy",
    messages.LedgerStart,
    conflicts=("in_use",),
)
LIST_RECORDS = LEDGER.add(
    "list_records",
    "GET /v1/ledger/records",
    Access.ADMINISTER,
    "Read stored records",
    messages.LedgerPage,
    query=(CURSOR,),
)
READ_CHANGES = LEDGER.add(
    "read_changes",
    "POST /v1/ledger/changes",
    Access.ADMINISTER,
    "Read the records written since a mark",
    messages.LedgerChanges,
    Takes(messages.LedgerCatchUp, {"since": {"epoch": 1, "sequence": 0, "restores": 0}}),
    conflicts=("in_use",),
    misses=True,
)
REPAIR_RECORD = LEDGER.add(
    "repair_record",
    "POST /v1/ledger/repairs",
    Access.ADMINISTER,
    "Count a host, a pool or a group again from its requests",
    messages.Repaired,
    Takes(messages.Repair, {"kind": "host", "name": "web-1"}),
    conflicts=("in_use",),
)
GET_CLUSTER_HEALTH = LEDGER.add(
    "get_cluster_health",
    "GET /v1/cluster/health",
    Access.READ_PROBES,
    "List each replica's failed loops and unreadable records",
    dict[str, Any],
)
BEGIN_RESTORE = LEDGER.add(
    "begin_restore",
    "PUT /v1/ledger/restore",
    Access.ADMINISTER,
    "Begin to restore into an empty cluster",
    messages.LedgerProgress,
    Takes(messages.LedgerBegin, {"backup": _CHECKSUM, "format": 1, "total": 0}),
    conflicts=("in_use",),
)
WRITE_RESTORE = LEDGER.add(
    "write_restore",
    "POST /v1/ledger/restore",
    Access.ADMINISTER,
    "Write records of a restore",
    messages.LedgerProgress,
    Takes(messages.LedgerPart, {"backup": _CHECKSUM, "first": 0, "records": []}),
    conflicts=("in_use",),
)
ABANDON_RESTORE = LEDGER.add(
    "abandon_restore",
    "DELETE /v1/ledger/restore",
    Access.ADMINISTER,
    "Undo an unfinished restore",
    messages.LedgerProgress,
)

DASHBOARD = Section("dashboard", "For the dashboard only. These may change with any release.", internal=True)
GET_PAGE = DASHBOARD.add(
    "get_page",
    "GET /",
    Access.OPEN,
    "Open the dashboard",
    NoContent,
    statuses=(200, 304),
    media=Media(("text/html",), "The page."),
)
GET_ASSET = DASHBOARD.add(
    "get_asset",
    "GET /assets/{file}",
    Access.OPEN,
    "Fetch a file of the page",
    NoContent,
    statuses=(200, 304),
    media=Media(("text/html", "text/css", "text/javascript", "image/svg+xml"), "The file."),
)
GET_SESSION = DASHBOARD.add(
    "get_session", "GET /dashboard/session", Access.READ_CLUSTER, "See what the token may do", dict[str, Any]
)
GET_STATUS = DASHBOARD.add(
    "get_status", "GET /dashboard/status", Access.READ_CLUSTER, "Read each replica's state and totals", dict[str, Any]
)
GET_HISTORY = DASHBOARD.add(
    "get_history",
    "GET /dashboard/history",
    Access.READ_CLUSTER,
    "Read rates and latencies over time",
    dict[str, Any],
    query=(_SPAN,),
)
GET_MAP = DASHBOARD.add(
    "get_map",
    "GET /dashboard/map",
    Access.READ_CLUSTER,
    "Read the heat map",
    dict[str, Any],
    query=(_RESOURCE, _BY, _WHERE, _KNOWN),
)
GET_HOST_PAGE = DASHBOARD.add(
    "get_host_page", "GET /dashboard/hosts/{name}", Access.READ_CLUSTER, "Read a host with each device", dict[str, Any]
)
LIST_SUMMARIES = DASHBOARD.add(
    "list_summaries",
    "GET /dashboard/requests",
    Access.READ_REQUESTS,
    "List requests, newest first, without their instances",
    dict[str, Any],
    query=(*PAGING, STATE, TENANT, _FIND),
)
RELEASE_AS_SEEN = DASHBOARD.add(
    "release_as_seen",
    "DELETE /dashboard/requests/{id}",
    Access.WRITE_REQUESTS,
    "Release or cancel a request, unless its state has changed",
    NoContent,
    query=(TENANT, UID, STATE),
    conflicts=("changed",),
)
LIST_EXPECTED = DASHBOARD.add(
    "list_expected",
    "GET /dashboard/hosts/{name}/expected",
    Access.READ_REQUESTS,
    "List the moves to a host, and the waiters that have reserved it",
    dict[str, Any],
    query=(TENANT,),
)
