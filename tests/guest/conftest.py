"""One guest for the whole run."""

import pytest

from tests.guest.machine import booted
from tests.guest.site import Api


@pytest.fixture(scope="session")
def guest():
    with booted() as running:
        running.run("echo 127.0.0.1 localhost guest >/etc/hosts")
        yield running


@pytest.fixture(scope="session")
def replica(guest):
    """One replica on the embedded store, for the tests of jobs."""
    guest.run("""systemctl is-active --quiet replica ||
        systemd-run --unit replica /opt/ringyard/bin/ringyard serve --store sqlite:/var/lib/replica""")
    api = Api(guest, "http://127.0.0.1:7400")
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
        report.sections.append(("journal", guest.attempt("journalctl --lines 40 | cut -c 1-300").stdout))
    return report
