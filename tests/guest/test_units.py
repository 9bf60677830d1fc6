"""The systemd way of docs/reference/deploy.md: ZooKeeper, three replicas and an agent, with TLS and tokens.

The tests share the cluster, and run in this order.
"""

import pytest

from tests.guest.site import AUTHORITY, HOST, MAKE_SECRETS, Api, start_agent

pytestmark = pytest.mark.guest

URLS = [f"https://localhost:{port}" for port in (7401, 7402, 7403, 7404)]
TOKEN = "/opt/ringyard/bin/ringyard token create --tokens deploy/secrets/tokens"

# The manual's commands, with sed for the editor. The packages and /opt/ringyard are on the disk already.
INSTALL = """
    cd /srv/checkout
    install -D -m 644 deploy/systemd/sysusers.conf /etc/sysusers.d/ringyard.conf
    systemd-sysusers
    install -m 644 deploy/systemd/*.service /etc/systemd/system/
    systemctl daemon-reload
    install -d -m 755 /etc/ringyard

    install -D -m 755 -t /opt/ringyard-zookeeper deploy/zookeeper/zoo.cfg deploy/zookeeper/*.sh
    install -d -m 750 -g ringyard-zookeeper /etc/ringyard/zookeeper
    install -m 644 deploy/secrets/zookeeper/* /etc/ringyard/zookeeper/
    sed 's/SERVERS=.*/SERVERS=localhost/; s/=3g/=256m/' deploy/systemd/zookeeper.env >/etc/ringyard/zookeeper.env
    systemctl enable --now ringyard-zookeeper

    install deploy/systemd/ringyard-scale /usr/local/sbin/
    install -d -m 750 -g ringyard /etc/ringyard/replica
    install -m 644 deploy/secrets/replica/* /etc/ringyard/replica/
    install -d -m 700 -o ringyard /var/lib/ringyard
    install -m 600 -o ringyard deploy/secrets/tokens /var/lib/ringyard/
    sed 's/,node[23].example.com:2281//g; s/node1.example.com/localhost/' deploy/systemd/replica.env \
        >/etc/ringyard/replica.env
    ringyard-scale 3
"""


@pytest.fixture(scope="module")
def api(guest):
    guest.run(MAKE_SECRETS)
    admin = guest.run(f"cd /srv/checkout; {TOKEN} ops --role admin")
    agent = guest.run(f"cd /srv/checkout; {TOKEN} {HOST} --role agent --host {HOST}")
    guest.run(INSTALL)
    api = Api(guest, URLS[0], admin, AUTHORITY)
    api.wait_for_replicas(3)
    start_agent(
        guest, url=",".join(URLS[:3]), ca=AUTHORITY, token=agent, agent_engine="none", agent_data="/var/lib/worker"
    )
    guest.eventually(lambda: api.find(f"/v1/hosts/{HOST}"))
    yield api
    guest.run("systemctl stop ringyard-agent; ringyard-scale 0; systemctl stop ringyard-zookeeper")


def test_the_units_start_and_a_job_runs(guest, api):
    api.check_that_a_job_runs()
    assert Api(guest, api.url, "no-such-token", AUTHORITY).attempt("GET", "/v1/hosts")[0] == 401
    assert set(guest.run("systemctl show --value -p NRestarts 'ringyard@*' ringyard-zookeeper").split()) == {"0"}


def test_a_killed_replica_comes_back_and_its_work_goes_on(guest, api):
    job = api.start({"shell": "echo started; exec sleep 3600"})
    job.logged("started")
    cluster = api.call("GET", "/v1/cluster")
    (owner,) = (each for each in cluster["replicas"] if each["hosts"])
    unit = f"ringyard@{owner['url'].rpartition(':')[2]}"

    guest.run(f"systemctl kill --signal KILL {unit}")
    guest.until(f"test $(systemctl show --value -p NRestarts {unit}) = 1")
    Api(guest, owner["url"], "no-such-token", AUTHORITY).wait_until_ready()
    api.wait_for_replicas(3)

    api.check_that_a_job_runs()
    assert (job.status()["state"], job.log()) == ("running", "started\n")
    job.release()


def test_it_scales_to_four_and_a_replica_stops_cleanly(guest, api):
    guest.run("ringyard-scale 4")
    api.wait_for_replicas(4)
    api.check_that_a_job_runs()

    guest.run("ringyard-scale 3")
    assert guest.run("systemctl show --value -p Result ringyard@7404") == "success"
    api.wait_for_replicas(3)
