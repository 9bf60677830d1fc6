"""History as users meet it: through `ringyard up` with tokens, the API and the command line."""

import csv
import io
import subprocess

import pytest

from ringyard import Client
from ringyard.cli.main import run
from tests.support import http
from tests.support.up import RINGYARD, running_up
from tests.support.waiting import eventually

FORMULA = "x;=1+1"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """`ml` was evicted by `ci`. Yields the URL, and a token for each of the two and for an admin."""
    folder, tokens = tmp_path_factory.mktemp("history"), {}
    for name in ("root", "ml", "ci"):
        role = ["--role=admin"] if name == "root" else ["--role=submitter", f"--tenant={name}"]
        command = [*RINGYARD, "token", "create", name, *role, f"--tokens={folder}/tokens"]
        tokens[name] = subprocess.check_output(command, text=True).strip()
    with running_up(folder / "data 100%3F?", f"--tokens={folder}/tokens") as up:
        with Client(up.url, token=tokens["root"]) as root, Client(up.url, token=tokens["ml"]) as ml:
            root.put_hosts([{"name": "h1", "resources": {"cpu": 4, FORMULA: 1}}])
            ml.submit({"id": "train", "resources": {"cpu": 4, FORMULA: 1}, "preemptible": True, "wait": "1h"})
            root.submit({"id": "build", "tenant": "ci", "resources": {"cpu": 4}, "priority": 5})
            ml.release("train")
            root.release("build", tenant="ci")
            eventually(lambda: len(list(root.list_history())) == 2)
        assert (folder / "data 100%3F?" / "history.db").stat().st_mode & 0o077 == 0
        yield up.url, tokens


@pytest.fixture
def ringyard(site, monkeypatch, capsys):
    def command(who, *words, status=0):
        monkeypatch.setenv("RINGYARD_URL", site[0])
        monkeypatch.setenv("RINGYARD_TOKEN", site[1][who])
        assert run(list(words)) == status
        captured = capsys.readouterr()
        return captured.err if status else captured.out

    return command


def get(site, who, path):
    return http.call(site[0], "GET", path, headers={"Authorization": f"Bearer {site[1][who]}"})


def test_history_of_an_id_says_why_it_waited_and_who_evicted_it(ringyard):
    told = ringyard("root", "history", "train", "--since", "1h")
    assert all(part in told for part in ("cancelled", "by ml", "for no_room", "ci/build", "h1"))
    assert [line.split()[0] for line in ringyard("root", "history").splitlines()] == ["ID", "build", "train"]
    assert "no request nothing" in ringyard("root", "history", "nothing", status=1)


def test_a_tenant_sees_only_its_own(site, ringyard):
    (item,) = get(site, "ml", "/v1/history?host=h1").body["items"]
    assert item["runs"][0]["evicted_by"] == {"tenant": None, "id": None}
    assert "another tenant" in ringyard("ml", "history", "train")
    assert get(site, "ml", "/v1/history?id=build").body["items"] == []
    assert [each["tenant"] for each in get(site, "ci", "/v1/accounting").body["items"]] == ["ci"]
    assert {get(site, "ml", f"/v1/{kind}?tenant=ci").status for kind in ("history", "accounting")} == {403}


@pytest.mark.parametrize("kind", ["history", "accounting"])
def test_pages_follow_each_other(site, kind):
    first = get(site, "root", f"/v1/{kind}?limit=1").body
    second = get(site, "root", f"/v1/{kind}?limit=1&cursor={first['next']}").body
    assert [page["items"][0]["tenant"] for page in (first, second)] == ["ci", "ml"] and second["next"] is None


def test_csv_starts_no_cell_with_a_formula(ringyard):
    header, *rows = csv.reader(io.StringIO(ringyard("root", "accounting", "-o", "csv")))
    assert header == ["tenant", "cpu_seconds", "x;'=1+1_seconds"]
    assert [(row[0], float(row[1]) > 0) for row in rows] == [("ci", True), ("ml", True)]
    (row,) = csv.DictReader(io.StringIO(ringyard("ml", "history", "-o", "csv")))
    assert (row["id"], row["submitted_by"], row["outcome"], row["hosts"]) == ("train", "ml", "cancelled", "h1")
    assert "CPU HOURS" in ringyard("root", "accounting")
    assert '"recorded_until"' in ringyard("root", "accounting", "-o", "json")


@pytest.mark.parametrize(
    "query", ["since=2027-01-01T00:00", "since=soon", "until=2001-01-01T00:00Z&since=2002-01-01T00:00Z", "cursor=x"]
)
def test_a_bad_query_names_its_field(site, query):
    reply = get(site, "root", f"/v1/history?{query}")
    assert reply.status == 400 and reply.body["detail"].startswith(query.partition("=")[0])


def test_a_retention_without_a_unit_is_refused(ringyard):
    assert "90d" in ringyard("root", "up", "--history-retention", "90", status=2)


def test_doctor_and_metrics_show_how_it_fares(site, ringyard):
    assert "s behind" in ringyard("root", "doctor")
    replicas = get(site, "root", "/v1/cluster").body["replicas"]
    scrapes = [get((each["url"], site[1]), "root", "/metrics").body for each in replicas]
    assert sum("ringyard_history_database_up 1.0" in text for text in scrapes) == 1


@pytest.mark.parametrize("kind", ["history", "accounting"])
def test_without_history_the_routes_say_how_to_turn_it_on(cluster, kind):
    reply = cluster.call("GET", f"/v1/{kind}")
    assert reply.status == 404 and "--history" in reply.body["detail"]
