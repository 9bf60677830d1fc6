import pytest

from tests.support.rig import running_rig


@pytest.fixture
async def rig(tmp_path):
    async with running_rig(tmp_path) as running:
        yield running
