import pytest

from tests.chaos.script import Script


@pytest.fixture
def script():
    return Script()
