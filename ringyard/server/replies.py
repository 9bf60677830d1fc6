"""JSON replies, and failures as RFC 9457 problem documents."""

from http import HTTPStatus
from typing import Any

import msgspec
from aiohttp import web

from ring.errors import Fault
from ringyard.api.replies import STATUS
from scheduler.model.errors import Invalid, Refusal

_ENCODER = msgspec.json.Encoder(decimal_format="number")
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}


class WrongMediaType(Invalid):
    """The body's type or encoding is not accepted."""


class BareReply(msgspec.Struct, frozen=True, gc=False):
    """JSON or nothing, and no headers of its own. Far cheaper to make than a `web.Response`."""

    status: int
    body: bytes | None = None

    def as_response(self) -> web.Response:
        return web.Response(body=self.body, status=self.status, content_type="application/json" if self.body else None)


NO_CONTENT = BareReply(204)


def bare_reply(body: object, status: int) -> BareReply:
    return BareReply(status, _ENCODER.encode(body))


def reply(body: object, status: int = 200) -> web.Response:
    return web.Response(body=_ENCODER.encode(body), status=status, content_type="application/json")


def problem(fault: Fault, status: int | None = None) -> dict[str, Any]:
    status = status or _status(fault)
    title = HTTPStatus(status).phrase
    return {
        "type": "about:blank",
        "title": title,
        "status": status,
        "code": fault.code,
        "detail": fault.detail,
    } | fault.facts


def failed_entry(fault: Fault) -> dict[str, Any]:
    """For a call whose entries each have a result of their own."""
    document = problem(fault)
    return {"status": document["status"], "body": document}


def problem_reply(fault: Fault, status: int | None = None) -> web.Response:
    document = problem(fault, status)
    return web.Response(
        body=_ENCODER.encode(document),
        status=document["status"],
        content_type="application/problem+json",
        headers=_HEADERS.get(document["status"]),
    )


def _status(fault: Fault) -> int:
    if isinstance(fault, WrongMediaType):
        return 415
    return 409 if isinstance(fault, Refusal) else STATUS.get(fault.code, 500)
