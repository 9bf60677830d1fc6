"""`ringyard chaos --url`, against replicas that the test starts with tokens and TLS."""

import contextlib
import signal
import subprocess
import time
from pathlib import Path

import pytest
import trustme

from chaos.checker import check
from chaos.history import Fault, Operation, Recorder, load
from chaos.lab.schedule import FaultOutcome, inject_faults
from chaos.plan import make_plan
from chaos.simulation.loop import VirtualLoop
from ringyard import Client, RingyardError
from ringyard.api.roles import Role
from ringyard.cli.main import run
from ringyard.local.cluster import ReplicaProcess
from ringyard.local.process import PortClaims, stop_all, wait_until
from ringyard.local.zookeeper import LocalZooKeeper
from ringyard.server.access.tokens import TokenEntry, hash_token, tokens_text
from tests.chaos.test_command import chaos, children_once_calls_flow

EXAMPLES = Path(__file__).parents[2] / "examples/chaos"
LISTS = "hosts", "requests", "pools", "tenants", "policies", "probes", "profiles", "reservations", "usage"


@contextlib.contextmanager
def deployed(folder, store, count):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "tls.pem")
    entries = [TokenEntry(name=role, role=role, sha256=hash_token(role)) for role in (Role.ADMIN, Role.READER)]
    (folder / "tokens").write_bytes(tokens_text(entries))
    flags = {"tls-cert": "tls.pem", "tls-key": "tls.pem", "tls-ca": "ca.pem", "tokens": "tokens"}
    flags = {flag: str(folder / file) for flag, file in flags.items()}
    flags |= {"store": store, "history": f"sqlite:///{folder}/history.db", "session-timeout": "2s"}
    with contextlib.closing(PortClaims()) as ports, pytest.MonkeyPatch.context() as patch:
        patch.setenv("RINGYARD_CA", str(folder / "ca.pem"))
        patch.setenv("RINGYARD_TOKEN", "admin")
        replicas = [ReplicaProcess(f"r{n}", ports.claim(), flags, folder / f"r{n}.log") for n in range(count)]
        url = ",".join(f"https://127.0.0.1:{each.port}" for each in replicas)

        def formed():
            with contextlib.suppress(RingyardError), Client(url, timeout=2) as client:
                return len(client.get_cluster().replicas) == count

        try:
            for each in replicas:
                each.start()
            wait_until(formed, "a ring", replicas, 120)
            yield url, replicas
        finally:
            stop_all(replicas)


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    folder = tmp_path_factory.mktemp("staging")
    with deployed(folder, f"sqlite:{folder}/store", 1) as (url, _):
        with Client(url) as client:
            client.put_tenant("shop", quota={"cpu": 5})
            client.put_policy("nights", {"when": "request.tenant == 'shop'", "gate": "site.night == 1"})
            client.put_profile("small", {"resources": {"cpu": 1}})
            client.report({"night": 0}, ttl="1h")
        yield url


def contents(url):
    with Client(url) as client:
        return [[each.raw for each in getattr(client, f"list_{name}")()] for name in LISTS], client.get_state().site


@pytest.fixture
def unchanged(url):
    before = contents(url)
    yield
    assert contents(url) == before


def words(url, folder, command="true", *more):
    return f"--url={url}", f"--fault-command={command}", "--out", str(folder), *more


def test_a_cluster_in_use_or_a_weak_token_is_refused(url, unchanged, tmp_path, capsys, monkeypatch):
    command = ["chaos", *words(url, tmp_path / "run")]
    with Client(url) as client:
        client.submit(id="mine", resources={"cpu": 1}, tenant="shop", wait="1h")
        assert run(command) == 2 and "has requests (mine)" in capsys.readouterr().err
        client.release("mine", tenant="shop")
        client.put_host("h0", {"resources": {"cpu": 1}})
        assert run(command) == 2 and "has hosts (h0)" in capsys.readouterr().err
        client.delete_host("h0")
    with monkeypatch.context() as patch:
        patch.setenv("RINGYARD_TOKEN", "reader")
        assert run(command) == 1 and "forbidden" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_config_with_one_of_the_workloads_names_ends_the_run_and_is_kept(url, unchanged, tmp_path, capsys):
    with Client(url) as client:
        client.put_pool("licences", {"resources": {"licence": 77}})
        assert run(["chaos", *words(url, tmp_path)]) == 2
        assert "has pools/licences" in capsys.readouterr().err
        assert client.get_pool("licences").capacity == {"licence": 77}
        client.delete_pool("licences")


def test_ctrl_c_lets_the_command_undo_its_fault_and_removes_what_was_added(url, unchanged, tmp_path):
    command = f"kill -INT $PPID; sleep 0.5; kill -INT $PPID; echo $CHAOS_REPLICA > {tmp_path}/undone"
    with chaos(*words(url, tmp_path / "run", command, "--duration=8s")) as process:
        printed, _ = process.communicate(timeout=100)
    assert process.returncode == 3 and "did not reach its end" in printed, printed
    assert (tmp_path / "undone").read_text() == "r0\n"
    assert any(each.status == 201 for each in load(tmp_path / "run/history.jsonl").all(Operation))


@pytest.mark.integration
def test_a_command_that_fails_is_no_fault(url, unchanged, tmp_path):
    with chaos(*words(url, tmp_path, "exit 4", "--duration=1s")) as process:
        printed, _ = process.communicate(timeout=200)
    assert process.returncode == 3 and "exit status 4" in printed and "no fault took effect" in printed, printed


@pytest.mark.integration
def test_somebody_elses_request_is_not_released(url, unchanged, tmp_path):
    with chaos(*words(url, tmp_path, "true", "--duration=5s")) as process, Client(url) as client:
        children_once_calls_flow(process, tmp_path)
        client.submit(id="mine", resources={"cpu": 1}, tenant="shop", wait="1h")
        printed, _ = process.communicate(timeout=200)
        assert client.get_request("mine", tenant="shop").state == "pending"
        client.release("mine", tenant="shop")
    assert process.returncode == 2 and "somebody else has added requests/shop/mine" in printed, printed


@pytest.mark.integration
def test_somebody_elses_host_ends_the_run_and_is_kept(url, unchanged, tmp_path):
    with chaos(*words(url, tmp_path, "true", "--duration=5s")) as process, Client(url) as client:
        children_once_calls_flow(process, tmp_path)
        client.put_host("mine", {"resources": {"cpu": 64}})
        printed, _ = process.communicate(timeout=200)
        assert [host.name for host in client.list_hosts()] == ["mine"]
        client.delete_host("mine")
    assert process.returncode == 2 and "somebody else has added hosts/mine" in printed, printed


@pytest.mark.integration
@pytest.mark.timeout(600)
def test_a_deployed_cluster_survives_the_users_kills_twice_over(tmp_path):
    with LocalZooKeeper(tmp_path) as zookeeper, deployed(tmp_path, f"zk://{zookeeper.address}/r", 2) as (url, replicas):
        before = contents(url)
        for folder in tmp_path / "first", tmp_path / "second":
            command = f"kill -9 $(cat {tmp_path}/$CHAOS_REPLICA.pid); sleep 1"
            with chaos(*words(url, folder, command, "--duration=10s")) as process:
                while process.poll() is None:  # As a service manager would.
                    for each in replicas:
                        if each.wait(0.2):
                            assert each.exit_status == -signal.SIGKILL
                            each.start()
                        (tmp_path / f"{each.name}.pid").write_text(str(each.pid))
                assert process.returncode == 0, process.stdout.read()
            history = load(folder / "history.jsonl")
            assert any(each.took_effect and each.recovered for each in history.all(Fault))
            assert any(each.path.startswith("/v1/history") for each in history.all(Operation))
            assert contents(url) == before


def test_faults_stop_once_the_cluster_does_not_recover_and_the_run_cannot_pass(script):
    class Broken:
        recorder = Recorder({}, time.monotonic)

        async def is_healthy(self):
            return False

    async def kill(_random):
        return FaultOutcome("r1", True)

    plan = make_plan("mixed", seed=1, rate=50, seconds=3600)
    VirtualLoop().run(inject_faults(plan, Broken(), {"kill": kill}, lambda _activity: None))
    (fault,) = Broken.recorder.history.events
    history = script.whole_run().history
    history.events.append(fault)
    assert check(history).doubts == ["the cluster was not seen to recover from kill"]


def test_a_refusal_that_the_users_own_rules_may_explain_is_a_doubt(script):
    script.whole_run()
    script.call("POST", "/v1/requests", script.request("a"), 409, {"code": "gate_closed"})
    assert check(script.history).verdict == "invalid"
    history = script.history
    history.settings["other_rules"] = "policies/nights"
    assert check(history).verdict == "unknown" and "policies/nights" in check(history).doubts[0]


@pytest.mark.parametrize(
    ("example", "replica", "calls"),
    [
        (
            "systemd",
            "node-1-7401",
            ["ssh -o BatchMode=yes node-1 sudo -n systemctl kill --signal=KILL ringyard@7401.service"],
        ),
        ("compose", "3f9c0a17d2b4-7400", ["docker kill 3f9c0a17d2b4", "docker start 3f9c0a17d2b4"]),
        ("kubernetes", "ringyard-2", ["kubectl --context staging --namespace ringyard delete pod ringyard-2 --now"]),
    ],
)
def test_an_example_kills_the_replica_that_it_is_given(tmp_path, example, replica, calls):
    for tool in "ssh", "docker", "kubectl", "sleep":
        (tmp_path / tool).write_text("#!/bin/sh\n" + f'echo {tool} "$@"\n' * (tool != "sleep"))
        (tmp_path / tool).chmod(0o755)
    environment = {"PATH": str(tmp_path), "CHAOS_REPLICA": replica, "CHAOS_CONTEXT": "staging"}
    printed = subprocess.check_output([EXAMPLES / f"{example}.sh"], env=environment, text=True)
    assert printed.splitlines() == calls
