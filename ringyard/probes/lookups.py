"""Look host names up, each on a thread of its own.

The event loop's resolver has a few threads for all. While DNS is down, probes would fill them with calls that cannot be
cancelled, and so hold up other probes, and the replica's dialling of its peers.
"""

import asyncio
import socket
import threading
from concurrent.futures import Future

from aiohttp.abc import AbstractResolver, ResolveResult

_Addresses = list[tuple[socket.AddressFamily, str]]

_under_way: dict[str, Future[_Addresses]] = {}


async def addresses_of(host: str) -> _Addresses:
    """Callers share a look-up that is under way, so a name that hangs ties up one thread."""
    if (lookup := _under_way.get(host)) is None:
        lookup = _under_way[host] = Future()
        lookup.set_running_or_notify_cancel()  # From here on, a caller who gives up cannot cancel it.
        threading.Thread(target=_look_up, args=(host, lookup), name="probe-lookup", daemon=True).start()
    return await asyncio.wrap_future(lookup)


def _look_up(host: str, lookup: Future[_Addresses]) -> None:
    try:
        try:
            found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
        finally:
            _under_way.pop(host, None)
    except (OSError, UnicodeError) as error:
        lookup.set_exception(error)
    else:
        lookup.set_result([(family, str(address[0])) for family, _, _, _, address in found])


class Resolver(AbstractResolver):
    async def resolve(self, host: str, port: int = 0, family: int = socket.AF_INET) -> list[ResolveResult]:
        return [
            ResolveResult(hostname=host, host=address, port=port, family=each, proto=0, flags=socket.AI_NUMERICHOST)
            for each, address in await addresses_of(host)
        ]

    async def close(self) -> None:
        pass
