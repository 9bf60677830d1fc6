"""The runbook's recovery from one ZooKeeper node that had fallen behind, under a real agent with running jobs."""

import shutil
import sys

import psutil
import pytest

from ringyard import Client
from ringyard.local.process import Process
from tests.support.jobs import OWN_USER
from tests.support.processes import has_ended
from tests.support.waiting import eventually

pytestmark = [pytest.mark.integration, pytest.mark.timeout(600)]


def test_jobs_that_the_survivor_lacks_go_on_and_none_runs_twice(start_cluster, tmp_path):
    cluster = start_cluster(2, zookeeper_nodes=3, session_timeout="10s")
    flags = ["--name=h1", f"--data={tmp_path / 'agent'}", "--interval=1s", "--grace=5m", "--engine=none", "--work"]
    flags += [f"--url={','.join(cluster.urls)}", f"--job-user={OWN_USER}"]
    agent = Process("agent", [sys.executable, "-m", "ringyard", "agent", *flags], tmp_path / "agent.log")

    def starts(name):
        path = tmp_path / name
        return [int(pid) for pid in path.read_text().split()] if path.exists() else []

    def submit(name, seconds, **fields):
        run = {"shell": f"echo $$ >> {tmp_path / name}; exec sleep {seconds}"}
        return client.submit(id=name, resources={"cpu": 0.1}, run=run, **fields)

    def reaches(name, state):
        return eventually(lambda: (found := cluster.read(name).body).get("state") == state and found, 60)

    with Client(cluster.urls, timeout=60) as client:
        agent.start()
        try:
            eventually(lambda: list(client.list_hosts()), 60)
            client.put_policy("shut", {"when": "request.id == 'waiter'", "gate": "site.open > 0"})
            submit("old", 300)
            submit("waiter", 0, wait="1h")
            eventually(lambda: starts("old"), 60)

            survivor = next(node for node in cluster.zookeeper.nodes if node.mode() == "follower")
            survivor.kill()
            client.report({"open": 1}, ttl="1h")
            reaches("waiter", "succeeded")
            uid = submit("new", 300).uid
            running = [psutil.Process(eventually(lambda: starts(name), 60)[0]) for name in ("old", "new")]  # noqa: B023

            cluster.kill("r1", "r2")
            cluster.zookeeper.kill()
            for node in set(cluster.zookeeper.nodes) - {survivor}:
                source, target = (each.log_path.parent / "data" / "version-2" for each in (survivor, node))
                shutil.rmtree(target)
                shutil.copytree(source, target)
            cluster.zookeeper.start()
            cluster.start("r1", "r2")
            cluster.settle()
            client.report({"open": 1}, ttl="1h")

            assert reaches("new", "placed")["uid"] == uid
            reaches("waiter", "succeeded")
            assert not any(map(has_ended, running))
            assert [len(starts(name)) for name in ("old", "new", "waiter")] == [1, 1, 1]
            cluster.recount()
            client.release("old")
            client.release("new")
            eventually(lambda: all(map(has_ended, running)))
        finally:
            agent.kill()
