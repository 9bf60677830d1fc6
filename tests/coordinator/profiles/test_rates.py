from decimal import Decimal

import pytest

from scheduler.model.amounts import parse_amount, parse_measured, to_number
from scheduler.model.errors import Invalid


@pytest.mark.parametrize(
    ("resource", "text", "number"),
    [
        ("gpu_memory", "2G", 2 * 10**9),
        ("object_storage", "10GB", 10**10),
        ("internet", "10Mb/s", 1_250_000),
        ("internet", "10 Mbit/s", 1_250_000),
        ("internet", "10Mbps", 1_250_000),
        ("internet", "10MB/s", 10**7),
        ("internet", "10MBps", 10**7),
        ("internet", "10MB", 10**7),
        ("internet", "1 MiB/s", 2**20),
        ("internet", "8Kib/s", 1024),
        ("internet", "56kb/s", 7000),
        ("internet", "1b/s", Decimal("0.125")),
        ("internet", "800Tb/s", 10**14),
        ("iops", "200 IOPS", 200),
        ("iops", "200iops", 200),
        ("iops", "1.5k IOPS", 1500),
        ("iops", "1MIOPS", 10**6),
        ("queries", "50/s", 50),
        ("queries", "2k/s", 2000),
    ],
)
def test_data_is_counted_in_bytes_however_it_is_written(resource, text, number):
    assert to_number(resource, parse_amount(resource, text, "x")) == number


@pytest.mark.parametrize(
    ("resource", "text", "cause"),
    [
        ("internet", "10Mb", '"10MB" for bytes, "10Mb/s" for bits'),
        ("internet", "10Mbit", "bits or bytes"),
        ("internet", "10mbps", '"10Mb/s" for bits a second or "10MB/s" for bytes'),
        ("internet", "10mb/s", "bits or bytes"),
        ("internet", "10MBPS", "bits or bytes"),
        ("internet", "10M/s", "bits or bytes"),
        ("internet", "10MB/h", "unknown unit"),
        ("internet", "0.001b/s", "finer than a thousandth"),
        ("network_mbps", "10Mb/s", "the name gives another unit"),
        ("memory", "4Gb", 'for bytes write "4GB"'),
        ("memory", "4Gib", 'for bytes write "4GiB"'),
        ("disk", "100MB/s", "is a rate"),
        ("disk", "200 IOPS", "is a rate"),
        ("cpu", "2/s", "is a rate"),
        ("object_storage", "10PB", "above the limit"),
    ],
)
def test_a_doubtful_unit_is_refused_with_the_ways_to_write_it(resource, text, cause):
    with pytest.raises(Invalid, match=cause):
        parse_amount(resource, text, "x")


@pytest.mark.parametrize(
    ("resource", "value", "units"),
    [
        ("cpu", 0.4, 400),
        ("cpu", Decimal("0.40001"), 401),
        ("cpu", 0, 0),
        ("memory", 4096, 4096),
        ("memory", "1Ki", 1024),
    ],
)
def test_a_measurement_rounds_up(resource, value, units):
    assert parse_measured(resource, value, "x") == units


@pytest.mark.parametrize("value", [-1, float("nan"), float("inf"), Decimal("1e999999"), True, None, "much"])
def test_a_bad_measurement_names_its_field(value):
    with pytest.raises(Invalid, match=r"^used\.cpu: "):
        parse_measured("cpu", value, "used.cpu")
