"""A replica's answers to questions about the hosts that it owns."""

from functools import partial

from msgspec import Struct

from coordinator.context import Context
from coordinator.explain.host_verdicts import HostVerdict, host_verdict
from coordinator.explain.room import ShardRoom, shard_room
from coordinator.policy.judge import Judge
from ring.link import Method
from scheduler.draft import Draft
from scheduler.needs import Setting, Surroundings
from scheduler.requests import RequestSpec


class Question(Struct, frozen=True):
    epoch: int
    spec: RequestSpec
    around: Surroundings
    host: str = ""


ROOM = Method("explain_room", Question, ShardRoom)
HOST_VERDICT = Method("explain_host", Question, HostVerdict)


def serve(context: Context, judge: Judge) -> None:
    """Answer this package's calls on the link. Each is a fenced read that waits for room in flight."""
    shard = context.shard

    def setting(draft: Draft, question: Question) -> Setting:
        sieve = judge.sieve(question.spec, question.around.screening)
        return Setting(draft.table, question.spec, question.around, sieve=sieve)

    def on_host(question: Question, draft: Draft) -> HostVerdict:
        steps = {step.cause: step for step in question.around.screening.steps}
        return host_verdict(
            setting(draft, question),
            question.host,
            lambda cause: judge.why_not(question.spec, steps[cause], question.host),
        )

    async def room(question: Question) -> ShardRoom:
        await shard.slice.holds.wait_for_present(only_freeing=False)
        return await shard.submit(lambda draft: shard_room(setting(draft, question)), question.epoch)

    async def verdict(question: Question) -> HostVerdict:
        await shard.slice.holds.wait_for_present(only_freeing=False)
        return await shard.submit(partial(on_host, question), question.epoch)

    context.link.serve(ROOM, room)
    context.link.serve(HOST_VERDICT, verdict)
