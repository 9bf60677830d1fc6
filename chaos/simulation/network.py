"""The links between replicas: they lag, are cut one way or both, and break with frames still on their way."""

import asyncio
from collections import deque

from chaos.simulation.loop import Process
from chaos.simulation.moments import Moment
from chaos.simulation.wire import Countdown, Delay, Wire

Path = tuple[str, str]
"""A sender's name and a receiver's."""


class End:
    """One replica's end of a link: a `Channel`."""

    other: "End"

    def __init__(self, network: "Network", process: Process, peer: Process) -> None:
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
        self.ends: list[End] = []
        self.sent = Moment[End, bytes]()

    def passes(self, one: Process, other: Process) -> bool:
        return not (other.paused or (one.name, other.name) in self.cut or (other.name, one.name) in self.cut)

    def connect(self, one: Process, other: Process) -> tuple[End, End]:
        near, far = End(self, one, other), End(self, other, one)
        near.other, far.other = far, near
        self.ends += near, far
        self.review()
        return near, far

    def review(self) -> None:
        self.ends = [end for end in self.ends if not (end.ended and end.other.ended)]
        for end in self.ends:
            end.review()
