"""Check a replay's groups by their meaning in the trace, not by the constraints that were sent for them."""

from collections import defaultdict

from ringyard import Host
from ringyard.replay.trace import RACK, GroupRule


class Groups:
    def __init__(self) -> None:
        self._standing: dict[tuple[str, int], dict[str | None, set[int]]] = defaultdict(dict)
        """For each group, the domains at each of its racks or hosts."""

    def admit(self, rule: GroupRule | None, host: Host) -> bool:
        """Whether one more pod of the group may go on the host."""
        if rule is None:
            return True
        standing, place = self._standing[rule.kind, rule.group], _place(rule, host)
        if rule.kind == "affinity":
            return place is not None and standing.keys() <= {place}
        if rule.kind == "anti-affinity":
            return place not in standing
        return place is not None and standing.get(place, set()) <= {rule.domain}

    def add(self, rule: GroupRule, host: Host) -> None:
        self._standing[rule.kind, rule.group].setdefault(_place(rule, host), set()).add(rule.domain)


def _place(rule: GroupRule, host: Host) -> str | None:
    return host.name if rule.kind == "anti-affinity" else host.labels.get(RACK)
