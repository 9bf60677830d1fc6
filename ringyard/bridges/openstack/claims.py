"""When a claim by Nova's filter has ended. Nova tells nobody, so its server's allocation has to."""

from ringyard import Request
from ringyard.bridges.ledger import Ledger, key_of
from ringyard.bridges.openstack.planner import server_of

GRACE_SECONDS = 15.0
"""Nova writes the allocation right after weighing."""


class Claims:
    def __init__(self) -> None:
        self._due_by: dict[str | None, float] = {}

    def lapsed(self, ledger: Ledger, absent: list[Request], polled_at: float | None, now: float) -> list[Request]:
        """Those whose allocation has gone, or did not come in time. Only a poll can show that it did not."""
        missing = {key_of(request) for request in absent}
        self._due_by = {
            request.uid: self._due_by.get(request.uid, now + GRACE_SECONDS) if key in missing else 0.0
            for key, request in ledger.requests.items()
            if server_of(request, ledger)
        }
        return [request for request in absent if polled_at is not None and polled_at >= self._due_by[request.uid]]
