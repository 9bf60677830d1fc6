from typing import NamedTuple

import pytest

from ringyard.cli.main import run


class Done(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def rows(self):
        return [line.split() for line in self.out.splitlines()]

    def failed_with(self, status, cause):
        return self.status == status and cause in self.err and self.err.count("\n") == 1


@pytest.fixture
def ringyard(cluster, capsys, monkeypatch):
    monkeypatch.setenv("RINGYARD_URL", ",".join(cluster.urls))
    return lambda *words: Done(run(list(map(str, words))), *capsys.readouterr())
