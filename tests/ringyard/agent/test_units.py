"""A unit's settings, as a real worker applies them."""

import pytest

from ringyard.inventory.files import read_request
from tests.support.jobs import in_state, log_of, logged, soon


@pytest.fixture
def start(client, tmp_path):
    async def start(name, service="", unit="", command="/bin/echo ran"):
        (path := tmp_path / f"{name}.service").write_text(f"[Unit]\n{unit}\n[Service]\nExecStart={command}\n{service}")
        await client.submit(read_request(path))
        return path.name

    return start


async def test_a_unit_runs_only_if_its_conditions_hold(door, client, working, start, program, tmp_path):
    program("systemctl", 'test "$4" = up.service')
    await working()
    here, absent = tmp_path, tmp_path / "absent"
    holding = f"ConditionPathExists=!{absent}\nConditionHost=|other\nConditionPathExistsGlob=|{here}/b?n\n"
    cases = {
        await start("a", "ExecCondition=/bin/true", f"{holding}AssertHost=h?\nRequires=up.service"): (
            "succeeded",
            "ran",
        ),
        await start("b", "Restart=always", f"ConditionPathExists={absent}"): ("succeeded", "skipped: ConditionPath"),
        await start("c", "Restart=always\nExecCondition=/bin/false"): ("succeeded", "skipped: an ExecCondition"),
        await start("d", "ExecCondition=/no/such/program"): ("failed", "cannot run /no/such/program"),
        await start("e", unit=f"AssertFileNotEmpty={here}"): ("failed", "not started: AssertFileNotEmpty"),
        await start("f", unit="Requires=down.service"): ("failed", "down.service failed"),
        await start("g", "ExecStartPre=/bin/sleep 60\nTimeoutStartSec=100ms"): ("failed", "within TimeoutStartSec"),
        await start("h", f"EnvironmentFile={here}/*.none"): ("failed", "cannot read the EnvironmentFile"),
        await start("i", "User=nobody"): ("failed", "--unit-user default=nobody"),
    }
    for id, (state, words) in cases.items():
        (job,), log = (await in_state(door, id, state))["jobs"], await log_of(client, id)
        assert words in job.get("detail", log) and ("ran\n" in log) == (words == "ran"), id


async def test_environment_files_are_found_by_wildcard_and_read_before_each_command(client, working, start, tmp_path):
    await working()
    (tmp_path / "1.env").write_text("A=first\nB=first\nRINGYARD_TENANT=other\n")
    (write := tmp_path / "write").write_text(f"echo B=x$B > {tmp_path}/2.env")
    service = f"Environment=A=unit\nEnvironmentFile={tmp_path}/*.env\nExecStartPre=/bin/sh {write}\nRestart=always"
    id = await start("a", service, command="/bin/echo $A $B $RINGYARD_TENANT")
    assert (await logged(client, id, "first xxfirst default\n")).startswith("first xfirst default\n")


async def test_a_units_processes_take_on_its_restrictions(client, working, start, tmp_path):
    await working()
    look = "umask; nice; ulimit -Sn; ulimit -Hn; grep NoNewPrivs /proc/$$/status"
    (script := tmp_path / "look").write_text(f"trap '> {tmp_path}/told; exit' USR1; {look}; sleep 60 & wait")
    service = "UMask=0027\nNice=19\nLimitNOFILE=100:200\nNoNewPrivileges=yes\nKillSignal=SIGUSR1"
    id = await start("a", service, command=f"/bin/sh {script}")
    assert (await logged(client, id, "NoNewPrivs")).split() == ["0027", "19", "100", "200", "NoNewPrivs:", "1"]
    await client.release(id)

    async def told():
        return (tmp_path / "told").exists()

    await soon(told)
