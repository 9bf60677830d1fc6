"""deploy/Dockerfile, built on a local base image, and run as confined as Compose and Kubernetes run it."""

import pytest

from tests.guest.site import Api

pytestmark = pytest.mark.guest

RUN = """docker run --read-only --cap-drop ALL --security-opt no-new-privileges --volume state:/var/lib/ringyard \
    --env RINGYARD_TOKENS=/var/lib/ringyard/tokens"""


def test_the_image_is_built_and_serves_without_root(guest, image):
    token = guest.run(f"{RUN} --rm --network none {image} token create ops --role admin")
    guest.run(f"""{RUN} --detach --name served --publish 127.0.0.1:7500:7400 {image} \
        serve --store sqlite:/var/lib/ringyard/ledger --insecure-no-tls""")
    api = Api(guest, "http://127.0.0.1:7500", token, "/dev/null")
    api.wait_until_ready()

    api.call("PUT", "/v1/hosts/h1", {"resources": {"cpu": 2}})
    assert api.call("POST", "/v1/requests", {"resources": {"cpu": 1}})["instances"][0]["host"] == "h1"
    assert guest.run("docker exec served id -u") == "10001"
    guest.run("docker stop -t 30 served")
    assert guest.run("docker inspect --format '{{.State.ExitCode}}' served; docker rm served >/dev/null") == "0"
