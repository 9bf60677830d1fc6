"""Runs with real processes: a cluster on loopback behind a proxy, or the user's own; and the faults to inject."""
