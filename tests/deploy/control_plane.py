"""A real kube-apiserver, etcd and controller manager on loopback. There is no kubelet, so pods stay pending."""

import json
import secrets
from contextlib import ExitStack
from pathlib import Path

from ringyard.local.process import LOOPBACK, PortClaims, Process, wait_until
from tests.deploy.tools import BARE_ENVIRONMENT, attempt, run, tool

_START_SECONDS = 120


class ControlPlane:
    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self._folder, self._stack = folder, stack
        self._config = folder / "kubeconfig"
        claims = PortClaims()
        stack.callback(claims.close)
        port = claims.claim(3)
        etcd, peers = f"http://{LOOPBACK}:{port + 1}", f"http://{LOOPBACK}:{port + 2}"
        token, key = secrets.token_hex(16), folder / "accounts.key"
        (folder / "tokens.csv").write_text(f"{token},tests,tests,system:masters\n")
        run("openssl", "ecparam", "-genkey", "-name", "prime256v1", "-noout", "-out", key)
        cluster = {"server": f"https://{LOOPBACK}:{port}", "certificate-authority": str(folder / "apiserver.crt")}
        config = {
            "clusters": [{"name": "tests", "cluster": cluster}],
            "users": [{"name": "tests", "user": {"token": token}}],
            "contexts": [{"name": "tests", "context": {"cluster": "tests", "user": "tests"}}],
            "current-context": "tests",
        }
        self._config.write_text(json.dumps(config))

        store = self._start(
            "etcd",
            f"--data-dir={folder / 'etcd'}",
            f"--listen-client-urls={etcd}",
            f"--advertise-client-urls={etcd}",
            f"--listen-peer-urls={peers}",
            f"--initial-advertise-peer-urls={peers}",
            f"--initial-cluster=default={peers}",
        )
        server = self._start(
            "kube-apiserver",
            f"--etcd-servers={etcd}",
            f"--cert-dir={folder}",
            f"--bind-address={LOOPBACK}",
            f"--advertise-address={LOOPBACK}",
            f"--secure-port={port}",
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=127.0.1.0/24",
            f"--token-auth-file={folder / 'tokens.csv'}",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
            f"--service-account-issuer=https://{LOOPBACK}",
        )
        wait_until(self._ready, "the API server", [store, server], _START_SECONDS)
        self._start(
            "kube-controller-manager",
            f"--kubeconfig={self._config}",
            "--controllers=statefulset,disruption,serviceaccount",
            "--leader-elect=false",
            "--secure-port=0",
        )

    def attempt(self, *arguments, **options):
        return attempt("kubectl", *self._flags(), *arguments, **options)

    def kubectl(self, *arguments, **options) -> str:
        return run("kubectl", *self._flags(), *arguments, **options)

    def items(self, kind: str) -> dict[str, dict]:
        listed = json.loads(self.kubectl("get", kind, "--output=json"))
        return {each["metadata"]["name"]: each for each in listed["items"]}

    def _flags(self) -> list[str]:
        return [f"--kubeconfig={self._config}", f"--cache-dir={self._folder / 'cache'}", "--namespace=ringyard"]

    def _ready(self) -> bool:
        return (self._folder / "apiserver.key").exists() and self.attempt("get", "--raw=/readyz").returncode == 0

    def _start(self, name: str, *flags: str) -> Process:
        process = Process(name, [tool(name), *flags], self._folder / f"{name}.log", BARE_ENVIRONMENT)
        process.start()
        self._stack.callback(process.kill)
        return process
