"""Run schemathesis against a replica. It loads this module too, for the hooks.

Whatever it makes up, a policy or a probe can name only the mock, and no program that exists.

Some of its checks cannot apply:
- `positive_data_acceptance`: rules between fields, units of amounts, selectors and CEL are beyond JSON Schema.
- `negative_data_rejection`, for a batch's entries and a bundle that deletes: a bad entry is refused in `results`, and
  deleting reads only names.
- `use_after_free` and `ensure_resource_availability`: any name is a tenant, a release is repeatable, and a dry run
  leaves nothing to read.
- `missing_required_header` and `object_level_authorization`: no route needs a header but the token, and the tests in
  `access` try every route across tenants.
"""

import asyncio
import copy
import json
import os
import socket
import sys
from contextlib import asynccontextmanager
from pathlib import Path
from urllib.parse import unquote

import schemathesis
from aiohttp import web
from aiohttp.test_utils import TestServer

from ringyard.api.fields import like
from scheduler.model.amounts import parse_duration
from scheduler.model.errors import Invalid
from tests.ringyard.server.contract import strict_document
from tests.support.cluster import host, request

CHECKS = (
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_headers_conformance",
    "response_schema_conformance",
    "negative_data_rejection",
    "unsupported_method",
    "allow_header_conformance",
    "ignored_auth",
)
_NAMES_THE_OUTSIDE = ("/v1/policies", "/v1/probes", "/v1/apply")
_LONGEST_WAIT = {"wait": 0.05, "budget": 0.5}
_TCP, _UDP = "FUZZ_MOCK_TCP", "FUZZ_MOCK_UDP"

_CONFIG = """
max-stream-events = 1
checks.negative_data_rejection.expected-statuses = [400, 401, 403, 404, 405, 409, 413, 415]  # Its own lack 413.
"""
_LIKELY = {
    "Name": ["h1", "h2", "web", "main", "default", "build"],
    "Key": ["zone", "host"],
    "Amount": [0, 1, 2, 0.5, "1Gi"],
    "Duration": [1, "1h"],
    "Selector": ["zone=a", "!spot"],
}
_RULES = ["true", "1.0", "site.up", "host.free.cpu > 1.0", "request.id == 'web'"]
SEED = (
    ("POST", "/v1/hosts", {"hosts": [host(f"h{n}", 64, gpu=4, labels={"zone": "ab"[n % 2]}) for n in (1, 2, 3)]}),
    ("PUT", "/v1/pools/net-a", {"resources": {"ip": 9}}),
    ("PUT", "/v1/profiles/build", {"resources": {"cpu": 1}}),
    ("POST", "/v1/requests", request("web", count=2, ttl="1h")),
)


def steered_document():
    """Adds choices that the schemas already allow, so that more calls get past 400 and 404."""
    steered = copy.deepcopy(strict_document())
    schemas = steered["components"]["schemas"]
    for name, values in _LIKELY.items():
        schemas[name] = {"anyOf": [{"enum": values}, schemas[name]]}
    schemas["Amounts"]["properties"] = dict.fromkeys(("cpu", "gpu", "ip"), like("Amount").extra_json_schema)
    for role in ("when", "filter", "score", "gate"):
        schemas["PolicyBody"]["properties"][role]["anyOf"].append({"enum": _RULES})
    entries = schemas["BatchBody"]["properties"]["requests"]
    entries["items"] = {"anyOf": [entries["items"], {}]}  # An invalid one is refused in `results`, under a 200.
    for name in ("LedgerPage", "LedgerChanges"):  # Schemathesis 4.32 stumbles over `prefixItems` in a reply.
        schemas[name]["properties"]["records"]["items"] = {"type": "array", "items": {"type": ["string", "null"]}}
    return steered


def pinned(value, key=""):
    """Text is replaced by text, so what broke the schema still does."""
    if isinstance(value, dict):
        if key == "dns" and value.get("server") is None:  # It would ask the machine's resolver.
            value = value | {"server": ""}
        return {name: pinned(inner, name) for name, inner in value.items()}
    if isinstance(value, list):
        return [pinned(inner, key) for inner in value]
    tcp = os.environ[_TCP]
    safe = {"url": f"http://{tcp}", "address": tcp, "server": os.environ[_UDP], "command": "absent"}
    return safe.get(key, value) if isinstance(value, str) else value


def _before_call(_context, case, _options):
    deletes = str((case.query or {}).get("delete")).lower() in ("true", "1")
    if deletes and case.operation.path == "/v1/apply" and case.meta and case.meta.generation.mode.is_negative:
        case.query["delete"] = "false"  # It would read only the names.
    if case.operation.path.startswith(_NAMES_THE_OUTSIDE):
        case.body = b"{" if isinstance(case.body, bytes) else pinned(case.body)
    for name, most in _LONGEST_WAIT.items():
        try:
            if most < parse_duration(unquote(str((case.query or {}).get(name))), name) <= 30 or name == "wait":
                case.query[name] = most
        except Invalid:
            pass


if _TCP in os.environ:
    schemathesis.hook("before_call")(_before_call)


@asynccontextmanager
async def running_mock():
    """Keeps all hosts as a plug-in, answers any probe, and swallows DNS queries. Yields its addresses."""

    async def answer(request):
        asked = await request.json() if request.content_type == "application/json" else {}
        return web.json_response({"hosts": asked.get("hosts", [])})

    application = web.Application()
    application.router.add_route("*", "/{path:.*}", answer)
    async with TestServer(application, host="127.0.0.1") as server:
        with socket.socket(type=socket.SOCK_DGRAM) as sink:
            sink.bind(("127.0.0.1", 0))
            yield {_TCP: f"127.0.0.1:{server.port}", _UDP: f"127.0.0.1:{sink.getsockname()[1]}"}


async def fuzz(url, token, folder, mock, *options):
    """Fails with its report."""
    (folder / "openapi.json").write_text(json.dumps(steered_document()))
    (folder / "schemathesis.toml").write_text(_CONFIG)
    process = await asyncio.create_subprocess_exec(
        *(Path(sys.executable).with_name("st"), "run", "openapi.json", f"--url={url}", f"--checks={','.join(CHECKS)}"),
        *(f"--header=Authorization: Bearer {token}", "--max-redirects=0"),
        *("--generation-database=none", "--suppress-health-check=all", "--request-timeout=120", "--no-color"),
        *options,
        cwd=folder,
        env=os.environ | mock | {"SCHEMATHESIS_HOOKS": __name__, "PYTHONPATH": str(Path(__file__).parents[3])},
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
    )
    try:
        report = (await process.communicate())[0].decode()
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()
    assert process.returncode == 0, report
    return report
