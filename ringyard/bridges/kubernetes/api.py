"""Calls to the API server. The library finds the credentials; its models are too slow to decode every pod with."""

import asyncio
import os
import ssl
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
import msgspec
from kubernetes_asyncio import config
from kubernetes_asyncio.client import Configuration

from ringyard.bridges.trouble import PlatformError, seconds_in

_TIMEOUT_SECONDS = 75.0  # The server gives up on a call after 60.
_UNAUTHORIZED, _FORBIDDEN = 401, 403


class _Cause(msgspec.Struct):
    reason: str = ""


class _Details(msgspec.Struct):
    causes: list[_Cause] = []


class Status(msgspec.Struct):
    code: int = 0
    message: str = ""
    details: _Details = msgspec.field(default_factory=_Details)


class BadKubeconfig(Exception):
    pass


def is_about_object(error: PlatformError) -> bool:
    """It has changed or is on its way out, which is no trouble with the server."""
    return error.status in (404, 409) or error.code == "NamespaceTerminating"


class Api:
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
            status = msgspec.json.decode(await response.read(), type=Status)
        except msgspec.DecodeError:
            status = Status(message=response.reason or "")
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
