"""Failures of a platform or of Ringyard: said once, and tried again ever more slowly."""

import logging
from random import Random

from ring.backoff import Backoff

log = logging.getLogger("ringyard.bridge")

_BACKOFF, _JITTER = Backoff(0.5, 15.0), Random()


class PlatformError(Exception):
    """`status` is 0 if there was no answer."""

    def __init__(self, message: str, status: int = 0, *, code: str = "", retry_after_seconds: float = 0.0) -> None:
        super().__init__(message)
        self.status, self.code, self.retry_after_seconds = status, code, retry_after_seconds


class Trouble:
    """The state of one server, as seen by several activities that may fail and recover apart."""

    def __init__(self, server: str) -> None:
        self._server = server
        self._failing: dict[str, tuple[int, int]] = {}  # By activity: the status, and the failures in a row.

    def failed(self, activity: str, error: Exception) -> float:
        """Return the seconds to wait."""
        status = getattr(error, "status", 0)
        if all(status != known for known, _ in self._failing.values()):
            log.warning("%s; nothing is released, and the bridge keeps trying", error)
        failures = self._failing.get(activity, (0, 0))[1] + 1
        self._failing[activity] = (status, failures)
        return max(_BACKOFF.after(failures, _JITTER), getattr(error, "retry_after_seconds", 0.0))

    def passed(self, activity: str) -> None:
        if self._failing.pop(activity, None) and not self._failing:
            log.info("%s works again", self._server)


def seconds_in(retry_after: str) -> float:
    return min(float(retry_after), 60.0) if retry_after.isdecimal() else 0.0
