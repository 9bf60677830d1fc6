"""What the agent finds, and how that joins what an admin has set."""

import os
from decimal import Decimal

import pytest

from ringyard import Host
from ringyard.agent import readings
from ringyard.agent.engines import parse_images, parse_stats
from ringyard.agent.hardware import (
    Cell,
    Gpu,
    Hardware,
    find_cells,
    find_gpus,
    find_hardware,
    find_processor,
    in_order_of_gpus,
)
from ringyard.agent.programs import SourceFailed
from ringyard.agent.registration import Findings, findings_of, hardware_labels, merge
from ringyard.server.host_parser import parse_host

GIB = 2**30


def described(**fields):
    return Host(name="h", state="ready", **fields)


def merged(host, before, found):
    description, own = merge(host, before, found)
    parse_host({"name": "h", **description})  # The cluster must take it.
    return description, own


async def test_gpus_and_cells_are_found(tmp_path, program):
    for node, cpus in ((0, "0-1,4"), (1, "2-3"), (2, "")):
        (folder := tmp_path / f"sys/devices/system/node/node{node}").mkdir(parents=True)
        (folder / "cpulist").write_text(f"{cpus}\n")
        (folder / "meminfo").write_text(f"Node {node} MemTotal:        8388608 kB\nNode {node} MemFree: 1 kB\n")
    for address, node in (("0000:3b:00.0", 1), ("0000:af:00.0", 0)):
        (folder := tmp_path / "sys/bus/pci/devices" / address).mkdir(parents=True)
        (folder / "numa_node").write_text(f"{node}\n")
    program(
        "nvidia-smi",
        "echo '0, GPU-a, 00000000:3B:00.0, 16384, 4096, 50'; echo '1, GPU-b, 00000000:AF:00.0, 8192, 2048, 0'",
    )
    gpus = await find_gpus(tmp_path)
    assert [(gpu.uuid, gpu.node) for gpu in gpus] == [("GPU-a", 1), ("GPU-b", 0)]
    assert readings.gpu_levels(gpus) == {"gpu_used": 0.25, "gpu_memory_used": 0.25}

    cpus = (0, 1, 2, 3)
    cells = in_order_of_gpus(find_cells(cpus, tmp_path), gpus)
    found = findings_of(Hardware(cpus, 24 * GIB, 100 * GIB, cells, gpus), {}, [])
    description, _ = merged(None, Findings(), found)
    assert description["resources"] == {
        "cpu": 4,
        "memory": 24 * GIB,
        "disk": 100 * GIB,
        "gpu": 2,
        "gpu_memory": 16 * GIB,
    }
    assert description["cells"] == [{"cpu": 2, "memory": 8 * GIB, "gpu": 1}] * 2

    program("nvidia-smi", "echo '0, GPU-a, 00000000:3B:00.0, [N/A], [N/A], [Not Supported]'")
    assert readings.gpu_levels(await find_gpus(tmp_path)) == {}

    program("nvidia-smi", "echo '0, GPU-a, 00000000:3B:00.0, 1, 1, 1'; echo 'WARNING: infoROM is corrupted at gpu 0'")
    assert len(await find_gpus(tmp_path)) == 1
    for odd in ("No devices were found", "0, [Unknown Error], [N/A], [N/A], [N/A], [N/A]", "0, GPU-a, 0, 1"):
        program("nvidia-smi", f"echo '{odd}'")
        with pytest.raises(SourceFailed, match="cannot be read"):
            await find_gpus(tmp_path)


async def test_labels_name_the_processor_the_gpus_and_the_largest_drive(tmp_path, program):
    for name, sectors, removable in (("sda", 2**30, 0), ("nvme0n1", 2**32, 0), ("sdb", 2**33, 1), ("md0", 2**34, 0)):
        (folder := tmp_path / "sys/block" / name).mkdir(parents=True)
        (folder / "size").write_text(f"{sectors}\n")
        (folder / "removable").write_text(f"{removable}\n")
        if name != "md0":
            (folder / "device").mkdir()
    program("lscpu", "echo 'Vendor ID:  AuthenticAMD'; echo '  Model name:  EPYC  7763'; echo '  BIOS Model name: x'")
    program("nvidia-smi", "echo '0, GPU-a, 00000000:3B:00.0, 16384, 0, 0, NVIDIA H100 PCIe'")
    hardware = find_hardware(tmp_path, await find_gpus(tmp_path), tmp_path)
    assert hardware_labels(hardware, await find_processor()) == {
        "arch": os.uname().machine,
        "vendor": "AMD",
        "cpu-model": "EPYC 7763",
        "gpu-model": "NVIDIA H100 PCIe",
        "largest-disk": "2Ti",
    }


@pytest.mark.parametrize("nodes", [(), (1, 2), (0, 0, 1, 1), (2, 2, 0, 0), (0, 1, 0, 1), (1, 0, 0, 1, 2)])
def test_the_cluster_knows_each_gpu_by_the_drivers_number_and_in_its_own_node(nodes):
    gpus = tuple(Gpu(index, f"GPU-{index}", node, GIB) for index, node in enumerate(nodes))
    cells = in_order_of_gpus(tuple(Cell(node, (2 * node, 2 * node + 1), 2 * GIB) for node in range(3)), gpus)
    description, _ = merged(None, Findings(), findings_of(Hardware(tuple(range(6)), 6 * GIB, GIB, cells, gpus), {}, []))
    assert tuple(cells[home].node for home in parse_host(description | {"name": "h"}).device_cells) == nodes
    assert sorted((cpu, cell.node) for cell in cells for cpu in cell.cpus) == [(cpu, cpu // 2) for cpu in range(6)]
    assert sum(cell["memory"] for cell in description["cells"]) == 6 * GIB


def test_what_others_set_stays_and_the_rest_follows_the_machine():
    before = Findings({"cpu": 8, "memory": 16 * GIB}, {"zone": "a", "old": "x"}, ["gone:1"])
    host = described(
        resources={"cpu": Decimal("6.5"), "memory": 16 * GIB, "iops": 500},
        reserved={"memory": GIB},
        overcommit={"cpu": 4},
        labels={"zone": "b", "old": "x", "rack": "r1"},
        images=("gone:1", "pinned:1"),
    )
    found = Findings({"cpu": 8, "memory": 32 * GIB, "disk": GIB}, {"zone": "a"}, ["new:1"])
    description, own = merged(host, before, found)
    assert description == {
        "resources": {"cpu": Decimal("6.5"), "memory": 32 * GIB, "disk": GIB, "iops": 500},
        "reserved": {"memory": GIB},
        "overcommit": {"cpu": 4},
        "labels": {"zone": "b", "rack": "r1"},
        "images": ["new:1", "pinned:1"],
        "cells": [],
    }
    assert own == Findings({"memory": 32 * GIB, "disk": GIB}, {}, ["new:1"])


@pytest.mark.parametrize(
    "set_by_admin",
    [
        {"resources": {"cpu": 3}},
        {"resources": {"gpu": 0}},
        {"resources": {"gpu": 1}},
        {"resources": {"gpu": 2}, "overcommit": {"gpu": 2}},
        {"resources": {"cpu": 4, "gpu": 2}, "cells": ({"cpu": 1, "gpu": 2}, {"cpu": 3, "gpu": 0})},
    ],
)
def test_the_agents_cells_give_way_to_an_admins_figures(set_by_admin):
    found = Findings({"cpu": 4, "gpu": 2, "gpu_memory": 2 * GIB}, cells=[{"cpu": 2, "gpu": 1}] * 2)
    description, own = merged(described(**set_by_admin), Findings(), found)
    assert description["resources"].items() >= set_by_admin["resources"].items()
    assert (description["cells"], own.cells) == (list(set_by_admin.get("cells", ())), [])


def test_a_reservation_outlasts_its_devices():
    before = Findings({"cpu": 4, "gpu": 2})
    description, _ = merged(described(resources=before.resources, reserved={"gpu": 1}), before, Findings({"cpu": 4}))
    assert (description["resources"], description["reserved"]) == ({"cpu": 4, "gpu": 1}, {"gpu": 1})


def test_too_many_images_cost_the_oldest():
    found = Findings({"cpu": 1}, images=[f"registry.example/{'x' * 60}:{number}" for number in range(3000)])
    assert found.images[0] in merged(None, Findings(), found)[0]["images"]


def test_an_engines_answers():
    listing = "python:3.12\n<none>:<none>\ndocker.io/library/redis:latest\nlocalhost/ringyard-build:ab\n"
    assert parse_images(listing) == ["python:3.12", "redis:latest", "redis", "docker.io/library/redis:latest"]
    assert parse_stats("150.25%;1.5GiB / 4GiB\n") == (1.5025, 3 * GIB // 2)
    assert parse_stats("0.00%;16.42MB / 33.08GB") == (0, 16_420_000)
    assert parse_stats("--;-- / --") is None


def test_rates_come_from_the_difference_of_counters():
    before = readings.Counters(10, {"total": 100, "idle": 50, "iowait": 5}, {"network_in": 1000, "disk_read": 900})
    now = readings.Counters(12, {"total": 108, "idle": 52, "iowait": 7}, {"network_in": 5000, "disk_read": 100})
    assert readings.rates(before, now) == {"cpu_used": 0.5, "iowait": 0.25, "network_in": 2000}
