"""One run of a probe, against services that misbehave. tests/integration/probes has the real ones."""

import asyncio
import base64
import gzip
import socket
import ssl
import threading
import time
from datetime import UTC, datetime, timedelta

import pytest
import trustme
from aiohttp import web

from ringyard.probes.transport import REPLY_BYTES, Secrets
from scheduler.model.errors import Invalid
from tests.ringyard.probes.asking import answer, failure, parse, secrets_in

URL = "http://127.0.0.1:1"


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({}, "this one has none"),
        ({"http": {"url": URL}, "tcp": {"address": "a:1"}}, "has http and tcp"),
        ({"http": {"url": "file:///notes"}}, "http.url: must be an http"),
        ({"http": {"url": "http://me:tulip@127.0.0.1/"}}, "cannot hold a user"),
        ({"http": {"url": URL, "token": "tulip"}}, "http.token: secrets are given by reference"),
        ({"http": {"url": URL, "token": {"file": "a/../../b"}}}, "without `..`"),
        ({"http": {"url": URL, "token": {"file": "/b"}}}, "inside the folder"),
        ({"http": {"url": URL, "token": {}}}, "one of `env` and `file`"),
        ({"http": {"url": URL, "password": {"env": "P"}}}, "needs a user"),
        ({"http": {"url": URL, "user": "a\nb"}}, "control character"),
        ({"http": {"url": URL, "contain": "x"}}, "did you mean"),
        ({"clickhouse": {"url": f"{URL}?password=tulip", "query": "SELECT 1"}}, "address alone"),
        ({"prometheus": {"url": URL, "query": " "}}, "prometheus.query: is empty"),
        ({"prometheus": {"url": URL, "query": "up", "host_from": "a"}, "host": "h1"}, "already says which hosts"),
        ({"zabbix": {"url": URL, "key": "k"}}, "needs an API token"),
        ({"tcp": {"address": "db"}}, "not HOST:PORT"),
        ({"tcp": {"address": "db:65536"}}, "not HOST:PORT"),
        ({"dns": {"name": "a..b"}}, "not a domain name"),
        ({"dns": {"name": "a", "server": "ns1"}}, "not an IP address"),
        ({"dns": {"name": "a", "type": "AXFR"}}, "not one of"),
        ({"dns": {"name": "a"}, "every": 0}, "every: must be between"),
        ({"dns": {"name": "a"}, "every": "1m", "ttl": "10s"}, "ttl: must be between 60"),
        ({"dns": {"name": "a"}, "reading": "a.b"}, "reading: "),
    ],
)
def test_a_bad_probe_is_refused_with_its_cause_and_without_its_secret(body, cause):
    with pytest.raises(Invalid) as caught:
        parse(**body)
    assert cause in caught.value.detail and "tulip" not in caught.value.detail


def test_defaults():
    probe = parse("main-db.eu", tcp={"address": "[::1]:5432"})
    assert (probe.reading, probe.every, probe.timeout, probe.ttl) == ("main_db_eu", 10, 5, 35)


async def test_http_gives_its_time_or_a_field(service):
    service.says({"db": {"queries": [3, "4.5"], "up": True, "name": "x", "none": None}, "a.b": 6})
    assert 0 < await answer(http={"url": service.url, "contains": "queries"}) < 30
    for field, value in {"db.queries.1": 4.5, "db.up": 1, "a.b": 6}.items():
        assert await answer(http={"url": service.url, "field": field}) == value
    for field, cause in {"db.name": "not a finite", "db.none": "is null", "db.queries.2": "has no field"}.items():
        assert cause in await failure(http={"url": service.url, "field": field})
    assert "does not contain 'ok'" in await failure(http={"url": service.url, "contains": "ok"})
    service.says(b"17\n")
    assert await answer(http={"url": service.url, "field": "."}) == 17


async def test_a_redirect_is_a_failure_and_is_not_followed(service):
    service.says(b"", 302, headers={"Location": "/login"})
    assert await failure(http={"url": service.url}) == "the status is 302, not 2xx; redirects are not followed"
    assert await answer(http={"url": service.url, "status": 302}) > 0
    assert [call.path for call in service.calls] == ["/", "/"]


async def test_tcp(service):
    assert await answer(tcp={"address": service.address}) > 0
    await service.runner.cleanup()
    for source in ({"tcp": {"address": service.address}}, {"http": {"url": service.url}}):
        assert await failure(**source) == "cannot connect: Connection refused"


async def test_a_name_that_hangs_takes_one_thread_and_holds_up_no_other(service, monkeypatch):
    real, asked, released = socket.getaddrinfo, [], threading.Event()

    def look_up(host, port, **options):
        asked.append(host)
        if host == "hangs.test":
            released.wait(30)
        if host != "works.test":
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return real("127.0.0.1", port, **options)

    def sources(name):
        address = service.address.replace("127.0.0.1", name)
        return [{"tcp": {"address": address}}, {"http": {"url": f"http://{address}"}}]

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    causes = await asyncio.gather(*(failure(timeout=0.2, **source) for source in sources("hangs.test") * 20))
    assert set(causes) == {"no answer within 0.2 s"}
    for works, absent in zip(sources("works.test"), sources("absent.test"), strict=True):
        assert await answer(**works) > 0
        assert await failure(**absent) == "cannot connect: Name or service not known"
    released.set()
    assert asked.count("hangs.test") == 1


async def test_an_answer_that_drips_or_swells_is_given_up(service):
    async def drip(request):
        response = web.StreamResponse()
        await response.prepare(request)
        for _ in range(3000):
            await response.write(b" ")
            await asyncio.sleep(0.01)

    service.answer = drip
    assert await failure(timeout=0.2, http={"url": service.url, "field": "."}) == "no answer within 0.2 s"
    service.says(gzip.compress(b" " * (REPLY_BYTES + 1)), headers={"Content-Encoding": "gzip"})
    assert "larger than the limit of 4 MiB" in await failure(http={"url": service.url, "field": "."})


async def test_a_certificate_must_be_trusted(service):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    trustme.CA().issue_cert("127.0.0.1").configure_cert(context)
    await web.TCPSite(service.runner, "127.0.0.1", 0, ssl_context=context).start()
    assert "certificate is refused" in await failure(
        http={"url": f"https://127.0.0.1:{service.runner.addresses[1][1]}"}
    )
    assert service.calls == []


@pytest.mark.parametrize("body", [b"", b"<html>", b"\xff", b"[]", b"[" * 5000, b'{"status":"success","results":[{}]}'])
async def test_nonsense_is_a_failure_of_every_client(service, tmp_path, body):
    service.says(body)
    common, secrets = {"url": service.url, "token": {"file": "token"}}, secrets_in(tmp_path, token="tulip")
    for kind, fields in {
        "http": {"field": "a"},
        "prometheus": {"query": "up"},
        "influxdb": {"query": "q", "database": "d"},
        "clickhouse": {"query": "q"},
        "zabbix": {"key": "k"},
    }.items():
        assert await failure(secrets, **{kind: common | fields})


async def test_a_prometheus_answer_that_may_be_incomplete_is_a_failure(service):
    source = {"url": service.url, "query": "sum(x)"}
    whole = {"status": "success", "data": {"resultType": "scalar", "result": [0, "3"]}}
    service.says(whole | {"infos": ["metric might not be a counter"], "warnings": []})
    assert await answer(prometheus=source) == 3
    service.says(whole | {"warnings": ["store b is down"]})
    assert await failure(prometheus=source) == "the answer may be incomplete: store b is down"
    service.says(whole | {"isPartial": True})
    assert "marked as partial" in await failure(prometheus=source)


async def test_an_old_influxdb_value_counts_as_none(service):
    def says(**minutes_old):
        times = {host: (datetime.now(UTC) - timedelta(minutes=age)).isoformat() for host, age in minutes_old.items()}
        series = [{"tags": {"host": host}, "columns": ["time", "v"], "values": [[at, 1]]} for host, at in times.items()]
        service.says({"results": [{"series": series}]})

    source = {"url": service.url, "database": "d", "query": "SELECT last(v) FROM load"}
    says(alive=1, dead=10**6)
    assert await answer(influxdb=source | {"host_from": "host"}) == {"alive": 1}
    says(slow=90)
    assert "no value from the last 600 s" in await failure(influxdb=source)
    assert await answer(influxdb=source | {"max_age": "2h"}) == 1
    assert await answer(influxdb=source | {"query": "SELECT mean(v) FROM load WHERE time > now() - 1h30m"}) == 1
    assert "last 720 s" in await failure(influxdb=source | {"query": "SELECT v FROM load WHERE time > now()-2m5ms"})


async def test_a_clickhouse_query_ends_with_its_probe(service):
    async def read_only_and_slow(request):
        if "max_execution_time" in request.query:
            return web.Response(status=500, text="Code: 164. Cannot modify 'max_execution_time' setting")
        await asyncio.sleep(30 if request.method == "GET" else 0)
        return web.Response()

    service.answer = read_only_and_slow
    assert await failure(timeout=0.9, clickhouse={"url": service.url, "query": "q"}) == "no answer within 0.9 s"
    limited, plain, kill = (call.query for call in service.calls)
    assert limited["max_execution_time"] == "1"
    assert kill["query"] == f"KILL QUERY WHERE query_id = '{plain['query_id']}' ASYNC"


async def test_newer_services_get_their_token_in_a_header(service, tmp_path):
    """Debian has neither InfluxDB 2 nor Zabbix 7, so these answers follow their manuals."""
    secrets, common = secrets_in(tmp_path, token="tulip"), {"url": service.url, "token": {"file": "token"}}
    service.says({"code": "unauthorized", "message": "unauthorized access"}, 401)
    cause = await failure(secrets, influxdb={**common, "database": "d", "query": "q"})
    assert cause == "InfluxDB answered 401: unauthorized access"

    async def zabbix(request):
        question = await request.json()
        assert "auth" not in question
        item = {"hosts": [{"host": "h1"}], "lastvalue": "2.5", "lastclock": str(int(time.time())), "state": "0"}
        items = [item, item | {"hosts": [{"host": "unsupported"}], "state": "1"}]
        return web.json_response({"jsonrpc": "2.0", "result": items if question["params"] else "7.2.1"})

    service.answer = zabbix
    assert await answer(secrets, zabbix={**common, "key": "k"}) == {"h1": 2.5}
    assert [call.headers.get("Authorization") for call in service.calls] == ["Token tulip", None, "Bearer tulip"]


async def test_secrets_come_only_from_where_the_operator_allowed(service, tmp_path, monkeypatch):
    folder = secrets_in(tmp_path / "secrets", empty="\n", lines="a\nb").folder
    (tmp_path / "secrets-too").write_text("private")
    (folder / "out").symlink_to(tmp_path / "secrets-too")
    (folder / "v1").write_bytes("tulip\r\n".encode("utf-8-sig"))
    (folder / "current").symlink_to("v1")
    monkeypatch.setenv("ALLOWED", "daisy")
    monkeypatch.setenv("OTHER", "private")
    secrets = Secrets(folder, ("ALLOWED", "UNSET"))
    for token, cause in [
        ({"file": "out"}, "leads out of --secrets-dir"),
        ({"file": "absent"}, "is not a file in --secrets-dir"),
        ({"file": "empty"}, "one line"),
        ({"file": "lines"}, "one line"),
        ({"env": "OTHER"}, "--secret-env OTHER"),
        ({"env": "UNSET"}, "is not set"),
    ]:
        assert cause in await failure(secrets, http={"url": service.url, "token": token})
    assert "with --secrets-dir" in await failure(http={"url": service.url, "token": {"file": "v1"}})
    for token in ({"file": "current"}, {"env": "ALLOWED"}):
        await answer(secrets, http={"url": service.url, "token": token})
    assert [call.headers["Authorization"] for call in service.calls] == ["Bearer tulip", "Bearer daisy"]


async def test_a_secret_that_the_service_repeats_is_hidden(service, tmp_path):
    basic = base64.b64encode(b'ops:tu"lip').decode()
    service.says(f'bad login {basic} (tu"lip, "tu\\"lip") {"x" * 330} tu"lip and more'.encode() * 2, 403)
    source = {"url": service.url, "query": "q", "user": "ops", "password": {"file": "p"}}
    cause = await failure(secrets_in(tmp_path, p='tu"lip'), clickhouse=source)
    assert cause.startswith('ClickHouse answered 403: bad login [secret] ([secret], "[secret]")')
    assert "tu" not in cause and len(cause) == 400
