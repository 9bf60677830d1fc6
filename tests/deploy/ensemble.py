"""Three ZooKeeper nodes with the shipped settings, each started as a different way of deploying would start it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kazoo.client import KazooClient

from ringyard.local.process import wait_until
from tests.deploy.site import Program, Site
from tests.deploy.tools import DEPLOY, attempt
from tests.deploy.ways import WAYS, settings_in

_START_SECONDS = 120


class Node:
    def __init__(self, site: Site, address: str, program: Program) -> None:
        self.address = address
        self.program = program
        (debian_classpath,) = settings_in(DEPLOY / "systemd/zookeeper.env")["ZOOKEEPER_CLASSPATH"]
        program.environment |= {
            "ZOOKEEPER_SERVERS": site.on_loopback(program.environment["ZOOKEEPER_SERVERS"]),
            "ZOOKEEPER_LISTEN": address,
            "ZOOKEEPER_STATUS_ADDRESS": address,
            "ZOOKEEPER_CLASSPATH": debian_classpath,
            "TMPDIR": str(site.new_folder()),
            # With a hosts file of its own, Java asks no name server.
            "JAVA_TOOL_OPTIONS": f"-Djdk.net.hosts.file={site.folder / 'hosts'} -XX:TieredStopAtLevel=1",
        }
        self.data = Path(program.mounted(program.environment["ZOOKEEPER_DATA"]))
        self.process = site.process("zookeeper", program)

    def report(self, question: str) -> str:
        return attempt(DEPLOY / "zookeeper/status.sh", question, environment=self.program.local_environment()).stdout


class Ensemble:
    def __init__(self, site: Site) -> None:
        self._site = site
        self.nodes = [
            Node(site, address, way(site).zookeeper(number))
            for number, (way, address) in enumerate(zip(WAYS, site.zookeepers, strict=True), 1)
        ]

    def start(self) -> None:
        for node in self.nodes:
            if not node.process.running:
                node.process.start()

    def wait_until_ready(self) -> None:
        processes = [node.process for node in self.nodes]
        for node in self.nodes:
            wait_until(lambda node=node: node.program.passes("ready"), "a quorum", processes, _START_SECONDS)

    def kill(self) -> None:
        for node in self.nodes:
            node.process.kill()

    @contextmanager
    def client(self, node: Node) -> Iterator[KazooClient]:
        files = self._site.secrets / "replica"
        client = KazooClient(
            f"{node.address}:2281",
            timeout=30,
            use_ssl=True,
            ca=str(files / "zookeeper-ca.crt"),
            certfile=str(files / "zookeeper-client.crt"),
            keyfile=str(files / "zookeeper-client.key"),
        )
        client.start(_START_SECONDS)
        try:
            yield client
        finally:
            client.stop()
            client.close()
