"""The contract for sets, written straight from its words, and a search that tries every placement.

Hosts, pools and requests are the API's own documents, with plain numbers as amounts.
"""

import itertools
from collections import Counter
from fractions import Fraction
from typing import NamedTuple


class Seat(NamedTuple):
    """One instance's place."""

    member: dict
    host: dict
    gpus: tuple = ()
    cells: tuple = ()
    pools: tuple = ()


def label(host, key):
    return host["name"] if key == "host" else host["labels"].get(key)


def misses(host, where):
    return sum(label(host, key) not in values for key, values in where.items())


def exact(amount):
    return Fraction(str(amount))


def cells_of(host):
    return host.get("cells") or [host["resources"]]


def seats_for(member, host, pools):
    if host["cordoned"] or misses(host, member.get("where", {})):
        return
    homes = [index for index, cell in enumerate(cells_of(host)) for _ in range(cell.get("gpu", 0))]
    wanted, span = -(-exact(member["resources"].get("gpu", 0)) // 1), member.get("cells", 0)
    reached = [pool["name"] for pool in pools if not misses(host, pool["where"])]
    for cells in itertools.combinations(range(len(cells_of(host))), span):
        for gpus in itertools.combinations(range(len(homes)), wanted):
            if not span or sorted(homes[gpu] for gpu in gpus) == sorted(cells * (wanted // span)):
                for chosen in itertools.product(reached, repeat=len(member.get("shared", {}))):
                    yield Seat(member, host, gpus, cells, chosen)


def overbooked(seats, pools):
    on_host = Counter(seat.host["name"] for seat in seats)
    if any(seat.member.get("exclusive") and on_host[seat.host["name"]] > 1 for seat in seats):
        return True
    used, room = Counter(), {}
    for seat in seats:
        name, resources = seat.host["name"], seat.member["resources"]
        debits = [((name, key), exact(amount), seat.host["resources"].get(key, 0)) for key, amount in resources.items()]
        debits += [((name, "device", gpu), min(exact(resources["gpu"]), 1), 1) for gpu in seat.gpus]
        for cell in seat.cells:
            debits.append(
                ((name, "cell", cell), exact(resources["cpu"]) / len(seat.cells), cells_of(seat.host)[cell]["cpu"])
            )
        for pool, (key, amount) in zip(seat.pools, seat.member.get("shared", {}).items(), strict=True):
            size = next(each["resources"].get(key, 0) for each in pools if each["name"] == pool)
            debits.append((("pool", pool, key), amount, size))
        for key, amount, size in debits:
            used[key] += amount
            room[key] = size
    return any(used[key] > room[key] for key in used)


def counts(rule, seats):
    sides = [[name] for name in sorted(rule["between"])] if "between" in rule else [rule.get("members"), []]
    return [
        Counter(label(seat.host, rule["by"]) for seat in seats if names is None or seat.member["name"] in names)
        for names in sides
    ]


def judge(rule, request, seats, hosts, earlier):
    """Whether the rule holds, and what it costs as a wish. `earlier` has the placed requests and their seats."""
    new, new_others = counts(rule, seats)
    ours, others = new.copy(), new_others.copy()
    for other, other_seats in earlier:
        for other_rule in other.get("constraints", []):
            if "group" in rule and other_rule.get("group") == rule["group"]:
                more, more_others = counts(other_rule, other_seats)
                ours, others = ours + more, others + more_others
    unlabelled = new.pop(None, 0) + new_others.pop(None, 0)
    ours.pop(None, 0)
    others.pop(None, 0)
    if "between" in rule:
        holds = not any(ours[value] and others[value] for value in new + new_others)
        cost = sum((ours & others).values())
    elif rule["type"] == "apart":
        holds = all(ours[value] <= rule["max"] for value in new)
        cost = sum(sum(range(1, count - rule["max"] + 1)) for count in ours.values())
    elif rule["type"] == "together":
        standing = ours - new
        holds = len(new) == 1 and (not standing or set(new) <= set(standing))
        cost = max(len(ours) - 1, 0) + unlabelled * (new.total() + unlabelled)
    else:
        bound = [each for each in request["members"] if each["name"] in rule.get("members", [each["name"]])]
        passing = [h for h in hosts if not h["cordoned"] and any(not misses(h, m.get("where", {})) for m in bound)]
        levels = [ours[value] for value in {label(host, rule["by"]) for host in passing} - {None}] or [0]
        holds = all(ours[value] - min(levels) <= rule["max_skew"] for value in new)
        cost = max(max(levels) - min(levels) - rule["max_skew"], 0)
    return holds and not unlabelled, cost + unlabelled


def cost_of(request, seats, hosts, earlier):
    """The cost of soft constraints, `prefer` and `image`; or None if a hard constraint is broken."""
    soft = 0
    for rule in request.get("constraints", []):
        holds, cost = judge(rule, request, seats, hosts, earlier)
        if not holds and not rule.get("soft"):
            return None
        soft += cost * rule.get("soft", False)
    prefer = sum(misses(seat.host, seat.member.get("prefer", {})) for seat in seats)
    return (
        soft,
        prefer,
        sum("image" in seat.member and seat.member["image"] not in seat.host["images"] for seat in seats),
    )


def least_cost(request, hosts, pools, earlier):
    """None if there is no placement at all."""
    standing = [seat for _, seats in earlier for seat in seats]

    def extend(chosen, members):
        if not members:
            yield cost_of(request, chosen, hosts, earlier)
            return
        seats = [seat for host in hosts for seat in seats_for(members[0], host, pools)]
        seats = [seat for seat in seats if not overbooked([*standing, *chosen, seat], pools)]
        for more in itertools.combinations_with_replacement(seats, members[0]["count"]):
            if len(more) == 1 or not overbooked([*standing, *chosen, *more], pools):
                yield from extend([*chosen, *more], members[1:])

    best = None
    for cost in extend([], request["members"]):
        best = cost if best is None or (cost is not None and cost < best) else best
        if best == (0, 0, 0):
            break
    return best
