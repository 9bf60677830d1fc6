"""Probes beside a replica: their readings, their status, and a change of coordinator."""

import asyncio
import logging

from ring.tasks import Tasks
from ringyard.server.run import run_sidecars
from ringyard.server.settings import Settings
from scheduler.model.config import ConfigChange
from tests.ringyard.probes.asking import parse, soon
from tests.support.cluster import host
from tests.support.rig import running_rig, until

# With this ttl, a reading that goes missing was withdrawn.
PACE = {"every": 0.1, "timeout": 30, "ttl": "1h"}


def vector(**values):
    result = [{"metric": {"node": name}, "value": [1, str(value)]} for name, value in values.items()]
    return {"status": "success", "data": {"resultType": "vector", "result": result}}


async def status(door, name, *fields):
    found = (await door.call("GET", f"/v1/probes/{name}")).body["status"]
    return [found.get(field) for field in fields]


async def test_a_reading_follows_its_probe(door, service):
    site, probe = door.rig.any.chain.readings.of_site, {"http": {"url": service.url, "field": "."}, **PACE}
    assert (await door.call("PUT", "/v1/probes/db-load", probe)).status == 201
    await soon(site, {"db_load": 1})
    service.says(7)
    await soon(lambda: status(door, "db-load", "state", "value"), ["ok", 7])
    service.says(7, 503)
    await soon(lambda: status(door, "db-load", "state", "error"), ["failed", "the status is 503, not 2xx"])
    assert await site() == {}
    service.says(8)
    await soon(site, {"db_load": 8})
    read = (await door.call("GET", "/v1/probes/db-load")).body
    assert (await door.call("PUT", "/v1/probes/db-load", {**read, "reading": "db"})).status == 200
    await soon(site, {"db": 8})
    assert (await door.call("DELETE", "/v1/probes/db-load")).status == 204
    await soon(site, {})


async def test_a_hung_probe_holds_up_nothing_and_an_edit_keeps_the_reading(door, service):
    site, probe = door.rig.any.chain.readings.of_site, {"http": {"url": service.url, "field": "."}, **PACE}
    await door.rig.add(host("h1"))
    await door.call("PUT", "/v1/probes/a", probe)
    await soon(site, {"a": 1})
    service.answer = lambda _request: asyncio.Future()
    await door.call("PUT", "/v1/probes/a", {**probe, "timeout": 60})
    await door.call("PUT", "/v1/probes/b", {"tcp": {"address": service.address}, **PACE})
    await soon(lambda: status(door, "b", "state"), ["ok"])
    assert (await door.call("POST", "/v1/requests", {"resources": {"cpu": 1}})).status == 201
    assert await status(door, "a", "state") == ["starting"] and (await site())["a"] == 1


async def test_each_host_has_a_reading_only_while_the_answer_has_it(door, service):
    def readings():
        return door.rig.any.chain.readings.of_hosts(["h1", "h2"])

    await door.rig.add(host("h1"), host("h2"))
    service.says(vector(h1=1, h2=2, stranger=3))
    source = {"url": service.url, "query": "load", "host_from": "node"}
    await door.call("PUT", "/v1/probes/load", {"prometheus": source, **PACE})
    await soon(lambda: status(door, "load", "hosts", "skipped"), [2, 1])
    assert await readings() == {"h1": {"load": 1}, "h2": {"load": 2}}
    service.says(vector(h1=4, h2="NaN"))
    await soon(readings, {"h1": {"load": 4}, "h2": {}})
    service.says(b"", 500)
    await soon(readings, {"h1": {}, "h2": {}})


async def test_a_probe_of_one_host_says_when_there_is_no_such_host(door, service):
    await door.call("PUT", "/v1/probes/p", {"http": {"url": service.url, "field": "."}, "host": "h1", **PACE})
    await soon(
        lambda: status(door, "p", "state", "error"), ["failed", "the reading was not stored: there is no host h1"]
    )
    await door.rig.add(host("h1"))
    await soon(lambda: door.rig.any.chain.readings.of_hosts(["h1"]), {"h1": {"p": 1}})


async def test_a_secret_is_in_no_reply_log_or_record(door, service, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    (tmp_path / "token").write_text("tulip-7\n")
    service.says({"status": "error", "error": "tulip-7 has expired"}, 401)
    probe = {"prometheus": {"url": service.url, "query": "up", "token": {"file": "token"}}, **PACE}
    await door.call("PUT", "/v1/probes/p", probe)
    await soon(lambda: status(door, "p", "error"), ["Prometheus answered 401: [secret] has expired"])
    assert service.calls[0].headers["Authorization"] == "Bearer tulip-7"
    assert "has expired" in caplog.text and "tulip" not in caplog.text
    assert "tulip" not in str((await door.call("GET", "/v1/probes")).body)
    stored = b"".join(path.read_bytes() for path in (tmp_path / "data").iterdir())
    assert service.url.encode() in stored and b"tulip" not in stored


async def test_the_next_coordinator_goes_on_and_withdraws_what_the_last_reported(tmp_path, service):
    async with running_rig(tmp_path) as rig:
        sidecars = {name: Tasks() for name in rig.replicas}
        for name, tasks in sidecars.items():
            tasks.start(run_sidecars(rig[name], Settings("sqlite:unused", "127.0.0.1", 1)))
        first = rig.any.context.membership.ring.coordinator
        other = next(name for name in rig.replicas if name != first)
        readings, name = rig[other].chain.readings, await rig.add_on(other, 1)

        async def both():
            return (await readings.of_site()).get("x"), (await readings.of_hosts([name]))[name].get("x")

        service.says(vector(**{name: 5}))
        source = {"url": service.url, "query": "x"}
        probes = {"site": source, "hosts": {**source, "host_from": "node"}}
        await rig[other].config.change(
            [
                ConfigChange("probe", each, parse("x", prometheus=probes[each], **PACE | {"every": 3600}))
                for each in probes
            ]
        )
        await soon(both, (5, 5))
        assert len(service.calls) == 2
        service.says(b"", 500)
        await sidecars[first].cancel()
        await rig.stop(first)
        await soon(both, (None, None))
        await until(lambda: len(service.calls) == 4)
        for tasks in sidecars.values():
            await tasks.cancel()
