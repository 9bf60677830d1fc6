import pytest

from tests.coordinator.moves.yard import running_yard


@pytest.fixture
async def yard(tmp_path):
    async with running_yard(tmp_path) as running:
        yield running


@pytest.fixture
async def small(tmp_path):
    """One replica, which is enough to judge a plan."""
    async with running_yard(tmp_path, 1) as running:
        yield running
