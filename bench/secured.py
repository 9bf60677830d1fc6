"""The plain rate with security on as deploy/ has it, beside the rate of an open cluster.

Clients send a submitter's token over TLS. Replicas use TLS among themselves, and TLS and a password to ZooKeeper.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from ssl import SSLContext
from unittest.mock import patch

from bench.load import send_all, with_token
from bench.site import CLIENTS, placing_calls, recount, running_site, standard_hosts
from ring.tls import client_context
from ringyard import Client, Unavailable
from ringyard.local.cluster import ReplicaProcess
from ringyard.local.process import LOOPBACK, PortClaims, stop_all, wait_until
from ringyard.local.zookeeper import LocalZooKeeper

_MAKE_SECRETS = Path(__file__).parents[1] / "deploy" / "make-secrets.sh"
_REPLICAS = ("r1", "r2", "r3")
_FILES = {
    "tls-cert": "tls.crt",
    "tls-key": "tls.key",
    "tls-ca": "ca.crt",
    "zookeeper-auth-file": "zookeeper-auth",
    "zookeeper-tls-ca": "zookeeper-ca.crt",
    "zookeeper-tls-cert": "zookeeper-client.crt",
    "zookeeper-tls-key": "zookeeper-client.key",
}


def measure_secured(hosts: int, requests: int) -> dict[str, float]:
    """On each cluster, `requests` are timed after half as many to warm up."""
    with running_site(hosts) as site:
        open_rate = _rate(site.client, [each.port for each in site.cluster.replicas.values()], requests)
    with tempfile.TemporaryDirectory(prefix="ringyard-bench-") as name:
        folder = Path(name)
        subprocess.run([_MAKE_SECRETS, folder / "secrets"], check=True, stdout=subprocess.DEVNULL)
        admin, authority = _token(folder, "admin"), folder / "secrets" / "ca.crt"
        submitter = _token(folder, "submitter", "--tenant", "default")
        with _replicas(folder) as replicas, patch.dict(os.environ, RINGYARD_CA=str(authority)):
            urls = [f"https://{LOOPBACK}:{each.port}" for each in replicas]
            wait_until(lambda: all(_sees_all(url, admin) for url in urls), "one ring", replicas, 60)
            with Client(urls, token=admin) as client:
                client.put_hosts(standard_hosts(hosts))
                rate = _rate(client, [each.port for each in replicas], requests, submitter, client_context(authority))
    return {"open_per_second": open_rate, "per_second": rate, "share_of_open": rate / open_rate}


def _rate(client: Client, ports: Sequence[int], requests: int, token: str = "", tls: SSLContext | None = None) -> float:
    ids = [f"job-{number}" for number in range(requests + requests // 2)]
    calls = [with_token(call, token) if token else call for call in placing_calls(ids)]
    for part in (calls[requests:], calls[:requests]):
        outcome = send_all(ports, part, CLIENTS, tls=tls)
        outcome.require_only(201)
    recount(client, ids)
    return outcome.per_second


def _token(folder: Path, role: str, *flags: str) -> str:
    command = [sys.executable, "-m", "ringyard", "token", "create", role, "--role", role, *flags]
    return subprocess.check_output([*command, "--tokens", str(folder / "tokens")], text=True).strip()


@contextmanager
def _replicas(folder: Path) -> Iterator[list[ReplicaProcess]]:
    secrets = folder / "secrets"
    with closing(PortClaims()) as ports:
        port = ports.claim()
        settings = {
            "secureClientPort": str(port),
            "secureClientPortAddress": LOOPBACK,
            "serverCnxnFactory": "org.apache.zookeeper.server.NettyServerCnxnFactory",
            "ssl.keyStore.location": str(secrets / "zookeeper" / "keystore.pem"),
            "ssl.trustStore.location": str(secrets / "zookeeper" / "ca.crt"),
            "ssl.trustStore.type": "PEM",
        }
        flags = {flag: str(secrets / "replica" / file) for flag, file in _FILES.items()}
        flags |= {"store": f"zk://{LOOPBACK}:{port}/ringyard", "tokens": str(folder / "tokens")}
        replicas = [ReplicaProcess(name, ports.claim(), flags, folder / f"{name}.log") for name in _REPLICAS]
        with LocalZooKeeper(folder / "zookeeper", settings=settings):
            try:
                for replica in replicas:
                    replica.start()
                yield replicas
            finally:
                stop_all(replicas)


def _sees_all(url: str, token: str) -> bool:
    with Client(url, token=token, timeout=2) as client, suppress(Unavailable):
        return len(client.get_cluster().replicas) == len(_REPLICAS)
    return False
