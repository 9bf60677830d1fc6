import pytest

from tests.e2e.manual.terminal import opened


@pytest.fixture
def terminal(tmp_path, monkeypatch, capsys):
    with opened(tmp_path, monkeypatch, capsys) as terminal:
        yield terminal
