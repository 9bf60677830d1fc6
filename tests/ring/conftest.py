import asyncio
import uuid
from contextlib import AsyncExitStack
from random import Random

import pytest

from chaos.simulation.loop import VirtualProcess
from chaos.simulation.network import Delay
from chaos.simulation.store import Ensemble
from ring.sqlite import open_database
from ring.zookeeper import ZooKeeperStore


@pytest.fixture(params=["sqlite", "zookeeper", "simulated"])
async def new_store(request, tmp_path):
    """Makes clients, not yet opened, of one empty store."""
    async with AsyncExitStack() as stack:
        if request.param == "sqlite":
            make = stack.enter_context(open_database(tmp_path)).client
        elif request.param == "simulated":
            ensemble = Ensemble(Random(1), Delay(Random(2), 0.0005))

            def make():
                store = ensemble.client(VirtualProcess("client"), 20)
                store.lag = 0.05  # The contract allows for a follower that is behind.
                return store
        else:
            address, root = request.getfixturevalue("zookeeper").address, f"/contract/{uuid.uuid4().hex}"

            def make():
                return ZooKeeperStore(address, root, 20)

        def new():
            store = make()
            stack.push_async_callback(store.close)
            return store

        yield new


@pytest.fixture
def connect(new_store):
    async def connected(on_change=lambda: None):
        store = new_store()
        store.open(on_change)
        async with asyncio.timeout(30):
            while store.session is None:
                await asyncio.sleep(0.005)
        return store

    return connected
