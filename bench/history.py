"""What history costs: the plain rate with it beside the rate without, and a page as the database grows."""

import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from datetime import UTC, datetime

from bench.load import LoadFailed
from bench.site import Site, cpu_seconds, release_call, running_site
from coordinator.history.database import HistoryDatabase
from coordinator.history.messages import Batch, Progress, Query
from coordinator.history.timeline import microseconds
from ring.journal import Position
from ringyard.local.process import wait_until
from scheduler.plan.transitions import RELEASED, Transition

_ROUNDS = 5
_BATCH, _PAGE, _READS = 10_000, 100, 200
_TENANTS, _HOSTS = 20, 500


def measure_history_rate(hosts: int, requests: int) -> dict[str, float]:
    """Two clusters take rounds in turn. One keeps history in SQLite, so all of its cost falls on the replicas."""
    size, seconds, cpu = max(requests // _ROUNDS, 1), defaultdict[str, float](float), defaultdict[str, float](float)
    with (
        tempfile.TemporaryDirectory(prefix="ringyard-bench-") as folder,
        running_site(hosts) as plain,
        running_site(hosts, flags={"history": f"sqlite:///{folder}/history.db"}) as recorded,
    ):
        sites, ids = {"off": plain, "on": recorded}, dict[str, list[str]]()
        for number in range(_ROUNDS + 2):
            for name, site in sites.items():
                ids.setdefault(name, []).extend(new := site.new_ids(size))
                with cpu_seconds(site.cluster) as spent:
                    outcome = site.place(new).outcome
                    if site is recorded:
                        _wait_until_recorded(site)
                if number >= 2:  # The first rounds warm up.
                    seconds[name] += outcome.seconds
                    cpu[name] += sum(spent.values())
        recorded.send([*map(release_call, ids["on"])], expect=204)
        _wait_until_recorded(recorded)
        if sorted(each.id for each in recorded.client.list_history()) != sorted(ids["on"]):
            raise LoadFailed("the history does not have each request once")
    count = _ROUNDS * size
    return {
        **{f"{name}_per_second": count / seconds[name] for name in sites},
        **{f"{name}_cpu_us": cpu[name] * 1e6 / count for name in sites},
    }


def _wait_until_recorded(site: Site) -> None:
    now = datetime.now(UTC)

    def is_recorded() -> bool:
        time.sleep(0.3)  # Asking costs processor time too.
        return (site.client.get_history_coverage().recorded_until or now) > now

    wait_until(is_recorded, "the history to catch up", site.cluster.processes, 120)


def measure_history_pages(requests: int, url: str | None = None) -> dict[str, dict[str, float]]:
    """Milliseconds for a page with a tenth of the requests recorded, and with all. `url` names an empty database."""
    with (
        tempfile.TemporaryDirectory(prefix="ringyard-bench-") as folder,
        closing(HistoryDatabase.at(url or f"sqlite:///{folder}/history.db")) as database,
    ):
        if database.progress():
            raise LoadFailed("the database holds a history already")
        _fill(database, range(requests // 10))
        small = _page_costs(database, requests // 10)
        _fill(database, range(requests // 10, requests))
        return {"small": small, "large": _page_costs(database, requests)}


def _fill(database: HistoryDatabase, numbers: Sequence[int]) -> None:
    """Request N starts in second N + 1, and is released a second later."""
    for first in range(0, len(numbers), _BATCH):
        changes = []
        for number in numbers[first : first + _BATCH]:
            uid, key, at = f"{number:027x}", f"t{number % _TENANTS}+job-{number}", number + 1.0
            hosts = (f"n{number % _HOSTS}",)
            changes.append(Transition(uid, key, at, "", "placed", at, None, at, hosts, {"cpu": 2000, "memory": 2**32}))
            changes.append(Transition(uid, key, at, "", RELEASED, at + 1, at))
        serial = progress.serial if (progress := database.progress()) else 0
        database.record(Batch(Progress("", 0, Position(), microseconds(changes[-1].at), None, serial + 1), changes))


def _page_costs(database: HistoryDatabase, count: int) -> dict[str, float]:
    """The median over pages of many tenants, hosts, ids and depths."""
    spread = [count // 2 + step * (count // 2 // _READS) for step in range(_READS)]
    pages: dict[str, list[tuple[Query, tuple[int, str] | None]]] = {
        "newest": [(Query(), None) for _ in spread],
        "deep": [(Query(), (microseconds(number), "")) for number in spread],
        "of a tenant": [(Query(tenant=f"t{step % _TENANTS}"), None) for step in range(_READS)],
        "of a host": [(Query(host=f"n{step % _HOSTS}"), None) for step in range(_READS)],
        "of an id": [(Query(tenant=f"t{number % _TENANTS}", id=f"job-{number}"), None) for number in spread],
    }
    costs = {}
    for name, questions in pages.items():
        seconds = []
        for query, after in questions:
            began = time.perf_counter()
            if not database.page(query, after, _PAGE).items:
                raise LoadFailed(f"a page '{name}' is empty")
            seconds.append(time.perf_counter() - began)
        costs[name] = statistics.median(seconds) * 1000
    return costs
