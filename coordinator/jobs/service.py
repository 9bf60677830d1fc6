"""Jobs that workers run, and units. Any replica takes the calls, and the coordinator answers them."""

from typing import TypeVar

from coordinator.backup.identity import Identities
from coordinator.commit.applier import Applier
from coordinator.context import CALL_SECONDS, Context
from coordinator.jobs import calls
from coordinator.jobs.board import LOG_SECONDS, Board
from coordinator.jobs.progress import job_key
from coordinator.jobs.recovery import Recovery
from coordinator.jobs.reports import Reports
from coordinator.jobs.steward import Steward
from coordinator.lifecycle import Lifecycle
from coordinator.office.service import Office
from coordinator.policy.chain import Chain
from ring.link import Method
from scheduler.jobs import RUNNING
from scheduler.requests import Member, RequestRecord

Q = TypeVar("Q")
A = TypeVar("A")


class Jobs:
    def __init__(
        self,
        context: Context,
        office: Office,
        lifecycle: Lifecycle,
        applier: Applier,
        chain: Chain,
        identities: Identities,
    ) -> None:
        self._context = context
        self._steward = Steward(context, office, applier, chain)
        Board(context, office, identities)
        Recovery(context, office, applier, identities)
        Reports(context, lifecycle)

    async def run(self) -> None:
        await self._steward.run()

    async def pull(self, host: str, after: str, seconds: float) -> calls.Work:
        """A host's work, as soon as its version is not `after`, or else after `seconds`."""
        return await self._ask(calls.PULL, calls.Pull(host, after, seconds), seconds)

    async def report(self, report: calls.Report) -> Member:
        """Returns the job's member."""
        return (await self._ask(calls.REPORT, report)).member

    async def recover(self, recalled: calls.Recalled) -> calls.Recovered:
        return await self._ask(calls.RECOVER, recalled)

    async def read_log(self, record: RequestRecord, member: int, index: int, offset: int) -> calls.LogPage:
        status = next((each for each in record.jobs if (each.member, each.index) == (member, index)), None)
        if status is None:
            return calls.LogPage("", offset, offset, ended=bool(record.ended_at))
        question = calls.LogQuestion(status.host, job_key(record, member, index, status.host), offset)
        page = await self._ask(calls.READ_LOG, question, LOG_SECONDS)
        # A reader who is told of the end finds the exit status in the request.
        ended = page.ended and (status.state != RUNNING or bool(record.ended_at))
        return calls.LogPage(page.text, page.offset, page.next, ended)

    async def answer_log(self, answer: calls.LogAnswer) -> None:
        await self._ask(calls.ANSWER_LOG, answer)

    async def _ask(self, method: Method[Q, A], question: Q, seconds: float = 0.0) -> A:
        link = self._context.link
        return await self._context.persist(
            lambda ring: link.call(ring.coordinator, method, question), CALL_SECONDS + seconds
        )
