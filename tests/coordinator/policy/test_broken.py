"""A stored policy, tenant, profile or probe that is broken stops only what depends on it."""

import pytest
from msgspec import structs

from ring import codec
from ring.store import ANY_VERSION, Put
from ringyard.client.settings import read_settings
from ringyard.doctor.asking import visit_replicas
from ringyard.doctor.checks import Level, judge_replicas
from scheduler.model.config import ConfigChange, ConfigItem, Tenant
from scheduler.model.records import config_path
from tests.support.door import running_door
from tests.support.losable import losable_door
from tests.support.policies import eventually

DOCUMENTS = {
    "policy": ("policies", {"when": "request.tenant == 'it'", "filter": "host.instances < 100"}),
    "tenant": ("tenants", {"quota": {"cpu": 50}}),
    "profile": ("profiles", {"resources": {"cpu": 1}}),
    "probe": ("probes", {"tcp": {"address": "127.0.0.1:1"}}),
}


def cut_short(data):
    return data[: len(data) // 2]


def body_cut_short(data):
    item = codec.decode(data, ConfigItem)
    return codec.encode(structs.replace(item, body=cut_short(item.body)))


@pytest.fixture
async def door(tmp_path):
    async with running_door(tmp_path) as door:
        await door.rig.add({"name": "h1", "resources": {"cpu": 100}})
        await door.call("PUT", "/v1/policies/ban", {"when": "request.tenant == 'banned'", "gate": "false"})
        yield door


async def damage(door, kind, change):
    plural, document = DOCUMENTS[kind]
    assert (await door.call("PUT", f"/v1/{plural}/it", document)).status == 201
    store, path = door.rig.stores["r1"], config_path(f"{kind}+it")
    (node,) = await store.read([path])
    await store.commit([Put(path, change(node.data), ANY_VERSION)])
    await door.rig.any.config.change([ConfigChange("tenant", "other", Tenant())])  # Makes the replica read them all.
    return f"/v1/{plural}/it", document


async def submit(door, tenant, **more):
    return await door.call("POST", "/v1/requests", {"tenant": tenant, "resources": {"cpu": 1}, **more})


async def problems(door):
    findings = judge_replicas(await visit_replicas(read_settings(door.url, None, 30)), has_token=False)
    return [result.subject for result in findings if result.level is Level.PROBLEM]


@pytest.mark.parametrize(
    ("kind", "change", "stopped", "mend"),
    [
        ("policy", lambda data: data.replace(b"instances", b"instancez"), {"it"}, "PUT"),
        ("policy", lambda data: data.replace(b"filter", b"filtez"), {"it"}, "DELETE"),
        ("policy", lambda data: data.replace(b"tenant", b"tenanz"), {"it", "free"}, "DELETE"),
        ("policy", cut_short, {"it", "free"}, "DELETE"),
        ("policy", body_cut_short, {"it", "free"}, "PUT"),
        ("tenant", cut_short, {"it"}, "PUT"),
        ("profile", body_cut_short, {"it"}, "DELETE"),
        ("probe", cut_short, set(), "DELETE"),
    ],
)
async def test_it_is_named_stops_only_its_own_requests_and_can_be_mended(door, kind, change, stopped, mend):
    path, document = await damage(door, kind, change)
    assert (await submit(door, "banned")).status == 409
    for tenant in ("it", "free"):
        reply = await submit(door, tenant, profile=tenant)
        if tenant in stopped:
            assert reply.body["code"] == "policy_failed" and f"the {kind} it is broken" in reply.body["detail"]
        else:
            assert reply.status == 201
    assert await problems(door) == [f"{kind} it"]
    assert (await door.call(mend, path, document if mend == "PUT" else None)).status in (200, 204)
    assert (await submit(door, "it", profile="it")).status == 201
    assert await problems(door) == []


@pytest.mark.parametrize("kind", ["policy", "tenant"])
async def test_a_waiter_goes_on_once_it_is_mended(door, kind):
    path, _ = await damage(door, kind, cut_short)
    assert (await door.call("GET", path)).body["code"] == "policy_failed"
    explained = await door.call("POST", "/v1/explain", {"tenant": "it", "resources": {"cpu": 1}})
    assert explained.status == 200 and "is broken" in str(explained.body)
    assert (await submit(door, "it", id="x", wait="1h")).status == 202
    assert (await door.call("DELETE", path)).status == 204

    async def placed():
        return (await door.call("GET", "/v1/requests/x?tenant=it")).body["state"] == "placed"

    await eventually(placed)


async def test_a_bundle_replaces_or_deletes_an_unreadable_document(door):
    _, document = await damage(door, "policy", cut_short)
    for query, action in [("dry_run=true", "changed"), ("delete=true", "deleted")]:
        reply = await door.call("POST", f"/v1/apply?{query}", {"policies": [{"name": "it", **document}]})
        assert [change["action"] for change in reply.body["changes"]] == [action]


async def test_leaving_an_annotation_out_or_mistyping_it_passes_no_gate(door):
    when = "request.annotations.team != 'ops' || request.annotations.cost > 100"
    await door.call("PUT", "/v1/policies/freeze", {"when": when, "gate": "false"})
    for annotations, status in [({}, 409), ({"team": "ops", "cost": "500"}, 409), ({"team": "ops"}, 201)]:
        assert (await submit(door, "it", annotations=annotations)).status == status


@pytest.mark.parametrize(
    ("kind", "change"),
    [("policy", lambda data: data.replace(b"instances", b"instancez")), ("tenant", body_cut_short)],
)
async def test_it_is_backed_up_and_restored_and_still_stops_its_requests(tmp_path, kind, change):
    async with losable_door(tmp_path) as door:
        await door.rig.add({"name": "h1", "resources": {"cpu": 100}})
        await damage(door, kind, change)
        await door.back_up()
        await door.lose()
        await door.restore()
        assert (await submit(door, "it")).body["code"] == "policy_failed"
        assert (await submit(door, "free")).status == 201
        assert await problems(door) == [f"{kind} it"]
