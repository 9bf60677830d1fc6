"""Plain HTTP, so that tests see what any client would and no retry hides a wrong answer."""

import http.client
import json
from contextlib import closing
from dataclasses import dataclass
from decimal import Decimal
from typing import Any
from urllib.parse import urlsplit


@dataclass(frozen=True)
class Reply:
    status: int
    headers: http.client.HTTPMessage
    body: Any  # Parsed when it is JSON, with fractions as Decimal; otherwise text.

    @property
    def outcome(self) -> str:
        """A request's state, or a problem's code."""
        return self.body["code" if self.status >= 400 else "state"]

    @property
    def hosts(self) -> list[str]:
        """The host of each instance, sorted."""
        assert self.outcome == "placed", self.body
        return sorted(instance["host"] for instance in self.body["instances"])

    @property
    def route(self) -> dict[str, Any]:
        assert self.outcome == "placed", self.body
        return self.body["route"]

    def __repr__(self) -> str:
        return f"<{self.status} {str(self.body)[:400]}>"


def call(url: str, method: str, path: str, body: Any = None, *, headers=None, timeout: float = 40) -> Reply:
    """Send bytes as they are, and any other body as JSON."""
    if body is not None and not isinstance(body, bytes):
        body = json.dumps(body).encode()
    with closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=timeout)) as link:
        link.request(method, path, body, {"Content-Type": "application/json", **(headers or {})})
        response = link.getresponse()
        content = response.read()
    if content and response.headers.get_content_type().endswith("json"):
        return Reply(response.status, response.headers, json.loads(content, parse_float=Decimal))
    return Reply(response.status, response.headers, content.decode())
