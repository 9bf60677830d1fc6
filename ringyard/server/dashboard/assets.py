"""The page's files, read once from the package, and the headers that confine the page to them."""

import hashlib
from functools import cache
from importlib.resources import files
from typing import NamedTuple

from aiohttp import hdrs, web

from scheduler.errors import NotFound
from scheduler.names import shown

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self'",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # With no policy allowed, the browser itself refuses to parse any string as markup.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}


class _Asset(NamedTuple):
    body: bytes
    content_type: str
    tag: str


def asset_reply(name: str, request: web.BaseRequest) -> web.Response:
    asset = _assets().get(name)
    if asset is None:
        raise NotFound(f"the dashboard has no file {shown(name)}")
    headers = {**_HEADERS, "ETag": asset.tag}
    if asset.tag in request.headers.get(hdrs.IF_NONE_MATCH, ""):
        return web.Response(status=304, headers=headers)
    return web.Response(body=asset.body, content_type=asset.content_type, charset="utf-8", headers=headers)


@cache
def _assets() -> dict[str, _Asset]:
    assets = {}
    for file in (files(__package__) / "static").iterdir():
        if content_type := _TYPES.get(file.name.rpartition(".")[2]):
            body = file.read_bytes()
            assets[file.name] = _Asset(body, content_type, f'"{hashlib.sha256(body).hexdigest()[:24]}"')
    return assets
