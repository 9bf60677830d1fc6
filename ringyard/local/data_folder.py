"""Keep `ringyard up` from showing an empty cluster in a folder whose data belongs to the other store."""

from pathlib import Path

from ring.sqlite_file import FILE_NAME
from ringyard.local.cluster import ZOOKEEPER_FOLDER
from ringyard.local.errors import LaunchFailed


def prepare_data_folder(folder: Path, *, zookeeper: bool) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise LaunchFailed(f"cannot use {folder} as the data folder: {error.strerror}") from None
    has_embedded = (folder / FILE_NAME).exists()
    has_zookeeper = (folder / ZOOKEEPER_FOLDER).is_dir()
    if zookeeper and has_embedded and not has_zookeeper:
        raise LaunchFailed(f"{folder} holds an embedded cluster; leave out --zookeeper, or name another --data folder")
    if not zookeeper and has_zookeeper and not has_embedded:
        raise LaunchFailed(f"{folder} holds a ZooKeeper cluster; add --zookeeper, or name another --data folder")
