"""The RPC link between replicas: typed calls, their wire format and the shared secret.

On the wire, each frame is a msgpack list of messages, each `[kind, number, name, body]`.
"""

import asyncio
import hmac
import itertools
import logging
import secrets
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property, partial
from typing import Any, Generic, NamedTuple, Protocol, TypeVar, cast

import msgpack
import msgspec

from ring.codec import to_plain
from ring.errors import Fault, Unavailable, Unreachable, rebuild_fault
from ring.hashring import RingMember
from ring.store import Create, Store
from ring.tasks import Tasks

FRAME_BYTES = 64 * 2**20
_HEADERS = msgpack.Packer()


class MessageKind(IntEnum):
    CALL = 0
    NOTICE = 1
    ANSWER = 2
    FAILURE = 3


class Message(NamedTuple):
    kind: MessageKind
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


def pack_message(kind: MessageKind, number: int, name: str, body: object) -> bytes:
    return _pack((kind, number, name, body))


def join_frame(packed: Sequence[bytes]) -> bytes:
    return b"".join((_HEADERS.pack_array_header(len(packed)), *packed))


def pack_frame(messages: Sequence[tuple[MessageKind, int, str, object]]) -> bytes:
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


log = logging.getLogger(__name__)

Q = TypeVar("Q")
A = TypeVar("A")

_REDIAL_SECONDS = 0.2
_UNHURRIED_SECONDS = 0.02
_MESSAGES_PER_FRAME = 128
_FULL_FRAME_BYTES = 2**20
OUTBOX_BYTES = FRAME_BYTES
CALLS_FROM_PEERS = 16_384


@dataclass(frozen=True)
class Method(Generic[Q, A]):
    name: str
    question: type[Q]
    answer: type[A]
    unhurried: bool = False
    """While other calls flow, its messages wait briefly for their next frame, as a frame of its own is dear."""
    urgent: bool = False
    """Its callers have other peers to turn to, so it fails as soon as the peer has fallen silent."""

    @cached_property
    def read_question(self) -> Callable[[msgspec.Raw], Q]:
        return msgspec.msgpack.Decoder(self.question).decode

    @cached_property
    def read_answer(self) -> Callable[[msgspec.Raw], A]:
        return msgspec.msgpack.Decoder(self.answer).decode


class Channel(Protocol):
    """An ordered stream of frames that ends by itself when the other side falls silent."""

    async def send(self, frame: bytes) -> None:
        """Raises `ConnectionError` once the channel has ended."""

    async def receive(self) -> bytes | None:
        """None once the channel has ended."""

    async def close(self) -> None: ...


Dial = Callable[[RingMember], Awaitable[Channel]]
"""Opens a channel to that very incarnation of a member, or raises `ConnectionError`."""


class _Connection:
    """A persistent connection to one peer.

    Whatever is posted during one turn of the event loop leaves in one frame.
    """

    def __init__(self, channel: Channel) -> None:
        self.calls: dict[int, asyncio.Future[Any]] = {}
        self.urgent: dict[int, asyncio.Future[Any]] = {}
        self._channel = channel
        self._outbox: deque[bytes] = deque()
        self._outbox_bytes = 0
        self._posted = asyncio.Event()
        self.loop = asyncio.get_running_loop()
        self._flowing_until = 0.0
        self._late_flush: asyncio.TimerHandle | None = None

    def post(self, packed: bytes, *, unhurried: bool = False, notice: bool = False) -> bool:
        """False, and nothing is sent, if the peer has left too much unread."""
        if self._outbox_bytes >= OUTBOX_BYTES:
            return False
        self._outbox.append(packed)
        self._outbox_bytes += len(packed)
        if not unhurried and not notice:
            self._flowing_until = self.loop.time() + _UNHURRIED_SECONDS
        if not unhurried or self.loop.time() >= self._flowing_until:
            self._posted.set()
        elif self._late_flush is None:
            self._late_flush = self.loop.call_later(_UNHURRIED_SECONDS, self._posted.set)
        return True

    async def close(self) -> None:
        await self._channel.close()

    async def run(self, on_message: Callable[["_Connection", Message], None]) -> None:
        sender = asyncio.create_task(self._send())
        try:
            while (frame := await self._channel.receive()) is not None:
                for message in unpack_frame(frame):
                    on_message(self, message)
        except BadFrame as error:
            log.warning("closing a link: %s", error)
        finally:
            sender.cancel()

    async def _send(self) -> None:
        try:
            while True:
                await self._posted.wait()
                self._posted.clear()
                if self._late_flush:
                    self._late_flush.cancel()
                    self._late_flush = None
                while self._outbox:
                    await self._channel.send(self._next_frame())
        except Exception as error:
            if not isinstance(error, ConnectionError):
                log.exception("closing a link that cannot send")
            await self.close()

    def _next_frame(self) -> bytes:
        packed = [self._outbox.popleft()]
        size = len(packed[0])
        while self._outbox and len(packed) < _MESSAGES_PER_FRAME and size + len(self._outbox[0]) <= _FULL_FRAME_BYTES:
            packed.append(self._outbox.popleft())
            size += len(packed[-1])
        self._outbox_bytes -= size
        return join_frame(packed)


class Link:
    """This replica's calls to every member, itself included, and its answers to theirs."""

    def __init__(self, name: str, dial: Dial, tasks: Tasks) -> None:
        self._name = name
        self._dial = dial
        self._tasks = tasks
        self._handlers: dict[str, tuple[Method[Any, Any], Callable[[Any], Awaitable[Any]]]] = {}
        self._dialers: dict[RingMember, asyncio.Task[None]] = {}
        self._connections: dict[str, _Connection] = {}
        self._numbers = itertools.count(1)
        self._answering = 0
        self._silent: set[str] = set()

    def serve(self, method: Method[Q, A], handler: Callable[[Q], Awaitable[A]]) -> None:
        """A handler that returns a future saves the task that a coroutine needs."""
        self._handlers[method.name] = (method, handler)

    def intercept(self, wrapper: Callable[[str, Callable[[Any], Awaitable[Any]], Any], Awaitable[Any]]) -> None:
        """Answer the methods served so far by `wrapper(name, handler, question)`."""
        for name, (method, handler) in list(self._handlers.items()):
            self.serve(method, partial(wrapper, name, handler))

    def follow(self, members: Mapping[str, RingMember]) -> None:
        """Keep a connection to each of these. Calls to anyone else fail now, rather than at their deadline."""
        for member in list(self._dialers):
            if members.get(member.name) != member:
                self._dialers.pop(member).cancel()
                self._silent.discard(member.name)
        for member in members.values():
            if member.name != self._name and member not in self._dialers:
                self._dialers[member] = self._tasks.start(self._keep_connected(member))

    def reaches(self, peer: str) -> bool:
        return peer == self._name or (peer in self._connections and peer not in self._silent)

    def set_silent(self, peer: str, silent: bool) -> None:
        """A peer that is paused keeps its connection for a while, but should be given no urgent call."""
        if not silent:
            self._silent.discard(peer)
            return
        self._silent.add(peer)
        for future in self._connections[peer].urgent.values() if peer in self._connections else ():
            if not future.done():
                future.set_exception(Unavailable(f"replica {peer} has fallen silent"))

    async def call(self, peer: str, method: Method[Q, A], question: Q) -> A:
        """Raises the handler's `Fault`; `Unreachable` if nothing was sent; or `Unavailable` if no answer came."""
        answer: A
        if peer == self._name:
            if method.name not in self._handlers:
                raise Unreachable(f"replica {peer} runs without the call {method.name!r}")
            answer = await self._handlers[method.name][1](question)
            return answer
        connection = self._connections.get(peer)
        if connection is None or (method.urgent and peer in self._silent):
            raise Unreachable(f"replica {peer} cannot be reached")
        number = next(self._numbers)
        if not connection.post(
            pack_message(MessageKind.CALL, number, method.name, question), unhurried=method.unhurried
        ):
            raise Unreachable(f"replica {peer} is not reading its calls")
        connection.calls[number] = future = connection.loop.create_future()
        if method.urgent:
            connection.urgent[number] = future
        try:
            return method.read_answer(await future)
        finally:
            connection.urgent.pop(number, None)
            del connection.calls[number]

    def notify(self, peer: str, method: Method[Q, Any], question: Q) -> None:
        """Send to another replica without waiting for an answer, or for a connection."""
        if connection := self._connections.get(peer):
            connection.post(pack_message(MessageKind.NOTICE, 0, method.name, question), notice=True)

    async def accept(self, channel: Channel) -> None:
        """Answer the calls on a channel that a peer opened, until it ends."""
        await _Connection(channel).run(self._on_message)

    async def _keep_connected(self, member: RingMember) -> None:
        while True:
            try:
                await self._use(member, await self._dial(member))
            except ConnectionError as error:
                log.debug("%s: cannot reach %s: %s", self._name, member.name, error)
            except Exception:  # Nothing else would dial this member again.
                log.exception("%s: the link to %s failed", self._name, member.name)
            await asyncio.sleep(_REDIAL_SECONDS)

    async def _use(self, member: RingMember, channel: Channel) -> None:
        self._connections[member.name] = connection = _Connection(channel)
        try:
            await connection.run(self._on_message)
        finally:
            if self._connections.get(member.name) is connection:
                del self._connections[member.name]
            for future in connection.calls.values():
                if not future.done():
                    future.set_exception(Unavailable(f"replica {member.name} did not answer"))
            await channel.close()

    def _on_message(self, connection: _Connection, message: Message) -> None:
        kind, number, name, body = message
        if kind <= MessageKind.NOTICE:
            self._answer(connection, message)
        elif (future := connection.calls.get(number)) and not future.done():
            if kind is MessageKind.ANSWER:
                future.set_result(body)
            else:
                future.set_exception(rebuild_fault(name, *unpack_failure(message)))

    def _answer(self, connection: _Connection, call: Message) -> None:
        try:
            # A notice waits for nothing, and may end a hold that the calls are waiting for.
            if self._answering >= CALLS_FROM_PEERS and call.kind is MessageKind.CALL:
                raise Unreachable(f"replica {self._name} is at its limit of {CALLS_FROM_PEERS} calls from peers")
            if call.name not in self._handlers:
                raise Unreachable(f"replica {self._name} runs a release without the call {call.name!r}")
            method, handler = self._handlers[call.name]
            work = handler(method.read_question(call.body))
        except Exception as error:
            self._reply(connection, call, self._failure(call, error), unhurried=False)
            return
        self._answering += 1
        future = work if isinstance(work, asyncio.Future) else self._tasks.start(cast("Coroutine[Any, Any, Any]", work))
        future.add_done_callback(partial(self._answered, connection, call, method))

    def _answered(
        self, connection: _Connection, call: Message, method: Method[Any, Any], outcome: asyncio.Future[Any]
    ) -> None:
        self._answering -= 1
        if outcome.cancelled():
            return
        try:
            reply = pack_message(MessageKind.ANSWER, call.number, "", outcome.result())
        except Exception as error:
            reply = self._failure(call, error)
        self._reply(connection, call, reply, unhurried=method.unhurried)

    def _failure(self, call: Message, error: Exception) -> bytes:
        if isinstance(error, Fault):
            return pack_message(
                MessageKind.FAILURE, call.number, type(error).__name__, (error.detail, to_plain(error.facts))
            )
        log.error("%s: the call %r failed", self._name, call.name, exc_info=error)
        return pack_message(
            MessageKind.FAILURE, call.number, "Unavailable", (f"replica {self._name} failed; see its log", {})
        )

    def _reply(self, connection: _Connection, call: Message, reply: bytes, *, unhurried: bool) -> None:
        if call.kind is MessageKind.CALL and not connection.post(reply, unhurried=unhurried):
            self._tasks.start(connection.close())  # Which tells the caller that no answer will come.


SECRET_PATH = "/link-secret"


class LinkSecret:
    """The secret by which replicas authenticate each other. Whoever can read the store has it."""

    def __init__(self, store: Store, make: Callable[[], bytes] = secrets.token_bytes) -> None:
        self._store = store
        self._make = make
        self._secret: bytes | None = None

    async def sign(self, claim: str) -> bytes:
        secret = self._secret or await self._read()
        return hmac.digest(secret, claim.encode(errors="replace"), "sha256").hex().encode()

    async def verify(self, claim: str, proof: bytes) -> bool:
        if hmac.compare_digest(await self.sign(claim), proof):
            return True
        await self._read()  # It may have been replaced.
        return hmac.compare_digest(await self.sign(claim), proof)

    def forget(self) -> None:
        self._secret = None

    async def _read(self) -> bytes:
        await self._store.sync()
        (node,) = await self._store.read([SECRET_PATH])
        if node is None:
            await self._store.commit([Create(SECRET_PATH, self._make())])  # Of rivals one wins, and all read that.
            (node,) = await self._store.read([SECRET_PATH])
        if node is None or not node.data:
            raise Unavailable("the link's secret is missing from the store")
        self._secret = node.data
        return node.data
