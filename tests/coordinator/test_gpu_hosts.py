"""Work without GPUs keeps off the hosts that have them, in whichever shard the others are."""

import pytest

from scheduler.model.requests import hosts_of


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"strategy": "spread"},
        {"count": 2, "strategy": "spread"},
        {"constraints": [{"type": "apart", "by": "host", "max": 99, "group": "web"}]},
        {"count": 2, "constraints": [{"type": "together", "by": "host", "soft": True}]},
    ],
)
async def test_gpu_hosts_are_the_last_resort(rig, fields):
    gpu_hosts = [{"name": f"gpu{number}", "resources": {"cpu": 4, "gpu": 1}} for number in range(9)]
    await rig.add(*gpu_hosts, {"name": "plain", "resources": {"cpu": 12}})

    async def hosts_given(id):
        record, _ = await rig.send({"id": id, "resources": {"cpu": 1}, **fields})
        return hosts_of(record.grants)

    for number in range(12 // fields.get("count", 1)):
        assert await hosts_given(f"web{number}") == ["plain"]
    assert (await hosts_given("overflow"))[0].startswith("gpu")
