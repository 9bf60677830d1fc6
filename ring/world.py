"""Time and chance, passed in so that a whole cluster can run in one process from a seed.

Monotonic time and timers are the running event loop's, which a simulation replaces.
"""

import asyncio
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from random import Random


@dataclass(frozen=True)
class World:
    random: Random = field(default_factory=Random)
    wall_time: Callable[[], float] = time.time
    """A replica is given its machine's wall clock, and gives its parts the cluster's time in its place."""
    monotonic: Callable[[], float] | None = None
    """What the cluster's time runs on, if not the event loop's clock: uvloop's moves in whole milliseconds."""
    key: Callable[[], bytes] = lambda: secrets.token_bytes(32)
    """Makes a secret. That never comes from `random`, whose next numbers follow from its tokens."""

    def now(self) -> float:
        return asyncio.get_running_loop().time()

    def token(self) -> str:
        """A name that no one has used before."""
        return f"{self.random.getrandbits(64):016x}"
