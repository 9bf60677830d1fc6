import pytest

from tests.chaos.lifecycle.script import LifecycleScript


@pytest.fixture
def script():
    return LifecycleScript()
