"""`ringyard apply`, the bundles that are shipped, and `ringyard probes`."""

import asyncio
import io
import json
import re
from datetime import UTC, datetime
from pathlib import Path

import pytest

from ringyard.cli.main import run
from ringyard.inventory.documents import read_bundles
from scheduler.model.errors import Invalid
from tests.ringyard.probes.asking import soon
from tests.support.cluster import host

SHIPPED = Path(__file__).parents[3] / "bundles"
BUNDLE = """\
policies:
  - name: calm
    priority: 1
    gate: site.db < 100
probes:
  - name: db
    http: {url: "URL", field: ., contains: 1}
    every: 0.1
profiles:
  - name: small
    resources: {cpu: 0.5, memory: 1Gi}
"""


@pytest.fixture
def ringyard(door, capsys):
    async def command(*words):
        status = await asyncio.to_thread(run, [*map(str, words), "--url", door.url])
        return status, "".join(capsys.readouterr())

    return command


@pytest.fixture
def bundle(tmp_path, service):
    def write(old="", new=""):
        (tmp_path / "b.yaml").write_text(BUNDLE.replace("URL", service.url).replace(old, new))
        return tmp_path / "b.yaml"

    return write


async def stored(door):
    return sorted((await door.rig.any.config.current()).items)


async def place(door, **fields):
    """The host, or the refusal's code."""
    reply = await door.call("POST", "/v1/requests?dry_run=true", {"resources": {"cpu": 1}, **fields})
    return reply.body["instances"][0]["host"] if reply.status == 200 else reply.body["code"]


async def test_a_bundle_is_shown_applied_changed_and_deleted(door, ringyard, bundle):
    status, out = await ringyard("apply", "-f", bundle(), "--dry-run")
    assert status == 0 and "policy calm: created\n  + priority: 1\n  + gate: site.db < 100\n" in out
    assert out.endswith("nothing was stored: 3 created.\n") and await stored(door) == []
    assert (await ringyard("apply", "-f", bundle()))[1].endswith("Applied: 3 created.\n")
    assert await stored(door) == ["policy+calm", "probe+db", "profile+small"]
    assert await ringyard("apply", "-f", bundle("100", "50")) == (
        0,
        "policy calm: changed\n  - gate: site.db < 100\n  + gate: site.db < 50\n"
        "probe db: unchanged\nprofile small: unchanged\nApplied: 1 changed, 2 unchanged.\n",
    )
    changes = json.loads((await ringyard("apply", "-f", bundle(), "--delete", "-o", "json"))[1])["changes"]
    assert [change["action"] for change in changes] == ["deleted"] * 3 and await stored(door) == []


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("< 100", "<", "b.yaml, line 2: policy calm: gate: "),
        ("gate: site.db < 100", "command: ../tool", "b.yaml, line 2: policy calm: command: "),
        ("every", "evry", "b.yaml, line 6: probe db: unknown field 'evry'"),
        ("name: db", "name: d b", "b.yaml, line 6: probes[0]: name: "),
        ("1Gi", "lots", "b.yaml, line 10: profile small: resources.memory: "),
    ],
)
async def test_one_bad_entry_changes_nothing_and_is_named(door, ringyard, bundle, old, new, message):
    status, out = await ringyard("apply", "-f", SHIPPED / "load-below-bound.yaml", "-f", bundle(old, new))
    assert status == 2 and message in out and await stored(door) == []


async def test_a_bundle_past_a_limit_changes_nothing_and_its_dry_run_says_so(door, service):
    long_query = {"url": service.url, "query": "x" * 4000}
    for body, status in [
        ({"policies": [{"name": f"p{number}", "gate": "true"} for number in range(65)]}, 413),
        ({"profiles": [{"name": f"p{number}", "resources": {"cpu": 1}} for number in range(501)]}, 413),
        ({"probes": [{"name": f"p{number}", "clickhouse": long_query} for number in range(110)]}, 413),
        ({"policies": [{"name": "p", "gate": "true"}] * 2}, 400),
    ]:
        for query in ("", "?dry_run=true"):
            assert (await door.call("POST", f"/v1/apply{query}", body)).status == status
    assert await stored(door) == []


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# nothing\n", "has no policy, probe or profile"),
        ("- name: a\n", "expected a mapping with the lists"),
        ("polices: []\n", "did you mean"),
        ("policies:\n  a: {gate: x}\n", "expected a list"),
        ("policies:\n  - gate: x\n", "line 2: expected a mapping with a name"),
        ("probes: [{name: a}]\n---\nprobes: [{name: a}]\n", "line 3: the name 'a' is also in `probes` at .*line 1"),
        ("policies:\n  - name: a\n    gate: ! has(site.freeze)\n", "line 3: put quotes around"),
        ("policies:\n  - name: a\n    when: !request.preemptible\n", "line 3: put quotes around"),
    ],
)
def test_a_file_that_is_no_bundle(tmp_path, text, message):
    (tmp_path / "b.yaml").write_text(text)
    with pytest.raises(Invalid, match=message):
        read_bundles([tmp_path / "b.yaml"])


def test_text_stays_text_however_the_file_was_saved(tmp_path):
    text = "policies:\r\n  - {name: 010, gate: true, command: [run, 1.10], when: }\r\n"
    (tmp_path / "b.yaml").write_bytes(text.encode("utf-16"))
    (entry,) = read_bundles([tmp_path / "b.yaml"])["policies"]
    assert entry.document == {"name": "010", "gate": "true", "command": ["run", "1.10"]}


async def test_probes_are_listed_and_deleted(door, ringyard, bundle):
    await ringyard("apply", "-f", bundle())

    async def row():
        return re.sub(r" \d+s ", " AGE ", " ".join((await ringyard("probes"))[1].splitlines()[1].split()))

    await soon(row, "db http site.db 0.1s ok AGE 1")
    assert await ringyard("probes", "--delete", "db") == (0, "Deleted the probe db.\n")
    assert (await ringyard("probes", "--delete", "db"))[0] == 1
    assert (await ringyard("probes"))[1].startswith("No probes.")


async def test_least_memory_used_and_load_below_a_bound(door, ringyard):
    readings = {"a": (0.5, 0.1), "b": (0.2, 0.7), "c": (0.1, 0.9), "d": (0.4, 0.1)}
    await door.rig.add(*map(host, readings))
    for name, (memory, load) in readings.items():
        await door.rig.any.chain.readings.report(name, {"memory_used": memory, "load": load}, 600)
    await ringyard("apply", "-f", SHIPPED / "least-memory-used.yaml")
    assert await place(door) == "c"
    await ringyard("apply", "-f", SHIPPED / "load-below-bound.yaml")
    assert await place(door) == "b"


async def test_the_maintenance_window(door, ringyard):
    await door.rig.add(host("h1"))
    await ringyard("apply", "-f", SHIPPED / "maintenance-window.yaml")
    for day, hour, outcome in [(7, 1, "h1"), (7, 2, "gate_closed"), (7, 4, "h1"), (8, 3, "h1"), (14, 3, "gate_closed")]:
        moment = datetime(2030, 4, day, hour, 30, tzinfo=UTC).timestamp()  # The 7th is a Sunday.
        object.__setattr__(door.rig.any.context.world, "wall_time", lambda moment=moment: moment)
        await soon(lambda: place(door), outcome)
    assert await place(door, annotations={"maintenance": "disk swap"}) == "h1"


async def test_the_internet_gate(door, ringyard, service, monkeypatch):
    text = (SHIPPED / "internet-gate.yaml").read_text()
    text, count = re.subn(r"url: \S+", f"url: {service.url}", text.replace("every: 10s", "every: 0.1s"))
    assert count == 1 == text.count("://")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    await door.rig.add(host("h1"))
    assert (await ringyard("apply", "-f", "-"))[0] == 0
    for status, outcome in [(200, "h1"), (302, "gate_closed")]:
        service.says(b"", status)
        await soon(lambda: place(door, annotations={"needs_internet": True}), outcome)
    assert await place(door) == "h1"
