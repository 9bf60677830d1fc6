"""The Prometheus collector of one replica, and GET /metrics."""

from collections import Counter
from collections.abc import Iterator, Mapping
from importlib.metadata import version
from itertools import accumulate

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray
from prometheus_client import ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from ring.meter import Timing
from ringyard.server.metrics.monitor import Monitor
from scheduler.model.amounts import units_per_whole
from scheduler.placement.table import HostTable
from scheduler.shard.digest import digest_of

STATES = ("ready", "cordoned", "draining", "lost")
MOST_RESOURCES = 32
"""Users name resources as they like, so only those that the most hosts have are summed."""
_CODES = {state: code for code, state in enumerate(STATES)}


class HostTotals(Struct, frozen=True):
    """Amounts are as in replies: cores, bytes, counts."""

    hosts: int = 0
    instances: int = 0
    states: dict[str, int] = {}
    capacity: dict[str, float] = {}
    used: dict[str, float] = {}
    """A host that was shrunk below its use counts as full."""
    free: dict[str, float] = {}
    """On ready hosts; and likewise the most that one instance can get."""
    largest: dict[str, float] = {}


def totals_of(table: HostTable) -> HostTotals:
    def plain(units: dict[str, float] | dict[str, int]) -> dict[str, float]:
        return {name: units[name] / units_per_whole(name) for name, _ in columns}

    columns = sorted(table.columns.items(), key=lambda each: (-each[1].hosts, each[0]))[:MOST_RESOURCES]
    digest = digest_of(table)
    by_state = np.bincount(state_codes(table)[table.present], minlength=len(STATES))
    return HostTotals(
        hosts=digest.hosts,
        instances=int(table.instances.sum(where=table.present)),
        states=dict(zip(STATES, by_state.tolist(), strict=True)),
        capacity=plain({name: float(column.capacity.sum(dtype=float)) for name, column in columns}),
        used=plain({name: float((column.capacity - column.free).sum(dtype=float)) for name, column in columns}),
        free=plain(digest.total),
        largest=plain(digest.largest),
    )


def state_codes(table: HostTable) -> NDArray[np.uint8]:
    """Each row's index into `STATES`."""
    codes = np.zeros(len(table.names), np.uint8)
    rows = np.flatnonzero(table.present & ~table.ready).tolist()
    codes[rows] = [_CODES[table.hosts[table.names[row]].record.state] for row in rows]
    return codes


_VERSION = version("ringyard")
_PROCESS = ProcessCollector("ringyard", registry=None)

# Series that start at zero, since a rate cannot see the step from absent to one.
_PATHS = ("shard", "coordinator", "queue")
_REFUSALS = ("no_room", "never_fits", "undecided", "quota", "gate_closed", "policy_failed", "unavailable")
_ERRORS = ("invalid", "unauthenticated", "forbidden", "busy", "unavailable", "internal")
_RECORDS = ("request", "host", "pool", "group", "profile")
_ENDINGS = ("expired", "preempted")


class ReplicaCollector(Collector):
    """One replica's numbers as Prometheus metrics, read when it is scraped."""

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._context = monitor.context

    def collect(self) -> Iterator[Metric]:
        self._monitor.look()
        for part in (
            self._requests,
            self._queue,
            self._hosts,
            self._ring,
            self._health,
            self._failures,
            self._history,
            _PROCESS.collect,
        ):
            yield from part()

    def _requests(self) -> Iterator[Metric]:
        meter = self._context.meter

        def labelled(name: str, usual: tuple[str, ...]) -> dict[str, int]:
            return dict.fromkeys(usual, 0) | meter.by_label(name)

        errors = labelled("error", _ERRORS)
        errors["busy"] += self._monitor.admission.shed
        yield _counter("placements", "Requests placed, by what placed them.", labelled("placement", _PATHS), "path")
        yield _counter("refusals", "Valid submissions that were not accepted.", labelled("refusal", _REFUSALS), "code")
        yield _counter("queued", "Submissions that went into the queue.", meter.total("queued"))
        yield _counter("repeats", "Submissions of a request that was already stored.", meter.total("repeat"))
        yield _counter("kicks", "Attempts that a shard passed on for want of room.", meter.total("kick"))
        yield _counter("escalations", "Attempts that went to the coordinator.", meter.total("escalation"))
        yield _counter("endings", "Requests that ended without a release.", labelled("ending", _ENDINGS), "state")
        yield _counter("requeues", "Placed requests that became pending again.", meter.total("requeued"))
        yield _counter("http_errors", "Calls of any kind that were answered with a problem.", errors, "code")
        yield _histogram("submit_seconds", "From a parsed submission to its answer.", meter.timings["submit"])

    def _queue(self) -> Iterator[Metric]:
        waiters = self._monitor.waiters
        yield _histogram("queue_wait_seconds", "From submission to placement, for those that waited.", waiters.waits)
        if size := waiters.size():
            yield _gauge("queue_depth", "Pending requests. Only the coordinator reports it.", size.depth)
            yield _gauge("queue_oldest_seconds", "The age of the oldest pending request.", size.oldest_seconds)

    def _hosts(self) -> Iterator[Metric]:
        if not self._context.shard.ready:  # Its table may then have hosts that another replica reports too.
            return
        totals = totals_of(self._context.shard.slice.table)
        yield _gauge("hosts", "Hosts that this replica owns.", totals.states, "state")
        yield _gauge("instances", "Instances on this replica's hosts.", totals.instances)
        yield _gauge(
            "capacity", "What this replica's hosts have, in cores, bytes or counts.", totals.capacity, "resource"
        )
        yield _gauge("used", "What is booked on this replica's hosts.", totals.used, "resource")
        yield _gauge("free", "What is free on this replica's ready hosts.", totals.free, "resource")
        yield _gauge("largest_free", "The most that one instance can get on this replica.", totals.largest, "resource")

    def _ring(self) -> Iterator[Metric]:
        context, ring = self._context, self._context.membership.ring
        unreachable = sum(not context.link.reaches(name) for name in ring.members)
        yield _gauge("ring_epoch", "The version of the ring that this replica knows.", ring.epoch)
        yield _gauge("ring_members", "Replicas in that ring.", len(ring.members))
        yield _gauge("ring_unreachable_members", "Members to which this replica has no link.", unreachable)
        yield _counter("ring_changes", "Changes of the ring since this replica joined.", self._monitor.epochs_passed)
        yield _gauge("coordinator", "1 on the coordinator.", context.coordinates)

    def _health(self) -> Iterator[Metric]:
        context, admission = self._context, self._monitor.admission
        meter = context.meter
        info = GaugeMetricFamily("ringyard_replica_info", "Names the replica.", labels=("replica", "version"))
        info.add_metric((context.name, _VERSION), 1)
        yield info
        yield _gauge("ready", "1 while /readyz answers 200.", context.shard.ready and context.clock.aligned)
        yield _gauge("store_connected", "1 while the store can be reached.", context.store.session is not None)
        yield _counter("conflicts", "Transactions that met a changed record.", meter.total("conflict"))
        yield _histogram("store_commit_seconds", "How long the store takes for a transaction.", meter.timings["commit"])
        yield _histogram("event_loop_lag_seconds", "How late a timer fires.", meter.timings["loop_lag"])
        yield _gauge("work_in_flight", "The weight of the open calls.", admission.weight)
        yield _gauge("work_in_flight_limit", "The weight at which calls get 429.", admission.limit)

    def _history(self) -> Iterator[Metric]:
        history = self._monitor.replica.history
        if history and self._context.coordinates:
            status = history.status
            yield _gauge("history_lag_seconds", "How far the history is behind.", status.lag_seconds)
            yield _gauge("history_database_up", "1 while the history's database can be written.", not status.error)
            yield _gauge("history_last_gap_timestamp_seconds", "When a gap was last found.", status.last_gap_at)

    def _failures(self) -> Iterator[Metric]:
        controllers = self._context.controllers.status
        restarts = {name: status.restarts for name, status in controllers.items()}
        passed_over = {name: status.item_failures for name, status in controllers.items()}
        yield _counter("controller_restarts", "Background loops that failed and started again.", restarts, "controller")
        yield _counter("controller_item_failures", "Items that a loop failed on and passed.", passed_over, "controller")
        last = GaugeMetricFamily(
            "ringyard_controller_last_error_timestamp_seconds",
            "When a loop last failed, and with which class of exception.",
            labels=("controller", "error"),
        )
        for name, status in controllers.items():
            last.add_metric((name, status.error_class), status.failed_at)
        yield last
        kinds = Counter(record.kind for record in self._context.shard.slice.aside.records.values())
        unreadable = {kind: kinds[kind] for kind in _RECORDS}
        yield _gauge("unreadable_records", "Stored records that this replica has set aside.", unreadable, "kind")


def _counter(name: str, meaning: str, value: float | Mapping[str, float], label: str = "") -> Metric:
    return _filled(CounterMetricFamily(f"ringyard_{name}", meaning, labels=label.split()), value)


def _gauge(name: str, meaning: str, value: float | Mapping[str, float], label: str = "") -> Metric:
    return _filled(GaugeMetricFamily(f"ringyard_{name}", meaning, labels=label.split()), value)


def _filled(family: CounterMetricFamily | GaugeMetricFamily, value: float | Mapping[str, float]) -> Metric:
    if isinstance(value, Mapping):
        for label, each in value.items():
            family.add_metric([label], each)
    else:
        family.add_metric([], value)
    return family


def _histogram(name: str, meaning: str, timing: Timing) -> Metric:
    buckets = list(zip([*map(str, timing.bounds), "+Inf"], accumulate(timing.counts), strict=True))
    return HistogramMetricFamily(f"ringyard_{name}", meaning, buckets, timing.seconds)
