import socket
from contextlib import closing

import pytest

from ringyard.local import process
from ringyard.local.errors import LaunchFailed
from ringyard.local.process import LOOPBACK, PortClaims, require_free


@pytest.fixture
def only_port(monkeypatch):
    """Narrow the choice to one port, and yield it with the claims that hold it."""
    with closing(PortClaims()) as holder:
        port = holder.claim()
        monkeypatch.setattr(process, "_CANDIDATES", range(port, port + 1))
        yield port, holder


def test_a_claimed_port_goes_to_nobody_else_until_it_is_given_up(only_port):
    port, holder = only_port
    with closing(PortClaims()) as rival:
        with pytest.raises(LaunchFailed, match="no free port"):
            rival.claim()
        holder.close()
        assert rival.claim() == port


def test_a_port_that_a_server_listens_on_is_not_claimed(only_port):
    port, holder = only_port
    with socket.create_server((LOOPBACK, port)):
        holder.close()
        with pytest.raises(LaunchFailed, match="no free port"):
            holder.claim()


def test_consecutive_ports_can_be_listened_on_and_are_then_named_as_busy():
    with closing(PortClaims()) as claims:
        first = claims.claim(3)
        for port in range(first, first + 3):
            with socket.create_server((LOOPBACK, port)), pytest.raises(LaunchFailed, match=f"{port} .* already in use"):
                require_free(port)
