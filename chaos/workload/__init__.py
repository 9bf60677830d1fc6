"""A mixed workload through the public API, for real processes and for the simulator alike.

It draws only from the `Random` that it is given, and uses only the running loop's clock.
"""

from chaos.workload.catalog import FEATURES, LIFECYCLE_FEATURES, Size
from chaos.workload.clients import Cluster, Reply
from chaos.workload.phases import Workload

__all__ = ["FEATURES", "LIFECYCLE_FEATURES", "Cluster", "Reply", "Size", "Workload"]
