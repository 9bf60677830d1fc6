import pytest

from tests.chaos.annex.script import AnnexScript


@pytest.fixture
def script():
    return AnnexScript()
