"""A small ledger with every kind of state, and the ways that these tests copy and compare one."""

import io
from contextlib import closing

from coordinator.backup.audit import audit
from coordinator.backup.kinds import KINDS
from coordinator.backup.ledger_copy import LedgerCopy, fill
from coordinator.backup.walking import walk
from ring import codec
from ringyard.backup.documents import CHECKS
from ringyard.backup.file_format import read_backup, write_backup
from ringyard.server.host_parser import parse_pool
from scheduler.model.records import TOMBSTONE
from tests.support.waiting import eventually

CELL = {"cpu": 8, "memory": "32Gi", "gpu": 2}
HOSTS = [
    {
        "name": "numa",
        "resources": {"cpu": 16, "memory": "64Gi", "gpu": 4, "gpu_memory": "64Gi"},
        "cells": [CELL, CELL],
        "labels": {"rack": "g", "site": "Zürich"},
        "images": ["train:7"],
    },
    {
        "name": "shrunk",
        "resources": {"cpu": 8, "disk": "1Ti", "iops": 500},
        "reserved": {"cpu": 1},
        "overcommit": {"cpu": 2},
    },
    *({"name": f"h{n}", "resources": {"cpu": 4}, "labels": {"rack": f"r{n % 4}", "plain": "yes"}} for n in range(34)),
]
POOLS = {"net": {"resources": {"ip": 100}, "where": {"plain": "yes"}}, "spare": {"resources": {"licence": 2.5}}}
PLAIN = {"resources": {"cpu": 0.25}, "where": {"plain": "yes"}}
REQUESTS = [
    {"id": "pinned", "cells": 2, "resources": {"cpu": 3, "memory": "5Gi", "gpu": 2}, "image": "train:7"},
    {"id": "share", "resources": {"gpu": 0.25, "gpu_memory": "3Gi"}, "annotations": {"note": "é" * 3000}},
    {"id": "big", "resources": {"cpu": 6, "iops": 0.5}, "strategy": "spread", "prefer": "!rack"},
    {"id": "wide", "count": 34, "resources": {"cpu": 2.5}, "where": "plain in (yes)"},
    {"id": "web", "count": 3, **PLAIN, "shared": {"ip": 2}, "constraints": [{"type": "spread", "by": "rack"}]},
    *(
        {"id": id, "tenant": tenant, **PLAIN, "constraints": [{"type": "apart", "by": "rack", "group": "db"}]}
        for tenant, id in (("shop", "db1"), ("shop", "db2"), ("lab", "db1"))
    ),
    {
        "id": "pair",
        "members": [{"name": "a", **PLAIN}, {"name": "b", "count": 2, **PLAIN}],
        "constraints": [
            {"type": "apart", "by": "rack", "between": ["a", "b"], "group": "sides"},
            {"type": "together", "by": "rack", "members": ["b"], "soft": True},
        ],
    },
]
ENDED = {"id": "ended", **PLAIN, "constraints": [{"type": "together", "by": "rack", "group": "ended"}]}
SHRUNK = {"name": "shrunk", "resources": {"cpu": 2}}

# What follows has deadlines so far off that a stored copy stays as it is.
LONG = "36000d"
WORKER = {"resources": {"cpu": 4}, "labels": {"ringyard/worker": "true"}}
LATER_HOSTS = [
    *({"name": name, **WORKER} for name in ("w1", "w2", "faulty")),
    *(
        {"name": name, "resources": {"cpu": 4}, "labels": {"use": name}}
        for name in ("silent", "leaving", "wanted", "own")
    ),
]
DOCUMENTS = {
    "tenants/shop": {"quota": {"cpu": 0.5}, "weight": 2.5, "max_priority": 7},
    "policies/night": {"when": "request.tenant == 'night'", "gate": "site.ledger_load < 1", "open_after": "100ms"},
    "policies/cool": {"when": "request.tenant == 'hot'", "filter": "host.metrics.heat < 70", "priority": 3},
    # Neither of these is ever called: no request passes the test, and no replica may read the variable.
    "policies/ask": {"when": "request.tenant == 'nobody'", "url": "http://127.0.0.1/never", "on_error": "skip"},
    "probes/db": {"http": {"url": "http://127.0.0.1/never", "token": {"env": "NOT_ALLOWED"}}, "every": "1h"},
    "profiles/render": {"phases": [{"duration": LONG, "resources": {"cpu": 0.5}}, {"resources": {"cpu": 0.25}}]},
    "reservations/loan": {"where": "use=leaving", "start": "2120-01-01T00:00:00Z", "tenants": ["lab"], "reason": "é"},
}
RUN = {"asked": {"cpu": 1}, "samples": [{"at": 60, "used": {"cpu": 0.1}}]}
SMALL = {"resources": {"cpu": 0.25}}
TRUE = {**SMALL, "run": {"command": ["true"]}}
ON_WANTED = {"where": {"use": "wanted"}}
STEP = [{"duration": "1ms", "resources": {"cpu": 1}}, {"resources": {"cpu": 0.5}}]
LATER_REQUESTS = [
    {"id": "leased", **PLAIN, "ttl": LONG, "max_runtime": LONG, "duration": "1h"},
    {"id": "lapsed", **PLAIN, "max_runtime": "1ms"},
    {"id": "resized", **PLAIN},
    {"id": "moving", "resources": {"cpu": 0.25}, "shared": {"ip": 1}, "where": "plain"},
    {"id": "stranded", **SMALL, "where": {"use": "silent"}, "reschedule": True},
    {"id": "named", "profile": "render", "where": "plain"},
    {"id": "learned", "profile": "build", "book": "learned", "resources": {"cpu": 1}, "where": "plain"},
    {"id": "stepped", "phases": STEP, "where": "plain"},
    {"id": "batch", "count": 3, **TRUE, "where": {"host": "w1"}},
    {"id": "broken", **TRUE, "where": {"host": "w1"}},
    {"id": "db.service", **TRUE, "unit": {"conflicts": ["db*"]}, "wait": "forever", "where": {"host": "w2"}},
    {"id": "log.service", **TRUE, "unit": {"global": True}, "wait": "forever"},
    {"id": "evicted", "resources": {"cpu": 4}, **ON_WANTED, "preemptible": True, "priority": -9},
    {"id": "spot", "resources": {"cpu": 3}, **ON_WANTED, "preemptible": True, "priority": -5},
    {"id": "waiting", "resources": {"cpu": 4}, **ON_WANTED, "wait": "forever", "priority": -5},
    {"id": "gated", "tenant": "night", **PLAIN, "wait": LONG},
    {"id": "capped", "tenant": "shop", **PLAIN, "wait": "forever"},
    {"id": "deploy-0", **PLAIN, "array": "deploy", "after": ["batch"]},
    {"id": "alone", **SMALL, "where": {"use": "own"}, "exclusive": True},
]
DISPLACED = {"id": "displaced", **TRUE, "where": {"host": "faulty"}}
SENT = [*REQUESTS, DISPLACED, *LATER_REQUESTS]
NOT_PLACED = {
    "default/lapsed": "expired",
    "default/evicted": "preempted",
    "default/broken": "failed",
    **dict.fromkeys(("default/waiting", "night/gated", "shop/capped", "default/deploy-0"), "pending"),
}
COUNTS = {
    "hosts": 43,
    "requests": 29,
    "groups": 3,
    "pools": 2,
    "tenants": 1,
    "policies": 3,
    "probes": 1,
    "named_profiles": 1,
    "learned_profiles": 1,
    "reservations": 1,
}
IN_WORDS = (
    "43 hosts, 29 requests, 3 groups, 2 pools, 1 tenant, 3 policies, 1 probe, 1 named profile, 1 learned profile"
    " and 1 reservation"
)


async def put_pool(rig, name, body):
    await rig.any.pools.describe(parse_pool({"name": name, **body}))


def populate(ok):
    """Through `ok(method, path, body)`. With a tombstone of each kind, and a host that is shrunk below its use."""
    ok("POST", "/v1/hosts", {"hosts": HOSTS})
    for name, body in {**POOLS, "ended": POOLS["spare"]}.items():
        ok("PUT", f"/v1/pools/{name}", body)
    for body in (*REQUESTS, ENDED):
        ok("POST", "/v1/requests", body)
    ok("DELETE", "/v1/requests/ended")
    ok("DELETE", "/v1/pools/ended")
    ok("PUT", "/v1/hosts/shrunk", SHRUNK)
    ok("POST", "/v1/hosts/shrunk/cordon", {"reason": "the fan"})
    ok("POST", "/v1/hosts/numa/cordon", {"gpus": [3], "reason": "memory errors"})
    _add_what_the_coordinator_attends_to(ok)


def _add_what_the_coordinator_attends_to(ok):
    ok("POST", "/v1/hosts", {"hosts": LATER_HOSTS})
    for path, body in DOCUMENTS.items():
        ok("PUT", f"/v1/{path}", body)
    for run in "123":
        ok("POST", "/v1/profiles/build/usage", {"run": run, **RUN})
    ok("POST", "/v1/requests", DISPLACED)
    (job,) = ok("GET", "/v1/hosts/faulty/jobs")["jobs"]
    fault = {"tenant": "default", "request": "displaced", "attempt": "first", "state": "host_fault", "detail": "disk"}
    ok("PUT", f"/v1/hosts/faulty/jobs/{job['key']}", fault)
    for body in LATER_REQUESTS:
        ok("POST", "/v1/requests", body)
    ok("POST", "/v1/hosts/silent/cordon")
    ok("POST", "/v1/hosts/silent/heartbeat", {"grace": "1s"})
    ok("POST", "/v1/hosts/w1/heartbeat", {"grace": "1d"})
    ok("POST", "/v1/hosts/leaving/drain")
    ok("POST", "/v1/requests/leased/renew")
    ok("POST", "/v1/requests/resized/resize", {"resources": {"cpu": 0.125}})
    ok("POST", "/v1/requests/moving/move", {})
    endings = {("batch", 0): {"state": "succeeded", "exit_status": 0}, ("batch", 1): {"state": "running"}}
    endings["broken", 0] = {"state": "failed", "exit_status": 3}
    for job in ok("GET", "/v1/hosts/w1/jobs")["jobs"]:
        if ending := endings.get((job["request"], job["index"])):
            report = {"tenant": "default", "request": job["request"], "attempt": "first", **ending}
            ok("PUT", f"/v1/hosts/w1/jobs/{job['key']}", report)
    eventually(lambda: ok("GET", "/v1/hosts/silent")["state"] == "lost")
    eventually(lambda: ok("GET", "/v1/requests/lapsed")["state"] == "expired")
    eventually(lambda: ok("GET", "/v1/requests/stepped")["members"][0]["resources"] == {"cpu": 0.5})
    eventually(lambda: ok("GET", "/v1/requests/waiting").get("reserved") == ["wanted"])


async def stored(rig):
    """Every live record's body by path, straight from the store."""
    store = rig.any.context.store
    await store.sync()
    nodes = [each async for part in walk(store, KINDS) for each in part]
    return {path: codec.unpack(node.data) for path, node in nodes if node.data != TOMBSTONE}


async def differences(source):
    with closing(LedgerCopy()) as snapshot:
        await fill(snapshot, source)
        return [str(difference) for difference in audit(snapshot, checks=CHECKS)]


async def backup_bytes(source):
    with closing(LedgerCopy()) as snapshot:
        await fill(snapshot, source)
        write_backup(file := io.BytesIO(), snapshot, 1_800_000_000)
    return file.getvalue()


def opened(content):
    return read_backup(io.BytesIO(content))
