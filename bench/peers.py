"""Run the scripts that measure the peers, which are kept outside this repository with the peers' binaries.

Each takes --hosts, --requests, --clients, --port (the first of three) and --timeout, and ends with a line of JSON.
"""

import json
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from typing import Any

from bench.load import LoadFailed
from ringyard.local.ports import PortClaims

_LIMIT_SECONDS = 900


def measure_peer(script: Path, **flags: int) -> dict[str, Any]:
    with closing(PortClaims()) as ports:
        flags |= {"port": ports.claim(3), "timeout": _LIMIT_SECONDS}
        arguments = [f"--{name}={value}" for name, value in flags.items()]
        with subprocess.Popen([sys.executable, script, *arguments], stdout=subprocess.PIPE, text=True) as peer:
            try:
                output, _ = peer.communicate()
            finally:
                peer.terminate()  # Not a kill: the script has servers of its own to stop.
    if peer.returncode != 0:
        raise LoadFailed(f"{script} exited with status {peer.returncode}")
    figures: dict[str, Any] = json.loads(output.splitlines()[-1])
    return figures
