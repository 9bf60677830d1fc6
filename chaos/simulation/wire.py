"""One direction of a TCP connection, and the timer that notices its silence."""

import asyncio
from collections import deque
from collections.abc import Callable
from random import Random

from chaos.simulation.loop import Process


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
    """Delivers callbacks to a process, late but in order. What is blocked is kept, as TCP sends it again."""

    def __init__(self, delay: Delay, receiver: Process) -> None:
        self.extra_seconds = 0.0
        self._delay = delay
        self._receiver = receiver
        self._loop = asyncio.get_running_loop()
        self._on_way: deque[tuple[float, Callable[..., object], tuple[object, ...]]] = deque()
        self._held_until = 0.0
        self._blocked = False
        self._awaited = False

    def send(self, callback: Callable[..., object], *args: object, not_before: float = 0.0) -> None:
        self._on_way.append((max(self._loop.time() + self._delay() + self.extra_seconds, not_before), callback, args))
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
        self._await_next()


class Countdown:
    """Calls back once a condition has held for so many seconds without a break."""

    def __init__(self, process: Process, seconds: float, callback: Callable[[], None]) -> None:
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
