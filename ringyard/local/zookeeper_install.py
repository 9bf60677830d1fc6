"""Find Java and ZooKeeper on this machine, or say what to install."""

import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ringyard.local.errors import LaunchFailed

JAR_SETTING = "RINGYARD_ZOOKEEPER_JAR"
_DEBIAN_JAR = Path("/usr/share/java/zookeeper.jar")
_DEBIAN_LOGGER_JAR = Path("/usr/share/java/slf4j-simple.jar")
_DEBIAN_TLS_JAR = Path("/usr/share/java/netty-codec.jar")  # The manifest of zookeeper.jar leaves it out.


@dataclass(frozen=True)
class Installation:
    java: str
    classpath: str


def find_installation(environment: Mapping[str, str] = os.environ) -> Installation:
    classpath = _named_classpath(environment[JAR_SETTING]) if environment.get(JAR_SETTING) else _debian_classpath()
    return Installation(_java(environment), classpath)


def _debian_classpath() -> str:
    if not _DEBIAN_JAR.exists():
        raise LaunchFailed(
            "ZooKeeper is not installed: run `sudo apt-get install zookeeper`, or unpack an Apache ZooKeeper "
            f"release (3.8 or later) and set {JAR_SETTING} to its folder"
        )
    return os.pathsep.join(map(str, [_DEBIAN_JAR, _DEBIAN_LOGGER_JAR, _DEBIAN_TLS_JAR]))


def _named_classpath(setting: str) -> str:
    """The setting is a jar, a whole classpath, or the folder of an unpacked release."""
    entries = []
    for entry in map(Path, setting.split(os.pathsep)):
        if not (entry.parent if entry.name == "*" else entry).exists():
            raise LaunchFailed(f"{JAR_SETTING} names {entry}, which does not exist")
        entries.append(entry / "lib" / "*" if (entry / "lib").is_dir() else entry)
    return os.pathsep.join(str(entry.absolute()) for entry in entries)


def _java(environment: Mapping[str, str]) -> str:
    home = environment.get("JAVA_HOME")
    java = (home and shutil.which(Path(home, "bin", "java"))) or shutil.which("java", path=environment.get("PATH"))
    if not java:
        raise LaunchFailed("ZooKeeper needs Java: run `sudo apt-get install default-jre-headless`, or set JAVA_HOME")
    return str(java)
