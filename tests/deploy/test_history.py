"""The files that add history. tests/coordinator/history runs their start script against a real server."""

import json

import pytest

from tests.deploy.tools import DEPLOY, run
from tests.deploy.ways import compose_config, manifests

pytestmark = pytest.mark.deploy


def test_compose_adds_a_server_that_only_replicas_reach():
    files = [word for name in ("compose", "history") for word in ("--file", DEPLOY / f"compose/{name}.yaml")]
    config = json.loads(run("docker-compose", *files, "--env-file", "/dev/null", "config", "--format", "json"))
    services, before = config["services"], compose_config()["services"]["replica"]

    assert {name for name, each in services.items() if "history" in each["networks"]} == {"replica", "postgresql"}
    assert config["networks"]["history"]["internal"] and "ports" not in services["postgresql"]
    assert services["replica"]["networks"].keys() > before["networks"].keys()
    assert services["replica"]["environment"].keys() >= {"RINGYARD_HISTORY", *before["environment"]}


def test_kubernetes_gives_replicas_the_address_and_the_files_of_the_server(site):
    rendered = manifests(DEPLOY / "kubernetes-history")
    (replica,) = rendered["StatefulSet", "ringyard"]["spec"]["template"]["spec"]["containers"]
    settings = {each["name"]: each.get("value") for each in replica["env"]}

    assert "@postgresql/" in settings["RINGYARD_HISTORY"] and ("Service", "postgresql") in rendered
    assert site.covers("postgresql/tls.crt", "postgresql")
    for name in ("PGSERVICEFILE", "PGSSLROOTCERT"):
        assert (site.secrets / settings[name].removeprefix("/etc/ringyard/")).is_file()
