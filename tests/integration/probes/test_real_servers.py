"""Each client against the real service."""

import socket
import time
from urllib.parse import urlencode

import pytest

from tests.ringyard.probes.asking import answer, failure, secrets_in
from tests.support.waiting import eventually

pytestmark = pytest.mark.integration


async def test_prometheus(servers):
    address = f"127.0.0.1:{servers.port()}"
    url = f"http://{address}"
    scrape = (
        f"{{job_name: self, scrape_interval: 1s, static_configs: [{{targets: ['{address}'], labels: {{node: h1}}}}]}}"
    )
    config = servers.write("prometheus.yml", f"scrape_configs: [{scrape}]")
    flags = [f"--config.file={config}", f"--storage.tsdb.path={servers.folder}/data", f"--web.listen-address={address}"]
    servers.start(
        "prometheus", [servers.unpacked / "usr/bin/prometheus", *flags], lambda: servers.fetch(f"{url}/-/ready")
    )
    eventually(lambda: '"h1"' in servers.fetch(f"{url}/api/v1/query?query=up"), 90)

    def query(text, **more):
        return {"prometheus": {"url": url, "query": text, **more}}

    assert await answer(**query("sum(up) + 0.5")) == 1.5
    assert await answer(**query("6 * 7")) == 42
    assert await answer(**query('up{job="self"} * 3', host_from="node")) == {"h1": 3}
    assert await answer(**query("up", host_from="instance")) == {"127.0.0.1": 1}
    assert await failure(**query("no_such_metric")) == "the query found nothing"
    assert "not a finite number" in await failure(**query("up / 0"))
    assert "gives a matrix" in await failure(**query("up[1m]"))
    assert "make it find one" in await failure(**query("go_gc_duration_seconds"))
    assert "parse error" in await failure(**query("sum("))
    assert await answer(http={"url": f"{url}/api/v1/query?query=7", "field": "data.result.1"}) == 7


async def test_influxdb(servers):
    address, folder = f"127.0.0.1:{servers.port()}", servers.folder
    url = f"http://{address}"
    config = f"""
        reporting-enabled = false
        bind-address = "127.0.0.1:{servers.port()}"
        [meta]
        dir = "{folder}/meta"
        [data]
        dir = "{folder}/data"
        wal-dir = "{folder}/wal"
        [http]
        bind-address = "{address}"
        auth-enabled = true
        max-row-limit = 4
    """
    command = [servers.unpacked / "usr/bin/influxd", "-config", servers.write("influxdb.conf", config)]
    servers.start("influxdb", command, lambda: servers.fetch(f"{url}/ping"))
    servers.fetch(f"{url}/query", urlencode({"q": "CREATE USER ops WITH PASSWORD 'tulip 7' WITH ALL PRIVILEGES"}))
    servers.fetch(f"{url}/query?u=ops&p=tulip+7", urlencode({"q": "CREATE DATABASE site"}))
    values = [("h1", 0.9, 200), ("h1", 0.25, 100), ("h2", 4, 200), ("h2", 2, 100), ("dead", 0.1, 10**8)]
    points = "\n".join(f"load,host={host} v={v} {time.time_ns() - age * 10**9}" for host, v, age in values)
    servers.fetch(f"{url}/write?db=site&u=ops&p=tulip+7", points)
    secrets = secrets_in(folder / "secrets", right="tulip 7\n", wrong="daisy")

    def query(text, password="right", database="site", **more):
        login = {"user": "ops", "password": {"file": password}}
        return {"secrets": secrets, "influxdb": {"url": url, "database": database, "query": text, **login, **more}}

    assert await answer(**query("SELECT max(v) FROM load")) == 4
    assert await answer(**query("SELECT last(v) FROM load GROUP BY host", host_from="host")) == {"h1": 0.25, "h2": 2}
    assert await answer(**query("SELECT max(v), host FROM load", host_from="host")) == {"h2": 4}
    assert await failure(**query("SELECT last(v) FROM load WHERE time > now() - 1m")) == "the query found nothing"
    assert "no value from the last 600 s" in await failure(**query("SELECT last(v) FROM load WHERE host = 'dead'"))
    assert "an aggregate needs" in await failure(**query("SELECT mean(v) FROM load"))
    assert await answer(**query("SELECT count(v) FROM load WHERE time > now() - 1h30m")) == 4
    assert "cut the answer short" in await failure(**query("SELECT v FROM load"))
    assert "one column of values" in await failure(**query("SELECT min(v), max(v) FROM load"))
    assert "error parsing query" in await failure(**query("SELEKT"))
    assert "database not found" in await failure(**query("SELECT max(v) FROM load", database="other"))
    assert "401: authorization failed" in await failure(**query("SELECT max(v) FROM load", password="wrong"))


async def test_clickhouse(servers):
    port, folder = servers.port(), servers.folder
    url = f"http://127.0.0.1:{port}"
    user = "<networks><ip>127.0.0.1</ip></networks><profile>default</profile><quota>default</quota>"
    config = f"""<yandex>
        <listen_host>127.0.0.1</listen_host><http_port>{port}</http_port><path>{folder}/data/</path>
        <mark_cache_size>1000000</mark_cache_size><logger><console>1</console><level>warning</level></logger>
        <profiles><default/><reader><readonly>1</readonly></reader></profiles><quotas><default/></quotas>
        <users><default><password/>{user}</default><ops><password>tulip 7</password>{user}</ops>
        <reader><password/>{user.replace(">default</profile", ">reader</profile")}</reader></users>
    </yandex>"""
    (program,) = servers.unpacked.glob("usr/*bin/clickhouse-server")
    libraries = ":".join({str(path.parent) for path in servers.unpacked.glob("usr/lib/**/libclickhouse*")})
    command = ["env", f"LD_LIBRARY_PATH={libraries}", program, f"--config-file={servers.write('config.xml', config)}"]
    servers.start("clickhouse", command, lambda: servers.fetch(url))
    servers.fetch(url, "CREATE DATABASE site")
    servers.fetch(url, "CREATE TABLE site.load (host String, v Float64) ENGINE = Memory")
    servers.fetch(url, "INSERT INTO site.load VALUES ('h1', 0.25), ('h2', 2), ('h2', 4), ('h3', nan)")
    secrets = secrets_in(folder / "secrets", right="tulip 7", wrong="daisy")

    def query(text, password="right", **more):
        login = {"user": "ops", "password": {"file": password}}
        return {"secrets": secrets, "clickhouse": {"url": url, "database": "site", "query": text, **login, **more}}

    assert await answer(**query("SELECT count()\nFROM load;")) == 4
    assert await answer(**query("SELECT avg(v), host FROM load GROUP BY host", host_from="host")) == {
        "h1": 0.25,
        "h2": 3,
    }
    assert await answer(clickhouse={"url": url, "query": "SELECT count() FROM system.processes"}) == 1
    assert "several values for the host 'h2'" in await failure(**query("SELECT * FROM load", host_from="host"))
    assert "Syntax error" in await failure(**query("SELEKT"))
    assert "not what ClickHouse sends" in await failure(**query("SELECT 1 FORMAT CSV"))
    assert "Wrong password" in await failure(**query("SELECT 1", password="wrong"))
    assert "readonly" in await failure(**query("DROP TABLE load"))
    assert await answer(**query("SELECT count() FROM load")) == 4
    limit = "SELECT value FROM system.settings WHERE name = 'max_execution_time'"
    assert await answer(timeout=7, **query(limit)) == 7
    for user in ("default", "reader"):
        source = {"url": url, "user": user, "query": "SELECT 1"}
        assert await answer(clickhouse=source) == 1
        source["query"] = "SELECT count() FROM system.numbers"
        assert await failure(timeout=0.5, clickhouse=source) == "no answer within 0.5 s"
        eventually(lambda: servers.fetch(url, "SELECT count() FROM system.processes") == "1\n", 10)


async def test_dnsmasq(servers):
    port = servers.port()
    flags = ["--no-daemon", "--conf-file=/dev/null", "--no-resolv", "--no-hosts", "--bind-interfaces", "--local=/test/"]
    records = ["--host-record=db.test,127.0.0.7", "--txt-record=db.test,ready", "--cname=alias.test,db.test"]
    servers.stack.close()  # A claim holds the UDP port.
    command = [servers.unpacked / "usr/sbin/dnsmasq", *flags, *records, "--listen-address=127.0.0.1", f"--port={port}"]
    process = servers.start("dnsmasq", command, lambda: socket.create_connection(("127.0.0.1", port)).close())

    def lookup(name, **more):
        return {"dns": {"name": name, "server": f"127.0.0.1:{port}", **more}}

    assert await answer(**lookup("alias.test", expect="127.0.0.7")) > 0
    assert await answer(**lookup("db.test", type="txt", expect="ready")) > 0
    assert await failure(**lookup("db.test", expect="127.0.0.8")) == "the answer is 127.0.0.7, not 127.0.0.8"
    assert await failure(**lookup("other.test")) == "the name other.test does not exist"
    assert await failure(**lookup("db.test", type="MX")) == "the name db.test has no MX record"
    assert "REFUSED" in await failure(**lookup("beyond.invalid"))
    process.pause()
    assert await failure(timeout=0.3, **lookup("db.test")) == "no answer within 0.3 s"
