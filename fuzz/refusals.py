"""What every parser owes to input that it does not take."""

from collections.abc import Callable

from ringyard.server.replies import problem_reply
from scheduler.model.errors import Invalid, TooLarge


def or_none(parse: Callable[..., object], *arguments: object) -> object:
    """A refusal must be one line that can be sent."""
    try:
        return parse(*arguments)
    except (Invalid, TooLarge) as refusal:
        assert problem_reply(refusal).status in (400, 413) and "\n" not in refusal.detail, refusal.detail
        return None
