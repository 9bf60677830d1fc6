"""Judge a history from what its clients saw. Shares no code with the product, and reports only what is certain."""

from chaos.checker.judge import check
from chaos.checker.verdict import Judgement, Kind, Verdict, Violation

__all__ = ["Judgement", "Kind", "Verdict", "Violation", "check"]
