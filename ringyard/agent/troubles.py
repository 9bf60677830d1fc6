"""Say once that something fails, and once that it works again."""

import contextlib
import logging
import time
from collections.abc import Iterator

from ringyard import RingyardError, Unavailable
from ringyard.agent.programs import SourceFailed

log = logging.getLogger("ringyard.agent")

_CLUSTER = "the cluster"
_QUIET_SECONDS = 60.0  # A script may fail in other words each time.


class Troubles:
    def __init__(self) -> None:
        self._standing: dict[str, tuple[str, float]] = {}
        """By subject: the cause that was logged, and when."""

    @contextlib.contextmanager
    def outlasting(self, subject: str, *, calls_cluster: bool = True) -> Iterator[None]:
        """A failure inside is logged and goes no further. An outage is one trouble, whoever meets it."""
        try:
            yield
        except Unavailable as error:
            self._begin(_CLUSTER, "", f"{error}; trying on")
        except (RingyardError, SourceFailed, OSError) as error:
            self._begin(subject, str(error), f"{subject}: {error}")
        except Exception as error:  # One duty's fault must not silence the heartbeat, or orphan the jobs.
            self._begin(subject, type(error).__name__, f"{subject}: unexpected {error!r}", error)
        else:
            for each in (subject, _CLUSTER) if calls_cluster else (subject,):
                if self._standing.pop(each, None) is not None:
                    log.info("%s: working again", each)

    def _begin(self, subject: str, cause: str, line: str, error: Exception | None = None) -> None:
        now, known = time.monotonic(), self._standing.get(subject)
        if known is None or (known[0] != cause and now > known[1] + _QUIET_SECONDS):
            self._standing[subject] = cause, now
            log.warning("%s", line, exc_info=error)
