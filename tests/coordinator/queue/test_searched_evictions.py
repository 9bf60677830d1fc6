"""A set that only a search can place evicts nobody until that search has failed."""

import pytest

from tests.support.jobs import soon
from tests.support.rig import running_rig

FITS_FOUR_HOSTS = [10, 6, 6, 8, 7, 5, 8, 5, 5, 10, 5, 5]
NEEDS_FIVE_HOSTS = [11, 10, 8, 11, 11, 4, 10, 9, 6]


def tight_set(sizes):
    members = [{"name": f"m{number}", "resources": {"cpu": cpu}} for number, cpu in enumerate(sizes)]
    return {"id": "set", "members": members, "priority": 1, "wait": "1h"}


@pytest.fixture
async def rig(tmp_path):
    async with running_rig(tmp_path, 1, solve_seconds=60) as rig:
        await rig.add(*({"name": f"h{number}", "resources": {"cpu": 20}} for number in range(5)))
        await rig.submit("low", 20, preemptible=True)
        yield rig


@pytest.mark.parametrize(("sizes", "fate"), [(FITS_FOUR_HOSTS, "placed"), (NEEDS_FIVE_HOSTS, "preempted")])
async def test_a_waiter_evicts_only_if_the_freed_room_is_too_little(rig, sizes, fate):
    await rig.submit("blocker", 20, count=4)
    assert (await rig.send(tight_set(sizes))).record.state == "pending"
    await rig.release("blocker")

    async def started():
        return (await rig.any.reads.request("default", "set")).state == "placed"

    await soon(started)
    assert (await rig.any.reads.request("default", "low")).state == fate


async def test_a_newcomer_has_had_its_search_and_evicts_within_the_call(rig):
    assert (await rig.send(tight_set(NEEDS_FIVE_HOSTS))).record.state == "placed"
