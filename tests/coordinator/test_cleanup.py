"""Clean-up keeps the store's size level, on the virtual clock."""

import asyncio
from random import Random

from chaos.simulation.cluster import Conditions, SimulatedCluster
from chaos.simulation.loop import VirtualLoop
from coordinator.leader import garbage_collector
from ring import journal
from scheduler.model.records import BUCKETS, REQUESTS, bucket_path, request_path


async def one_replica(pass_seconds):
    cluster = SimulatedCluster(Conditions(replicas=1, gc_seconds=pass_seconds), Random(1))
    await cluster.form()
    await asyncio.sleep(3)
    return cluster, cluster.machines["r1"].replica


async def nodes_in(store):
    requests = await store.children([bucket_path(REQUESTS, bucket) for bucket in range(BUCKETS)])
    return sum(map(len, requests)) + (await journal.head(store)).sequence - (await journal.oldest(store)).sequence


def test_the_store_levels_off_under_a_queue_that_keeps_moving_its_reservation():
    async def scenario():
        cluster, replica = await one_replica(pass_seconds=0.25)
        await cluster.call("r1", "POST", "/v1/hosts", {"hosts": [{"name": "h", "resources": {"cpu": 1}}]})
        now, sizes, number = asyncio.get_running_loop().time, [], 0
        for _ in range(3):
            end = now() + 4
            while now() < end:
                number += 1
                body = {"id": f"x{number}", "resources": {"cpu": 1}, "wait": "1h", "duration": "1m"}
                assert (await cluster.call("r1", "POST", "/v1/requests", body))[0] in (201, 202)
                await cluster.call("r1", "DELETE", f"/v1/requests/x{number - 3}", None)
            sizes.append(await nodes_in(replica.context.store))
        assert replica.context.shard.slice.rules_version != 0 and number > 30
        assert sizes[-1] < 1.3 * sizes[0]

    VirtualLoop().run(scenario())


def test_thousands_of_tombstones_cost_one_sweep_and_a_reused_id_is_spared():
    async def scenario():
        cluster, replica = await one_replica(pass_seconds=3_600)
        context, keys = replica.context, [f"default+x{number}" for number in range(2_500)]
        await asyncio.gather(*(replica.releases.release(key, None, lambda: True) for key in keys))
        collector, epoch = garbage_collector.GarbageCollector(context), cluster.latest_ring().epoch
        await collector.tidy(epoch)
        await collector.tidy(epoch)
        await context.shard.barrier()
        assert context.shard.slice.rules.sweep == 1 and not any(await context.store.read([*map(request_path, keys)]))

        for key in keys[:3]:
            await replica.releases.release(key, None, lambda: True)
        await collector.tidy(epoch)
        await replica.releases.release(keys[1], None, lambda: True)
        await collector.tidy(epoch)
        assert [bool(node) for node in await context.store.read([*map(request_path, keys[:3])])] == [False, True, False]

    VirtualLoop().run(scenario())


def test_the_store_levels_off_though_no_coordinator_lasts_for_two_passes():
    async def scenario():
        cluster, replica = await one_replica(pass_seconds=3_600)
        sizes = []
        for turn in range(30):
            for number in range(5):
                await replica.releases.release(f"default+x{turn}-{number}", None, lambda: True)
            await garbage_collector.GarbageCollector(replica.context).tidy(cluster.latest_ring().epoch)
            sizes.append(await nodes_in(replica.context.store))
        assert sizes[29] == sizes[24] < 2 * sizes[7]

    VirtualLoop().run(scenario())
