"""The pods that are due for a request, by priority and age. A pass costs what it takes, however many wait."""

import heapq
from collections.abc import Callable, Iterable

from ringyard.bridges.kubernetes.demand import host_ports
from ringyard.bridges.kubernetes.groups import by_age
from ringyard.bridges.kubernetes.objects import Pod, PodAffinity

_NO_RULES = PodAffinity()
_OPEN_LANE = ""


class Backlog:
    def __init__(self) -> None:
        self._uids: set[str] = set()
        self._lanes: dict[str, list[tuple[tuple[int, str, str], str]]] = {}  # Heaps, which may hold discarded pods.

    def __bool__(self) -> bool:
        return bool(self._uids)

    def add(self, pod: Pod) -> None:
        if pod.uid not in self._uids:
            self._uids.add(pod.uid)
            heapq.heappush(self._lanes.setdefault(_lane_of(pod), []), (by_age(pod), pod.uid))

    def discard(self, pods: Iterable[Pod]) -> None:
        self._uids.difference_update(pod.uid for pod in pods)

    def drain(self, start: Callable[[str], bool], most: int) -> None:
        """Hand out pods until `start` has said of `most` that it submitted a request."""
        heads = [(lane[0], name) for name, lane in self._lanes.items()]
        heapq.heapify(heads)
        while heads and most:
            name = heapq.heappop(heads)[1]
            _, uid = heapq.heappop(lane := self._lanes[name])
            is_due = uid in self._uids
            self._uids.discard(uid)
            submitted = is_due and start(uid)
            most -= submitted
            if not lane:
                del self._lanes[name]
            elif name == _OPEN_LANE or not submitted:
                heapq.heappush(heads, (lane[0], name))


def _lane_of(pod: Pod) -> str:
    """Pods with the same rules about each other go one a pass, so that each sees where the last one went."""
    affinity = pod.spec.affinity
    rules = (affinity.pod_affinity, affinity.pod_anti_affinity, pod.spec.topology_spread_constraints, host_ports(pod))
    return _OPEN_LANE if rules == (_NO_RULES, _NO_RULES, (), []) else repr((pod.metadata.namespace, rules))
