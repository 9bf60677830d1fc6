"""Loopback ports that stay free until their server binds them, and again while it restarts.

Asking the kernel for a free port is a race: it may give the same one to an outgoing connection or to another
caller. So ports come from below the kernel's own range, and each is claimed by binding the UDP port of the same
number. Other launchers see that claim, and it ends with this process.
"""

import errno
import random
import socket

from ringyard.local.errors import LaunchFailed

LOOPBACK = "127.0.0.1"
_CANDIDATES = range(12_000, 32_000)
_ATTEMPTS = 200


def require_free(port: int) -> None:
    with socket.socket() as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # As servers do, to pass closed connections.
        try:
            listener.bind((LOOPBACK, port))
        except OSError as error:
            cause = "is already in use" if error.errno == errno.EADDRINUSE else f"cannot be used ({error.strerror})"
            raise LaunchFailed(f"port {port} on {LOOPBACK} {cause}; choose another with --port") from None


class PortClaims:
    def __init__(self) -> None:
        self._claims: list[socket.socket] = []
        self._random = random.SystemRandom()  # Two runs with one seed must not pick the same ports.

    def claim(self, count: int = 1) -> int:
        """Claim `count` consecutive ports, and return the first."""
        for _ in range(_ATTEMPTS):
            first = self._random.choice(_CANDIDATES)
            if all(self._try_claim(port) for port in range(first, first + count)):
                return first
        raise LaunchFailed(f"found no free port on {LOOPBACK} between {_CANDIDATES.start} and {_CANDIDATES.stop}")

    def close(self) -> None:
        while self._claims:
            self._claims.pop().close()

    def _try_claim(self, port: int) -> bool:
        claim = socket.socket(type=socket.SOCK_DGRAM)
        try:
            claim.bind((LOOPBACK, port))
            require_free(port)
        except (OSError, LaunchFailed):
            claim.close()
            return False
        self._claims.append(claim)
        return True
