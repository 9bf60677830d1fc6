"""What holds of the client without any server."""

import inspect
import subprocess
import sys
import threading

import pytest

from ringyard import AsyncClient, Client
from ringyard.client import wire
from ringyard.client.settings import read_settings


def public_methods(kind):
    return {
        name: list(inspect.signature(method).parameters.values())
        for name, method in inspect.getmembers(kind, inspect.isfunction)
        if name == "__init__" or not name.startswith("_")
    }


def test_both_clients_have_the_same_methods():
    assert public_methods(Client) == public_methods(AsyncClient)


def test_neither_the_client_nor_the_command_line_loads_the_servers_libraries():
    heavy = {"numpy", "kazoo", "uhashring", "msgpack", "aiohttp.web"}
    script = f"import sys, ringyard.cli.main, ringyard.inventory.files; print(sorted({heavy} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


def test_closing_ends_the_thread_and_further_calls(closed_url):
    before = set(threading.enumerate())
    with Client(closed_url) as client:
        (thread,) = set(threading.enumerate()) - before
    client.close()
    assert not thread.is_alive()
    with pytest.raises(RuntimeError, match="closed"):
        client.get_cluster()


def test_urls_come_from_the_environment_and_need_no_scheme(monkeypatch):
    monkeypatch.setenv("RINGYARD_URL", "localhost:1, https://localhost/yard/,")
    assert read_settings(None, None, 1).urls == ("http://localhost:1", "https://localhost/yard")


@pytest.mark.parametrize("url", ["", "zk://localhost:1", "http://", "localhost:port", "http://u:p@localhost"])
def test_an_unusable_url_is_refused_at_once(url):
    with pytest.raises(ValueError, match="URL"):
        AsyncClient(url)


def test_hosts_are_sent_in_calls_within_the_count_limit():
    assert [len(chunk) for chunk in wire.host_chunks({"name": "h"} for _ in range(10_001))] == [5000, 5000, 1]


def test_hosts_are_sent_in_calls_within_the_size_limit():
    chunks = list(wire.host_chunks({"name": "h" * 60_000} for _ in range(200)))
    assert [len(chunk) for chunk in chunks] == [139, 61]
    assert len(wire.encode({"hosts": chunks[0]})) <= 8 * 2**20
