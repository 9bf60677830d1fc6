"""The handlers of history and accounting."""

import re
from datetime import UTC, datetime, timedelta

from aiohttp import web

from coordinator.history.messages import Coverage, Query
from coordinator.history.service import History
from coordinator.history.timeline import MICROSECONDS, Run, Timeline
from ringyard.api import history as history_api
from ringyard.api.replies import Amount, json_of
from ringyard.server.call import Call
from ringyard.server.replies import reply
from ringyard.server.route import RouteTable
from ringyard.server.views import View
from scheduler.model.amounts import from_thousandths, to_numbers, units_per_whole
from scheduler.model.errors import Invalid, NotFound
from scheduler.model.names import shown

ROUTES = RouteTable()

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_CURSOR = re.compile(r"([0-9]{1,18})-([!-~]{1,300})")


@ROUTES.serve(history_api.LIST_HISTORY)
async def list_history(call: Call) -> web.Response:
    history, query, (cursor, limit) = _history(call), _query(call), call.page
    match = _CURSOR.fullmatch(cursor or "")
    if cursor and not match:
        raise Invalid("cursor: use the `next` of an earlier page, unchanged")
    found, coverage = await history.page(query, (int(match[1]), match[2]) if match else None, limit + 1)
    items = [_request_view(each, call.caller.tenant) for each in found[:limit]]
    following = f"{found[limit - 1].since}-{found[limit - 1].uid}" if len(found) > limit else None
    return reply({"items": items, "next": following, "coverage": _coverage_view(coverage)})


@ROUTES.serve(history_api.LIST_ACCOUNTS)
async def list_accounts(call: Call) -> web.Response:
    history, query, (cursor, limit) = _history(call), _query(call), call.page
    held, coverage = await history.accounts(query)
    tenants = sorted(tenant for tenant in held if tenant > (cursor or ""))
    items = [
        json_of(history_api.Account)(tenant=tenant, seconds=_amount_seconds(held[tenant])) for tenant in tenants[:limit]
    ]
    following = tenants[limit - 1] if len(tenants) > limit else None
    return reply({"items": items, "next": following, "coverage": _coverage_view(coverage)})


def _history(call: Call) -> History:
    if call.replica.history is None:
        raise NotFound(
            "this replica keeps no history; start every replica with --history postgresql://USER@HOST/DATABASE, "
            "or with --history sqlite:///FILE if they share a machine"
        )
    return call.replica.history


def _query(call: Call) -> Query:
    span = {name: _parse_time(text, name) for name in ("since", "until") if (text := call.http.query.get(name))}
    if len(span) == 2 and span["until"] < span["since"]:
        raise Invalid("until: the span ends before it starts")
    return Query(call.option("tenant"), call.option("id"), call.option("host"), **span)


def _parse_time(text: str, field: str) -> int:
    try:
        return (datetime.fromisoformat(text) - _EPOCH) // timedelta(microseconds=1)
    except (ValueError, TypeError):  # A time without a zone cannot be subtracted from one that has one.
        raise Invalid(
            f"{field}: {shown(text)} is not a time with a zone, such as 2027-01-05T02:00:00Z; in a URL, a + is %2B"
        ) from None


def _time(microseconds: int) -> datetime:
    return _EPOCH + timedelta(microseconds=microseconds)


def _amount_seconds(held: dict[str, float]) -> dict[str, Amount]:
    """To a thousandth, and bytes to a whole one."""
    return {
        resource: round(units) if units_per_whole(resource) == 1 else from_thousandths(round(units))
        for resource, units in sorted(held.items())
    }


def _request_view(timeline: Timeline, only_tenant: str | None) -> View:
    return {
        "id": timeline.id,
        "tenant": timeline.tenant,
        "uid": timeline.uid,
        "submitted_by": timeline.submitted_by or None,
        "submitted_at": _time(timeline.submitted_at),
        "ended_at": _time(timeline.since),
        "outcome": timeline.state,
        "cause": timeline.cause,
        "waited": {code: round(each / MICROSECONDS, 3) for code, each in timeline.waited.items()},
        "runs": [_run_view(run, only_tenant) for run in timeline.runs],
        "incomplete": timeline.incomplete,
    }


def _run_view(run: Run, only_tenant: str | None) -> View:
    tenant, _, id = run.evicted_by.partition("+")
    evictor = {"tenant": tenant, "id": id} if only_tenant in (None, tenant) else {"tenant": None, "id": None}
    return {
        "placed_at": _time(run.placed_at),
        "ended_at": _time(run.ended_at),
        "hosts": run.hosts,
        "resources": to_numbers(run.resources),
        "cause": run.cause,
        "evicted_by": evictor if run.evicted_by else None,
    }


def _coverage_view(coverage: Coverage) -> View:
    gaps = [
        json_of(history_api.HistoryGap)(
            since=_time(gap.since), until=None if gap.until is None else _time(gap.until), cause=gap.cause
        )
        for gap in coverage.gaps
    ]
    return {"recorded_until": _time(coverage.progress.recorded_until) if coverage.progress else None, "gaps": gaps}
