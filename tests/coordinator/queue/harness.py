"""The queue's planner on a virtual clock, with a request cache and a snapshot but no store."""

import msgspec

from coordinator.leader.request_cache import IDLE, RequestCache
from coordinator.queue.order import QueuePolicy
from coordinator.queue.planner import QueuePlanner
from coordinator.queue.reservations import DEFAULT_RESERVING
from coordinator.queue.shares import Shares
from ring import codec
from ring.store import Node
from ringyard.server.host_parser import parse_host
from ringyard.server.request_parser import parse_request
from ringyard.server.tenant_routes import parse_tenant
from scheduler.model.booking import book
from scheduler.model.config import TENANT, Config, ConfigItem, Tenant
from scheduler.model.hosts import Host, HostRecord
from scheduler.model.records import Entry
from scheduler.model.requests import PENDING, RequestRecord, Route, request_key
from scheduler.model.tenants import by_resource, tenant_tree
from scheduler.placement.place import place
from scheduler.placement.snapshot import Snapshot


def spec_of(id, cpu=1, **fields):
    shape = {} if "members" in fields or "resources" in fields else {"resources": {"cpu": cpu}}
    return parse_request(msgspec.json.encode({"id": id, **shape, **fields}), str)


class QueueHarness:
    def __init__(self, reserving=DEFAULT_RESERVING, **queue_policy):
        self.now, self.config = 1_000_000.0, Config()
        self.snapshot, self.requests, self.planner = (
            Snapshot(),
            RequestCache(),
            QueuePlanner(QueuePolicy(**queue_policy), reserving=reserving),
        )
        self.requests.observers.append(lambda *change: self.planner.observe(*change, self.now))
        self.keys, self.evicted = {}, []
        self.losses = []
        """For each eviction: the tenant that won, the one that lost, and the cpu that it had."""

    def host(self, name, cpu=1, labels=None, **resources):
        spec = parse_host({"name": name, "resources": {"cpu": cpu, **resources}, "labels": labels or {}})
        self.snapshot.table.put(Host(HostRecord(spec, 0), self.requests.usage.get(name, IDLE), 0))
        self.requests.set_host_specs({name: spec})
        self.planner.note(Entry(hosts=[name]))

    def tenants(self, **tenants):
        items = (ConfigItem(TENANT, name, msgspec.msgpack.encode(Tenant(**each))) for name, each in tenants.items())
        self.config = Config(items)
        self.requests.count_under(tenant_tree(self.config))

    def describe(self, **bodies):
        """Tenants as the API takes them."""
        tenants = {name: parse_tenant(name, msgspec.json.encode(body)) for name, body in bodies.items()}
        self.tenants(**{name: msgspec.structs.asdict(tenant) for name, tenant in tenants.items()})

    def run(self, id, cpu=1, on=None, **fields):
        """Placed past the queue."""
        spec = spec_of(id, cpu, **({"where": {"host": on}} if on else {}), **fields)
        grants = place(self.snapshot, spec).grants
        assert grants
        self._store(spec.key, RequestRecord(spec, id, grants, Route(), self.now))

    def wait(self, id, cpu=1, **fields):
        self.now += 0.001
        spec = spec_of(id, cpu, wait="forever", **fields)
        self._store(spec.key, RequestRecord(spec, id, (), Route(), self.now, PENDING))

    def release(self, *ids):
        for id in ids:
            self._store(self.keys[id], None)

    def settle(self):
        """Returns the ids that start, in order."""
        started = []
        for _ in range(100):
            if not (self.planner.stirred or self.planner.overdue(self.now)):
                return started
            for start in self.planner.plan(self.snapshot, self.requests.used, self.config, self.now).starts:
                self.commit(start)
                started.append(start.waiter.spec.id)
        raise AssertionError("the queue does not come to rest")

    def commit(self, start):
        for victim in start.victims:
            self.evicted.append(victim.spec.id)
            loser = victim.spec.tenant
            self.losses.append((start.waiter.spec.tenant, loser, self.requests.used[loser].get("cpu")))
            self._store(victim.spec.key, victim.evicted("evicted", self.now, self.now - victim.submitted_at))
        book(self.snapshot.table.hosts, start.waiter.spec, start.result.grants)  # Raises if it does not fit.
        self._store(start.waiter.spec.key, start.waiter.started(start.result.grants, self.now))

    def record(self, id):
        return self.requests.get(self.keys[id]).record

    def why(self, id):
        shares, equivalence_class = (
            Shares(self.snapshot, self.requests.used, self.config),
            self.planner.room.equivalence_class_of(self.keys[id]),
        )
        return self.planner.pending_reason_now(self.snapshot, shares, self.now, equivalence_class)

    @property
    def reservation(self):
        return self.planner.reservations.reservation

    def _store(self, key, record):
        before = self.requests.get(key)
        if record:
            self.keys[record.spec.id] = request_key(record.spec.tenant, record.spec.id)
        self.requests.put(key, record and Node(codec.encode(record), 0))
        tenant = key.partition("+")[0]
        self.planner.past.note(tenant, by_resource(self.requests.used.get(tenant, {})), self.now)
        for name in {name for each in (before and before.record, record) if each for name in each.hosts}:
            self.snapshot.table.put(
                Host(self.snapshot.table.hosts[name].record, self.requests.usage.get(name, IDLE), 0)
            )
