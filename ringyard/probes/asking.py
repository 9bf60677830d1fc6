"""Run a probe once. Whatever goes wrong becomes one short line that holds no secret."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from typing import Any

import aiohttp

from ringyard.probes import checks, queries, sources, zabbix
from ringyard.probes.answers import Answer, ProbeFailed
from ringyard.probes.schema import Probe
from ringyard.probes.secrets import Credentials, Secrets
from ringyard.probes.web import Caller

_ERROR_CHARS = 400
_ASKERS: dict[type, Callable[[Any, Caller], Awaitable[Answer]]] = {
    sources.Http: checks.ask_http,
    sources.Tcp: checks.ask_tcp,
    sources.Dns: checks.ask_dns,
    sources.Prometheus: queries.ask_prometheus,
    sources.InfluxDb: queries.ask_influxdb,
    sources.ClickHouse: queries.ask_clickhouse,
    sources.Zabbix: zabbix.ask_zabbix,
}


async def ask(probe: Probe, session: aiohttp.ClientSession, secrets: Secrets) -> Answer:
    """Raises only `ProbeFailed`."""
    source, credentials = probe.source, Credentials()
    try:
        async with asyncio.timeout(probe.timeout):
            if isinstance(source, sources.Web):
                credentials = secrets.credentials(source)
            return await _ASKERS[type(source)](source, Caller(session, credentials, probe.timeout))
    except TimeoutError:
        cause = f"no answer within {probe.timeout:g} s"
    except Exception as error:  # The other side can send anything.
        cause = _cause(error)
    line = " ".join(credentials.hide(cause).split())  # Hidden first: cutting could leave half of a secret.
    raise ProbeFailed(line if len(line) <= _ERROR_CHARS else line[: _ERROR_CHARS - 3] + "...")


def _cause(error: Exception) -> str:
    if isinstance(error, ProbeFailed):
        return str(error)
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return f"the certificate is refused: {getattr(error.certificate_error, 'verify_message', '')}"
    if isinstance(error, aiohttp.ClientSSLError):
        return "the TLS handshake failed; does it speak https?"
    if isinstance(error, OSError):
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror or error
        return f"cannot connect: {cause}"
    if isinstance(error, aiohttp.ClientError):  # Its text may quote a part of the answer.
        return f"the answer is cut short, or is not HTTP ({type(error).__name__})"
    return f"the answer cannot be understood ({type(error).__name__})"
