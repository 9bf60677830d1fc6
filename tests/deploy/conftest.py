import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

pytest.register_assert_rewrite("tests.deploy.site", "tests.deploy.ways")

from tests.deploy.ensemble import Ensemble  # noqa: E402
from tests.deploy.image import build  # noqa: E402
from tests.deploy.site import Site  # noqa: E402
from tests.deploy.ways import Compose  # noqa: E402


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    return Site(tmp_path_factory.mktemp("site"))


@pytest.fixture(scope="session", autouse=True)
def _start_slow_things_early(request):
    needed = {name for test in request.session.items for name in test.fixturenames}
    for name in needed & {"building_image", "starting_ensemble"}:
        request.getfixturevalue(name)


@pytest.fixture(scope="session")
def building_image(tmp_path_factory):
    with ThreadPoolExecutor(1) as builder:
        yield builder.submit(build, tmp_path_factory.mktemp("image"))


@pytest.fixture(scope="session")
def image(building_image, site):
    """The image's files. Its `ringyard` has made the site's admin token, as Compose's `token` service would."""
    built = building_image.result()
    site.make_token(built, Compose(site).token())
    return built


@pytest.fixture(scope="session")
def starting_ensemble(site):
    nodes = Ensemble(site)
    nodes.start()
    yield nodes
    nodes.kill()


@pytest.fixture
def ensemble(starting_ensemble):
    starting_ensemble.start()
    starting_ensemble.wait_until_ready()
    return starting_ensemble


@pytest.fixture
def start(site):
    """Start a program that ends with the test."""
    started = []

    def start_program(name, program):
        started.append(site.process(name, program))
        started[-1].start()
        return started[-1]

    yield start_program
    for process in started:
        process.kill()
        print(f"--- {process.name}\n{process.log_tail()}")


@pytest.fixture
def start_replicas(site, image, ensemble, start):
    """Start replicas as one way would, in a ring of this test's own. Returns programs and processes by URL."""
    root = uuid.uuid4().hex

    def start_some(way, count):
        programs = dict(way.replica(image, site.new_address(), number) for number in range(count))
        for program in programs.values():
            store = site.on_loopback(program.environment["RINGYARD_STORE"])
            # A long session outlasts the stalls of a loaded machine.
            program.environment |= {"RINGYARD_STORE": f"{store}/{root}", "RINGYARD_SESSION_TIMEOUT": "30s"}
        processes = {url: start("replica", program) for url, program in programs.items()}
        site.wait_for_ring(processes)
        return programs, processes

    return start_some
