"""A real kube-apiserver and etcd on loopback, for the bridge's benchmark and tests. Nodes have no kubelet."""

import asyncio
import json
import os
import secrets
import ssl
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import aiohttp

from ringyard.bridges.ledger import for_each
from ringyard.local.errors import LaunchFailed
from ringyard.local.process import LOOPBACK, PortClaims, Process, wait_until

TOOLS = Path(os.environ.get("RINGYARD_BRIDGE_TOOLS", Path.home() / ".cache/ringyard-bridges"))
MANIFESTS = Path(__file__).parents[1] / "deploy/bridges"
START_SECONDS = 240

Call = tuple[str, str, Any]


def tool(environment: str, name: str) -> str:
    if not (path := TOOLS / environment / "bin" / name).exists():
        raise LaunchFailed(f"{name} is not installed: run `sh scripts/integration/bridges.sh PYTHON`")
    return str(path)


def node(name: str, cpu: int = 64, memory: str = "256Gi", **labels: str) -> dict[str, Any]:
    size = {"cpu": str(cpu), "memory": memory, "pods": "110"}
    metadata = {"name": name, "labels": {"kubernetes.io/hostname": name, **labels}}
    return {"metadata": metadata, "status": {"capacity": size, "allocatable": size}}


def pod(name: str, cpu: str = "2", memory: str = "4Gi", **spec: Any) -> dict[str, Any]:
    container = {"name": "main", "image": "none", "resources": {"requests": {"cpu": cpu, "memory": memory}}}
    defaults = {"containers": [container], "schedulerName": "ringyard", "terminationGracePeriodSeconds": 0}
    return {"metadata": {"name": name}, "spec": defaults | spec}


def workload(kind: str, name: str, template: dict[str, Any], **spec: Any) -> dict[str, Any]:
    """A Deployment, StatefulSet or DaemonSet of such pods, which get the label `app`."""
    metadata = {"labels": {"app": name, **template["metadata"].get("labels", {})}}
    metadata["annotations"] = template["metadata"].get("annotations", {})
    spec |= {"selector": {"matchLabels": {"app": name}}, "template": {"metadata": metadata, "spec": template["spec"]}}
    return {"apiVersion": "apps/v1", "kind": kind, "metadata": {"name": name}, "spec": spec}


class ControlPlane:
    """With RBAC, and the bridge's manifests applied. `stack` stops it."""

    def __init__(self, folder: Path, stack: ExitStack, more_flags: Mapping[str, object] = {}) -> None:
        self.folder, self._stack, self._token = folder, stack, secrets.token_hex(16)
        port = stack.enter_context(closing(PortClaims())).claim(3)
        self.url, self._authority = f"https://{LOOPBACK}:{port}", folder / "apiserver.crt"
        self.admin_config = self.kubeconfig("admin", self._token)
        self._scheduler_config = self.kubeconfig("scheduler", scheduler_token := secrets.token_hex(16))
        users = f"{self._token},admin,admin,system:masters\n{scheduler_token},system:kube-scheduler,scheduler\n"
        (folder / "tokens.csv").write_text(users)
        key, etcd, peer = folder / "accounts.key", f"http://{LOOPBACK}:{port + 1}", f"http://{LOOPBACK}:{port + 2}"
        subprocess.run(["openssl", "ecparam", "-genkey", "-name", "prime256v1", "-noout", "-out", key], check=True)
        addresses = dict.fromkeys(["listen-client-urls", "advertise-client-urls"], etcd)
        addresses |= dict.fromkeys(["listen-peer-urls", "initial-advertise-peer-urls"], peer)
        self.etcd = self.start("etcd", {"data-dir": folder / "etcd", "initial-cluster": f"default={peer}", **addresses})
        flags = {
            "etcd-servers": etcd,
            "cert-dir": folder,
            "bind-address": LOOPBACK,
            "advertise-address": LOOPBACK,
            "secure-port": port,
            "endpoint-reconciler-type": "none",
            "service-cluster-ip-range": "127.0.1.0/24",
            "token-auth-file": folder / "tokens.csv",
            "authorization-mode": "RBAC",
            "service-account-key-file": key,
            "service-account-signing-key-file": key,
            "service-account-issuer": self.url,
            # These two wait for controllers that do not run here.
            "disable-admission-plugins": "ServiceAccount,TaintNodesByCondition",
        }
        self.server = self.start("kube-apiserver", {**flags, **more_flags})
        self.wait_until_ready()
        self.kubectl("apply", "--filename", MANIFESTS.parent / "kubernetes/namespace.yaml")
        self.kubectl("apply", "--kustomize", MANIFESTS, "--warnings-as-errors")
        token = self.kubectl("create", "token", "ringyard-bridge", "--namespace=ringyard").strip()
        self.bridge_config = self.kubeconfig("bridge", token)

    def wait_until_ready(self) -> None:
        def ready() -> bool:
            try:
                return bool(self.calls([("GET", "/readyz", None), ("GET", "/api/v1/namespaces/default", None)]))
            except (OSError, aiohttp.ClientError):
                return False

        wait_until(ready, "the API server", [self.server], START_SECONDS)

    def start(self, name: str, flags: Mapping[str, object]) -> Process:
        return self._run(name, [tool("kubernetes", name), *(f"--{flag}={value}" for flag, value in flags.items())])

    def start_kube_scheduler(self, **settings: object) -> Process:
        """Under its usual role, but its usual limit of 50 calls a second is lifted."""
        config = {
            "apiVersion": "kubescheduler.config.k8s.io/v1",
            "kind": "KubeSchedulerConfiguration",
            "clientConnection": {"kubeconfig": str(self._scheduler_config), "qps": 5000, "burst": 5000},
            "leaderElection": {"leaderElect": False},
        }
        (path := self.folder / "scheduler.json").write_text(json.dumps(config | settings))
        return self.start("kube-scheduler", {"config": path, "secure-port": 0})

    def start_controllers(self, names: str = "*,-node-lifecycle-controller") -> Process:
        """By default all but the one that would find the nodes dead. Their limit on calls is lifted."""
        flags = {
            "kubeconfig": self.admin_config,
            "controllers": names,
            "secure-port": 0,
            "leader-elect": "false",
            "service-account-private-key-file": self.folder / "accounts.key",
            "flex-volume-plugin-dir": self.folder / "plugins",
            "kube-api-qps": 5000,
            "kube-api-burst": 5000,
        }
        return self.start("kube-controller-manager", flags)

    def start_bridge(self, urls: Sequence[str], *flags: str, config: Path | None = None) -> Process:
        options = [f"--kubeconfig={config or self.bridge_config}", f"--url={','.join(urls)}", *flags]
        return self._run("bridge", [sys.executable, "-m", "ringyard", "bridge", "kubernetes", *options])

    def kubeconfig(self, name: str, token: str) -> Path:
        cluster = {"server": self.url, "certificate-authority": str(self._authority)}
        parts = {"cluster": cluster, "user": {"token": token}, "context": {"cluster": name, "user": name}}
        config = {f"{kind}s": [{"name": name, kind: part}] for kind, part in parts.items()}
        (path := self.folder / f"{name}.kubeconfig").write_text(json.dumps(config | {"current-context": name}))
        return path

    def kubectl(self, *arguments: object) -> str:
        flags = [f"--kubeconfig={self.admin_config}", f"--cache-dir={self.folder / 'cache'}"]
        command = [tool("kubernetes", "kubectl"), *flags, *map(str, arguments)]
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=START_SECONDS).stdout

    def session(self) -> aiohttp.ClientSession:
        connector = aiohttp.TCPConnector(ssl=ssl.create_default_context(cafile=self._authority))
        return aiohttp.ClientSession(self.url, connector=connector, headers={"Authorization": f"Bearer {self._token}"})

    def calls(self, calls: Iterable[Call]) -> list[Any]:
        return asyncio.run(self.send(calls))

    async def send(self, calls: Iterable[Call]) -> list[Any]:
        """Make many calls at once as the admin, and return their replies in any order."""
        replies: list[Any] = []

        async def one(call: Call) -> None:
            method, path, body = call
            headers = {"Content-Type": "application/merge-patch+json"} if method == "PATCH" else {}
            async with session.request(method, path, json=body, headers=headers) as reply:
                if reply.status >= 300:
                    raise OSError(f"{method} {path}: {await reply.text()}")
                replies.append(await (reply.json() if reply.content_type == "application/json" else reply.text()))

        async with self.session() as session:
            await for_each(one, calls)
        return replies

    def _run(self, name: str, command: list[str]) -> Process:
        process = Process(name, command, self.folder / f"{name}-{secrets.token_hex(3)}.log")
        process.start()
        self._stack.callback(process.kill)
        return process
