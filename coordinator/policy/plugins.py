"""Call a plug-in: from this replica if it has a URL, from the coordinator if it runs there."""

import asyncio
from collections.abc import Callable
from typing import Protocol
from weakref import WeakValueDictionary

from msgspec import Struct

from coordinator.context import Context
from coordinator.policy.lines import Line, Overrun
from ring.errors import Fault
from ring.link import Method
from scheduler.policy import limits
from scheduler.policy.documents import Policy
from scheduler.requests import RequestSpec


class PluginFailed(Fault):
    """A plug-in gave no usable answer. The detail completes "the plug-in NAME ..."."""


class Question(Struct, frozen=True):
    name: str
    policy: Policy
    spec: RequestSpec
    member: str
    hosts: list[str]
    dry_run: bool = False


class Answer(Struct, frozen=True):
    hosts: list[str]


class Post(Protocol):
    async def __call__(self, url: str, question: Question) -> list[str]:
        """Raises `PluginFailed`."""


CONSULT = Method("consult_plugin", Question, Answer)


class Plugins:
    def __init__(self, context: Context) -> None:
        self.post: Post = _no_network
        """The server sets these four, as it knows how requests look to users, and runs the commands."""
        self.locate = _no_commands
        self.vet: Callable[[Policy], None] = lambda _policy: None
        self.honours: Callable[[str], bool] = lambda _pass: False
        """Whether this is the secret part of a `state_url` that is still good."""
        self._context = context
        self._lines: WeakValueDictionary[tuple[str, int], Line] = WeakValueDictionary()
        context.link.serve(CONSULT, self._call)

    async def ask(self, question: Question) -> list[str]:
        """The hosts that it keeps, of those that it was given. Raises `PluginFailed`."""
        context = self._context
        peer = context.membership.ring.coordinator if question.policy.command else context.name
        seconds = question.policy.timeout
        try:
            async with asyncio.timeout(seconds and seconds + limits.PLUGIN_LINE_SECONDS):
                return (await context.link.call(peer, CONSULT, question)).hosts
        except TimeoutError:
            raise _late(question) from None

    async def _call(self, question: Question) -> Answer:
        policy = question.policy
        # A plug-in without a timeout may keep every waiting request for days, and must still hear of the next.
        most_calls = limits.PLUGIN_CALLS if policy.timeout else limits.PLUGIN_CALLS_WITHOUT_TIMEOUT
        line = self._lines.setdefault((question.name, most_calls), Line(most_calls))
        try:
            async with line.turn(policy.timeout):
                kept = set(await self.post(policy.url or await self.locate(question.name, policy), question))
        except TimeoutError:
            raise _late(question) from None
        except Overrun as overrun:
            raise PluginFailed(str(overrun)) from None
        return Answer([host for host in question.hosts if host in kept])


def _late(question: Question) -> PluginFailed:
    return PluginFailed(f"did not answer within {question.policy.timeout or 0:g}s")


async def _no_network(url: str, question: Question) -> list[str]:
    raise PluginFailed("cannot be called from this replica")


async def _no_commands(name: str, policy: Policy) -> str:
    raise PluginFailed("is a command, and this replica runs none")
