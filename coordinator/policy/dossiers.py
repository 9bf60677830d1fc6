"""On the coordinator: what plug-ins have said of requests that no client is waiting on.

The queue never waits for a plug-in. It goes by the last answer, and is woken when a new one has come.
"""

import asyncio
import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from coordinator.context import Context
from coordinator.policy.consulting import Consultation, Said
from coordinator.policy.walk import Unanswered
from ring.backoff import Backoff
from ring.errors import Fault
from scheduler.policy.documents import Policy
from scheduler.policy.rulebook import Entry
from scheduler.policy.rules import fingerprint
from scheduler.requests import RequestSpec
from scheduler.screening import Choice, Screening

_BACKOFF = Backoff(1.0, 30.0)
_DENIAL_SECONDS = 600.0
"""How long a plug-in without a timeout, behind which there may be a person, is left alone after it said no."""
_UNUSED_SECONDS = 4 * _BACKOFF.longest_seconds


@dataclass(slots=True)
class _Case:
    """One request before one plug-in."""

    policy: Policy
    said: Said | None = None
    asking: asyncio.Task[None] | None = None
    times_asked: int = 0
    ask_at: float = 0.0
    used_at: float = 0.0
    remind_at: float = 0.0

    def settle(self, said: Said | None, now: float) -> None:
        self.times_asked += 1
        self.said, self.ask_at = said or self.said, now + _BACKOFF.after(self.times_asked)
        if said and self.policy.timeout is None and not said.failure:
            if all(choice.kept for choice in said.choices):
                self.ask_at = float("inf")
            elif any(choice.dropped for choice in said.choices):
                self.ask_at = now + _DENIAL_SECONDS
        self.remind_at = min(self.ask_at, now + _BACKOFF.longest_seconds)

    def close(self) -> None:
        if self.asking:
            self.asking.cancel()


@dataclass
class Dossiers:
    context: Context
    consultation: Callable[[RequestSpec], Consultation]
    on_answer: Callable[[str], None]
    _by_key: dict[str, dict[tuple[str, bytes], _Case]] = field(default_factory=dict)

    async def consult(self, spec: RequestSpec, patience: float, entry: Entry, so_far: Screening) -> tuple[Choice, ...]:
        case, now = self._case(spec, entry.name, entry.policy), self.context.world.now()
        if case.asking is None and now >= case.ask_at:
            case.asking = self.context.tasks.start(self._ask(case, spec, entry, so_far))
        if case.asking and patience:
            await asyncio.wait([case.asking], timeout=patience)
        if case.said is None:
            raise Unanswered("has not answered yet")
        return case.said.outcome()

    def take_over(self, spec: RequestSpec, said: Mapping[str, Said]) -> None:
        """What the replica that received the request has heard."""
        for name, answer in said.items():
            self._case(spec, name, answer.policy).settle(answer, self.context.world.now())

    def forget(self, key: str) -> None:
        for case in self._by_key.pop(key, {}).values():
            case.close()

    def due(self, policies: Mapping[str, Policy]) -> Iterator[str]:
        """The plug-ins whose waiters should be looked at. A case that no look comes back to is dropped."""
        now = self.context.world.now()
        for key, cases in list(self._by_key.items()):
            for (name, content), case in list(cases.items()):
                if policies.get(name) != case.policy or now > case.used_at + _UNUSED_SECONDS:
                    cases.pop((name, content)).close()
                elif now >= case.remind_at:
                    case.remind_at = now + _BACKOFF.longest_seconds
                    yield name
            if not cases:
                del self._by_key[key]

    def _case(self, spec: RequestSpec, name: str, policy: Policy) -> _Case:
        cases, key, now = self._by_key.setdefault(spec.key, {}), (name, fingerprint(spec)), self.context.world.now()
        if key in cases and cases[key].policy != policy:
            cases.pop(key).close()
        case = cases.setdefault(key, _Case(policy, remind_at=now + _BACKOFF.longest_seconds))
        case.used_at = now
        return case

    async def _ask(self, case: _Case, spec: RequestSpec, entry: Entry, so_far: Screening) -> None:
        said, before, consultation = None, case.said, self.consultation(spec)
        with contextlib.suppress(Fault):  # The ring or the policies have changed. The next look asks again.
            offered = await consultation.offered(self.context.membership.ring, entry, so_far)
            said = await consultation.ask(entry, offered)
        case.asking = None
        case.settle(said, self.context.world.now())
        if case.said != before:
            self.on_answer(entry.name)
