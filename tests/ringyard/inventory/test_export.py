"""An export imports to the same thing, and a spreadsheet finds no formula in it."""

import csv
import io
import re
from random import Random

import openpyxl
import pytest

from ringyard.inventory.exporting import exported
from ringyard.inventory.files import check_inventory, read_inventory
from ringyard.inventory.importing import host_document, pool_document
from ringyard.inventory.text import FileFormat
from ringyard.server.host_parser import parse_host, parse_pool

TEXTS = ["=1+1", "+1", "-1", "@SUM(A1)", "'=x", "''+", "'", '="010"', "a;=b", " =x", "x ", "", "010", "1.10", "1E+15"]
TEXTS += ["#N/A", "# x", "no", "null", "~", "<<", "u\u0308", "é", "a\xa0b", "\ufeffx", "\u2028", "_x000D_", "x005F_"]
TEXTS += ['a,"b"', "name", "cpu", "Cores", "cpus", "GPU (GHz)", "label:x", "ringyard:rest", "cordoned", "\uff1d1", "😀"]
TEXTS += ["labels", "id", "Rack", "rack", "5", "ignore", "-", "\uffff", "a  b"]
KEYS = [text for text in TEXTS if text and text == text.strip()]
CELLS = [[], [{"cpu": 4}, {"cpu": 4}], [{"cpu": 2}, {"cpu": 6}]]


def cluster_of(random):
    hosts = [
        {
            "name": name,
            "resources": {key: random.choice(["1.024", "0", "1234567890123"]) for key in random.sample(KEYS, 3)}
            | {"cpu": 8, "memory": random.choice(["5B", "1Gi"])},
            "reserved": {"cpu": "0.125"},
            "overcommit": {"cpu": "1.125"},
            "labels": {key: random.choice(TEXTS) for key in random.sample(KEYS, 12)},
            "images": random.sample(KEYS, random.randrange(3)),
            "cells": random.choice(CELLS),
        }
        for name in ("007", "total", "name", "1e5", "null", *(f"h{number}" for number in range(25)))
    ]
    hosts += [{"name": "bare", "resources": {}}, {"name": "plain", "resources": {"cpu": 8}, "cells": CELLS[1]}]
    wheres = [None, "zone notin (a), !spot", {"rack": ["010", "=x", "a;=b"]}]
    pools = [{"name": f"p{at}", "resources": {"ip": 3}, "where": where} for at, where in enumerate(wheres)]
    return list(map(parse_host, hosts)), list(map(parse_pool, pools))


def export(hosts, pools, form):
    documents = [host_document(host) | ({"cordoned": True} if host.name == "h1" else {}) for host in hosts]
    return exported(documents, list(map(pool_document, pools)), FileFormat(form))


@pytest.mark.parametrize("form", ["csv", "tsv", "xlsx", "yaml", "json"])
def test_an_export_imports_to_the_same_hosts_and_pools(save, form):
    hosts, pools = cluster_of(Random(form))
    inventory = read_inventory([save(f"all.{form}", export(hosts, pools, form))])
    assert check_inventory(inventory) == (hosts, pools)
    assert [host.document["name"] for host in inventory.hosts if host.cordoned] == ["h1"]


@pytest.mark.parametrize("delimiter", [",", ";"])
def test_no_cell_of_a_csv_file_starts_a_formula(delimiter):
    text = export(*cluster_of(Random(1)), "csv").decode("utf-8-sig")
    cells = [cell for row in csv.reader(io.StringIO(text), delimiter=delimiter) for cell in row]
    assert "'=1+1" in text and not [cell for cell in cells if re.match(r"\s*[-=+@]", cell)]


def test_a_workbook_holds_text_where_a_label_looks_like_a_formula():
    sheet = openpyxl.load_workbook(io.BytesIO(export(*cluster_of(Random(1)), "xlsx"))).active
    cells = [cell for row in sheet.iter_rows() for cell in row]
    assert {cell.data_type for cell in cells} == {"s", "n"} and "=1+1" in [cell.value for cell in cells]


def test_a_plain_cluster_gives_a_plain_table():
    host = parse_host({"name": "a", "resources": {"memory": "4Gi", "cpu": 2, "io": 5}, "labels": {"rack": "r1"}})
    assert export([host], [], "csv") == b"name,cpu,memory,resource:io,rack\r\na,2,4Gi,5,r1\r\n"
