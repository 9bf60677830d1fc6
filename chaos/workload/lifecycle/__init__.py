"""The half of the workload whose requests wait, change and end by themselves.

It has hosts, a resource and tenants of its own, so that no reservation or eviction can excuse a plain refusal.
"""

from chaos.workload.lifecycle.phases import LifecycleWorkload

__all__ = ["LifecycleWorkload"]
