"""The secret by which replicas know each other. It lies in the store, so whoever may write the ledger has it."""

import hmac
import secrets
from collections.abc import Callable

from ring.errors import Unavailable
from ring.store import Create, Store

SECRET_PATH = "/link-secret"


class LinkSecret:
    def __init__(self, store: Store, make: Callable[[], bytes] = secrets.token_bytes) -> None:
        self._store = store
        self._make = make
        self._secret: bytes | None = None

    async def sign(self, claim: str) -> bytes:
        secret = self._secret or await self._read()
        return hmac.digest(secret, claim.encode(errors="replace"), "sha256").hex().encode()

    async def verify(self, claim: str, proof: bytes) -> bool:
        if hmac.compare_digest(await self.sign(claim), proof):
            return True
        await self._read()  # It may have been replaced.
        return hmac.compare_digest(await self.sign(claim), proof)

    def forget(self) -> None:
        self._secret = None

    async def _read(self) -> bytes:
        await self._store.sync()
        (node,) = await self._store.read([SECRET_PATH])
        if node is None:
            await self._store.commit([Create(SECRET_PATH, self._make())])  # Of rivals one wins, and all read that.
            (node,) = await self._store.read([SECRET_PATH])
        if node is None or not node.data:
            raise Unavailable("the link's secret is missing from the store")
        self._secret = node.data
        return node.data
