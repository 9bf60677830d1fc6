"""Whose jobs an agent runs, and as which user."""

import os
import pwd

import pytest

from ringyard.agent import accounts
from ringyard.agent.agent import prepare
from ringyard.agent.hardware import Hardware
from ringyard.agent.job_folder import JobFolder, Limits
from ringyard.agent.planning import JobPlanner
from ringyard.agent.settings import AgentSettings
from ringyard.api.jobs import Job
from scheduler.model.errors import Invalid
from tests.support.jobs import log_of, soon, submit

needs_root = pytest.mark.skipif(os.getuid() != 0, reason="only root can run a command as another user")


async def output(client, id, tenant, last_words):
    async def probe():
        return last_words in (log := await log_of(client, id, tenant=tenant)) and log

    return await soon(probe)


@needs_root
async def test_a_root_agent_keeps_tenants_from_itself_and_from_each_other(door, client, working):
    await working(job_user="")
    await submit(door, "a", {"shell": "echo $(id -u) $$ > own; echo $(cat own) end; exec sleep 60"}, tenant="lab")
    lab, process, _ = (await output(client, "a", "lab", "end")).split()
    tries = (f"cat /proc/{process}/cwd/own", f"cat /proc/{process}/environ", f"kill -0 {process}", "kill -0 $PPID")
    script = "".join(f"{each} >/dev/null 2>&1 && echo able; " for each in (*tries, f"cat /proc/{os.getpid()}/environ"))
    await submit(door, "b", {"shell": f"id -u; id -G; {script} echo end"}, tenant="shop")
    shop, *rest = (await output(client, "b", "shop", "end")).split()
    assert rest == [shop, "end"] and len({"0", lab, shop}) == 3
    await submit(door, "c", {"shell": f"id -u; kill -0 {process} && echo end"}, tenant="lab")
    assert (await output(client, "c", "lab", "end")).split() == [lab, "end"]


@needs_root
async def test_a_unit_gets_no_other_user_or_file_than_its_tenant_may_have(door, client, working, tmp_path):
    await working(job_user="", unit_users=(("lab", "nobody"),))
    (tmp_path / "token").write_text("TOKEN=secret")
    tmp_path.chmod(0o700)
    cases = [
        ("lab", {"User": ["nobody"]}, f"uid={pwd.getpwnam('nobody').pw_uid}("),
        ("shop", {"User": ["nobody"]}, "needs --unit-user shop=nobody"),
        ("lab", {"User": ["0"]}, "needs --unit-user lab=0"),
        ("lab", {"Group": ["root"]}, "Group=root: is not a group"),
        ("lab", {"EnvironmentFile": [f"-{tmp_path}/tok*"]}, "Permission denied"),
        ("lab", {"ConditionPathExists": [f"!{tmp_path}/token"]}, "Permission denied"),
    ]
    for number, (tenant, settings, _) in enumerate(cases):
        await submit(door, f"u{number}", {"service": {"ExecStart": ["id"]} | settings}, tenant=tenant)
    for number, (tenant, _, words) in enumerate(cases):
        assert ("uid=" in await output(client, f"u{number}", tenant, words)) == (number == 0)


@needs_root
def test_a_root_agent_creates_a_data_folder_that_its_jobs_can_pass_through(tmp_path):
    prepare(AgentSettings(name="h", data=tmp_path / "new"))
    assert (tmp_path / "new").stat().st_mode & 0o777 == 0o711


@needs_root
def test_tenants_whose_names_give_one_id_get_two_and_keep_them(tmp_path, monkeypatch):
    taken = pwd.getpwnam("nobody").pw_uid
    monkeypatch.setattr(accounts, "TENANT_IDS", [taken, *accounts.TENANT_IDS[:3]])
    settings = AgentSettings(name="h", data=tmp_path)
    first = {tenant: accounts.account_for(settings, tenant).uid for tenant in "abc"}
    assert len({taken, *first.values()}) == 4
    assert {tenant: accounts.account_for(settings, tenant).uid for tenant in "cba"} == first


def test_a_small_user_namespace_has_no_ids_for_tenants(tmp_path):
    (tmp_path / "proc/self").mkdir(parents=True)
    for spans, enough in (("0 0 4294967295\n", True), ("0 1000 1\n1 100000 65536\n", False)):
        (tmp_path / "proc/self/uid_map").write_text(spans)
        assert accounts.has_tenant_ids(tmp_path) == enough


async def test_the_cluster_sends_an_agent_with_one_user_no_other_tenants_job(door, working):
    await working()
    reply = await door.call("POST", "/v1/requests", {"tenant": "lab", "resources": {}, "run": {"shell": "true"}})
    assert reply.body["reasons"] == {"tenant": 1}


@pytest.mark.parametrize(("tenants", "served"), [((), "default"), (("lab",), "lab"), (("*",), "default lab")])
def test_an_agent_with_one_user_runs_one_tenants_jobs_unless_told_otherwise(tmp_path, tenants, served):
    settings = AgentSettings(name="h", data=tmp_path, job_user="nobody", tenants=tenants)
    planner = JobPlanner(settings, Hardware((0,), 1, 1), None)
    for tenant in ("default", "lab"):
        job = Job(key="k", tenant=tenant, request="r", member="main", index=0, run={"shell": "true"})
        if tenant in served:
            assert planner.plan(job, JobFolder(tmp_path), Limits()).environment["USER"] == "nobody"
        else:
            with pytest.raises(Invalid, match=f"does not run the jobs of {tenant}"):
                planner.plan(job, JobFolder(tmp_path), Limits())
