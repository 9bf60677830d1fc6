"""The Zabbix client against the real API, on PostgreSQL. The test writes the history that agents would have sent."""

import gzip
import json
import os
import re
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

from tests.ringyard.probes.asking import answer, failure, secrets_in

pytestmark = pytest.mark.integration

# The stock templates are 30 MB that no test needs.
_NEEDED_ROWS = re.compile(r"INSERT INTO (config|dbversion|role|role_rule|users|users_groups|usrgrp|hstgrp) ")


@pytest.fixture
def database(servers):
    """The port, and a function that runs SQL."""
    programs, port = max(Path("/usr/lib/postgresql").glob("*/bin")), servers.port()
    folder = servers.stack.enter_context(tempfile.TemporaryDirectory())
    as_user = []
    if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
        shutil.chown(folder, "postgres")
        as_user = ["setpriv", "--reuid=postgres", "--regid=postgres", "--clear-groups", "--pdeathsig=KILL"]
    create = [*as_user, programs / "initdb", "--no-sync", "--auth=trust", "--username=zabbix", "-E", "UTF8", folder]
    subprocess.run(create, check=True, capture_output=True, cwd="/")

    def sql(text, check=True):
        psql = [programs / "psql", "-q1", "-vON_ERROR_STOP=1", "-f-", f"postgresql://zabbix@127.0.0.1:{port}/postgres"]
        done = subprocess.run(psql, input=text, text=True, capture_output=True)
        assert done.returncode == 0 or not check, done.stderr
        return done.returncode == 0

    command = [*as_user, programs / "postgres", "-D", folder, "-F", "-h", "127.0.0.1", "-p", port, "-k", ""]
    servers.start("postgres", command, lambda: sql("SELECT 1", check=False))
    schema, data = (
        gzip.decompress((servers.unpacked / f"usr/share/zabbix-server-pgsql/{name}.sql.gz").read_bytes()).decode()
        for name in ("schema", "data")
    )
    sql(schema + "\n".join(filter(_NEEDED_ROWS.match, data.splitlines())))
    return port, sql


async def test_zabbix(servers, database):
    (port, sql), address = database, f"127.0.0.1:{servers.port()}"
    url = f"http://{address}"
    settings = {"TYPE": "POSTGRESQL", "SERVER": "127.0.0.1", "PORT": port, "DATABASE": "postgres", "USER": "zabbix"}
    config = servers.write("zabbix.php", "<?php " + "".join(f"$DB['{k}'] = '{v}';" for k, v in settings.items()))

    def api(method, params, auth=None):
        question = json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params, "auth": auth})
        said = json.loads(servers.fetch(f"{url}/api_jsonrpc.php", question, {"Content-Type": "application/json"}))
        assert "result" in said, said
        return said["result"]

    command = ["env", f"ZABBIX_CONFIG={config}", "php", "-S", address, "-t", servers.unpacked / "usr/share/zabbix"]
    servers.start("zabbix", command, lambda: api("apiinfo.version", {}))
    session = api("user.login", {"username": "Admin", "password": "zabbix"})
    made = api("token.create", {"name": "ringyard", "userid": "1"}, session)
    (token,) = api("token.generate", made["tokenids"], session)
    (group,) = api("hostgroup.create", {"name": "yard"}, session)["groupids"]
    history = {"h1": [(50, 9), (5, 0.25)], "h2": [(5, 3)], "gone": [(3600, 1)], "new": []}
    for name, values in history.items():
        (host,) = api("host.create", {"host": name, "groups": [{"groupid": group}]}, session)["hostids"]
        trapper = {"hostid": host, "name": "Load", "key_": "load[all]", "type": 2, "value_type": 0}
        (item,) = api("item.create", trapper, session)["itemids"]
        for age, value in values:
            sql(f"INSERT INTO history (itemid, clock, value, ns) VALUES ({item}, {int(time.time()) - age}, {value}, 0)")
    secrets = secrets_in(servers.folder / "secrets", right=token["token"], wrong="0" * 64)

    def item(key="load[all]", token="right", **more):
        return {"secrets": secrets, "zabbix": {"url": url, "key": key, "token": {"file": token}, **more}}

    assert await answer(**item(host="h1")) == 0.25
    assert await answer(**item()) == {"h1": 0.25, "h2": 3}
    assert await answer(**item(max_age="2h")) == {"h1": 0.25, "h2": 3, "gone": 1}
    assert "no value from the last 600 s" in await failure(**item(host="gone"))
    assert "no value from the last 600 s" in await failure(**item(host="new"))
    assert "sees no monitored item 'load'" in await failure(**item("load"))
    assert re.search("Not authori[sz]ed|re-login", await failure(**item(token="wrong")))
