"""The checks on requests that wait, change and end by themselves, and on what binds them."""

from chaos.checker.lifecycle.judge import check

__all__ = ["check"]
