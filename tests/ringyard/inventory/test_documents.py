"""Inventories and requests in YAML and JSON."""

import re
from decimal import Decimal
from pathlib import Path

import pytest

from ringyard.inventory.files import read_request
from scheduler.model.errors import Invalid, TooLarge

LABELS = {"country": "no", "rack": "010", "firmware": "1.10", "spot": "true"}


@pytest.mark.parametrize("name", ["hosts.yaml", "hosts"])
@pytest.mark.parametrize(
    "content",
    [
        "# hosts\n- name: 007\n  resources: {cpu: 0.1}\n  reserved:\n"
        "  labels: {country: no, rack: 010, firmware: 1.10, spot: true}\n",
        '{"hosts": [{"name": "007", "resources": {"cpu": 0.1},'
        ' "labels": {"country": "no", "rack": "010", "firmware": 1.10, "spot": true}}]}',
    ],
    ids=["yaml", "json"],
)
def test_names_and_labels_stay_as_written(hosts_in, content, name):
    assert hosts_in(content, name) == [{"name": "007", "resources": {"cpu": Decimal("0.1")}, "labels": LABELS}]


def test_the_example_in_the_manual_merges_its_anchors(hosts_in):
    manual = (Path(__file__).parents[3] / "docs/reference/inventory.md").read_text()
    _, second = hosts_in(re.search(r"```yaml\n(.*?)```", manual, re.DOTALL)[1], "hosts.yml")
    assert (second["name"], second["resources"]["cpu"], second["labels"]["firmware"]) == ("h2", 64, "1.10")


def test_a_request_keeps_unknown_fields_and_types_each_value_by_its_place(save):
    content = """
        id: 42
        members: [{name: 1, count: 2, where: {rack: [010, 11]}}]
        constraints: [{members: [1], soft: true}]
        annotations: {id: 7, zip: 01234, labels: {share: 0.5}, owner: null}
    """
    assert read_request(save("request.yaml", content)) == {
        "id": "42",
        "members": [{"name": "1", "count": 2, "where": {"rack": ["010", "11"]}}],
        "constraints": [{"members": ["1"], "soft": True}],
        "annotations": {"id": 7, "zip": "01234", "labels": {"share": Decimal("0.5")}, "owner": None},
    }


ALIAS_FLOOD = "x-0: &a0 [1]\n" + "".join(f"x-{n}: &a{n} [{f'*a{n - 1},' * 10}]\n" for n in range(1, 12))
BAD = {
    "line 2: host.resources.cpu: 'x'": ("a.yaml", "- {name: a, resources: {cpu: 1}}\n- {name: b, resources: {cpu: x}}"),
    "a.json, line 2: host": ("a.json", '[{"name": "a", "resources": {}, "labels": {"}": "\\"{"}},\n{"lables": {}}]'),
    "line 3: the key 'cpu' appears twice": ("a.yaml", "name: a\nresources: {cpu: 1,\n cpu: 2}"),
    "the key 'name' appears twice": ("a.json", '{"name": "a", "name": "b"}'),
    "line 1, column 12: not valid JSON": ("a.json", '{"hosts": [}'),
    "indent with spaces": ("a.yaml", "hosts:\n\t- name: a"),
    "unknown key 'host'": ("a.yaml", "host: []"),
    "hosts[0]: expected a mapping": ("a.yaml", "hosts: [h1]"),
    "pool.resources.ip": ("a.yaml", "pools: [{name: net, resources: {ip: -1}}]"),
    "line 1: pool.where": ("a.yaml", "pools: [{name: net, resources: {ip: 1}, where: 'zone in ('}]"),
    "host.cells: the cells have more cpu": ("a.yaml", "{name: a, resources: {cpu: 1}, cells: [{cpu: 1}, {cpu: 1}]}"),
    "a.yaml: is nested more": ("a.yaml", "[" * 100 + "]" * 100),
    "a.json: is nested more": ("a.json", "[" * 100_000),
    "loop.yaml: is nested more": ("loop.yaml", "&a [*a]"),
    "aliases expand": ("a.yaml", ALIAS_FLOOD),
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_document_is_refused_with_its_cause(hosts_in, message):
    name, content = BAD[message]
    with pytest.raises((Invalid, TooLarge)) as raised:
        hosts_in(content, name)
    assert message in raised.value.detail


def test_a_request_may_use_anchors_switches_and_empty_fields(save):
    content = """
        x-small: &small {resources: {cpu: 1}, image: 1.10, prefer: 010, cells: 1}
        members:
          - {<<: *small, name: no, shared: {ip: 1}, where: }
        constraints:
          - {type: apart, by: 7, between: [no, 010], group: 1e3, soft: yes}
        annotations:
    """
    member = {"name": "no", "resources": {"cpu": 1}, "shared": {"ip": 1}, "image": "1.10", "prefer": "010", "cells": 1}
    assert read_request(save("request.yaml", content)) == {
        "members": [member],
        "constraints": [{"type": "apart", "by": "7", "between": ["no", "010"], "group": "1e3", "soft": True}],
    }


def test_a_list_of_flat_records_is_a_table(hosts_in):
    content = '[{"Hostname": "a", "Cores": 1.024, "RAM (GiB)": 8, "rack": 1.10}, {"Hostname": "b", "Cores": "2,5"}]'
    assert hosts_in(content, "hosts.json") == [
        {"name": "a", "resources": {"cpu": "1.024", "memory": "8GiB"}, "labels": {"rack": "1.10"}},
        {"name": "b", "resources": {"cpu": "2.5"}},
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("where: !spot", "line 2: put quotes around a value that starts with !"),
        ("where: {zone:a}", "line 2: 'zone:a' has no value"),
        ("where: { zone: a, b }", "line 2: 'b' has no value"),
        ("count:", "count is empty"),
    ],
)
def test_what_yaml_would_misread_in_a_request_is_refused(save, line, message):
    with pytest.raises(Invalid, match=message):
        read_request(save("request.yaml", f"resources: {{cpu: 1}}\n{line}\n"))


def test_a_count_may_stand_in_quotes_and_a_field_be_empty_after_any_letters(save):
    content = 'annotations: {count: "2", note: Zürich 😀}\ncount: "3"\nwhere:\nprefer: {spot: ""}'
    assert read_request(save("request.yaml", content)) == {
        "annotations": {"count": "2", "note": "Zürich 😀"},
        "count": 3,
        "prefer": {"spot": ""},
    }
