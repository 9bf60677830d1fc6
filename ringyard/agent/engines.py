"""Docker and Podman: their command lines, and what they print. Each supervisor loads this, so it is light to import."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct

from ringyard.agent.job_folder import Limits
from ringyard.inventory.services import check_single_lines

if TYPE_CHECKING:
    from ringyard.agent.hardware import Gpu

BUILT = "localhost/ringyard-build"
MOUNT = "/job"
"""Where a container has its job's files."""

_LEAST_CPUS, _LEAST_MEMORY = 0.01, 6 * 2**20  # Docker refuses less.
_STATS = re.compile(r"([0-9.]+)%;\s*([0-9.]+)\s*([kKMGT]?)(i?)B")
_LOCAL_TRANSPORTS = (
    *("containers-storage", "dir", "docker-archive", "docker-daemon"),
    *("oci", "oci-archive", "ostree", "sif", "tarball"),
)
_DEFAULT_REGISTRY = ("docker.io/library/", "docker.io/")


class Engine(Struct, frozen=True):
    """The command lines for Docker or Podman. A user's text is always one argument, and never taken for an option."""

    name: str

    def list_images(self) -> list[str]:
        return [self.name, "images", "--format", "{{.Repository}}:{{.Tag}}"]

    def reads_from_host(self, image: str) -> bool:
        """To Podman, `dir:etc` is a folder, and not a tag of the image `dir`."""
        transport, colon, _ = image.partition(":")
        return self.name == "podman" and bool(colon) and transport in _LOCAL_TRANSPORTS

    def inspect_image(self, tag: str) -> list[str]:
        return [self.name, "image", "inspect", tag]

    def import_image(self, archive: Path, tag: str) -> list[str]:
        return [self.name, "import", str(archive), tag]

    def build(self, tag: str, folder: Path) -> list[str]:
        return [self.name, "build", f"--tag={tag}", f"--file={folder / 'Dockerfile'}", str(folder)]

    def run(
        self,
        container: str,
        image: str,
        program: str,
        arguments: Sequence[str],
        variables: Path,
        folder: str,
        limits: Limits,
        gpus: Sequence["Gpu"],
        files: Path | None = None,
    ) -> list[str]:
        """It stays attached, so the container's output, signals and exit status are this command's.

        The container is kept until `remove`, so that the engine can be asked how it ended.
        A `program` replaces the image's entry point and its arguments. `variables` is a `write_variables` file.
        """
        options = [f"--name={container}", "--security-opt=no-new-privileges", *_bounds(limits)]
        if limits.cpus:
            options.append(f"--cpuset-cpus={_joined(limits.cpus)}")
        if limits.nodes:
            options.append(f"--cpuset-mems={_joined(limits.nodes)}")
        if self.name == "podman":
            options += [f"--device=nvidia.com/gpu={gpu.index}" for gpu in gpus]
        elif gpus:  # Docker reads the value as a line of CSV, so the quotes are part of it.
            options.append(f'--gpus="device={_joined([gpu.uuid for gpu in gpus])}"')
        if files:
            options.append(f"--volume={files}:{MOUNT}:ro,z")
        if folder:
            options.append(f"--workdir={folder}")
        if program:  # Podman takes a value that reads as JSON for a list.
            options.append(f"--entrypoint={json.dumps([program]) if self.name == 'podman' else program}")
        return [self.name, "run", *options, f"--env-file={variables}", image, *arguments]

    def update(self, container: str, limits: Limits) -> list[str]:
        return [self.name, "update", *_bounds(limits), container]

    def stats(self, container: str) -> list[str]:
        return [self.name, "stats", "--no-stream", "--format", "{{.CPUPerc}};{{.MemUsage}}", container]

    def inspect_end(self, container: str) -> list[str]:
        """What it prints is for `was_out_of_memory`."""
        return [self.name, "container", "inspect", "--format", "{{.State.OOMKilled}} {{.ID}}", container]

    def remove(self, container: str) -> list[str]:
        return [self.name, "rm", "--force", "--volumes", container]


def write_variables(path: Path, environment: Mapping[str, str]) -> None:
    """A container's variables, in a private file.

    Any local user can read a command line, and in its own environment a DOCKER_HOST would act on the engine.
    """
    check_single_lines(environment, "env")
    path.touch(0o600)
    path.write_text("".join(f"{name}={value}\n" for name, value in environment.items()), encoding="utf-8")


def parse_images(text: str) -> list[str]:
    """Each under the names that people write for it: `python:latest` is also `python`."""
    names = []
    for name in text.split():
        if "<none>" not in name and not name.startswith(f"{BUILT}:"):
            prefix = next((each for each in _DEFAULT_REGISTRY if name.startswith(each)), "")
            names += [name.removeprefix(prefix), name.removeprefix(prefix).removesuffix(":latest"), name]
    return list(dict.fromkeys(names))


def parse_stats(text: str) -> tuple[float, int] | None:
    """Cores and bytes. Docker counts in units of 1024, and Podman in units of 1000."""
    match = _STATS.search(text)
    if match is None:
        return None
    factor = (1024 if match[4] else 1000) ** " KMGT".index(match[3].upper() or " ")
    return float(match[1]) / 100, int(float(match[2]) * factor)


def was_out_of_memory(end: str, kernel_log: str) -> bool:
    """Podman 4 misses such a kill, but the kernel logs the victim's cgroup, which is named after the container's id."""
    killed, _, container_id = end.strip().partition(" ")
    return killed == "true" or bool(container_id and re.search(rf"task_memcg=\S*{re.escape(container_id)}", kernel_log))


def _bounds(limits: Limits) -> list[str]:
    cpu = min(max(limits.cpu, _LEAST_CPUS), os.cpu_count() or 1)  # Overcommit can grant more, which Docker refuses.
    options = [f"--cpus={cpu:g}"] if limits.cpu else []
    if limits.memory:
        memory = max(limits.memory, _LEAST_MEMORY)
        options += [f"--memory={memory}b", f"--memory-swap={memory}b"]  # The second is memory plus swap.
    return options


def _joined(items: Sequence[object]) -> str:
    return ",".join(map(str, items))
