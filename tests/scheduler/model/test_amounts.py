from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scheduler.model.amounts import parse_amount, parse_duration, to_number, to_text
from scheduler.model.errors import Invalid


@pytest.mark.parametrize(
    ("resource", "value", "units"),
    [
        ("cpu", 2, 2000),
        ("cpu", Decimal("0.05"), 50),
        ("cpu", 0.1, 100),
        ("cpu", "500m", 500),
        ("cpu", "1e3", 1_000_000),
        ("iops", "20k", 20_000_000),
        ("cpu", 2**53, 2**53 * 1000),
        ("memory", "4Gi", 4 * 2**30),
        ("memory", " 4 GiB ", 4 * 2**30),
        ("memory", "4G", 4 * 10**9),
        ("disk", "4GB", 4 * 10**9),
        ("memory", "0.5Gi", 2**29),
        ("memory", "512B", 512),
        ("memory", 2**24, 2**24),
        ("memory", 0, 0),
        ("gpu", 0.25, 250),
        ("gpu", 8, 8000),
    ],
)
def test_amounts_are_exact(resource, value, units):
    assert parse_amount(resource, value, "x") == units


@pytest.mark.parametrize(
    ("resource", "value", "cause"),
    [
        ("memory", "512m", '"512Mi"'),
        ("memory", 512, "no unit"),
        ("gpu_memory", 2**24 - 1, "no unit"),
        ("memory", "0.1Gi", "whole number of bytes"),
        ("memory", "4gb", "unknown unit"),
        ("cpu", "0.0005", "finer than a thousandth"),
        ("cpu", -1, "below 0"),
        ("cpu", 2**53 + 1, "above the limit"),
        ("cpu", "1e999999999", "out of range"),
        ("cpu", "1e" + "9" * 30, "out of range"),
        ("cpu", "9" * 5000, "longer than"),
        ("cpu", float("nan"), "not an amount"),
        ("cpu", "\N{ARABIC-INDIC DIGIT TWO}", "not an amount"),
        ("cpu", True, "expected a number"),
        ("cpu", None, "expected a number"),
        ("gpu", 1.5, "whole devices"),
    ],
)
def test_a_bad_amount_names_its_field_and_cause(resource, value, cause):
    with pytest.raises(Invalid, match=f"^the.field: .*{cause}"):
        parse_amount(resource, value, "the.field")


@settings(derandomize=True, deadline=None)
@given(st.sampled_from(["cpu", "memory"]), st.integers(0, 2**53))
def test_what_is_shown_reads_back(resource, units):
    assert parse_amount(resource, to_text(resource, units), "x") == units
    assert parse_amount("cpu", to_number("cpu", units * 999), "x") == units * 999


@pytest.mark.parametrize(("value", "seconds"), [(5, 5), ("200ms", 0.2), ("10m", 600), ("1.5h", 5400), ("7d", 604800)])
def test_durations(value, seconds):
    assert parse_duration(value, "x") == seconds


@pytest.mark.parametrize("value", [-1, "soon", "5 weeks", True, float("inf"), 10**400, None])
def test_a_bad_duration_names_its_field(value):
    with pytest.raises(Invalid, match=r"^ttl: "):
        parse_duration(value, "ttl")
