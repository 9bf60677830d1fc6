"""The client of the Kubernetes API server: calls, watches and leader election."""

import asyncio
import os
import secrets
import socket
import ssl
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Generic, TypeVar
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
import msgspec
from kubernetes_asyncio import config
from kubernetes_asyncio.client import Configuration
from msgspec import Raw, Struct

from ringyard.bridges.attachment import Memory
from ringyard.bridges.kubernetes.objects import MEMORY, KubeStruct, Object
from ringyard.bridges.running import BridgeFailures, PlatformError, log, seconds_in

_TIMEOUT_SECONDS = 75.0  # The server gives up on a call after 60.
_UNAUTHORIZED, _FORBIDDEN = 401, 403


class _Cause(msgspec.Struct):
    reason: str = ""


class _Details(msgspec.Struct):
    causes: list[_Cause] = []


class ApiStatus(msgspec.Struct):
    code: int = 0
    message: str = ""
    details: _Details = msgspec.field(default_factory=_Details)


class BadKubeconfig(Exception):
    pass


def is_about_object(error: PlatformError) -> bool:
    """It has changed or is on its way out, which is no trouble with the server."""
    return error.status in (404, 409) or error.code == "NamespaceTerminating"


class Api:
    """Calls to the API server. The library finds the credentials; its models are too slow to decode every pod with."""

    def __init__(self, kubeconfig: Path | None, context: str | None) -> None:
        self._file = str(kubeconfig or os.environ.get("KUBECONFIG") or Path("~/.kube/config").expanduser())
        explicit = kubeconfig or context or os.environ.get("KUBECONFIG")
        self._in_cluster = not explicit and "KUBERNETES_SERVICE_HOST" in os.environ
        self._context = context
        self._settings = Configuration()
        self._renewing = asyncio.Lock()

    async def __aenter__(self) -> "Api":
        try:
            await self._load_credentials()
        except Exception as error:  # The library lets through whatever a malformed file causes.
            source = "the pod's service account" if self._in_cluster else f"the kubeconfig {self._file}"
            raise BadKubeconfig(f"cannot use {source}: {' '.join(str(error).split())}") from None
        self._proxy = self._settings.proxy or _proxy_for(str(self._settings.host))
        self._session = aiohttp.ClientSession(
            timeout=aiohttp.ClientTimeout(sock_connect=10, sock_read=_TIMEOUT_SECONDS)
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def call(self, method: str, path: str, body: object = None, query: Mapping[str, str] | None = None) -> bytes:
        async with self.open(method, path, body, query) as response:
            return await response.read()

    @asynccontextmanager
    async def open(
        self, method: str, path: str, body: object = None, query: Mapping[str, str] | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        kind = "application/strategic-merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Content-Type": kind, "Accept": "application/json", "User-Agent": "ringyard-bridge"}
        headers |= {each["key"]: each["value"].strip() for each in (await self._settings.auth_settings()).values()}
        try:
            async with self._session.request(
                method,
                f"{self._settings.host}{path}",
                params=query,
                data=None if body is None else msgspec.json.encode(body),
                headers=headers,
                ssl=self._tls,
                proxy=self._proxy,
                server_hostname=self._settings.tls_server_name,
                allow_redirects=False,
            ) as response:
                if response.status >= 300:
                    raise await self._refusal(response)
                yield response
        except (aiohttp.ClientError, OSError, msgspec.DecodeError) as error:
            raise self.unreachable(str(error)) from None

    def unreachable(self, cause: str = "") -> PlatformError:
        return PlatformError(f"cannot reach Kubernetes at {self._settings.host}: {cause or 'no answer in time'}")

    async def _refusal(self, response: aiohttp.ClientResponse) -> PlatformError:
        try:
            status = msgspec.json.decode(await response.read(), type=ApiStatus)
        except msgspec.DecodeError:
            status = ApiStatus(message=response.reason or "")
        if response.status == _UNAUTHORIZED and not self._renewing.locked():
            async with self._renewing:  # A token or a certificate may have been replaced.
                with suppress(Exception):
                    await self._load_credentials()
        verbs = {_UNAUTHORIZED: "rejected the credential", _FORBIDDEN: "does not allow the call"}
        verb = verbs.get(response.status, f"answered {response.status}")
        pause = seconds_in(response.headers.get("Retry-After", ""))
        message = f"Kubernetes at {self._settings.host} {verb}: {status.message}"
        code = next((cause.reason for cause in status.details.causes), "")
        return PlatformError(message, response.status, code=code, retry_after_seconds=pause)

    async def _load_credentials(self) -> None:
        if self._in_cluster:
            config.load_incluster_config(self._settings)
        else:
            await config.load_kube_config(self._file, self._context, self._settings, persist_config=False)
        settings = self._settings
        tls = ssl.create_default_context(cafile=settings.ssl_ca_cert)
        if settings.cert_file:
            tls.load_cert_chain(settings.cert_file, settings.key_file)
        if not settings.verify_ssl:
            tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
        tls.verify_flags &= ~ssl.VERIFY_X509_STRICT  # As for kubectl: many clusters' authorities lack key identifiers.
        self._tls = tls  # A new context gets new connections, and so presents a renewed certificate.


def _proxy_for(url: str) -> str | None:
    """Read once: aiohttp would read the environment in a thread for each call, at more than the call's own cost."""
    parts = urlsplit(url)
    host = parts.hostname or ""
    is_local = host in ("localhost", "::1") or host.startswith("127.")  # As for kubectl.
    return None if is_local or proxy_bypass(host) else getproxies().get(parts.scheme)


Kind = TypeVar("Kind", bound=Object)

_PAGE_ITEMS = "500"
_WATCH_SECONDS = "60"  # Below the timeout for reads, so that silence means a dead connection.
_GONE = 410


class _Position(KubeStruct, frozen=True):
    resource_version: str = ""
    next_page: str = msgspec.field(default="", name="continue")


class _Page(Struct):
    metadata: _Position
    items: list[Raw]


class _Change(Struct):
    type: str
    object: Raw


class Watch(Generic[Kind]):
    """Follows one kind of object: lists it in pages, watches from that version, and relists when that is too old."""

    def __init__(
        self,
        api: Api,
        path: str,
        kind: type[Kind],
        put: Callable[[str, Kind | None], None],
        wake: Callable[[], None],
    ) -> None:
        self._api, self._path, self._put, self._wake = api, path, put, wake
        self._plural = path.rpartition("/")[2]
        self._decoder = msgspec.json.Decoder(kind)
        self._known: set[str] = set()
        self._version = ""
        self.current = False
        """False while changes may be passing unseen."""

    async def run(self, trouble: BridgeFailures) -> None:
        while True:
            began = time.monotonic()
            try:
                if not self._version:
                    await self._list()
                await self._watch(trouble)
                pause = 0.0
            except PlatformError as error:
                self.current, self._version = False, ""
                pause = 0.0 if error.status == _GONE else trouble.failed(self._plural, error)
            await asyncio.sleep(max(pause, began + 0.5 - time.monotonic()))

    async def _list(self) -> None:
        """Without a version in the query the list is current, so what it lacks has really gone."""
        listed: dict[str, Kind] = {}
        query = {"limit": _PAGE_ITEMS}
        while True:
            async with self._api.open("GET", self._path, query=query) as response:
                page = msgspec.json.decode(await response.read(), type=_Page)
                listed |= {item.key: item for item in map(self._decoder.decode, page.items)}
            if not page.metadata.next_page:
                break
            query["continue"] = page.metadata.next_page
        for key in [*self._known - listed.keys(), *listed]:
            self._put(key, listed.get(key))
        self._known, self._version = set(listed), page.metadata.resource_version

    async def _watch(self, trouble: BridgeFailures) -> None:
        query = {"watch": "1", "allowWatchBookmarks": "true", "timeoutSeconds": _WATCH_SECONDS}
        async with self._api.open("GET", self._path, query=query | {"resourceVersion": self._version}) as response:
            trouble.passed(self._plural)
            self.current, rest = True, b""
            self._wake()
            async for chunk in response.content.iter_any():
                *lines, rest = (rest + chunk).split(b"\n")
                for line in filter(None, lines):
                    self._apply(msgspec.json.decode(line, type=_Change))
                self._wake()

    def _apply(self, change: _Change) -> None:
        if change.type == "ERROR":
            status = msgspec.json.decode(change.object, type=ApiStatus)
            raise PlatformError(f"Kubernetes ended the watch of {self._plural}: {status.message}", status.code)
        if change.type == "BOOKMARK":
            self._version = msgspec.json.decode(change.object, type=Object).metadata.resource_version
            return
        item = self._decoder.decode(change.object)
        key, self._version = item.key, item.metadata.resource_version
        if change.type == "DELETED":
            self._known.discard(key)
            self._put(key, None)
        else:
            self._known.add(key)
            self._put(key, item)


def into(objects: dict[str, Kind]) -> Callable[[str, Kind | None], None]:
    def put(key: str, item: Kind | None) -> None:
        if item:
            objects[key] = item
        else:
            objects.pop(key, None)

    return put


NAME = "ringyard-bridge"
DURATION_SECONDS = 15
TRUSTED_SECONDS = 10.0
RENEW_SECONDS = 2.0

_NOT_FOUND, _CONFLICT = 404, 409


class _Terms(KubeStruct, frozen=True):
    holder_identity: str = ""


class _Record(Object, frozen=True):
    spec: _Terms = _Terms()


class Lease:
    """Leader election among copies of the bridge. Two at once would each miss the other's bindings in flight.

    Clocks are never compared. A copy takes over a lease that it has itself seen unchanged for the whole duration, and
    the holder stops binding well before that, counted from when it began its last renewal. The lease also carries what
    the bridge remembers of its ledger.
    """

    def __init__(self, api: Api, namespace: str, trouble: BridgeFailures) -> None:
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
