"""Readers of the public trace formats.

They are Alibaba's cluster-trace-gpu-v2023, and Huawei's data set for topology-aware VM placement.

Huawei's leaves three things open. Hosts take their racks from the topology file in order. Memory is read as GiB.
Affinity holds within a rack, anti-affinity between hosts, and a group's fault domains share no rack.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ringyard.api.replies import Amount
from ringyard.replay.trace import FAULT_DOMAINS, RACK, GroupRule, Trace, TracePod, TraceRow, check_unique, read_lists
from scheduler.model.amounts import WHOLE, from_thousandths
from scheduler.model.errors import Invalid
from scheduler.model.names import shown

NODE_COLUMNS = ("sn", "cpu_milli", "memory_mib", "gpu", "model")
POD_COLUMNS = ("name", "cpu_milli", "memory_mib", "num_gpu", "gpu_milli")
_MODEL_LABEL = "model"
_MIB = 2**20


def read_alibaba_gpu(paths: Sequence[Path]) -> Trace:
    nodes, pods = read_records(paths)
    return Trace([host_of(node) for node in nodes], [pod_of(pod) for pod in pods])


def read_records(paths: Sequence[Path]) -> tuple[list[TraceRow], list[TraceRow]]:
    nodes, pods = read_lists(paths, {"node": NODE_COLUMNS, "pod": POD_COLUMNS})
    check_unique(nodes, "sn")
    check_unique(pods, "name")
    return nodes, pods


def host_of(node: TraceRow) -> dict[str, Any]:
    model = node.text("model")
    labels = {_MODEL_LABEL: model} if model else {}
    return {"name": node.name("sn"), "resources": _resources(node, node.number("gpu")), "labels": labels}


def pod_of(pod: TraceRow) -> TracePod:
    devices, share = pod.number("num_gpu"), pod.number("gpu_milli")
    if share > WHOLE or (devices > 1 and share != WHOLE):
        raise Invalid(f"{pod.field('gpu_milli')}: {share} with num_gpu {devices} is neither whole GPUs nor part of one")
    models = tuple(model for model in pod.text("gpu_spec").split("|") if model)
    where = {_MODEL_LABEL: models} if models else {}
    return TracePod(pod.name("name"), _resources(pod, from_thousandths(devices * share)), where)


def _resources(record: TraceRow, gpu: Amount) -> dict[str, Amount]:
    cpu, memory = from_thousandths(record.number("cpu_milli")), record.number("memory_mib") * _MIB
    return {name: amount for name, amount in {"cpu": cpu, "memory": memory, "gpu": gpu}.items() if amount}


_COLUMNS = {
    "host": ("cpu1", "ram1", "cpu2", "ram2"),
    "rack": ("host_id", "rack_id"),
    "VM": ("flavor_vcpus", "flavor_ram", "numa", "strategy", "group", "domain"),
}
_GIB = 2**30


def read_huawei_topology(paths: Sequence[Path]) -> Trace:
    hosts, racks, vms = read_lists(paths, _COLUMNS)
    if len(racks) < len(hosts):
        raise Invalid(f"the trace has {len(hosts)} hosts, but names the racks of only {len(racks)}")
    check_unique(racks[: len(hosts)], "host_id")
    return Trace(list(map(_host, hosts, racks)), [_vm(vm, number) for number, vm in enumerate(vms)])


def _host(host: TraceRow, rack: TraceRow) -> dict[str, Any]:
    cells = [{"cpu": host.number(f"cpu{cell}"), "memory": host.number(f"ram{cell}") * _GIB} for cell in (1, 2)]
    resources = {resource: sum(cell[resource] for cell in cells) for resource in cells[0]}
    return {
        "name": rack.name("host_id"),
        "resources": resources,
        "cells": cells,
        "labels": {RACK: rack.name("rack_id")},
    }


def _vm(vm: TraceRow, number: int) -> TracePod:
    if vm.number("numa") not in (1, 2):
        raise Invalid(f"{vm.field('numa')}: a VM spans 1 or 2 cells, not {vm.number('numa')}")
    resources = {"cpu": vm.number("flavor_vcpus"), "memory": vm.number("flavor_ram") * _GIB}
    return TracePod(f"vm-{number}", dict(resources), cells=vm.number("numa"), rule=_rule(vm))


def _rule(vm: TraceRow) -> GroupRule | None:
    match strategy := vm.text("strategy").lower():
        case "":
            return None
        case "affinity":
            return GroupRule("affinity", vm.number("group"))
        case "anti-affinity":
            return GroupRule("anti-affinity", vm.number("group"))
        case "fault_domain":
            if vm.number("domain") >= FAULT_DOMAINS:
                raise Invalid(f"{vm.field('domain')}: must be below {FAULT_DOMAINS}, not {vm.number('domain')}")
            return GroupRule("fault_domain", vm.number("group"), vm.number("domain"))
    raise Invalid(f"{vm.field('strategy')}: {shown(strategy)} is not affinity, anti-affinity, fault_domain or empty")


FORMATS: dict[str, Callable[[Sequence[Path]], Trace]] = {
    "alibaba-gpu": read_alibaba_gpu,
    "huawei-topology": read_huawei_topology,
}
DEFAULT_FORMAT = "alibaba-gpu"
SWF = "swf"
ONLY_SIMULATED = ("huawei-east", "csv", SWF)
"""Their requests depart, which a replay on a cluster does not do."""


def likely_format(paths: Sequence[Path]) -> str:
    return SWF if all(path.name.lower().endswith((".swf", ".swf.gz")) for path in paths) else DEFAULT_FORMAT


def read_trace(format_name: str, paths: Sequence[Path]) -> Trace:
    if format_name in ONLY_SIMULATED:
        raise Invalid(f"--format: {format_name} has departures, which only --simulate can replay")
    if format_name not in FORMATS:
        raise Invalid(f"--format: {shown(format_name)} is not a trace format; use {', '.join(FORMATS)}")
    return FORMATS[format_name](paths)
