"""Targets for a part of a request: the best that the solver finds, or seats on hosts that the mover named."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from msgspec import structs

from coordinator.market import Market
from coordinator.moves.instances import Instance
from coordinator.moves.part import Part
from coordinator.solver.problem import Problem, Runner
from coordinator.verdicts import counted_refusal, ruled_out
from scheduler import fit
from scheduler.booking import book
from scheduler.errors import NoRoom, NotFound
from scheduler.hosts import Host
from scheduler.labels import Mask
from scheduler.needs import Setting
from scheduler.offers import make_offer
from scheduler.placement.place import search, solve_quickly
from scheduler.requests import Grant, Move
from scheduler.seating import grant_on
from scheduler.shared import Pool, book_pools


async def best_targets(
    part: Part, allowed: Mask, solver: Runner, seconds: float, *, thorough: bool = False
) -> tuple[Move, ...]:
    """Raises the `Refusal`. `seconds` is for a search, should the greedy pass find nothing, or, if it is to be
    `thorough`, nothing that is known to be best for the wishes."""
    offer = make_offer(part.table, part.spec, part.around, allowed, part.bars)
    market = Market(part.spec, part.around, [offer])
    market.counted = [part.counted.get(rule, []) for rule in part.spec.constraints]
    tally = market.tallies[0]
    if not (offer.hosts or counted_refusal(part.spec, market.tallies)):
        raise NoRoom(
            f"no other host has room{ruled_out(tally, part.spec, part.spec.members[0])}", reasons=tally.reasons
        )
    found = await search(solve_quickly(market, best=thorough), solver, seconds)
    if found.refusal:
        raise found.refusal
    if fault := next(part.faults(found.grants), None):
        market.problem = _evenly(market.problem)
        found = await search(solve_quickly(market), solver, seconds)
        if found.refusal or (fault := next(part.faults(found.grants), None)):
            raise NoRoom(f"with the room that is free, {fault}", reasons=tally.reasons)
    return part.moves(found.grants)


def named_targets(part: Part, hosts: Mapping[Instance, str]) -> tuple[Move, ...]:
    """Raises `NoRoom`, with the cause. The table is left as it was."""
    table, spec = part.table, part.spec
    setting = Setting(table, spec, part.around, part.bars)
    pools = {pool.spec.name: pool for pool in part.around.pools}
    before: dict[str, Host] = {}
    grants: dict[Instance, Grant] = {}
    try:
        for instance in part.sources:
            name, number = hosts[instance], part.members.index(instance[0])
            if name not in table.hosts:
                raise NotFound(f"there is no host {name}")
            host, member = table.hosts[name], spec.members[number]
            subject = f"host {name} cannot take instance {instance[1]} of {member.name}"
            for cause, passing in fit.tests(table, member, setting.needs(number)):
                if not passing[table.row_of[name]]:
                    raise NoRoom(f"{subject}: it is ruled out by {cause}", reasons={cause: 1})
            grant = grant_on(host, spec, number, 1)
            if member.shared:
                chosen = (_pool_for(host, list(pools.values()), *need, subject) for need in member.shared.items())
                grant = structs.replace(grant, pools=(tuple(chosen),))
                pools |= book_pools(pools, spec, (grant,), 1)
            before.setdefault(name, host)
            table.put(Host(host.record, book(table.hosts, spec, (grant,))[name], host.version))
            grants[instance] = grant
    finally:
        for host in before.values():
            table.put(host)
    for fault in part.faults(list(grants.values())):
        raise NoRoom(f"with these targets, {fault}", reasons={})
    return tuple(Move(*instance, structs.replace(grant, member=instance[0])) for instance, grant in grants.items())


def _pool_for(host: Host, pools: Sequence[Pool], resource: str, amount: int, subject: str) -> str:
    for pool in pools:
        if pool.free(resource) >= amount and host.spec.matches(pool.spec.where):
            return pool.spec.name
    raise NoRoom(f"{subject}: it is ruled out by pool:{resource}", reasons={f"pool:{resource}": 1})


def _evenly(problem: Problem) -> Problem:
    """With the least skew, the targets fill the values that the sources leave thin."""
    rules = tuple(replace(rule, limit=1) if rule.kind == "spread" else rule for rule in problem.rules)
    return replace(problem, rules=rules)
