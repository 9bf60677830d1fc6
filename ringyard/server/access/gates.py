"""Authentication: by a token or, without tokens, by the caller being the replica's own user and not a web page."""

import ipaddress
import os
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Protocol
from weakref import WeakSet

from aiohttp import hdrs, web

from ring.socket_owners import peer_uid
from ringyard.api.roles import ANYONE, Caller, Forbidden, Unauthenticated
from ringyard.server.access.tokens import Keyring
from ringyard.server.replies import WrongMediaType
from scheduler.model.names import shown

_AUTHORITY = re.compile(r"(?:\[([^\]]+)\]|([^:]*))(?::[0-9]*)?")
_SENT_WITHOUT_ASKING = ("", "text/plain", "application/x-www-form-urlencoded", "multipart/form-data")
"""For any other content type a browser first asks the server, and this one never agrees."""


class Gate(Protocol):
    def identify(self, request: web.BaseRequest) -> Caller:
        """Raises a `Fault` for a call that may not come in."""


class TokenGate:
    def __init__(self, keyring: Keyring) -> None:
        self._keyring = keyring

    def identify(self, request: web.BaseRequest) -> Caller:
        scheme, _, token = request.headers.get(hdrs.AUTHORIZATION, "").partition(" ")
        if scheme.lower() != "bearer":
            raise Unauthenticated("this call needs a token: send `Authorization: Bearer TOKEN`, or set RINGYARD_TOKEN")
        caller = self._keyring.find(token.strip())
        if caller is None:
            raise Unauthenticated("the token is unknown, or has been revoked")
        return caller


class BrowserGate:
    """Lets any program in, but no page of another site."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        self._names = frozenset(name.lower().rstrip(".") for name in ("localhost", *names))

    def identify(self, request: web.BaseRequest) -> Caller:
        headers = request.headers
        host = headers.get(hdrs.HOST, "")
        if not _is_ours(host, self._names):
            raise Forbidden(
                f"Host: {shown(host)} is not a known name of this replica; add it to --allowed-host, or use --tokens"
            )
        origin = headers.get(hdrs.ORIGIN)
        if origin is not None and origin not in (f"http://{host}", f"https://{host}"):
            raise Forbidden(f"Origin: a page from {shown(origin)} may not call this replica")
        # A page's plain GET carries no Origin. Following a link is harmless, as the page never sees the reply.
        if headers.get("Sec-Fetch-Site") in ("cross-site", "same-site") and headers.get("Sec-Fetch-Dest") != "document":
            raise Forbidden("a page from another site may not call this replica")
        content_type = headers.get(hdrs.CONTENT_TYPE, "")
        if content_type != "application/json" and request.body_exists:
            _check_content_type(content_type)
        return ANYONE


class OwnerGate:
    """Lets only the replica's own user and root through to `inner`. Any other user could have a worker run anything."""

    def __init__(self, inner: Gate) -> None:
        self._inner = inner
        self._owner = os.geteuid()
        self._admitted: WeakSet[object] = WeakSet()

    def identify(self, request: web.BaseRequest) -> Caller:
        transport = request.transport
        if transport not in self._admitted:
            uid = peer_uid(transport) if transport else None
            if uid not in (self._owner, 0):
                found = "this caller's user cannot be told" if uid is None else f"this caller is user {uid}"
                raise Forbidden(
                    f"without tokens, this replica serves only root and the user who started it ({self._owner}), "
                    f"and {found}; to share it, start it with --tokens"
                )
            self._admitted.add(transport)
        return self._inner.identify(request)


def _check_content_type(content_type: str) -> None:
    if content_type.partition(";")[0].strip().lower() in _SENT_WITHOUT_ASKING:
        found = f"{shown(content_type)} is not accepted" if content_type else "the header is missing"
        raise WrongMediaType(f"Content-Type: {found}; send the body with `Content-Type: application/json`")


@lru_cache(maxsize=64)
def _is_ours(host: str, names: frozenset[str]) -> bool:
    """A page that has pointed its own name at this replica still sends that name. It cannot do so with an address."""
    match = _AUTHORITY.fullmatch(host)
    if match is None:
        return False
    name = (match[1] or match[2]).lower().rstrip(".")
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return not host or name in names
    return True
