"""Read a fleet unit file as a request."""

import re
from decimal import Decimal
from pathlib import Path
from typing import Any

from ringyard.inventory import unit_syntax as syntax
from ringyard.inventory.services import CONDITIONS, parse_service, unsupported
from ringyard.inventory.text import read_text
from ringyard.inventory.unit_syntax import Section, last
from scheduler.model import limits
from scheduler.model.errors import Invalid, TooLarge
from scheduler.model.hosts import HOST_LABEL
from scheduler.model.names import check_name, did_you_mean, shown

MACHINE_ID_LABEL = "ringyard/machine-id"

_SUFFIXES = (".service", ".socket", ".device", ".mount", ".automount", ".timer", ".path")
_FLEET = "X-Fleet"
_OPTIONS = ("MachineID", "MachineOf", "MachineMetadata", "Conflicts", "Global")
_OLD_NAMES = {"X-Conflicts": "Conflicts"} | {f"X-Condition{name}": name for name in _OPTIONS[:3]}
_DEPENDENCIES = ("Requires", "Requisite", "BindsTo", "PartOf")
_HARMLESS = re.compile(r"Description|Documentation|After|Before|Wants|DefaultDependencies|SourcePath|X-.*")
_MACHINE_ID = re.compile(r"[0-9a-f]{32}")
_PERCENTAGE = re.compile(r"([0-9]{1,9}(?:\.[0-9])?)%")
_FILE_CHARS = 16 * limits.ANNOTATION_BYTES


def is_unit_file(path: Path) -> bool:
    return path.suffix in _SUFFIXES


def read_unit(path: Path) -> dict[str, Any]:
    """`web@1.service` is made from the template `web@.service` beside it, unless it has a file of its own."""
    name = check_name(path.name, str(path))
    prefix, at, instance = path.stem.partition("@")
    if at and not instance:
        raise Invalid(f"{path}: is a template; name an instance of it, such as {prefix}@1{path.suffix}")
    template = path.with_name(f"{prefix}@{path.suffix}")
    source = template if at and not path.exists() and template.exists() else path
    sections = _read_sections(source)
    specifiers = {"n": name, "N": path.stem, "p": prefix, "i": instance}
    specifiers |= {"P": prefix.replace("-", "/"), "I": instance.replace("-", "/")}
    field = f"{source}: [{_FLEET}] "
    options = _options(sections.get(_FLEET, {}), specifiers, field)
    unit, service = (_substituted(sections.get(each, {}), specifiers) for each in ("Unit", "Service"))
    request: dict[str, Any] = {
        "id": name,
        "resources": _resources(service, f"{source}: [Service] "),
        "unit": _rules(name, options, field),
        "wait": "forever",
        "annotations": {"unit": sections},
    }
    if where := _where(options, field):
        request["where"] = where
    if path.suffix == ".service" and syntax.listed(service, "ExecStart"):
        parse_service(service, f"{source}: [Service] ")
        service |= _prerequisites(unit, options["MachineOf"], f"{source}: [Unit] ")
        parse_service(service, f"{source}: [Unit] ")
        request["run"] = {"service": service}
    return request


def _read_sections(path: Path) -> dict[str, Section]:
    text = read_text(path)
    if len(text) > _FILE_CHARS:
        raise TooLarge(f"{path}: is too long; a unit's settings must fit {limits.ANNOTATION_BYTES} bytes")
    sections = syntax.parse_sections(text, str(path))
    if not sections:
        raise Invalid(f"{path}: is empty")
    for name in sections:  # Passed over as a custom section, its rules would be lost without a word.
        for meant in (_FLEET, "Unit", "Service"):
            if name != meant and re.sub(r"[\W_]", "", name).lower() == meant.replace("-", "").lower():
                raise Invalid(f"{path}: the section [{name}] must be written [{meant}]")
    for key in sections.get("Service", ()):
        if key != "ExecStart" and key.lower() == "execstart":  # It would get a host, and run nothing.
            raise Invalid(f"{path}: [Service] {key} must be written ExecStart")
    return sections


def _substituted(section: Section, specifiers: dict[str, str]) -> Section:
    return {key: [syntax.substitute(value, specifiers) for value in values] for key, values in section.items()}


def _prerequisites(unit: Section, machine_of: list[str], field: str) -> Section:
    """What [Unit] asks of a host before a start. `MachineOf` already ties it to the units that it names."""
    refused = [
        key
        for key in unit
        if last(unit, key)
        and not (key in (*CONDITIONS, *_DEPENDENCIES) or _HARMLESS.fullmatch(key))
        and (key.removesuffix("Sec"), last(unit, key)) != ("StartLimitInterval", "0")
    ]
    if refused:
        raise unsupported(refused, field, (*CONDITIONS, *_DEPENDENCIES))
    others = {key: sorted(set(" ".join(unit.get(key, ())).split()) - set(machine_of)) for key in _DEPENDENCIES}
    for key in ("BindsTo", "PartOf"):
        if others[key]:
            raise Invalid(f"{field}{key}: a unit stops only with those in its MachineOf; add {others[key][0]} there")
    settings = {key: unit[key] for key in CONDITIONS if key in unit}
    required = others["Requires"] + others["Requisite"]
    return settings | {"Requires": required} if required else settings


def _options(section: Section, specifiers: dict[str, str], field: str) -> Section:
    options: Section = {name: [] for name in _OPTIONS}
    for key in section:
        if (name := _OLD_NAMES.get(key, key)) not in options:
            hint = did_you_mean(key, _OPTIONS) or f"; the options are {', '.join(_OPTIONS)}"
            raise Invalid(f"{field}has the unknown option {shown(key)}{hint}")
        for line in syntax.listed(section, key):
            syntax.check_specifiers(line, "".join(specifiers), field + key)
            words = syntax.split_words(line, field + key)
            options[name] += [syntax.substitute(word, specifiers | {"%": "%"}) for word in words]
    return options


def _rules(name: str, options: Section, field: str) -> dict[str, Any]:
    everywhere = syntax.parse_boolean(last(options, "Global") or "no", f"{field}Global")
    for other in ("MachineID", "MachineOf"):
        if everywhere and options[other]:
            raise Invalid(f"{field}{other}: cannot be combined with Global")
    if name in options["MachineOf"]:
        raise Invalid(f"{field}MachineOf: forms a cycle: {name} -> {name}")
    rules = {"machine_of": options["MachineOf"], "conflicts": options["Conflicts"], "global": everywhere}
    return {key: value for key, value in rules.items() if value}


def _where(options: Section, field: str) -> dict[str, list[str]]:
    """Every key must match, each with any of its values."""
    where: dict[str, list[str]] = {}
    for pair in options["MachineMetadata"]:
        key, _, value = pair.partition("=")
        if not key or not value or key[-1] in "!<>" or value[0] == "=":
            raise Invalid(f"{field}MachineMetadata: {shown(pair)} is not key=value")
        where.setdefault(key, []).append(value)
    if len(set(options["MachineID"])) > 1:
        raise Invalid(f"{field}MachineID: names more than one machine")
    for machine in options["MachineID"][:1]:
        key = MACHINE_ID_LABEL if _MACHINE_ID.fullmatch(machine) else HOST_LABEL
        if machine not in where.get(key, [machine]):
            raise Invalid(f"{field}MachineID: {shown(machine)} is ruled out by MachineMetadata")
        where[key] = [machine]
    return where


def _resources(service: Section, field: str) -> dict[str, str]:
    resources = {}
    if quota := last(service, "CPUQuota"):
        if not (match := _PERCENTAGE.fullmatch(quota)):
            raise Invalid(f"{field}CPUQuota: {shown(quota)} is not a percentage such as 150%")
        resources["cpu"] = str(Decimal(match[1]) / 100)
    key = "MemoryMax" if last(service, "MemoryMax") else "MemoryLimit"
    if (size := last(service, key)) not in ("", "infinity"):
        resources["memory"] = f"{syntax.parse_size(size, field + key)}B"
    return resources
