"""One rank of a gang. Each sends its index to rank 0, which answers all with the sum."""

import os
import socket
import time

INDEX, COUNT = int(os.environ["RINGYARD_INDEX"]), int(os.environ["RINGYARD_COUNT"])
FIRST = os.environ["RINGYARD_HOSTS"].split(",")[0], int(os.environ["PORT"])


def gather() -> int:
    with socket.create_server(FIRST) as server:
        peers = [server.accept()[0] for _ in range(COUNT - 1)]
    total = sum(int(peer.makefile().readline()) for peer in peers)
    for peer in peers:
        peer.sendall(f"{total}\n".encode())
    return total


def contribute() -> int:
    while True:
        try:
            first = socket.create_connection(FIRST)
        except ConnectionRefusedError:  # Rank 0 has yet to listen. If it fails instead, this rank is stopped.
            time.sleep(0.1)
        else:
            first.sendall(f"{INDEX}\n".encode())
            return int(first.makefile().readline())


print(f"rank {INDEX} of {COUNT}: the sum is {contribute() if INDEX else gather()}")
