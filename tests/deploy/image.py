"""Carry out the Dockerfile's steps in a folder, with this Python in place of the base image's."""

import json
import os
import shutil
import sys
from dataclasses import dataclass, field
from pathlib import Path

from tests.deploy.tools import BARE_ENVIRONMENT, CHECKOUT, DEPLOY, HOW_TO_INSTALL, TOOLS, run

_PATHS = ("/src", "/opt/ringyard", "/var/lib/ringyard")


@dataclass
class Image:
    root: Path
    environment: dict[str, str] = field(default_factory=dict)
    user: str = "root"
    entrypoint: list[str] = field(default_factory=list)
    command: list[str] = field(default_factory=list)

    def rooted(self, text: str) -> str:
        for path in _PATHS:
            text = f" {text}".replace(f" {path}", f" {self.root}{path}")[1:]
        return text

    @property
    def ringyard(self) -> Path:
        return self.root / "opt/ringyard/bin/ringyard"


def context_entries() -> list[str]:
    """What .dockerignore lets through. It must ignore all, and then list the exceptions."""
    rules = [line for line in (CHECKOUT / ".dockerignore").read_text().splitlines() if not line.startswith("#")]
    assert rules[0] == "*"
    return [rule[1:] for rule in rules if rule.startswith("!")]


def build(root: Path) -> Image:
    assert (TOOLS / "wheels").is_dir(), f"the wheels are missing: {HOW_TO_INSTALL}"
    (root / "bin").mkdir()
    (root / "bin/python").symlink_to(Path(sys.executable).resolve())
    building = {
        "PATH": f"{root / 'bin'}:{BARE_ENVIRONMENT['PATH']}",
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_NO_INDEX": "true",
        "PIP_FIND_LINKS": str(TOOLS / "wheels"),
        "PIP_COMPILE": "false",
    }
    image = Image(root)
    for line in (DEPLOY / "Dockerfile").read_text().splitlines():
        match line.split(maxsplit=1):
            case [] | ["#", _] | ["EXPOSE", _]:
                pass
            case ["FROM", _]:
                image = Image(root)
            case ["COPY", what]:
                _copy(image, *what.split())
            case ["RUN", script]:
                # Only root may give a folder away.
                script = script.replace("-o 10001 -g 10001", f"-o {os.getuid()} -g {os.getgid()}")
                run("sh", "-c", image.rooted(script), environment=building, cwd=root)
            case ["ENV", setting]:
                name, value = setting.split("=", 1)
                image.environment[name] = image.rooted(value).replace("$PATH", BARE_ENVIRONMENT["PATH"])
            case ["USER", user]:
                image.user = user
            case ["ENTRYPOINT", words]:
                image.entrypoint = json.loads(words)
            case ["CMD", words]:
                image.command = json.loads(words)
            case _:
                raise AssertionError(f"these tests cannot carry out {line!r}")
    return image


def _copy(image: Image, *words: str) -> None:
    match words:
        case (".", target):
            folder = Path(image.rooted(target))
            folder.mkdir()
            for entry in context_entries():
                copy = shutil.copytree if (CHECKOUT / entry).is_dir() else shutil.copy
                copy(CHECKOUT / entry, folder / entry)
        case ("--from=build", source, target) if source == target:
            shutil.rmtree(image.rooted("/src"))  # The second stage has only what it copies.
            assert Path(image.rooted(source)).is_dir()
        case _:
            raise AssertionError(f"these tests cannot copy {words}")
