"""Every phase of schemathesis against three real replicas with tokens.

FUZZ_OPTIONS adds to its command line, as in `--seed=2 --include-tag=hosts`.
"""

import asyncio
import os

import pytest

from ringyard.api.roles import Role
from ringyard.server.access.tokens import TokenEntry, hash_token, new_token, tokens_text
from tests.ringyard.server.fuzzing import SEED, fuzz, running_mock
from tests.support import http
from tests.support.cluster import Cluster
from tests.support.recount import recount

pytestmark = [pytest.mark.integration, pytest.mark.timeout(3600)]

TOKEN = new_token()
HEADERS = {"Authorization": f"Bearer {TOKEN}"}
_RESEED_SECONDS = 2


@pytest.fixture(scope="module")
def secured(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fuzzed")
    (folder / "tokens").write_bytes(tokens_text([TokenEntry(name="ops", role=Role.ADMIN, sha256=hash_token(TOKEN))]))
    with Cluster(folder, token=TOKEN, flags={"tokens": folder / "tokens", "session-timeout": "30s"}) as cluster:
        yield cluster


def call(cluster, *parts):
    return http.call(cluster.urls[0], *parts, headers=HEADERS)


def items(cluster, kind):
    found, cursor = [], ""
    while cursor is not None:
        page = call(cluster, "GET", f"/v1/{kind}?limit=1000&cursor={cursor}").body
        found, cursor = found + page["items"], page["next"]
    return found


def reseed(cluster):
    """The run deletes what it needs, and closes gates on itself."""
    for policy in items(cluster, "policies"):
        call(cluster, "DELETE", f"/v1/policies/{policy['name']}")
    for each in (*SEED, ("POST", "/v1/hosts/h1/uncordon"), ("POST", "/v1/hosts/h2/uncordon")):
        call(cluster, *each)


PHASES = {"examples,coverage": (), "fuzzing": ("--max-examples=30",), "stateful": ("--max-time=120",)}


@pytest.mark.parametrize("phases", PHASES)
async def test_schemathesis_finds_nothing(secured, tmp_path, phases):
    options = (
        f"--phases={phases}",
        *PHASES[phases],
        "--seed=1",
        "--no-shrink",
        *os.environ.get("FUZZ_OPTIONS", "").split(),
    )
    async with running_mock() as mock:
        run = asyncio.create_task(fuzz(secured.urls[1], TOKEN, tmp_path, mock, "--continue-on-failure", *options))
        while not run.done():
            await asyncio.to_thread(reseed, secured)
            await asyncio.wait([run], timeout=_RESEED_SECONDS)
        for probe in items(secured, "probes"):
            assert any(address in str(probe) for address in mock.values()), probe
            call(secured, "DELETE", f"/v1/probes/{probe['name']}")  # Its mock is about to go.
        await asyncio.to_thread(reseed, secured)
    print(await run)
    assert [name for name, replica in secured.replicas.items() if "Traceback" in replica.log_path.read_text()] == []
    for entry in items(secured, "requests"):
        call(secured, "DELETE", f"/v1/requests/{entry['id']}?tenant={entry['tenant']}")
    assert recount(items(secured, "hosts"), items(secured, "requests")) == []
