"""Learned profiles, and phases."""
