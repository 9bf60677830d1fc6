"""The refusals that users see, and the signals that pass between shards."""

from ring.errors import Fault


class Invalid(Fault):
    code = "invalid"


class TooLarge(Fault):
    code = "too_large"


class NotFound(Fault):
    code = "not_found"


class InUse(Fault):
    code = "in_use"


class IdConflict(Fault):
    code = "id_conflict"


class GroupConflict(Fault):
    code = "group_conflict"


class Busy(Fault):
    code = "busy"


class Refusal(Fault):
    """A valid request that was not placed. Its facts include `reasons`."""


class NeverFits(Refusal):
    code = "never_fits"


class NoRoom(Refusal):
    code = "no_room"


class Undecided(Refusal):
    code = "undecided"


class OverQuota(Refusal):
    code = "quota"


class GateClosed(Refusal):
    code = "gate_closed"


class PolicyFailed(Refusal):
    code = "policy_failed"


class PlacementFailed(Refusal):
    """A pending reason: the work on this one request failed. It holds no other up, and is tried again."""

    code = "internal"

    @classmethod
    def of_a_bug(cls) -> "PlacementFailed":
        return cls("the scheduler failed on this request; `ringyard doctor` shows the error", reasons={})


class Unreadable(Fault):
    """A stored record cannot be decoded."""


class NotPlaced(Fault):
    """The call is for a placed request, and this one is pending or has ended."""

    code = "not_placed"


class Changed(Fault):
    """The call was made on a condition that no longer holds; nothing was written."""

    code = "changed"


class OtherLedger(Fault):
    """The call was meant for another ledger, or for this one before a restore; nothing was done."""

    code = "other_ledger"


class WorkerSilent(Fault):
    code = "worker_silent"


class NoFit(Fault):
    """This attempt found no room. It proves nothing about the cluster."""


class Conflicted(Fault):
    """A record changed since it was read; nothing was written."""


class NeedsCoordinator(Fault):
    """The rules, as they now are, let no shard decide this request alone. Nothing was written."""
