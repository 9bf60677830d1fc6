"""`ringyard run`: hold a place for as long as one command runs on this machine."""

import asyncio
import contextlib
import ctypes
import os
import re
import signal
import sys
import uuid
from collections.abc import AsyncIterator, Callable, Collection, Mapping, Sequence
from pathlib import Path
from subprocess import PIPE
from typing import Any

import psutil

from ringyard import ApiError, AsyncClient, Refused, Request, RingyardError
from ringyard.agent import orphan_reaper
from ringyard.agent.job_folder import SIGNALLED
from ringyard.agent.programs import tokenless_environment
from ringyard.agent.supervisor.children import signal_all
from ringyard.local import parent_death
from scheduler.model.jobs import STOP_SECONDS

NO_PLACE = os.EX_TEMPFAIL

_ENDING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
_PASSED_ON = (*_ENDING, signal.SIGUSR1, signal.SIGUSR2)
_RENEWALS_PER_LEASE = 4
_POLL_SECONDS, _LEAST_PATIENCE_SECONDS = 5.0, 2.0
_RETRY_SECONDS, _LOOK_SECONDS = 0.25, 0.1
_KILL_AT, _GRACE = 0.95, 0.15
"""Parts of a lease: when a command that has no renewal is killed, and how long before that it is asked to stop."""
_OWNER = "ringyard_run"
"""An annotation that differs for each run, so that two runs under one id never share a place."""
_PR_SET_DUMPABLE, _PR_SET_CHILD_SUBREAPER = 4, 36


class LeasedRun:
    """One command, run under a leased placement.

    `request` has an id and a ttl in seconds. `connect` takes a bound on the timeout in seconds, or None.
    """

    def __init__(
        self, connect: Callable[[float | None], AsyncClient], request: Mapping[str, Any], say: Callable[[str], None]
    ) -> None:
        self._connect, self._client, self._say = connect, connect(None), say
        annotations = request.get("annotations") or {}
        if isinstance(annotations, Mapping):  # The cluster names the fault in any other.
            annotations = {**annotations, _OWNER: uuid.uuid4().hex}
        self._request: dict[str, Any] = {**request, "annotations": annotations}
        self._ttl: float = request["ttl"]
        self._kill_at = 0.0
        """By `reaper.now`."""
        self._in_trouble = False
        self._holder: Request | None = None
        self._may_hold = False
        self._process: asyncio.subprocess.Process | None = None
        self._interruption = 0

    async def run(self, command: Sequence[str]) -> int:
        """The exit status."""
        if sys.platform == "linux":
            prctl = ctypes.CDLL(None).prctl
            prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0)  # So the command's daemons stay below us.
            prctl(_PR_SET_DUMPABLE, ctypes.c_ulong(0), 0, 0, 0)  # So it cannot read the token from /proc.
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
        try:
            holder = await self._submit()
        except ApiError as error:
            if error.code != "id_conflict":
                raise
            earlier = await self._client.get_request(self._request["id"], tenant=self._request.get("tenant"))
            if _OWNER not in earlier.raw.get("annotations", ()):
                raise
            if earlier.state in ("pending", "placed"):
                self._say(f"no place: another run has the id {earlier.id}, until it ends or its lease runs out")
                return None
            await self._client.release(earlier)  # What a killed run left behind.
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
        await asyncio.sleep(min(self._ttl / _RENEWALS_PER_LEASE, _POLL_SECONDS))

    async def _run_command(self, holder: Request, command: Sequence[str]) -> int:
        # All of it dies with this process, or it would run on in room that has gone to others.
        launch = [sys.executable, "-I", "-S", parent_death.__file__, str(os.getpid()), *command]
        async with _reaper(holder) as guard, contextlib.AsyncExitStack() as tasks:
            renewed = asyncio.Event()
            tasks.push_async_callback(_cancel, asyncio.create_task(self._renew(holder, guard, renewed)))
            keeping = asyncio.create_task(self._keep_place(holder))
            tasks.push_async_callback(_cancel, keeping)
            assert guard.stdout
            await guard.stdout.readline()
            # Only a renewal tells how long the lease lasts: the place may have been given a while ago.
            deadline = orphan_reaper.now() + max(self._ttl, _LEAST_PATIENCE_SECONDS)
            while not (renewed.is_set() or keeping.done() or self._interruption or orphan_reaper.now() > deadline):
                await asyncio.sleep(0.01)
            if self._interruption:
                return SIGNALLED + self._interruption
            if keeping.done() or not renewed.is_set():
                self._say("the command was not started, since the lease could not be renewed")
                return NO_PLACE
            self._process = process = await asyncio.create_subprocess_exec(
                *launch, env=tokenless_environment() | environment_of(holder), close_fds=False
            )
            asyncio.get_running_loop().add_signal_handler(signal.SIGCHLD, _reap_orphans, (process.pid, guard.pid))
            if self._interruption:
                process.send_signal(self._interruption)
            ending = asyncio.create_task(process.wait())
            tasks.push_async_callback(_cancel, ending)
            code = await self._exit_code(ending, keeping)
            await self._end_all(holder, guard.pid)
            return NO_PLACE if code is None else SIGNALLED - code if code < 0 else code

    async def _exit_code(self, ending: asyncio.Task[int], keeping: asyncio.Task[None]) -> int | None:
        """None if the place is lost first, or is about to be."""
        grace = min(self._ttl * _GRACE, STOP_SECONDS)
        while (left := self._kill_at - grace - orphan_reaper.now()) > 0:
            if ending.done():
                return ending.result()
            if keeping.done():
                return None
            seconds = min(left, orphan_reaper.LONGEST_SLEEP_SECONDS)
            await asyncio.wait([ending, keeping], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        self._say("the place is lost: the lease could not be renewed in time")
        return None

    async def _end_all(self, holder: Request, reaper_pid: int) -> None:
        """End the command and what it left in the background, before the room can go to others."""
        which = holder.uid or "", psutil.Process(), reaper_pid
        deadline = orphan_reaper.now() + STOP_SECONDS
        signal_all(orphan_reaper.command_processes(*which), signal.SIGTERM)
        while orphan_reaper.command_processes(*which) and orphan_reaper.now() < min(deadline, self._kill_at):
            await asyncio.sleep(_LOOK_SECONDS)
        if not await asyncio.to_thread(orphan_reaper.kill_command, *which):
            pids = ", ".join(str(each.pid) for each in orphan_reaper.command_processes(*which))
            self._say(f"cannot kill the command's processes {pids}")

    async def _renew(self, holder: Request, guard: asyncio.subprocess.Process, renewed: asyncio.Event) -> None:
        """With a short timeout of its own, so that a replica that hangs is left before the lease runs out."""
        assert guard.stdin
        period = self._ttl / _RENEWALS_PER_LEASE
        async with self._connect(max(period, _LEAST_PATIENCE_SECONDS)) as client:
            while True:
                began, pause = orphan_reaper.now(), min(period, _RETRY_SECONDS)
                with contextlib.suppress(RingyardError):  # `_keep_place` tells what it means.
                    if _has_same_place(await client.renew(holder), holder):
                        # The cluster starts the lease again no earlier than the call began.
                        self._kill_at, pause = began + self._ttl * _KILL_AT, period
                        guard.stdin.write(f"{self._kill_at}\n".encode())
                        renewed.set()
                await asyncio.sleep(max(began + pause - orphan_reaper.now(), 0))

    async def _keep_place(self, holder: Request) -> None:
        """Returns once the place is lost. One that was placed anew or moved is not where the command thinks."""
        now: Request | None = holder
        while now and _has_same_place(now, holder):
            now = await self._next_state(holder, _POLL_SECONDS)
        if now:
            change = "has another place" if now.state == "placed" else f"is {now.state}"
            self._say(f"the place is lost: {now.raw.get('cause') or f'the request {change}'}")

    async def _release(self) -> None:
        """Tried for no longer than the lease lasts, which then does the same."""
        seconds = max(self._kill_at - orphan_reaper.now(), _POLL_SECONDS) if self._kill_at else None
        try:
            async with asyncio.timeout(seconds):
                if self._holder:
                    await self._client.release(self._holder)
                elif self._may_hold:
                    await self._client.release(self._request["id"], tenant=self._request.get("tenant"))
        except (RingyardError, TimeoutError) as error:
            cause = str(error) or "no answer in time"
            self._say(f"cannot release {self._request['id']}, so its lease will run out: {cause}")


def environment_of(holder: Request) -> dict[str, str]:
    """Each list has one host for each instance, in order."""
    by_member: dict[str, list[str]] = {}
    for instance in holder.instances:
        by_member.setdefault(re.sub(r"\W", "_", instance.member).upper(), []).append(instance.host)
    environment = {f"RINGYARD_HOSTS_{name}": ",".join(hosts) for name, hosts in by_member.items() if len(by_member) > 1}
    return environment | {
        "RINGYARD_HOSTS": ",".join(instance.host for instance in holder.instances),
        "RINGYARD_REQUEST_ID": holder.id,
        orphan_reaper.MARK: holder.uid or "",
        "RINGYARD_TENANT": holder.tenant,
    }


def _has_same_place(now: Request, holder: Request) -> bool:
    return now.state == "placed" and _place_of(now) == _place_of(holder)


def _place_of(holder: Request) -> tuple[object, list[str]]:
    return holder.raw.get("placed_at"), [instance.host for instance in holder.instances]


def _is_in_foreground() -> bool:
    try:
        with Path("/dev/tty").open("rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


@contextlib.asynccontextmanager
async def _reaper(holder: Request) -> AsyncIterator[asyncio.subprocess.Process]:
    """The orphan reaper has a session of its own, so it outlasts a SIGKILL or a SIGSTOP to this process group."""
    launch = [sys.executable, "-P", orphan_reaper.__file__, holder.uid or "", str(os.getpid())]
    process = await asyncio.create_subprocess_exec(
        *launch, stdin=PIPE, stdout=PIPE, env=tokenless_environment(), start_new_session=True
    )
    assert process.stdin
    try:
        yield process
    finally:
        process.stdin.close()
        await process.wait()


async def _cancel(task: asyncio.Task[Any]) -> None:
    task.cancel()
    await asyncio.wait([task])


def _reap_orphans(own_children: Collection[int]) -> None:
    """Collect the command's daemons that have ended. asyncio collects the children that it started."""
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)) is not None:
            if ended.si_pid in own_children:
                return
            os.waitpid(ended.si_pid, 0)
