import asyncio
from contextlib import ExitStack
from random import Random

import pytest

from ring.fairness import FairSlots, Holdings


def fill(shares, tenant, limit):
    while shares.admits(tenant, limit):
        shares.add(tenant, 1)
    return shares.of(tenant)


def test_a_tenant_alone_gets_the_whole_limit_and_each_newcomer_leaves_some():
    shares = Holdings()
    assert [fill(shares, tenant, 1000) for tenant in "abcde"] == [1000, 500, 250, 125, 63]


def test_the_total_stays_within_twice_the_limit_however_many_tenants_come():
    shares = Holdings()
    for tenant in range(500):
        fill(shares, str(tenant), 100)
    assert shares.total == 200


@pytest.mark.parametrize("tenants", ["ab", "abcd"])
def test_tenants_that_all_want_more_end_with_equal_shares_of_the_limit(tenants):
    shares, random = Holdings(), Random(1)
    for _ in range(2000):
        for tenant in tenants:
            fill(shares, tenant, 100)
        shares.add(random.choices(tenants, [shares.of(each) for each in tenants])[0], -1)
    assert all(0 <= fill(shares, tenant, 100) - 100 // len(tenants) <= 1 for tenant in tenants)


async def test_a_newcomer_gets_a_slot_at_once_and_the_holder_no_more_until_it_is_within_the_limit():
    slots = FairSlots(2)
    with ExitStack() as stack, ExitStack() as first:
        first.enter_context(slots.claim("greedy"))
        greedy = [stack.enter_context(slots.claim("greedy")) for _ in range(3)]
        with slots.claim("modest") as modest:
            assert modest.done()
            first.close()
            assert [each.done() for each in greedy] == [True, False, False]
        assert [each.done() for each in greedy] == [True, True, False]


async def test_a_heavy_claim_counts_for_its_weight_and_a_turn_that_does_not_come_is_given_up():
    slots = FairSlots(10)
    async with slots.take("a", 0, 10) as heavy, slots.take("a", 0) as late, slots.take("b", 0) as other:
        assert (heavy, late, other) == (True, False, True)
    async with slots.take("a", 0, 9) as first, slots.take("a", 0) as second:
        assert first and second and not slots.is_free_for("a")


async def test_waiting_tenants_take_turns():
    slots, order = FairSlots(1), []

    async def work(tenant):
        with slots.claim(tenant) as granted:
            await granted
            order.append(tenant)
            await asyncio.sleep(0)

    await asyncio.gather(*map(work, "aaaabbbbcc"))
    assert order[:2] == ["a", "b"] and order[:8].count("c") == 2


async def test_a_claim_that_is_cancelled_as_its_turn_comes_loses_no_slot():
    slots = FairSlots(1)

    async def wait():
        with slots.claim("a") as granted:
            await granted

    with slots.claim("a"):
        cancelled, abandoned, patient = (asyncio.create_task(wait()) for _ in range(3))
        await asyncio.sleep(0)
        abandoned.cancel()
        await asyncio.wait([abandoned])
        cancelled.cancel()
    await patient
    assert cancelled.cancelled() and slots.is_free_for("a")
