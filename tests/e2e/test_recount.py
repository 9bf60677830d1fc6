"""Every cluster test ends in a recount, so it has to be able to fail."""

from decimal import Decimal

import pytest

from tests.support.recount import recount


def ledger(used: dict, *instances: dict):
    hosts = [{"name": "h", "capacity": {"cpu": 4, "gpu": 2}, "used": used}]
    return hosts, [{"id": "job", "instances": [{"host": "h", **instance} for instance in instances]}]


SHARE = {"resources": {"gpu": Decimal("0.6")}, "gpus": [0]}


def test_a_sound_ledger_passes():
    assert recount(*ledger({"cpu": 4, "gpu": Decimal("0.6")}, {"resources": {"cpu": 4}}, SHARE)) == []


@pytest.mark.parametrize(
    ("broken", "complaint"),
    [
        (ledger({"cpu": 1}), "reports 1 cpu"),
        (ledger({}, {"resources": {"cpu": 1}}), "reports 0 cpu"),
        (ledger({"cpu": 5}, {"resources": {"cpu": 5}}), "h is overbooked"),
        (ledger({"gpu": Decimal("1.2")}, SHARE, SHARE), "device 0 of h"),
        (ledger({"gpu": 2}, {"resources": {"gpu": 2}, "gpus": [1, 1]}), "has the devices [1]"),
        (ledger({}, {"host": "gone", "resources": {"cpu": 1}}), "unknown host"),
    ],
)
def test_each_kind_of_damage_is_named(broken, complaint):
    (fault,) = recount(*broken)
    assert complaint in fault
