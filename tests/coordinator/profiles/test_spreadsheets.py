import pytest

from ringyard.inventory.files import read_inventory
from ringyard.server.host_parser import parse_host
from scheduler.model.amounts import to_numbers
from scheduler.model.errors import Invalid


def resources(folder, header, cell):
    (file := folder / "hosts.csv").write_text(f"name;cpu;{header}\nh1;1;{cell}\n")
    return to_numbers(parse_host(read_inventory([file]).hosts[0].document).resources)


@pytest.mark.parametrize(
    ("header", "cell"),
    [
        ("resource:net", "2,5 Gb/s"),
        ("resource:net (Gb/s)", "2.5"),
        ("resource:net (Mbps)", "2500"),
        ("resource:net", "312.5MB"),
    ],
)
def test_a_table_may_give_a_rate_in_its_header_or_its_cells(tmp_path, header, cell):
    assert resources(tmp_path, header, cell)["net"] == 312_500_000


@pytest.mark.parametrize(("header", "cell"), [("resource:net", "10Gb"), ("resource:net (Gb)", "10")])
def test_a_table_does_not_take_bits_for_bytes(tmp_path, header, cell):
    with pytest.raises(Invalid, match="'Gb'"):
        resources(tmp_path, header, cell)


def test_memory_is_bytes_however_a_table_spells_it(tmp_path):
    assert resources(tmp_path, "memory", "64Gb")["memory"] == 64 * 10**9
