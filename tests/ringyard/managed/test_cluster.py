"""A managed plug-in and a probe on real replicas, while coordinators are killed, paused and stopped."""

import pytest

from tests.ringyard.managed.plugins import copies, install
from tests.support.cluster import Cluster, host
from tests.support.processes import has_ended
from tests.support.waiting import eventually


@pytest.mark.integration
def test_one_copy_and_the_probes_stay_with_the_coordinator(tmp_path):
    (folder := tmp_path / "plugins").mkdir()
    with Cluster(tmp_path, flags={"session-timeout": "3s", "plugins-dir": str(folder)}) as cluster:

        def chosen():
            reply = cluster.call("POST", "/v1/requests?dry_run=true", {"resources": {"cpu": 1}})
            return reply.status == 200 and reply.body["instances"][0]["host"]

        def the_copy(unlike=None):
            def only():
                found = copies(folder)
                assert len(found) <= 1
                return found != [unlike] and found

            (copy,) = eventually(only, 60)
            eventually(chosen, 60)
            return copy

        def replica_of(copy):
            name = cluster.ok("GET", "/v1/cluster")["coordinator"]
            assert copy.parent().ppid() == cluster.replicas[name].pid
            return name

        def probed_at():
            return cluster.ok("GET", "/v1/probes/zk")["status"].get("at", "")

        cluster.add(host("h1"), host("h2"), host("h3"))
        assert "leads out of" in cluster.call("PUT", "/v1/policies/p", {"command": "../logs/r1.log"}).body["detail"]
        cluster.ok("PUT", "/v1/policies/p", {"command": install(folder), "timeout": "30s"})
        cluster.ok("PUT", "/v1/probes/zk", {"tcp": {"address": cluster.zookeeper.address}, "every": 0.5})
        assert [chosen() for _ in cluster.live] == ["h3"] * 3
        copy = the_copy()
        cluster.ok("PUT", "/v1/policies/p", {"command": ["chooser", "first"], "timeout": "30s"})
        assert chosen() == "h1"
        copy = the_copy(unlike=copy)
        copy.kill()
        copy = the_copy(unlike=copy)

        cluster.pause(paused := replica_of(copy))
        copy = the_copy(unlike=copy)
        cluster.resume(paused)
        cluster.settle()
        copy, before = the_copy(), eventually(probed_at)
        cluster.kill(replica_of(copy))
        copy = the_copy(unlike=copy)
        eventually(lambda: probed_at() > before and "zk" in cluster.ok("GET", "/v1/state")["site"])
        cluster.terminate(replica_of(copy))
        assert has_ended(copy)
        copy = the_copy(unlike=copy)
        cluster.ok("DELETE", "/v1/policies/p")
        eventually(lambda: has_ended(copy))
