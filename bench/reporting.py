"""Hosts that report their readings at a steady pace, from a process of their own."""

import multiprocessing
import random
import select
import socket
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from multiprocessing.connection import Connection

from bench.load import LoadFailed, encode_call, whole_reply
from ringyard.local.process import LOOPBACK

JITTER = 0.002
"""How far a reported load is from the host's own."""

_OTHER_READINGS = ("cpu_used", "iowait", "memory_used", "disk_used", "disk_read", "disk_write", "network_in")
_CONNECTIONS_PER_PORT = 32
_LONGEST_SECONDS = 600
_LEAST_SHARE_SENT = 0.9


def report_call(host: str, load: float, chance: random.Random) -> bytes:
    values = {"load": load + chance.uniform(-JITTER, JITTER)} | {name: chance.random() for name in _OTHER_READINGS}
    return encode_call("PUT", f"/v1/metrics/hosts/{host}", {"values": values, "ttl": "10m"})


@contextmanager
def reporting(ports: Sequence[int], loads: Mapping[str, float], every_seconds: float) -> Iterator[None]:
    """Each host reports once in `every_seconds`. Raises `LoadFailed` if the cluster did not take them at that pace."""
    processes = multiprocessing.get_context("spawn")
    ours, theirs = processes.Pipe()
    process = processes.Process(target=_run, args=(theirs, ports, loads, every_seconds), daemon=True)
    process.start()
    theirs.close()
    try:
        ours.recv()
        began = time.perf_counter()
        yield
        due = (time.perf_counter() - began) * len(loads) / every_seconds
        ours.send("stop")
        statuses: Counter[int] = ours.recv()
    except EOFError:
        raise LoadFailed("the reporting hosts failed") from None
    finally:
        process.kill()
        process.join()
    if statuses.keys() - {204} or statuses[204] < int(_LEAST_SHARE_SENT * due):
        raise LoadFailed(f"{due:.0f} reports were due, and the replies were {dict(statuses)}")


def _run(pipe: Connection, ports: Sequence[int], loads: Mapping[str, float], every_seconds: float) -> None:
    """A reply is read only when its connection is next used, which leaves the cores to the servers."""
    chance, statuses, gap = random.Random(), Counter[int](), every_seconds / len(loads)
    calls = [report_call(host, load, chance) for host, load in loads.items()]
    chance.shuffle(calls)
    connections = [socket.create_connection((LOOPBACK, port)) for port in list(ports) * _CONNECTIONS_PER_PORT]
    pipe.send("started")
    began, sent = time.monotonic(), 0
    while sent * gap < _LONGEST_SECONDS:
        if select.select([pipe], [], [], max(began + sent * gap - time.monotonic(), 0))[0]:
            break
        connection = connections[sent % len(connections)]
        if sent >= len(connections):
            statuses[_status(connection)] += 1
        connection.sendall(calls[sent % len(calls)])
        sent += 1
    statuses.update(map(_status, connections[:sent]))
    pipe.send(statuses)


def _status(connection: socket.socket) -> int:
    received = b""
    while (reply := whole_reply(received)) is None:
        if not (more := connection.recv(4096)):
            raise LoadFailed("a server closed its connection")
        received += more
    return reply[0]
