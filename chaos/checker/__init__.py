"""Judge a history from what its clients saw. Shares no code with the product, and reports only what is certain."""

from chaos.checker.evidence import Judgement, Verdict, Violation, ViolationKind
from chaos.checker.judge import check

__all__ = ["Judgement", "Verdict", "Violation", "ViolationKind", "check"]
