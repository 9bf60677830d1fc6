"""The meaning of a `Problem`, one instance at a time in plain integers, and exhaustive search over it."""

from collections import Counter
from itertools import combinations, combinations_with_replacement, product

from scheduler.solver.problem import NO_VALUE


def device_choices(problem, member, host):
    """Every (devices, cells) that one instance could be given, whatever is free."""
    need = problem.devices.needs[member] if problem.devices else None
    span = int(problem.cells.spans[member]) if problem.cells else 0
    for cells in combinations(range(problem.cells.free.shape[1]) if span else (), span):
        if any((problem.cells.ceiling[host, cell] < problem.cells.parts[member]).any() for cell in cells):
            continue
        for devices in combinations(range(problem.devices.shares.shape[1]), need.count) if need else [()]:
            homes = [problem.cells.of_device[host, device] for device in devices] if span else []
            if all(homes.count(cell) * span == len(devices) for cell in cells):
                yield devices, cells


def device_debits(problem, member, host, devices, cells):
    """(what, amount, free) for all that an instance takes from its host."""
    for resource, amount in enumerate(problem.demand[member].tolist()):
        yield (host, "resource", resource), amount, int(problem.free[host, resource])
    for device in devices:
        need = problem.devices.needs[member]
        yield (host, "share", device), need.share, int(problem.devices.shares[host, device])
        yield (host, "memory", device), need.memory, int(problem.devices.memory[host, device])
    for cell, part in product(cells, range(2)):
        yield (host, cell, part), int(problem.cells.parts[member, part]), int(problem.cells.free[host, cell, part])


def shared_of(problem, member):
    return [shared for shared, amount in enumerate(problem.pools.demand[member]) if amount] if problem.pools else []


def pool_debit(problem, member, shared, pool):
    return ("pool", pool, shared), int(problem.pools.demand[member, shared]), int(problem.pools.free[pool, shared])


def debited(used, debits):
    """The new totals, or None if one is past what is free."""
    used = dict(used)
    for what, amount, free in debits:
        used[what] = used.get(what, 0) + amount
        if amount and used[what] > free:
            return None
    return used


def can_choose(steps):
    """Whether one list of debits can be taken from each step."""
    states = [{}]
    for choices in steps:
        after = (debited(used, debits) for used in states for debits in choices)
        states = list({frozenset(used.items()): used for used in after if used is not None}.values())
    return bool(states)


def host_holds(problem, host, members):
    return can_choose(
        [list(device_debits(problem, member, host, *choice)) for choice in device_choices(problem, member, host)]
        for member in members
    )


def pools_serve(problem, instances):
    return can_choose(
        [[pool_debit(problem, member, shared, pool)] for pool in problem.pools.reach[host].nonzero()[0].tolist()]
        for member, host in instances
        for shared in shared_of(problem, member)
    )


def rule_cost(rule, instances):
    """None if a hard rule is broken."""
    new = Counter(int(rule.value_of[host]) for member, host in instances if member in rule.members)
    new_others = Counter(int(rule.value_of[host]) for member, host in instances if member in rule.others)
    strays = new.pop(NO_VALUE, 0) + new_others.pop(NO_VALUE, 0)
    n = [count + new[value] for value, count in enumerate(rule.standing.tolist())]
    if rule.kind == "apart":
        kept = all(n[value] <= rule.limit for value in new)
        cost = sum(sum(range(count - rule.limit + 1)) for count in n)
    elif rule.kind == "between":
        m = [count + new_others[value] for value, count in enumerate(rule.standing_others.tolist())]
        kept = not any(n[value] and m[value] for value in new + new_others)
        cost = sum(map(min, n, m))
    elif rule.kind == "together":
        kept = len(new) <= 1 and all(rule.standing[value] or not rule.standing.any() for value in new)
        cost = max(sum(map(bool, n)) - 1, 0) + strays * (new.total() + strays)
    elif rule.kind == "segments":
        own = Counter((member, int(rule.value_of[host])) for member, host in instances if member in rule.members)
        whole = sum(count // rule.limit for (_, value), count in own.items() if value != NO_VALUE)
        cost = own.total() // rule.limit - whole
        kept = not cost
    else:
        among = [count for count, counted in zip(n, rule.counted, strict=True) if counted]
        kept = all(n[value] - min(among) <= rule.limit for value in new)
        cost = max(max(among, default=0) - min(among, default=0) - rule.limit, 0)
    if rule.soft:
        return cost + strays
    return 0 if kept and not strays else None


def cost_of(problem, instances):
    """None if a hard rule or a host's slots are broken."""
    if any(count > problem.slots[host, member] for (member, host), count in Counter(instances).items()):
        return None
    costs = [rule_cost(rule, instances) for rule in problem.rules]
    if None in costs:
        return None
    wishes = (sum(int(wish[host, member]) for member, host in instances) for wish in problem.wishes)
    pairs = list(zip(problem.rules, costs, strict=True))
    soft = (sum(cost for rule, cost in pairs if rule.depth == depth) for depth in range(problem.depths))
    return len({host for _, host in instances}) > problem.most_hosts, *soft, *wishes


def least_cost(problem):
    """Over every assignment, or None if none is valid."""
    each = [
        list(combinations_with_replacement(problem.slots[:, member].nonzero()[0].tolist(), count))
        for member, count in enumerate(problem.counts.tolist())
    ]
    best, holds = None, {}
    for choice in product(*each):
        instances = [(member, host) for member, hosts in enumerate(choice) for host in hosts]
        cost = cost_of(problem, instances)
        if cost is None or (best is not None and cost >= best):
            continue
        loads = {(host, tuple(member for member, at in instances if at == host)) for _, host in instances}
        holds.update({load: host_holds(problem, *load) for load in loads - holds.keys()})
        if all(holds[load] for load in loads) and pools_serve(problem, instances):
            best = cost
    return best


def checked_cost(problem, solved):
    """Asserts that a solution is valid."""
    assert len({(each.host, each.member) for each in solved.placements}) == len(solved.placements)
    instances, debits = [], []
    for each in solved.placements:
        assert each.count > 0
        nothing = [()] * each.count
        allowed = set(device_choices(problem, each.member, each.host))
        picks = zip(each.devices or nothing, each.cells or nothing, each.pools or nothing, nothing, strict=True)
        for devices, cells, pools, _ in picks:
            assert (devices, cells) in allowed
            instances.append((each.member, each.host))
            debits += device_debits(problem, each.member, each.host, devices, cells)
            for shared, pool in zip(shared_of(problem, each.member), pools, strict=True):
                assert problem.pools.reach[each.host, pool]
                debits.append(pool_debit(problem, each.member, shared, pool))
    assert Counter(member for member, _ in instances) == dict(enumerate(problem.counts.tolist()))
    assert debited({}, debits) is not None
    cost = cost_of(problem, instances)
    assert cost is not None
    return cost
