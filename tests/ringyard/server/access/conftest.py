from contextlib import AsyncExitStack

import pytest
import trustme

from ringyard.api.roles import Role
from ringyard.server.access.gates import TokenGate
from ringyard.server.access.tokens import Keyring, TokenEntry, hash_token
from tests.support.door import running_door

BINDINGS = {Role.SUBMITTER: {"tenant": "mine"}, Role.EXECUTOR: {"tenant": "mine"}, Role.AGENT: {"host": "mine"}}


@pytest.fixture
async def open_door(tmp_path):
    """Takes the options of `running_door`."""
    async with AsyncExitStack() as stack:
        yield lambda **options: stack.enter_async_context(running_door(tmp_path, **options))


@pytest.fixture
def token_gate():
    """Knows `secret-ROLE` for each role. The submitter's tenant and the agent's host are both called `mine`."""
    entries = [
        TokenEntry(name=f"the-{role}", role=role, sha256=hash_token(f"secret-{role}"), **BINDINGS.get(role, {}))
        for role in Role
    ]
    return TokenGate(Keyring(entries))


@pytest.fixture(scope="session")
def authority():
    return trustme.CA()


@pytest.fixture(scope="session")
def pems(authority, tmp_path_factory):
    """A folder with ca.pem, a cert.pem and key.pem for 127.0.0.1, and other-ca.pem."""
    folder = tmp_path_factory.mktemp("pems")
    issued = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(folder / "ca.pem")
    issued.cert_chain_pems[0].write_to_path(folder / "cert.pem")
    issued.private_key_pem.write_to_path(folder / "key.pem")
    trustme.CA().cert_pem.write_to_path(folder / "other-ca.pem")
    return folder
