import json
import shutil
from contextlib import ExitStack
from urllib.parse import urlsplit

import pytest

from tests.deploy.control_plane import ControlPlane
from tests.deploy.tools import DEPLOY
from tests.deploy.ways import Kubernetes, documented_secrets, manifests
from tests.support.waiting import eventually

pytestmark = pytest.mark.deploy

APPLY = ("apply", "--validate=strict", "--warnings-as-errors")
ZOOKEEPERS = {"zookeeper-1", "zookeeper-2", "zookeeper-3"}


@pytest.fixture(scope="module")
def kubernetes(tmp_path_factory):
    with ExitStack() as stack:
        plane = ControlPlane(tmp_path_factory.mktemp("kubernetes"), stack)
        plane.kubectl(*APPLY, "--kustomize", DEPLOY / "kubernetes")
        yield plane


def wait_for_pods(kubernetes, replicas: int) -> dict[str, dict]:
    wanted = ZOOKEEPERS | {f"ringyard-{number}" for number in range(replicas)}
    eventually(lambda: kubernetes.items("pods").keys() == wanted, seconds=60)
    return kubernetes.items("pods")


def test_the_pods_are_admitted_as_restricted_and_every_selector_finds_them(kubernetes):
    pods = wait_for_pods(kubernetes, 3)

    def selected(labels: dict) -> set[str]:
        return {name for name, pod in pods.items() if labels.items() <= pod["metadata"]["labels"].items()}

    replicas = pods.keys() - ZOOKEEPERS
    services = kubernetes.items("services")
    found = {name: selected(service["spec"]["selector"]) for name, service in services.items()}
    assert found == {"ringyard": replicas, "ringyard-peers": replicas, "zookeeper": ZOOKEEPERS}
    for name, pod in pods.items():
        assert services[pod["spec"]["subdomain"]]["spec"]["publishNotReadyAddresses"]
        rules = pod["spec"]["affinity"]["podAntiAffinity"]
        required = rules.get("requiredDuringSchedulingIgnoredDuringExecution", [])
        wished = [wish["podAffinityTerm"] for wish in rules["preferredDuringSchedulingIgnoredDuringExecution"]]
        for term in required + wished:
            assert selected(term["labelSelector"]["matchLabels"]) == (ZOOKEEPERS if name in ZOOKEEPERS else replicas)
        if name in ZOOKEEPERS:
            assert required and pod["metadata"]["labels"]["apps.kubernetes.io/pod-index"] == name[-1]

    policy = kubernetes.items("networkpolicies")["zookeeper"]["spec"]
    assert selected(policy["podSelector"]["matchLabels"]) == ZOOKEEPERS
    allowed = {
        port["port"]: selected(source["podSelector"]["matchLabels"])
        for rule in policy["ingress"]
        for port in rule["ports"]
        for source in rule["from"]
    }
    assert allowed == {2281: replicas, 2888: ZOOKEEPERS, 3888: ZOOKEEPERS}

    def must_stay() -> dict[str, int]:
        return {name: budget["status"]["desiredHealthy"] for name, budget in kubernetes.items("pdb").items()}

    eventually(lambda: must_stay() == {"ringyard": 2, "zookeeper": 2})


def test_this_server_does_refuse_a_laxer_pod_and_an_unknown_field(kubernetes):
    spec = manifests()["StatefulSet", "ringyard"]["spec"]["template"]["spec"]
    for change, complaint in [({"securityContext": {}}, "violates PodSecurity"), ({"afinity": {}}, "unknown field")]:
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "wrong"}, "spec": spec | change}
        wait_for_pods(kubernetes, 3)
        assert complaint in kubernetes.attempt(*APPLY, "--dry-run=server", "-f-", input=json.dumps(pod)).stderr


def test_one_setting_changes_the_count(kubernetes, tmp_path):
    for folder in ("kubernetes", "zookeeper"):
        shutil.copytree(DEPLOY / folder, tmp_path / folder)
    file = tmp_path / "kubernetes/kustomization.yaml"
    file.write_text(file.read_text().replace("count: 3", "count: 5"))
    before = {name: pod["metadata"]["uid"] for name, pod in wait_for_pods(kubernetes, 3).items()}

    kubernetes.kubectl(*APPLY, "--kustomize", file.parent)
    wait_for_pods(kubernetes, 5)
    kubernetes.kubectl(*APPLY, "--kustomize", DEPLOY / "kubernetes")
    assert {name: pod["metadata"]["uid"] for name, pod in wait_for_pods(kubernetes, 3).items()} == before


def test_the_manual_makes_the_secrets_that_the_pods_mount(kubernetes, site, image):
    for name, source in documented_secrets(site).items():
        kubernetes.kubectl("create", "secret", "generic", name, f"--from-file={source}")
    volumes = [volume for pod in wait_for_pods(kubernetes, 3).values() for volume in pod["spec"]["volumes"]]
    assert {each["secret"]["secretName"] for each in volumes if "secret" in each} == kubernetes.items("secrets").keys()


def test_the_certificates_cover_the_names_that_pods_dial(site):
    environment = Kubernetes(site).program("ringyard", 11).environment
    assert site.covers("replica/tls.crt", urlsplit(environment["RINGYARD_ADVERTISE"]).hostname)
    assert site.covers("replica/tls.crt", "ringyard.ringyard.svc")
    for server in urlsplit(environment["RINGYARD_STORE"]).netloc.split(","):
        assert site.covers("zookeeper/keystore.pem", server.split(":")[0])


def test_a_pod_waits_until_its_name_has_its_own_address(site, start):
    def start_with(name_leads_to: str):
        program = Kubernetes(site).program("ringyard", 0, "initContainers")
        advertised = Kubernetes(site).program("ringyard", 0).environment["RINGYARD_ADVERTISE"]
        assert program.environment["PEER_NAME"] == urlsplit(advertised).hostname
        # getent would ask the name server, so a stand-in answers in its format.
        folder = site.new_folder()
        (folder / "getent").write_text(f"#!/bin/sh\necho '{name_leads_to}       STREAM' \"$2\"\n")
        (folder / "getent").chmod(0o755)
        program.environment["PATH"] = f"{folder}:/usr/bin:/bin"
        return start("init", program)

    stale, fresh = start_with("127.0.0.10"), start_with("127.0.0.1")
    assert fresh.wait(30) and fresh.exit_status == 0
    assert eventually(lambda: "waiting until" in stale.log_tail()) and stale.running
