"""Look at processes that are not our direct children."""

import psutil


def has_ended(process: psutil.Process) -> bool:
    """An orphan stays a zombie where nothing reaps it, as in many containers."""
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
