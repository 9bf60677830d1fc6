"""Loopback addresses in place of containers and machines, so that every server keeps its shipped ports."""

import ipaddress
import itertools
import json
import random
import re
import shutil
import ssl
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from pathlib import Path
from urllib.parse import urlsplit

from ringyard.local.process import Process, wait_until
from tests.deploy.image import Image
from tests.deploy.tools import BARE_ENVIRONMENT, DEPLOY, attempt, run
from tests.support.http import Reply

_ADDRESSES = 40
_START_SECONDS = 90
_ZOOKEEPER_NAME = re.compile(r"zookeeper-([123])(?:\.zookeeper\.ringyard\.svc)?|node([123])\.example\.com")


@dataclass
class Program:
    """What a way of deploying would run. `mounts` maps the paths that it sees to those on this machine."""

    command: list[str]
    environment: dict[str, str]
    mounts: Mapping[str, Path] = field(default_factory=dict)
    probes: Mapping[str, list[str]] = field(default_factory=dict)

    def mounted(self, word: str) -> str:
        for inside, outside in self.mounts.items():
            if word == inside or word.startswith(f"{inside}/"):
                return f"{outside}{word.removeprefix(inside)}"
        return word

    def local_environment(self) -> dict[str, str]:
        return BARE_ENVIRONMENT | {name: self.mounted(value) for name, value in self.environment.items()}

    def passes(self, probe: str) -> bool:
        command = map(self.mounted, self.probes[probe])
        return attempt("env", *command, environment=self.local_environment()).returncode == 0


class Site:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        chance = random.SystemRandom()  # Two runs on one machine must not share addresses.
        prefix = f"127.{chance.randrange(1, 255)}.{chance.randrange(256)}"
        addresses = [f"{prefix}.{number}" for number in range(1, _ADDRESSES + 1)]
        self.zookeepers, self._unused = addresses[:3], iter(addresses[3:])
        self._numbers = itertools.count()
        self.secrets = folder / "secrets"
        run(DEPLOY / "make-secrets.sh", self.secrets, *addresses)
        self.tokens = folder / "tokens"
        self.tokens.mkdir()
        self.token = ""
        self.trust = ssl.create_default_context(cafile=self.secrets / "ca.crt")
        self.trust.verify_flags |= ssl.VERIFY_X509_STRICT  # As from Python 3.13 on.
        (folder / "hosts").write_text("127.0.0.1 localhost\n")

    def new_address(self) -> str:
        return next(self._unused)

    def new_folder(self) -> Path:
        folder = self.folder / f"folder-{next(self._numbers)}"
        folder.mkdir()
        return folder

    def on_loopback(self, servers: str) -> str:
        """The same list of ZooKeeper nodes, by their addresses here."""
        servers = _ZOOKEEPER_NAME.sub(lambda name: self.zookeepers[int(name[1] or name[2]) - 1], servers)
        hosts = [server.split(":")[0] for server in servers.removeprefix("zk://").split(",")]
        assert hosts == self.zookeepers and all(ipaddress.ip_address(host).is_loopback for host in hosts)
        return servers

    def covers(self, certificate: str, name: str) -> bool:
        """Whether a certificate is good for a name. The name is compared, not looked up."""
        return "does match" in run("openssl", "x509", "-in", self.secrets / certificate, "-noout", "-checkhost", name)

    def process(self, name: str, program: Program) -> Process:
        environment = program.local_environment()
        first, *rest = map(program.mounted, program.command)
        found = shutil.which(first, path=environment["PATH"])
        assert found, f"{first} is not on the PATH of {name}"
        return Process(name, [found, *rest], self.new_folder() / f"{name}.log", environment)

    def make_token(self, image: Image, program: Program) -> None:
        arguments = [*program.command, "create", "tests", "--role", "admin"]
        self.token = run(image.ringyard, *arguments[1:], environment=program.local_environment()).strip()

    def call(self, url: str, method: str, path: str, body=None, *, token: bool = True, timeout: float = 40) -> Reply:
        scheme, address = urlsplit(url)[:2]
        secure = scheme == "https"
        link = HTTPSConnection(address, context=self.trust) if secure else HTTPConnection(address)
        link.timeout = timeout
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {self.token}"} if token else {})
        with closing(link):
            link.request(method, path, body and json.dumps(body), headers)
            reply = link.getresponse()
            content = reply.read()
        is_json = content and reply.headers.get_content_type().endswith("json")
        return Reply(reply.status, reply.headers, json.loads(content) if is_json else content.decode())

    def answers(self, url: str, path: str = "/readyz") -> bool:
        try:
            return self.call(url, "GET", path, token=False).status == 200
        except (OSError, HTTPException):
            return False

    def wait_for_ring(self, replicas: Mapping[str, Process]) -> None:
        """Until the replicas, given by URL, are ready and are the whole ring."""

        def settled(url: str) -> bool:
            if not self.answers(url):
                return False
            members = self.call(url, "GET", "/v1/cluster").body.get("replicas", [])
            return {member["url"] for member in members} == set(replicas) and self.answers(url)

        wait_until(lambda: all(map(settled, replicas)), "the ring", list(replicas.values()), _START_SECONDS)
