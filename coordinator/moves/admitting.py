"""Plan few moves after which a blocked request fits.

1. List the openings of the hosts that lack least, the cheapest first.
2. Find the shortest run of them in which the solver places the request, with all its constraints.
3. Keep only the leavers that this placement needs, set its room aside, and find them other hosts.

A leaver that finds none is pinned, and the search starts again. So it does after a success, without those leavers.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import groupby

from coordinator.moves.board import Board, OutOfBudget
from coordinator.moves.evacuation import relocate
from coordinator.moves.instances import Instance, seats
from coordinator.moves.openings import Opening, Resident, fewest, likeliest_hosts, openings, without
from coordinator.moves.plans import MovePlan, Step
from coordinator.moves.seeker import WISH
from scheduler import fit
from scheduler.booking import book
from scheduler.errors import NoFit, NoRoom, Undecided
from scheduler.hosts import Host
from scheduler.requests import Grant, RequestSpec

_ROUNDS = 24
_HOSTS_LOOKED_AT = 500


async def plan_admitting(board: Board, spec: RequestSpec, most_moves: int) -> MovePlan:
    """Raises `Undecided` if it finds no plan, and any refusal that moves cannot help."""
    blocked = (await board.seeker.find(spec)).refusal
    if blocked is None:
        return MovePlan([])
    if not isinstance(blocked, NoRoom | Undecided):
        raise blocked
    search, cut_short = _Search(board, spec, most_moves), False
    try:
        await search.run()
    except OutOfBudget:
        cut_short = True
    if search.best is None:
        limit = "in the time given" if cut_short else f"with at most {most_moves} moves"
        limit += " and no wish worsened" * search.kept_a_wish
        raise Undecided(f"no way was found to admit it {limit}; as things stand, {blocked.detail}", **blocked.facts)
    return MovePlan(search.best, cut_short=cut_short)


class _Search:
    def __init__(self, board: Board, spec: RequestSpec, most_moves: int) -> None:
        self.best: list[Step] | None = None
        self.kept_a_wish = False
        self._board, self._table, self._spec = board, board.table, spec
        self._most_moves = most_moves
        self._pinned: set[tuple[str, Instance]] = set()
        self._openings: dict[str, list[tuple[float, Opening]]] = {}
        self._shortages: list[int] = []
        self._suits: dict[str, list[int]] = {}
        """By host, the members that only its residents keep out."""

    async def run(self) -> None:
        board, spec = self._board, self._spec
        await self._choose_hosts()
        for host in self._suits:
            await self._list_openings(host)
        for _ in range(_ROUNDS):
            found = await self._cheapest_placement()
            if found is None:
                return
            start = board.mark()
            leavers = self._needed(*found)
            stuck = await self._clear(found[0], leavers) if len(leavers) <= self._most_moves else None
            if stuck == [] and board.moved <= self._most_moves and await board.try_place(spec):
                self.best, self._most_moves = board.steps(), board.moved - 1
                if not self._most_moves or (len(spec.members) == 1 and not spec.constraints):
                    return
            board.rewind(start)
            self._pinned.update((each.key, each.instance) for each in stuck or leavers)
            for host in dict.fromkeys(each.seat.host for each in stuck or leavers):
                await self._list_openings(host)

    async def _choose_hosts(self) -> None:
        table, spec = self._table, self._spec
        setting = await self._board.seeker.setting(spec)
        for number, member in enumerate(spec.members):
            needs = setting.needs(number)
            mask = fit.possible(table, member, needs)
            for cause, passing in fit.tests(table, member, needs):
                if not cause.startswith("resource:") and cause != fit.NUMA:
                    mask &= passing
            self._shortages.append(max(member.count - fit.tally(table, member, needs).slots, 1))
            for name in likeliest_hosts(table, member, mask, _HOSTS_LOOKED_AT + member.count):
                self._suits.setdefault(name, []).append(number)

    async def _list_openings(self, name: str) -> None:
        await self._board.pause()
        host = self._table.hosts[name]
        residents = [each for each in self._board.movable(name) if (each.key, each.instance) not in self._pinned]
        found = [
            (len(opening.leavers) / min(opening.gain, self._shortages[number]), opening)
            for number in self._suits[name]
            for opening in openings(host, residents, self._spec.members[number])
        ]
        if residents and len(self._spec.members) > 1:  # Several members may need the same host.
            found.append((len(residents), Opening(name, tuple(residents), 0)))
        self._openings[name] = found

    async def _cheapest_placement(self) -> tuple[tuple[Grant, ...], dict[str, list[Resident]]] | None:
        priced = [each for found in self._openings.values() for each in found]
        priced.sort(key=lambda each: (each[0], each[1].price))
        ordered, best = [opening for _, opening in priced], None
        too_few, enough = 0, len(ordered) + 1
        while too_few + 1 < enough:
            count = (too_few + enough) // 2 if best else min(2 * too_few + 1, len(ordered))
            leavers = _by_host(ordered[:count])
            with self._board.assuming(without(self._table.hosts[name], each) for name, each in leavers.items()):
                grants = await self._board.try_place(self._spec)
            if grants:
                best, enough = (grants, leavers), count
            else:
                too_few = count
        return best

    def _needed(self, grants: tuple[Grant, ...], leavers: dict[str, list[Resident]]) -> list[Resident]:
        needed = []
        for name, among in leavers.items():
            if own := tuple(grant for grant in grants if grant.host == name):
                demand = Counter[str]()
                for grant in own:
                    resources = self._spec.members[grant.member].resources
                    demand.update({resource: grant.count * amount for resource, amount in resources.items()})
                needed += fewest(self._table.hosts[name], among, demand, partial(_takes, self._spec, own)) or []
        return needed

    async def _clear(self, grants: tuple[Grant, ...], leavers: Sequence[Resident]) -> list[Resident]:
        """Returns the leavers that found no other host."""
        board, stuck = self._board, []
        with board.setting_aside(self._spec, grants):
            by_size = sorted(leavers, key=lambda each: (-each.size, each.key, each.seat.host))
            for (key, host), same in groupby(by_size, key=lambda each: (each.key, each.seat.host)):
                places = seats(board.record(key).grants)  # Some may have left with their companions.
                group = [each for each in same if places[each.instance].host == host]
                moving, allowed = sorted(each.instance for each in group), ~self._table.mask_of([host])
                if group and (refusal := await relocate(board, key, moving, allowed)):
                    self.kept_a_wish |= WISH in refusal.facts.get("reasons", ())
                    stuck += group
        return stuck


def _by_host(some: Iterable[Opening]) -> dict[str, list[Resident]]:
    leavers: dict[str, dict[Resident, None]] = {}
    for opening in some:
        leavers.setdefault(opening.host, {}).update(dict.fromkeys(opening.leavers))
    return {host: list(residents) for host, residents in leavers.items()}


def _takes(spec: RequestSpec, grants: tuple[Grant, ...], host: Host) -> bool:
    try:
        book({host.name: host}, spec, grants)
    except NoFit:
        return False
    return True
