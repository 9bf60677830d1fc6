"""The searches and sums that need no cluster, against exhaustive answers."""

import itertools
from random import Random

import pytest

from coordinator.explain import relaxations
from coordinator.explain.dry_runs import fewest
from coordinator.explain.room import pooled_room
from scheduler.model.amounts import parse_amount, to_number
from scheduler.model.pools import Pool, PoolSpec


def most_by_trying_all(shared, pools, slots):
    def served(counts):
        """Hall's condition: no set of classes wants more than the pools that it reaches can give."""
        return all(
            sum(counts[reach] for reach in some) <= sum(pools[at].free(name) // amount for at in set().union(*some))
            for name, amount in shared.items()
            for size in range(1, len(slots) + 1)
            for some in itertools.combinations(slots, size)
        )

    choices = itertools.product(*(range(count + 1) for count in slots.values()))
    return max(sum(counts) for counts in choices if served(dict(zip(slots, counts, strict=True))))


@pytest.mark.parametrize("resources", ["a", "ab", "abc"])
def test_pools_allow_what_trying_all_finds(resources):
    random = Random(resources)
    for _ in range(60):
        shared = {name: random.randint(1, 2) for name in resources}
        pools = [Pool(PoolSpec(f"p{at}", {name: random.randint(0, 4) for name in resources})) for at in range(4)]
        slots = {tuple(sorted(random.sample(range(4), random.randint(1, 2)))): random.randint(1, 3) for _ in range(3)}
        least, most, _ = pooled_room(shared, pools, slots)
        assert least <= most_by_trying_all(shared, pools, slots) <= most
        assert least == most or len(resources) > 2


async def test_the_few_that_matter_among_many_are_found_in_few_tests():
    tried = []

    async def passes(items):
        tried.append(items)
        return {3, 250, 499} <= set(items)

    assert await fewest(passes, range(500), lambda: True) == [3, 250, 499]
    assert len(tried) < 60


@pytest.mark.parametrize(
    ("resource", "asked"), [("memory", "2Gi"), ("cpu", 4), ("gpu", 1), ("gpu", 8), ("ip", 3), ("volume", "1Gi")]
)
def test_every_amount_that_may_be_suggested_can_be_submitted(resource, asked):
    units = parse_amount(resource, asked, "")
    amounts = relaxations.below(resource, units)
    assert amounts == sorted(set(amounts)) and 0 < amounts[-1] < units
    assert [parse_amount(resource, to_number(resource, amount), "") for amount in amounts] == amounts
