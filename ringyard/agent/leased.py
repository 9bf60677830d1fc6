"""`ringyard run`: hold a place for as long as one command runs on this machine."""

import asyncio
import contextlib
import os
import re
import signal
import sys
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from pathlib import Path
from subprocess import DEVNULL, PIPE
from typing import Any

import psutil

from ringyard import ApiError, AsyncClient, Refused, Request, RingyardError
from ringyard.agent import warden
from ringyard.agent.job_plan import SIGNALLED, STOP_SECONDS
from ringyard.agent.supervisor.children import marked, signal_all
from ringyard.local import tether

NO_PLACE = os.EX_TEMPFAIL

_ENDING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
_PASSED_ON = (*_ENDING, signal.SIGUSR1, signal.SIGUSR2)
_RENEWALS_PER_LEASE = 3
_POLL_SECONDS, _LEAST_PATIENCE_SECONDS = 5.0, 2.0
_MARK = "RINGYARD_REQUEST_UID"


class LeasedRun:
    """`request` has an id and a ttl in seconds. `connect` takes a bound on the timeout in seconds, or None."""

    def __init__(
        self, connect: Callable[[float | None], AsyncClient], request: Mapping[str, Any], say: Callable[[str], None]
    ) -> None:
        self._connect, self._client, self._request, self._say = connect, connect(None), request, say
        self._in_trouble = False
        self._holder: Request | None = None
        self._may_hold = False
        self._process: asyncio.subprocess.Process | None = None
        self._interruption = 0

    async def run(self, command: Sequence[str]) -> int:
        """The exit status."""
        async with self._client:
            placing = asyncio.create_task(self._get_place())
            for number in _PASSED_ON:
                if signal.getsignal(number) is not signal.SIG_IGN:  # As under nohup.
                    asyncio.get_running_loop().add_signal_handler(number, self._on_signal, number, placing)
            try:
                with contextlib.suppress(asyncio.CancelledError):
                    if (holder := await placing) and not self._interruption:
                        return await self._run_command(holder, command)
                return SIGNALLED + self._interruption if self._interruption else NO_PLACE
            finally:
                await self._release()

    def _on_signal(self, number: int, placing: asyncio.Task[Any]) -> None:
        if number in _ENDING:
            self._interruption = number
            placing.cancel()
        if self._process is None:
            return
        if not (number in (signal.SIGINT, signal.SIGQUIT) and _is_in_foreground()):  # A terminal tells both of us.
            with contextlib.suppress(ProcessLookupError):
                self._process.send_signal(number)

    async def _get_place(self) -> Request | None:
        holder = await self._submit()
        if holder and holder.state not in ("pending", "placed"):  # What a killed run with this id left behind.
            await self._client.release(holder)
            holder = await self._submit()
        if holder and holder.state == "pending":
            self._say(f"waiting for a place: {holder.raw.get('detail', 'it is in the queue')}")
        while holder and holder.state == "pending":
            holder = await self._next_state(holder, _POLL_SECONDS)
        if holder and holder.state != "placed":
            self._say(f"no place: the request is {holder.state}: {holder.raw.get('cause', 'no cause was given')}")
            return None
        return holder

    async def _submit(self) -> Request | None:
        self._may_hold = True
        try:
            self._holder = await self._client.submit(self._request)
        except RingyardError as error:
            self._may_hold = getattr(error, "outcome_unknown", False)  # After id_conflict, the id is another's.
            if not isinstance(error, Refused):
                raise
            self._say(f"no place: {error}" + ("" if self._request.get("wait") else "; --wait would queue for one"))
            return None
        return self._holder

    async def _next_state(self, holder: Request, seconds: float) -> Request | None:
        """None if it was released. An outage changes nothing."""
        try:
            now = await self._client.wait(holder, seconds, state=holder.state)
        except RingyardError as error:
            if not (isinstance(error, ApiError) and error.code == "not_found"):
                await self._outlast(error, holder)
                return holder
        else:
            self._in_trouble = False
            return now
        self._say("no place: the request was released")
        return None

    async def _outlast(self, error: RingyardError, holder: Request) -> None:
        if isinstance(error, ApiError) and holder.state == "pending":
            raise error
        if not self._in_trouble:
            self._say(f"{error}; trying on")
        self._in_trouble = True
        await asyncio.sleep(min(self._request["ttl"] / _RENEWALS_PER_LEASE, _POLL_SECONDS))

    async def _run_command(self, holder: Request, command: Sequence[str]) -> int:
        # All of it dies with this process, or it would run on in room that has gone to others.
        launch = [sys.executable, "-I", "-S", tether.__file__, str(os.getpid()), *command]
        async with _warded(holder):
            self._process = process = await asyncio.create_subprocess_exec(
                *launch, env=os.environ | environment_of(holder), close_fds=False
            )
            if self._interruption:
                process.send_signal(self._interruption)
            ending, keeping = asyncio.create_task(process.wait()), asyncio.create_task(self._keep_place(holder))
            renewing = asyncio.create_task(self._renew(holder))
            try:
                await asyncio.wait([ending, keeping], return_when=asyncio.FIRST_COMPLETED)
                code = ending.result() if ending.done() else None
                if code is None or self._interruption:  # A shell that is told to end does not tell its children.
                    await _end_all(holder, process)
                    await process.wait()
                return NO_PLACE if code is None else SIGNALLED - code if code < 0 else code
            finally:
                for task in (ending, keeping, renewing):
                    task.cancel()
                await asyncio.wait([renewing])

    async def _renew(self, holder: Request) -> None:
        """With a short timeout of its own, so that a replica that hangs is left before the lease runs out."""
        period = self._request["ttl"] / _RENEWALS_PER_LEASE
        async with self._connect(max(period, _LEAST_PATIENCE_SECONDS)) as client:
            while True:
                began = time.monotonic()
                with contextlib.suppress(RingyardError):  # `_keep_place` tells what it means.
                    await client.renew(holder)
                await asyncio.sleep(max(began + period - time.monotonic(), 0))

    async def _keep_place(self, holder: Request) -> None:
        """Returns once the place is lost. One that was placed anew or moved is not where the command thinks."""
        now: Request | None = holder
        while now and now.state == "placed" and _place_of(now) == _place_of(holder):
            now = await self._next_state(holder, _POLL_SECONDS)
        if now:
            change = "has another place" if now.state == "placed" else f"is {now.state}"
            self._say(f"the place is lost: {now.raw.get('cause') or f'the request {change}'}")

    async def _release(self) -> None:
        try:
            if self._holder:
                await self._client.release(self._holder)
            elif self._may_hold:
                await self._client.release(self._request["id"], tenant=self._request.get("tenant"))
        except RingyardError as error:
            self._say(f"cannot release {self._request['id']}, so its lease will run out: {error}")


def environment_of(holder: Request) -> dict[str, str]:
    """Each list has one host for each instance, in order."""
    by_member: dict[str, list[str]] = {}
    for instance in holder.instances:
        by_member.setdefault(re.sub(r"\W", "_", instance.member).upper(), []).append(instance.host)
    environment = {f"RINGYARD_HOSTS_{name}": ",".join(hosts) for name, hosts in by_member.items() if len(by_member) > 1}
    return environment | {
        "RINGYARD_HOSTS": ",".join(instance.host for instance in holder.instances),
        "RINGYARD_REQUEST_ID": holder.id,
        _MARK: holder.uid or "",
        "RINGYARD_TENANT": holder.tenant,
    }


def _place_of(holder: Request) -> tuple[object, list[str]]:
    return holder.raw.get("placed_at"), [instance.host for instance in holder.instances]


def _is_in_foreground() -> bool:
    try:
        with Path("/dev/tty").open("rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


@contextlib.asynccontextmanager
async def _warded(holder: Request) -> AsyncIterator[None]:
    """The warden has a session of its own, so it outlasts a SIGKILL to this process group."""
    launch = [sys.executable, "-P", warden.__file__, f"{_MARK}={holder.uid}"]
    process = await asyncio.create_subprocess_exec(*launch, stdin=PIPE, stdout=DEVNULL, start_new_session=True)
    yield
    await process.communicate(b".")


async def _end_all(holder: Request, process: asyncio.subprocess.Process) -> None:
    def living() -> list[psutil.Process]:
        return marked(_MARK, holder.uid or "", [process.pid] if process.returncode is None else [])

    deadline = time.monotonic() + STOP_SECONDS
    signal_all(living(), signal.SIGTERM)
    while living() and time.monotonic() < deadline:
        await asyncio.sleep(0.1)
    signal_all(living(), signal.SIGKILL)
