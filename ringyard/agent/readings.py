"""The readings that an agent takes: built-in ones, and the site's own.

A built-in reading that cannot be taken is left out, so the host drops out of the rules that need it. The site's own
come from scripts, from a polled endpoint, or are pushed to the agent.
"""

import contextlib
import ipaddress
import json
import os
import re
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import psutil
from aiohttp import web

from ringyard import ApiError, RingyardError
from ringyard.agent.hardware import Gpu
from ringyard.agent.programs import SourceFailed, output_of, read_at_most
from scheduler.model.errors import Invalid
from scheduler.model.names import shown

_SYSTEM = Path("/sys")


@dataclass(frozen=True)
class Counters:
    at: float
    cpu: dict[str, float]
    """Seconds: in all, idle, and idle with I/O outstanding."""
    traffic: dict[str, int]
    """Bytes."""


def read_counters() -> Counters:
    times = psutil.cpu_times()._asdict()
    total = sum(seconds for kind, seconds in times.items() if not kind.startswith("guest"))  # Those are in `user`.
    cpu = {"total": total} | {kind: times[kind] for kind in ("idle", "iowait") if kind in times}
    traffic = {}
    with contextlib.suppress(OSError, NotImplementedError):
        if disks := [each for name, each in psutil.disk_io_counters(perdisk=True).items() if _is_real("block", name)]:
            traffic["disk_read"] = sum(each.read_bytes for each in disks)
            traffic["disk_write"] = sum(each.write_bytes for each in disks)
    cards = psutil.net_io_counters(pernic=True)
    # Bridges, bonds and loopback would count the same bytes again. In a container there is only a virtual card.
    names = [name for name in cards if _is_real("class/net", name)] or [name for name in cards if name != "lo"]
    traffic["network_in"] = sum(cards[name].bytes_recv for name in names)
    traffic["network_out"] = sum(cards[name].bytes_sent for name in names)
    return Counters(time.monotonic(), cpu, traffic)


def _is_real(kind: str, name: str) -> bool:
    return (_SYSTEM / kind / name / "device").exists() or not _SYSTEM.exists()


def rates(before: Counters, now: Counters) -> dict[str, float]:
    readings = {}
    spent = {kind: max(seconds - before.cpu[kind], 0) for kind, seconds in now.cpu.items()}
    if spent["total"]:
        readings["cpu_used"] = max(1 - (spent["idle"] + spent.get("iowait", 0)) / spent["total"], 0)
        if "iowait" in spent:
            readings["iowait"] = min(spent["iowait"] / spent["total"], 1)
    for name, count in now.traffic.items():
        if count >= before.traffic.get(name, count + 1) and now.at > before.at:  # It falls when a device leaves.
            readings[name] = round((count - before.traffic[name]) / (now.at - before.at))
    return readings


def levels(disk: Path) -> dict[str, float]:
    memory = psutil.virtual_memory()
    readings = {
        "load": os.getloadavg()[0] / (os.cpu_count() or 1),
        "memory_used": 1 - memory.available / memory.total,
        "memory_free": memory.available,
    }
    with contextlib.suppress(OSError, ZeroDivisionError):
        space = psutil.disk_usage(str(disk))
        readings |= {"disk_used": space.used / (space.used + space.free), "disk_free": space.free}
    return readings


def gpu_levels(gpus: Sequence[Gpu]) -> dict[str, float]:
    readings = {}
    if gpus and all(gpu.busy is not None for gpu in gpus):
        readings["gpu_used"] = sum(gpu.busy or 0 for gpu in gpus) / len(gpus)
    if gpus and all(gpu.memory and gpu.memory_used is not None for gpu in gpus):
        readings["gpu_memory_used"] = sum(gpu.memory_used or 0 for gpu in gpus) / sum(gpu.memory or 0 for gpu in gpus)
    return readings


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
