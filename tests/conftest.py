"""Real servers for the tests. A missing ZooKeeper fails them with what to install; nothing is skipped."""

import signal
from contextlib import ExitStack

import pytest

pytest.register_assert_rewrite("tests.support")

from ringyard.local.zookeeper import LocalZooKeeper  # noqa: E402
from tests.support.cluster import Cluster  # noqa: E402


def pytest_configure():
    # A shell starts a background job with Ctrl-C ignored, and the processes that tests interrupt would inherit that.
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def zookeeper(tmp_path_factory):
    """One ZooKeeper for the whole run. Use a root of your own under `.address`, and do it no harm."""
    with LocalZooKeeper(tmp_path_factory.mktemp("zookeeper")) as server:
        yield server


@pytest.fixture(scope="session")
def shared_cluster(tmp_path_factory):
    # No test here waits for an expiry, and a long session outlasts the stalls of a loaded machine.
    with Cluster(tmp_path_factory.mktemp("cluster"), flags={"session-timeout": "30s"}) as running:
        yield running


@pytest.fixture
def cluster(shared_cluster):
    """Three replicas without hosts or requests, shared with other tests. It is recounted and emptied afterwards."""
    yield shared_cluster
    try:
        shared_cluster.recount()
    finally:
        shared_cluster.empty()


@pytest.fixture
def start_cluster(tmp_path_factory):
    """Start a cluster that this test may damage. Takes the options of LocalCluster."""
    with ExitStack() as started:

        def start(replicas=3, *, session_timeout="3s", **options):
            folder = tmp_path_factory.mktemp("own-cluster")
            return started.enter_context(
                Cluster(folder, replicas, flags={"session-timeout": session_timeout}, **options)
            )

        yield start


@pytest.fixture
def own_cluster(start_cluster):
    """Three replicas and a ZooKeeper that this test may damage."""
    return start_cluster()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Show the end of each replica's log beside a failure."""
    report = yield
    if report.failed:
        for running in {value for value in getattr(item, "funcargs", {}).values() if isinstance(value, Cluster)}:
            for name, replica in running.replicas.items():
                if replica.log_path.exists():
                    report.sections.append((f"log of {name}", replica.log_tail()))
    return report
