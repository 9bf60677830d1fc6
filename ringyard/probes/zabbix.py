"""The probe that reads an item's last value from Zabbix's JSON-RPC API."""

import re
import time
from typing import Any, Generic, TypeVar

from msgspec import Struct

from ringyard.probes.answers import MOST_HOSTS, Answer, ProbeFailed, answer_from
from ringyard.probes.sources import Zabbix
from ringyard.probes.web import Caller, below
from scheduler.names import shown

T = TypeVar("T")

_FIRST_WITH_HEADER = (6, 4)
"""Earlier versions take the token only in the body, and those from 7.2 on only in a header."""
_SUPPORTED = "0"


class _Error(Struct):
    message: str = ""
    data: str = ""


class _Reply(Struct, Generic[T]):
    jsonrpc: str
    result: T | None = None
    error: _Error | None = None


class _Host(Struct):
    host: str


class _Item(Struct):
    hosts: list[_Host]
    lastvalue: str
    lastclock: str
    state: str = _SUPPORTED


async def ask_zabbix(source: Zabbix, caller: Caller) -> Answer:
    async def call(kind: type[_Reply[T]], method: str, params: Any, headers: dict[str, str], **more: Any) -> T:
        question = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params, **more}
        reply = await caller.call("POST", below(source.url, "/api_jsonrpc.php"), headers, json=question)
        said = reply.parsed(kind, "Zabbix")
        if said.result is None:
            raise ProbeFailed(f"Zabbix answered: {said.error.data or said.error.message if said.error else 'nothing'}")
        return said.result

    version = await call(_Reply[str], "apiinfo.version", {}, {})
    wanted = {
        "output": ["lastvalue", "lastclock", "state"],
        "selectHosts": ["host"],
        "filter": {"key_": source.key},
        "monitored": True,
        "limit": MOST_HOSTS + 1,
        **({"host": source.host} if source.host else {}),
    }
    if tuple(map(int, re.findall(r"[0-9]+", version)[:2])) >= _FIRST_WITH_HEADER:
        items = await call(_Reply[list[_Item]], "item.get", wanted, caller.credentials.headers())
    else:
        items = await call(_Reply[list[_Item]], "item.get", wanted, {}, auth=caller.credentials.token)
    if not items:
        raise ProbeFailed(f"the token sees no monitored item {shown(source.key)} on {source.host or 'any host'}")
    if len(items) > MOST_HOSTS:
        raise ProbeFailed(f"more hosts have the item than the limit of {MOST_HOSTS}")
    # An item that never had a value says 0, at the time 0. One whose agent is gone keeps its last.
    oldest = time.time() - float(source.max_age)
    fresh = [item for item in items if item.state == _SUPPORTED and int(item.lastclock) >= oldest]
    if not fresh:
        raise ProbeFailed(f"{shown(source.key)} is unsupported, or has no value from the last {source.max_age:g} s")
    return answer_from(((item.hosts[0].host, item.lastvalue) for item in fresh), None if source.host else "host")
