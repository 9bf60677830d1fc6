"""The checker catches a product that was broken on purpose. The slower mutants are integration tests."""

import pytest

from tests.chaos.simulation.mutants import QUICK, assert_caught


@pytest.mark.parametrize("mutant", QUICK)
def test_a_mutant_is_caught_by_a_seed_that_the_product_passes(mutant):
    assert_caught(mutant)
