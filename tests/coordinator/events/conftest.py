import pytest

from tests.support.door import running_door
from tests.support.rig import running_rig


@pytest.fixture
async def door(tmp_path):
    async with running_door(tmp_path) as door:
        await door.rig.add({"name": "h1", "resources": {"cpu": 4}})
        yield door


@pytest.fixture
async def rig(tmp_path):
    async with running_rig(tmp_path, 2) as rig:
        await rig.add(*({"name": f"h{number}", "resources": {"cpu": 100}} for number in range(8)))
        yield rig
