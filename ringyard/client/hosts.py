"""The client's calls about hosts and pools: describing them, moving instances between them, and their jobs."""

from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from typing import Any

from ringyard.api import hosts as hosts_api
from ringyard.api import jobs as jobs_api
from ringyard.api import moves as moves_api
from ringyard.api.hosts import Host, Pool
from ringyard.api.jobs import Job, LogPage, LogRead, Recovered, Work
from ringyard.api.moves import Misplaced, MovePlan, MoveStep
from ringyard.api.requests import Move, Request
from ringyard.client import wire
from ringyard.client.core import AsyncCore, read_reply, seconds_text


class HostCalls(AsyncCore):
    async def put_hosts(
        self, hosts: Iterable[Mapping[str, Any]], /, *, on_progress: Callable[[int], object] | None = None
    ) -> None:
        """Create hosts, or describe them anew.

        They go in calls of up to 5,000, and an invalid host refuses only its own call and those after it.
        `on_progress` is given the number of hosts that each call stored.
        """
        for chunk in wire.host_chunks(hosts):
            await self._send(hosts_api.PUT_HOSTS, body={"hosts": chunk})
            if on_progress:
                on_progress(len(chunk))

    async def put_host(self, name: str, host: Mapping[str, Any], /, *, if_revision: str | None = None) -> None:
        """Create one host, or describe it anew.

        With `if_revision`, only if that is still its `revision`; "none" stands for a host that does not exist.
        Otherwise the error's code is `changed`.
        """
        await self._send(hosts_api.PUT_HOST, name, query={"if_revision": if_revision}, body=host)

    async def get_host(self, name: str, /) -> Host:
        """One host."""
        return await self._fetch(hosts_api.GET_HOST, name)

    def list_hosts(self, *, selector: str | None = None, state: str | None = None) -> AsyncIterator[Host]:
        """The hosts, in no particular order. `selector` is text such as `zone in (a,b),!spot`."""
        return self._list(hosts_api.LIST_HOSTS, Host, selector=selector, state=state)

    async def delete_host(self, name: str, /) -> None:
        """Remove a host that has no instances."""
        await self._delete(hosts_api.DELETE_HOST, name)

    async def label_host(self, name: str, labels: Mapping[str, str | None], /) -> Host:
        """Set these labels, and remove those given as None. The others stay."""
        return await self._change(hosts_api.LABEL_HOST, name, body={"labels": dict(labels)})

    async def cordon(self, name: str, /, *, reason: str | None = None, gpus: Sequence[int] | None = None) -> None:
        """Place nothing more on a host, or only on these of its `gpus`. Its instances stay."""
        await self._send(hosts_api.CORDON, name, body=_given(reason=reason, gpus=gpus) or None)

    async def uncordon(self, name: str, /, *, gpus: Sequence[int] | None = None) -> None:
        """Let a cordoned host take work again, or else these of its `gpus`."""
        await self._send(hosts_api.UNCORDON, name, body=_given(gpus=gpus) or None)

    async def heartbeat(self, name: str, /, *, grace: float | str | None = None) -> None:
        """Say that a host is alive. The first call opts it in: it is then `lost` after a `grace` of silence."""
        await self._send(hosts_api.SEND_HEARTBEAT, name, body=_given(grace=grace))

    async def stop_heartbeats(self, name: str, /) -> None:
        """Opt a host out, so that its silence means nothing. A lost host is back."""
        await self._send(hosts_api.STOP_HEARTBEATS, name)

    async def put_pool(self, name: str, pool: Mapping[str, Any], /) -> None:
        """Create a pool, or describe it anew."""
        await self._send(hosts_api.PUT_POOL, name, body=pool)

    async def get_pool(self, name: str, /) -> Pool:
        """One pool."""
        return await self._fetch(hosts_api.GET_POOL, name)

    def list_pools(self) -> AsyncIterator[Pool]:
        """Every pool, in no particular order."""
        return self._list(hosts_api.LIST_POOLS, Pool)

    async def delete_pool(self, name: str, /) -> None:
        """Remove a pool that no instance draws on."""
        await self._delete(hosts_api.DELETE_POOL, name)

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
            if group := request.group:
                others = [{"id": each.id, "uid": each.uid, **_listed(each.moves)} for each in group.requests]
                body["group"] = {"name": group.name, "requests": others}
            query["despite_reservation"] = "true" if request.despite_reservation else None
            query["keep_wishes"] = "true" if request.keep_wishes else None
        elif instances is None:
            body = hosts
        else:
            body = {"moves": [{"member": member, "index": index, **hosts} for member, index in instances]}
        return await self._change(
            moves_api.MOVE, request if isinstance(request, str) else request.id, query=query, body=body
        )

    async def confirm_move(self, request: Request, /) -> Request:
        """Give back the sources of the move that `request` shows. A repeat is harmless."""
        return await self._change(
            moves_api.CONFIRM_MOVE, request.id, query=_holder(request), body=_listed(request.moves)
        )

    async def abort_move(self, request: Request, /) -> Request:
        """Give back the targets of the move that `request` shows. A repeat is harmless."""
        return await self._change(moves_api.ABORT_MOVE, request.id, query=_holder(request), body=_listed(request.moves))

    async def drain(
        self,
        name: str | None = None,
        /,
        *,
        where: Mapping[str, str | Sequence[str]] | str | None = None,
        reason: str | None = None,
        dry_run: bool = False,
        budget: float | None = None,
    ) -> MovePlan:
        """Close a host, or all that pass `where`, unless in a `dry_run`, and plan the moves that empty them.

        Nothing moves yet.
        """
        if (name is None) == (where is None):
            raise ValueError("give either a host's name, or `where`")
        query = {"dry_run": "true" if dry_run else None, "budget": seconds_text(budget)}
        if name is None:
            return await self._change(moves_api.DRAIN_HOSTS, query=query, body=_given(where=where, reason=reason))
        return await self._change(moves_api.DRAIN, name, query=query, body=_given(reason=reason) or None)

    async def defrag(
        self,
        *,
        hosts: int | None = None,
        where: Mapping[str, str | Sequence[str]] | str | None = None,
        admit: Mapping[str, Any] | str | None = None,
        tenant: str | None = None,
        restore: bool = False,
        max_moves: int | None = None,
        worsen_wishes: bool = False,
        restart_jobs: bool = False,
        budget: float | None = None,
    ) -> MovePlan:
        """Plan few moves that free `hosts`, `admit` a request or a pending id, or `restore` rules and wishes.

        It changes nothing.
        """
        body = _given(
            hosts=hosts,
            where=where,
            admit=admit,
            restore=restore or None,
            max_moves=max_moves,
            worsen_wishes=worsen_wishes or None,
            restart_jobs=restart_jobs or None,
        )
        return await self._fetch(moves_api.DEFRAG, query={"tenant": tenant, "budget": seconds_text(budget)}, body=body)

    async def misplaced(self, *, tenant: str | None = None, budget: float | None = None) -> Misplaced:
        """The rules that placed requests break, and the wishes that they miss."""
        return await self._fetch(moves_api.MISPLACED, query={"tenant": tenant, "budget": seconds_text(budget)})

    async def read_log(
        self,
        request: Request | str,
        /,
        *,
        member: str | None = None,
        index: int = 0,
        attempt: int | None = None,
        offset: int = 0,
        tenant: str | None = None,
    ) -> LogPage:
        """A page of one job's output, from a byte offset, also after a release."""
        id, tenant = (request, tenant) if isinstance(request, str) else (request.id, request.tenant)
        query = {"tenant": tenant, "member": member, "index": index, "attempt": attempt, "offset": offset}
        return await self._fetch(jobs_api.READ_LOG, id, query=query)

    async def pull_jobs(self, host: str, /, *, after: str | None = None, wait: float = 0) -> Work:
        """A host's work. While its version is `after`, the answer is held back for up to `wait` seconds."""
        query = {"after": after, "wait": f"{wait:f}s"}
        answer = await self._answer(jobs_api.PULL_JOBS, host, query=query, held_seconds=wait)
        return read_reply(Work, answer.unwrap())

    async def report_job(
        self,
        host: str,
        job: Job,
        /,
        *,
        attempt: str,
        state: str = "running",
        exit_status: int | None = None,
        detail: str = "",
        samples: Sequence[Mapping[str, Any]] = (),
    ) -> None:
        """Claim a job before starting it, or say that it has `succeeded` or `failed`, which frees its room."""
        body = {"tenant": job.tenant, "request": job.request, "attempt": attempt, "state": state}
        outcome = {"exit_status": exit_status, "detail": detail, "samples": samples}
        await self._send(jobs_api.REPORT_JOB, host, job.key, body=body | outcome)

    async def recover_job(
        self,
        host: str,
        job: Job,
        /,
        *,
        receipt: str,
        attempt: str,
        state: str = "running",
        exit_status: int | None = None,
        detail: str = "",
    ) -> Recovered:
        """Tell a restored ledger of a job from before the restore. Its `state` may also be `stopped`."""
        body = {"receipt": receipt, "attempt": attempt, "state": state, "exit_status": exit_status, "detail": detail}
        return await self._change(jobs_api.RECOVER_JOB, host, job.key, body=body)

    async def send_log(
        self,
        host: str,
        read: LogRead,
        /,
        *,
        text: str,
        offset: int,
        next: int,
        ended: bool,
        started_at: float | None = None,
    ) -> None:
        """Answer one of the `log_reads` in a host's work."""
        body = {"text": text, "offset": offset, "next": next, "ended": ended} | _given(started_at=started_at)
        await self._send(jobs_api.SEND_LOG, host, read.id, body=body)


def _given(**fields: object) -> dict[str, object]:
    return {name: value for name, value in fields.items() if value is not None}


def _holder(request: Request | MoveStep) -> dict[str, str | None]:
    return {"tenant": request.tenant, "uid": request.uid}


def _listed(moves: Sequence[Move]) -> dict[str, object]:
    if not moves:
        raise ValueError("this request shows no move; pass the one that `move` returned")
    return {"moves": [{"member": m.member, "index": m.index, "source": m.source, "target": m.target} for m in moves]}
