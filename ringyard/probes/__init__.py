"""Probes: questions to the outside world, whose answers become readings. They run beside the coordinator."""
