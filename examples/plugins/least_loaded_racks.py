#!/usr/bin/env python3
"""Keep the hosts of the quieter half of the racks. No rule can: a rule sees one host at a time.

RINGYARD_PLUGIN_PORT=7501 python examples/plugins/least_loaded_racks.py
echo 'policies: [{name: quiet-racks, priority: 10, url: "http://127.0.0.1:7501/"}]' | ringyard apply -f -
"""

from statistics import mean, median

from ringyard.plugin import Call, serve


def choose(call: Call) -> list[str]:
    racks: dict[str, dict[str, float]] = {}
    for name, host in call.state().hosts.items():
        if "rack" in host["labels"] and "load" in host["metrics"]:
            racks.setdefault(host["labels"]["rack"], {})[name] = host["metrics"]["load"]
    levels = {rack: mean(loads.values()) for rack, loads in racks.items()}
    middle = median(levels.values()) if levels else 0
    return [name for rack, loads in racks.items() if levels[rack] <= middle for name in loads]


if __name__ == "__main__":
    serve(choose)
