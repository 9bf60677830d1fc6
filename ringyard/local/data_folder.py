"""The data folder of `ringyard up`: closed to other users, and for one kind of store."""

import os
import secrets
from pathlib import Path

from ring.sqlite_file import FILE_NAME
from ringyard.local.cluster import ZOOKEEPER_FOLDER
from ringyard.local.errors import LaunchFailed


def prepare_data_folder(folder: Path, *, zookeeper: bool) -> None:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise LaunchFailed(f"cannot use {folder} as the data folder: {error.strerror}") from None
    has_embedded = (folder / FILE_NAME).exists()
    has_zookeeper = (folder / ZOOKEEPER_FOLDER).is_dir()
    if zookeeper and has_embedded and not has_zookeeper:
        raise LaunchFailed(f"{folder} holds an embedded cluster; leave out --zookeeper, or name another --data folder")
    if not zookeeper and has_zookeeper and not has_embedded:
        raise LaunchFailed(f"{folder} holds a ZooKeeper cluster; add --zookeeper, or name another --data folder")


def zookeeper_auth_file(folder: Path) -> Path:
    """The credentials that keep the machine's other users out of the ledger. They are made at the first call."""
    home = folder / ZOOKEEPER_FOLDER
    home.mkdir(mode=0o700, exist_ok=True)
    home.chmod(0o700)
    path = home / "auth"
    if not path.exists():
        draft = path.with_suffix(".new")
        with draft.open("w") as file:
            print(f"ringyard:{secrets.token_urlsafe(32)}", file=file, flush=True)
            os.fsync(file.fileno())  # Without it, the ledger cannot be opened again.
        draft.replace(path)
    return path
