"""Managed plug-ins: the commands that policies name, each kept running beside the coordinator."""
