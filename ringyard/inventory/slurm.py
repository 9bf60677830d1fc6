"""The reader of Slurm's nodes, from slurm.conf, `scontrol show nodes` or `sinfo`."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

from ringyard.bridges.hosts import CORDONED
from ringyard.inventory.columns import NAMES_OF_SUMS
from ringyard.inventory.documents import entries_in
from ringyard.inventory.entries import CORDON_MARK, Inventory, InventoryEntry
from ringyard.inventory.ranges import NAMES_IN_FILE, Expander, spans
from ringyard.inventory.rows import Table
from ringyard.inventory.text import read_text
from scheduler.model.amounts import BYTE_RESOURCES, GPU
from scheduler.model.errors import Invalid, TooLarge
from scheduler.model.names import did_you_mean, shown

NODE, PARTITION, NODE_SET, DOWN = "nodename", "partitionname", "nodeset", "downnodes"
NOTHING = ("(null)", "N/A")

_INCLUDES = 100
_STARTS_NODE = re.compile(r"^[ \t]*NodeName[ \t]*=", re.IGNORECASE | re.MULTILINE)
_FIRST_KEY = re.compile(r"(\w+)\s*\+?=")
_SETTING = re.compile(r'\s*(\w+)\s*=(?:\s*"([^"]*)"|\s*(?!\w+\s*=)([^\s"]+)|)(?=\s|$)')
_INCLUDE = re.compile(r'include\s+"?([^"]+)"?', re.IGNORECASE)
_COMMENT = re.compile(r"(?<!\\)#.*")
_REPORTED = re.compile(r"(?<!\S)(\w+)=(\S*)")
_FREE_TEXT = re.compile(r"\s(?:Reason|Comment|Extra)=")


@dataclass(frozen=True)
class SlurmRecord:
    place: str
    settings: dict[str, str]
    """By key in lower case. The first says what the record is."""

    @property
    def kind(self) -> str:
        return next(iter(self.settings))


def has_node_lines(text: str) -> bool:
    return bool(_STARTS_NODE.search(text))


def records_in(text: str, source: str, folder: Path) -> Iterator[SlurmRecord]:
    return _reported(text, source) if re.search(r"\sCPUTot=", text) else _configured(text, source, folder, count(1))


def _reported(text: str, source: str) -> Iterator[SlurmRecord]:
    starts, line, counted = [match.start() for match in _STARTS_NODE.finditer(text)], 1, 0
    for start, end in zip(starts, [*starts[1:], len(text)], strict=False):
        line, counted = line + text.count("\n", counted, start), start
        settings: dict[str, str] = {}
        for key, value in _REPORTED.findall(_FREE_TEXT.split(text[start:end])[0]):
            settings.setdefault(key.lower(), "" if value in NOTHING else value)
        if not {NODE, "cputot", "realmemory", "state"} <= settings.keys():
            raise Invalid(f"{source}, line {line}: the node lacks CPUTot, RealMemory or State; is the file cut short?")
        yield SlurmRecord(f"{source}, line {line}", settings)


def _configured(text: str, source: str, folder: Path, includes: Iterator[int]) -> Iterator[SlurmRecord]:
    for number, line in _whole_lines(text):
        place, first = f"{source}, line {number}", _FIRST_KEY.match(line)
        if included := _INCLUDE.fullmatch(line):
            if next(includes) > _INCLUDES:
                raise TooLarge(f"{place}: is past the limit of {_INCLUDES} included files; does one include itself?")
            path = _find(included[1], folder, place)
            yield from _configured(read_text(path), str(path), folder, includes)
        elif not first:
            raise Invalid(f"{place}: {shown(line)} is not Key=Value; if it is a remark, start the line with #")
        elif first[1].lower() in (NODE, PARTITION, NODE_SET, DOWN):
            yield SlurmRecord(place, _settings(line, place))
        elif first[1].lower() in ("cpus", "realmemory", "gres", "feature", "features", "sockets", "tmpdisk", "state"):
            raise Invalid(f"{place}: {shown(line)} belongs to no node; end the line before it with a backslash")


def _find(name: str, folder: Path, place: str) -> Path:
    """A configuration that was copied from its cluster has its parts beside it, not where it says."""
    for path in (folder / name, folder / Path(name).name):
        try:
            if path.is_file():
                return path
        except OSError:
            continue
    raise Invalid(f"{place}: the included file {shown(name)} is missing; copy it beside this one, or drop the line")


def _whole_lines(text: str) -> Iterator[tuple[int, str]]:
    parts: list[str] = []
    for number, written in enumerate([*text.split("\n"), ""], start=1):
        line = _COMMENT.sub("", written).replace("\\#", "#").rstrip()
        parts.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            if whole := "".join(parts).strip():
                yield number - len(parts) + 1, whole
            parts = []


def _settings(line: str, place: str) -> dict[str, str]:
    settings, position = dict[str, str](), 0
    while position < len(line):
        if not (match := _SETTING.match(line, position)):
            raise Invalid(f"{place}: {shown(line[position:].strip())} is not Key=Value")
        if (key := match[1].lower()) in settings:
            raise Invalid(f"{place}: {match[1]} is given twice")
        settings[key], position = match[2] or match[3] or "", match.end()
    return settings


_SYNONYMS = {"procs": "cpus", "cputot": "cpus", "feature": "features", "activefeatures": "features"}
_SOCKETS = {"sockets", "socketsperboard"}
_SHAPE = ("Boards", "Sockets", "SocketsPerBoard", "CoresPerSocket", "ThreadsPerCore")
_READ = (*_SHAPE, "CPUs", "RealMemory", "TmpDisk", "Gres", "Features", "State")
_READ_TOO = ("MemSpecLimit", "CoreSpecCount", "CpuSpecList")
_UNREAD = (NODE, "nodehostname", "nodeaddr", "bcastaddr", "cpubind", "port", "reason", "weight", "tresweights")
_KNOWN = {key.lower() for key in (*_READ, *_READ_TOO)}
# sinfo shortens the words, and adds a sign for no response, power saving or maintenance.
_OUT_OF_SERVICE = re.compile(r"DOWN|DRAIN|DRNG|FAIL|FUTU?R|MAINT|RESPOND|INVAL|POW_DN|^CLOUD$|[*~%!$]", re.IGNORECASE)
_GIVEN_IN_FULL = {
    "state": (CORDON_MARK,),
    "features": ("labels.feature/",),
    "partitions": ("labels.partition/",),
    "gres": (f"resources.{GPU}", "labels.gpu_model", "labels.gres/"),
}
_GRES_COUNT = re.compile(r"([0-9]{1,18})([KMGTP]?)", re.IGNORECASE)
_SLICES_OF_GPUS = ("mps", "shard")
_MOST_CPUS = 2**16
_MENTIONS = 10 * NAMES_IN_FILE


def read_slurm(text: str, source: str, folder: Path) -> Inventory:
    records = list(records_in(text, source, folder))
    # In slurm.conf, a node's line is all that is said of its state, features and devices.
    unsaid = dict.fromkeys(_GIVEN_IN_FULL, "")
    if not any(record.kind == PARTITION for record in records):
        del unsaid["partitions"]
    nodes = [SlurmRecord(node.place, unsaid | node.settings) for node in _with_defaults(records, NODE)]
    inventory = _hosts_of(nodes, source)
    _label_by_other_records(records, {host.document["name"]: host.document["labels"] for host in inventory.hosts})
    return _with_cordons(inventory)


def read_sinfo(nodes: Iterable[SlurmRecord], source: str) -> Inventory:
    """sinfo lists a node once for each of its partitions."""
    inventory, first = _hosts_of(nodes, source), dict[str, InventoryEntry]()
    for host in inventory.hosts:
        same = first.setdefault(host.document["name"], host)
        if same.document["resources"] != host.document["resources"]:
            raise Invalid(f"{host.place}: gives {shown(host.document['name'])} other resources than {same.place}")
        same.document["labels"] |= host.document["labels"]
    return _with_cordons(Inventory(list(first.values()), notes=inventory.notes))


def _with_cordons(inventory: Inventory) -> Inventory:
    hosts = [replace(host, cordoned=CORDONED in host.document["labels"]) for host in inventory.hosts]
    return replace(inventory, hosts=hosts)


def _hosts_of(nodes: Iterable[SlurmRecord], source: str) -> Inventory:
    names, notes = Expander(), {f"{source}: Slurm nodes, with RealMemory and TmpDisk in MiB": None}
    hosts: list[InventoryEntry] = []
    for record, listed in [(node, names.expand(node.settings[NODE], f"{node.place}, NodeName")) for node in nodes]:
        if not listed:
            raise Invalid(f"{record.place}, NodeName: is empty")
        host = _host(record)
        complete = tuple(field for key, fields in _GIVEN_IN_FULL.items() if key in record.settings for field in fields)
        documents = ({"name": name, **host, "labels": dict(host["labels"])} for name in listed)
        hosts += (InventoryEntry(document, record.place, complete=complete) for document in documents)
        if "memory" not in host["resources"]:
            notes[f"{source}: nodes without RealMemory get no memory"] = None
        if any(_gres_parts(each)[0] in _SLICES_OF_GPUS for each in _gres_list(record)):
            notes[f"{source}: mps and shard are left out; ask for a share of a GPU instead, such as 0.25"] = None
    return Inventory(hosts, notes=list(notes))


def _with_defaults(records: list[SlurmRecord], kind: str) -> Iterator[SlurmRecord]:
    """Each DEFAULT adds to those before it, and holds for the lines below it."""
    defaults: dict[str, str] = {}
    for record in records:
        if record.kind == kind:
            if kind == NODE and "cputot" not in record.settings:
                _check_spelling(record)
            overruled = _SOCKETS if _SOCKETS & record.settings.keys() else ()
            settings = {key: value for key, value in defaults.items() if key not in overruled}
            settings |= {_SYNONYMS.get(key, key): value for key, value in record.settings.items()}
            if settings[kind].upper() == "DEFAULT":
                defaults = settings
            else:
                yield SlurmRecord(record.place, settings)


def _check_spelling(record: SlurmRecord) -> None:
    """Slurm gains keys, so only one that is nearly a key which matters here is taken for a slip."""
    for key in record.settings:
        if _SYNONYMS.get(key, key) not in _KNOWN and key not in _UNREAD and (hint := did_you_mean(key, _KNOWN)):
            raise Invalid(f"{record.place}: unknown key {shown(key)}{hint}")


def _host(node: SlurmRecord) -> dict[str, Any]:
    boards, sockets, per_board, per_socket, threads = (_number(node, key) or 1 for key in _SHAPE)
    cores = (boards * per_board if "socketsperboard" in node.settings else max(sockets, boards)) * per_socket
    cpus = _number(node, "CPUs") or cores * threads
    resources: dict[str, int | str] = {"cpu": cpus}
    reserved: dict[str, int | str] = {}
    sizes = (resources, "memory", "RealMemory"), (resources, "disk", "TmpDisk"), (reserved, "memory", "MemSpecLimit")
    for amounts, resource, key in sizes:
        if mebibytes := _number(node, key):
            amounts[resource] = f"{mebibytes}Mi"
    # Where CPUs counts cores and not threads, a core is one CPU.
    if kept := _cpus_kept(node, cpus, 1 if cpus == cores else threads):
        reserved["cpu"] = kept
    labels = {f"feature/{name}": "true" for name in _listed(node, "features")}
    labels |= {f"partition/{name}": "true" for name in _listed(node, "partitions")}
    if _OUT_OF_SERVICE.search(node.settings.get("state", "")):
        labels[CORDONED] = "true"
    counts, gres_labels = _gres(node)
    return {"resources": resources | counts, "reserved": reserved, "labels": labels | gres_labels}


def _cpus_kept(node: SlurmRecord, cpus: int, per_core: int) -> int:
    if effective := _number(node, "CPUEfctv"):
        return cpus - effective
    if listed := node.settings.get("cpuspeclist"):
        numbers = [each for each, _ in spans(listed, f"{node.place}, CpuSpecList")]
        if sum(map(len, numbers)) > _MOST_CPUS or any(each.stop > cpus for each in numbers):
            raise Invalid(f"{node.place}, CpuSpecList: {shown(listed)} is past the node's {cpus} CPUs")
        return len({number // per_core for each in numbers for number in each}) * per_core
    return _number(node, "CoreSpecCount") * per_core


def _gres(node: SlurmRecord) -> tuple[dict[str, int], dict[str, str]]:
    counts, labels, models = Counter[str](), {}, set()
    for written in _gres_list(node):
        name, *details = _gres_parts(written)
        count = _GRES_COUNT.fullmatch(details[-1]) if details else None
        kinds = [each for each in (details[:-1] if count else details) if each != "no_consume"]
        if (
            not re.fullmatch(r"[a-z0-9_./+-]+", name)
            or len(kinds) > 1
            or not all(details)
            or re.fullmatch(r"[-+.0-9]+", "" if count else "".join(kinds))
        ):
            raise Invalid(f"{node.place}, Gres: {shown(written)} is not NAME[:TYPE][:no_consume]:COUNT")
        if name == GPU:
            models.update(kinds)
        if "no_consume" in details:
            labels[f"gres/{name}"] = "true"
        elif name not in _SLICES_OF_GPUS:
            amount = int(count[1]) * 1024 ** " KMGTP".index(count[2].upper() or " ") if count else 1
            counts[f"gres/{name}" if name == "cpu" or name in BYTE_RESOURCES else name] += amount
    return +counts, labels | ({"gpu_model": "+".join(sorted(models))} if models else {})


def _gres_list(node: SlurmRecord) -> list[str]:
    """scontrol adds the sockets that a device is near, as in `gpu:2(S:0,1)`."""
    return [each for each in re.sub(r"\([^()]*\)", "", node.settings.get("gres", "")).split(",") if each]


def _gres_parts(written: str) -> list[str]:
    name, *details = written.split(":")
    return [name.lower(), *details]


def _label_by_other_records(records: list[SlurmRecord], labels: dict[str, dict[str, str]]) -> None:
    mentions, sets = Expander(_MENTIONS), {"ALL": list(labels)}

    def nodes_in(record: SlurmRecord, key: str) -> list[str]:
        text = record.settings.get(key, "")
        names = [name for listed in mentions.expand(text, record.place) for name in members(listed, record)]
        return [name for name in names if name in labels]

    def members(name: str, record: SlurmRecord) -> list[str]:
        found = sets.get("ALL" if name.upper() == "ALL" else name)
        mentions.spend(len(found or ()), record.place, name)
        return [name] if found is None else found

    for record in records:
        if record.kind == NODE_SET:
            feature = f"feature/{record.settings.get('feature', '')}"
            with_feature = [name for name in members("ALL", record) if feature in labels[name]]
            sets[record.settings[NODE_SET]] = with_feature + nodes_in(record, "nodes")
        elif record.kind == DOWN and _OUT_OF_SERVICE.search(record.settings.get("state", "DOWN")):
            for name in nodes_in(record, DOWN):
                labels[name][CORDONED] = "true"
    for partition in _with_defaults(records, PARTITION):
        for name in nodes_in(partition, "nodes"):
            labels[name][f"partition/{partition.settings[PARTITION]}"] = "true"


def _listed(node: SlurmRecord, key: str) -> list[str]:
    return [name for each in node.settings.get(key, "").split(",") if (name := each.strip())]


def _number(node: SlurmRecord, key: str) -> int:
    text = node.settings.get(key.lower(), "0")
    if not re.fullmatch(r"[0-9]{1,15}", text):
        unit = " of MiB" if key in ("RealMemory", "TmpDisk", "MemSpecLimit") else ""
        raise Invalid(f"{node.place}, {key}: {shown(text)} is not a whole number{unit}")
    return int(text)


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


def records_in_table(table: Table, source: str) -> Iterator[SlurmRecord]:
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


def records_in_json(whole: dict[str, Any], source: str) -> Iterator[SlurmRecord]:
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


def _record(values: Mapping[str, str], place: str) -> SlurmRecord:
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
    return SlurmRecord(place, settings)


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
