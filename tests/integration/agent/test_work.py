"""Every part is a process of its own: ZooKeeper, three replicas that ask for tokens, agents and the CLI."""

import json
import os
import re
import shlex
import subprocess
import urllib.request
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import psutil
import pytest
import yaml

from ringyard import ApiError, Client
from ringyard.local.process import PortClaims
from tests.support import http
from tests.support.cluster import Cluster
from tests.support.jobs import OWN_USER
from tests.support.processes import has_ended
from tests.support.up import RINGYARD
from tests.support.waiting import eventually

pytestmark = pytest.mark.integration

EXAMPLES = Path(__file__).parents[3] / "examples"
ROLES = {
    "admin": ["--role=admin"],
    "executor": ["--role=executor", "--tenant=lab"],
    "submitter": ["--role=submitter", "--tenant=lab"],
    "h1": ["--role=agent", "--host=h1"],
    "h2": ["--role=agent", "--host=h2"],
}
UNTIL_TOLD = 'echo $$ >> "$0/starts"; while [ ! -e "$0/go" ]; do sleep 0.05; done; echo done'


class Site:
    def __init__(self, cluster, tokens, folder, stack):
        self.cluster, self.tokens, self.folder, self._stack = cluster, tokens, folder, stack
        self.urls = cluster.urls
        self.admin, self.user = (
            stack.enter_context(Client(self.urls, token=tokens[name], timeout=60)) for name in ("admin", "executor")
        )

    def start(self, token, *arguments, **options):
        environment = os.environ | {"RINGYARD_URL": ",".join(self.urls), "RINGYARD_TOKEN": self.tokens[token]}
        environment |= {"RINGYARD_AGENT_JOB_USER": OWN_USER, "RINGYARD_AGENT_TENANT": "lab"}
        process = subprocess.Popen([*RINGYARD, *map(str, arguments)], env=environment, text=True, **options)
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process

    def cli(self, token, *arguments, **options):
        process = self.start(token, *arguments, stdout=subprocess.PIPE, **options)
        out, _ = process.communicate()
        assert process.returncode == 0, out
        return out

    def start_agent(self, name):
        flags = [f"--name={name}", f"--data={self.folder / name}", "--interval=0.5s", "--grace=1m", "--engine=none"]
        process = self.start(name, "agent", *flags, "--work")
        eventually(lambda: name in [host.name for host in self.admin.list_hosts()], 60)
        return process

    def reaches(self, id, state):
        return eventually(lambda: (request := self.user.get_request(id)).state == state and request, 60)

    def started(self, times=1):
        path = self.folder / "starts"
        pids = eventually(lambda: path.exists() and len(pids := path.read_text().split()) >= times and pids, 60)
        return psutil.Process(int(pids[-1]))

    def cores_used(self):
        return sum(host.used.get("cpu", 0) for host in self.admin.list_hosts())


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guarded")
    create = [*RINGYARD, "token", "create", f"--tokens={folder / 'tokens'}"]
    tokens = {name: subprocess.check_output([*create, name, *ROLES[name]], text=True).strip() for name in ROLES}
    with Cluster(
        folder, token=tokens["admin"], flags={"tokens": str(folder / "tokens"), "session-timeout": "6s"}
    ) as cluster:
        yield cluster, tokens


@pytest.fixture
def site(guarded, tmp_path):
    with ExitStack() as stack:
        yield (site := Site(*guarded, tmp_path, stack))
        site.cli("admin", "audit")
    for process in psutil.process_iter():  # Supervisors outlive their agents.
        with suppress(psutil.Error):
            if "".join(process.cmdline()[-1:]).startswith(f"{tmp_path}/h"):
                process.terminate()
    with Client(site.urls, token=site.tokens["admin"]) as admin:
        for request in list(admin.list_requests()):
            admin.release(request)
        for host in list(admin.list_hosts()):
            admin.delete_host(host.name)


def test_a_job_submitted_over_http_runs_its_log_and_status_come_back_and_its_room_is_free(site):
    site.start_agent("h1")
    script = f"{UNTIL_TOLD}; env; cat /proc/$PPID/environ; exit 7"
    job = {"id": "a", "resources": {"cpu": 1}, "run": {"command": ["sh", "-c", script, str(site.folder)]}}

    def submit(token):
        headers = {"Authorization": f"Bearer {site.tokens[token]}"}
        return http.call(site.urls[1], "POST", "/v1/requests", job, headers=headers).status

    assert [submit(token) for token in ("submitter", "h1", "executor")] == [403, 403, 201]
    site.started()
    assert site.cores_used() == 1
    (site.folder / "go").touch()
    log = site.cli("executor", "logs", "a", "--follow")
    assert log.startswith("done\n") and "RINGYARD_HOST=h1" in log and site.tokens["h1"] not in log
    request = site.user.get_request("a")
    assert (request.state, request.raw["jobs"][0]["exit_status"], site.cores_used()) == ("failed", 7, 0)
    with Client(site.urls, token=site.tokens["h2"]) as other, pytest.raises(ApiError, match="only for the host h2"):
        other.pull_jobs("h1")


def test_a_job_outlasts_its_agent_and_every_replica_and_starts_once(site):
    agent = site.start_agent("h1")
    site.user.submit(
        {"id": "a", "resources": {"cpu": 1}, "run": {"command": ["sh", "-c", UNTIL_TOLD, str(site.folder)]}}
    )
    process, replicas = site.started(), site.cluster.live
    agent.kill()
    site.cluster.kill(*replicas)
    site.start("h1", "agent", "--name=h1", f"--data={site.folder / 'h1'}", "--engine=none", "--work")
    site.cluster.start(*replicas)
    site.cluster.settle()
    (site.folder / "go").touch()
    site.reaches("a", "succeeded")
    assert ((site.folder / "starts").read_text(), site.cores_used()) == (f"{process.pid}\n", 0)


def test_a_job_that_is_moved_stops_on_its_old_host(site):
    site.start_agent("h1")
    command = ["sh", "-c", f"echo on $RINGYARD_HOST; {UNTIL_TOLD}", str(site.folder)]
    site.user.submit({"id": "a", "resources": {"cpu": 1}, "run": {"command": command}})
    first = site.started()
    follower = site.start("executor", "logs", "a", "--follow", stdout=subprocess.PIPE)
    assert follower.stdout.readline() == "on h1\n"
    site.start_agent("h2")
    site.cli("admin", "move", "a", "--tenant=lab", "--from=h1", "--to=h2")
    site.cli("admin", "move", "a", "--tenant=lab", "--confirm")
    assert site.started(2).environ()["RINGYARD_HOST"] == "h2"
    eventually(lambda: has_ended(first))
    (site.folder / "go").touch()
    assert site.reaches("a", "succeeded").raw["jobs"][0]["host"] == "h2"
    assert follower.communicate(timeout=60)[0] == "on h2\ndone\n"


def test_the_example_job_runs_and_teaches_its_profile(site):
    site.start_agent("h1")
    site.cli("executor", "submit", EXAMPLES / "job.yaml")
    assert site.cli("executor", "logs", "greeting", "--index=1", "--follow") == "hello from instance 1 on h1\n"
    eventually(lambda: site.user.get_usage("greeting").runs == 2)


def test_the_example_unit_serves_from_two_hosts_and_a_third_instance_waits(site):
    site.start_agent("h1"), site.start_agent("h2")
    with closing(PortClaims()) as claims:
        ports = [claims.claim() for _ in range(3)]

        def serves(port):
            with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}") as reply:
                return reply.status == 200

        files = [EXAMPLES / f"web@{port}.service" for port in ports]
        placed = [json.loads(site.cli("executor", "submit", file, "-o", "json")) for file in files]
        assert [each["state"] for each in placed] == ["placed", "placed", "pending"]
        eventually(lambda: serves(ports[0]) and serves(ports[1]))
        site.cli("executor", "release", files[0].name)
        eventually(lambda: serves(ports[2]) and not serves(ports[0]))


def ci_commands():
    yield yaml.safe_load((EXAMPLES / "ci/.gitlab-ci.yml").read_text())["system-tests"]["script"][0]
    yield re.findall(r"script: '(.*)'", (EXAMPLES / "ci/Jenkinsfile").read_text())[0]


@pytest.mark.parametrize("line", list(ci_commands()), ids=["gitlab", "jenkins"])
def test_the_command_of_a_ci_example(site, line):
    for name in "abc":
        site.admin.put_host(name, {"resources": {"cpu": 4, "memory": "8Gi"}})
    (site.folder / "Makefile").write_text("system-test:\n\t@echo hosts=$$RINGYARD_HOSTS\n")
    out = site.cli("submitter", *shlex.split(line.replace("$CI_JOB_ID", "1"))[1:], cwd=site.folder)
    assert (sorted(re.findall(r"hosts=(.*)", out)[0].split(",")), site.cores_used()) == (["a", "b", "c"], 0)


def test_run_outlasts_a_replica_that_hangs_for_longer_than_its_lease(site):
    site.admin.put_host("a", {"resources": {"cpu": 1}})
    command = ["sh", "-c", UNTIL_TOLD, site.folder]
    run = site.start("submitter", "run", "--id=ci", "--cpu=1", "--ttl=15s", "--", *command, stdout=subprocess.PIPE)
    site.started()
    replica = site.cluster.live[0]
    site.cluster.pause(replica)
    with pytest.raises(subprocess.TimeoutExpired):
        run.wait(17)
    site.cluster.resume(replica)
    site.cluster.settle()
    assert site.user.get_request("ci").state == "placed"
    (site.folder / "go").touch()
    assert (run.communicate()[0], run.returncode, site.cores_used()) == ("done\n", 0, 0)
