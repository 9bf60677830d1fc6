"""Run `ringyard up` as a user would, and read what it prints."""

import sys
from contextlib import closing, contextmanager
from pathlib import Path

from ringyard.local.process import PortClaims, Process, stop_all, wait_until

RINGYARD = (sys.executable, "-P", "-m", "ringyard")


class Up(Process):
    def __init__(self, command, port: int, log_path: Path) -> None:
        super().__init__("up", command, log_path)
        self.port = port
        self.url = f"http://127.0.0.1:{port}"

    @property
    def output(self) -> str:
        return self.log_path.read_text()


@contextmanager
def running_up(data: Path, *flags: str, program=RINGYARD):
    """Yield once it says that it serves."""
    log_path = data.with_suffix(".log")
    log_path.unlink(missing_ok=True)
    with closing(PortClaims()) as ports:
        port = ports.claim(3)
        up = Up([*map(str, program), "up", f"--port={port}", f"--data={data}", *flags], port, log_path)
        up.start()
        try:
            wait_until(lambda: "Serving." in up.output, "up to serve", [up], seconds=90)
            yield up
        finally:
            stop_all([up], grace_seconds=30)
