"""xlsx files."""

import datetime
import io
import subprocess
import sys
import zipfile

import openpyxl
import pytest

from scheduler.model.errors import Invalid, TooLarge

SHEET = "xl/worksheets/sheet1.xml"
HEADER = ["name", "cpu", "rack"]


def workbook(*rows, merged=(), formats=None, others=None):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for cells in merged:
        book.active.merge_cells(cells)
    for cell, form in (formats or {}).items():
        book.active[cell].number_format = form
    for title, more in (others or {}).items():
        sheet = book.create_sheet(title)
        sheet.sheet_state = "hidden" if title == "Hidden" else "visible"
        for row in more:
            sheet.append(row)
    book.save(file := io.BytesIO())
    return file.getvalue()


def archive(parts):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as packed:
        for name, data in parts.items():
            packed.writestr(name, data)
    return file.getvalue()


def edited(data, old, new):
    with zipfile.ZipFile(io.BytesIO(data)) as packed:
        parts = {name: packed.read(name) for name in packed.namelist()}
    assert old in parts[SHEET]
    return archive(parts | {SHEET: parts[SHEET].replace(old, new)})


def test_cells_are_read_as_they_are_shown_but_with_every_digit(hosts_in):
    data = workbook(
        ["Our hosts"],
        [],
        ["Name", "CPU", "Memory", "Rack", "Bought", "Firmware", "Spot"],
        [7, 0.1 + 0.2, 256, 10, datetime.date(2024, 3, 1), 1.1, True],
        ["h2", " 1,5", 2**38],
        ["h3", 1.024, "1 GiB", "r2"],
        merged=["A1:G2", "D4:D5"],
        formats={"C4": '0 "GiB"', "D4": "000", "F4": "0.00"},
    )
    labels = {"rack": "010", "bought": "2024-03-01", "firmware": "1.10", "spot": "true"}
    assert hosts_in(data, "hosts.xlsx") == [
        {"name": "7", "resources": {"cpu": "0.3", "memory": "256GiB"}, "labels": labels},
        {"name": "h2", "resources": {"cpu": "1.5", "memory": "274877906944"}, "labels": {"rack": "010"}},
        {"name": "h3", "resources": {"cpu": "1.024", "memory": "1GiB"}, "labels": {"rack": "r2"}},
    ]


def test_a_formula_counts_by_its_stored_result(hosts_in):
    data = edited(workbook(HEADER, ["h0", 1], ["h1", "=2*4"]), b"<f>2*4</f><v />", b"<f>2*4</f><v>8</v>")
    assert hosts_in(data, "hosts.xlsx")[1] == {"name": "h1", "resources": {"cpu": "8"}}


def test_a_stated_size_that_is_too_small_loses_no_row(hosts_in):
    data = edited(workbook(HEADER, ["h1", 1], ["h2", 1]), b'ref="A1:C3"', b'ref="A1:B2"')
    assert len(hosts_in(data, "hosts.xlsx")) == 2


def test_the_sheet_with_a_header_is_read_and_several_need_a_choice(hosts_in):
    def names(others, **hints):
        return [host["name"] for host in hosts_in(workbook(["Read me"], others=others), "hosts.xlsx", **hints)]

    east, west = [HEADER, ["e1", 1]], [HEADER, ["w1", 1]]
    assert names({"East": east, "Hidden": west}) == ["e1"]
    assert names({"East": east, "West": west}, sheets=("west", "East")) == ["w1", "e1"]
    with pytest.raises(Invalid, match=r"'East', 'West' each hold .* --sheet"):
        names({"East": east, "West": west})
    with pytest.raises(Invalid, match="has no sheet 'North'"):
        names({"East": east}, sheets=("North",))


GOOD = workbook(HEADER, ["h1", 8])
FORMULA = workbook(HEADER, ["h1", "=2*4"])
BAD = {
    "sheet 'Sheet', line 2, column 'cpu': '2024-05-01' is stored as a date": workbook(
        HEADER, ["h1", datetime.date(2024, 5, 1)]
    ),
    "column 'name': '2024-03-01' is stored as a date": workbook(HEADER, [datetime.date(2024, 3, 1), 1]),
    "no result for the formula '=2*4'": FORMULA,
    "recalculate it": edited(FORMULA, b"<v />", b"<v>0</v>"),
    "'#DIV/0!' is not an amount": workbook(HEADER, ["h1", "#DIV/0!"]),
    "is an .xls file": b"\xd0\xcf\x11\xe0" + bytes(100),
    "(.ods) file": archive({"content.xml": ""}),
    "is damaged": GOOD[:-30],
    "is damaged, or no workbook": edited(GOOD, b"<worksheet", b'<!DOCTYPE x [<!ENTITY a "b">]><worksheet'),
    "unpacks to 9 MiB": archive({"xl/workbook.xml": bytes(9 * 2**20)}),
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_workbook_is_refused_with_its_cause(hosts_in, message):
    with pytest.raises((Invalid, TooLarge)) as raised:
        hosts_in(BAD[message], "hosts.xlsx")
    assert message in raised.value.detail


def test_reading_a_workbook_loads_none_of_the_servers_libraries(save, pytestconfig):
    script = (
        "import sys, pathlib, ringyard.cli.import_report, ringyard.inventory.exporting, ringyard.inventory.adopting\n"
        "from ringyard.inventory import files, importing\n"
        "files.check_inventory(files.read_inventory([pathlib.Path(sys.argv[1])]))\n"
        "print(sorted({'numpy', 'kazoo', 'ortools', 'aiohttp.web'} & set(sys.modules)))"
    )
    words = [sys.executable, "-c", script, save("hosts.xlsx", GOOD).absolute()]
    assert subprocess.check_output(words, text=True, cwd=pytestconfig.rootpath) == "[]\n"
