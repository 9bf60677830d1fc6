"""Read a call's body within the limits on its size, both as sent and as expanded."""

import zlib

from aiohttp import hdrs, web
from aiohttp.http import HttpProcessingError

from ringyard.server.admission import Ticket
from ringyard.server.replies import WrongMediaType
from scheduler import limits
from scheduler.errors import Invalid, TooLarge
from scheduler.names import shown

_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


async def read_body(request: web.BaseRequest, ticket: Ticket) -> bytes:
    try:
        if request.content.is_eof():
            body = request.content.read_nowait()
            _check_size(len(body))
            ticket.hold_bytes(len(body))
        else:
            body = await _await_body(request, ticket)
    except (web.RequestPayloadError, HttpProcessingError, ConnectionError):
        raise Invalid("the body cannot be read: it is cut short, or its chunks are malformed") from None
    encoding = request.headers.get(hdrs.CONTENT_ENCODING)
    return body if encoding is None else _expand(body, encoding.lower(), ticket)


async def _await_body(request: web.BaseRequest, ticket: Ticket) -> bytes:
    _check_size(request.content_length or 0)
    ticket.step_out()
    body = bytearray()
    while chunk := await request.content.readany():
        _check_size(len(body) + len(chunk))
        ticket.hold_bytes(len(chunk))
        body += chunk
    ticket.enter()
    return bytes(body)


def _expand(packed: bytes, encoding: str, ticket: Ticket) -> bytes:
    if encoding == "identity":
        return packed
    if encoding not in ("gzip", "deflate"):
        raise WrongMediaType(f"Content-Encoding: {shown(encoding)} is not accepted; send gzip, deflate or none")
    stream = zlib.decompressobj(_GZIP_OR_ZLIB)
    try:
        body = stream.decompress(packed, limits.BODY_BYTES + 1)
    except zlib.error:
        body = b""
    _check_size(len(body))
    if not stream.eof or stream.unused_data:
        raise Invalid(f"the body cannot be read: it is not one whole {encoding} stream")
    ticket.hold_bytes(len(body))
    return body


def _check_size(size: int) -> None:
    if size > limits.BODY_BYTES:
        raise TooLarge(f"the body is larger than the limit of {limits.BODY_BYTES} bytes")
