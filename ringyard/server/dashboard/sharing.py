"""Let viewers who ask the same question at about the same time share one answer."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable

from aiohttp import web

from ringyard.server.views import View

_KEEP_SECONDS = 0.5


class SharedAnswers:
    def __init__(self) -> None:
        self._answers: dict[Hashable, asyncio.Future[View]] = {}

    async def get(self, question: Hashable, work: Callable[[], Awaitable[View]]) -> View:
        answer = self._answers.get(question)
        if answer is None:
            answer = self._answers[question] = asyncio.ensure_future(work())
            answer.add_done_callback(
                lambda done: done.get_loop().call_later(_KEEP_SECONDS, self._answers.pop, question)
            )
        return await asyncio.shield(answer)  # One viewer's leaving must not cancel it for the others.


SHARED = web.AppKey("shared_answers", SharedAnswers)
