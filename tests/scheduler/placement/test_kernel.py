"""The kernel against a plain model, which counts one instance at a time and shares no code with it."""

from collections import Counter
from random import Random

import pytest

from scheduler.model import limits
from scheduler.model.booking import book, unbook
from scheduler.model.errors import NoFit
from scheduler.model.hosts import Host, HostRecord, HostSpec, Usage
from scheduler.model.requests import Grant, Member, RequestSpec
from scheduler.model.selectors import parse_selector
from scheduler.placement import fit, kernel
from scheduler.placement.table import HostTable
from scheduler.shard.digest import digest_of


class ModelHost:
    def __init__(self, spec, state):
        self.spec, self.state = spec, state
        self.instances = []

    def capacity(self, name):
        spec = self.spec
        return (spec.resources.get(name, 0) - spec.reserved.get(name, 0)) * spec.overcommit.get(name, 1000) // 1000

    def devices_for(self, demand, instances):
        wanted = max(demand["gpu"] // 1000, 1)
        free = []
        for number in range(self.capacity("gpu") // 1000):
            on_it = [(other, len(devices)) for other, devices in instances if number in devices] + [(demand, wanted)]
            share = sum(min(other["gpu"], 1000) for other, _ in on_it)
            memory = sum(other.get("gpu_memory", 0) / count for other, count in on_it)
            if share <= 1000 and (
                "gpu_memory" not in demand
                or memory <= self.capacity("gpu_memory") / (self.spec.resources["gpu"] // 1000)
            ):
                free.append(number)
        return free, wanted

    def cause(self, member, instances):
        if member.where and self.spec.labels.get("zone") not in member.where[0].values:
            return "where"
        if self.state != "ready":
            return "cordoned"
        for name, amount in member.resources.items():
            alone = self.spec.resources.get(name, 0) - self.spec.reserved.get(name, 0)
            if amount > alone or amount + sum(other.get(name, 0) for other, _ in instances) > self.capacity(name):
                return f"resource:{name}"
            if name in ("gpu", "gpu_memory"):
                free, wanted = self.devices_for(member.resources if name != "gpu" else {"gpu": amount}, instances)
                if len(free) < wanted:
                    return f"resource:{name}"
        return None

    def room_for(self, member):
        instances = list(self.instances)
        while self.cause(member, instances) is None:
            free, wanted = self.devices_for(member.resources, instances) if "gpu" in member.resources else ([], 0)
            instances.append((member.resources, free[:wanted]))
        return len(instances) - len(self.instances)

    def take(self, member, devices):
        assert self.cause(member, self.instances) is None
        if "gpu" in member.resources:
            free, wanted = self.devices_for(member.resources, self.instances)
            assert len(set(devices)) == wanted and set(devices) <= set(free)
        self.instances.append((member.resources, devices))


def random_host(random, name):
    resources = {"cpu": random.choice([2, 4, 9]) * 1000, "memory": random.randint(4, 20)}
    if gpus := random.choice([0, 0, 1, 2, 4]):
        resources |= {"gpu": gpus * 1000, "gpu_memory": gpus * random.choice([8, 16])}
    reserved = random.choice([{}, {}, {"cpu": 500}, {"gpu": 1000} if gpus else {}])
    overcommit = random.choice([{}, {}, {"cpu": 1150}, {"cpu": 3000}, {"memory": 500}])
    return HostSpec(name, resources, reserved, overcommit, random.choice([{}, {"zone": "a"}, {"zone": "b"}]))


def random_member(random, name):
    resources = {"cpu": random.choice([250, 1000, 1500, 4000])}
    if random.random() < 0.4:
        resources |= {"gpu": random.choice([300, 500, 600, 1000, 2000])} | random.choice(
            [{}, {"gpu_memory": 6}, {"gpu_memory": 12}]
        )
    resources |= random.choice([{}, {"memory": random.randint(1, 6)}])
    where = parse_selector(random.choice([{}, {}, {"zone": "a"}, {"zone": ["a", "b"]}]), "where")
    return Member(resources, name, random.choice([1, 1, 2, 5, 12]), where)


def apply(table, usages):
    for name, usage in usages.items():
        table.put(Host(table.hosts[name].record, usage, 0))


def each_instance(spec, grants):
    for grant in grants:
        for number in range(grant.count):
            yield grant.host, spec.members[grant.member], grant.devices[number] if grant.devices else ()


@pytest.mark.parametrize("seed", range(60))
def test_the_kernel_agrees_with_the_model(seed):
    random, table, model, placed = Random(seed), HostTable(), {}, []
    for step in range(80):
        roll, name = random.random(), f"h{random.randrange(8)}"
        if step < 6 or roll < 0.1:
            spec, state = random_host(random, name), random.choice(["ready"] * 5 + ["cordoned"])
            table.put(Host(HostRecord(spec, 0, 0, state), table.hosts[name].usage if name in model else Usage(), 0))
            host = model.setdefault(name, ModelHost(spec, state))
            host.spec, host.state = spec, state
        elif roll < 0.15 and name in model and not model[name].instances:
            table.remove(name)
            del model[name]
        elif roll < 0.4 and placed:
            spec, grants = placed.pop(random.randrange(len(placed)))
            apply(table, unbook(table.hosts, spec, grants))
            for host, member, devices in each_instance(spec, grants):
                model[host].instances.remove((member.resources, devices))
        else:
            members = tuple(random_member(random, f"m{index}") for index in range(random.choice([1, 1, 1, 3])))
            spec = RequestSpec("x", members, strategy=random.choice(["pack", "spread"]))
            if grants := check_plan(table, model, spec):
                placed.append((spec, grants))
    for spec, grants in placed:
        apply(table, unbook(table.hosts, spec, grants))
    assert all(host.usage == Usage() for host in table.hosts.values())


def check_plan(table, model, spec):
    first, hosts = spec.members[0], model.values()
    room = sum(host.room_for(first) for host in hosts)
    reasons = Counter(cause for host in hosts if (cause := host.cause(first, host.instances)))
    possible = any(ModelHost(host.spec, "ready").cause(first, []) is None for host in hosts)
    assert fit.tally(table, first) == fit.Tally(room, possible, dict(reasons))

    before = dict(table.hosts)
    grants = kernel.plan(table, spec)
    assert table.hosts == before
    if len(spec.members) == 1:
        assert (grants is not None) == (room >= first.count)
    if grants:
        assert digest_of(table).may_hold(spec)
        instances = list(each_instance(spec, grants))
        assert Counter(member.name for _, member, _ in instances) == {each.name: each.count for each in spec.members}
        for host, member, devices in instances:
            model[host].take(member, devices)
        apply(table, book(table.hosts, spec, grants))
        table.packer.learn(spec)
    return grants


def table_of(*cores):
    table = HostTable()
    for number, cpu in enumerate(cores):
        table.put(Host(HostRecord(HostSpec(f"h{number}", {"cpu": cpu * 1000}), number), Usage(), 0))
    return table


def counts(table, count, strategy):
    grants = kernel.plan(table, RequestSpec("x", (Member({"cpu": 1000}, count=count),), strategy=strategy))
    return {grant.host: grant.count for grant in grants}


def test_pack_fills_the_tightest_hosts_and_spread_levels_them():
    table = table_of(8, 2, 4)
    assert counts(table, 7, "pack") == {"h1": 2, "h2": 4, "h0": 1}
    assert counts(table, 7, "spread") == {"h0": 4, "h1": 1, "h2": 2}


@pytest.mark.parametrize("strategy", ["pack", "spread"])
def test_a_strategy_gives_way_before_the_limit_on_hosts(strategy):
    placed = counts(table_of(*[1] * 4000, *[100] * 50), 6000, strategy)
    assert sum(placed.values()) == 6000
    assert len(placed) <= limits.HOSTS_IN_PLACEMENT


@pytest.mark.parametrize(
    "grant", [Grant("g", 0, 2, ((0,), (0,))), Grant("g", 0, 1, ((2,),)), Grant("g", 0, 1), Grant("gone", 0, 1, ((0,),))]
)
def test_booking_refuses_what_a_faulty_search_might_propose(grant):
    hosts = {"g": Host(HostRecord(HostSpec("g", {"gpu": 2000}), 0), Usage(), 0)}
    with pytest.raises(NoFit):
        book(hosts, RequestSpec("x", (Member({"gpu": 600}, count=grant.count),)), (grant,))
