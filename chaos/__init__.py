"""Workloads, faults and the history checker. Internal."""
