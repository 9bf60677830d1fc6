import pytest

from scheduler.model.errors import Invalid
from scheduler.model.hosts import Host, HostRecord, HostSpec, Usage
from scheduler.model.selectors import parse_selector, selector_form, value_text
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
