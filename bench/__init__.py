"""Benchmarks on real local clusters. Each module with a `main` is one command: `python -m bench`."""
