"""The tree of tenants on replicas in this process: races, relabelling, takeovers, and bad input over HTTP."""

import asyncio
import json

import pytest

from ringyard.doctor.tenants import tenant_warnings
from ringyard.server.tenant_routes import parse_tenant
from scheduler.model.config import TENANT, ConfigChange
from scheduler.model.errors import OverQuota
from scheduler.model.records import past_use_path
from tests.coordinator.backup.ledgers import differences
from tests.coordinator.queue.test_replicas import becomes, outcomes, read, stop_coordinator
from tests.support.door import running_door

NEW = {"model": "H100"}


async def describe(rig, **tenants):
    changes = [
        ConfigChange(TENANT, name, parse_tenant(name, json.dumps(body).encode())) for name, body in tenants.items()
    ]
    await rig.any.config.change(changes)


def race(rig, tenants, count, **fields):
    vias = list(rig.replicas)
    return outcomes(
        rig.submit(f"x{n}", via=vias[n % 3], tenant=tenants[n % len(tenants)], **fields) for n in range(count)
    )


async def add_hosts(rig, count, cpu, labels=None, prefix="h"):
    await rig.add(*({"name": f"{prefix}{n}", "resources": {"cpu": cpu}, "labels": labels or {}} for n in range(count)))


async def test_a_grandparents_quota_holds_under_a_race(rig):
    await add_hosts(rig, 12, 8)
    await describe(rig, top={"quota": {"cpu": 10}}, mid={"parent": "top"}, a={"parent": "mid"}, b={"parent": "top"})
    assert await race(rig, ["a", "b", "mid", "top"], 40) == {"placed": 10, "quota": 30}
    with pytest.raises(OverQuota, match="tenant top has a quota of 10 cpu, uses 10"):
        await rig.send({"id": "dry", "tenant": "a", "resources": {"cpu": 1}}, dry_run=True)


async def test_guaranteed_room_is_kept_from_racing_guests(rig):
    await add_hosts(rig, 12, 2)
    await describe(rig, owner={"guarantee": {"cpu": 14}})
    assert await race(rig, ["a", "b", "c", "d"], 40) == {"placed": 10, "quota": 30}
    assert await race(rig, ["spot"], 20, preemptible=True, priority=9) == {"placed": 14, "no_room": 6}
    assert await race(rig, ["owner"], 14) == {"placed": 14}
    assert await differences(rig.any.backups.exports) == []


async def test_a_class_quota_holds_under_a_race_and_follows_labels(rig):
    await add_hosts(rig, 6, 4, NEW, "new")
    await add_hosts(rig, 1, 4, prefix="old")
    await describe(rig, team={"classes": [{"where": NEW, "quota": {"cpu": 5}}]})
    assert await race(rig, ["team"], 12, where=NEW) == {"placed": 5, "quota": 7}
    assert (await rig.submit("any", 4, tenant="team", prefer=NEW)).record.hosts == ["old0"]
    await describe(rig, team={"classes": [{"where": NEW, "quota": {"cpu": 7}}]})
    await rig.any.host_edits.relabel("old0", NEW)
    with pytest.raises(OverQuota, match="quota of 7 cpu on model=H100, uses 9"):
        await rig.submit("more", tenant="team", where=NEW)


async def test_a_sibling_is_evicted_at_the_parents_quota_in_one_commit(rig):
    await add_hosts(rig, 3, 4)
    await describe(rig, lab={"quota": {"cpu": 4}}, a={"parent": "lab"}, b={"parent": "lab", "guarantee": {"cpu": 2}})
    await rig.submit("spot", 4, tenant="a", preemptible=True, priority=9)
    assert (await rig.submit("back", 2, tenant="b")).record.evicts == (("a", "spot"),)


async def test_past_use_survives_a_takeover(rig):
    await add_hosts(rig, 1, 8)
    await rig.submit("first", 8, tenant="early", wait="1h")
    await rig.submit("between", 8, tenant="other", wait="1h")
    await rig.any.releases.release("early+first", None, lambda: True)
    await becomes(rig, "between", "placed", "other")
    for tenant in ("early", "late"):
        await rig.submit("next", 8, tenant=tenant, wait="1h")
    async with asyncio.timeout(30):
        while not all(await rig.any.context.store.read([past_use_path("early"), past_use_path("other")])):
            await asyncio.sleep(0.05)
    await stop_coordinator(rig)
    await rig.any.releases.release("other+between", None, lambda: True)
    await becomes(rig, "next", "placed", "late")
    assert (await read(rig, "next", "early")).state == "pending"
    assert await differences(rig.any.backups.exports) == []


async def test_an_unsound_tree_is_refused_by_field_and_changes_nothing(tmp_path):
    async with running_door(tmp_path) as door:
        for name, body in {"lab": {"guarantee": {"gpu": 4}}, "a": {"parent": "lab", "guarantee": {"gpu": 3}}}.items():
            assert (await door.call("PUT", f"/v1/tenants/{name}", body)).status == 201
        before = (await door.call("GET", "/v1/tenants")).body
        one = {"where": "a=b", "quota": {"gpu": 1}}
        for name, body, start in (
            ("lab", {"parent": "a"}, "parent: "),
            ("b", {"parent": "b"}, "parent: b > b"),
            ("b", {"parent": "no name"}, "parent: "),
            ("b", {"parent": "lab", "guarantee": {"gpu": 2}}, "guarantee: the children of lab would be guaranteed 5"),
            ("lab", {"guarantee": {"gpu": 2}}, "guarantee: "),
            ("b", {"guarantee": {"gpu": 2}, "quota": {"gpu": 1}}, "guarantee.gpu: "),
            ("b", {"classes": [one | {"where": ""}]}, "classes[0].where: "),
            ("b", {"classes": [one, one | {"where": {"a": "b"}}]}, "classes[1].where: "),
            ("b", {"classes": [{"where": "a=b"}]}, "classes[0]: "),
            ("b", {"min_runtime": "soon"}, "min_runtime: "),
        ):
            problem = (await door.call("PUT", f"/v1/tenants/{name}", body)).body
            assert problem["code"] == "invalid" and problem["detail"].startswith(start), problem
        assert (await door.call("DELETE", "/v1/tenants/lab")).body["code"] == "in_use"
        assert (await door.call("GET", "/v1/tenants")).body == before


async def test_reads_show_what_is_guaranteed_used_and_borrowed_and_the_doctor_warns(tmp_path):
    async with running_door(tmp_path) as door:
        await add_hosts(door.rig, 2, 4, NEW)
        a = {"parent": "lab", "guarantee": {"cpu": 4}, "classes": [{"where": NEW, "quota": {"cpu": 6}}]}
        await describe(door.rig, lab={}, a=a, b={"parent": "lba", "guarantee": {"cpu": 12}})
        await door.rig.submit("spot", 3, tenant="a", preemptible=True)
        a, _, lab = items = (await door.call("GET", "/v1/tenants")).body["items"]
        for each in (a, lab):
            assert [each[field] for field in ("guarantee_in_force", "used", "borrowed")] == [
                {"cpu": n} for n in (2, 3, 1)
            ]
        assert a["classes"][0]["used"] == {"cpu": 3}
        shrunk, orphan = (detail for _, detail, _ in tenant_warnings(items))
        assert "a has 2 of its 4, b has 6 of its 12" in shrunk and "lba is not described" in orphan
