"""Bad input gets a problem document that names the cause, and changes nothing."""

import json
from decimal import Decimal

import pytest

from scheduler.model import limits
from tests.support.cluster import host

CPU = {"resources": {"cpu": 1}}


def nested(depth):
    return b'{"resources": {}, "annotations": ' + b'{"a":' * (depth - 1) + b"1" + b"}" * depth


BAD_REQUESTS = [
    (b"", "it is empty"),
    (b"{", "not valid JSON"),
    (b"\xff\xfe{}", "not valid JSON"),
    (b'{"resources": {"cpu": 1}, "id": "\xff"}', "not valid JSON"),
    (b'{"resources": {"cpu": NaN}}', "not valid JSON"),
    (b'{"resources": {"cpu": 1e99999999999999999999}}', "out of range"),
    (b"[]", "expected `object`"),
    (nested(65), "nested more than 64"),
    (nested(30_000), "nested more than 64"),
    (nested(500_000), "nested more than 64"),
    (b"[" * 2**20, "nested more than 64"),
    ({}, "resources: this field is required"),
    ({**CPU, "wher": {}}, "did you mean 'where'"),
    ({**CPU, "id": "a/b"}, "id: "),
    ({**CPU, "id": "x\n"}, "id: "),
    ({**CPU, "tenant": ""}, "tenant: "),
    ({**CPU, "count": 0}, "count: "),
    ({**CPU, "count": 1.5}, "count: "),
    ({**CPU, "strategy": "best"}, "strategy: "),
    ({**CPU, "where": {"zone": 1}}, "where.zone: a label's value is text"),
    ({**CPU, "prefer": {"zone": ["a", None]}}, "prefer.zone: a label's value is text"),
    ({**CPU, "count": True}, "count: "),
    ({**CPU, "cells": 1.5}, "cells: 1.5 is not a whole number"),
    ({**CPU, "constraints": [{"type": "apart", "by": "host", "max": 1.5}]}, "constraints[0].max: "),
    ({"resources": {"memory": "512m"}}, "resources.memory: "),
    ({"resources": {"": 1}}, "resources: "),
    ({"members": []}, "members: "),
    ({**CPU, "members": [{"name": "a", **CPU}]}, "resources: with `members`"),
    ({"members": [{"name": "a", **CPU}, {"name": "a", **CPU}]}, "members[1].name: "),
    ({"members": [CPU]}, "members[0].name: this field is required"),
    ({"members": [{"name": "a", "resources": {"cpu": "x"}}]}, "members[0].resources.cpu: "),
]

BAD_HOSTS = [
    (CPU, "hosts[1].name: "),
    ({"name": "h"}, "hosts[1].resources: "),
    (host("good"), "listed twice"),
    (host("h", gpu=0.5), "whole devices"),
    (host("h", gpu_memory="8Gi"), "hosts[1].resources.gpu_memory: "),
    (host("h", labels={"rack": 7}), "hosts[1].labels.rack: a label's value is text"),
    (host("h", labels={"host": "other"}), "hosts[1].labels.host: "),
    (host("h", labels={"rack": "a\x1b[2J"}), "control character"),
    ({**host("h"), "reserved": {"cpu": 9}}, "hosts[1].reserved.cpu: "),
    ({**host("h"), "reserved": {"cpus": 1}}, "no resource 'cpus'"),
    ({**host("h"), "overcommit": {"cpu": 0}}, "hosts[1].overcommit.cpu: "),
    ({**host("h", 2**53), "overcommit": {"cpu": 2}}, "above the limit"),
]


def assert_problem(reply, status, code, cause):
    assert (reply.status, reply.outcome, reply.body["status"]) == (status, code, status), reply
    assert reply.headers.get_content_type() == "application/problem+json"
    assert cause in reply.body["detail"]


def test_a_bad_request_is_refused(cluster):
    cluster.add(host("h1"))
    for body, cause in BAD_REQUESTS:
        assert_problem(cluster.call("POST", "/v1/requests", body), 400, "invalid", cause)
    assert cluster.items("requests") == []


def test_one_bad_host_refuses_all(cluster):
    for body, cause in BAD_HOSTS:
        assert_problem(cluster.call("POST", "/v1/hosts", {"hosts": [host("good"), body]}), 400, "invalid", cause)
    assert cluster.items("hosts") == []


@pytest.mark.parametrize(
    ("method", "path", "status", "code", "cause"),
    [
        ("POST", "/v1/requests?dryrun=true", 400, "invalid", "did you mean 'dry_run'"),
        ("POST", "/v1/requests?dry_run=maybe", 400, "invalid", "dry_run: "),
        ("GET", "/v1/requests?limit=1001", 400, "invalid", "limit: "),
        ("GET", "/v1/requests?state=happy", 400, "invalid", "state: "),
        ("GET", "/v1/hosts?cursor=%C3%A9", 400, "invalid", "cursor: "),
        ("GET", "/v1/hosts/..%2F..%2Fring", 400, "invalid", "name: "),
        ("GET", "/v1/hosts/absent", 404, "not_found", "no host absent"),
        ("POST", "/v1/hosts/absent/cordon", 404, "not_found", "no host absent"),
        ("GET", "/v1/nothing", 404, "not_found", "no route"),
        ("PATCH", "/v1/hosts", 405, "invalid", "takes GET, POST"),
        ("GET", "/v1/hosts/a%20b/identity", 400, "invalid", "name"),
    ],
)
def test_a_bad_path_or_query_is_refused(cluster, method, path, status, code, cause):
    assert_problem(cluster.call(method, path, CPU if path.startswith("/v1/requests") else {}), status, code, cause)


def test_past_a_limit_the_refusal_names_it(cluster):
    for path, body, limit in [
        ("/v1/requests", {**CPU, "count": 10**30}, limits.INSTANCES),
        ("/v1/requests", {"members": [{"name": f"m{n}", **CPU} for n in range(501)]}, limits.MEMBERS),
        ("/v1/requests", {**CPU, "annotations": {"a": "x" * 2**14}}, limits.ANNOTATION_BYTES),
        ("/v1/requests", b" " * 2**19, limits.REQUEST_BYTES),
        ("/v1/requests", {**CPU, "where": {"host": [f"h{n}" for n in range(2**15)]}}, limits.REQUEST_BYTES),
        ("/v1/batch", {"requests": [CPU] * 1001}, limits.REQUESTS_IN_BATCH),
        ("/v1/hosts", {"hosts": [{}] * 5001}, limits.HOSTS_IN_CALL),
        ("/v1/hosts", b" " * 2**26, limits.BODY_BYTES),
    ]:
        assert_problem(cluster.call("POST", path, body), 413, "too_large", str(limit))


def test_what_is_just_within_the_rules_is_taken(cluster):
    cluster.add(host("h1"))
    for body in (nested(64), b"\xef\xbb\xbf" + json.dumps(CPU).encode(), json.dumps(CPU, indent=2**18).encode()):
        assert cluster.call("POST", "/v1/requests", body).status == 201


def test_the_same_content_is_recognised_however_it_is_spelled(cluster):
    cluster.add(host("h1", memory="8Gi", labels={"zone": "a"}))
    first = b'{"id":"x","resources":{"cpu":0.5,"memory":"1Gi"},"where":{"zone":"a"},"annotations":{"a":1.50,"b":2}}'
    member = {"name": "main", "count": 1.0, "resources": {"memory": 2**30, "cpu": "500m", "gpu": 0}, "where": "zone=a"}
    again = {
        "id": "x",
        "tenant": "default",
        "members": [member],
        "strategy": "pack",
        "annotations": {"b": 2.0, "a": 1.5},
    }
    placed, repeated = cluster.call("POST", "/v1/requests", first), cluster.call("POST", "/v1/requests", again)
    assert (placed.status, repeated.status, repeated.body) == (201, 200, placed.body)
    assert placed.body["annotations"] == {"a": Decimal("1.5"), "b": 2}
    assert cluster.call("POST", "/v1/requests", {**again, "annotations": {}}).outcome == "id_conflict"
