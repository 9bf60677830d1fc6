"""One line for each administrative call: who made it, what it was, and how it ended."""

import logging

from ringyard.api.roles import Access, Role
from ringyard.server.call import Call
from ringyard.server.route import Route
from scheduler.model.requests import RequestSpec

log = logging.getLogger("ringyard.changes")

_TARGET_CHARS = 1000


def is_administrative(route: Route, call: Call) -> bool:
    if route.access is Access.WRITE_REQUESTS:  # An admin's token can release, resize or move any tenant's request.
        by_admin = call.caller.role is Role.ADMIN and bool(call.caller.name)
        return by_admin and "{" in route.path and not route.path.endswith("/renew")
    return route.access is Access.ADMINISTER or route.access is Access.DESCRIBE_HOST


def log_change(call: Call, status: int | None) -> None:
    """Headers and bodies are left out, and the caller's own text is quoted, so that it cannot begin a line."""
    notes = "".join(f" ({note})" for note in call.notes)
    target = str(call.http.rel_url)[:_TARGET_CHARS]
    log.info("%s: %s %a%s: %s", _origin(call), call.http.method, target, notes, status or "cut short")


def log_execution(call: Call, spec: RequestSpec) -> None:
    """Before it is placed, since it may run even if the call fails."""
    if call.caller.name:
        log.info("%s: asks to run %s of tenant %s", _origin(call), spec.id, spec.tenant)


def _origin(call: Call) -> str:
    who = f"{call.caller.role} {call.caller.name}" if call.caller.name else "a caller without a token"
    return f"{call.replica.context.name}: {who} from {call.http.remote}"
