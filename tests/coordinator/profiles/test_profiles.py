"""Profiles as users meet them: over HTTP, and through the client and the command line against real processes."""

import json
from decimal import Decimal

import pytest

from ringyard import ApiError, Client
from ringyard.cli.main import run
from tests.support.door import running_door

GI = 2**30
NIGHTLY = {"resources": {"cpu": 4, "memory": "8Gi"}, "profile": "nightly", "book": "learned"}
SAMPLES = [{"at": 60, "used": {"cpu": 1.9, "memory": "2Gi"}}, {"at": 600, "used": {"cpu": 0.6, "memory": "3Gi"}}]


@pytest.fixture
async def door(tmp_path):
    async with running_door(tmp_path) as running:
        await running.rig.add({"name": "h", "resources": {"cpu": 64, "memory": "256Gi"}})
        yield running


async def report(door, *runs, tenant="default", samples=SAMPLES):
    for id in runs:
        body = {"run": id, "asked": NIGHTLY["resources"], "samples": samples}
        assert (await door.call("POST", f"/v1/profiles/nightly/usage?tenant={tenant}", body)).status == 204


async def submit(door, id, body=NIGHTLY, **changes):
    reply = await door.call("POST", "/v1/requests", {"id": id, **body, **changes})
    return reply.status, reply.body["instances"][0]["resources"] if reply.status < 300 else reply.body["code"]


async def test_a_request_is_booked_by_its_profile_once_there_is_history_and_only_if_it_opts_in(door):
    asked = {"cpu": 4, "memory": 8 * GI}
    await report(door, "1", "2", "2")
    assert await submit(door, "early") == (201, asked)
    await report(door, "3")
    assert await submit(door, "tight", margin=0) == (201, {"cpu": 0.73, "memory": 3 * GI})
    assert await submit(door, "roomy", margin="100%") == (201, {"cpu": 1.46, "memory": 6 * GI})
    assert await submit(door, "small", resources={"memory": "1Gi"}) == (201, {"memory": 3 * GI})
    assert await submit(door, "plain", book="asked") == (201, asked)
    assert await submit(door, "theirs", tenant="other") == (201, asked)
    plan = await door.call("POST", "/v1/plan", NIGHTLY | {"margin": 0})
    assert plan.body["instances"][0]["resources"] == {"cpu": 0.73, "memory": 3 * GI}


async def test_the_same_request_stays_the_same_while_its_profile_changes(door):
    _, early = await submit(door, "early")
    await report(door, "1", "2", "3")
    _, late = await submit(door, "late")
    await report(door, "4", samples=[{"at": 1, "used": {"memory": "7Gi"}}])
    assert early != late != (await submit(door, "latest"))[1]
    assert await submit(door, "early") == (200, early)
    assert await submit(door, "late", margin="5%") == (200, late)
    assert await submit(door, "late", resources=late) == (409, "id_conflict")


async def test_a_request_outlives_its_named_profile(door):
    named = {"profile": "render"}
    assert await submit(door, "r", named) == (400, "invalid")
    assert (await door.call("PUT", "/v1/profiles/render", {"resources": {"cpu": 2}})).status == 201
    assert await submit(door, "r", named) == (201, {"cpu": 2})
    assert (await door.call("PUT", "/v1/profiles/render", {"resources": {"cpu": 3}})).status == 200
    assert await submit(door, "r", named) == (200, {"cpu": 2})
    assert (await door.call("DELETE", "/v1/profiles/render")).status == 204
    assert await submit(door, "r", named) == (200, {"cpu": 2})
    assert await submit(door, "new", named) == (400, "invalid")


async def test_a_suggested_request_fits_although_the_phases_and_profile_did_not(door):
    phases = [{"duration": 60, "resources": {"cpu": 100}}, {"resources": {"cpu": 1}}]
    await door.call("PUT", "/v1/profiles/huge", {"phases": phases})
    suggestion = (await door.call("POST", "/v1/explain", {"profile": "huge"})).body["suggestions"][0]["request"]
    assert await submit(door, suggestion["id"], suggestion) == (201, {"cpu": 64})


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"samples": []}, "samples: the list is empty"),
        ({"samples": [{"at": 1, "used": {}}]}, "none of them names a resource"),
        ({"samples": [*SAMPLES, {"at": -1, "used": {}}]}, "samples[2].at"),
        ({"samples": [*SAMPLES, {"at": 1, "used": {"cpu": -1}}]}, "samples[2].used.cpu"),
        ({"samples": [{"at": 1, "used": {"cpu": "NaN"}}]}, "not an amount"),
        ({"samples": [{"at": 1, "used": {f"r{n}": 1 for n in range(17)}}]}, "17 resources"),
        ({"samples": SAMPLES * 5001}, "the limit is 10000"),
        ({"run": ""}, "run: "),
    ],
)
async def test_a_bad_report_names_its_cause_and_teaches_nothing(door, changes, cause):
    reply = await door.call("POST", "/v1/profiles/nightly/usage", {"run": "1", "samples": SAMPLES} | changes)
    assert reply.status in (400, 413) and cause in reply.body["detail"]
    assert (await door.call("GET", "/v1/usage")).body["items"] == []


def test_the_client_and_the_command_line_on_a_real_cluster(cluster, capsys, monkeypatch):
    monkeypatch.setenv("RINGYARD_URL", ",".join(cluster.urls))

    def ringyard(line):
        assert run(line.split()) == 0
        return capsys.readouterr().out

    with Client() as client:
        client.put_hosts([{"name": "h", "resources": {"cpu": 4, "memory": "8Gi"}}])
        client.put_profile("nightly", {"resources": NIGHTLY["resources"]})
        assert list(client.list_profiles()) == [client.get_profile("nightly")]
        for number in range(3):
            client.report_usage("nightly", run=str(number), asked=NIGHTLY["resources"], samples=SAMPLES)
        assert [line.split() for line in ringyard("profile nightly").splitlines()[1:]] == [
            ["nightly", "default", "3", "cpu", "4", "0.73", "0.73", "1.9", "0.767"],
            ["nightly", "default", "3", "memory", "8Gi", "2.9Gi", "3Gi", "3Gi", "3.15Gi"],
        ]
        assert [each["runs"] for each in json.loads(ringyard("profile -o json"))["items"]] == [3]
        ringyard("submit --profile nightly --book learned --count 2")
        assert client.get_host("h").used["cpu"] == Decimal("1.534")
        assert "Forgot 3 runs" in ringyard("profile nightly --forget")
        client.delete_profile("nightly")
        with pytest.raises(ApiError, match="no usage"):
            client.get_usage("nightly")
