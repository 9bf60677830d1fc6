"""Read Slurm's nodes as hosts."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from ringyard.bridges.hosts import CORDONED
from ringyard.inventory.entries import CORDON_MARK, Entry, Inventory
from ringyard.inventory.ranges import NAMES_IN_FILE, Expander, spans
from ringyard.inventory.slurm_syntax import DOWN, NODE, NODE_SET, PARTITION, Record, records_in
from scheduler.amounts import BYTE_RESOURCES, GPU
from scheduler.errors import Invalid
from scheduler.names import shown
from scheduler.spelling import did_you_mean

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
    nodes = [Record(node.place, unsaid | node.settings) for node in _with_defaults(records, NODE)]
    inventory = _hosts_of(nodes, source)
    _label_by_other_records(records, {host.document["name"]: host.document["labels"] for host in inventory.hosts})
    return _with_cordons(inventory)


def read_sinfo(nodes: Iterable[Record], source: str) -> Inventory:
    """sinfo lists a node once for each of its partitions."""
    inventory, first = _hosts_of(nodes, source), dict[str, Entry]()
    for host in inventory.hosts:
        same = first.setdefault(host.document["name"], host)
        if same.document["resources"] != host.document["resources"]:
            raise Invalid(f"{host.place}: gives {shown(host.document['name'])} other resources than {same.place}")
        same.document["labels"] |= host.document["labels"]
    return _with_cordons(Inventory(list(first.values()), notes=inventory.notes))


def _with_cordons(inventory: Inventory) -> Inventory:
    hosts = [replace(host, cordoned=CORDONED in host.document["labels"]) for host in inventory.hosts]
    return replace(inventory, hosts=hosts)


def _hosts_of(nodes: Iterable[Record], source: str) -> Inventory:
    names, notes = Expander(), {f"{source}: Slurm nodes, with RealMemory and TmpDisk in MiB": None}
    hosts: list[Entry] = []
    for record, listed in [(node, names.expand(node.settings[NODE], f"{node.place}, NodeName")) for node in nodes]:
        if not listed:
            raise Invalid(f"{record.place}, NodeName: is empty")
        host = _host(record)
        complete = tuple(field for key, fields in _GIVEN_IN_FULL.items() if key in record.settings for field in fields)
        documents = ({"name": name, **host, "labels": dict(host["labels"])} for name in listed)
        hosts += (Entry(document, record.place, complete=complete) for document in documents)
        if "memory" not in host["resources"]:
            notes[f"{source}: nodes without RealMemory get no memory"] = None
        if any(_gres_parts(each)[0] in _SLICES_OF_GPUS for each in _gres_list(record)):
            notes[f"{source}: mps and shard are left out; ask for a share of a GPU instead, such as 0.25"] = None
    return Inventory(hosts, notes=list(notes))


def _with_defaults(records: list[Record], kind: str) -> Iterator[Record]:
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
                yield Record(record.place, settings)


def _check_spelling(record: Record) -> None:
    """Slurm gains keys, so only one that is nearly a key which matters here is taken for a slip."""
    for key in record.settings:
        if _SYNONYMS.get(key, key) not in _KNOWN and key not in _UNREAD and (hint := did_you_mean(key, _KNOWN)):
            raise Invalid(f"{record.place}: unknown key {shown(key)}{hint}")


def _host(node: Record) -> dict[str, Any]:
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


def _cpus_kept(node: Record, cpus: int, per_core: int) -> int:
    if effective := _number(node, "CPUEfctv"):
        return cpus - effective
    if listed := node.settings.get("cpuspeclist"):
        numbers = [each for each, _ in spans(listed, f"{node.place}, CpuSpecList")]
        if sum(map(len, numbers)) > _MOST_CPUS or any(each.stop > cpus for each in numbers):
            raise Invalid(f"{node.place}, CpuSpecList: {shown(listed)} is past the node's {cpus} CPUs")
        return len({number // per_core for each in numbers for number in each}) * per_core
    return _number(node, "CoreSpecCount") * per_core


def _gres(node: Record) -> tuple[dict[str, int], dict[str, str]]:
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


def _gres_list(node: Record) -> list[str]:
    """scontrol adds the sockets that a device is near, as in `gpu:2(S:0,1)`."""
    return [each for each in re.sub(r"\([^()]*\)", "", node.settings.get("gres", "")).split(",") if each]


def _gres_parts(written: str) -> list[str]:
    name, *details = written.split(":")
    return [name.lower(), *details]


def _label_by_other_records(records: list[Record], labels: dict[str, dict[str, str]]) -> None:
    mentions, sets = Expander(_MENTIONS), {"ALL": list(labels)}

    def nodes_in(record: Record, key: str) -> list[str]:
        text = record.settings.get(key, "")
        names = [name for listed in mentions.expand(text, record.place) for name in members(listed, record)]
        return [name for name in names if name in labels]

    def members(name: str, record: Record) -> list[str]:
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


def _listed(node: Record, key: str) -> list[str]:
    return [name for each in node.settings.get(key, "").split(",") if (name := each.strip())]


def _number(node: Record, key: str) -> int:
    text = node.settings.get(key.lower(), "0")
    if not re.fullmatch(r"[0-9]{1,15}", text):
        unit = " of MiB" if key in ("RealMemory", "TmpDisk", "MemSpecLimit") else ""
        raise Invalid(f"{node.place}, {key}: {shown(text)} is not a whole number{unit}")
    return int(text)
