"""A reader's terminal in a clone: it runs the commands of a page, and compares what they print with the page."""

import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import psutil

from ringyard.cli.main import run
from ringyard.local.process import PortClaims, Process, wait_until
from tests.e2e.manual.pages import REPOSITORY


class Terminal:
    """Free ports stand in for 7400 to 7409."""

    def __init__(self, stack, folder, monkeypatch, capsys):
        self._stack, self._folder, self._monkeypatch, self._capsys = stack, folder, monkeypatch, capsys
        self._started = 0
        self.port = stack.enter_context(closing(PortClaims())).claim(10)
        monkeypatch.setenv("RINGYARD_URL", f"http://127.0.0.1:{self.port}")

    def on_its_ports(self, text):
        return re.sub(r"(?<=[:=])740(\d)\b", lambda match: str(self.port + int(match[1])), text)

    def start_cluster(self, line):
        up = self._start(line.replace("ringyard up", f"ringyard up --port {self.port}"))
        wait_until(lambda: "Serving." in up.log_path.read_text(), "up to serve", [up], seconds=90)

    def type(self, line):
        """The exit status, and all that the command printed."""
        line = self.on_its_ports(line)
        if line.startswith("export "):
            self._monkeypatch.setenv(*line.removeprefix("export ").split("=", 1))
        elif line.endswith(" &"):
            self._start(line.removesuffix(" &"))
        elif line.startswith("ringyard ") and not line.startswith("ringyard run "):  # A new process takes a second.
            return run(shlex.split(line, comments=True)[1:]), "".join(self._capsys.readouterr())
        else:
            done = subprocess.run(["sh", "-c", line], capture_output=True, text=True)
            return done.returncode, done.stdout + done.stderr
        return 0, ""

    def follow(self, steps):
        """A command must fail if the page shows an error, and print the lines shown, in order, among any others."""
        assert steps
        for command, shown in steps:
            status, printed = self.type(command)
            assert bool(status) == any(re.match(r"ringyard: \w+:", line) for line in shown), (command, printed)
            assert shown or not command.startswith("curl ") or '"code"' not in printed, (command, printed)
            lines = iter(printed.splitlines())
            for line in shown:
                assert any(map(_pattern(line).fullmatch, lines)), f"{command} did not print {line!r}:\n{printed}"

    def _start(self, line):
        self._started += 1
        # Without `exec`, the shell would die with this process and leave the server behind.
        process = Process(line, ["/bin/sh", "-c", f"exec {line}"], self._folder / f"{self._started}.log")
        process.start()
        self._stack.callback(_stop, process)
        return process


@contextmanager
def opened(folder, monkeypatch, capsys):
    for name in ("examples", "bundles"):
        (folder / name).symlink_to(REPOSITORY / name)
    monkeypatch.chdir(folder)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        Path(scratch).chmod(0o1777)  # It stands in for /tmp.
        monkeypatch.setenv("TMPDIR", scratch)
        stack.callback(_end_jobs, Path(scratch))
        yield Terminal(stack, folder, monkeypatch, capsys)


def _stop(shell):
    """End the whole pipeline, as Ctrl-C would."""
    if shell.running:
        pipeline = [each for each in psutil.Process(shell.pid).children() if _group_of(each) == shell.pid]
        os.killpg(shell.pid, signal.SIGTERM)
        shell.wait(30)
        wait_until(lambda: not any(map(_is_alive, pipeline)), "the pipeline to end", [], seconds=30)
    shell.kill()


def _group_of(process):
    with suppress(ProcessLookupError):
        return os.getpgid(process.pid)
    return None


def _is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def _end_jobs(scratch):
    """Jobs outlive their agents. Those of this terminal work in its scratch folder."""
    for process in psutil.process_iter(["cwd"]):
        if process.info["cwd"] and Path(process.info["cwd"]).is_relative_to(scratch):
            with suppress(psutil.Error):
                process.kill()


def _pattern(shown):
    """Columns may be wider, and `...` is any text."""
    parts = (re.escape(part) for part in shown.strip().split("..."))
    return re.compile(r"\s*" + re.sub(r"(\\ )+", " +", ".*".join(parts)))
