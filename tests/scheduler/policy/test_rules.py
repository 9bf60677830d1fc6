"""Rules are checked when they are set, and mean what they seem to."""

import pytest

from scheduler.model.errors import Invalid
from scheduler.model.requests import Member, RequestSpec
from scheduler.policy.compiling import check_rule, compile_rule
from scheduler.policy.rules import Failed

SIXTY = str(list(range(60)))


def site_answer(source, role="score", at=0.0, **site):
    rule = check_rule(source, role, role)
    return rule.answer(rule.site_inputs(site, at))


@pytest.mark.parametrize(
    ("source", "role", "line", "column", "words"),
    [
        ("host.metrics.load <", "filter", 1, 20, "Syntax error"),
        ("", "filter", 1, 1, "Syntax error"),
        ("true &&\n  host.metric.load < 1", "filter", 2, 14, "did you mean 'host.metrics'"),
        ("request.where == 1", "when", 1, 8, "`request` has the fields id, tenant"),
        ("site.a = 1", "gate", 1, 8, "compare with =="),
        ("site.a and site.b", "gate", 1, 8, "write && and ||"),
        ("host.free.memory > 4Gi", "filter", 1, 21, "plain numbers"),
        ("host.name.split('-') == []", "filter", 1, 16, "no function 'split'"),
        ("site.a % 2 == 0", "gate", 1, 8, "write int(x) % 2"),
        ("site.a / size(site) < 1", "gate", 1, 21, "convert with double()"),
        ("site.a * 2 + 1 > 3 && nope", "gate", 1, 23, "'nope' is unknown"),
        ("host.name == 'a'", "gate", 1, 5, "`gate` can read site, request, now"),
        ("site.open", "when", 1, 5, "`when` can read request"),
        ("host.name", "filter", 1, 1, "must give true or false"),
        ("host.metrics.load < 1", "score", 1, 1, "must give a number"),
        ("host.name.matches('(')", "filter", 1, 19, "regular expression"),
        ("now.getHours('Mars/Olympus') < 3", "gate", 1, 14, "Mars/Olympus"),
        ("now < timestamp('tomorrow')", "gate", 1, 17, "tomorrow"),
        (f"{SIXTY}.all(a, {SIXTY}.all(b, a != b))", "gate", 1, 235, "steps; the limit is 2000"),
        ("['a'].map(x, x + x).map(x, x + x).map(x, x + x) == []", "gate", 1, 10, "nested or chained"),
        ("(" * 100 + "true" + ")" * 100, "gate", 1, 1, "limit"),
        ("true" + " " * 2000, "gate", 1, 2001, "longer than the limit"),
        ("'\ud800' == ''", "gate", 1, 2, "not a character"),
    ],
)
def test_a_broken_rule_is_refused_with_its_position(source, role, line, column, words):
    with pytest.raises(Invalid) as refusal:
        check_rule(source, role, role)
    assert refusal.value.detail.startswith(f"{role}: line {line}, column {column}: ")
    assert words in refusal.value.detail
    assert refusal.value.facts == {"line": line, "column": column}


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("site.a * 2", 1.0),
        ("1 - site.a", 0.5),
        ("-2 * site['a'] + 10 / 4", 1.5),
        ("site.a * 4 > 1 ? 7 : 8", 7),
        ("(site.a < 1 ? 1 : 0) + site.a", 1.5),
        ("'é' == 'é' && site.a < 7 / 10 ? site.a * 2 : 0", 1.0),
        ("size(site) + 1", 2),
        ("7 / 2", 3),
        ("site.a in [0.5, 1] && site.a * 2 == 1 && size(site) > site.a ? 1 : 0", 1),
        ("int(site.a * 10) % 3", 2),
        ("[1, 2].exists_one(x, x + 1 == 2) ? 1 : 0", 1),
    ],
)
def test_whole_numbers_mix_with_readings(source, expected):
    assert site_answer(source, a=0.5) == expected


def test_a_request_is_read_as_it_was_written():
    members = Member({"cpu": 2000}, "db", 2, shared={"ip": 1000}), Member({"cpu": 500, "memory": 2**30}, "web", 4)
    rule = check_rule(
        "request.resources == {'cpu': 2, 'memory': 1073741824} && request.total.cpu == 6 && request.total.ip == 2"
        "&& request.count == 6 && request.members[0].shared.ip == 1 && request.duration > 1e18",
        "when",
        "when",
    )
    assert rule.answer(rule.request_inputs(RequestSpec("x", members))) is True
    assert rule.answer(rule.request_inputs(RequestSpec("x", members, max_runtime=60))) is False


def test_a_missing_reading_is_named():
    assert site_answer("site.queries < 100", "gate") == Failed("queries is missing")
    assert site_answer("!has(site.queries) || site.queries < 100", "gate") is True


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("A.team != 'ops' && A['a]b'] != 'ops' && A[request.tenant] != 1 && A.deep.er != 1", True),
        ("A.team == null && A.deep['er'] == null && request.resources.gpu == null", True),
        ("A.online == true || A.team in ['ops'] || 'x' in A.tags || A.tags.exists(tag, tag == 'x')", False),
        ("A.urgent", False),
        ("A.list[A.list[0]].x == 'é' && type(timestamp(0)) == google.protobuf.Timestamp", True),
        ("!A.urgent && !A.team.startsWith('ops') && !(A.cost * 2 <= 100) && size(A.tags) == 0", True),
        ("A.cost > 100 || A.cost < 100 || request.resources.gpu > 0", False),
        ("has(A.team) || has(A.deep.er) || 'team' in A || A.team != null", False),
        ("request.total.gpu == 0 && request.members.all(m, m.resources.gpu < 1 && m.resources.cpu == 1)", True),
        ("size(A) == 2 && A.size == 3 && A.list[1] . // why\n x == 'é' && A . other == null", True),
        ("request.count in [1, 2] && size(A) > request.count && (A.urgent ? 1 : request.count) == 1", True),
    ],
)
def test_what_a_request_lacks_is_null(source, expected):
    rule = check_rule(source.replace("A", "request.annotations"), "when", "when")
    spec = RequestSpec("x", (Member({"cpu": 1000}),), annotations='{"size": 3, "list": [1, {"x": "é"}]}'.encode())
    assert rule.answer(rule.request_inputs(spec)) is expected


def test_a_missing_label_is_null_but_a_missing_reading_opens_nothing():
    rule = check_rule("host.labels.rack != 'r1' && host.labels.row == null && host.free.gpu < 1", "filter", "filter")
    assert rule.answer({"host.labels": {}, "host.free": {}}) is True
    assert site_answer("site.state != 'down'", "gate") == Failed("state is missing")
    assert check_rule("host.metrics['up'] != false", "filter", "filter").answer({"host.metrics": {}}) is not True


@pytest.mark.parametrize(
    "source",
    [
        "host.labels.rack != 'r1' || now + request.duration <= timestamp('2031-01-05T02:00:00Z')",
        "now < request.annotations.deadline",
        "site.since.getHours() < 3",
        "request.duration < duration('1h')",
        "host.labels.gen > 3",
        "host.free.memory > '4Gi'",
        "request.count in [1, 2] && request.priority == 'high'",
        "host.instances.startsWith('1')",
        "host.free.cpu.max > 1",
        "host.free.cpu / size(host.images) > size(host.labels)",
        "1 in host.images",
        "host.instances && true",
        "host.free.cpu",
    ],
)
def test_a_type_error_is_refused(source):
    with pytest.raises(Invalid, match="filter: line 1"):
        check_rule(source, "filter", "filter")


def test_the_advice_for_a_time_works():
    rule = check_rule("now + duration(string(int(request.duration)) + 's') < timestamp(100)", "gate", "gate")
    assert rule.answer({"now": 10, "request.duration": 60.0}) is True


def test_a_stored_rule_with_a_type_error_still_runs():
    assert compile_rule("true || now + request.duration > now", "gate").answer({}) is True


def test_now_knows_time_zones():
    assert site_answer("now.getHours('Asia/Tokyo')", at=3600.5) == 10


def test_a_rule_is_evaluated_again_only_when_what_it_reads_changes():
    rule = check_rule("site.watched < 5 && now > timestamp(0)", "gate", "gate")
    for other in range(50):
        assert rule.answer(rule.site_inputs({"watched": 1.0, "other": other}, 10 + other / 100)) is True
    assert rule.evaluations == 1
    assert rule.answer(rule.site_inputs({"watched": 9.0}, 10)) is False


def test_a_rule_that_takes_a_whole_map_gets_every_key():
    assert site_answer("site.a > 0 && site.all(name, site[name] < 5)", "gate", a=1.0, b=9.0) is False


def test_a_loop_over_a_long_list_is_cut_short():
    rule = check_rule("request.annotations.ids.all(id, id >= 0)", "when", "when")
    answer = rule.answer({"request.annotations": {"ids": [1.0] * 20_000}})
    assert isinstance(answer, Failed) and "budget" in answer.cause
