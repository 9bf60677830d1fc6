import pytest

from ringyard.api.roles import Role
from ringyard.server.access.gates import TokenGate
from ringyard.server.access.tokens import Keyring, TokenEntry, hash_token
from tests.ringyard.server.fuzzing import SEED, fuzz, running_mock
from tests.support.door import running_door

# Most of the time goes into preparing for large schemas, so routes that repeat one are left to the long run.
REPEATS = "submit_batch|plan|explain|capacity|defrag|put_hosts|apply"
OPTIONS = (
    "--phases=examples,fuzzing",
    "--max-examples=2",
    "--seed=1",
    f"--exclude-operation-id-regex=^({REPEATS}|delete_probe)$",
    "--exclude-tag=dashboard",
    "--exclude-tag=ledger",
)


@pytest.mark.integration
async def test_a_short_run_of_schemathesis_finds_nothing(tmp_path):
    gate = TokenGate(Keyring([TokenEntry(name="ops", role=Role.ADMIN, sha256=hash_token("secret"))]))
    async with running_door(tmp_path, gate=gate) as door, running_mock() as mock:
        for call in SEED:
            assert (await door.call(*call, token="secret")).status < 300
        await fuzz(door.url, "secret", tmp_path, mock, *OPTIONS)
        probes = (await door.call("GET", "/v1/probes", token="secret")).body["items"]
        assert probes and all(any(address in str(probe) for address in mock.values()) for probe in probes)
