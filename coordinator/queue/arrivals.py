"""Requests that were just refused, and whose callers are still on the line."""

import asyncio
from dataclasses import dataclass

from msgspec import structs

from coordinator.calls import Attempt
from coordinator.queue.cohorts import Cohort
from scheduler.errors import Refusal
from scheduler.requests import PENDING, RequestRecord
from scheduler.screening import Screening


@dataclass(eq=False)
class Arrival:
    attempt: Attempt
    screened: Screening | Refusal
    answer: asyncio.Future[RequestRecord]

    @property
    def record(self) -> RequestRecord:
        return structs.replace(self.attempt.order.record(()), state=PENDING)

    @property
    def waits(self) -> bool:
        return bool(self.attempt.order.spec.wait) and not self.attempt.order.dry_run

    def alone(self) -> Cohort:
        assert isinstance(self.screened, Screening)
        return Cohort(self.attempt.order.spec, patient=False, waiters=[self.record], screening=self.screened)

    def settle(self, result: RequestRecord | Exception) -> None:
        if self.answer.done():
            return
        if isinstance(result, Exception):
            self.answer.set_exception(result)
        else:
            self.answer.set_result(result)
