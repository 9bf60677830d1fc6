"""The lifecycle workload from end to end: what its clients need first, and how it comes to rest."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Coroutine
from random import Random
from typing import Any

from chaos.checker.lifecycle.judge import FinalState
from chaos.history import Operation
from chaos.workload.clients import LIST_POOLS, LIST_REQUESTS, Calls, Client, Holder, Operator
from chaos.workload.lifecycle import catalog
from chaos.workload.lifecycle.calendar import CalendarEditor
from chaos.workload.lifecycle.clients import (
    Auditor,
    ConfigEditor,
    Drainer,
    EventReader,
    HeartbeatSender,
    JobWorker,
    PolicyEditor,
    QuotaEditor,
    Submitter,
)
from chaos.workload.lifecycle.contention import (
    BORROWER,
    GUARANTEE_HOST,
    GUARANTEES,
    ORDER_HOST,
    GuaranteeSubmitter,
    Newcomer,
    QueueFiller,
)
from ring.backoff import Backoff

_BACKOFF = Backoff(0.5, 4.0)
_LAST_WINDOW = "/v1/reservations/last"


class LifecycleWorkload:
    """The workload whose requests wait, change, move and end."""

    def __init__(self, calls: Calls, operator: Operator, chance: Callable[[], Random]) -> None:
        self._size = size = calls.size
        self._operator = operator
        tenants = itertools.islice(itertools.cycle(catalog.tenants(size)), size.submitters)
        self.submitters: list[Holder] = [
            Submitter(f"b{number}", calls, chance(), tenant) for number, tenant in enumerate(tenants)
        ]
        if "order" in size.lifecycle:
            self.submitters += QueueFiller("waiter", calls, chance()), Newcomer("newcomer", calls, chance())
        if "guarantees" in size.lifecycle:
            self.submitters += (GuaranteeSubmitter(name, calls, chance(), name) for name in (*GUARANTEES, BORROWER))
        self._policy_editor, self._auditor = (
            PolicyEditor("policy-editor", calls, chance()),
            Auditor("auditor", calls, chance()),
        )
        self._steady, self._flaky = (
            HeartbeatSender(catalog.STEADY, calls, chance()),
            HeartbeatSender(catalog.FLAKY, calls, chance()),
        )
        self._follower = EventReader("follower", calls, chance())
        by_feature: dict[str, Client] = {
            "quotas": QuotaEditor("quota-editor", calls, chance()),
            "moves": Drainer("drainer", calls, chance()),
            "heartbeats": self._flaky,
            "policies": self._policy_editor,
            "jobs": JobWorker("worker", calls, chance()),
            "documents": ConfigEditor("config-editor", calls, chance()),
            "audits": self._auditor,
        }
        if "calendar" in size.lifecycle:
            by_feature["calendar"] = CalendarEditor("planner", calls, chance())
        self.clients = [*self.submitters, *(client for name, client in by_feature.items() if name in size.lifecycle)]
        self._hosts = [
            *catalog.hosts(),
            *[ORDER_HOST] * ("order" in size.lifecycle),
            *[GUARANTEE_HOST] * ("guarantees" in size.lifecycle),
        ]
        self._background: list[asyncio.Task[None]] = []

    async def set_up(self) -> list[Operation]:
        insist, features = self._operator.insist, self._size.lifecycle
        done = [
            await insist("POST", "/v1/hosts", {"hosts": self._hosts}),
            await insist("PUT", f"/v1/pools/{catalog.POOL}", catalog.pool()),
        ]
        if "quotas" in features:
            done.append(await insist("PUT", f"/v1/tenants/{catalog.PARENT}", {"quota": {"slot": max(catalog.QUOTAS)}}))
            done.append(await insist("PUT", f"/v1/tenants/{catalog.CAPPED}", {"quota": {"slot": catalog.QUOTAS[0]}}))
        if "guarantees" in features:
            done += [await insist("PUT", f"/v1/tenants/{name}", terms) for name, terms in GUARANTEES.items()]
        if "heartbeats" in features:
            self._start(self._steady.beat())
            done += [await insist("POST", host.path, host.body) for host in (self._steady, self._flaky)]
        if "events" in features:
            self._start(self._follower.follow())
            await self._wait_until(lambda: self._follower.after)
        return done

    async def settle(self) -> None:
        """Twice, wait for all that is due: as the faults left things, and once the oldest placements have gone."""
        for path, reading in self._policy_editor.openings:
            await self._operator.insist("PUT", path, reading)
        state = await self._come_to_rest()
        placed = [view for view in state.requests if view["state"] == "placed"]
        if len(placed) < len(state.requests) and not state.overdue():
            await self._operator.release_all(sorted(placed, key=lambda view: view["submitted_at"])[::2])
            state = await self._come_to_rest()
        if "calendar" in self._size.lifecycle and not state.overdue():
            await self._take_out_a_host(state)

    async def _take_out_a_host(self, state: FinalState) -> None:
        """Only in a healed cluster can the checker hold a reservation to its evictions, and its end to its wake-ups."""
        spots = (each for view in state.requests if view.get("preemptible") for each in view["instances"])
        body = {
            "where": {
                "host": [next((each["host"] for each in spots if each["host"] in catalog.HOSTS), catalog.STEADY)]
            },
            "tenants": [],
        }
        await self._operator.insist("PUT", _LAST_WINDOW, body)
        if not (await self._come_to_rest()).overdue():
            await self._operator.insist("DELETE", _LAST_WINDOW)
            await self._come_to_rest()

    async def audit(self) -> None:
        await self._operator.persist(self._auditor.audit)

    async def hear_release_of(self, id: str) -> None:
        if "events" in self._size.lifecycle:
            await self._wait_until(lambda: self._follower.released == id)

    async def close(self) -> None:
        for task in self._background:
            task.cancel()
        for task in self._background:
            await asyncio.wait([task])
            if not task.cancelled():
                task.result()

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        self._background.append(asyncio.create_task(work))

    async def _come_to_rest(self) -> FinalState:
        state = FinalState(silent=[catalog.FLAKY])
        paths = [f"/v1/state?hosts={','.join(each['name'] for each in self._hosts)}", LIST_POOLS]
        paths += [f"/v1/{kind}?limit=1000" for kind in ("tenants", "policies", "profiles", "probes", "reservations")]

        async def is_at_rest() -> bool:
            for path in (*paths, LIST_REQUESTS):
                state.take(await self._operator.insist("GET", path))
            return not state.overdue()

        await self._poll(is_at_rest)
        return state

    async def _wait_until(self, reached: Callable[[], object]) -> None:
        async def ask() -> object:
            return reached()

        await self._poll(ask)

    async def _poll(self, reached: Callable[[], Awaitable[object]]) -> None:
        """Giving up is no failure here: the checker says what is missing."""
        pauses = _BACKOFF.pauses()
        for _ in range(int(self._size.recovery_seconds / _BACKOFF.longest_seconds) + 3):
            if await reached():
                return
            await asyncio.sleep(next(pauses))
