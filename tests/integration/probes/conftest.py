"""Debian's servers, as scripts/integration/probes.sh unpacks them, each on a loopback port."""

import os
import urllib.request
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from ringyard.local.process import PortClaims, Process, stop_all, wait_until


class Servers:
    def __init__(self, folder, stack):
        self.folder, self.stack = folder, stack
        self.unpacked = Path(os.environ.get("RINGYARD_PROBE_SERVERS", Path.home() / ".cache/ringyard-probes"))
        assert (self.unpacked / ".has").exists(), "run scripts/integration/probes.sh, or `make test-integration`"
        self.port = stack.enter_context(closing(PortClaims())).claim

    def write(self, name, text):
        (self.folder / name).write_text(text)
        return self.folder / name

    def start(self, name, command, ready):
        def answers():
            try:
                return ready() is not False
            except OSError:
                return False

        process = Process(name, list(map(str, command)), self.folder / f"{name}.log")
        process.start()
        self.stack.callback(stop_all, [process], 5)
        wait_until(answers, f"{name} to answer", [process], 120)
        return process

    @staticmethod
    def fetch(url, data=None, headers=None):
        request = urllib.request.Request(url, data and data.encode(), headers or {})
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as response:
            return response.read().decode()


@pytest.fixture
def servers(tmp_path):
    with ExitStack() as stack:
        yield Servers(tmp_path, stack)
