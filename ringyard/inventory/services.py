"""What a unit's [Service] section tells a worker to do. It is checked when submitted, and read again on the host."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from ringyard.inventory import unit_syntax as syntax
from ringyard.inventory.unit_syntax import Section, last, listed
from scheduler.errors import Invalid
from scheduler.names import shown

HOST_SPECIFIERS = "Hmhut"
"""The host's name and machine id, the user's home and name, and the runtime folder."""
VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")

_EXEC = ("ExecStartPre", "ExecStart", "ExecStartPost", "ExecStop", "ExecStopPost")
_WITH_SPECIFIERS = (*_EXEC, "Environment", "EnvironmentFile", "WorkingDirectory", "User")
_APPLIED = (*_WITH_SPECIFIERS, "Type", "RemainAfterExit", "Restart", "RestartSec", "TimeoutStopSec")
_BOOKED = ("CPUQuota", "MemoryMax", "MemoryLimit")
_TYPES = ("simple", "exec", "forking", "oneshot", "dbus", "notify", "notify-reload", "idle")
_RESTARTS = ("no", "always", "on-success", "on-failure", "on-abnormal", "on-abort", "on-watchdog")
_REFERENCE = re.compile(rf"\$(?:\$|\{{({VARIABLE.pattern})\}})")
_RESTART_SECONDS, _STOP_SECONDS = 0.1, 90.0


@dataclass(frozen=True)
class Command:
    words: tuple[str, ...]
    """The program, and then its arguments from the zeroth on."""
    may_fail: bool
    literal: bool

    def arguments(self, environment: Mapping[str, str]) -> list[str]:
        """From the zeroth on. `${NAME}` stays within its word; `$NAME`, as a word, gives any number of them."""
        arguments = [self.words[1]]
        for word in self.words[2:]:
            if self.literal:
                arguments.append(word)
            elif word.startswith("$") and VARIABLE.fullmatch(word[1:]):
                arguments += syntax.split_words(environment.get(word[1:], ""), word)
            else:
                arguments.append(_REFERENCE.sub(lambda match: environment.get(match[1], "") if match[1] else "$", word))
        return arguments


@dataclass(frozen=True)
class Service:
    commands: dict[str, list[Command]]
    """By setting, such as ExecStart."""
    environment: dict[str, str]
    environment_files: list[str]
    folder: str
    user: str
    type: str
    remains: bool
    restart: str
    restart_seconds: float
    stop_seconds: float
    ignored: list[str]


def parse_service(section: Section, field: str, host: Mapping[str, str] | None = None) -> Service:
    """`field` goes before a setting's name in an error. `host` has the values of `HOST_SPECIFIERS`."""
    for key in _WITH_SPECIFIERS:
        for value in section.get(key, ()):
            syntax.check_specifiers(value, HOST_SPECIFIERS, field + key)
    specifiers = {**(host or {}), "%": "%"}
    kind = _one_of(last(section, "Type") or "simple", _TYPES, f"{field}Type")
    commands = {
        key: [command for line in listed(section, key) for command in _commands(line, specifiers, field + key)]
        for key in _EXEC
    }
    if len(commands["ExecStart"]) != 1 and not (kind == "oneshot" and commands["ExecStart"]):
        raise Invalid(f"{field}ExecStart: give one command; only Type=oneshot takes several")
    stop_seconds = syntax.parse_span(last(section, "TimeoutStopSec") or "0", f"{field}TimeoutStopSec")
    restart_span = last(section, "RestartSec") or str(_RESTART_SECONDS)
    return Service(
        commands=commands,
        environment=_environment(listed(section, "Environment"), specifiers, f"{field}Environment"),
        environment_files=[syntax.substitute(path, specifiers) for path in listed(section, "EnvironmentFile")],
        folder=syntax.substitute(last(section, "WorkingDirectory"), specifiers),
        user=syntax.substitute(last(section, "User"), specifiers),
        type=kind,
        remains=syntax.parse_boolean(last(section, "RemainAfterExit") or "no", f"{field}RemainAfterExit"),
        restart=_one_of(last(section, "Restart") or "no", _RESTARTS, f"{field}Restart"),
        restart_seconds=min(syntax.parse_span(restart_span, f"{field}RestartSec"), 86_400),
        stop_seconds=min(stop_seconds or _STOP_SECONDS, _STOP_SECONDS),  # Its room is free already.
        ignored=[key for key in section if key not in (*_APPLIED, *_BOOKED)],
    )


def _one_of(value: str, allowed: tuple[str, ...], field: str) -> str:
    if value not in allowed:
        raise Invalid(f"{field}: {shown(value)} is not one of {', '.join(allowed)}")
    return value


def _commands(line: str, specifiers: Mapping[str, str], field: str) -> list[Command]:
    groups: list[list[str]] = [[]]
    for word in syntax.raw_words(line, field):
        groups.append([]) if word == ";" else groups[-1].append(syntax.substitute(syntax.unquote(word), specifiers))
    return [_command(words, field) for words in groups if words]


def _command(words: list[str], field: str) -> Command:
    program = words[0].lstrip("-@:+!")
    prefixes = words[0].removesuffix(program)
    arguments = words[1:] if "@" in prefixes else [program, *words[1:]]
    if not program or not arguments or program.startswith("$") or any("\0" in word for word in words):
        raise Invalid(f"{field}: {shown(' '.join(words))} is not a program and its arguments")
    return Command((program, *arguments), may_fail="-" in prefixes, literal=":" in prefixes)


def _environment(lines: list[str], specifiers: Mapping[str, str], field: str) -> dict[str, str]:
    environment = {}
    for word in (word for line in lines for word in syntax.split_words(line, field)):
        name, equals, value = syntax.substitute(word, specifiers).partition("=")
        if not equals or not VARIABLE.fullmatch(name) or "\0" in value:
            raise Invalid(f'{field}: {shown(word)} is not NAME=value; quote one with spaces whole, as "A=b c"')
        environment[name] = value
    return environment


def parse_environment_file(text: str) -> dict[str, str]:
    """Lines of NAME=value. As in systemd, any other line is passed over."""
    environment = {}
    for line in text.replace("\\\n", "").splitlines():
        name, equals, value = (part.strip() for part in line.partition("="))
        if equals and VARIABLE.fullmatch(name):
            quote = value[0] if len(value) > 1 and value[0] == value[-1] and value[0] in "'\"" else ""
            escape = r'\\(["\\`$])' if quote else r"\\(.)"
            value = value[1:-1] if quote else value
            environment[name] = value if quote == "'" else re.sub(escape, r"\1", value)
    return environment
