"""A mixed workload through the public API, for real processes and for the simulator alike.

It draws only from the `Random` that it is given, and uses only the running loop's clock.
"""

from chaos.workload.calls import Cluster, Reply
from chaos.workload.phases import Workload
from chaos.workload.size import ANNEX_FEATURES, FEATURES, Size

__all__ = ["ANNEX_FEATURES", "FEATURES", "Cluster", "Reply", "Size", "Workload"]
