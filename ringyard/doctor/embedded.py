"""Judge the folder of an embedded store, which may be in use."""

import os
import shutil
import sqlite3
from pathlib import Path

from ring.sqlite_file import FILE_NAME, REMEDY, damage
from ringyard.doctor.checks import Finding, fine, problem

_SUBJECT = "--store"
_LEAST_FREE_BYTES = 16 * 2**20


def judge_folder(folder: Path) -> Finding:
    nearest = next(each for each in (folder, *folder.absolute().parents) if each.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        return problem(_SUBJECT, f"{nearest} is not a folder that this user can write", "Name another folder.")
    if (free := shutil.disk_usage(nearest).free) < _LEAST_FREE_BYTES:
        return problem(_SUBJECT, f"the disk of {nearest} has only {free:,} bytes free", "Free some space.")
    file = folder / FILE_NAME
    try:
        if cause := damage(file):
            return problem(_SUBJECT, f"the database {file} is damaged: {cause}", REMEDY)
    except (sqlite3.Error, OSError) as error:
        return problem(_SUBJECT, f"cannot open {file}: {error}", "Check its owner and its disk.")
    return fine(_SUBJECT, f"{folder} can be written")
