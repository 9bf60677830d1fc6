"""Managed plug-ins: the process of each, and the policy chain's way to it."""

import asyncio
import contextlib
import logging
import os
import sys
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from coordinator.policy.plugins import PluginFailed
from coordinator.replica import Replica
from ring.backoff import Backoff
from ringyard.local.confinement import Outside, file_within
from ringyard.local.errors import LaunchFailed
from ringyard.local.process import LOOPBACK, PortClaims
from ringyard.server.leader_tasks import LeaderTask, LeaderTasks
from scheduler.model.config import Config
from scheduler.model.errors import Invalid
from scheduler.policy.documents import POLICY, Policy

log = logging.getLogger(__name__)

PORT_VARIABLE = "RINGYARD_PLUGIN_PORT"
_LEASE_WRAPPER = Path(__file__).with_name("lease_wrapper.py")
_PASSED_ON = ("HOME", "LANG", "LC_ALL", "TZ", "TMPDIR", "PYTHONPATH", "SSL_CERT_FILE", "SSL_CERT_DIR")
_BEAT_SECONDS, _KNOCK_SECONDS = 0.2, 0.05
_SIGNALLED = 128


@dataclass(frozen=True)
class PluginSettings:
    folder: Path | None
    lease_seconds: float
    """How long a copy outlives the last sign of its replica."""
    start_seconds: float = 60.0
    first_pause_seconds: float = 0.25
    longest_pause_seconds: float = 30.0
    """A copy that listened for this long counts as sound, and the pauses start anew."""


class PluginProcess:
    """The process of one managed plug-in: started, watched, and restarted with back-off."""

    def __init__(self, name: str, command: Sequence[str], terms: PluginSettings) -> None:
        self.url: str | None = None
        """Set while it listens."""
        self.trouble: str | None = None
        """Set while it waits to be started again."""
        self._name, self._command, self._terms = name, command, terms

    async def run(self) -> None:
        """Until cancelled. By then the process has ended."""
        terms, clock, failures, logged = self._terms, asyncio.get_running_loop().time, 0, None
        backoff = Backoff(terms.first_pause_seconds, terms.longest_pause_seconds)
        while True:
            started = clock()
            try:
                trouble = await self._serve()
            except (LaunchFailed, OSError) as error:
                trouble = f"cannot be started: {error}"
            finally:
                self.url = None
            failures = 1 if clock() - started > terms.longest_pause_seconds else failures + 1
            pause = backoff.after(failures)
            if trouble != logged or pause < terms.longest_pause_seconds:
                log.warning("plug-in %s %s; next try in %g s", self._name, trouble, pause)
            logged = self.trouble = trouble
            await asyncio.sleep(pause)
            self.trouble = None

    async def _serve(self) -> str:
        """Say how it ended."""
        clock = asyncio.get_running_loop().time
        with contextlib.closing(PortClaims()) as ports:
            port, deadline = ports.claim(), clock() + self._terms.start_seconds
            async with self._kept(port) as wrapper:
                assert wrapper.stdin
                while wrapper.returncode is None:
                    if not wrapper.stdin.is_closing():
                        wrapper.stdin.write(b".")
                    if self.url is None and await _listens(port):
                        log.info("plug-in %s listens on port %d", self._name, port)
                        self.url = f"http://{LOOPBACK}:{port}/"
                    elif self.url is None and clock() > deadline:
                        return f"did not listen on ${PORT_VARIABLE} within {self._terms.start_seconds:g} s"
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(_BEAT_SECONDS if self.url else _KNOCK_SECONDS):
                            await wrapper.wait()
                status = wrapper.returncode
        if 0 <= status <= _SIGNALLED:
            return f"exited with status {status}"
        return f"was ended by signal {-status if status < 0 else status - _SIGNALLED}"

    @contextlib.asynccontextmanager
    async def _kept(self, port: int) -> AsyncIterator[asyncio.subprocess.Process]:
        wrapper = await asyncio.create_subprocess_exec(
            *(sys.executable, "-I", "-S", str(_LEASE_WRAPPER), str(self._terms.lease_seconds)),
            *(str(program_in(self._terms.folder, self._command[0])), *self._command[1:]),
            stdin=asyncio.subprocess.PIPE,
            cwd=self._terms.folder,
            env=_environment(port),
            start_new_session=True,  # Ctrl-C reaches only the replica, which stops it in order.
        )
        assert wrapper.stdin
        try:
            yield wrapper
        finally:
            with contextlib.closing(wrapper.stdin):
                with contextlib.suppress(ProcessLookupError):
                    wrapper.terminate()
                await wrapper.wait()


def program_in(folder: Path | None, name: str) -> Path:
    """Asked before every start, as the folder may have changed."""
    if folder is None:
        raise LaunchFailed("the replica runs without --plugins-dir")
    try:
        program = file_within(folder, name)
    except Outside as error:
        raise LaunchFailed(f"{name} {error} --plugins-dir") from None
    if not os.access(program, os.X_OK):
        raise LaunchFailed(f"{name} is not executable")
    return program


def _environment(port: int) -> dict[str, str]:
    """The replica's own holds secrets. Its Python comes first on the path, so that a script finds `ringyard`."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
    passed_on = {name: os.environ[name] for name in _PASSED_ON if name in os.environ}
    return {**passed_on, "PATH": path, PORT_VARIABLE: str(port)}


async def _listens(port: int) -> bool:
    try:
        async with asyncio.timeout(_BEAT_SECONDS):
            transport, _ = await asyncio.get_running_loop().create_connection(asyncio.Protocol, LOOPBACK, port)
    except OSError:
        return False
    transport.close()
    return True


_LOOK_SECONDS = 0.05


class ManagedPlugins:
    """The plug-in commands that this replica runs, as the policy chain calls them."""

    def __init__(self, replica: Replica, leader_tasks: LeaderTasks, terms: PluginSettings) -> None:
        self._context, self._leader_tasks, self._terms = replica.context, leader_tasks, terms
        self._copies: dict[tuple[str, tuple[str, ...]], PluginProcess] = {}
        self.leader_task = LeaderTask("plugins", _commands, self._keep_running)
        replica.chain.plugins.locate, replica.chain.plugins.vet = self._locate, self._vet

    def _vet(self, policy: Policy) -> None:
        """Any replica can become the coordinator, so this one's folder stands for all."""
        if policy.command:
            try:
                program_in(self._terms.folder, policy.command[0])
            except LaunchFailed as error:
                raise Invalid(f"command: {error}") from None

    async def _keep_running(self, name: str, command: tuple[str, ...]) -> None:
        self._copies[name, command] = copy = PluginProcess(name, command, self._terms)
        try:
            await copy.run()
        finally:
            del self._copies[name, command]

    async def _locate(self, name: str, policy: Policy) -> str:
        """Waits for a copy that is starting, but not for one that has failed."""
        while self._context.coordinates:
            copy = self._copies.get((name, policy.command))
            if copy is None:
                if _commands(await self._leader_tasks.refresh()).get(name) != policy.command:
                    raise PluginFailed("was changed meanwhile")
            elif copy.url:
                return copy.url
            elif copy.trouble:
                raise PluginFailed(copy.trouble)
            await asyncio.sleep(_LOOK_SECONDS)
        raise PluginFailed("is moving to another coordinator")


def _commands(config: Config) -> dict[str, tuple[str, ...]]:
    """A change to a policy's other fields leaves its process alone."""
    return {name: policy.command for name, policy in config.of(POLICY, Policy).items() if policy.command}
