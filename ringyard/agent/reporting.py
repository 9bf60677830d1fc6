"""The agent's duties. Each has a loop of its own, so a slow script or tool delays no heartbeat."""

import asyncio
import contextlib
import signal
import time
from collections.abc import Awaitable, Callable, Mapping

from ring.backoff import Backoff
from ring.folder_lock import lock_folder
from ring.tasks import wait_at_most
from ringyard import ApiError, AsyncClient
from ringyard.agent import custom_readings, gauges, programs
from ringyard.agent.hardware import find_gpus
from ringyard.agent.registration import Registration
from ringyard.agent.settings import AgentSettings
from ringyard.agent.troubles import Troubles, log
from ringyard.agent.worker import Worker

_INTERVALS_PER_SURVEY = 6
_INTERVALS_PER_READING = 3
_LEAST_TTL_SECONDS = 5.0
_FIRST_SAMPLE_SECONDS = 0.25


class Agent:
    def __init__(self, client: AsyncClient, settings: AgentSettings) -> None:
        self._client, self._settings = client, settings
        self._troubles = Troubles()
        self._registration = Registration(client, settings, self._troubles)
        self._counters = gauges.read_counters()

    async def run(self) -> None:
        """Until cancelled. Only a refusal of the first description ends it: then the fault is in its settings."""
        settings, registration = self._settings, self._registration
        with lock_folder(settings.data):
            async with contextlib.AsyncExitStack() as stack:
                if settings.listen:
                    await stack.enter_async_context(custom_readings.taking_pushes(settings.listen, self._report))
                await registration.survey()
                await self._first_registration()
                duties = [self._describe(), *map(self._regularly, (self._beat, self._measure, self._consult))]
                if settings.work:
                    duties.append(Worker(self._client, settings, registration, self._troubles).run())
                log.info("reporting as %s%s", settings.name, ", and taking jobs" if settings.work else "")
                async with asyncio.TaskGroup() as group:
                    for duty in duties:
                        group.create_task(duty)

    async def _first_registration(self) -> None:
        pauses, fatal = Backoff(0.5, self._settings.interval_seconds).pauses(), None
        while fatal is None:
            with self._troubles.outlasting("registration"):
                try:
                    return await self._registration.register()
                except ApiError as error:
                    if error.code not in ("invalid", "too_large", "forbidden"):
                        raise
                    fatal = error
                    continue
            await asyncio.sleep(next(pauses))
        raise fatal

    async def _describe(self) -> None:
        while True:
            await wait_at_most(self._registration.due, _INTERVALS_PER_SURVEY * self._settings.interval_seconds)
            self._registration.due.clear()
            with self._troubles.outlasting("registration"):
                await self._registration.survey()
                await self._registration.register()

    async def _regularly(self, duty: Callable[[], Awaitable[None]]) -> None:
        while True:
            began = time.monotonic()
            await duty()
            await asyncio.sleep(max(began + self._settings.interval_seconds - time.monotonic(), 0))

    async def _beat(self) -> None:
        with self._troubles.outlasting("heartbeat"):
            try:
                await self._client.heartbeat(self._settings.name, grace=self._settings.grace_seconds)
            except ApiError as error:
                if error.code in ("not_found", "other_ledger"):
                    self._registration.due.set()
                raise

    async def _measure(self) -> None:
        await asyncio.sleep(max(self._counters.at + _FIRST_SAMPLE_SECONDS - time.monotonic(), 0))
        with self._troubles.outlasting("readings"):
            before, self._counters = self._counters, gauges.read_counters()
            await self._report(_rounded(gauges.rates(before, self._counters) | gauges.levels(self._settings.disk)))

    async def _consult(self) -> None:
        """Each source reports by itself, so a bad one costs only its own readings."""
        sources = []
        for source in self._settings.sources:
            with self._troubles.outlasting(f"the folder {source}", calls_cluster=False):
                sources += custom_readings.expand(source)
        await asyncio.gather(self._measure_gpus(), *map(self._read, sources))

    async def _measure_gpus(self) -> None:
        if self._registration.hardware.gpus:
            with self._troubles.outlasting("readings of GPUs"):
                await self._report(_rounded(gauges.gpu_levels(await find_gpus())))

    async def _read(self, source: str) -> None:
        with self._troubles.outlasting(f"readings from {source}"):
            seconds = min(max(self._settings.interval_seconds, _LEAST_TTL_SECONDS / 2), programs.SECONDS)
            await self._report(await custom_readings.read_source(source, seconds))

    async def _report(self, values: Mapping[str, float | bool | str], ttl: str | None = None) -> None:
        usual = max(_INTERVALS_PER_READING * self._settings.interval_seconds, _LEAST_TTL_SECONDS)
        if values:
            await self._client.report(values, host=self._settings.name, ttl=ttl or usual)


def _rounded(readings: Mapping[str, float]) -> dict[str, float]:
    return {name: round(value, 4) for name, value in readings.items()}


async def serve(client: AsyncClient, settings: AgentSettings) -> None:
    """Until SIGTERM or Ctrl-C. Jobs go on, and the next agent finds them."""
    async with client:
        running = asyncio.create_task(Agent(client, settings).run())
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, running.cancel)
        with contextlib.suppress(asyncio.CancelledError):
            await running
