"""What the client raises."""

from collections.abc import Mapping
from typing import Any

from ringyard.api.replies import REFUSALS, RingyardError


class ApiError(RingyardError):
    """The cluster answered with an error. `code` is stable, and may be one that this client does not know."""

    def __init__(self, status: int, raw: Mapping[str, Any]) -> None:
        super().__init__(status, raw)
        self.status = status
        self.raw = raw
        self.code = str(raw.get("code", "unknown"))
        self.detail = str(raw.get("detail", f"HTTP status {status}"))

    def __str__(self) -> str:
        return f"{self.code}: {self.detail}"


class Refused(ApiError):
    """A valid request was not placed, and holds nothing."""

    @property
    def reasons(self) -> Mapping[str, int]:
        """How many hosts each cause ruled out."""
        return self.raw.get("reasons") or {}


class Unavailable(RingyardError):
    """No replica gave an answer in time.

    If `outcome_unknown`, the call may have taken effect, or may still. `request_ids` names the requests that
    were being submitted: submit them again with these ids, or release them.
    """

    def __init__(self, detail: str, outcome_unknown: bool = False, request_ids: tuple[str, ...] = ()) -> None:
        super().__init__(detail)
        self.detail = detail
        self.outcome_unknown = outcome_unknown
        self.request_ids = request_ids


def error_from(status: int, problem: Mapping[str, Any]) -> ApiError:
    # `reasons` marks a refusal whose code is newer than this client.
    is_refusal = status == 409 and (str(problem.get("code")) in REFUSALS or "reasons" in problem)
    return (Refused if is_refusal else ApiError)(status, problem)
