"""The client's calls about history and accounting."""

from collections.abc import AsyncIterator
from datetime import datetime

from ringyard.api import history as history_api
from ringyard.api.history import Account, HistoryCoverage, PastRequest
from ringyard.client.core import AsyncCore


class HistoryCalls(AsyncCore):
    def list_history(
        self,
        *,
        tenant: str | None = None,
        id: str | None = None,
        host: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
    ) -> AsyncIterator[PastRequest]:
        """The requests that ended or were released in a span, newest first. Times need a zone."""
        return self._list(history_api.LIST_HISTORY, PastRequest, tenant=tenant, id=id, host=host, **_span(since, until))

    def list_accounts(
        self, *, tenant: str | None = None, since: datetime | None = None, until: datetime | None = None
    ) -> AsyncIterator[Account]:
        """What each tenant held in a span, running work included."""
        return self._list(history_api.LIST_ACCOUNTS, Account, tenant=tenant, **_span(since, until))

    async def get_history_coverage(
        self, *, since: datetime | None = None, until: datetime | None = None
    ) -> HistoryCoverage:
        """How far the history has been recorded, and its gaps in a span."""
        return (await self._fetch(history_api.LIST_HISTORY, query={**_span(since, until), "limit": 1})).coverage


def _span(since: datetime | None, until: datetime | None) -> dict[str, str | None]:
    return {"since": since.isoformat() if since else None, "until": until.isoformat() if until else None}
