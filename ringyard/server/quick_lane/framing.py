"""Know where a call ends from its first bytes, if it is framed beyond doubt. Any other is left to aiohttp's parser."""

import re
from functools import lru_cache

from msgspec import Struct
from multidict import CIMultiDict, CIMultiDictProxy

_HEAD_BYTES = 4096
_REQUEST_LINE = re.compile(rb"((?:GET|POST|PUT|DELETE) /[!-~]*+) HTTP/1\.1\r\n")
_HEADER_LINES = re.compile(rb"(?:[A-Za-z0-9-]++:[ -~]*+\r\n){1,50}")
_LENGTH = re.compile(r"[0-9]{1,8}")
_NOT_PLAIN = ("Transfer-Encoding", "Content-Encoding", "Expect", "Upgrade", "Proxy-Connection")


class Head(Struct, frozen=True, gc=False):
    action: bytes
    """The method and the target."""
    headers: CIMultiDictProxy[str]
    body_start: int
    end: int


def read_head(data: bytes) -> Head | None:
    """None unless `data` starts with a whole, plain HTTP/1.1 head, after which the connection stays open."""
    line = _REQUEST_LINE.match(data, 0, _HEAD_BYTES)
    blank_line = data.find(b"\r\n\r\n", 0, _HEAD_BYTES) + 2
    if line is None or (parsed := _read_headers(data[line.end() : blank_line])) is None:
        return None
    return Head(line[1], parsed[0], blank_line + 2, blank_line + 2 + parsed[1])


@lru_cache(maxsize=256)  # A client sends much the same with every call.
def _read_headers(lines: bytes) -> tuple[CIMultiDictProxy[str], int] | None:
    """With the length of the body."""
    if not _HEADER_LINES.fullmatch(lines):
        return None
    headers: CIMultiDict[str] = CIMultiDict()
    for line in lines.decode().splitlines():
        name, _, value = line.partition(":")
        if name in headers:
            return None
        headers[name] = value.strip()
    length = headers.get("Content-Length", "0")
    stays_open = headers.get("Connection", "keep-alive").lower() == "keep-alive"
    if (
        "Host" in headers
        and stays_open
        and _LENGTH.fullmatch(length)
        and not any(map(headers.__contains__, _NOT_PLAIN))
    ):
        return CIMultiDictProxy(headers), int(length)
    return None
