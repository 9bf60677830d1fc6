"""Run one probe as the coordinator would, from its description."""

import asyncio
import time

import pytest

from ringyard.api.decoding import convert
from ringyard.probes.asking import ask
from ringyard.probes.schema import ProbeBody, probe_from
from ringyard.probes.transport import ProbeFailed, Secrets, open_session


def parse(name="probe", **body):
    return probe_from(name, convert(body, ProbeBody))


async def answer(secrets=None, timeout=30, **source):
    async with open_session() as session:
        return await ask(parse(timeout=timeout, **source), session, secrets or Secrets())


async def failure(secrets=None, **source):
    with pytest.raises(ProbeFailed) as caught:
        await answer(secrets, **source)
    return str(caught.value)


def secrets_in(folder, **files):
    folder.mkdir(exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(text)
    return Secrets(folder)


async def soon(look, expected):
    """Wait until the coroutine function `look` gives `expected`."""
    deadline = time.monotonic() + 30
    while (seen := await look()) != expected:
        assert time.monotonic() < deadline, f"still {seen!r}, not {expected!r}"
        await asyncio.sleep(0.01)
