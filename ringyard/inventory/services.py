"""What a unit's [Service] section tells a worker to do. It is checked when submitted, and read again on the host."""

import math
import re
import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from msgspec import Struct

from ringyard.inventory import unit_syntax as syntax
from ringyard.inventory.unit_syntax import Section, last, listed
from scheduler.model.errors import Invalid
from scheduler.model.names import did_you_mean, shown

HOST_SPECIFIERS = "Hmhut"
"""The host's name and machine id, the user's home and name, and the runtime folder."""
VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
LONGEST_STOP_SECONDS = 90.0
"""New jobs on its host wait for a unit that is stopping."""

_PATH_TESTS = (
    *("PathExists", "PathExistsGlob", "PathIsDirectory", "PathIsSymbolicLink"),
    *("DirectoryNotEmpty", "FileNotEmpty", "FileIsExecutable"),
)
CONDITIONS = tuple(kind + test for kind in ("Condition", "Assert") for test in (*_PATH_TESTS, "Host"))
"""These and `Requires` are written in [Unit], and travel with the settings of [Service]."""

_EXEC = ("ExecCondition", "ExecStartPre", "ExecStart", "ExecStartPost", "ExecStop", "ExecStopPost")
_WITH_SPECIFIERS = (*_EXEC, *CONDITIONS, "Environment", "EnvironmentFile", "WorkingDirectory", "User", "Group")
_COUNT_LIMITS, _SIZE_LIMITS = ("NOFILE", "NPROC"), ("AS", "CORE", "DATA", "FSIZE", "MEMLOCK", "STACK")
_APPLIED = (
    *_WITH_SPECIFIERS,
    *("Requires", "Type", "RemainAfterExit", "Restart", "RestartSec", "KillSignal"),
    *("TimeoutSec", "TimeoutStartSec", "TimeoutStopSec", "UMask", "Nice", "NoNewPrivileges"),
    *("CPUQuota", "MemoryMax", "MemoryLimit"),
    *(f"Limit{name}" for name in (*_COUNT_LIMITS, *_SIZE_LIMITS)),
)
_HARMLESS = re.compile(r"ExecReload|KillMode|PIDFile|GuessMainPID|NotifyAccess|BusName|Syslog\w+|\w+Accounting|X-.*")
"""Settings that restrict nothing, so that a unit may run without them."""
_SWITCH = re.compile(r"(?:Private|Protect|Restrict)\w+|DynamicUser|LockPersonality|MemoryDenyWriteExecute|RemoveIPC")
_TO_LOG = ("journal", "syslog", "journal+console", "syslog+console")
_AS_IT_IS = {
    "StandardInput": ("null",),
    "StandardOutput": _TO_LOG,
    "StandardError": (*_TO_LOG, "inherit"),
    "StartLimitInterval": ("0",),
    "TasksMax": ("infinity",),
}
"""Values that ask for what a worker does anyway."""
_TYPES = ("simple", "exec", "forking", "oneshot", "dbus", "notify", "notify-reload", "idle")
_RESTARTS = ("no", "always", "on-success", "on-failure", "on-abnormal", "on-abort", "on-watchdog")
_KILL_SIGNALS = tuple(f"SIG{name}" for name in ("TERM", "INT", "QUIT", "HUP", "USR1", "USR2", "WINCH", "ABRT", "KILL"))
_REFERENCE = re.compile(rf"\$(?:\$|\{{({VARIABLE.pattern})\}})")
_RESTART_SECONDS = 0.1

_IN_QUOTES = r"""'([^']*+)'?|"((?:[^"\\]|\\.)*+)"?"""
_FILE_LINE = re.compile(
    rf"[ \t]*+(?P<name>[^=\n#;]*+)=(?P<quoted>(?:[ \t]*+(?:{_IN_QUOTES}))*)"
    r"[ \t]*+(?P<bare>(?:[ \t]*+(?:[^\\\n]|\\.))*+)|[^\n]++",
    re.DOTALL,
)


@dataclass(frozen=True)
class Command:
    program: str
    arguments: list[str]
    """From the zeroth on, with their variables still in them."""
    may_fail: bool
    literal: bool


class Condition(Struct, frozen=True):
    """One `Condition...` or `Assert...` setting."""

    setting: str
    value: str
    """As written, with any `|` and `!`."""

    @property
    def subject(self) -> str:
        return self.value.removeprefix("|").lstrip().removeprefix("!").lstrip()

    @property
    def negated(self) -> bool:
        return self.value.removeprefix("|").lstrip().startswith("!")


class Restrictions(Struct, frozen=True):
    """What each of a unit's processes takes on before its exec."""

    umask: int | None = None
    nice: int | None = None
    no_new_privileges: bool = False
    limits: dict[str, tuple[int | None, int | None]] = {}
    """Soft and hard, by a name such as NOFILE. None is no limit."""


@dataclass(frozen=True)
class Service:
    commands: dict[str, list[Command]]
    """By setting, such as ExecStart."""
    environment: dict[str, str]
    environment_files: list[str]
    conditions: list[Condition]
    requires: list[str]
    """Units of the host's own systemd."""
    folder: str
    user: str
    group: str
    restrictions: Restrictions
    type: str
    remains: bool
    restart: str
    restart_seconds: float
    start_seconds: float
    """0 is no limit."""
    stop_seconds: float
    stop_signal: int
    ignored: list[str]


def parse_service(section: Section, field: str, host: Mapping[str, str] | None = None) -> Service:
    """`field` goes before a setting's name in an error. `host` has the values of `HOST_SPECIFIERS`."""
    if refused := [key for key in section if not _is_allowed(key, section)]:
        raise unsupported(refused, field, _APPLIED)
    for key in _WITH_SPECIFIERS:
        for value in section.get(key, ()):
            syntax.check_specifiers(value, HOST_SPECIFIERS, field + key)
    specifiers = {**(host or dict.fromkeys("ht", "/")), "%": "%"}
    kind = _one_of(last(section, "Type") or "simple", _TYPES, f"{field}Type")
    commands = {
        key: [command for line in listed(section, key) for command in _commands(line, specifiers, field + key)]
        for key in _EXEC
    }
    if len(commands["ExecStart"]) != 1 and not (kind == "oneshot" and commands["ExecStart"]):
        raise Invalid(f"{field}ExecStart: give one command; only Type=oneshot takes several")
    files = [syntax.substitute(path, specifiers) for path in listed(section, "EnvironmentFile")]
    for path in files:
        _check_absolute(path.removeprefix("-"), f"{field}EnvironmentFile")
    start_seconds, stop_seconds = (_timeout(section, key, field) for key in ("TimeoutStartSec", "TimeoutStopSec"))
    restart_span = last(section, "RestartSec") or str(_RESTART_SECONDS)
    stop_signal = "SIG" + (last(section, "KillSignal") or "TERM").removeprefix("SIG")
    return Service(
        commands=commands,
        environment=_environment(listed(section, "Environment"), specifiers, f"{field}Environment"),
        environment_files=files,
        conditions=_conditions(section, specifiers, field),
        requires=[name for line in listed(section, "Requires") for name in line.split()],
        folder=syntax.substitute(last(section, "WorkingDirectory"), specifiers),
        user=syntax.substitute(last(section, "User"), specifiers),
        group=syntax.substitute(last(section, "Group"), specifiers),
        restrictions=_restrictions(section, field),
        type=kind,
        remains=syntax.parse_boolean(last(section, "RemainAfterExit") or "no", f"{field}RemainAfterExit"),
        restart=_one_of(last(section, "Restart") or "no", _RESTARTS, f"{field}Restart"),
        restart_seconds=min(syntax.parse_span(restart_span, f"{field}RestartSec"), 86_400),
        start_seconds=start_seconds,
        stop_seconds=min(stop_seconds or LONGEST_STOP_SECONDS, LONGEST_STOP_SECONDS),
        stop_signal=signal.Signals[_one_of(stop_signal, _KILL_SIGNALS, f"{field}KillSignal")].value,
        ignored=[key for key in section if _HARMLESS.fullmatch(key)],
    )


def unsupported(keys: Sequence[str], field: str, known: Sequence[str]) -> Invalid:
    """The refusal of settings that a worker would have to leave out."""
    hint = did_you_mean(keys[0], known) if len(keys) == 1 else ""
    return Invalid(f"{field}{', '.join(keys)}: a worker cannot apply this, and runs no unit with a part left out{hint}")


def _is_allowed(key: str, section: Section) -> bool:
    value = last(section, key)
    if key in _APPLIED or _HARMLESS.fullmatch(key):
        return True
    return value.lower() in (syntax.FALSE if _SWITCH.fullmatch(key) else _AS_IT_IS.get(key, ()))


def _timeout(section: Section, key: str, field: str) -> float:
    key = key if last(section, key) else "TimeoutSec"
    seconds = syntax.parse_span(last(section, key) or "0", field + key)
    return 0.0 if math.isinf(seconds) else seconds


def _conditions(section: Section, specifiers: Mapping[str, str], field: str) -> list[Condition]:
    conditions = [
        Condition(key, syntax.substitute(value, specifiers)) for key in CONDITIONS for value in listed(section, key)
    ]
    for each in conditions:
        if each.setting.endswith(_PATH_TESTS):
            _check_absolute(each.subject, field + each.setting)
    return conditions


def _check_absolute(path: str, field: str) -> None:
    if not path.startswith("/") or "\0" in path:
        raise Invalid(f"{field}: {shown(path)} is not an absolute path")


def _restrictions(section: Section, field: str) -> Restrictions:
    umask, nice = last(section, "UMask"), last(section, "Nice")
    if not re.fullmatch(r"0?[0-7]{0,3}", umask):
        raise Invalid(f"{field}UMask: {shown(umask)} is not a mask such as 0077")
    if not re.fullmatch(r"(?:\+?1?[0-9])?", nice):
        raise Invalid(f"{field}Nice: {shown(nice)} is not from 0 to 19")
    limits = {}
    for name in (*_COUNT_LIMITS, *_SIZE_LIMITS):
        if value := last(section, key := f"Limit{name}"):
            soft, _, hard = value.partition(":")
            limits[name] = _limit(soft, field + key), _limit(hard or soft, field + key)
    return Restrictions(
        int(umask, 8) if umask else None,
        int(nice) if nice else None,
        syntax.parse_boolean(last(section, "NoNewPrivileges") or "no", f"{field}NoNewPrivileges"),
        limits,
    )


def _limit(text: str, field: str) -> int | None:
    return None if text == "infinity" else min(syntax.parse_size(text, field), 2**62)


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
    return Command(program, arguments, may_fail="-" in prefixes, literal=":" in prefixes)


def _environment(lines: list[str], specifiers: Mapping[str, str], field: str) -> dict[str, str]:
    environment = {}
    for word in (word for line in lines for word in syntax.split_words(line, field)):
        name, equals, value = syntax.substitute(word, specifiers).partition("=")
        if not equals or not VARIABLE.fullmatch(name) or "\0" in value:
            raise Invalid(f'{field}: {shown(word)} is not NAME=value; quote one with spaces whole, as "A=b c"')
        environment[name] = value
    return environment


def expand(arguments: Sequence[str], environment: Mapping[str, str]) -> list[str]:
    """From the zeroth on. `${NAME}` stays within its word; `$NAME`, as a word, gives any number of them."""
    expanded = [arguments[0]]
    for word in arguments[1:]:
        if word.startswith("$") and VARIABLE.fullmatch(word[1:]):
            expanded += syntax.split_words(environment.get(word[1:], ""), word)
        else:
            expanded.append(_REFERENCE.sub(lambda match: environment.get(match[1], "") if match[1] else "$", word))
    return expanded


def parse_environment_file(text: str) -> dict[str, str]:
    """Assignments of NAME=value, whose quotes may span lines. As in systemd, any other line is passed over."""
    environment = {}
    for line in _FILE_LINE.finditer(text.replace("\r\n", "\n")):
        if VARIABLE.fullmatch(name := (line["name"] or "").strip()):
            parts = re.findall(_IN_QUOTES, line["quoted"], re.DOTALL)
            quoted = "".join(single + re.sub(r'\\(?:\n|(["\\`$]))', r"\1", double) for single, double in parts)
            environment[name] = quoted + re.sub(r"\\(?:\n|(.))", r"\1", line["bare"])
    return environment


def check_single_lines(environment: Mapping[str, str], field: str) -> None:
    """For a container's variables, which its engine reads from a file with one on each line."""
    for name, value in environment.items():
        if "\n" in value or "\r" in value:
            raise Invalid(f"{field}.{name}: a container's variable cannot hold a line break; encode it, as in base64")
