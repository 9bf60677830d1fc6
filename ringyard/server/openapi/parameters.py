"""The parameters of paths and queries, by name."""

from typing import NamedTuple

from coordinator.events.entries import KINDS
from ringyard.server.call import DEFAULT_PAGE_ITEMS
from ringyard.server.event_routes import LONGEST_POLL_SECONDS
from ringyard.server.openapi.values import Schema, reference
from ringyard.server.request_routes import STATES
from scheduler import limits


class Parameter(NamedTuple):
    description: str
    schema: Schema
    example: object = None


NAME, TEXT = reference("Name"), {"type": "string"}
_FLAG = {"type": "boolean", "default": False}
_FROM_ZERO = {"type": "integer", "minimum": 0, "default": 0}

EVENT_ID = {"type": "string", "pattern": "^[0-9]+-[0-9]+-[0-9]+$"}

IN_PATH = {
    "/v1/hosts/{name}": Parameter("The host.", NAME, "h1"),
    "/v1/metrics/hosts/{name}": Parameter("The host.", NAME, "h1"),
    "/dashboard/hosts/{name}": Parameter("The host.", NAME, "h1"),
    "/v1/pools/{name}": Parameter("The pool.", NAME, "net-a"),
    "/v1/requests/{id}": Parameter("The request's id, within its tenant.", NAME, "web"),
    "/v1/tenants/{name}": Parameter("The tenant.", NAME, "retail"),
    "/v1/policies/{name}": Parameter("The policy.", NAME, "emptiest-first"),
    "/v1/probes/{name}": Parameter("The probe.", NAME, "database"),
    "/v1/profiles/{name}": Parameter("The profile.", NAME, "build"),
    "/v1/hosts/{name}/jobs/{job}": Parameter("The `key` of one of the host's `jobs`.", NAME),
    "/v1/hosts/{name}/log-reads/{read}": Parameter("The `id` of one of the host's `log_reads`.", NAME),
    "/v1/identity/accepted/{ledger}": Parameter(
        "The other ledger's id.", {"type": "string", "pattern": "^[0-9a-f]{16}$"}, "3f9c0a17d2b4e865"
    ),
    "/v1/state/{secret}": Parameter("The end of the `state_url` in a call to a plug-in.", TEXT),
    "/assets/{file}": Parameter("The file.", TEXT, "main.js"),
}
"""By the path up to the parameter."""

IN_QUERY = {
    "limit": Parameter(
        "The most items in the page.",
        {"type": "integer", "minimum": 1, "maximum": limits.PAGE_ITEMS, "default": DEFAULT_PAGE_ITEMS},
    ),
    "cursor": Parameter("The `next` of the page before.", TEXT),
    "tenant": Parameter("By default the token's. If that has none: `default`, or in a list all.", NAME),
    "uid": Parameter("Touch only this holder of the id.", NAME),
    "dry_run": Parameter("Answer as usual, but change nothing.", _FLAG),
    "state": Parameter("Only requests in this state.", {"type": "string", "enum": list(STATES)}),
    "selector": Parameter("Only hosts with these labels.", reference("Selector"), "zone=a"),
    "wait": Parameter(
        f"Hold the reply for so long, at most {LONGEST_POLL_SECONDS:g}s, until there is news.", reference("Duration")
    ),
    "budget": Parameter("How long to search.", reference("Duration")),
    "host": Parameter("Also say all that rules this host out.", NAME),
    "hosts": Parameter("Names, with commas between them.", TEXT, "h1,h2"),
    "if_revision": Parameter("Write only if the host has this `revision`; `none` if it must be new.", NAME),
    "despite_reservation": Parameter("For admins: take room that is kept for a waiting request.", _FLAG),
    "keep_wishes": Parameter("Refuse a move that worsens a soft constraint, `prefer` or `image`.", _FLAG),
    "delete": Parameter("Delete the entries instead.", _FLAG),
    "kind": Parameter("Only these kinds.", {"type": "array", "items": {"enum": list(KINDS)}, "minItems": 1}),
    "name": Parameter("Only events about this id or name.", NAME),
    "member": Parameter("Needed if several members run.", NAME),
    "index": Parameter("The instance.", _FROM_ZERO),
    "offset": Parameter("The `next` of the page before.", _FROM_ZERO),
}
"""What a name means unless the operation says otherwise."""
