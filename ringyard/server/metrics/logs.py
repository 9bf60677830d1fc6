"""Structured logs, and the tracing and counting of requests.

Only the count of submissions is on the request path. Tracing is installed only when it is asked for.
"""

import json
import logging
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from typing import Any

from coordinator import calls
from coordinator.context import Context
from ring.errors import Fault
from ringyard.server.call import Call
from ringyard.server.views import View
from scheduler.model.errors import Conflicted, NeedsCoordinator, NoFit
from scheduler.model.requests import RequestRecord, RequestSpec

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


_SIGNALS: dict[type[Fault], str] = {NoFit: "kicked", NeedsCoordinator: "escalated", Conflicted: "conflict"}


def trace_calls(context: Context) -> None:
    async def traced(name: str, handler: Callable[[Any], Awaitable[Any]], question: Any) -> Any:
        subject = _subject(question)
        if subject is None:
            return await handler(question)
        key, fields = subject
        began, outcome = context.meter.clock(), "cut_short"
        try:
            answer = await handler(question)
            outcome = _outcome(answer)
            return answer
        except Fault as fault:
            outcome = _SIGNALS.get(type(fault), fault.code)
            raise
        finally:
            log_step(context.name, name, key, outcome, context.meter.clock() - began, **fields)

    context.link.intercept(traced)


def _subject(question: object) -> tuple[str, dict[str, Any]] | None:
    """The request's key, and more fields. Dry runs are left out, as one explanation makes dozens."""
    if isinstance(question, calls.Attempt) and not question.order.dry_run:
        return question.order.spec.key, {"uid": question.order.uid}
    if isinstance(question, calls.Release):
        return question.key, {"uid": question.record.uid} if question.record else {}
    return None


def _outcome(answer: object) -> str:
    if isinstance(record := getattr(answer, "record", None), RequestRecord):
        return record.state
    return "placed" if isinstance(answer, calls.Granted) else "done"


Submit = Callable[[Call, RequestSpec, bool], Awaitable[tuple[int, View]]]


def counted(submit: Submit) -> Submit:
    async def counting(call: Call, spec: RequestSpec, dry_run: bool) -> tuple[int, View]:
        if dry_run:
            return await submit(call, spec, dry_run)
        context = call.replica.context
        meter = context.meter
        began = meter.clock()
        try:
            answer = status, view = await submit(call, spec, dry_run)
        except Fault as fault:
            meter.time("submit", seconds := meter.clock() - began)
            meter.count("refusal", fault.code)
            if requests_log.isEnabledFor(logging.INFO):
                log_step(context.name, "submit", spec.key, fault.code, seconds, detail=fault.detail)
            raise
        meter.time("submit", seconds := meter.clock() - began)
        if status == 201:
            meter.count("placement", "coordinator" if view["route"]["coordinated"] else "shard")
        else:
            meter.count("queued" if status == 202 else "repeat")
        if requests_log.isEnabledFor(logging.INFO):
            outcome = "repeat" if status == 200 else view["state"]
            log_step(context.name, "submit", spec.key, outcome, seconds, uid=view["uid"], **view["route"])
        return answer

    return counting
