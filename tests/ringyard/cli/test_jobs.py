"""Jobs from the command line, and the examples that run them, on two real workers."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from ringyard.local.process import Process, stop_all
from tests.support.jobs import OWN_USER
from tests.support.waiting import eventually

EXAMPLES = Path(__file__).parents[3] / "examples"
WORKERS = "127.0.0.1", "localhost"
"""Their names are addresses, as a gang needs."""


@pytest.fixture
def workers(cluster, ringyard, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    agent = [sys.executable, "-m", "ringyard", "agent", "--work", "--engine", "none", "--job-user", OWN_USER]
    agents = [
        Process(name, [*agent, "--name", name, "--data", str(tmp_path / name)], tmp_path / f"{name}.log")
        for name in WORKERS
    ]
    for each in agents:
        each.start()
    try:
        eventually(lambda: len(cluster.items("hosts")) == len(WORKERS))
        yield
    finally:
        stop_all(agents)


def test_a_command_an_array_and_what_comes_after_them(ringyard, workers, tmp_path):
    (tmp_path / "word").write_text("here\n")
    line = 'cat word; echo "$RINGYARD_ARRAY_INDEX $A"; test $RINGYARD_ARRAY_INDEX != 2'
    flags = "--cpu", 0.1, "--env", "A=b=c", "--with-file", tmp_path / "word"
    assert "the array sweep" in ringyard("submit", "--id", "sweep", "--array", 3, *flags, "--", "sh", "-c", line).out
    assert ringyard("submit", "--id", "sum", "--cpu", 0.1, "--after", "sweep", "--", "true").status == 0
    done = ringyard("wait", "sweep", "sum")
    assert (done.status, done.out) == (1, "Ended: 2 succeeded, 2 failed.\n")
    assert "sweep-2 is failed: exit status 1" in done.err and "its dependency sweep-2 failed" in done.err
    assert ringyard("wait", "sweep-0").status == 0
    assert len(json.loads(ringyard("requests", "sweep", "-o", "json").out)["items"]) == 3
    assert "The job main[0] failed with exit status 1 on " in ringyard("explain", "sweep-2").out
    assert ringyard("release", "sweep-0").status == 0
    assert "sweep-0 is not there" in ringyard("wait", "sweep").err
    assert ringyard("release", "sweep").status == 0
    assert ringyard("wait", "sweep").failed_with(1, "has no request sweep")
    assert ringyard("logs", "sweep-1", "--follow").out == "here\n1 b=c\n"


def test_the_ranks_of_the_example_connect_to_each_other(ringyard, workers):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    placed = ringyard("submit", EXAMPLES / "gang/gang.yaml", "--env", f"PORT={port}", "-o", "json")
    assert placed.status == 0, placed
    assert {each["host"] for each in json.loads(placed.out)["instances"]} == set(WORKERS)
    assert ringyard("wait", "sum").status == 0
    for index in range(3):
        assert ringyard("logs", "sum", "--index", index).out == f"rank {index} of 3: the sum is 3\n"


def test_the_pipeline_deploys_only_once_its_gate_is_open(ringyard, workers, cluster, tmp_path):
    ringyard("report", "deploys_open=0", "--ttl", "1h")
    with subprocess.Popen([EXAMPLES / "pipeline/pipeline.sh", tmp_path]) as pipeline:
        try:
            eventually(
                lambda: pipeline.poll() or cluster.call("GET", "/v1/requests/deploy").body.get("code") == "gate_closed",
                120,
            )
            assert (
                cluster.ok("GET", "/v1/requests/test")["state"] == "succeeded" and not (tmp_path / "live.pyz").exists()
            )
            ringyard("report", "deploys_open=1")
            assert pipeline.wait(60) == 0
        finally:
            pipeline.kill()
            cluster.call("DELETE", "/v1/policies/deploy-window")
            ringyard("report", "deploys_open=")
    assert subprocess.check_output([sys.executable, tmp_path / "live.pyz"], text=True) == "hello\n"


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--cpu", 1, "make", "test"], "a command to run goes after --"),
        (["--cpu", 1, "--retries", 2], "nothing to run"),
        (["--", "make", "test"], "nothing to place"),
        (["--cpu", 1, "--with-file", "absent", "--", "true"], "there is no file absent"),
        (["--cpu", 1, "--with-file", "large", "--", "true"], "past the limit"),
        (["--cpu", 1, "--secret", "key", "--", "true"], "has no ="),
        (["--", "job.yaml"], "'../key' is not a path inside the folder"),
    ],
)
def test_a_job_that_is_described_badly_is_refused(ringyard, tmp_path, monkeypatch, words, cause):
    monkeypatch.chdir(tmp_path)
    Path("large").write_bytes(bytes(2**17 + 1))
    Path("job.yaml").write_text("resources: {}\nrun: {shell: ls, files: [../key]}\n")
    assert ringyard("submit", *words).failed_with(2, cause)
