"""Readings of the site's own making: from scripts, from an endpoint that is polled, or pushed to the agent."""

import contextlib
import ipaddress
import json
import os
import re
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path

import aiohttp
from aiohttp import web

from ringyard import ApiError, RingyardError
from ringyard.agent.programs import SourceFailed, output_of, read_at_most
from scheduler.errors import Invalid
from scheduler.names import shown

Values = dict[str, float | bool | str]

MOST_BYTES = 64 * 2**10

_LINE = re.compile(r"([^\s=:]+)(?:\s*[=:]\s*|\s+)(\S.*)")
_NUMBER = re.compile(r"[+-]?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[+-]?[0-9]+)?|nan|inf|infinity)", re.IGNORECASE)
_LOCAL_NUMBER = re.compile(r"[+-]?[0-9]+(?:[.,][0-9]+)*,[0-9.]+")
_HALF_CHARACTER = re.compile(r"[\ud800-\udfff]")
_LEFTOVERS = ("~", ".bak", ".orig", ".dpkg-old", ".dpkg-dist", ".rpmnew", ".rpmsave")


def parse_values(text: str) -> Values:
    """A JSON object, or lines of `name=value`, `name: value` or `name value`."""
    try:
        values: Values = json.loads(text) if text.lstrip().startswith("{") else dict(_pairs(text))
    except (ValueError, RecursionError) as error:
        raise SourceFailed(f"the JSON cannot be read: {error}") from None
    for name, value in values.items():
        if _HALF_CHARACTER.search(f"{name}{value}"):
            raise SourceFailed(f"{name!a} has half of a surrogate pair, which is not text")
        if not (isinstance(value, str) or (isinstance(value, int | float) and abs(value) <= sys.float_info.max)):
            raise SourceFailed(f"{shown(name)} is {shown(value)}, and not a finite number, true, false or text")
    return values


def _pairs(text: str) -> list[tuple[str, float | bool | str]]:
    pairs = []
    for number, line in enumerate(map(str.strip, text.splitlines()), start=1):
        if line and not line.startswith("#"):
            if not (match := _LINE.fullmatch(line)) or match[2] in ("=", ":"):
                raise SourceFailed(f"line {number}, {shown(line)}, is not name=value")
            pairs.append((match[1], _value(match[2], number)))
    return pairs


def _value(text: str, line: int) -> float | bool | str:
    if _LOCAL_NUMBER.fullmatch(text):
        raise SourceFailed(f"line {line}: write {shown(text)} with a decimal point and no commas, or quote it as text")
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        return text[1:-1]
    return float(text) if _NUMBER.fullmatch(text) else {"true": True, "false": False}.get(text.lower(), text)


def is_url(source: str) -> bool:
    return source.startswith(("http://", "https://"))


def check_source(source: str) -> None:
    if not is_url(source) and not os.access(source, os.X_OK):
        raise Invalid(f"--readings: {shown(source)} is not an executable, a folder or an http URL")


def expand(source: str) -> list[str]:
    """A folder stands for the executables that are in it now."""
    if is_url(source):
        return [source]
    path = Path(source).absolute()
    if not path.is_dir():
        return [str(path)]
    files = (each for each in sorted(path.glob("[!.]*")) if not each.name.endswith(_LEFTOVERS))
    return [str(each) for each in files if each.is_file() and os.access(each, os.X_OK)]


async def read_source(source: str, seconds: float) -> Values:
    if not is_url(source):
        return parse_values(await output_of([source], seconds=seconds, most_bytes=MOST_BYTES))
    try:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=seconds)) as session,
            session.get(source, allow_redirects=False) as response,
        ):
            if response.status != 200:
                raise SourceFailed(f"it answered with HTTP status {response.status}")
            return parse_values(await read_at_most(response.content, MOST_BYTES, "it"))
    except (aiohttp.ClientError, TimeoutError) as error:
        raise SourceFailed(str(error) or f"no answer within {seconds:g} s") from None


def is_loopback(name: str) -> bool:
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name == "localhost"


@contextlib.asynccontextmanager
async def taking_pushes(
    address: tuple[str, int], report: Callable[[Values, str | None], Awaitable[None]]
) -> AsyncIterator[None]:
    """Serve `PUT /readings?ttl=`. A page in a browser can send no PUT here, unless under a name of its own."""

    async def take(request: web.Request) -> web.Response:
        if not is_loopback(request.url.host or ""):
            return web.Response(status=403, text="call this endpoint by a loopback address\n")
        try:
            await report(parse_values((await request.read()).decode("utf-8-sig", "replace")), request.query.get("ttl"))
        except SourceFailed as error:
            return web.Response(status=400, text=f"{error}\n")
        except RingyardError as error:
            return web.Response(status=error.status if isinstance(error, ApiError) else 503, text=f"{error}\n")
        return web.Response(status=204)

    application = web.Application(client_max_size=MOST_BYTES)
    application.router.add_put("/readings", take)
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.TCPSite(runner, *address).start()
        yield
    finally:
        await runner.cleanup()
