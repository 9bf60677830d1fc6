"""Connections that give each call to the quick lane or to aiohttp, and refuse submissions unparsed under overload."""

import asyncio
import math

from aiohttp import StreamReader, web

from ringyard.server.admission import Admission
from ringyard.server.connections import READ_BUFFER_BYTES, Connection, Connections, Patience
from ringyard.server.quick_lane.framing import Head, read_head
from ringyard.server.quick_lane.lane import QuickLane, on_the_wire
from ringyard.server.replies import problem_reply

_SUBMISSION_WEIGHT = 2
_SUBMISSIONS = (b"POST /v1/requests", b"POST /v1/batch")


class QuickConnections(Connections):
    """The protocol factory for a listening socket with a quick lane."""

    def __init__(self, server: web.Server, lane: QuickLane, admission: Admission, patience: Patience) -> None:
        super().__init__(server, patience)
        self.lane = lane
        self.admission = admission
        self.busy_reply = problem_reply(admission.refusal())
        self.arriving: set[Connection] = set()
        """Those whose POST aiohttp has read, and which will be weighed when the event loop gets to it."""

    def __call__(self) -> asyncio.Protocol:
        return _QuickConnection(self, self._server)

    @property
    def full(self) -> bool:
        """Whether a submission would be refused, whoever its tenant is."""
        arriving = len(self.arriving) + self.lane.arriving
        return self.admission.weight + _SUBMISSION_WEIGHT * arriving >= self.admission.ceiling

    def remove(self, connection: Connection) -> None:
        self.arriving.discard(connection)
        super().remove(connection)


class _QuickConnection(Connection):
    """One client's connection. It changes lanes only between calls, when neither lane has any."""

    __slots__ = ("_held", "_in_quick_call", "_owed", "_replied_at")
    _all: QuickConnections

    def __init__(self, connections: QuickConnections, server: web.Server) -> None:
        super().__init__(connections, server)
        self._held = b""
        """The start of a quick call, or what came while one is running."""
        self._in_quick_call = False
        self._owed = 0
        """How many bytes of the latest call are still to come. Below 0, for good, once that is in doubt."""
        self._replied_at = -math.inf

    def begin_call(self, body: StreamReader) -> None:
        self._all.arriving.discard(self)
        super().begin_call(body)

    def inspect(self) -> None:
        if self._held and not self._in_quick_call:
            self._choose_lane(self._held, may_hold=False)  # Deadlines are kept only for calls that aiohttp has.
        super().inspect()

    def data_received(self, data: bytes) -> None:
        if not data:  # aiohttp's own call, to go on with what it has.
            self._parse(data)
        elif self._in_quick_call:
            self._held += data
            if len(self._held) > READ_BUFFER_BYTES:
                self._socket.pause_reading()
        elif self._owed:
            self._owed -= len(data)
            self._parse(data)
        else:
            self._choose_lane(self._held + data, may_hold=True)

    def _choose_lane(self, data: bytes, *, may_hold: bool) -> None:
        """`data` starts a call."""
        self._held = b""
        head = read_head(data)
        owed = head.end - len(data) if head else -1
        if head and (owed == 0 or (owed > 0 and may_hold)) and self._is_idle() and self._take(head, data):
            return
        self._owed = owed
        self._parse(data)

    def _is_idle(self) -> bool:
        """Whether aiohttp has answered all that it was given, and the client has taken every reply."""
        answered = not self._request_count or (self._waiter is not None and not self._waiter.done())
        return answered and not self._socket.get_write_buffer_size()

    def _take(self, head: Head, data: bytes) -> bool:
        connections, whole = self._all, head.end == len(data)
        if whole and connections.full and head.action.partition(b"?")[0] in _SUBMISSIONS:
            self._socket.write(on_the_wire(connections.busy_reply))
            connections.admission.shed += 1
            connections.rest(self)
        elif (request := connections.lane.request(head, data, self._socket)) is None:
            return False
        elif whole:
            self._in_quick_call = True
            connections.waiting.pop(self, None)
            connections.lane.start(request, self._finish_quick_call, self._replied_at)
        else:
            self._held = data  # Many clients send the body apart.
        return True

    def _finish_quick_call(self, reply: bytes) -> None:
        self._in_quick_call, self._replied_at = False, self._loop.time()
        if self._socket.is_closing():
            return
        self._socket.write(reply)
        self._all.waiting[self] = self._all.tick
        if self._held:
            if len(self._held) > READ_BUFFER_BYTES:
                self._socket.resume_reading()
            self._choose_lane(self._held, may_hold=True)

    def _parse(self, data: bytes) -> None:
        if self.between_calls and data.startswith(b"POST") and b"\r\n\r\n" in data:
            self._all.arriving.add(self)
        super().data_received(data)
        # aiohttp queues a bad chunk as the next call, and would leave this one waiting for the rest of its body.
        if self._body is not None and not self._body.is_eof() and self._messages:
            self._body.set_exception(web.RequestPayloadError("a malformed chunk"))
