"""The calls that the dashboard's pages make, at their pace, without a browser to compete for the cores.

tests/integration/test_dashboard.py checks them against what Chromium sends.
"""

import json
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple
from urllib.request import ProxyHandler, build_opener

_REST_PER_CALL = 20
_OPENER = build_opener(ProxyHandler({}))


class Page(NamedTuple):
    address: str
    calls: tuple[str, ...]
    rest_seconds: float
    longest_rest_seconds: float = 30


def pages(host: str) -> dict[str, Page]:
    of_host = (f"dashboard/hosts/{host}", f"v1/hosts/{host}/instances?limit=200", f"v1/state?hosts={host}")
    return {
        "overview": Page("", ("dashboard/pulse", "dashboard/history?span=5m"), 2, 4),
        "hosts": Page("hosts?by=rack", ("dashboard/map?by=rack",), 2, 10),
        "requests": Page("requests", ("dashboard/requests?limit=100",), 3),
        "queue": Page("queue", ("v1/queue?limit=100",), 2),
        "quotas": Page("quotas", ("v1/tenants?limit=120",), 3),
        "host": Page(f"hosts/{host}", of_host, 3),
    }


@dataclass
class Tab:
    url: str
    page: Page
    loads: int = 0
    received_bytes: int = 0
    known: str = ""

    def watch(self, closed: threading.Event) -> None:
        while not closed.is_set():
            began = time.perf_counter()
            asked = max(map(self._call, self.page.calls))
            self.loads += 1
            earned = min((time.perf_counter() - began) * _REST_PER_CALL, self.page.longest_rest_seconds)
            closed.wait(max(asked, earned))

    def _call(self, target: str) -> float:
        """Returns how long to rest at least."""
        with _OPENER.open(f"{self.url}/{target}{self.known}", timeout=60) as response:
            body = response.read()
        self.received_bytes += len(body)
        if not target.startswith("dashboard/map"):
            return self.page.rest_seconds
        answer = json.loads(body)
        self.known = "&known=" + ",".join(shard["stamp"] for shard in answer["shards"])
        return float(answer["rest_seconds"])


@contextmanager
def watching(tabs: Sequence[Tab]) -> Iterator[None]:
    closed = threading.Event()
    with ThreadPoolExecutor(len(tabs)) as pool:
        running = [pool.submit(tab.watch, closed) for tab in tabs]
        try:
            yield
        finally:
            closed.set()
    for each in running:
        each.result()
