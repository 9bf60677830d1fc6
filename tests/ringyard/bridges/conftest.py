from tests.ringyard.client.conftest import closed_url  # noqa: F401
from tests.ringyard.server.access.conftest import (
    authority,  # noqa: F401
    pems,  # noqa: F401
    token_gate,  # noqa: F401
)
