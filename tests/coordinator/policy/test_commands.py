"""The commands and the client, against real replicas."""

import pytest

from ringyard import Client
from ringyard.cli.main import run
from tests.support.cluster import host


def test_report_readings_policies_and_explain(cluster, capsys, monkeypatch):
    def ringyard(line, status=0):
        assert run(line.split()) == status
        return " ".join("".join(capsys.readouterr()).split())

    monkeypatch.setenv("RINGYARD_URL", ",".join(cluster.urls))
    cluster.add(host("h1"), host("h2"))
    with Client() as client:
        client.put_policy("db", {"priority": 2, "gate": "site.queries < 100"})
        client.put_policy("load", {"priority": 1, "filter": "host.metrics.load < 0.7"})
        try:
            assert ringyard("report load=0.4 up=true kernel=v6 --host h1") == "Reported 3 readings of h1."
            assert ringyard("readings h1 h2") == 'HOST READING VALUE h1 kernel "v6" h1 load 0.4 h1 up true'
            assert "must be finite" in ringyard("report load=nan", 2)
            assert "there is no host h3" in ringyard("readings h3", 1)
            assert ringyard("policies").endswith("< 0.7 - 2 db gate site.queries < 100 closed: queries is missing")
            explained = ringyard("explain --cpu 1")
            assert explained.startswith("It is held back: the gate db is closed: queries is missing.")
            assert "load filter applied 1 `host.metrics.load < 0.7` db gate closed 0" in explained
            client.report({"queries": 5})
            assert client.get_policy("db").status.state == "open"
            assert client.submit(resources={"cpu": 1}).instances[0].host == "h1"
            assert "there is no policy lod" in ringyard("policies --delete lod", 1)
            assert ringyard("policies --delete load") == "Deleted the policy load."
            assert [policy.name for policy in client.list_policies()] == ["db"]
            with pytest.raises(ValueError, match="must be finite"):
                client.report({"queries": float("nan")})
        finally:
            client.report({"queries": None})
            for policy in client.list_policies():
                client.delete_policy(policy.name)
