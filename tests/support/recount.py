"""Check the hosts' counters against the requests, sharing no code with the ledger."""

import math
from collections import defaultdict


def recount(hosts: list[dict], requests: list[dict]) -> list[str]:
    """Return one line for each difference, overbooked resource or overbooked device."""
    by_name = {host["name"]: host for host in hosts}
    taken = defaultdict(lambda: defaultdict(int))
    device_shares = defaultdict(int)
    faults = []
    for request in requests:
        for instance in request.get("instances") or ():
            if instance["host"] not in by_name:
                faults.append(f"{request['id']} is on the unknown host {instance['host']}")
                continue
            for resource, amount in instance["resources"].items():
                taken[instance["host"]][resource] += amount
            gpu, devices = instance["resources"].get("gpu", 0), set(instance.get("gpus") or ())
            if len(devices) != math.ceil(gpu):
                faults.append(f"{request['id']} asked for {gpu} gpu and has the devices {sorted(devices)}")
            for device in devices:
                device_shares[instance["host"], device] += min(gpu, 1)

    for name, host in by_name.items():
        for resource in host["used"].keys() | taken[name].keys():
            reported, counted = host["used"].get(resource, 0), taken[name][resource]
            if reported != counted:
                faults.append(f"{name} reports {reported} {resource} in use, but its instances take {counted}")
            if counted > host["capacity"].get(resource, 0):
                faults.append(f"{name} is overbooked: {counted} {resource}")
    for (name, device), share in device_shares.items():
        if share > 1 or not 0 <= device < by_name[name]["capacity"].get("gpu", 0):
            faults.append(f"device {device} of {name} is overbooked: {share}")
    return faults
