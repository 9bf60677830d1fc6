"""The checker catches the mutants that take too long for the default tests."""

import pytest

from tests.chaos.simulation.mutants import MUTANTS, QUICK, assert_caught

pytestmark = pytest.mark.integration


@pytest.mark.parametrize("mutant", [each for each in MUTANTS if each not in QUICK])
def test_a_mutant_is_caught_by_a_seed_that_the_product_passes(mutant):
    assert_caught(mutant)
