"""Commands under the shipped agent unit, with no setting for cgroups or users."""

import pytest

from tests.guest.site import HOST, start_agent

pytestmark = pytest.mark.guest

OWN_CGROUP = "/sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)"


@pytest.fixture(scope="module", autouse=True)
def agent(guest, replica):
    start_agent(guest, url=replica.url, agent_engine="podman")
    guest.eventually(lambda: replica.find(f"/v1/hosts/{HOST}"))


def test_the_kernel_throttles_a_command_and_its_limits_follow_a_resize_and_outlast_the_agent(guest, api):
    job = api.start({"shell": f"echo {OWN_CGROUP}; while :; do :; done"}, cpu=0.05)
    cgroup = job.logged("\n").strip()
    limits = f"cd {cgroup}; echo $(cat cpu.max memory.max memory.swap.max)"
    assert guest.run(limits) == f"5000 100000 {64 * 2**20} 0"
    guest.until(f"grep '^nr_throttled [1-9]' {cgroup}/cpu.stat")

    guest.run("systemctl stop ringyard-agent; systemctl daemon-reload")
    assert guest.run(limits) == f"5000 100000 {64 * 2**20} 0"
    guest.run("systemctl start ringyard-agent")
    job.resize(cpu=0.02, memory="32Mi")
    guest.eventually(lambda: guest.run(limits) == f"2000 100000 {32 * 2**20} 0")
    assert (job.status()["state"], job.log().strip()) == ("running", cgroup)

    job.release()
    guest.until(f"test ! -e {cgroup}")


def test_an_out_of_memory_kill_is_named(api):
    status = api.start({"command": ["dd", "if=/dev/zero", "of=/dev/null", "bs=200M"]}, memory="16Mi").end()
    assert (status["exit_status"], "more memory" in status["detail"]) == (137, True), status


def test_a_tenant_reaches_neither_anothers_job_nor_the_agents_token_nor_its_own_limits(api):
    first = api.start({"shell": "echo private >file; echo $$ $PWD $(id -u); exec sleep 600"}, tenant="one")
    pid, folder, uid = first.logged("\n").split()
    refused = [
        f"cat {folder}/file",
        f"cat /proc/{pid}/environ",
        f"kill -0 {pid}",
        "cat /etc/ringyard/agent.env",
        f"echo max >{OWN_CGROUP}/memory.max",
        "echo $$ >/sys/fs/cgroup/cgroup.procs",
    ]
    second = api.start({"shell": "; ".join(["id -u", *refused, "true"])}, tenant="two")

    assert second.end()["state"] == "succeeded"
    own_uid, *errors = filter(None, second.log().splitlines())
    assert len({"0", uid, own_uid}) == 3
    assert ["denied" in line or "not permitted" in line for line in errors] == [True] * len(refused), errors
