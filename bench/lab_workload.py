"""Seeded queues for a test lab: mixed hardware in several labs, and more work than the idle machines can take."""

from functools import cache
from random import Random

import numpy as np

from coordinator.queue.matching.problem import Member, Problem, Waiter
from scheduler.labels import Mask

_RESOURCES = ("system", "cpu", "memory", "disk", "gpu")
_LAB_SHARES = (5, 3, 2, 1)
_ARCHITECTURE_SHARES = (7, 2, 1)
_DEVICE_SHARES = (0.3, 0.15, 0.08, 0.04)
_MACHINES = {(4, 8, 250): 4, (8, 32, 500): 4, (16, 64, 500): 3, (32, 128, 4000): 2, (64, 512, 2000): 1}
_JOBS = {(1, 2, 20): 6, (2, 8, 100): 4, (8, 16, 200): 3, (8, 64, 400): 2, (16, 96, 1000): 1, (32, 256, 1500): 0.4}
_SET_SIZES = {1: 12, 2: 4, 3: 2, 4: 1, 8: 0.5}
_GPU_HOSTS, _GPU_JOBS, _DEVICE_JOBS, _URGENT_JOBS, _SOFT_LABS = 0.1, 0.06, 0.3, 0.15, 0.5
_OLDEST_SECONDS = 86_400


def lab_queue(seed: int, hosts: int, waiters: int, whole_machines: bool) -> Problem:
    """With `whole_machines` an instance has its host to itself, as in Beaker. Without, hosts are shared."""
    chance = Random(seed)
    labs = np.array(chance.choices(range(len(_LAB_SHARES)), _LAB_SHARES, k=hosts))
    architectures = np.array(chance.choices(range(len(_ARCHITECTURE_SHARES)), _ARCHITECTURE_SHARES, k=hosts))
    devices = [np.array([chance.random() < share for _ in range(hosts)]) for share in _DEVICE_SHARES]
    machines = chance.choices(list(_MACHINES), list(_MACHINES.values()), k=hosts)
    free = np.array([(1, *machine, 4 * (chance.random() < _GPU_HOSTS)) for machine in machines])

    @cache
    def eligible(architecture: int, device: int | None) -> Mask:
        mask: Mask = architectures == architecture
        return mask if device is None else mask & devices[device]

    def member(count: int, architecture: int) -> Member:
        (job,) = chance.choices(list(_JOBS), list(_JOBS.values()))
        device = chance.randrange(len(devices)) if chance.random() < _DEVICE_JOBS else None
        demand = np.array([whole_machines, *job, chance.random() < _GPU_JOBS], np.int64)
        return Member(count, demand, eligible(architecture, device))

    def waiter() -> Waiter:
        (size,) = chance.choices(list(_SET_SIZES), list(_SET_SIZES.values()))
        (architecture,) = chance.choices(range(len(_ARCHITECTURE_SHARES)), _ARCHITECTURE_SHARES)
        return Waiter(
            [member(count, architecture) for count in (1, size - 1) if count],  # A server and its clients.
            priority=int(chance.random() < _URGENT_JOBS),
            age_seconds=chance.uniform(0, _OLDEST_SECONDS),
            labs=labs if size > 1 else None,
            soft_lab=chance.random() < _SOFT_LABS,
            apart=size > 1,
        )

    queue = sorted((waiter() for _ in range(waiters)), key=lambda each: (-each.priority, -each.age_seconds))
    return Problem(_RESOURCES, free, free, queue)
