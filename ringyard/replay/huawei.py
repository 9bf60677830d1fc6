"""Huawei's data set for topology-aware VM placement: hosts of two NUMA cells, their racks, and VMs in groups.

The source leaves three things open. Hosts take their racks from the topology file in order. Memory is read as GiB.
Affinity holds within a rack, anti-affinity between hosts, and a group's fault domains share no rack.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ringyard.replay.tables import Record, check_unique, read_lists
from ringyard.replay.trace import FAULT_DOMAINS, RACK, GroupRule, Pod, Trace
from scheduler.errors import Invalid
from scheduler.names import shown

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


def _host(host: Record, rack: Record) -> dict[str, Any]:
    cells = [{"cpu": host.number(f"cpu{cell}"), "memory": host.number(f"ram{cell}") * _GIB} for cell in (1, 2)]
    resources = {resource: sum(cell[resource] for cell in cells) for resource in cells[0]}
    return {
        "name": rack.name("host_id"),
        "resources": resources,
        "cells": cells,
        "labels": {RACK: rack.name("rack_id")},
    }


def _vm(vm: Record, number: int) -> Pod:
    if vm.number("numa") not in (1, 2):
        raise Invalid(f"{vm.field('numa')}: a VM spans 1 or 2 cells, not {vm.number('numa')}")
    resources = {"cpu": vm.number("flavor_vcpus"), "memory": vm.number("flavor_ram") * _GIB}
    return Pod(f"vm-{number}", dict(resources), cells=vm.number("numa"), rule=_rule(vm))


def _rule(vm: Record) -> GroupRule | None:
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
