"""Calls to plug-ins, each behind a concurrency limiter."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Protocol
from weakref import WeakValueDictionary

from msgspec import Struct

from coordinator.context import Context
from ring.errors import Fault
from ring.link import Method
from scheduler.model.requests import RequestSpec
from scheduler.policy import documents
from scheduler.policy.documents import Policy

_STALL_SECONDS = 1.0


class Overrun(Exception):
    """The text completes "the plug-in NAME ..."."""


class ConcurrencyLimiter:
    """Bounds the calls to one plug-in, so that a slow one cannot tie up this replica."""

    def __init__(self, most_calls: int) -> None:
        self._places = asyncio.Semaphore(most_calls)
        self._now = asyncio.get_running_loop().time
        self._moved_at = self._now()
        self._waiting = 0

    @asynccontextmanager
    async def turn(self, seconds: float | None) -> AsyncIterator[None]:
        """A slot for one call. Raises `TimeoutError` or `Overrun`.

        Its `seconds` start anew whenever the line moves, so a burst does not make a sound plug-in seem late.
        """
        joined = self._now()
        if seconds is None:
            await self._places.acquire()
        else:
            await self._wait(joined, seconds)
        try:
            async with asyncio.timeout_at(None if seconds is None else max(joined, self._moved_at) + seconds):
                yield
            self._moved_at = self._now()
        finally:
            self._places.release()

    async def _wait(self, joined: float, seconds: float) -> None:
        if self._waiting >= documents.PLUGIN_CALLS_BEHIND_STALL and joined > self._moved_at + _STALL_SECONDS:
            raise Overrun(f"has stopped answering, and {self._waiting} calls are waiting for it already")
        give_up_at = joined + documents.PLUGIN_LINE_SECONDS
        self._waiting += 1
        try:
            while True:
                moved_at = self._moved_at
                late_at = max(joined, moved_at) + seconds
                try:
                    async with asyncio.timeout_at(min(late_at, give_up_at)):
                        await self._places.acquire()
                    return
                except TimeoutError:
                    if give_up_at <= late_at:
                        raise Overrun(
                            f"is more than {documents.PLUGIN_LINE_SECONDS:g}s behind with its calls"
                        ) from None
                    if self._moved_at == moved_at:
                        raise
        finally:
            self._waiting -= 1


class PluginFailed(Fault):
    """A plug-in gave no usable answer. The detail completes "the plug-in NAME ..."."""


class PluginQuestion(Struct, frozen=True):
    name: str
    policy: Policy
    spec: RequestSpec
    member: str
    hosts: list[str]
    dry_run: bool = False


class PluginAnswer(Struct, frozen=True):
    hosts: list[str]


class LastCall(Struct, frozen=True):
    at: float
    failure: str = ""


class Post(Protocol):
    async def __call__(self, url: str, question: PluginQuestion) -> list[str]:
        """Raises `PluginFailed`."""


CONSULT = Method("consult_plugin", PluginQuestion, PluginAnswer)


class Plugins:
    """Calls a plug-in: from this replica if it has a URL, and from the leader if it runs there."""

    def __init__(self, context: Context) -> None:
        self.post: Post = _no_network
        """The server sets these four, as it knows how requests look to users, and runs the commands."""
        self.locate = _no_commands
        self.vet: Callable[[Policy], None] = lambda _policy: None
        self.honours: Callable[[str], bool] = lambda _pass: False
        """Whether this is the secret part of a `state_url` that is still good."""
        self.last_calls: dict[str, LastCall] = {}
        """How each plug-in last answered this replica."""
        self._context = context
        self._lines: WeakValueDictionary[tuple[str, int], ConcurrencyLimiter] = WeakValueDictionary()
        context.link.serve(CONSULT, self._call)

    async def ask(self, question: PluginQuestion) -> list[str]:
        """The hosts that it keeps, of those that it was given. Raises `PluginFailed`."""
        now = self._context.world.wall_time
        try:
            kept = await self._ask(question)
        except PluginFailed as failure:
            self.last_calls[question.name] = LastCall(now(), failure.detail)
            raise
        self.last_calls[question.name] = LastCall(now())
        return kept

    async def _ask(self, question: PluginQuestion) -> list[str]:
        context = self._context
        peer = context.membership.ring.coordinator if question.policy.command else context.name
        seconds = question.policy.timeout
        try:
            async with asyncio.timeout(seconds and seconds + documents.PLUGIN_LINE_SECONDS):
                return (await context.link.call(peer, CONSULT, question)).hosts
        except TimeoutError:
            raise _late(question) from None

    async def _call(self, question: PluginQuestion) -> PluginAnswer:
        policy = question.policy
        # A plug-in without a timeout may keep every waiting request for days, and must still hear of the next.
        most_calls = documents.PLUGIN_CALLS if policy.timeout else documents.PLUGIN_CALLS_WITHOUT_TIMEOUT
        line = self._lines.setdefault((question.name, most_calls), ConcurrencyLimiter(most_calls))
        try:
            async with line.turn(policy.timeout):
                kept = set(await self.post(policy.url or await self.locate(question.name, policy), question))
        except TimeoutError:
            raise _late(question) from None
        except Overrun as overrun:
            raise PluginFailed(str(overrun)) from None
        return PluginAnswer([host for host in question.hosts if host in kept])


def _late(question: PluginQuestion) -> PluginFailed:
    return PluginFailed(f"did not answer within {question.policy.timeout or 0:g}s")


async def _no_network(url: str, question: PluginQuestion) -> list[str]:
    raise PluginFailed("cannot be called from this replica")


async def _no_commands(name: str, policy: Policy) -> str:
    raise PluginFailed("is a command, and this replica runs none")
