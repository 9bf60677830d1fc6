"""The Compose way of docs/reference/deploy.md under Docker: three ZooKeeper nodes, three replicas and the proxy.

The tests share the cluster, and run in this order.
"""

import json
from urllib.parse import urlsplit

import pytest

from tests.guest.site import AUTHORITY, HOST, MAKE_SECRETS, Api, start_agent

pytestmark = pytest.mark.guest

COMPOSE = "cd /srv/checkout/deploy/compose; docker compose"

# Stand-ins for the two images from a registry. They have those images' users, folders and commands, and take their
# programs from the guest, through the mounts of OVERRIDE.
STAND_INS = """
    cd $(mktemp -d)
    cp -a /bin /lib /lib64 /sbin .
    mkdir -p etc conf data release/lib
    chown 1000:1000 data
    echo haproxy:x:99:99::/:/bin/false >etc/passwd
    for jar in zookeeper netty-codec slf4j-simple; do ln -s /usr/share/java/$jar.jar release/lib/; done
    tar --create . | docker import --change 'WORKDIR /release' - zookeeper:3.8
    tar --create . | docker import \
        --change 'CMD ["haproxy", "-W", "-db", "-f", "/usr/local/etc/haproxy/haproxy.cfg"]' - haproxy:3.2
"""
FOLDERS = ("/usr/bin", "/usr/sbin", "/usr/lib", "/usr/lib64", "/usr/share", "/etc/alternatives", "/etc/java-17-openjdk")
MOUNTS = {"volumes": [f"{folder}:{folder}:ro" for folder in FOLDERS]}
PROXY = MOUNTS | {"stop_signal": "SIGUSR1"}  # As in its image. `docker import` cannot set it.
OVERRIDE = {"zookeeper-1": MOUNTS, "zookeeper-2": MOUNTS, "zookeeper-3": MOUNTS, "proxy": PROXY}


def scale(guest, count):
    guest.run("cat >/srv/checkout/deploy/compose/.env", f"RINGYARD_REPLICAS={count}\nZOOKEEPER_HEAP=128m\n")
    guest.run(f"{COMPOSE} up --detach --wait")


@pytest.fixture(scope="module")
def api(guest, image):
    guest.run(STAND_INS)
    guest.run(MAKE_SECRETS)
    # Compose would build the same Dockerfile twice more, at ten minutes each.
    built = {service: {"image": image, "pull_policy": "never"} for service in ("replica", "token")}
    guest.run("cat >/srv/checkout/deploy/compose/compose.override.yaml", json.dumps({"services": OVERRIDE | built}))
    admin = guest.run(f"{COMPOSE} run --rm -T token create ops --role admin")
    agent = guest.run(f"{COMPOSE} run --rm -T token create {HOST} --role agent --host {HOST}")
    scale(guest, 3)
    api = Api(guest, "https://localhost:7400", admin, AUTHORITY)
    api.wait_for_replicas(3)
    start_agent(guest, url=api.url, ca=AUTHORITY, token=agent, agent_engine="none", agent_data="/var/lib/composed")
    guest.eventually(lambda: api.find(f"/v1/hosts/{HOST}"))
    yield api
    guest.run(f"systemctl stop ringyard-agent; {COMPOSE} down --volumes")


def test_it_comes_up_and_a_job_runs_through_the_proxy(guest, api):
    api.check_that_a_job_runs()
    assert Api(guest, api.url, "no-such-token", AUTHORITY).attempt("GET", "/v1/hosts")[0] == 401
    assert guest.run(f"docker inspect --format '{{{{.RestartCount}}}}' $({COMPOSE} ps --quiet)").split() == ["0"] * 7


def test_a_killed_replica_comes_back_and_its_work_goes_on(guest, api):
    job = api.start({"shell": "echo started; exec sleep 3600"})
    job.logged("started")
    (url,) = (each["url"] for each in api.call("GET", "/v1/cluster")["replicas"] if each["hosts"])
    owner = urlsplit(url).hostname  # The container's id.

    # Docker does not restart a container after its own `docker kill`.
    guest.run(f"kill -KILL $(docker inspect --format '{{{{.State.Pid}}}}' {owner})")
    guest.until(
        f"docker inspect --format '{{{{.RestartCount}}}} {{{{.State.Health.Status}}}}' {owner} | grep '1 healthy'"
    )
    api.wait_for_replicas(3)

    api.check_that_a_job_runs()
    assert (job.status()["state"], job.log()) == ("running", "started\n")
    job.release()


def test_one_setting_scales_it_to_four_and_leaves_the_others_running(guest, api):
    before = set(guest.run(f"{COMPOSE} ps --quiet").split())
    scale(guest, 4)
    api.wait_for_replicas(4)

    assert before < set(guest.run(f"{COMPOSE} ps --quiet").split())
    api.check_that_a_job_runs()
