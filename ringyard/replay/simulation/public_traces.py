"""Public traces, with their times."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from ringyard.replay import alibaba
from ringyard.replay.huawei import read_huawei_topology
from ringyard.replay.simulation.inventory import split_off_hosts
from ringyard.replay.simulation.workload import Arrival, Workload
from ringyard.replay.tables import Record, check_unique
from ringyard.replay.trace import Pod
from ringyard.server.host_parser import parse_host
from scheduler.amounts import WHOLE, units_per_whole
from scheduler.durations import parse_duration
from scheduler.errors import Invalid
from scheduler.names import shown
from scheduler.requests import Member
from scheduler.selectors import parse_selector

_ALIBABA_HISTORY = ("qos", "pod_phase", "scheduled_time")
_ALIBABA_OPTIONAL = ("gpu_spec", "creation_time", "deletion_time", *_ALIBABA_HISTORY)
_EAST_COLUMNS = ("vmid", "cpu", "mem", "at", "lt")
_GIB = 2**30


def alibaba_gpu(paths: Sequence[Path]) -> Workload:
    nodes, pods = alibaba.read_records(paths)
    _check_columns(nodes, alibaba.NODE_COLUMNS)
    _check_columns(pods, (*alibaba.POD_COLUMNS, *_ALIBABA_OPTIONAL))
    hosts = [parse_host(alibaba.host_of(node), f"{node.place}: host") for node in nodes]
    notes = []
    if history := [column for column in _ALIBABA_HISTORY if column in pods[0].cells]:
        notes.append(f"Not simulated, as a request has no such field: {', '.join(history)}.")
    if len({"creation_time" in pod.cells for pod in pods}) > 1:
        raise Invalid("some pod lists have the column 'creation_time' and others lack it")
    if "creation_time" not in pods[0].cells:
        _check_columns(pods, (*alibaba.POD_COLUMNS, "gpu_spec", *_ALIBABA_HISTORY))
        notes.append("The pods have no times, so one arrives each second and none departs.")
    return Workload(hosts, [_alibaba_arrival(pod, number) for number, pod in enumerate(pods)], notes)


def huawei_east(paths: Sequence[Path]) -> Workload:
    tables, hosts, notes = split_off_hosts(
        paths, lambda cells: {cell.lower() for cell in cells} >= set(_EAST_COLUMNS), ",".join(_EAST_COLUMNS)
    )
    vms = [record for table in tables for record in table.records()]
    _check_columns(vms, _EAST_COLUMNS)
    check_unique(vms, "vmid")
    members: dict[tuple[int, int], Member] = {}
    arrivals = []
    for vm in vms:
        cpu, memory = size = vm.number("cpu"), vm.number("mem")
        if size not in members:
            members[size] = Member(_above_zero({"cpu": cpu * WHOLE, "memory": memory * _GIB}))
        arrivals.append(Arrival(vm.name("vmid"), members[size], _seconds(vm, "at"), _seconds(vm, "lt")))
    return Workload(hosts, arrivals, notes)


def huawei_topology(paths: Sequence[Path]) -> Workload:
    trace = read_huawei_topology(paths)
    if rule := next((pod.rule for pod in trace.pods if pod.rule), None):
        raise Invalid(
            f"--simulate cannot simulate groups, and the column 'strategy' has {shown(rule.kind)}; "
            "replay this trace on a cluster"
        )
    arrivals = [Arrival(pod.id, _member(pod), number) for number, pod in enumerate(trace.pods)]
    note = "The VMs have no times, so one arrives each second and none departs."
    return Workload([parse_host(host, f"host {host['name']}") for host in trace.hosts], arrivals, [note])


def _alibaba_arrival(record: Record, number: int) -> Arrival:
    pod = alibaba.pod_of(record)
    if "creation_time" not in record.cells:
        return Arrival(pod.id, _member(pod), number)
    at = _seconds(record, "creation_time")
    if not record.text("deletion_time"):
        return Arrival(pod.id, _member(pod), at)
    if (duration := _seconds(record, "deletion_time") - at) < 0:
        raise Invalid(f"{record.field('deletion_time')}: is before the pod's creation_time")
    return Arrival(pod.id, _member(pod), at, duration)


def _member(pod: Pod) -> Member:
    amounts = {name: int(amount * units_per_whole(name)) for name, amount in sorted(pod.resources.items())}
    return Member(_above_zero(amounts), where=parse_selector(pod.where, f"{pod.id}: where"), cells=pod.cells)


def _above_zero(amounts: dict[str, int]) -> dict[str, int]:
    return {name: amount for name, amount in amounts.items() if amount}


def _seconds(record: Record, column: str) -> float:
    return parse_duration(record.cells[column], record.field(column))


def _check_columns(records: Iterable[Record], known: Sequence[str]) -> None:
    allowed = set(known)
    for record in records:
        for column in sorted(record.cells.keys() - allowed):
            if record.cells[column]:
                raise Invalid(f"{record.field(column)}: cannot be simulated; the known columns are {', '.join(known)}")
