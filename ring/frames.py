"""The link's wire format: each frame is a msgpack list of messages, each `[kind, number, name, body]`."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import msgpack

from ring.codec import pack

FRAME_BYTES = 64 * 2**20
_HEADERS = msgpack.Packer()


class Kind(IntEnum):
    CALL = 0
    NOTICE = 1
    ANSWER = 2
    FAILURE = 3


class Message(NamedTuple):
    kind: int
    number: int
    """Pairs an answer or a failure with its call."""
    name: str
    """The method that is called, or the class of a failure."""
    body: Any


class BadFrame(ValueError):
    pass


def pack_message(message: Message) -> bytes:
    return pack(message)


def join_frame(packed: Sequence[bytes]) -> bytes:
    return b"".join((_HEADERS.pack_array_header(len(packed)), *packed))


def pack_frame(messages: Sequence[Message]) -> bytes:
    return join_frame([pack_message(message) for message in messages])


def unpack_frame(frame: bytes) -> list[Message]:
    try:
        messages = [Message(*fields) for fields in msgpack.unpackb(frame)]
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        raise BadFrame(f"not a list of messages: {type(error).__name__}") from None
    for kind, number, name, body in messages:
        if not (isinstance(kind, int) and 0 <= kind < len(Kind) and isinstance(number, int) and isinstance(name, str)):
            raise BadFrame("a message has a malformed header")
        if kind == Kind.FAILURE and not _is_failure(body):
            raise BadFrame("a failure is not a sentence with its facts")
    return messages


def _is_failure(body: object) -> bool:
    match body:
        case [str(), dict(facts)]:
            return all(isinstance(name, str) and name not in ("self", "detail") for name in facts)
    return False
