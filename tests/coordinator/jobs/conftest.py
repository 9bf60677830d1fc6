import pytest

from ringyard import AsyncClient
from tests.support.door import running_door


@pytest.fixture
async def door(tmp_path):
    async with running_door(tmp_path) as door:
        yield door


@pytest.fixture
async def client(door):
    async with AsyncClient(door.url) as client:
        yield client
