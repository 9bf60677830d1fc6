"""Turn what `sinfo` prints, as a table or as JSON, into the records that slurm.conf would give."""

from collections.abc import Iterator, Mapping
from typing import Any

from ringyard.inventory.cells import NAMES_OF_SUMS
from ringyard.inventory.rows import Table
from ringyard.inventory.slurm_syntax import NODE, NOTHING, Record
from ringyard.inventory.structured import entries_in
from scheduler.errors import Invalid
from scheduler.names import shown

# For each key of slurm.conf: its headers in a table; its fields in JSON that lists `nodes`, and in JSON that lists
# `sinfo`. The first that has a value counts.
_FIELDS = {
    NODE: ("NODELIST", "HOSTNAMES", "name", "nodes.nodes"),
    "cpus": ("CPUS", "cpus.minimum", "cpus"),
    "cpuefctv": ("effective_cpus",),
    "realmemory": ("MEMORY", "real_memory", "memory.minimum"),
    "memspeclimit": ("specialized_memory",),
    "tmpdisk": ("TMP_DISK", "temporary_disk", "disk.minimum"),
    "gres": ("GRES", "gres.total", "gres"),
    "features": (
        *("ACTIVE_FEATURES", "AVAIL_FEATURES", "FEATURES"),
        *("active_features", "features.active", "features.total", "features"),
    ),
    "partitions": ("PARTITION", "partitions", "partition.name"),
    "state": ("STATE", "state", "node.state"),
    "stateflags": ("state_flags",),
}
_SIZES = ("cpus", "realmemory", "tmpdisk")
_COMMAND = "sinfo -N -o '%N|%c|%m|%d|%G|%f|%P|%T'"


def is_header(cells: list[str]) -> bool:
    """sinfo writes capitals. A table of someone's own may have the same words, but its memory is not in MiB."""
    return "CPUS" in cells and ("NODELIST" in cells or "HOSTNAMES" in cells)


def is_from_slurm(documents: list[Any]) -> bool:
    whole = documents[0] if len(documents) == 1 and isinstance(documents[0], dict) else {}
    return "sinfo" in whole or ("nodes" in whole and ("meta" in whole or "errors" in whole))


def records_in_table(table: Table, source: str) -> Iterator[Record]:
    headers = [header.upper().replace(" ", "_") for header in _without_empty_end(table.header.cells)]
    for row in table.rows:
        place, cells = f"{source}, line {row.line}", _without_empty_end(row.cells)
        if cells[0].startswith("#"):
            continue
        # sinfo quotes nothing, so a value that holds the separator moves those after it.
        if len(cells) > len(headers) and headers[-1] != "REASON":
            raise Invalid(f"{place}: has more values than the header has columns; save what {_COMMAND} prints")
        if len(row.cells) < len(headers) and table.delimiter:
            raise Invalid(f"{place}: has fewer values than the header has columns; is the file cut short?")
        yield _record(dict(zip(headers, row.cells, strict=False)), place)


def records_in_json(whole: dict[str, Any], source: str) -> Iterator[Record]:
    if whole.get("errors"):
        raise Invalid(f"{source}: Slurm reported an error, so nodes may be missing: {shown(whole['errors'])}")
    section = "sinfo" if "sinfo" in whole else "nodes"
    for entry in entries_in(whole[section], section, source):
        values = dict(_flattened(entry.document))
        for size in ("cpus", "memory", "disk"):
            if values.get(f"{size}.minimum") != values.get(f"{size}.maximum", values.get(f"{size}.minimum")):
                raise _unlike_nodes(entry.place)
        if values.get("nodes.total") != "0":  # An empty partition.
            yield _record(values, entry.place)


def _record(values: Mapping[str, str], place: str) -> Record:
    settings = {}
    for key, names in _FIELDS.items():
        if present := [values[name] for name in names if name in values]:
            settings[key] = next((value for value in present if value and value not in NOTHING), "")
    if not settings.get(NODE) or not settings.get("cpus"):
        raise Invalid(f"{place}: lacks the node's name or its CPUs; save what {_COMMAND} prints")
    if settings[NODE].lower().rstrip(":") in NAMES_OF_SUMS:
        raise Invalid(f"{place}: {shown(settings[NODE])} looks like a row of sums; remove the row")
    if any(settings.get(key, "").endswith("+") for key in _SIZES):
        raise _unlike_nodes(place)
    if flags := settings.pop("stateflags", ""):
        settings["state"] = f"{settings.get('state', '')},{flags}"
    if "partitions" in settings:
        settings["partitions"] = settings["partitions"].removesuffix("*")  # It marks the default one.
    return Record(place, settings)


def _flattened(fields: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    for key, value in fields.items():
        if isinstance(value, dict) and "number" in value:
            value = value["number"]
        if isinstance(value, dict):
            yield from ((f"{key}.{inner}", text) for inner, text in _flattened(value))
        elif value is not None:
            yield key, ",".join(map(str, value)) if isinstance(value, list) else str(value)


def _without_empty_end(cells: list[str]) -> list[str]:
    return cells[: max(at for at, cell in enumerate(cells) if cell) + 1]


def _unlike_nodes(place: str) -> Invalid:
    return Invalid(f"{place}: stands for nodes of different sizes; give sinfo the option -N, for one line a node")
