"""Send running work to a cluster, with each host's in one call, so that a dry run adds it up."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ringyard.api.requests import WORK_IN_CALL, Batch
from ringyard.client.core import read_reply
from ringyard.client.settings import Settings
from ringyard.client.transport import Transport
from ringyard.inventory.entries import InventoryEntry
from scheduler.model.errors import TooLarge

ADOPTED, STANDING, REFUSED = "adopted", "standing", "refused"

_USUAL_CALL = 500  # Smaller than the limit, so that a call ends soon.
_OUTCOMES = {201: ADOPTED, 200: STANDING}


class AdoptionResult(NamedTuple):
    entry: InventoryEntry
    outcome: str
    detail: str


def send_work(
    settings: Settings, work: Sequence[InventoryEntry], advance: Callable[[int], None], *, dry_run: bool
) -> list[AdoptionResult]:
    calls, query = list(_calls(work)), {"dry_run": "true" if dry_run else None}

    async def send() -> list[AdoptionResult]:
        transport, results = Transport(settings), []
        try:
            for entries in calls:
                body = {"work": [entry.document for entry in entries]}
                answer = await transport.call("POST", "adoptions", query=query, body=body)
                for entry, each in zip(entries, read_reply(Batch, answer.unwrap()).results, strict=True):
                    results.append(
                        AdoptionResult(entry, _OUTCOMES.get(each.status, REFUSED), each.body.get("detail", ""))
                    )
                advance(len(entries))
        finally:
            await transport.close()
        return results

    return asyncio.run(send())


def _calls(work: Sequence[InventoryEntry]) -> Iterator[list[InventoryEntry]]:
    by_host: dict[str, list[InventoryEntry]] = {}
    for entry in work:
        by_host.setdefault(entry.document["host"], []).append(entry)
    call: list[InventoryEntry] = []
    for host, entries in by_host.items():
        if len(entries) > WORK_IN_CALL:
            raise TooLarge(f"{entries[WORK_IN_CALL].place}: {host} has more than the limit of {WORK_IN_CALL:,} entries")
        if call and len(call) + len(entries) > _USUAL_CALL:
            yield call
            call = []
        call += entries
    if call:
        yield call
