import os
import subprocess
from contextlib import closing

import pytest

from ringyard.cli.servers import parse_listen
from ringyard.local.process import PortClaims, Process, stop_all, wait_until
from scheduler.model.errors import Invalid
from tests.support import http
from tests.support.up import RINGYARD


@pytest.mark.parametrize(
    ("address", "parsed"),
    [("127.0.0.1:7401", ("127.0.0.1", 7401)), ("[::1]:80", ("::1", 80)), ("localhost:65535", ("localhost", 65535))],
)
def test_listen_addresses(address, parsed):
    assert parse_listen(address) == parsed


@pytest.mark.parametrize("address", ["", "7400", ":7400", "a:", "a:0", "a:65536", "a:http", "::1", "http://a:1", "a:²"])
def test_a_bad_listen_address_names_the_flag(address):
    with pytest.raises(Invalid, match=r"^--listen"):
        parse_listen(address)


@pytest.mark.parametrize(
    ("flags", "named"),
    [(["--store=nonsense"], "store"), (["--store=sqlite:data", "--session-timeout=soon"], "session")],
)
def test_a_bad_setting_is_one_line_and_status_2(tmp_path, flags, named):
    done = subprocess.run([*RINGYARD, "serve", *flags], cwd=tmp_path, capture_output=True, text=True, timeout=60)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 2 and named in line


def test_a_replica_can_be_set_up_by_the_environment_alone(zookeeper, tmp_path):
    with closing(PortClaims()) as ports:
        port = ports.claim()
        settings = {
            "RINGYARD_STORE": f"zk://{zookeeper.address}/from-environment",
            "RINGYARD_LISTEN": f"127.0.0.1:{port}",
            "RINGYARD_NAME": "solo",
            "RINGYARD_ADVERTISE": f"http://localhost:{port}",
            "RINGYARD_SESSION_TIMEOUT": "20s",
            "RINGYARD_LOG_LEVEL": "warning",
        }
        replica = Process("solo", [*RINGYARD, "serve"], tmp_path / "solo.log", {**os.environ, **settings})
        url = f"http://127.0.0.1:{port}"

        def ready() -> bool:
            try:
                return http.call(url, "GET", "/readyz").status == 200
            except ConnectionError:
                return False

        replica.start()
        try:
            wait_until(ready, "the replica", [replica], seconds=60)
            (member,) = http.call(url, "GET", "/v1/cluster").body["replicas"]
        finally:
            stop_all([replica])
    assert (member["name"], member["url"]) == ("solo", f"http://localhost:{port}")
    assert replica.exit_status == 0
