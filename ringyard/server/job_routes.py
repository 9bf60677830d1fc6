"""The handlers by which a worker takes and reports its host's jobs, and by which their logs are read."""

import asyncio
import contextlib
from collections.abc import Coroutine
from functools import partial
from typing import Any

import msgspec
from aiohttp import web

from coordinator import job_calls
from coordinator.jobs.progress import hosts_by_index, job_instances
from ring.errors import Unavailable
from ringyard.api import jobs as jobs_api
from ringyard.api.jobs import JobRecoveryBody, JobReportBody, LogBody
from ringyard.api.profiles import ReportBody
from ringyard.server.call import Call
from ringyard.server.config_routes import parse_report
from ringyard.server.replies import reply
from ringyard.server.route import RouteTable
from ringyard.server.views import View
from scheduler.model import jobs
from scheduler.model.amounts import parse_duration, to_numbers
from scheduler.model.errors import Invalid, NotFound, TooLarge
from scheduler.model.hosts import CORDONED, READY
from scheduler.model.names import check_name, shown
from scheduler.model.requests import RequestRecord, request_key
from scheduler.model.restarts import restart_of

ROUTES = RouteTable()

_LONGEST_WAIT_SECONDS = 50.0
_LOG_WEIGHT = 10
_REASON_CHARS = 300


@ROUTES.serve(jobs_api.PULL_JOBS)
async def pull(call: Call) -> web.Response:
    seconds = min(parse_duration(call.http.query.get("wait", "0"), "wait"), _LONGEST_WAIT_SECONDS)
    host, after = call.name("name"), call.option("after") or ""
    pulling = call.replica.jobs.pull(host, after, seconds)
    work = await (_as_listener(call, pulling) if after and seconds else pulling)
    views = [_job_view(assignment, instance) for assignment in work.assignments for instance in assignment.instances]
    state = {"version": work.version, "incarnation": work.incarnation, "as_of": work.as_of}
    return reply(state | {"jobs": views, "log_reads": work.log_reads})


@ROUTES.serve(jobs_api.REPORT_JOB)
async def report(call: Call, body: JobReportBody) -> web.Response:
    job = call.name("job")
    key = request_key(check_name(body.tenant, "tenant"), check_name(body.request, "request"))
    if body.state == jobs.RUNNING and body.samples:
        raise Invalid("samples: are sent once, with the job's end")
    if body.samples:
        parse_report(ReportBody(run=job, samples=body.samples))  # A report that is refused must change nothing.
    if body.state == jobs.HOST_FAULT:
        await _cordon_as_broken(call, body)
    member = await call.replica.jobs.report(
        job_calls.JobReport(call.name("name"), key, job, body.attempt, body.state, body.exit_status, body.detail[:1000])
    )
    if body.samples and member.profile:
        usage = ReportBody(run=job, asked=dict(to_numbers(member.resources)), samples=body.samples)
        await call.replica.profiles.learned.report(body.tenant, member.profile, parse_report(usage))
    return web.Response(status=204)


@ROUTES.serve(jobs_api.RECOVER_JOB)
async def recover(call: Call, body: JobRecoveryBody) -> web.Response:
    host, job = call.name("name"), call.name("job")
    recalled = job_calls.Recalled(
        host, job, body.receipt, body.attempt, body.state, body.exit_status, body.detail[:1000]
    )
    return reply(await call.replica.jobs.recover(recalled))


@ROUTES.serve(jobs_api.SEND_LOG)
async def send_log(call: Call, body: LogBody) -> web.Response:
    if len(body.text) > jobs.LOG_PAGE_BYTES:
        raise TooLarge(f"text: the limit is {jobs.LOG_PAGE_BYTES} characters")
    page = job_calls.LogPage(body.text, body.offset, body.next, body.ended, body.started_at)
    await call.replica.jobs.answer_log(job_calls.LogAnswer(call.name("name"), call.name("read"), page))
    return web.Response(status=204)


@ROUTES.serve(jobs_api.READ_LOG)
async def read_log(call: Call) -> web.Response:
    index, offset, name = _number(call, "index"), _number(call, "offset"), call.option("member")
    attempt = _number(call, "attempt") if "attempt" in call.http.query else None
    call.weigh(_LOG_WEIGHT)
    search = partial(job_calls.LogSearch, call.tenant, call.name("id"))
    try:
        record = await call.replica.reads.request(call.tenant, call.name("id"))
    except NotFound:
        return _page_reply(await call.replica.jobs.search_log(search(name, index, attempt, offset)))
    at = _executing_member(record, name)
    member, retries = record.spec.members[at], restart_of(record, at, index).retries
    if index >= member.count:
        raise NotFound(f"index: the member {member.name} has the instances 0 to {member.count - 1}")
    if attempt in (None, retries):
        return _page_reply(await call.replica.jobs.read_log(record, at, index, offset))
    hosts = sorted({*hosts_by_index(record, at), *(each.host for each in record.jobs if each.member == at)})
    if attempt is not None and attempt > retries:
        raise NotFound(f"attempt: the job has had the attempts 0 to {retries}")
    return _page_reply(await call.replica.jobs.search_log(search(member.name, index, attempt, offset, hosts)))


def _page_reply(page: job_calls.LogPage) -> web.Response:
    return reply({"text": page.text, "offset": page.offset, "next": page.next, "ended": page.ended})


async def _cordon_as_broken(call: Call, body: JobReportBody) -> None:
    """Before the report is stored, as a job stays on a host that is ready. A late repeat cordons nothing."""
    host, replica = call.name("name"), call.replica
    with contextlib.suppress(NotFound):
        record = await replica.reads.request(body.tenant, body.request)
        is_current = any(each.key == call.name("job") for each in job_instances(record, host))
        if is_current and (await replica.reads.host(host)).record.state == READY:
            reason = "".join(each if each.isprintable() else " " for each in body.detail[:_REASON_CHARS])
            await replica.host_edits.set_state(host, CORDONED, reason, call.caller.name or "its agent")


async def _as_listener(call: Call, pulling: Coroutine[Any, Any, job_calls.Work]) -> job_calls.Work:
    """Every worker always has a call open. It counts among the long polls, and ends with its client or the replica."""
    if call.ticket:
        call.ticket.step_out()
    listening = call.replica.events.poll((), partial(asyncio.sleep, 0), bool, 2 * _LONGEST_WAIT_SECONDS, call.is_open)
    work, place = asyncio.create_task(pulling), asyncio.create_task(listening)
    try:
        await asyncio.wait([work, place], return_when=asyncio.FIRST_COMPLETED)
        if work.done():
            return work.result()
        place.result()
        raise Unavailable("this replica is shutting down; use another")
    finally:
        work.cancel()
        place.cancel()


def _number(call: Call, name: str) -> int:
    text = call.http.query.get(name, "0")
    if not (text.isascii() and text.isdigit() and len(text) < 16):
        raise Invalid(f"{name}: {shown(text)} is not a whole number from 0 up")
    return int(text)


def _executing_member(record: RequestRecord, name: str | None) -> int:
    names = {member.name: at for at, member in enumerate(record.spec.members) if member.run}
    if not names:
        raise NotFound(f"the request {record.spec.id} has no `run`, and so no log")
    if name is None and len(names) > 1:
        raise Invalid(f"member: say which of {', '.join(names)}")
    if name is not None and name not in names:
        raise NotFound(f"member: {name} is not one of those that run: {', '.join(names)}")
    return names[name] if name else next(iter(names.values()))


def _job_view(assignment: job_calls.Assignment, instance: job_calls.JobInstance) -> View:
    return {
        "key": instance.key,
        "tenant": assignment.tenant,
        "request": assignment.id,
        "member": assignment.member.name,
        "index": instance.index,
        "resources": to_numbers(assignment.member.resources),
        "limits": to_numbers(assignment.limits),
        "gpus": instance.devices,
        "cells": instance.cells,
        "run": msgspec.Raw(assignment.member.run),
        "attempt": instance.attempt or None,
        "receipt": assignment.receipt,
        "held": assignment.held and not instance.attempt,
        "awaits_peers": assignment.awaits_peers,
        "count": assignment.member.count,
        "hosts": assignment.hosts,
        "retries": instance.retries,
        "array_index": assignment.array_index,
    }
