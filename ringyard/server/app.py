"""The aiohttp application of one replica, with the checks that precede every route."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping

from aiohttp import web

from coordinator.replica import Replica
from ring.errors import Fault, Unavailable
from ring.tasks import Tasks
from ring.websocket import LINK_PATH, WebSockets
from ringyard.api.roles import NOBODY, Access, Caller
from ringyard.client.wire import INCARNATION_HEADER
from ringyard.server.access.change_log import is_administrative, log_change
from ringyard.server.access.gates import BrowserGate, Gate
from ringyard.server.admission import Admission, Permit
from ringyard.server.call import Call
from ringyard.server.dashboard.aggregator import AGGREGATOR, SHARED, Aggregator, SharedAnswers
from ringyard.server.ledger_routes import check_incarnation
from ringyard.server.metrics.monitor import MONITOR, Monitor
from ringyard.server.replies import BareReply, problem_reply
from ringyard.server.route import Route
from ringyard.server.routes import ROUTES
from scheduler.model import limits
from scheduler.model.errors import Invalid, NotFound
from scheduler.model.names import check_name, did_you_mean, shown

log = logging.getLogger(__name__)

_DRAIN_POLL_SECONDS = 0.01
_WATCHING = ("/metrics", "/dashboard/session", "/dashboard/status", "/dashboard/history")


class FrontDoor:
    """A replica's HTTP server: it passes each call through the access gate and admission to its handler."""

    def __init__(
        self, replica: Replica, sockets: WebSockets, gate: Gate | None = None, admission: Admission | None = None
    ) -> None:
        self._gate = gate or BrowserGate()
        self._admission = admission or Admission()
        self._replica = replica
        self._sockets = sockets
        self._open_calls = 0
        self._draining = False

    def application(self, table: Iterable[Route] = ROUTES) -> web.Application:
        application = web.Application(client_max_size=limits.BODY_BYTES + 1)
        application.cleanup_ctx.append(self._observed)
        application.router.add_get(LINK_PATH, self._link)
        by_path: dict[str, dict[str, Route]] = {}
        for route in table:
            if not isinstance(route.access, Access):
                raise TypeError(f"{route.method} {route.path} has no rule of access")
            by_path.setdefault(route.path, {})[route.method] = route
        for path, routes in by_path.items():
            application.router.add_route("*", path, self._handler(routes))
        application.router.add_route("*", "/{path:(?s:.*)}", _no_route)
        return application

    async def answer(
        self, route: Route, request: web.Request, content: bytes | None = None
    ) -> web.StreamResponse | BareReply:
        """Every call comes through here, in either lane."""
        self._open_calls += 1
        ticket = Permit(self._admission, _is_urgent(route))
        try:
            if self._draining and route.path != "/healthz":
                raise Unavailable("this replica is shutting down; use another")
            caller = self._let_in(request, route, ticket, content)
            call = Call(request, self._replica, caller, ticket, content, gate=self._gate)
            if INCARNATION_HEADER in request.headers:
                await check_incarnation(route, call)
            return await (_run_logged if is_administrative(route, call) else _run)(route, call)
        except Fault as fault:
            return _counted_problem(self._replica, fault)
        finally:
            ticket.close()
            self._open_calls -= 1

    async def drain(self, seconds: float) -> None:
        """Turn new calls away, and give open ones time to end."""
        self._draining = True
        self._replica.events.close()
        self._replica.moves.heartbeats.close()
        for _ in range(int(seconds / _DRAIN_POLL_SECONDS)):
            if not self._open_calls:
                return
            await asyncio.sleep(_DRAIN_POLL_SECONDS)

    async def _observed(self, application: web.Application) -> AsyncIterator[None]:
        """Kept with the application, not in a global, since one process may run several replicas."""
        application[MONITOR] = monitor = Monitor(self._replica, self._admission)
        application[AGGREGATOR], application[SHARED] = Aggregator(self._replica, monitor), SharedAnswers()
        tasks = Tasks()
        tasks.start(monitor.run())
        yield
        await tasks.cancel()

    async def _link(self, request: web.Request) -> web.StreamResponse:
        context = self._replica.context
        return await self._sockets.accept(request, context.link, context.membership)

    def _handler(self, routes: Mapping[str, Route]) -> Callable[[web.Request], Awaitable[web.StreamResponse]]:
        async def handle(request: web.Request) -> web.StreamResponse:
            route = routes.get("GET" if request.method == "HEAD" else request.method)
            if route is None:
                return _wrong_method(request, routes)
            answer = await self.answer(route, request)
            return answer.as_response() if isinstance(answer, BareReply) else answer

        return handle

    def _let_in(self, request: web.Request, route: Route, ticket: Permit, content: bytes | None) -> Caller:
        caller = NOBODY
        if route.access is not Access.OPEN:
            caller = self._gate.identify(request)
            caller.require(route.access, request.match_info.get("name"))
            ticket.charge_to(caller.tenant or request.query.get("tenant"), content if request.body_exists else b"")
            ticket.enter()
        if request.query_string:
            _check_query(request, route)
            if "tenant" in request.query:
                caller.require_tenant(check_name(request.query["tenant"], "tenant"))
        return caller


def _is_urgent(route: Route) -> bool:
    """What relieves an overload, or shows it."""
    return route.method == "DELETE" or route.access is Access.ADMINISTER or route.path in _WATCHING


async def _run(route: Route, call: Call) -> web.StreamResponse | BareReply:
    try:
        return await route.handler(call)
    except Fault as error:
        fault = error
    except Exception as error:
        if call.is_open() or not isinstance(error, ConnectionError):
            log.exception("%s %s failed", route.method, route.path)
        fault = Fault("the replica failed; its log has the cause")
    if call.content is None and call.http.writer.output_size and call.http.transport:
        call.http.transport.abort()  # Part of a reply has left, and must not pass for the whole.
    return _counted_problem(call.replica, fault)


def _counted_problem(replica: Replica, fault: Fault) -> web.Response:
    replica.context.meter.count("error", fault.code)
    return problem_reply(fault)


async def _run_logged(route: Route, call: Call) -> web.StreamResponse | BareReply:
    status = None
    try:
        response = await _run(route, call)
        status = response.status
        return response
    finally:
        log_change(call, status)


def _check_query(request: web.Request, route: Route) -> None:
    for name in request.query:
        if name not in route.options:
            raise Invalid(f"unknown query parameter {shown(name)}{did_you_mean(name, route.options)}")
        if len(request.query.getall(name)) > 1:
            raise Invalid(f"{name}: the query gives it more than once")


def _wrong_method(request: web.Request, routes: Mapping[str, Route]) -> web.Response:
    allowed = ", ".join(routes)
    response = problem_reply(Invalid(f"{shown(request.path)} takes {allowed}, not {shown(request.method)}"), 405)
    response.headers["Allow"] = allowed
    return response


async def _no_route(request: web.Request) -> web.Response:
    return problem_reply(NotFound(f"there is no route {shown(request.path)}"))
