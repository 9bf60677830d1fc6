"""The hosts that `ringyard up --demo` loads: two zones of three racks, with GPUs in the last rack of each."""

from typing import Any

EXAMPLE_LABELS = {"example": "true"}

_ZONES = ("a", "b")
_RACKS_IN_ZONE = 3
_HOSTS_IN_RACK = 8


def example_hosts() -> list[dict[str, Any]]:
    return [
        _host(zone, rack, slot)
        for zone in _ZONES
        for rack in range(1, _RACKS_IN_ZONE + 1)
        for slot in range(1, _HOSTS_IN_RACK + 1)
    ]


def _host(zone: str, rack: int, slot: int) -> dict[str, Any]:
    gpus = {"gpu": 4, "gpu_memory": "160Gi"} if rack == _RACKS_IN_ZONE else {}
    return {
        "name": f"example-{zone}{rack}-{slot}",
        "resources": {"cpu": 16, "memory": "64Gi", **gpus},
        "labels": {**EXAMPLE_LABELS, "zone": zone, "rack": f"{zone}{rack}"},
    }
