"""Turn any failure into one line and an exit status."""

from enum import IntEnum

import typer

from ring.errors import Fault
from ringyard import ApiError, RingyardError, Unavailable
from ringyard.client.transport import CLUSTER_BUSY, UNTRUSTED
from scheduler.model.errors import Invalid, TooLarge


class ExitStatus(IntEnum):
    FAILED = 1
    BAD_INPUT = 2
    UNREACHABLE = 3


def explain(error: Exception) -> tuple[str, int]:
    match error:
        case Invalid() | TooLarge():
            return error.detail, ExitStatus.BAD_INPUT
        case Fault():
            return error.detail, ExitStatus.FAILED
        case ApiError():
            return str(error), ExitStatus.BAD_INPUT if error.code in (
                Invalid.code,
                TooLarge.code,
            ) else ExitStatus.FAILED
        case Unavailable():
            return f"{error.detail}; {_remedy(error)}", ExitStatus.UNREACHABLE
        case RingyardError():
            return str(error), ExitStatus.FAILED
        case typer.TyperException():
            return _usage(error), error.exit_code
        case OSError():
            return str(error), ExitStatus.FAILED
    return f"unexpected {type(error).__name__}: {error} (set RINGYARD_DEBUG=1 for a traceback)", ExitStatus.FAILED


def _remedy(error: Unavailable) -> str:
    if not error.outcome_unknown and error.detail.startswith(CLUSTER_BUSY):
        return "try again later, or give a longer --timeout"
    if not error.outcome_unknown and UNTRUSTED in error.detail:
        return "check RINGYARD_CA, and that the certificate names the URL's host"
    if not error.outcome_unknown:
        return "check --url or RINGYARD_URL, or start a cluster with `ringyard up`"
    if error.request_ids:
        return (
            f"the request may still be placed: submit it again with the id {error.request_ids[0]}, or release that id"
        )
    return "the change may or may not have been made, and is safe to repeat"


def _usage(error: typer.TyperException) -> str:
    context = getattr(error, "ctx", None)
    message = " ".join(error.format_message().split())
    return f"{message} (see `{context.command_path} --help`)" if context else message
