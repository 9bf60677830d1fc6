"""deploy/Dockerfile, built by Podman on a local base image, and run as confined as Compose and Kubernetes run it."""

import pytest

from tests.guest.site import Api

pytestmark = pytest.mark.guest

# The base image is Debian with its Python. Its pip finds the wheels in a mount, and compiles nothing, to save time.
BUILD = """
    podman import --change 'ENV PATH=/usr/bin' --change 'ENV PIP_NO_INDEX=1' --change 'ENV PIP_FIND_LINKS=/wheels' \
        --change 'ENV PIP_COMPILE=0' /srv/python.tar localhost/python:3.11-slim
    cd /srv/checkout
    podman build --pull=never --network=none --volume /srv/wheels:/wheels:ro -f deploy/Dockerfile -t ringyard:0.1.0 .
"""
RUN = """podman run --read-only --cap-drop ALL --security-opt no-new-privileges --volume state:/var/lib/ringyard \
    --env RINGYARD_TOKENS=/var/lib/ringyard/tokens"""


def test_the_image_is_built_and_serves_without_root(guest):
    guest.run(BUILD)
    token = guest.run(f"{RUN} --rm --network none ringyard:0.1.0 token create ops --role admin")
    guest.run(f"""{RUN} --detach --name served --publish 127.0.0.1:7500:7400 ringyard:0.1.0 \
        serve --store sqlite:/var/lib/ringyard/ledger --insecure-no-tls""")
    api = Api(guest, "http://127.0.0.1:7500", token, "/dev/null")
    api.wait_until_ready()

    api.call("PUT", "/v1/hosts/h1", {"resources": {"cpu": 2}})
    assert api.call("POST", "/v1/requests", {"resources": {"cpu": 1}})["instances"][0]["host"] == "h1"
    assert guest.run("podman exec served id -u") == "10001"
    guest.run("podman stop --time 30 served")
    assert guest.run("podman inspect --format '{{.State.ExitCode}}' served; podman rm served >/dev/null") == "0"
