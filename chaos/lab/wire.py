"""Just enough of ZooKeeper's and the link's wire formats for the proxy to aim at a moment."""

import asyncio
import itertools
import re
import struct

from coordinator.calls import HOLD, SETTLE
from ring.frames import Kind, Message, unpack_frame
from scheduler.records import REQUESTS

_TRANSACTION = struct.pack(">i", 14)  # ZooKeeper's opcode `multi`, which follows the length and the call's number.
_FINAL_BINARY_FRAME = 0x82
_MASKED = 0x80
_EXTENDED_LENGTH_BYTES = {126: 2, 127: 8}
_CALLER = re.compile(rb"^Ringyard-From: *(\S+)\r$", re.IGNORECASE | re.MULTILINE)


async def read_zookeeper_frame(reader: asyncio.StreamReader) -> bytes:
    length = await reader.readexactly(4)
    return length + await reader.readexactly(int.from_bytes(length))


def call_number(frame: bytes) -> bytes:
    """The same in a call and in its answer."""
    return frame[4:8]


def commits_a_request(frame: bytes) -> bool:
    return frame[8:12] == _TRANSACTION and REQUESTS.encode() in frame


async def read_http_head(reader: asyncio.StreamReader) -> bytes:
    return await reader.readuntil(b"\r\n\r\n")


def caller_in(head: bytes) -> str:
    match = _CALLER.search(head)
    return match[1].decode() if match else ""


def opens_a_websocket(head: bytes) -> bool:
    return b"upgrade: websocket" in head.lower()


async def read_websocket_frame(reader: asyncio.StreamReader) -> bytes:
    head = await reader.readexactly(2)
    length = head[1] & ~_MASKED
    if extra := await reader.readexactly(_EXTENDED_LENGTH_BYTES.get(length, 0)):
        length = int.from_bytes(extra)
    return head + extra + await reader.readexactly(length + (4 if head[1] & _MASKED else 0))


def link_messages(frame: bytes) -> list[Message]:
    if frame[0] != _FINAL_BINARY_FRAME:
        return []
    payload = frame[2 + _EXTENDED_LENGTH_BYTES.get(frame[1] & ~_MASKED, 0) :]
    if frame[1] & _MASKED:
        payload = bytes(byte ^ mask for byte, mask in zip(payload[4:], itertools.cycle(payload[:4])))
    return unpack_frame(payload)


def asks_for_a_hold(message: Message) -> bool:
    """To place, that is. Releases take holds too."""
    return message.kind == Kind.CALL and message.name == HOLD.name and not HOLD.read_question(message.body).frees


def is_answer(message: Message) -> bool:
    return message.kind == Kind.ANSWER


def settles_a_hold(message: Message) -> bool:
    return message.name == SETTLE.name
