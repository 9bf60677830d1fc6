"""Read each way's own files for the programs that it runs, and move their addresses and paths onto this machine."""

import json
import re
import socket
from collections import defaultdict
from functools import cache
from pathlib import Path

import yaml

from tests.deploy.image import Image
from tests.deploy.site import Program, Site
from tests.deploy.tools import CHECKOUT, DEPLOY, run


def compose_config(**settings: str) -> dict:
    file = DEPLOY / "compose/compose.yaml"
    arguments = ["--file", file, "--env-file", "/dev/null", "--profile", "*", "config", "--format", "json"]
    return json.loads(run("docker-compose", *arguments, environment=settings))


@cache
def manifests(folder: Path = DEPLOY / "kubernetes") -> dict[tuple[str, str], dict]:
    rendered = yaml.safe_load_all(run("kubectl", "kustomize", folder))
    return {(each["kind"], each["metadata"]["name"]): each for each in rendered}


def documented_secrets(site: Site) -> dict[str, Path]:
    """The Secrets that the manual has an operator create, and what each is made from."""
    manual = (CHECKOUT / "docs/reference/deploy.md").read_text()
    commands = re.findall(r"^kubectl -n ringyard create secret generic (\S+) --from-file=(\S+)$", manual, re.MULTILINE)
    sources = {f"deploy/secrets/{each.name}": each for each in [*site.secrets.iterdir(), site.tokens]}
    return {name: sources[source] for name, source in commands}


def settings_in(file: Path) -> dict[str, list[str]]:
    """Every value of each key, in a unit or an environment file."""
    settings = defaultdict(list)
    for key, value in re.findall(r"^(\w+)=(.*)$", file.read_text(), re.MULTILINE):
        settings[key].append(value)
    return settings


class Compose:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._services = compose_config(RINGYARD_SECRETS=str(site.secrets))["services"]

    def zookeeper(self, number: int) -> Program:
        return self._program(f"zookeeper-{number}", [])

    def replica(self, image: Image, address: str, number: int) -> tuple[str, Program]:
        program = self._program("replica", image.entrypoint + image.command)
        program.environment = image.environment | program.environment
        listen = program.environment["RINGYARD_LISTEN"].replace("0.0.0.0", address)
        # Containers have a host name each.
        program.environment |= {"RINGYARD_LISTEN": listen, "RINGYARD_NAME": f"container-{number}"}
        return f"http://{listen}", program

    def token(self) -> Program:
        return self._program("token", [])

    def proxy(self) -> Program:
        return self._program("proxy", ["haproxy", "-f", "/usr/local/etc/haproxy/haproxy.cfg"])  # The image's command.

    def _program(self, name: str, default_command: list[str]) -> Program:
        service = self._services[name]
        mounts = {volume["target"]: self._source(volume) for volume in service["volumes"]}
        probes = {"ready": service["healthcheck"]["test"][1:]} if "healthcheck" in service else {}
        command = service.get("entrypoint") or default_command
        return Program(command, dict(service.get("environment", {})), mounts, probes)

    def _source(self, volume: dict) -> Path:
        if volume["type"] == "bind":
            return Path(volume["source"])
        return self._site.tokens if volume["source"] == "tokens" else self._site.new_folder()


class Kubernetes:
    def __init__(self, site: Site) -> None:
        self._site = site

    def zookeeper(self, number: int) -> Program:
        return self.program("zookeeper", number)

    def replica(self, image: Image, address: str, number: int) -> tuple[str, Program]:
        program = self.program("ringyard", number)
        program.command = image.entrypoint + image.command
        environment = program.environment = image.environment | program.environment
        environment["RINGYARD_LISTEN"] = environment["RINGYARD_LISTEN"].replace("0.0.0.0", address)
        url = environment["RINGYARD_ADVERTISE"].replace(f"ringyard-{number}.ringyard-peers.ringyard.svc", address)
        assert url == f"https://{environment['RINGYARD_LISTEN']}"
        environment["RINGYARD_ADVERTISE"] = url
        return url, program

    def program(self, name: str, number: int, kind: str = "containers") -> Program:
        spec = manifests()["StatefulSet", name]["spec"]
        pod = spec["template"]["spec"]
        (container,) = pod[kind]
        fields = {
            "metadata.name": f"{name}-{number}",
            "metadata.namespace": "ringyard",
            "metadata.labels['apps.kubernetes.io/pod-index']": str(number),
            "status.podIP": "127.0.0.1",
        }
        environment: dict[str, str] = {}
        for entry in container["env"]:
            value = entry["value"] if "value" in entry else fields[entry["valueFrom"]["fieldRef"]["fieldPath"]]
            environment[entry["name"]] = re.sub(r"\$\((\w+)\)", lambda used: environment[used[1]], value)
        volumes = {volume["name"]: self._source(volume) for volume in pod["volumes"]}
        volumes |= {
            claim["metadata"]["name"]: self._site.new_folder() for claim in spec.get("volumeClaimTemplates", [])
        }
        mounts = {mount["mountPath"]: volumes[mount["name"]] for mount in container.get("volumeMounts", [])}
        mounts.pop("/tmp", None)  # The other folders here may lie under it.
        probes = {
            probe: container[key]["exec"]["command"]
            for probe, key in [("ready", "readinessProbe"), ("alive", "livenessProbe"), ("started", "startupProbe")]
            if "exec" in container.get(key, {})
        }
        return Program(container.get("command", []), environment, mounts, probes)

    def _source(self, volume: dict) -> Path:
        if "secret" in volume:
            return documented_secrets(self._site)[volume["secret"]["secretName"]]
        folder = self._site.new_folder()
        if "configMap" in volume:
            for name, text in manifests()["ConfigMap", volume["configMap"]["name"]]["data"].items():
                (folder / name).write_text(text)
        return folder


class Systemd:
    def __init__(self, site: Site) -> None:
        self._site = site

    def zookeeper(self, number: int) -> Program:
        program = self._program("ringyard-zookeeper.service", {"ZOOKEEPER_ID": str(number)})
        program.probes = {"ready": ["/opt/ringyard-zookeeper/status.sh"]}
        return program

    def replica(self, image: Image, address: str, number: int) -> tuple[str, Program]:
        port = str(7401 + number)
        program = self._program("ringyard@.service", {"MACHINE": address, "LISTEN_ADDRESS": address})
        program.command = [word.replace("%i", port).replace("%H", socket.gethostname()) for word in program.command]
        program.mounts = {**program.mounts, "/opt/ringyard": image.root / "opt/ringyard"}
        return f"https://{address}:{port}", program

    def _program(self, name: str, edits: dict[str, str]) -> Program:
        unit = settings_in(DEPLOY / "systemd" / name)
        file = settings_in(DEPLOY / "systemd" / Path(*unit["EnvironmentFile"]).name)
        assert edits.keys() <= file.keys()
        environment = dict(each.split("=", 1) for each in unit["Environment"])
        environment |= {key: values[-1] for key, values in file.items()} | edits
        command = re.sub(r"\$\{(\w+)\}", lambda used: environment[used[1]], *unit["ExecStart"]).split()
        mounts = {
            "/etc/ringyard": self._site.secrets,
            "/opt/ringyard-zookeeper": DEPLOY / "zookeeper",
            "/var/lib/ringyard": self._site.tokens,
            **{f"/var/lib/{folder}": self._site.new_folder() for folder in unit["StateDirectory"]},
        }
        return Program(command, environment, mounts)


WAYS = (Compose, Kubernetes, Systemd)
