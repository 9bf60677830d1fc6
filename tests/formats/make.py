"""Make the stored fixtures of this release's format: `python -m tests.formats.make`, from the project's root.

Run it once for each new format, and commit the folder. The fixtures of a released format are never made again.
"""

import json
import sys
import tarfile
import tempfile
from pathlib import Path

from ring import codec, sqlite_file
from ringyard.cli.main import run
from ringyard.local.cluster import LocalCluster
from tests.coordinator.backup.ledgers import SENT, populate
from tests.formats.served import Served
from tests.support.up import running_up

FORMATS = Path(__file__).parent
EXPECTED = "expected.json"
ZOOKEEPER_DATA = "zookeeper/node1/data/version-2"


def make(folder: Path, scratch: Path) -> None:
    data = scratch / "embedded"
    with running_up(data) as up:
        _populate(up.url, data)
        assert run(["backup", str(data / "backup"), "--url", up.url]) == 0
    _pack(folder / "embedded.tar.xz", data, sqlite_file.FILE_NAME)
    _pack(folder / "backup.tar.xz", data, "backup")

    data = scratch / "zookeeper"
    with LocalCluster(data, zookeeper_settings={"preAllocSize": "64"}) as cluster:  # In KiB; by default 64 MiB.
        _populate(cluster.urls[0], data)
    _pack(folder / "zookeeper.tar.xz", data, ZOOKEEPER_DATA)


def _populate(url: str, data: Path) -> None:
    served = Served(url)
    populate(served.ok)
    ledger = served.ok("GET", "/v1/cluster")["ledger"]
    (data / EXPECTED).write_text(json.dumps({"ledger": ledger, "sent": SENT, "state": served.state()}))


def _pack(archive: Path, data: Path, name: str) -> None:
    archive.parent.mkdir(exist_ok=True)
    with tarfile.open(archive, "w:xz") as tar:
        for each in (name, EXPECTED):
            tar.add(data / each, each, filter=_without_owner)


def _without_owner(info: tarfile.TarInfo) -> tarfile.TarInfo:
    info.uid, info.gid, info.uname, info.gname = 0, 0, "", ""
    return info


if __name__ == "__main__":
    target = FORMATS / str(codec.FORMAT)
    if target.exists():
        sys.exit(f"{target} exists, and the fixtures of a format must stay as its first release wrote them")
    with tempfile.TemporaryDirectory() as temporary:
        make(target, Path(temporary))
