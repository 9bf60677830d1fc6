"""The checks on requests that wait, change and end by themselves, and on what binds them."""

from chaos.checker.annex.judge import check

__all__ = ["check"]
