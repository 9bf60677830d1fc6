"""Traces in Alibaba's format, made up here, through real clusters."""

import gzip
import json
import random
from decimal import Decimal

import pytest

from bench.replay_kill import replay_with_kill
from ringyard.cli.main import run
from ringyard.replay.formats import read_alibaba_gpu
from ringyard.replay.trace import TracePod
from scheduler.model.errors import Invalid
from tests.support.cluster import host

NODES = [f"n{number},16000,65536,{'4,T4' if number % 3 else '0,'}" for number in range(12)]


@pytest.fixture
def trace_files(tmp_path):
    def write(pods):
        (tmp_path / "nodes.csv").write_text("\n".join(["sn,cpu_milli,memory_mib,gpu,model", *NODES]))
        text = "\n".join(["name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec", *pods])
        (tmp_path / "pods.csv.gz").write_bytes(gzip.compress(text.encode()))
        return [tmp_path / "pods.csv.gz", tmp_path / "nodes.csv"]

    return write


def more_pods_than_fit(count):
    pick = random.Random(1).choice
    gpus = ["0,0,", "1,300,", "1,460,T4|A10", "1,1000,", "2,1000,", "1,500,V100"]
    return [f"p{number},{pick([500, 1000, 3152])},{pick([0, 2048])},{pick(gpus)}" for number in range(count)]


def test_units_shares_and_models_are_translated(trace_files):
    trace = read_alibaba_gpu(trace_files(["a,3152,1024,1,460,T4|A10", "b,1000,0,8,1000,"]))
    assert trace.pods == [
        TracePod("a", {"cpu": Decimal("3.152"), "memory": 2**30, "gpu": Decimal("0.46")}, {"model": ("T4", "A10")}),
        TracePod("b", {"cpu": 1, "gpu": 8}),
    ]
    resources = {"cpu": 16, "memory": 2**36, "gpu": 4}
    assert trace.hosts[1] == {"name": "n1", "resources": resources, "labels": {"model": "T4"}}


@pytest.mark.parametrize(
    ("pods", "message"),
    [
        (["a,lots,1,0,0,"], "line 2, column 'cpu_milli': 'lots'"),
        (["a,1,1,2,500,"], "neither whole GPUs"),
        (["a,1,1"], "has 3 values"),
        (["a,1,1,0,0,"] * 2, "line 3, column 'name': 'a' is also at"),
        ([], "has no pods"),
    ],
)
def test_a_bad_trace_names_its_fault(trace_files, pods, message):
    with pytest.raises(Invalid, match=message):
        read_alibaba_gpu(trace_files(pods))


def test_the_command_fills_a_cluster_and_finds_it_clean(cluster, trace_files, capsys):
    words = ["replay", *map(str, trace_files(more_pods_than_fit(150))), "--url", ",".join(cluster.urls)]
    assert run([*words, "-o", "json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["placed"] == len(cluster.items("requests")) == 150 - report["refused"]
    assert report["clean"] and set(report["refusals"]) == {"no_room", "never_fits"}


def test_an_unclean_replay_lists_its_faults_and_gives_status_1(cluster, trace_files, capsys):
    pod_with_too_little_memory = "a,1000,1,0,0,"
    assert run(["replay", *map(str, trace_files([pod_with_too_little_memory])), "--url", cluster.urls[0]]) == 1
    assert "Fault: a was neither placed nor refused" in capsys.readouterr().out


def test_a_cluster_in_use_is_left_alone(cluster, trace_files, capsys):
    cluster.add(host("real"))
    assert run(["replay", *map(str, trace_files(["a,1000,0,0,0,"])), "--url", cluster.urls[0]]) == 1
    assert "needs an empty cluster" in capsys.readouterr().err and list(cluster.owners()) == ["real"]


@pytest.mark.integration
def test_a_replay_survives_a_killed_replica(own_cluster, trace_files):
    report = replay_with_kill(own_cluster, read_alibaba_gpu(trace_files(more_pods_than_fit(200))), "r1", clients=8)
    assert own_cluster.live == ["r2", "r3"]
    assert report.faults == [] and report.placed > 0 and report.placed + report.refused == 200
