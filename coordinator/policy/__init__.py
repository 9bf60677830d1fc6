"""The policy chain."""
