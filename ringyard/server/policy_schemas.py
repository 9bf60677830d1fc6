"""Policies and readings as users write them, checked and made exact."""

from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from ringyard.server.decoding import Body, join, whole
from ringyard.server.fields import DurationOrNone, Name, bounded, like, whole_from
from scheduler.durations import parse_duration
from scheduler.errors import Invalid
from scheduler.names import check_text, shown
from scheduler.policy import limits
from scheduler.policy.compiling import Role, check_rule
from scheduler.policy.documents import Policy

DEFAULT_TTL_SECONDS = 60.0

_NO_TIMEOUT = "none"
_KINDS = ("filter", "score", "gate", "url", "command")
_RULES: tuple[Role, ...] = ("when", "filter", "score", "gate")
_ONLY_FOR = {
    "open_after": ("gate",),
    "close_after": ("gate",),
    "wake_rate": ("gate",),
    "timeout": ("url", "command"),
    "on_error": ("url", "command"),
}
_HIGHEST_PRIORITY = 2**31 - 1
_MOST_WORDS = 64


class PolicyBody(Body, kw_only=True):
    """It has one of `filter`, `score`, `gate`, `url` and `command`. Rules are in CEL."""

    name: Name | None = None
    priority: Annotated[float, whole_from(-_HIGHEST_PRIORITY, _HIGHEST_PRIORITY)] = 0
    """Lower runs first."""
    when: str | None = None
    """The requests that it applies to."""
    filter: str | None = None
    score: str | None = None
    """Higher is better."""
    gate: str | None = None
    open_after: DurationOrNone = None
    close_after: DurationOrNone = None
    wake_rate: Annotated[float, bounded(exclusiveMinimum=0, maximum=_HIGHEST_PRIORITY)] | None = None
    """Waiters a second, once the gate opens."""
    url: str | None = None
    """Of a plug-in."""
    command: str | list[str] | None = None
    """A plug-in in --plugins-dir, which Ringyard keeps running."""
    timeout: Annotated[Any, like("Timeout", or_null=True)] = None
    on_error: Literal["hold", "skip"] | None = None
    status: Any = None
    """Replies have it. It is ignored here, so that one can be sent back."""


class ReadingsBody(Body, kw_only=True):
    values: Annotated[dict[str, Any], like("Readings")]
    ttl: DurationOrNone = None
    """They are missing after so long. Default 60s."""


class StateBody(Body):
    hosts: Annotated[list[Name], bounded(maxItems=limits.HOSTS_IN_STATE)] = []


def policy_of(body: PolicyBody, name: str, field: str = "") -> Policy:
    if body.name not in (None, name):
        raise Invalid(f"{join(field, 'name')}: the body says {shown(body.name)}, but the path says {name}")
    kinds = [kind for kind in _KINDS if getattr(body, kind) is not None]
    if len(kinds) != 1:
        has = f", not {' and '.join(kinds)}" if kinds else ""
        raise Invalid(f"{field or 'the body'}: a policy has one of filter, score, gate, url and command{has}")
    for option, owners in _ONLY_FOR.items():
        if getattr(body, option) is not None and kinds[0] not in owners:
            raise Invalid(f"{join(field, option)}: only a policy with a {' or a '.join(owners)} takes it")
    if not abs(body.priority) <= _HIGHEST_PRIORITY:
        raise Invalid(f"{join(field, 'priority')}: must be within {_HIGHEST_PRIORITY} of 0")
    if body.wake_rate is not None and not 0 < body.wake_rate <= _HIGHEST_PRIORITY:
        raise Invalid(f"{join(field, 'wake_rate')}: must be a number of waiters per second, above 0")
    sources = {role: source for role in _RULES if (source := getattr(body, role)) is not None}
    rules = {role: check_rule(source, role, join(field, role)) for role, source in sources.items()}
    policy = Policy(
        priority=whole(body.priority, join(field, "priority")),
        when=body.when or "",
        filter=body.filter or "",
        score=body.score or "",
        gate=body.gate or "",
        open_after=_seconds(body.open_after, join(field, "open_after")),
        close_after=_seconds(body.close_after, join(field, "close_after")),
        wake_rate=body.wake_rate or 0.0,
        url="" if body.url is None else _url(body.url, join(field, "url")),
        command=() if body.command is None else _command(body.command, join(field, "command")),
        timeout=_timeout(body.timeout, join(field, "timeout")),
        on_error=body.on_error or "hold",
    )
    if policy.damped and rules["gate"].reads_request:
        raise Invalid(f"{join(field, 'gate')}: a damped gate is one for all requests; move `request` into `when`")
    return policy


def policy_form(policy: Policy) -> dict[str, object]:
    """A document that can be sent again."""
    form = {"priority": policy.priority} | {
        name: value
        for name in ("when", *_KINDS, "open_after", "close_after", "wake_rate")
        if (value := getattr(policy, name))
    }
    if policy.kind == "plugin":
        return {**form, "timeout": policy.timeout or _NO_TIMEOUT, "on_error": policy.on_error}
    return {**form}


def ttl_of(body: ReadingsBody) -> float:
    seconds = DEFAULT_TTL_SECONDS if body.ttl is None else parse_duration(body.ttl, "ttl")
    if not 0 < seconds <= limits.READING_SECONDS:
        raise Invalid("ttl: must be above 0 and at most 7d")
    return seconds


def _seconds(value: object, field: str) -> float:
    return 0.0 if value is None else parse_duration(value, field)


def _timeout(value: object, field: str) -> float | None:
    if value is None:
        return Policy().timeout
    if value == _NO_TIMEOUT:
        return None
    if not 0 < (seconds := parse_duration(value, field)) <= limits.PLUGIN_SECONDS:
        raise Invalid(f'{field}: must be above 0 and at most {limits.PLUGIN_SECONDS:g}s, or "{_NO_TIMEOUT}"')
    return seconds


def _url(url: str, field: str) -> str:
    check_text(url, field, limits.URL_CHARS)
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and " " not in url
    except ValueError:
        usable = False
    if not usable:
        raise Invalid(f"{field}: {shown(url)} is not an http or https URL")
    if parts.username is not None:
        raise Invalid(f"{field}: every reader of policies would see its user and password; leave them out")
    return url


def _command(command: str | list[str], field: str) -> tuple[str, ...]:
    words = [command] if isinstance(command, str) else command
    if not 0 < len(words) <= _MOST_WORDS or not words[0]:
        raise Invalid(f"{field}: give a program's name, or a list of it and up to {_MOST_WORDS - 1} arguments")
    return tuple(check_text(word, field, limits.URL_CHARS) for word in words)
