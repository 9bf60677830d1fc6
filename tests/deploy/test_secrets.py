import pytest

from tests.deploy.tools import DEPLOY, attempt, run

pytestmark = pytest.mark.deploy

MAKE = DEPLOY / "make-secrets.sh"


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_a_second_run_renews_the_certificates_and_keeps_what_others_trust(tmp_path):
    folder = tmp_path / "my secrets"
    run(MAKE, folder, "first.example.com", "::1")
    before = contents(folder)
    run(MAKE, folder, "second.example.com", environment={"NAMESPACE": "other"})
    after = contents(folder)

    assert folder.stat().st_mode & 0o077 == 0
    for kept in ("ca.crt", "zookeeper/ca.crt", "replica/zookeeper-auth", "postgresql/password"):
        assert after[kept] == before[kept]
    for renewed in ("replica/tls.key", "replica/zookeeper-client.crt", "proxy/tls.pem", "zookeeper/keystore.pem"):
        assert after[renewed] != before[renewed]
    verify = ["verify", "-x509_strict", "-purpose", "sslserver", "-CAfile", "ca.crt", "-verify_hostname"]
    for name in ("first.example.com", "second.example.com", "ringyard-7.ringyard-peers.other.svc", "localhost"):
        run("openssl", *verify, name, "replica/tls.crt", cwd=folder)
    assert attempt("openssl", *verify, "third.example.com", "replica/tls.crt", cwd=folder).returncode != 0


@pytest.mark.parametrize("name", ["a b", "node:7400", "a,DNS:b", "", "--help", "300.1.1.1"])
def test_a_bad_name_changes_nothing(name, tmp_path):
    run(MAKE, tmp_path)
    before = contents(tmp_path)

    refused = attempt(MAKE, tmp_path, name, "good.example.com")
    assert refused.returncode == 2 and name in refused.stderr
    assert contents(tmp_path) == before


def test_it_neither_takes_over_a_folder_nor_replaces_a_missing_authority(tmp_path):
    run(MAKE, tmp_path / "secrets")
    assert "holds other files" in attempt(MAKE, tmp_path).stderr

    (tmp_path / "secrets/authority").rename(tmp_path / "elsewhere")
    before = contents(tmp_path)
    assert "authority back" in attempt(MAKE, tmp_path / "secrets").stderr
    assert contents(tmp_path) == before
