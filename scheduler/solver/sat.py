"""The one importer of OR-Tools: a CP-SAT model with exact sums of any size, solved the same way every time."""

import math
from collections.abc import Iterable, Sequence
from enum import Enum, auto

from ortools.sat.python import cp_model

from scheduler.solver.problem import Effort

Variable = cp_model.IntVar
Sum = cp_model.LinearExpr
Term = tuple[int, Variable, int]
"""An amount, a variable that counts it, and that variable's upper bound."""

_LARGEST_SUM = 2**40
_DIGIT = 2**20


class SatAnswer(Enum):
    BEST = auto()
    FOUND = auto()
    NONE = auto()
    UNKNOWN = auto()


def total(variables: Iterable[Variable | Sum]) -> Sum:
    return Sum.sum(list(variables))


class Sat:
    """A CP-SAT model, with integer sums that cannot overflow."""

    def __init__(self) -> None:
        self.model = cp_model.CpModel()
        self._solver = cp_model.CpSolver()

    def count(self, most: int, least: int = 0) -> Variable:
        return self.model.new_int_var(least, most, "")

    def within(self, terms: Sequence[Term], free: int) -> None:
        """The amounts add up to no more than `free`. Large ones are added digit by digit, with a carry."""
        terms, free = [term for term in terms if term[0]], max(free, 0)
        largest = sum(amount * most for amount, _, most in terms)
        if largest <= free:
            return
        divisor = math.gcd(*(amount for amount, _, _ in terms))
        amounts, variables = [amount // divisor for amount, _, _ in terms], [variable for _, variable, _ in terms]
        free //= divisor
        if largest // divisor <= _LARGEST_SUM:
            self.model.add(Sum.weighted_sum(variables, amounts) <= free)
            return
        most_carried = sum(most for _, _, most in terms)
        carry = self.count(most_carried)
        self.model.add(
            Sum.weighted_sum(variables, [each % _DIGIT for each in amounts]) <= free % _DIGIT + _DIGIT * carry
        )
        higher = [(amount // divisor // _DIGIT, variable, most) for amount, variable, most in terms]
        self.within([*higher, (1, carry, most_carried)], free // _DIGIT)

    def solve(self, work: float, effort: Effort, seed: int = 0, **settings: object) -> SatAnswer:
        """`work` is in CP-SAT's own deterministic seconds."""
        effort.check()
        self._solver = cp_model.CpSolver()
        limits = {"max_deterministic_time": work, "max_time_in_seconds": max(effort.seconds_left, 0.0)}
        fixed = {"num_workers": 1, "random_seed": seed, "catch_sigint_signal": False}
        for name, value in (limits | fixed | settings).items():
            setattr(self._solver.parameters, name, value)
        status = self._solver.solve(self.model)
        if status == cp_model.MODEL_INVALID:
            raise ValueError(f"CP-SAT refused the model: {self.model.validate()}")
        answers = {
            cp_model.OPTIMAL: SatAnswer.BEST,
            cp_model.FEASIBLE: SatAnswer.FOUND,
            cp_model.INFEASIBLE: SatAnswer.NONE,
        }
        return answers.get(status, SatAnswer.UNKNOWN)

    @property
    def work_done(self) -> float:
        return float(self._solver.deterministic_time)

    def value(self, variable: Variable | Sum) -> int:
        return self._solver.value(variable)
