"""Alibaba's cluster-trace-gpu-v2023: a list of nodes and a list of pods."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ringyard.api.replies import Amount
from ringyard.replay.tables import Record, check_unique, read_lists
from ringyard.replay.trace import Pod, Trace
from scheduler.amounts import WHOLE, from_thousandths
from scheduler.errors import Invalid

NODE_COLUMNS = ("sn", "cpu_milli", "memory_mib", "gpu", "model")
POD_COLUMNS = ("name", "cpu_milli", "memory_mib", "num_gpu", "gpu_milli")
_MODEL_LABEL = "model"
_MIB = 2**20


def read_alibaba_gpu(paths: Sequence[Path]) -> Trace:
    nodes, pods = read_records(paths)
    return Trace([host_of(node) for node in nodes], [pod_of(pod) for pod in pods])


def read_records(paths: Sequence[Path]) -> tuple[list[Record], list[Record]]:
    nodes, pods = read_lists(paths, {"node": NODE_COLUMNS, "pod": POD_COLUMNS})
    check_unique(nodes, "sn")
    check_unique(pods, "name")
    return nodes, pods


def host_of(node: Record) -> dict[str, Any]:
    model = node.text("model")
    labels = {_MODEL_LABEL: model} if model else {}
    return {"name": node.name("sn"), "resources": _resources(node, node.number("gpu")), "labels": labels}


def pod_of(pod: Record) -> Pod:
    devices, share = pod.number("num_gpu"), pod.number("gpu_milli")
    if share > WHOLE or (devices > 1 and share != WHOLE):
        raise Invalid(f"{pod.field('gpu_milli')}: {share} with num_gpu {devices} is neither whole GPUs nor part of one")
    models = tuple(model for model in pod.text("gpu_spec").split("|") if model)
    where = {_MODEL_LABEL: models} if models else {}
    return Pod(pod.name("name"), _resources(pod, from_thousandths(devices * share)), where)


def _resources(record: Record, gpu: Amount) -> dict[str, Amount]:
    cpu, memory = from_thousandths(record.number("cpu_milli")), record.number("memory_mib") * _MIB
    return {name: amount for name, amount in {"cpu": cpu, "memory": memory, "gpu": gpu}.items() if amount}
