"""Send edits of hosts to their owners."""

import contextlib
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from coordinator import calls
from coordinator.context import CALL_SECONDS, Context
from coordinator.queue.signals import arriving_together, offer
from ring.errors import GaveUp, Unavailable, Unreachable
from ring.hashring import Ring
from ring.tasks import gather_all
from scheduler.errors import NotFound
from scheduler.hosts import Host, HostSpec

T = TypeVar("T")

_HOSTS_PER_CALL = 500


class HostEdits:
    def __init__(self, context: Context) -> None:
        self._context = context

    async def describe(self, spec: HostSpec, if_tag: str | None = None) -> tuple[Host, bool]:
        """Also says whether the host is new."""

        async def send(ring: Ring, _repeat: bool) -> calls.Hosts:
            question = calls.Descriptions(ring.epoch, [spec], echo=True, if_tag=if_tag)
            return await self._context.link.call(ring.owner(spec.name), calls.DESCRIBE_HOSTS, question)

        answer = await self._edit(send)
        await offer(self._context)
        return answer.hosts[0], bool(answer.created)

    async def describe_many(self, specs: Sequence[HostSpec]) -> int:
        """Returns how many are new. They may take several transactions."""
        remaining = {spec.name: spec for spec in specs}
        created = 0

        async def send_to(owner: str, names: list[str], epoch: int) -> None:
            nonlocal created
            for first in range(0, len(names), _HOSTS_PER_CALL):
                part = [remaining[name] for name in names[first : first + _HOSTS_PER_CALL]]
                question = calls.Descriptions(epoch, part, echo=False)
                answer = await self._context.link.call(owner, calls.DESCRIBE_HOSTS, question)
                created += answer.created
                for spec in part:
                    del remaining[spec.name]

        async def send(ring: Ring, _repeat: bool) -> None:
            await gather_all(send_to(owner, names, ring.epoch) for owner, names in ring.by_owner(remaining).items())

        async with arriving_together(self._context):
            await self._edit(send, 2 * CALL_SECONDS)
        return created

    async def set_state(self, name: str, state: str) -> Host:
        answer = await self._edit(lambda ring, _repeat: self._change(ring, name, state))
        await offer(self._context)
        return answer.hosts[0]

    async def delete(self, name: str) -> None:
        async def send(ring: Ring, repeat: bool) -> None:
            with contextlib.suppress(NotFound) if repeat else contextlib.nullcontext():
                await self._change(ring, name, None)

        await self._edit(send)

    async def _change(self, ring: Ring, name: str, state: str | None) -> calls.Hosts:
        change = calls.HostChange(ring.epoch, name, state)
        return await self._context.link.call(ring.owner(name), calls.CHANGE_HOST, change)

    async def _edit(self, send: Callable[[Ring, bool], Awaitable[T]], seconds: float = CALL_SECONDS) -> T:
        """An unanswered edit is sent again only under a later ring. Before that it could land after the next edit."""
        doubt: tuple[int, Unavailable] | None = None

        async def attempt(ring: Ring) -> T:
            nonlocal doubt
            if doubt and doubt[0] == ring.epoch:
                takeover_due = not all(map(self._context.link.reaches, ring.members))
                raise doubt[1] if takeover_due else GaveUp(doubt[1].detail)
            try:
                return await send(ring, doubt is not None)
            except Unavailable as error:
                if not isinstance(error, Unreachable):
                    doubt = ring.epoch, error
                raise

        return await self._context.persist(attempt, seconds)
