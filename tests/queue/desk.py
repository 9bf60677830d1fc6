"""The queue's planner on a virtual clock, with a roster and a scene but no store."""

import msgspec

from coordinator.office.roster import IDLE, Roster
from coordinator.queue.order import Discipline, Shares
from coordinator.queue.planner import Planner
from ring import codec
from ring.store import Node
from ringyard.server.host_parser import parse_host
from ringyard.server.request_parser import parse_request
from scheduler.booking import book
from scheduler.config import Config, ConfigItem
from scheduler.hosts import Host, HostRecord
from scheduler.placement.place import place
from scheduler.placement.snapshot import Snapshot
from scheduler.records import Entry
from scheduler.requests import PENDING, RequestRecord, Route, request_key
from scheduler.tenants import TENANT, Tenant


def spec_of(id, cpu=1, **fields):
    shape = {} if "members" in fields or "resources" in fields else {"resources": {"cpu": cpu}}
    return parse_request(msgspec.json.encode({"id": id, **shape, **fields}), str)


class Desk:
    def __init__(self, **discipline):
        self.now, self.config = 1_000_000.0, Config()
        self.scene, self.roster, self.planner = Snapshot(), Roster(), Planner(Discipline(**discipline))
        self.roster.observers.append(lambda *change: self.planner.observe(*change, self.now))
        self.keys, self.evicted = {}, []

    def host(self, name, cpu=1, labels=None, **resources):
        spec = parse_host({"name": name, "resources": {"cpu": cpu, **resources}, "labels": labels or {}})
        self.scene.table.put(Host(HostRecord(spec, 0), self.roster.usage.get(name, IDLE), 0))
        self.planner.note(Entry(hosts=[name]))

    def tenants(self, **tenants):
        items = (ConfigItem(TENANT, name, msgspec.msgpack.encode(Tenant(**each))) for name, each in tenants.items())
        self.config = Config(items)

    def run(self, id, cpu=1, on=None, **fields):
        """Placed past the queue."""
        spec = spec_of(id, cpu, **({"where": {"host": on}} if on else {}), **fields)
        grants = place(self.scene, spec).grants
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
            for start in self.planner.plan(self.scene, self.roster.used, self.config, self.now).starts:
                for victim in start.victims:
                    self.evicted.append(victim.spec.id)
                    self._store(victim.spec.key, victim.evicted("", self.now, self.now - victim.submitted_at))
                book(self.scene.table.hosts, start.waiter.spec, start.finding.grants)  # Raises if it does not fit.
                self._store(start.waiter.spec.key, start.waiter.started(start.finding.grants, self.now))
                started.append(start.waiter.spec.id)
        raise AssertionError("the queue does not come to rest")

    def record(self, id):
        return self.roster.get(self.keys[id]).record

    def why(self, id):
        shares, cohort = Shares(self.scene, self.roster.used, self.config), self.planner.room.cohort_of(self.keys[id])
        return self.planner.hindrance_now(self.scene, shares, self.now, cohort)

    @property
    def reservation(self):
        return self.planner.promise and self.planner.promise.reservation

    def _store(self, key, record):
        before = self.roster.get(key)
        if record:
            self.keys[record.spec.id] = request_key(record.spec.tenant, record.spec.id)
        self.roster.put(key, record and Node(codec.encode(record), 0))
        for name in {name for each in (before and before.record, record) if each for name in each.hosts}:
            self.scene.table.put(Host(self.scene.table.hosts[name].record, self.roster.usage.get(name, IDLE), 0))
