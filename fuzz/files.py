"""Targets for the readers of users' files, and for export."""

import functools
import io
import json
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path

from fuzz.refusals import or_none
from ringyard.api.decoding import decode
from ringyard.api.hosts import HostBody
from ringyard.client import wire
from ringyard.inventory.documents import read_bundles
from ringyard.inventory.exporting import exported
from ringyard.inventory.files import check_inventory, check_work, read_inventory, read_request, read_work
from ringyard.inventory.importing import host_document
from ringyard.inventory.text import FileFormat
from ringyard.server.host_parser import host_spec, parse_host
from scheduler.model.errors import Invalid
from scheduler.model.hosts import HostSpec

_SHEET = "xl/worksheets/sheet1.xml"
_EXPORTS = (FileFormat.CSV, FileFormat.TSV, FileFormat.YAML, FileFormat.JSON)


def tables(data: bytes) -> None:
    _read(data, "file.csv", _hosts, _work)


def documents(data: bytes) -> None:
    name = "file.json" if data.startswith((b'{"', b"[{")) else "file.yaml"
    _read(data, name, _hosts, _work, lambda path: wire.encode(read_request(path)), lambda path: read_bundles([path]))


def slurm(data: bytes) -> None:
    # It would name any file on the machine. The zeros go so that UTF-16 hides none.
    if b"include" not in data.replace(b"\0", b"").lower():
        _read(data, "slurm.conf", _hosts)


def workbooks(data: bytes) -> None:
    """The bytes are a sheet's XML, since almost any change to an archive only breaks its checksum."""
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, part in (_workbook_parts() | {_SHEET: data}).items():
            archive.writestr(name, part)
    _read(file.getvalue(), "file.xlsx", _hosts)


def exports(data: bytes) -> None:
    """Whatever text a host may have comes back from an export."""
    key, _, value = data.decode(errors="replace").partition("\n")
    resources = {key: "1Gi", "gpu": 1}
    try:
        host = parse_host({"name": "h", "resources": resources, "labels": {key: value}, "images": [key]})
    except Invalid:
        return
    form = _EXPORTS[len(data) % len(_EXPORTS)]
    assert _read(exported([host_document(host)], [], form), f"file.{form}", _hosts) == [[host]]


def table_seeds() -> list[bytes]:
    return [
        "Title\nHost;Cores;RAM (GiB);cells;images;Site\ngpu[1-2];1,5;1 024;2;a b;Zürich\n".encode("cp1252"),
        b'name,ringyard:kind,cpu,reserved:cpu,cordoned,ringyard:rest\na,host,2,1,yes,"{""labels"": {""a"": """"}}"\n',
        b"NODELIST|CPUS|MEMORY|GRES|PARTITION|STATE\nn[1-2]|8|99|gpu:2|day*|idle~\nn1|8|99|gpu:2|b|mix\n",
        b"Host,# Cores,# Memory,in Maintenance Mode,vRAM\ne1,8,4096,True,1\n",
        b"id\thost\tgpu\tdevices\ttenant\na\th1\t2\t0-1\tshop\n",
    ]


def document_seeds() -> list[bytes]:
    node = {"metadata": {"name": "n", "labels": {"a": "b"}}, "status": {"allocatable": {"cpu": "1500m", "pods": 9}}}
    spec = {"nodeName": "n", "containers": [{"resources": {"requests": {"memory": "1e9", "nvidia.com/gpu": "1"}}}]}
    return [
        b"x-a: &a {resources: {cpu: 2}}\nhosts:\n- {<<: *a, name: h, labels: {r: 010}, cells: [{cpu: 1}]}\n",
        b"work:\n- {id: a, host: h, resources: {gpu: 0.5}, gpus: [1]}\n",
        b'id: a\nmembers: [{name: m, count: "2", where: "!spot"}]\n',
        b"policies:\n- {name: p, filter: x > 1}\n",
        b'[{"name": "a", "cpu": 1.5, "rack": true}]',
        b'{"errors": [], "nodes": [{"name": "n", "cpus": 2, "real_memory": 99, "state": ["DOWN"], "gres": "gpu:1"}]}',
        b'{"sinfo": [{"nodes": {"nodes": ["a", "b"]}, "cpus": {"minimum": 2, "maximum": 2}}]}',
        json.dumps({"apiVersion": "v1", "kind": "NodeList", "items": [node]}).encode(),
        json.dumps({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "p"}, "spec": spec}).encode(),
    ]


def slurm_seeds() -> list[bytes]:
    return [
        b'NodeName=DEFAULT Sockets=2 RealMemory=99\nNodeName=r[1-2]n[08-10] Gres=gpu:a:2,b:1K \\\n Features="x,y"\n',
        b"NodeName=a,b CPUs=4 CpuSpecList=0-1\nNodeSet=s Nodes=a\nDownNodes=b\nPartitionName=p Nodes=s,ALL # c\n",
        b"NodeName=a CPUEfctv=3 CPUTot=4\n   Gres=gpu:2(S:0,1) RealMemory=99 State=IDLE+DRAIN\n   Reason=x\n",
    ]


def sheet_seeds() -> list[bytes]:
    merged = b'</sheetData><mergeCells><mergeCell ref="C2:C3"/></mergeCells>'
    return [_workbook_parts()[_SHEET].replace(b"</sheetData>", merged).replace(b"<v>8<", b"<f>2*4</f><v>8<")]


def export_seeds() -> list[bytes]:
    return [b"rack\n=1+1", b"Memory (GiB)\n'-a;@b", "cpus\n ü 010".encode(), b"label:x\n#N/A"]


@functools.cache
def _workbook_parts() -> dict[str, bytes]:
    hosts = [{"name": name, "resources": {"cpu": "8"}, "labels": {"rack": "010"}} for name in "ab"]
    with zipfile.ZipFile(io.BytesIO(exported(hosts, [], FileFormat.XLSX))) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def _read(data: bytes, name: str, *readers: Callable[[Path], object]) -> list[object]:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, name)).write_bytes(data)
        return [or_none(reader, path) for reader in readers]


def _hosts(path: Path) -> list[HostSpec]:
    """What passes the command's checks must mean the same to a server, or a file could be stored in part."""
    inventory = read_inventory([path])
    specs, _ = check_inventory(inventory)
    for entry, spec in zip(inventory.hosts[:10], specs, strict=False):
        assert or_none(lambda document: host_spec(decode(wire.encode(document), HostBody)), entry.document) == spec
    return specs


def _work(path: Path) -> None:
    inventory = read_work([path])
    check_work(inventory)
    wire.encode([entry.document for entry in inventory.work])
