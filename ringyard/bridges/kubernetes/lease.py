"""Only one copy of the bridge works at a time: two would each judge pods blind to the other's bindings in flight.

Clocks are never compared. A copy takes over a lease that it has itself seen unchanged for the whole duration, and
the holder stops binding well before that, counted from when it began its last renewal. The lease also carries what the
bridge remembers of its ledger.
"""

import asyncio
import secrets
import socket
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import msgspec

from ringyard.bridges.attachment import Memory
from ringyard.bridges.kubernetes.api import Api
from ringyard.bridges.kubernetes.objects import MEMORY, Object, Part
from ringyard.bridges.trouble import PlatformError, Trouble, log

NAME = "ringyard-bridge"
DURATION_SECONDS = 15
TRUSTED_SECONDS = 10.0
RENEW_SECONDS = 2.0

_NOT_FOUND, _CONFLICT = 404, 409


class _Terms(Part, frozen=True):
    holder_identity: str = ""


class _Record(Object, frozen=True):
    spec: _Terms = _Terms()


class Lease:
    def __init__(self, api: Api, namespace: str, trouble: Trouble) -> None:
        self._api, self._trouble = api, trouble
        self._path = f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases"
        self._identity = f"{socket.gethostname()}_{secrets.token_hex(4)}"
        self._version, self._unchanged_since = "", 0.0
        self._trusted_until = 0.0
        self._rival = self._memory = ""
        self._writing = asyncio.Lock()

    @property
    def held(self) -> bool:
        return time.monotonic() < self._trusted_until

    async def run(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Each term starts `work` anew, as another copy may have acted in between."""
        try:
            while True:
                if await self._claim(renewing=False):
                    async with asyncio.TaskGroup() as tasks:
                        working = tasks.create_task(work())
                        await self._keep()
                        working.cancel()
                await asyncio.sleep(RENEW_SECONDS)
        finally:
            await self._give_up()

    async def recall(self) -> Memory:
        try:
            return msgspec.json.decode(self._memory or "{}", type=Memory)
        except msgspec.DecodeError as error:
            raise PlatformError(f"the annotation {MEMORY} of the lease {NAME} cannot be read: {error}") from None

    async def remember(self, memory: Memory) -> None:
        if not await self._try(renewing=True, memory=msgspec.json.encode(memory).decode()):
            raise PlatformError("the bridge has lost its lease")

    async def _keep(self) -> None:
        while True:
            await asyncio.sleep(RENEW_SECONDS)
            if not await self._claim(renewing=True):
                self._trusted_until = 0.0
                return

    async def _claim(self, renewing: bool) -> bool:
        while True:
            try:
                async with asyncio.timeout(TRUSTED_SECONDS):
                    won = await self._try(renewing)
            except TimeoutError:
                await asyncio.sleep(self._trouble.failed("lease", self._api.unreachable()))
            except PlatformError as error:
                lost_race = error.status == _CONFLICT
                await asyncio.sleep(RENEW_SECONDS / 4 if lost_race else self._trouble.failed("lease", error))
            else:
                self._trouble.passed("lease")
                return won

    async def _try(self, renewing: bool, memory: str | None = None) -> bool:
        async with self._writing:
            return await self._take(renewing, memory)

    async def _take(self, renewing: bool, memory: str | None) -> bool:
        began, record = time.monotonic(), await self._read()
        holder, version = (record.spec.holder_identity, record.metadata.resource_version) if record else ("", "")
        if version != self._version:
            self._version, self._unchanged_since = version, time.monotonic()
        has_lapsed = not holder or began - self._unchanged_since >= DURATION_SECONDS
        if holder != self._identity and (renewing or not has_lapsed):
            if holder and holder != self._rival:
                log.info("standing by, since %s holds the lease", holder)
            self._rival = holder
            return False
        if record:
            self._memory = record.metadata.annotations.memory
        await self._write(self._identity, memory or self._memory)
        self._memory = memory or self._memory
        self._trusted_until, self._rival = began + TRUSTED_SECONDS, ""
        return True

    async def _give_up(self) -> None:
        """Saves the next copy the wait."""
        with suppress(PlatformError, TimeoutError):
            async with asyncio.timeout(RENEW_SECONDS):
                if self.held and (record := await self._read()) and record.spec.holder_identity == self._identity:
                    self._version = record.metadata.resource_version
                    await self._write("", record.metadata.annotations.memory)

    async def _read(self) -> _Record | None:
        try:
            async with self._api.open("GET", f"{self._path}/{NAME}") as response:
                return msgspec.json.decode(await response.read(), type=_Record)
        except PlatformError as error:
            if error.status != _NOT_FOUND:
                raise
            return None

    async def _write(self, holder: str, memory: str) -> None:
        """Fails with a conflict unless the lease is still as it was read."""
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        spec = {"holderIdentity": holder, "leaseDurationSeconds": DURATION_SECONDS, "renewTime": now}
        metadata = {"name": NAME, "resourceVersion": self._version, "annotations": {MEMORY: memory}}
        body = {"metadata": metadata, "spec": spec}
        method, path = ("PUT", f"{self._path}/{NAME}") if self._version else ("POST", self._path)
        await self._api.call(method, path, body)
