"""Jobs in real containers, under each engine. A job reads its limits from its own cgroup."""

import pytest

from tests.guest.site import HOST, start_agent

pytestmark = pytest.mark.guest

IMAGE = "localhost/busybox:1"
LIMITS = "cd /sys/fs/cgroup; echo $(cat cpu.max memory.max memory.swap.max)"
WATCH_LIMITS = f'while sleep 1; do now=$({LIMITS}); [ "$now" = "$last" ] || echo "$now"; last=$now; done'


@pytest.fixture(scope="module", params=["podman", "docker"], autouse=True)
def engine(request, guest, replica):
    name = request.param
    if name == "docker":
        guest.run("systemctl start docker")
    guest.run(f"""
        {name} image inspect {IMAGE} && exit
        cd $(mktemp -d)
        mkdir bin
        cp /bin/busybox bin/
        chroot . /bin/busybox --install -s /bin
        tar --create bin | {name} import --change 'CMD ["/bin/echo", "its own command"]' - {IMAGE}
    """)
    start_agent(guest, url=replica.url, agent_engine=name)

    def is_ready():  # The host is lost, with its old labels, if its agent has served another cluster meanwhile.
        host = replica.find(f"/v1/hosts/{HOST}")
        return host and (host["state"], host["labels"].get("ringyard/engine")) == ("ready", name)

    guest.eventually(is_ready)
    return name


def no_container_is_left(guest, engine):
    guest.eventually(lambda: not guest.run(f"{engine} ps --all --quiet"))


def test_a_container_has_its_limits_variables_and_files_and_its_status_and_log_come_back(guest, api, engine):
    script = f'cat note; echo "$GREETING" >&2; sleep 1; {LIMITS}; exit 3'
    job = api.start({"image": IMAGE, "shell": script, "env": {"GREETING": "two words"}, "files": {"note": "é\n"}})

    status = job.end()
    assert (status["state"], status["exit_status"], status.get("detail", "")) == ("failed", 3, ""), job.log()
    assert sorted(job.log().splitlines()) == [f"25000 100000 {64 * 2**20} 0", "two words", "é"]
    assert api.call("GET", f"/v1/hosts/{HOST}")["state"] == "ready", "the self-test takes this engine for broken"
    no_container_is_left(guest, engine)


def test_an_out_of_memory_kill_is_named_and_the_same_status_alone_is_not(api):
    greedy = api.start({"image": IMAGE, "command": ["dd", "if=/dev/zero", "of=/dev/null", "bs=200M"]}, memory="16Mi")
    pretending = api.start({"image": IMAGE, "shell": "exit 137"})

    assert ((status := greedy.end())["exit_status"], "more memory" in status.get("detail", "")) == (137, True), status
    assert ((status := pretending.end())["exit_status"], status.get("detail", "")) == (137, "")


def test_a_container_follows_a_resize_outlasts_its_agent_and_gets_one_sigterm_at_its_release(guest, api, engine):
    job = api.start({"image": IMAGE, "shell": f"trap 'echo TERM' TERM; {WATCH_LIMITS}", "stop_timeout": 4})
    job.logged(before := f"25000 100000 {64 * 2**20} 0")

    guest.run("systemctl restart ringyard-agent")
    job.resize(cpu=0.5, memory="96Mi")
    job.logged(after := f"50000 100000 {96 * 2**20} 0")
    assert job.status()["state"] == "running"

    job.release()
    no_container_is_left(guest, engine)
    lines = [line for line in job.logged("TERM").splitlines() if line != after]
    assert (lines[0], lines.count(before), lines.count("TERM")) == (before, 1, 1), lines
    assert all(line == "TERM" or " 100000 " in line for line in lines), "the engine's own output is in the log"


def test_a_dockerfile_is_built_with_its_files_and_run(api):
    dockerfile = f'FROM {IMAGE}\nCOPY word /\nRUN tr a-z A-Z </word >/built\nCMD ["cat", "/built"]\n'
    job = api.start({"dockerfile": dockerfile, "files": {"word": "from the context\n"}})

    assert job.end()["state"] == "succeeded", job.log()
    assert job.log().endswith("FROM THE CONTEXT\n")


def test_a_missing_image_fails_the_job_with_its_name_and_cordons_nothing(api):
    status = api.start({"image": "localhost/absent:1"}).end()

    assert status["state"] == "failed" and "localhost/absent:1" in status["detail"], status
    assert api.call("GET", f"/v1/hosts/{HOST}")["state"] == "ready"


def test_a_job_prefers_the_host_that_has_its_image(api):
    worker = api.call("GET", f"/v1/hosts/{HOST}")
    other = {"resources": worker["resources"], "labels": worker["labels"], "images": ["localhost/other:1"]}
    api.call("PUT", "/v1/hosts/other", other)

    def host_for(image):
        document = {"resources": {"cpu": 0.1}, "run": {"image": image}}
        return api.call("POST", "/v1/requests?dry_run=true", document)["instances"][0]["host"]

    try:
        assert [host_for(IMAGE), host_for("localhost/other:1")] == [HOST, "other"]
    finally:
        api.call("DELETE", "/v1/hosts/other")
