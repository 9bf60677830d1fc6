"""A replica's answers to questions about the hosts that it owns."""

from functools import partial

from msgspec import Struct

from coordinator.context import Context
from coordinator.explain.room import HostVerdict, ShardRoom, host_verdict, shard_room
from coordinator.policy.evaluator import HostEvaluator
from ring.link import Method
from scheduler.model.requests import RequestSpec
from scheduler.placement.constraints import ConstraintMasks, PlacementContext
from scheduler.shard.draft import Draft


class HostQuestion(Struct, frozen=True):
    epoch: int
    spec: RequestSpec
    placement_context: PlacementContext
    host: str = ""


STEPS_AT_ONCE = 2
"""The dry runs and counts of room that one replica runs for plans, explanations and capacity."""

ROOM = Method("explain_room", HostQuestion, ShardRoom)
HOST_VERDICT = Method("explain_host", HostQuestion, HostVerdict)


def serve(context: Context, judge: HostEvaluator) -> None:
    """Answer this package's calls on the link. Each is a fenced read that waits for room in flight."""
    shard = context.shard

    def setting(draft: Draft, question: HostQuestion) -> ConstraintMasks:
        policy_mask = judge.policy_mask(question.spec, question.placement_context.policy_result)
        return ConstraintMasks(draft.table, question.spec, question.placement_context, policy_mask=policy_mask)

    def on_host(question: HostQuestion, draft: Draft) -> HostVerdict:
        steps = {step.cause: step for step in question.placement_context.policy_result.steps}
        return host_verdict(
            setting(draft, question),
            question.host,
            lambda cause: judge.why_not(question.spec, steps[cause], question.host),
        )

    async def room(question: HostQuestion) -> ShardRoom:
        await shard.slice.holds.wait_for_present(only_freeing=False)
        return await shard.submit(lambda draft: shard_room(setting(draft, question)), question.epoch)

    async def verdict(question: HostQuestion) -> HostVerdict:
        await shard.slice.holds.wait_for_present(only_freeing=False)
        return await shard.submit(partial(on_host, question), question.epoch)

    context.link.serve(ROOM, room)
    context.link.serve(HOST_VERDICT, verdict)
