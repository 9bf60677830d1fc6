from tests.access.conftest import authority, pems, token_gate  # noqa: F401
from tests.client.conftest import closed_url  # noqa: F401
