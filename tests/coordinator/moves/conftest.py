import pytest

from tests.coordinator.moves.harness import running_harness


@pytest.fixture
async def harness(tmp_path):
    async with running_harness(tmp_path) as running:
        yield running


@pytest.fixture
async def small(tmp_path):
    """One replica, which is enough to judge a plan."""
    async with running_harness(tmp_path, 1) as running:
        yield running
