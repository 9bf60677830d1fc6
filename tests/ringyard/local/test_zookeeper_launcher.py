import os

import psutil
import pytest

from ringyard.local import zookeeper as zookeeper_install
from ringyard.local.errors import LaunchFailed
from ringyard.local.zookeeper import JAR_SETTING, LocalZooKeeper, find_installation
from tests.support.waiting import eventually


def test_it_grants_long_sessions_and_listens_on_loopback_only(zookeeper):
    (node,) = zookeeper.nodes
    assert "maxSessionTimeout=600000" in node.report("conf")
    listening = [link.laddr for link in psutil.Process(node.pid).net_connections() if link.status == "LISTEN"]
    assert listening == [("127.0.0.1", node.port)]


@pytest.mark.integration
def test_an_ensemble_outlives_its_leader_and_takes_it_back(tmp_path):
    folder = tmp_path / "données d'essai"
    with LocalZooKeeper(folder, nodes=3) as ensemble:
        assert sorted(node.mode() for node in ensemble.nodes) == ["follower", "follower", "leader"]
        assert (folder / "node1" / "data" / "version-2").is_dir()
        first_leader = ensemble.leader()

        first_leader.kill()
        assert eventually(ensemble.leader) is not first_leader
        ensemble.start()

        assert first_leader.mode() == "follower"
    assert not any(node.running for node in ensemble.nodes)


def test_without_zookeeper_it_says_what_to_install(monkeypatch, tmp_path):
    monkeypatch.setattr(zookeeper_install, "_DEBIAN_JAR", tmp_path / "absent.jar")
    with pytest.raises(LaunchFailed, match=f"apt-get install zookeeper.*{JAR_SETTING}"):
        find_installation({})


def test_without_java_it_says_what_to_install(tmp_path):
    with pytest.raises(LaunchFailed, match="apt-get install default-jre-headless"):
        find_installation({JAR_SETTING: str(tmp_path), "PATH": str(tmp_path)})


def test_the_setting_may_name_a_release_folder_or_a_classpath(tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "zookeeper.jar").touch()
    classpath = os.pathsep.join([f"{tmp_path}/zookeeper.jar", f"{tmp_path}/lib/*"])
    assert find_installation({**os.environ, JAR_SETTING: str(tmp_path)}).classpath == f"{tmp_path}/lib/*"
    assert find_installation({**os.environ, JAR_SETTING: classpath}).classpath == classpath


def test_a_missing_jar_is_named_and_not_replaced_by_debians(tmp_path):
    with pytest.raises(LaunchFailed, match=r"typo\.jar, which does not exist"):
        find_installation({JAR_SETTING: str(tmp_path / "typo.jar")})


def test_a_jar_that_is_not_zookeeper_is_reported_in_one_line(monkeypatch, tmp_path):
    (tmp_path / "empty.jar").touch()
    monkeypatch.setenv(JAR_SETTING, str(tmp_path / "empty.jar"))
    with pytest.raises(LaunchFailed, match=r"^ZooKeeper exited .*QuorumPeerMain.*$"), LocalZooKeeper(tmp_path):
        pass
