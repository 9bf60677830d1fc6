"""Each way's own command, environment and files start working replicas from the image's install."""

import pytest
from kazoo.exceptions import NoAuthError

from ringyard.local.process import stop_all
from tests.deploy.image import context_entries
from tests.deploy.tools import attempt, run
from tests.deploy.ways import WAYS, Kubernetes, manifests
from tests.support.cluster import host, request

pytestmark = pytest.mark.deploy


@pytest.mark.parametrize("way", WAYS)
def test_two_replicas_place_a_gang_together_and_stop_cleanly(way, site, ensemble, start_replicas):
    programs, processes = start_replicas(way(site), 2)
    first, second = programs

    assert site.call(first, "POST", "/v1/hosts", {"hosts": [host(f"h{n}", 1) for n in range(40)]}).status == 200
    gang = site.call(second, "POST", "/v1/requests", request("gang", count=40))
    assert len(set(gang.hosts)) == 40 and gang.route["coordinated"]

    assert site.call(first, "GET", "/v1/hosts", token=False).status == 401
    root = "/" + programs[first].environment["RINGYARD_STORE"].split("/", 3)[3]
    with ensemble.client(ensemble.nodes[0]) as without_password, pytest.raises(NoAuthError):
        without_password.get(f"{root}/ring")

    if way is Kubernetes:
        (container,) = manifests()["StatefulSet", "ringyard"]["spec"]["template"]["spec"]["containers"]
        ports = {port["name"]: port["containerPort"] for port in container["ports"]}
        for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
            get = container[probe]["httpGet"]
            address = first.split("/")[2].split(":")[0]
            assert site.answers(f"{get['scheme'].lower()}://{address}:{ports[get['port']]}", get["path"])
    assert all(map(programs[first].passes, programs[first].probes))

    stop_all(processes.values(), grace_seconds=30)
    assert [process.exit_status for process in processes.values()] == [0, 0]
    assert not any(map(programs[first].passes, programs[first].probes))


def test_the_image_is_not_root_and_holds_no_secrets_of_the_checkout(image):
    assert int(image.user.split(":")[0]) > 0
    assert not {"deploy", ".git", ".ringyard", ".venv"} & set(context_entries())
    found = run(image.ringyard.with_name("python"), "-c", "import ringyard; print(ringyard.__file__)", cwd="/")
    assert found.startswith(str(image.root / "opt/ringyard"))


def test_the_image_refuses_to_serve_without_tokens(image, tmp_path):
    # With a store that cannot be opened, even a replica that failed to refuse would never listen.
    (tmp_path / "file").touch()
    environment = image.environment | {"RINGYARD_STORE": f"sqlite:{tmp_path}/file/store"}
    refused = attempt("env", *image.entrypoint, *image.command, environment=environment)
    assert refused.returncode == 2 and "--tokens" in refused.stderr
