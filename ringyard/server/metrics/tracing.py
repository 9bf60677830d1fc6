"""Log the calls between replicas that concern one request. Unless that is asked for, nothing here is installed."""

from collections.abc import Awaitable, Callable
from typing import Any

from coordinator import calls
from coordinator.context import Context
from ring.errors import Fault
from ringyard.server.metrics.logs import log_step
from scheduler.errors import Conflicted, NeedsCoordinator, NoFit
from scheduler.requests import RequestRecord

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
