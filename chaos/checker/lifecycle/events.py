"""The event stream is the same at every replica, and tells of all that clients saw happen, once and in order."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from chaos.checker.evidence import Document, Violation, ViolationKind, target, violation
from chaos.checker.lifecycle.histories import Look, chain
from chaos.checker.placements import ObservedPlacement
from chaos.history import SECOND, Operation

_JOURNAL_SPAN = 240 * SECOND  # Of the five minutes that are promised.
_LIVE = "pending", "placed"


class _Told(NamedTuple):
    event: Document
    call: Operation

    @property
    def place(self) -> tuple[int, ...]:
        return _place(self.event["id"])


def _place(id: str) -> tuple[int, ...]:
    return tuple(map(int, id.split("-")))


def check(streams: Sequence[Operation], lives: Sequence[ObservedPlacement], *, to_the_end: bool) -> Iterator[Violation]:
    """The first stream was opened before any request was sent. `to_the_end` says that the last write was awaited."""
    following: dict[str, _Told] = {}
    for call in streams:
        if found := next(_link(call, following), None):
            yield found
            return
    told = [_Told(event, call) for call in streams for event in call.reply["events"]][:1]
    while told and told[-1].event["id"] in following:
        told.append(following[told[-1].event["id"]])
    for before, reset in itertools.pairwise(told):
        if reset.event["action"] == "reset":
            if reset.call.completed - before.call.invoked < _JOURNAL_SPAN:
                yield _broken("a reader that kept up was told that events were lost", before.call, reset.call)
            return
    if told:
        yield from itertools.islice(_check_requests(told, lives, to_the_end), 10)


def _broken(summary: str, *proof: Operation) -> Violation:
    return violation(ViolationKind.BROKEN_STREAM, summary, *proof)


def _link(call: Operation, following: dict[str, _Told]) -> Iterator[Violation]:
    last = target(call).query.get("after")
    for told in (_Told(event, call) for event in call.reply["events"]):
        if last and told.place <= _place(last):
            yield _broken(f"the event {told.event['id']} came after {last}", call)
        elif last and (known := following.setdefault(last, told)).event != told.event:
            yield _broken(f"two reads disagree on the event after {last}", known.call, call)
        last = told.event["id"]


def _check_requests(stream: list[_Told], lives: Sequence[ObservedPlacement], to_the_end: bool) -> Iterator[Violation]:
    by_id: dict[str, list[_Told]] = defaultdict(list)
    for told in stream:
        if told.event["kind"] == "request":
            by_id[told.event["name"]].append(told)
    holders: dict[str, list[ObservedPlacement]] = defaultdict(list)
    for life in sorted(lives, key=lambda each: each.start):
        holders[life.request["id"]].append(life)
    births: list[tuple[_Told, ObservedPlacement]] = []
    for id in {**by_id, **holders}:
        yield from _check_sense(id, by_id[id])
        if to_the_end:
            yield from _check_complete(id, by_id[id], holders[id], stream[-1])
            after = ("released", *(told.event["action"] for told in by_id[id]))
            born = [
                told for last, told in zip(after, by_id[id], strict=False) if last == "released" != told.event["action"]
            ]
            if len(born) == len(holders[id]):  # Otherwise some holder went unseen, and it is not known which.
                births += zip(born, holders[id], strict=True)
    yield from _check_order(births)


def _check_sense(id: str, events: list[_Told]) -> Iterator[Violation]:
    state, last = "released", None
    for told in events:
        action = told.event["action"]
        if action != "released" and (
            action == state or not (state in _LIVE or (state == "released" and action in _LIVE))
        ):
            yield _broken(f"the stream has {id} {action} when it was {state}", (last or told).call, told.call)
            return
        state, last = state if action == "changed" else action, told


def _check_complete(id: str, events: list[_Told], holders: list[ObservedPlacement], end: _Told) -> Iterator[Violation]:
    left = iter(events)
    for life in holders:
        looks = chain([Look(*sighting) for sighting in life.sightings])
        # On each new host a unit has a new `placed_at`, but it stays placed.
        runs = itertools.groupby(looks, lambda look: (look.state, "unit" in look.view or look.run))
        seen = [(state, next(same).call) for (state, _), same in runs]
        for action, call in [*seen, *([("released", life.ended_by)] if life.ended_by else ())]:
            if not any(told.event["action"] == action for told in left):
                yield _broken(f"the stream lacks that {id} was {action}", call, end.call)
                return


def _check_order(births: list[tuple[_Told, ObservedPlacement]]) -> Iterator[Violation]:
    latest: tuple[_Told, ObservedPlacement] | None = None
    for told, life in sorted(births, key=lambda birth: birth[0].place):
        if latest and life.sure_from < latest[1].start:
            summary = f"the stream has {life.request['id']} after {latest[1].request['id']}, which was sent later"
            yield _broken(summary, life.shown_by, latest[1].shown_by, told.call)
        if latest is None or life.start > latest[1].start:
            latest = told, life
