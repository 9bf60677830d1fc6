"""The part of a replay that talks to the cluster."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, AsyncExitStack, nullcontext

from ringyard import ApiError, AsyncClient, Request, RingyardError
from ringyard.client.settings import Settings
from ringyard.replay.trace import FinalLedger, PodOutcome, ReplayRun, Trace, TracePod
from scheduler.model.errors import InUse

PLACING = "Placing pods"

Advance = Callable[[int], None]
Progress = Callable[[str, int | None], AbstractContextManager[Advance]]
"""Opens a stage, given its title and its number of steps."""


def no_progress(title: str, total: int | None) -> AbstractContextManager[Advance]:
    return nullcontext(lambda _: None)


async def send_trace(trace: Trace, settings: Settings, clients: int, progress: Progress = no_progress) -> ReplayRun:
    """Store the hosts, offer each pod once, and read the ledger back."""
    async with AsyncExitStack() as stack:
        senders = [await stack.enter_async_context(_client(settings, number)) for number in range(clients)]
        await _check_unused(senders[0], trace)
        with progress("Storing hosts", len(trace.hosts)) as advance:
            await senders[0].put_hosts(trace.hosts, on_progress=advance)
        with progress(PLACING, len(trace.pods)) as advance:
            started = time.perf_counter()
            outcomes = await _offer_all(senders, iter(trace.pods), advance)
            seconds = time.perf_counter() - started
        with progress("Reading the ledger", None):
            hosts = [host async for host in senders[0].list_hosts()]
            requests = [request async for request in senders[0].list_requests()]
    return ReplayRun(outcomes, seconds, FinalLedger(hosts, requests))


def _client(settings: Settings, number: int) -> AsyncClient:
    """Each client starts at another replica, and knows the rest in case that one dies."""
    first = number % len(settings.urls)
    urls = settings.urls[first:] + settings.urls[:first]
    return AsyncClient(urls, token=settings.token, timeout=settings.timeout_seconds)


async def _check_unused(client: AsyncClient, trace: Trace) -> None:
    """A replay would fill real hosts with pods that nobody runs, and other work would spoil its recount."""
    remedy = "a replay needs an empty cluster, such as a new `ringyard up --data FOLDER --port PORT`"
    async for request in client.list_requests():
        raise InUse(f"the cluster holds the request {request.id}; {remedy}")
    names = {host["name"] for host in trace.hosts}
    async for host in client.list_hosts():
        if host.name not in names:
            raise InUse(f"the cluster has the host {host.name}, which is not in the trace; {remedy}")


async def _offer_all(senders: list[AsyncClient], pods: Iterator[TracePod], advance: Advance) -> list[PodOutcome]:
    outcomes: list[PodOutcome] = []

    async def offer_pods(sender: AsyncClient) -> None:
        for pod in pods:
            started = time.perf_counter()
            answer: Request | RingyardError
            try:
                answer = await sender.submit(pod.as_request())
            except ApiError as error:
                answer = error.with_traceback(None)
            outcomes.append(PodOutcome(pod, answer, time.perf_counter() - started))
            advance(1)

    try:
        async with asyncio.TaskGroup() as group:
            for sender in senders:
                group.create_task(offer_pods(sender))
    except* RingyardError as errors:
        # The cluster was silent for a whole timeout; every pod left would wait as long.
        error = errors.exceptions[0]
        error.add_note(f"the replay stopped after {len(outcomes):,} pods")
        raise error from None
    return outcomes
