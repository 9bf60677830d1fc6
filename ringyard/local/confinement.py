"""Keep a name that came through the API inside a folder that the operator named."""

import os
from pathlib import Path


class Outside(Exception):
    """Its text goes between the name and the folder's flag."""


def file_within(folder: Path, name: str) -> Path:
    """The file's real path. Links may be used, as Kubernetes' volumes do, as long as they end in the folder."""
    real = Path(os.path.realpath(folder / name))
    if not real.is_relative_to(os.path.realpath(folder)):
        raise Outside("leads out of")
    if not os.path.isfile(real):  # noqa: PTH113 - Unlike Path.is_file, it never raises.
        raise Outside("is not a file in")
    return real
