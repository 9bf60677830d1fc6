"""Write a policy plug-in in Python: `serve(choose)`, where `choose(call)` returns the hosts to keep.

from ringyard.plugin import serve

serve(lambda call: [host for host in call.hosts if not host.startswith("lab-")], port=7500)
"""

import json
import logging
import os
import urllib.request
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from scheduler.policy.documents import HOSTS_IN_STATE, PLUGIN_CALLS_WITHOUT_TIMEOUT

__all__ = ["Call", "State", "make_server", "serve"]

log = logging.getLogger(__name__)

_PORT_VARIABLE = "RINGYARD_PLUGIN_PORT"
_STATE_SECONDS = 30.0
_LONGEST_CALL_BYTES = 64 * 2**20


@dataclass(frozen=True)
class State:
    """Hosts by name, each as the API gives it and with its `metrics`; and the site's readings."""

    hosts: dict[str, dict[str, Any]]
    site: dict[str, Any]


@dataclass(frozen=True)
class Call:
    """One member of a request, and the hosts that are still eligible for it."""

    request: dict[str, Any]
    member: str
    hosts: list[str]
    state_url: str
    dry_run: bool = False
    """Whether the answer is only for a plan or an explanation."""

    def state(self, hosts: Sequence[str] | None = None) -> State:
        """Fetch these hosts, or all the eligible ones, in as few batches as there can be."""
        names = list(self.hosts if hosts is None else hosts)
        state = State({}, {})
        for first in range(0, len(names) or 1, HOSTS_IN_STATE):
            body = json.dumps({"hosts": names[first : first + HOSTS_IN_STATE]}).encode()
            request = urllib.request.Request(self.state_url, body, {"Content-Type": "application/json"})
            with urllib.request.urlopen(request, timeout=_STATE_SECONDS) as response:
                batch = json.load(response)
            state.hosts.update((host["name"], host) for host in batch["hosts"])
            state.site.update(batch["site"])
        return state


def serve(choose: Callable[[Call], Iterable[str]], *, port: int | None = None, host: str = "127.0.0.1") -> None:
    """Answer calls until interrupted, each on a thread of its own. `port` defaults to RINGYARD_PLUGIN_PORT."""
    if port is None and not os.environ.get(_PORT_VARIABLE, "").isdecimal():
        raise SystemExit(f"set {_PORT_VARIABLE} to the port to listen on")
    with make_server(choose, port=int(os.environ[_PORT_VARIABLE]) if port is None else port, host=host) as server:
        try:
            server.serve_forever()
        except KeyboardInterrupt:
            return


def make_server(choose: Callable[[Call], Iterable[str]], *, port: int, host: str = "127.0.0.1") -> ThreadingHTTPServer:
    """The server that `serve` runs, listening but not yet serving. With port 0, it finds a free one."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            try:
                call = self._read_call()
            except (ValueError, KeyError, TypeError) as error:
                self._reply(HTTPStatus.BAD_REQUEST, {"detail": f"this is not a call from Ringyard: {error!r}"})
                return
            try:
                hosts = list(choose(call))
            except Exception as error:
                log.exception("choosing hosts for %s failed", call.request.get("id"))
                self._reply(HTTPStatus.INTERNAL_SERVER_ERROR, {"detail": repr(error)})
            else:
                self._reply(HTTPStatus.OK, {"hosts": hosts})

        def log_message(self, format: str, *args: object) -> None:
            log.debug(format, *args)

        def _read_call(self) -> Call:
            if not 0 <= (length := int(self.headers["Content-Length"])) <= _LONGEST_CALL_BYTES:
                raise ValueError("its length is out of range")
            body = json.loads(self.rfile.read(length))
            return Call(body["request"], body["member"], body["hosts"], body["state_url"], body.get("dry_run", False))

        def _reply(self, status: HTTPStatus, document: object) -> None:
            body = json.dumps(document).encode()
            try:
                self.send_response(status)
                self.send_header("Content-Type", "application/json")
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)
            except ConnectionError:
                log.info("the caller no longer waits for this answer")

    class Server(ThreadingHTTPServer):
        request_queue_size = PLUGIN_CALLS_WITHOUT_TIMEOUT

    return Server((host, port), Handler)
