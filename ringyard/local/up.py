"""`ringyard up`: a whole cluster in the foreground, on either store."""

import asyncio
import math
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from urllib.parse import quote

from ring.folder_lock import lock_folder
from ringyard.local.cluster import LocalCluster, prepare_data_folder, replica_names, zookeeper_auth_file
from ringyard.local.demo import run_demo
from ringyard.local.errors import LaunchFailed
from ringyard.local.process import LOOPBACK, require_free
from ringyard.server.settings import Settings
from scheduler.model.amounts import FOREVER

Say = Callable[[str], None]

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_WATCH_SECONDS = 0.2


@dataclass(frozen=True)
class UpOptions:
    replicas: int
    first_port: int
    folder: Path
    zookeeper: bool
    demo: bool
    plugins_dir: Path | None = None
    secrets_dir: Path | None = None
    secret_env: tuple[str, ...] = ()
    log_format: str = "text"
    log_requests: bool = False
    tokens: Path | None = None
    history_retention: float = Settings.history_retention

    @property
    def history(self) -> str:
        return f"sqlite:///{quote(str(self.folder.absolute() / 'history.db'))}"

    @property
    def ports(self) -> dict[str, int]:
        return {name: self.first_port + offset for offset, name in enumerate(replica_names(self.replicas))}

    @property
    def urls(self) -> dict[str, str]:
        return {name: f"http://{LOOPBACK}:{port}" for name, port in self.ports.items()}


def run(plan: UpOptions, say: Say) -> None:
    """Serve until SIGTERM or Ctrl-C."""
    with suppress(KeyboardInterrupt), _interrupted_by_signals():
        for port in plan.ports.values():
            require_free(port)
        prepare_data_folder(plan.folder, zookeeper=plan.zookeeper)
        if plan.zookeeper:
            _run_on_zookeeper(plan, say)
        else:
            _run_embedded(plan, say)


def _run_embedded(plan: UpOptions, say: Say) -> None:
    # Only this mode runs replicas in this process, and the server's libraries take a while to load.
    from ringyard.server.run import serve

    store = f"sqlite:{plan.folder}"
    alike = partial(Settings, plugins_dir=plan.plugins_dir, secrets_dir=plan.secrets_dir, secret_env=plan.secret_env)
    alike = partial(alike, history=plan.history, history_retention=plan.history_retention)
    settings = [alike(store, LOOPBACK, port, name, tokens=plan.tokens) for name, port in plan.ports.items()]
    serve(
        *settings,
        on_ready=lambda: _welcome(plan, "the embedded store", plan.urls, say),
        log_level="WARNING",
        log_format=plan.log_format,
        log_requests=plan.log_requests,
    )


def _run_on_zookeeper(plan: UpOptions, say: Say) -> None:
    with lock_folder(plan.folder), _zookeeper_cluster(plan) as cluster:
        places = {name: f"{replica.url}  pid {replica.pid}" for name, replica in cluster.replicas.items()}
        asyncio.run(_welcome(plan, f"ZooKeeper at {cluster.zookeeper.address}", places, say))
        _watch(cluster, say)


def _zookeeper_cluster(plan: UpOptions) -> LocalCluster:
    given = {
        "plugins-dir": plan.plugins_dir,
        "secrets-dir": plan.secrets_dir,
        "secret-env": ",".join(plan.secret_env),
        "log-format": plan.log_format,
        "tokens": plan.tokens,
        "history": plan.history,
        "history-retention": FOREVER if plan.history_retention == math.inf else f"{plan.history_retention:f}s",
        "zookeeper-auth-file": zookeeper_auth_file(plan.folder),
    }
    flags = {flag: str(value) for flag, value in given.items() if value}
    if plan.log_requests:
        flags["log-requests"] = ""
    return LocalCluster(plan.folder, plan.replicas, first_port=plan.first_port, flags=flags)


async def _welcome(plan: UpOptions, store: str, places: dict[str, str], say: Say) -> None:
    say(f"Ringyard is up on {store}, with its data in {plan.folder}")
    for name, place in places.items():
        say(f"  {name}  {place}")
    if plan.demo:
        await run_demo(plan.urls["r1"], say, with_token=bool(plan.tokens))
    say(f"\nFor the ringyard command: export RINGYARD_URL={','.join(plan.urls.values())}")
    say("Serving. Press Ctrl-C to stop.")


def _watch(cluster: LocalCluster, say: Say) -> None:
    """Carry on without a lost replica, since killing one is a fair way to try the cluster out."""
    while True:
        time.sleep(_WATCH_SECONDS)
        for node in cluster.zookeeper.nodes:
            if not node.running:
                raise LaunchFailed(node.describe_exit())
        for name in cluster.live:
            replica = cluster.replicas[name]
            if replica.running:
                continue
            cluster.kill(name)
            if not cluster.live:
                raise LaunchFailed(f"no replica is left: {replica.describe_exit()}")
            say(f"{replica.describe_exit()}; its hosts pass to {', '.join(cluster.live)}")


@contextmanager
def _interrupted_by_signals() -> Iterator[None]:
    """Raise KeyboardInterrupt at the first stop signal only, so that a second cannot cut the clean-up short."""
    interrupted = False

    def interrupt(*_: object) -> None:
        nonlocal interrupted
        if not interrupted:
            interrupted = True
            raise KeyboardInterrupt

    previous = {number: signal.getsignal(number) for number in _STOP_SIGNALS}
    for number, handler in previous.items():
        if (number, handler) != (signal.SIGHUP, signal.SIG_IGN):  # Respect nohup.
            signal.signal(number, interrupt)
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
