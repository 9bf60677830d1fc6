"""One `ringyard serve` process."""

import http.client
import json
import os
import sys
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path

from ringyard.local.ports import LOOPBACK
from ringyard.local.process import Process

_PROBE_SECONDS = 2.0


class ReplicaProcess(Process):
    def __init__(self, name: str, port: int, flags: Mapping[str, str], log_path: Path) -> None:
        """`flags` are those of `serve`, without their dashes. One with an empty value is a switch."""
        flags = {"name": name, "listen": f"{LOOPBACK}:{port}", **flags}
        # -P keeps a `scheduler.py` or `ring/` in the working folder from shadowing our packages.
        command = [sys.executable, "-P", "-m", "ringyard", "serve"]
        command += (f"--{flag}={value}" if value else f"--{flag}" for flag, value in flags.items())
        # Settings meant for some other replica, such as RINGYARD_ADVERTISE, must not reach this one.
        environment = {key: value for key, value in os.environ.items() if not key.startswith("RINGYARD_")}
        super().__init__(name, command, log_path, environment)
        self.port = port
        self.url = f"http://{LOOPBACK}:{port}"

    def ready_ring(self, token: str | None = None) -> tuple[int, frozenset[str]] | None:
        """The epoch and members of the ring that it is ready to serve, if any."""
        # The ring comes first: readiness seen before it could be that of the ring before.
        cluster = self._get("/v1/cluster", token)
        if cluster is None or not self.is_ready():
            return None
        ring = json.loads(cluster)
        return ring["epoch"], frozenset(replica["name"] for replica in ring["replicas"])

    def is_ready(self) -> bool:
        return self._get("/readyz") is not None

    def _get(self, path: str, token: str | None = None) -> bytes | None:
        try:
            with closing(http.client.HTTPConnection(LOOPBACK, self.port, timeout=_PROBE_SECONDS)) as link:
                link.request("GET", path, headers={"Authorization": f"Bearer {token}"} if token else {})
                reply = link.getresponse()
                return reply.read() if reply.status == 200 else None
        except (OSError, http.client.HTTPException):
            return None
