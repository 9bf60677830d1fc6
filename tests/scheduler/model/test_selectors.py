import operator
from fractions import Fraction
from random import Random

import pytest
from msgspec import msgpack

from scheduler.model.errors import Invalid, TooLarge
from scheduler.model.hosts import Host, HostRecord, HostSpec, Usage
from scheduler.model.selectors import Selector, parse_selector, selector_form, value_text
from scheduler.placement.table import HostTable

LABELS = {"a": {"zone": "x", "spot": "", "gen": "3"}, "b": {"zone": "y", "gen": "12"}, "c": {"gen": "old"}}


@pytest.mark.parametrize(
    ("where", "names"),
    [
        ({"zone": "x"}, "a"),
        ({"zone": ["y", "x"]}, "ab"),
        ({"host": "c"}, "c"),
        ({"nobody": "has"}, ""),
        ("zone in (x, y), !spot", "b"),
        ("zone notin (x)", "bc"),
        ("zone!=y", "ac"),
        ("zone == y", "b"),
        ("spot=", "a"),
        ("zone", "ab"),
        ("!nobody", "abc"),
        ("gen>3", "b"),
        ("gen<12,gen>0", "a"),
        (" ", "abc"),
        ("gen>=3", "ab"),
        ("gen<=2.5 or gen=old", "c"),
        ("zone=x, !spot or gen=12", "b"),
        ("zone=x, (!spot or gen=12)", ""),
        ("spot= or !zone", "ac"),
        ("(zone=y)OR(spot)", "ab"),
        ("zone=or or or or gen=3", "a"),
    ],
)
def test_one_host_and_whole_columns_agree(where, names):
    selector, table = parse_selector(where, "where"), HostTable()
    for name, labels in LABELS.items():
        table.put(Host(HostRecord(HostSpec(name, {}, labels=labels), 0), Usage(), 0))
    assert "".join(name for name, host in table.hosts.items() if host.spec.matches(selector)) == names
    assert "".join(name for name, row in table.row_of.items() if table.labels.matching(selector)[row]) == names
    assert parse_selector(selector_form(selector), "where") == selector


@pytest.mark.parametrize("value", ["H100 SXM", "a, (b) != c", '"', '19" rack', "'tis", "C:\\a b\\", " ", "", "it's"])
def test_any_value_can_be_written_in_text(value):
    assert parse_selector(f"k={value_text(value)}", "w") == parse_selector({"k": value}, "w")
    selector = parse_selector(f"k notin ( {value_text(value)} ,x), !spot", "w")
    assert set(selector[0].values) == {value, "x"}
    assert parse_selector(selector_form(selector), "w") == selector


def test_either_kind_of_quotes_will_do():
    assert parse_selector("""a='x y', b in ("1,2", '3')""", "w") == parse_selector({"a": "x y", "b": ["1,2", "3"]}, "w")


def test_two_spellings_are_one_selector():
    assert parse_selector("b=1, a in (y,x)", "w") == parse_selector({"a": ["x", "y", "x"], "b": "1"}, "w")


@pytest.mark.parametrize(
    "where",
    ["zone in (a", "zone in ()", "a b", "a,", "=x", "a>x", "!a=b", "a in (b c)", "a=b c", 'a="b', 'a="b"c', {"a": []}],
)
def test_a_malformed_selector_names_its_field(where):
    with pytest.raises(Invalid, match=r"^members\[0\].where: "):
        parse_selector(where, "members[0].where")


@pytest.mark.parametrize(
    ("where", "character"),
    [("a=1 or", 5), ("a=1 and b", 5), ("(a, b", 6), ("a) or b", 2), ("a, ()", 5), ("a or ghz>= fast", 12),
     ("resource:memory>=64", 18), ("(" * 9 + "a" + ")" * 9, 10), ("(a) b", 5)],
)  # fmt: skip
def test_a_malformed_selector_gives_its_position(where, character):
    with pytest.raises(Invalid, match=f"at character {character},"):
        parse_selector(where, "where")


def test_the_terms_of_all_branches_count_towards_the_limit():
    with pytest.raises(TooLarge):
        parse_selector(" or ".join(f"a={n}" for n in range(257)), "where")


def test_a_selector_stored_without_branches_is_read():
    stored = msgpack.encode([["gen", ">", ["3"]], ["zone", "in", ["a"]]])
    assert msgpack.decode(stored, type=Selector) == parse_selector("zone=a, gen>3", "where")


def test_a_label_goes_before_the_resource_of_its_name():
    table = HostTable()
    for name, labels in (("labelled", {"resource:cpu": "few"}), ("plain", {})):
        table.put(Host(HostRecord(HostSpec(name, {"cpu": 8000}, labels=labels), 0), Usage(), 0))
    assert taken(table, parse_selector("resource:cpu=few", "where")) == {"labelled"}
    assert taken(table, parse_selector("resource:cpu=8", "where")) == {"plain"}


AMOUNTS = {"0": 0, "-1": -1, "2": 2, "2.5": Fraction(5, 2), "2500m": Fraction(5, 2), "8": 8, "1T": 10**12, "1Ti": 2**40}
SIGNS = {">": operator.gt, ">=": operator.ge, "<": operator.lt, "<=": operator.le, "=": operator.eq, "!=": operator.ne}
VALUES = {
    "n": [*AMOUNTS, "old", ""],
    "or": ["or", "in", ""],
    "ringyard/platform": ["a", "b"],
    "ringyard/taints": ["none", "a"],
    "host": ["h1", "h2", "h3"],
}
RESOURCES = {"cpu": ["0", "2", "2.5", "2500m", "8"], "disk": ["0", "1T", "1Ti"]}


def taken(table, selector):
    by_columns = {name for name, row in table.row_of.items() if table.labels.taking(selector)[row]}
    assert by_columns == {name for name, host in table.hosts.items() if host.spec.takes(selector)}
    return by_columns


def random_term(random):
    """Its text, its test of a host's labels and amounts, and the taints that it asks for."""
    sign = random.choice([*SIGNS, "=", "has", "lacks"])
    if random.random() < 0.25:
        name = random.choice(list(RESOURCES))
        value = random.choice(RESOURCES[name])
        text = {"has": f"resource:{name}", "lacks": f"!resource:{name}"}.get(sign, f"resource:{name}{sign}{value}")
        compare, bound = (
            SIGNS.get(sign, operator.gt if sign == "has" else operator.eq),
            AMOUNTS[value] * (sign in SIGNS),
        )
        return text, lambda _, amounts: compare(amounts.get(name, 0), bound), set()
    if sign[0] in "<>":
        bound = random.choice(list(AMOUNTS))
        passing = [label for label, amount in AMOUNTS.items() if SIGNS[sign](amount, AMOUNTS[bound])]
        return f"n {sign} {bound}", lambda labels, _: labels.get("n") in passing, set()
    key = random.choice(list(VALUES))
    value = random.choice(VALUES[key])
    if sign in SIGNS:
        asks = set() if sign == "!=" else set(VALUES) if key == "host" else {key}
        return f"{key}{sign}'{value}'", lambda labels, _: SIGNS[sign](labels.get(key), value), asks
    has = sign == "has"
    return key if has else f"!{key}", lambda labels, _: (key in labels) == has, {key} if has else set()


def random_selector(random, depth):
    """Its text, and the plain lists of terms of which one must hold."""
    texts, alternatives = [], []
    for _ in range(random.randint(1, 3)):
        parts, products = [], [[]]
        for _ in range(random.randint(1, 2)):
            if depth and random.random() < 0.35:
                text, inner = random_selector(random, depth - 1)
                parts.append(f"({text})")
            else:
                inner = [[term := random_term(random)]]
                parts.append(term[0])
            products = [left + right for left in products for right in inner]
        texts.append(", ".join(parts))
        alternatives += products
    return " or ".join(texts), alternatives


@pytest.mark.parametrize("seed", range(4))
def test_selectors_and_taints_agree_with_a_plain_model(seed):
    random, table, model = Random(seed), HostTable(), {}

    def admits(terms, labels, amounts):
        taints = {key for key, value in labels.items() if key.startswith("ringyard/") and value != "none"}
        asked = set().union(*(asks for _, _, asks in terms))
        return taints <= asked and all(test(labels, amounts) for _, test, _ in terms)

    for _ in range(150):
        name = f"h{random.randrange(90)}"
        labels = {key: random.choice(VALUES[key]) for key in VALUES if key != "host" and random.random() < 0.5}
        amounts = {key: AMOUNTS[random.choice(RESOURCES[key])] for key in RESOURCES if random.random() < 0.8}
        units = {key: int(amount * (1000 if key == "cpu" else 1)) for key, amount in amounts.items()}
        spec = HostSpec(name, units, reserved=units, labels=labels)
        table.put(Host(HostRecord(spec, 0), Usage(), 0))
        model[name] = labels | {"host": name}, amounts

        text, alternatives = random_selector(random, 2)
        selector = parse_selector(text, "where")
        expected = {name for name, host in model.items() if any(admits(terms, *host) for terms in alternatives)}
        assert taken(table, selector) == expected, text
        assert parse_selector(selector_form(selector), "where") == selector, text
        assert msgpack.decode(msgpack.encode(selector), type=Selector) == selector
