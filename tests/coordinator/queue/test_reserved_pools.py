"""What is reserved of a pool is kept from a request that evicts, too."""

import pytest

from scheduler.model.errors import NoRoom
from tests.coordinator.backup.ledgers import put_pool


async def test_an_eviction_takes_nothing_that_is_reserved_in_a_pool(rig):
    await rig.add(*({"name": name, "resources": {"cpu": 1}} for name in "abc"))
    await put_pool(rig, "net", {"resources": {"ip": 2}})
    await rig.submit("running", where={"host": "a"}, shared={"ip": 1})
    await rig.submit("low", where={"host": "b"}, preemptible=True)
    await rig.submit("waiter", where={"host": "c"}, shared={"ip": 2}, priority=5, wait="1h")

    with pytest.raises(NoRoom):
        await rig.submit("middling", where={"host": "b"}, shared={"ip": 1}, priority=2)
    assert (await rig.submit("urgent", where={"host": "b"}, shared={"ip": 1}, priority=9)).record.hosts == ["b"]
