"""The client's calls for heartbeats, moves, drain and defrag."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ringyard.client.core import AsyncCore
from ringyard.client.move_replies import MovePlan, MoveStep
from ringyard.client.replies import Move, Request, read_reply
from ringyard.client.threads import BlockingCore, blocking
from ringyard.client.transport import Query


class AsyncMoveCalls(AsyncCore):
    async def heartbeat(self, name: str, /, *, grace: float | str | None = None) -> None:
        """Say that a host is alive. The first call opts it in: it is then `lost` after a `grace` of silence."""
        (await self._transport.call("POST", "hosts", name, "heartbeat", body=_given(grace=grace))).unwrap()

    async def stop_heartbeats(self, name: str, /) -> None:
        """Opt a host out, so that its silence means nothing. A lost host is back."""
        (await self._transport.call("DELETE", "hosts", name, "heartbeat")).unwrap()

    async def move(
        self,
        request: Request | MoveStep | str,
        /,
        *,
        source: str | None = None,
        target: str | None = None,
        instances: Iterable[tuple[str, int]] | None = None,
        tenant: str | None = None,
    ) -> Request:
        """Claim targets, and keep the sources until `confirm_move`. Raises `Refused`.

        It moves a plan's step; or the `instances`, each a member and an index; or all on `source`; or all.
        Without a `target`, the best other hosts are chosen.
        """
        hosts = _given(source=source, target=target)
        query = {"tenant": tenant} if isinstance(request, str) else _holder(request)
        if isinstance(request, MoveStep):
            if hosts or instances is not None:
                raise ValueError("a plan's step names its instances and hosts itself")
            body = _listed(request.moves)
            query["despite_reservation"] = "true" if request.despite_reservation else None
            query["keep_wishes"] = "true" if request.keep_wishes else None
        elif instances is None:
            body = hosts
        else:
            body = {"moves": [{"member": member, "index": index, **hosts} for member, index in instances]}
        return await self._about_move(request if isinstance(request, str) else request.id, query, body)

    async def confirm_move(self, request: Request, /) -> Request:
        """Give back the sources of the move that `request` shows. A repeat is harmless."""
        return await self._about_move(request.id, _holder(request), _listed(request.moves), "confirm")

    async def abort_move(self, request: Request, /) -> Request:
        """Give back the targets of the move that `request` shows. A repeat is harmless."""
        return await self._about_move(request.id, _holder(request), _listed(request.moves), "abort")

    async def drain(self, name: str, /, *, dry_run: bool = False, budget: float | None = None) -> MovePlan:
        """Close a host to new work, unless in a `dry_run`, and plan the moves that empty it. Nothing moves yet."""
        query = {"dry_run": "true" if dry_run else None, "budget": _text(budget)}
        return read_reply(MovePlan, (await self._transport.call("POST", "hosts", name, "drain", query=query)).unwrap())

    async def defrag(
        self,
        *,
        hosts: int | None = None,
        where: Mapping[str, str | Sequence[str]] | str | None = None,
        admit: Mapping[str, Any] | str | None = None,
        tenant: str | None = None,
        max_moves: int | None = None,
        worsen_wishes: bool = False,
        restart_jobs: bool = False,
        budget: float | None = None,
    ) -> MovePlan:
        """Plan few moves that free `hosts`, or that `admit` a request or a pending id. It changes nothing."""
        body = _given(
            hosts=hosts,
            where=where,
            admit=admit,
            max_moves=max_moves,
            worsen_wishes=worsen_wishes or None,
            restart_jobs=restart_jobs or None,
        )
        return await self._fetch(
            MovePlan, "POST", "defrag", query={"tenant": tenant, "budget": _text(budget)}, body=body
        )

    async def _about_move(self, id: str, query: Query, body: object, *stage: str) -> Request:
        answer = await self._transport.call("POST", "requests", id, "move", *stage, query=query, body=body)
        return read_reply(Request, answer.unwrap())


class MoveCalls(BlockingCore):
    heartbeat = blocking(AsyncMoveCalls.heartbeat)
    stop_heartbeats = blocking(AsyncMoveCalls.stop_heartbeats)
    move = blocking(AsyncMoveCalls.move)
    confirm_move = blocking(AsyncMoveCalls.confirm_move)
    abort_move = blocking(AsyncMoveCalls.abort_move)
    drain = blocking(AsyncMoveCalls.drain)
    defrag = blocking(AsyncMoveCalls.defrag)


def _given(**fields: object) -> dict[str, object]:
    return {name: value for name, value in fields.items() if value is not None}


def _holder(request: Request | MoveStep) -> dict[str, str | None]:
    return {"tenant": request.tenant, "uid": request.uid}


def _text(seconds: float | None) -> str | None:
    return None if seconds is None else f"{seconds:f}s"


def _listed(moves: Sequence[Move]) -> dict[str, object]:
    if not moves:
        raise ValueError("this request shows no move; pass the one that `move` returned")
    return {"moves": [{"member": m.member, "index": m.index, "source": m.source, "target": m.target} for m in moves]}
