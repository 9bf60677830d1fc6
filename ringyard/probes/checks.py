"""The probes that see whether something answers. Their value is the seconds that it took."""

import asyncio
import time
from typing import Any

import dns.asyncresolver
import dns.exception
import dns.resolver
import msgspec

from ringyard.probes.answers import ProbeFailed, number
from ringyard.probes.lookups import addresses_of
from ringyard.probes.sources import Dns, Http, Tcp, split_address
from ringyard.probes.web import Caller
from scheduler.names import shown

_DNS_TRIES = 3


async def ask_http(source: Http, caller: Caller) -> float:
    started = time.monotonic()
    needs_body = source.contains is not None or source.field is not None
    reply = await caller.call("GET", source.url, caller.credentials.headers(), read=needs_body)
    if not (reply.status == source.status if source.status else 200 <= reply.status < 300):
        hint = "; redirects are not followed" if 300 <= reply.status < 400 else ""
        raise ProbeFailed(f"the status is {reply.status}, not {source.status or '2xx'}{hint}")
    if source.contains is not None and source.contains.encode() not in reply.body:
        raise ProbeFailed(f"the answer does not contain {shown(source.contains)}")
    return _since(started) if source.field is None else _field(reply.body, source.field)


async def ask_tcp(source: Tcp, _caller: Caller) -> float:
    started = time.monotonic()
    host, port = split_address(source.address)
    refusals = []
    for _family, address in await addresses_of(host):
        try:
            transport, _ = await asyncio.get_running_loop().create_connection(asyncio.Protocol, address, port or 0)
        except OSError as error:
            refusals.append(error)
        else:
            transport.close()
            return _since(started)
    raise refusals[0]


async def ask_dns(source: Dns, caller: Caller) -> float:
    started = time.monotonic()
    try:
        resolver = dns.asyncresolver.Resolver(configure=source.server is None)
        if source.server is not None:
            address, port = split_address(source.server)
            resolver.port, resolver.nameservers = port or 53, [address]
        resolver.timeout = caller.seconds / _DNS_TRIES  # One lost datagram is no outage.
        records = await resolver.resolve(source.name, source.type, lifetime=caller.seconds, search=False)
    except dns.resolver.NXDOMAIN:
        raise ProbeFailed(f"the name {source.name} does not exist") from None
    except dns.resolver.NoAnswer:
        raise ProbeFailed(f"the name {source.name} has no {source.type} record") from None
    except dns.exception.Timeout:
        raise TimeoutError from None
    except dns.exception.DNSException as error:
        raise ProbeFailed(str(error)) from None
    found = sorted(record.to_text() for record in records)
    if source.expect is not None and _plain(source.expect) not in map(_plain, found):
        raise ProbeFailed(f"the answer is {', '.join(found)}, not {source.expect}")
    return _since(started)


def _plain(record: str) -> str:
    return record.strip('"').removesuffix(".").lower()


def _since(started: float) -> float:
    return round(time.monotonic() - started, 6)


def _field(body: bytes, path: str) -> float:
    try:
        value: Any = msgspec.json.decode(body.removeprefix(b"\xef\xbb\xbf"))
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        raise ProbeFailed("the answer is not JSON") from None
    steps = [] if path == "." else [path] if isinstance(value, dict) and path in value else path.split(".")
    for step in steps:
        try:
            value = value[int(step)] if isinstance(value, list) else value[step]
        except (LookupError, TypeError, ValueError):
            raise ProbeFailed(f"the answer has no field {shown(path)}") from None
    return number(value, f"the field {shown(path)}")
