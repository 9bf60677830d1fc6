"""The simulated network: links, TCP connections, and the instants that faults aim at.

Links lag, are cut one way or both, and break with frames in flight. Faults are aimed, since by chance alone few would
fall inside a commit.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from random import Random
from typing import Generic, TypeVar

from chaos.simulation.loop import VirtualProcess


class Delay:
    """Draws the time that one message takes: mostly about `usual`, and now and then many times that."""

    def __init__(self, random: Random, usual: float, straggle_chance: float = 0.0) -> None:
        self.usual = usual
        self._draw = random.random
        self._straggle_chance = straggle_chance

    def __call__(self) -> float:
        chance = self._draw()
        return self.usual * (100 * self._draw() if chance < self._straggle_chance else 0.2 + 1.6 * chance)


class Wire:
    """One direction of a TCP connection.

    Delivers callbacks to a process, late but in order. What is blocked is kept, as TCP sends it again.
    """

    def __init__(self, delay: Delay, receiver: VirtualProcess) -> None:
        self.extra_seconds = 0.0
        self._delay = delay
        self._receiver = receiver
        self._loop = asyncio.get_running_loop()
        self._on_way: deque[tuple[float, Callable[..., object], tuple[object, ...]]] = deque()
        self._held_until = 0.0
        self._blocked = False
        self._awaited = False

    def send(self, callback: Callable[..., object], *args: object, not_before: float = 0.0) -> None:
        due = self._loop.time() + self._delay() + self.extra_seconds
        self._on_way.append((due if due > not_before else not_before, callback, args))
        if not self._awaited:
            self._await_next()

    def block(self, blocked: bool) -> None:
        self._blocked = blocked
        self._await_next()

    def hold_for(self, seconds: float) -> None:
        self._held_until = self._loop.time() + seconds

    def _await_next(self) -> None:
        if self._on_way and not (self._awaited or self._blocked):
            self._awaited = True
            due = max(self._on_way[0][0], self._held_until)
            self._loop.call_at(due, self._arrive, due, context=self._receiver.context)

    def _arrive(self, due: float) -> None:
        self._awaited = False
        if not self._blocked and self._held_until <= due:
            _, callback, args = self._on_way.popleft()
            callback(*args)
        if self._on_way:
            self._await_next()


class Countdown:
    """Calls back once a condition has held for so many seconds without a break."""

    def __init__(self, process: VirtualProcess, seconds: float, callback: Callable[[], None]) -> None:
        self._process = process
        self._seconds = seconds
        self._callback = callback
        self._timer: asyncio.TimerHandle | None = None

    def run_if(self, condition: bool) -> None:
        if condition:
            self._timer = self._timer or self._process.after(self._seconds, self._callback)
        elif self._timer:
            self._timer.cancel()
            self._timer = None


Who = TypeVar("Who")
What = TypeVar("What")


class FaultPoint(Generic[Who, What]):
    def __init__(self) -> None:
        self._waiting: dict[asyncio.Future[Who], Callable[[What], bool]] = {}

    def happen(self, who: Who, what: What) -> None:
        for future, wanted in self._waiting.items():
            if not future.done() and wanted(what):
                future.set_result(who)

    async def next(self, wanted: Callable[[What], bool], seconds: float) -> Who | None:
        """Returns before the clock moves on from that instant; or None, if it does not come in time."""
        future: asyncio.Future[Who] = asyncio.get_running_loop().create_future()
        self._waiting[future] = wanted
        try:
            await asyncio.wait([future], timeout=seconds)
        finally:
            del self._waiting[future]
        return future.result() if future.done() else None


Path = tuple[str, str]
"""A sender's name and a receiver's."""


class LinkEnd:
    """One replica's end of a link: a `Channel`."""

    other: "LinkEnd"

    def __init__(self, network: "Network", process: VirtualProcess, peer: VirtualProcess) -> None:
        self.process = process
        self.path = process.name, peer.name
        self.out = Wire(network.delay, peer)
        self.ended = False
        self._network = network
        self._inbox: deque[bytes] = deque()
        self._reader: asyncio.Future[None] | None = None
        self._silence = Countdown(process, network.silence_seconds, self.end)

    async def send(self, frame: bytes) -> None:
        if self.ended:
            raise ConnectionError("the link has ended")
        self.out.send(self.other._arrive, frame)
        self._network.sent.happen(self, frame)

    async def receive(self) -> bytes | None:
        while not (self._inbox or self.ended):
            self._reader = asyncio.get_running_loop().create_future()
            await self._reader
        return self._inbox.popleft() if self._inbox else None

    async def close(self) -> None:
        self.end()

    def end(self, linger: float = 0.0) -> None:
        """The other end finds out after the frames that were sent before, all of them `linger` seconds late."""
        if self.ended:
            return
        self.ended = True
        self._silence.run_if(False)
        if linger:
            self.out.hold_for(linger)
        self.out.send(self.other.end)
        self._wake_reader()

    def review(self) -> None:
        network = self._network
        if not self.process.alive:
            self.end()
        self.out.block(self.path in network.cut)
        self.out.extra_seconds = network.slow.get(self.path, 0.0)
        self._silence.run_if(not self.ended and (self.other.path in network.cut or self.other.process.paused))

    def _arrive(self, frame: bytes) -> None:
        if not self.ended:
            self._inbox.append(frame)
            self._wake_reader()

    def _wake_reader(self) -> None:
        if self._reader and not self._reader.done():
            self._reader.set_result(None)


class Network:
    def __init__(self, delay: Delay, silence_seconds: float) -> None:
        """An end that hears nothing for `silence_seconds` closes. Call `review` after changing `cut` or `slow`."""
        self.delay = delay
        self.silence_seconds = silence_seconds
        self.cut: list[Path] = []
        self.slow: dict[Path, float] = {}
        self.ends: list[LinkEnd] = []
        self.sent = FaultPoint[LinkEnd, bytes]()

    def passes(self, one: VirtualProcess, other: VirtualProcess) -> bool:
        return not (other.paused or (one.name, other.name) in self.cut or (other.name, one.name) in self.cut)

    def connect(self, one: VirtualProcess, other: VirtualProcess) -> tuple[LinkEnd, LinkEnd]:
        near, far = LinkEnd(self, one, other), LinkEnd(self, other, one)
        near.other, far.other = far, near
        self.ends += near, far
        self.review()
        return near, far

    def review(self) -> None:
        self.ends = [end for end in self.ends if not (end.ended and end.other.ended)]
        for end in self.ends:
            end.review()
