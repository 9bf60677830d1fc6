"""Where the queue meets pools, groups, filters and odd durations."""

import asyncio

import pytest

from tests.support.door import running_door


class Site:
    def __init__(self, door):
        self.door = door

    async def put(self, path, **body):
        assert (await self.door.call("PUT", f"/v1/{path}", body)).status < 300

    async def hosts(self, cpu, *names):
        for name in names:
            await self.put(f"hosts/{name}", resources={"cpu": cpu})

    async def submit(self, id, cpu=1, **fields):
        return (await self.door.call("POST", "/v1/requests", {"id": id, "resources": {"cpu": cpu}, **fields})).status

    async def shows(self, id, **fields):
        async with asyncio.timeout(30):
            while True:
                body = (await self.door.call("GET", f"/v1/requests/{id}")).body
                if all(body.get(field) == value for field, value in fields.items()):
                    return
                await asyncio.sleep(0.02)

    async def filter_by_load(self, id, host):
        await self.put("policies/load", priority=1, when=f"request.id == '{id}'", filter="host.metrics.load < 0.7")
        await self.put(f"metrics/hosts/{host}", values={"load": 0.1}, ttl="1h")
        # Readings wake waiters by themselves when a filter opens, which would hide a stale policy result.
        self.door.rig.any.chain.wake = lambda _causes: None


@pytest.fixture
async def site(tmp_path):
    async with running_door(tmp_path) as door:
        yield Site(door)


async def test_a_new_pool_wakes_its_waiter_when_it_shares_a_transaction_with_placements(site):
    await site.hosts(10_000, "h")
    assert await site.submit("waiter", shared={"ip": 1}, wait="1h") == 202
    described = asyncio.create_task(site.put("pools/net", resources={"ip": 4}))

    async def place(client):
        number = 0
        while not described.done():
            await site.door.rig.submit(f"x{client}-{(number := number + 1)}", 0.001)

    await asyncio.gather(described, *map(place, range(8)))
    await site.shows("waiter", state="placed")


@pytest.mark.parametrize(("load", "state"), [(0.9, "pending"), (0.2, "placed")])
@pytest.mark.parametrize("host", ["h1", "h2"])
async def test_a_sleeper_that_the_matcher_makes_room_for_goes_by_the_latest_readings(site, host, load, state):
    await site.hosts(1, "h1", "h2", "h3")
    await site.filter_by_load("choosy", host)
    either = {"host": ["h1", "h2"]}
    assert [await site.submit("pair", count=2, where=either), await site.submit("third")] == [201, 201]
    for id, where in [("first", {"host": "h3"}), ("easy", either), ("choosy", {"host": host})]:
        assert await site.submit(id, where=where, wait="1h") == 202
    await site.shows("choosy", position=3)
    await site.put(f"metrics/hosts/{host}", values={"load": load}, ttl="1h")

    await site.door.call("DELETE", "/v1/requests/pair")
    await site.shows("easy", state="placed")
    await site.shows("choosy", state=state)


async def test_no_room_stays_reserved_on_a_host_that_a_reading_has_shut(site):
    await site.hosts(2, "h")
    await site.filter_by_load("waiter", "h")
    assert [await site.submit("running"), await site.submit("waiter", 2, wait="1h")] == [201, 202]
    await site.shows("waiter", reserved=["h"])

    await site.put("metrics/hosts/h", values={"load": 0.9}, ttl="1h")
    await site.shows("waiter", reserved=None, reasons={"policy:load": 1})
    assert await site.submit("other") == 201


async def test_a_waiter_that_its_own_group_is_in_the_way_of_reserves_room(site):
    await site.hosts(4, "h")
    apart = [{"type": "apart", "by": "host", "group": "db"}]
    assert await site.submit("old", constraints=apart) == 201
    assert await site.submit("new", 4, constraints=apart, wait="1h") == 202
    assert await site.submit("other") == 409

    await site.door.call("DELETE", "/v1/requests/old")
    await site.shows("new", state="placed")


async def test_work_with_next_to_no_duration_does_not_stop_the_queue(site):
    await site.hosts(2, "h")
    assert await site.submit("blink", duration=1e-320) == 201
    assert await site.submit("waiter", 2, wait="1h") == 202
