import pytest

from ringyard.cli.main import run
from ringyard.inventory.files import check_inventory, read_inventory
from ringyard.inventory.text import Hints


@pytest.fixture
def save(tmp_path, monkeypatch):
    """Write a file, and return its short path."""
    monkeypatch.chdir(tmp_path)

    def write(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return (tmp_path / name).relative_to(tmp_path)

    return write


@pytest.fixture
def hosts_in(save):
    """The hosts of a file with this content, once they have passed every check."""

    def read(content, name="hosts.csv", **hints):
        inventory = read_inventory([save(name, content)], Hints(**hints))
        check_inventory(inventory)
        return [entry.document for entry in inventory.hosts]

    return read


@pytest.fixture
def ringyard(cluster, capsys, monkeypatch):
    """Run a command against the shared cluster, and return its status, its output and its errors."""
    monkeypatch.setenv("RINGYARD_URL", ",".join(cluster.urls))
    return lambda *words: (run(list(map(str, words))), *capsys.readouterr())
