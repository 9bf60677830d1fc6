"""The fault-injecting TCP proxy, and the wire formats that it reads.

A cut stalls bytes and loses none, as TCP would: what was sent arrives after the cut has healed.
"""

import asyncio
import contextlib
import itertools
import re
import struct
from collections.abc import AsyncIterator, Callable, Collection, Iterator
from dataclasses import dataclass, field

from coordinator.calls import HOLD, SETTLE
from ring.link import Message, MessageKind, unpack_frame
from ringyard.local.process import LOOPBACK
from scheduler.model.records import REQUESTS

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
    return message.kind == MessageKind.CALL and message.name == HOLD.name and not HOLD.read_question(message.body).frees


def is_answer(message: Message) -> bool:
    return message.kind == MessageKind.ANSWER


def settles_a_hold(message: Message) -> bool:
    return message.name == SETTLE.name


ZOOKEEPER = "ZooKeeper"

_FRAMES_IN_TRANSIT = 256
_POLL_SECONDS = 0.01
_ENDED = (OSError, asyncio.IncompleteReadError, asyncio.LimitOverrunError)

Direction = tuple[str, str]
"""Who sends, and who receives."""
Frames = AsyncIterator[tuple[bytes, bool]]


@dataclass(eq=False)
class Impairment:
    ways: Collection[Direction]
    delay: float | None = None
    """None is a cut."""
    frames: int = 0
    """How many it has held up."""


@dataclass(eq=False)
class Connection:
    caller: str
    callee: str
    writers: list[asyncio.StreamWriter] = field(default_factory=list)

    def drop(self) -> None:
        for writer in self.writers:
            writer.transport.abort()


Tap = Callable[[Connection, Direction, bytes], None]
"""Sees each frame just before it is passed on, which does not happen if the tap drops the connection."""


class Proxy:
    """A TCP proxy before every replica and ZooKeeper node, which can stall, delay, watch and drop traffic."""

    def __init__(self) -> None:
        self._impairments: list[Impairment] = []
        self._taps: list[Tap] = []
        self._servers: list[asyncio.Server] = []
        self._relays: set[asyncio.Task[None]] = set()

    async def to_zookeeper(self, caller: str, port: int) -> int:
        """Returns the port at which `caller` reaches that node."""
        return await self._listen(caller, ZOOKEEPER, port)

    async def to_replica(self, callee: str, port: int) -> int:
        """Returns the port at which all its peers reach it. Their handshake says who they are."""
        return await self._listen("", callee, port)

    @contextlib.contextmanager
    def impair(self, ways: Collection[Direction], delay: float | None = None) -> Iterator[Impairment]:
        self._impairments.append(impairment := Impairment(ways, delay))
        try:
            yield impairment
        finally:
            self._impairments.remove(impairment)

    @contextlib.contextmanager
    def tap(self, tap: Tap) -> Iterator[None]:
        self._taps.append(tap)
        try:
            yield
        finally:
            self._taps.remove(tap)

    async def close(self) -> None:
        for server in self._servers:
            server.close()
        for relay in self._relays:
            relay.cancel()
        await asyncio.gather(*self._relays, return_exceptions=True)

    async def _listen(self, caller: str, callee: str, port: int) -> int:
        def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            relay = asyncio.create_task(self._relay(Connection(caller, callee, [writer]), reader, port))
            self._relays.add(relay)
            relay.add_done_callback(self._relays.discard)

        self._servers.append(server := await asyncio.start_server(accept, LOOPBACK, 0))
        return int(server.sockets[0].getsockname()[1])

    async def _relay(self, connection: Connection, from_caller: asyncio.StreamReader, port: int) -> None:
        try:
            head = b""
            if connection.callee != ZOOKEEPER:
                head = await read_http_head(from_caller)
                connection.caller = caller_in(head)
            from_callee, to_callee = await asyncio.open_connection(LOOPBACK, port)
            connection.writers.append(to_callee)
            up, down = (connection.caller, connection.callee), (connection.callee, connection.caller)
            await asyncio.gather(
                self._pump(connection, up, _frames(from_caller, connection, head), to_callee),
                self._pump(connection, down, _frames(from_callee, connection), connection.writers[0]),
            )
        except _ENDED:
            pass
        finally:
            connection.drop()

    async def _pump(self, connection: Connection, way: Direction, frames: Frames, writer: asyncio.StreamWriter) -> None:
        loop = asyncio.get_running_loop()
        transit: asyncio.Queue[tuple[float, bytes, bool]] = asyncio.Queue(_FRAMES_IN_TRANSIT)

        async def take_in() -> None:
            async for frame, whole in frames:
                await transit.put((loop.time(), frame, whole))
            await transit.put((loop.time(), b"", False))

        intake = asyncio.create_task(take_in())
        try:
            while True:
                sent, frame, whole = await transit.get()
                await self._hold_up(way, sent)
                if not frame:  # The end of a stream is held up like its data.
                    return
                for tap in tuple(self._taps) if whole else ():
                    tap(connection, way, frame)
                if writer.is_closing():
                    return
                writer.write(frame)
                await writer.drain()
        except OSError:
            pass
        finally:
            intake.cancel()
            writer.close()

    async def _hold_up(self, way: Direction, sent: float) -> None:
        for impairment in [each for each in self._impairments if way in each.ways]:
            impairment.frames += 1
            if impairment.delay is not None:
                await asyncio.sleep(sent + impairment.delay - asyncio.get_running_loop().time())
            while impairment.delay is None and impairment in self._impairments:
                await asyncio.sleep(_POLL_SECONDS)


async def _frames(reader: asyncio.StreamReader, connection: Connection, head: bytes = b"") -> Frames:
    """Each piece of a stream, and whether it is a frame of its protocol."""
    with contextlib.suppress(*_ENDED):
        if connection.callee == ZOOKEEPER:
            while True:
                yield await read_zookeeper_frame(reader), True
        head = head or await read_http_head(reader)
        yield head, False
        while opens_a_websocket(head):
            yield await read_websocket_frame(reader), True
        while rest := await reader.read(2**16):
            yield rest, False
