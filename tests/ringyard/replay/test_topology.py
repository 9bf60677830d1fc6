"""Traces in the format of Huawei's topology data, made up here."""

import json
import random
from dataclasses import replace

import pytest

from ringyard import Host, Instance, Refused, Request
from ringyard.cli.main import run
from ringyard.replay.formats import read_huawei_topology
from ringyard.replay.recount import find_faults
from ringyard.replay.trace import FinalLedger, GroupRule, PodOutcome, TracePod
from scheduler.model.errors import Invalid


@pytest.fixture
def trace_files(tmp_path):
    def write(vms):
        files = {
            "hosts.csv": ["CPU1,RAM1,CPU2,RAM2", *["8,16,6,12"] * 12],
            "racks.csv": ["host_id,rack_id", *(f"host-{number},{number // 3}" for number in range(20))],
            "vms.csv": ["flavor_vcpus,flavor_ram,numa,strategy,group,domain", *vms],
        }
        for name, lines in files.items():
            (tmp_path / name).write_text("\n".join(lines))
        return [tmp_path / name for name in files]

    return write


def test_a_replay_keeps_every_rule_and_refuses_rightly(cluster, trace_files, capsys):
    pick = random.Random(1).choice
    rules = [",,", "affinity,0,", "anti-affinity,0,", *(f"fault_domain,0,{domain}" for domain in range(3))]
    files = trace_files([f"{pick(['2,4,1', '4,8,1', '8,16,2'])},{pick(rules)}" for _ in range(70)])
    words = ["replay", *map(str, files), "--format", "huawei-topology", "--url", cluster.urls[0], "-o", "json"]
    assert run(words) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["clean"] and report["placed"] > 20 and report["refused"] > 10 and report["escalations"] > 10


@pytest.mark.parametrize(
    ("row", "message"),
    [("2,4,3,,,", "line 2, column 'numa'"), ("2,4,1,near,1,", "'near'"), ("2,4,1,fault_domain,1,3", "'domain'")],
)
def test_a_bad_row_names_its_place(trace_files, row, message):
    with pytest.raises(Invalid, match=message):
        read_huawei_topology(trace_files([row]))


def faults(*pods_and_places):
    """Hosts a1, a2 and b1, named for their racks, have two cells of 2 cpu. A place of None is a refusal."""
    outcomes, used = [], dict.fromkeys(["a1", "a2", "b1"], 0)
    for number, (pod, place) in enumerate(pods_and_places):
        pod, answer = replace(pod, id=f"p{number}"), Refused(409, {"code": "no_room"})
        if place:
            used[place] += pod.resources["cpu"]
            instance = Instance(member="main", index=0, host=place, resources=pod.resources, cells=(0,))
            answer = Request(id=pod.id, tenant="default", state="placed", uid=pod.id, instances=(instance,))
        outcomes.append(PodOutcome(pod, answer, 0.01))
    shape = {"state": "ready", "capacity": {"cpu": 4}, "cells": ({"cpu": 2}, {"cpu": 2})}
    hosts = [Host(name=name, used={"cpu": cpu}, labels={"rack": name[0]}, **shape) for name, cpu in used.items()]
    return find_faults(
        outcomes, FinalLedger(hosts, [each.answer for each in outcomes if isinstance(each.answer, Request)])
    )


def vm(*rule, cpu=1):
    return TracePod("", {"cpu": cpu}, cells=1, rule=GroupRule(*rule) if rule else None)


@pytest.mark.parametrize(
    ("history", "fault"),
    [
        ([(vm("affinity", 0), "a1"), (vm("affinity", 0), "b1")], "breaks the affinity"),
        ([(vm("anti-affinity", 0), "a1")] * 2, "breaks the anti-affinity"),
        ([(vm("fault_domain", 0, 0), "a1"), (vm("fault_domain", 0, 1), "a2")], "breaks the fault_domain"),
        ([(vm(cpu=2), "a1"), (vm(), "a1")], "cell 0 of host a1"),
        ([(vm("fault_domain", 0, 0), "a1"), (vm("fault_domain", 0, 1), None)], "fits on b1"),
    ],
)
def test_the_recount_finds_a_broken_rule_or_a_wrong_refusal(history, fault):
    (found,) = faults(*history)
    assert fault in found
