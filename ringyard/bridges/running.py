"""What the bridges' processes share: their log, their pace, and how they stop."""

import asyncio
import logging
import signal
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

from ringyard.bridges.trouble import log

RELOAD_SECONDS = 600.0
"""How often everything is read anew, which also undoes edits to the bridge's hosts."""


def run_until_stopped(bridge: Coroutine[Any, Any, None]) -> None:
    """All that a bridge must remember is on its platform, so it may stop at any point."""
    import uvloop

    async def main() -> None:
        task = asyncio.create_task(bridge)
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        with suppress(asyncio.CancelledError):
            await task

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.ERROR)
    log.setLevel(logging.INFO)
    uvloop.run(main())


async def woken(event: asyncio.Event, seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(max(seconds, 0)):
            await event.wait()
    event.clear()
