"""The link's wire format: each frame is a msgpack list of messages, each `[kind, number, name, body]`."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import msgpack
import msgspec

FRAME_BYTES = 64 * 2**20
_HEADERS = msgpack.Packer()


class Kind(IntEnum):
    CALL = 0
    NOTICE = 1
    ANSWER = 2
    FAILURE = 3


class Message(NamedTuple):
    kind: Kind
    number: int
    """Pairs an answer or a failure with its call."""
    name: str
    """The method that is called, or the class of a failure."""
    body: msgspec.Raw
    """Left packed until its type is known, so that it is read in one pass."""


class BadFrame(ValueError):
    pass


_pack = msgspec.msgpack.Encoder().encode
_MESSAGES = msgspec.msgpack.Decoder(list[Message])
_FAILURE = msgspec.msgpack.Decoder(tuple[str, dict[str, Any]])


def pack_message(kind: Kind, number: int, name: str, body: object) -> bytes:
    return _pack((kind, number, name, body))


def join_frame(packed: Sequence[bytes]) -> bytes:
    return b"".join((_HEADERS.pack_array_header(len(packed)), *packed))


def pack_frame(messages: Sequence[tuple[Kind, int, str, object]]) -> bytes:
    return join_frame([pack_message(*message) for message in messages])


def unpack_frame(frame: bytes) -> list[Message]:
    try:
        return _MESSAGES.decode(frame)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise BadFrame(f"not a list of messages: {type(error).__name__}") from None


def unpack_failure(message: Message) -> tuple[str, dict[str, Any]]:
    """Its sentence and its facts."""
    try:
        detail, facts = _FAILURE.decode(message.body)
    except (msgspec.DecodeError, ValueError, TypeError, OverflowError, RecursionError):
        raise BadFrame("a failure is not a sentence with its facts") from None
    if "self" in facts or "detail" in facts:
        raise BadFrame("a failure has a fact with a reserved name")
    return detail, facts
