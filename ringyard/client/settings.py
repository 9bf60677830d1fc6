"""Where the cluster is and how to call it, from arguments and the environment."""

import math
import os
import ssl
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from yarl import URL

from ring.tls import BadTlsFile, client_context

DEFAULT_URL = "http://127.0.0.1:7400"
DEFAULT_TIMEOUT_SECONDS = 60.0


@dataclass(frozen=True)
class Settings:
    urls: tuple[str, ...]
    token: str = field(repr=False)
    timeout_seconds: float
    tls: ssl.SSLContext | None = None
    """None trusts the system's authorities."""


def read_settings(url: str | Sequence[str] | None, token: str | None, timeout: float) -> Settings:
    if url is None:
        url = os.environ.get("RINGYARD_URL") or DEFAULT_URL
    listed = url.split(",") if isinstance(url, str) else url
    urls = tuple(_base_url(entry.strip()) for entry in listed if entry.strip())
    if not urls:
        raise ValueError(f"no URL given; write one such as {DEFAULT_URL}")
    token = (os.environ.get("RINGYARD_TOKEN", "") if token is None else token).strip()
    if not (token.isascii() and token.isprintable()):
        raise ValueError("the token contains a character that an HTTP header cannot carry")
    if not 0 < timeout < math.inf:
        raise ValueError("the timeout must be a number of seconds above 0")
    return Settings(urls, token, timeout, _authority(os.environ.get("RINGYARD_CA")))


def _authority(path: str | None) -> ssl.SSLContext | None:
    try:
        return client_context(Path(path)) if path else None
    except BadTlsFile as error:
        raise ValueError(f"RINGYARD_CA: {error}") from None


def _base_url(text: str) -> str:
    unusable = ValueError(f"{text!r} is not a replica's URL; write it like {DEFAULT_URL}")
    try:
        url = URL(text if "://" in text else f"http://{text}")
    except ValueError:
        raise unusable from None
    if url.user or url.password:
        raise ValueError("a replica's URL cannot hold a user or a password; set RINGYARD_TOKEN instead")
    if url.scheme not in ("http", "https") or not url.host or " " in text or url.query_string or url.fragment:
        raise unusable
    return str(url).rstrip("/")
