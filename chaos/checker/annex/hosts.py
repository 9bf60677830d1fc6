"""A host that kept sending heartbeats to every replica is never lost, whatever became of the scheduler."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

from chaos.checker.evidence import is_heartbeat, is_stream, target
from chaos.checker.verdict import Kind, Violation, violation
from chaos.history import SECOND, Operation

_PROBATION = 660 * SECOND  # The longest that a host stays lost after a silence, and a minute.


def check(operations: Sequence[Operation]) -> Iterator[Violation]:
    beats: dict[str, list[Operation]] = defaultdict(list)
    for beat in sorted(filter(is_heartbeat, operations), key=lambda each: each.invoked):
        beats[target(beat).name].append(beat)
    for host, sent in beats.items():
        # Half a grace is left for a heartbeat's way, and for the ticks in which its owner counts time.
        longest = sent[0].body["grace"] * SECOND / 2
        times = [*(each.invoked for each in sent), float("inf")]
        silences = [(one + longest, other) for one, other in itertools.pairwise(times) if other - one > longest]
        for sign in _signs_of_loss(host, operations):
            if not any(start < sign.completed and sign.invoked < end + _PROBATION for start, end in silences):
                last = [each for each in sent if each.invoked < sign.invoked][-1:]
                summary = f"{host} was taken for lost, though its heartbeats never stopped"
                yield violation(Kind.WRONGLY_LOST_HOST, summary, *last, sign)
                break


def _signs_of_loss(host: str, operations: Sequence[Operation]) -> Iterator[Operation]:
    """Its next heartbeat brings it back before most reads, but the event stream tells of every change."""
    edited = any(target(each).name == host and target(each).action in ("drain", "uncordon") for each in operations)
    for read in (each for each in operations if each.method == "GET" and each.status == 200):
        if is_stream(read):
            if not edited and any((each["kind"], each.get("name")) == ("host", host) for each in read.reply["events"]):
                yield read
        elif target(read).collection in ("hosts", "state"):
            views = read.reply.get("items") or read.reply.get("hosts", ())
            if any((view["name"], view["state"]) == (host, "lost") for view in views):
                yield read
