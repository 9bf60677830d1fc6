"""One guest for the whole run."""

import pytest

from tests.guest.machine import booted
from tests.guest.site import Api

JOURNAL = "journalctl --lines 2000 | grep -v qemu-ga | tail -n 40 | cut -c 1-300"

# The guest reaches no registry, so the base image is Debian with its Python, the wheels, and their bytecode.
BUILD_IMAGE = """
    systemctl start docker
    docker image inspect ringyard:0.1.0 && exit
    if ! docker image inspect python:3.11-slim; then
        tar --append --file /srv/python.tar --directory / ./srv/wheels ./srv/bytecode
        docker import --change 'ENV PATH=/usr/bin PIP_NO_INDEX=1 PIP_FIND_LINKS=/srv/wheels' \
            --change 'ENV PIP_COMPILE=0 PYTHONPYCACHEPREFIX=/srv/bytecode' /srv/python.tar python:3.11-slim
    fi
    cd /srv/checkout
    docker build -f deploy/Dockerfile -t ringyard:0.1.0 .
"""


@pytest.fixture(scope="session")
def guest():
    with booted() as running:
        running.run("echo 127.0.0.1 localhost guest >/etc/hosts")
        yield running


@pytest.fixture(scope="session")
def image(guest):
    """deploy/Dockerfile, built by Docker."""
    guest.run(BUILD_IMAGE)
    return "ringyard:0.1.0"


@pytest.fixture(scope="session")
def replica(guest):
    """One replica on the embedded store, for the tests of jobs. Compose has the default port."""
    guest.run("""systemctl is-active --quiet replica ||
        systemd-run --unit replica /opt/ringyard/bin/ringyard serve --store sqlite:/var/lib/replica \
            --listen 127.0.0.1:7300""")
    api = Api(guest, "http://127.0.0.1:7300")
    api.wait_until_ready()
    return api


@pytest.fixture
def api(replica):
    """That replica, with all requests released afterwards."""
    yield replica
    for request in replica.call("GET", "/v1/requests?state=placed")["items"]:
        replica.call("DELETE", f"/v1/requests/{request['id']}?tenant={request['tenant']}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Show the end of the guest's journal beside a failure."""
    report = yield
    if report.failed and (guest := item.funcargs.get("guest")):
        report.sections.append(("journal", guest.attempt(JOURNAL).stdout))
    return report
