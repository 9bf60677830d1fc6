import pytest

from tests.support.door import running_door


@pytest.fixture
async def door(tmp_path):
    async with running_door(tmp_path) as running:
        yield running
