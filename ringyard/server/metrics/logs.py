"""Log lines as text or as JSON. A line's `fields` become keys of their own."""

import json
import logging
from datetime import UTC, datetime

requests_log = logging.getLogger("ringyard.requests")
requests_log.setLevel(logging.WARNING)  # Only its own flag turns it on, whatever the level of the rest.


def configure(level: str, log_format: str = "text", log_requests: bool = False) -> None:
    """Call it before any replica is made."""
    handler = logging.StreamHandler()
    as_text = logging.Formatter("%(asctime)s %(levelname)s %(message)s")
    handler.setFormatter(JsonLines() if log_format == "json" else as_text)
    logging.basicConfig(level=level, handlers=[handler])
    logging.captureWarnings(log_format == "json")
    if log_requests:
        requests_log.setLevel(logging.INFO)


def log_step(replica: str, step: str, key: str, outcome: str, seconds: float | None = None, **more: object) -> None:
    """One step in the life of the request with this key."""
    tenant, _, id = key.partition("+")
    fields: dict[str, object] = {"replica": replica, "step": step, "tenant": tenant, "id": id, "outcome": outcome}
    if seconds is not None:
        fields["seconds"] = round(seconds, 6)
    requests_log.info("%s: %s %s/%s: %s", replica, step, tenant, id, outcome, extra={"fields": fields | more})


class JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="microseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)
