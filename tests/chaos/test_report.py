import io
from html.parser import HTMLParser

import pytest
from rich.console import Console

from chaos.checker import check, growth
from chaos.history import SECOND, Fault, Finding, History, Operation, Ownership, Phase, Sample
from chaos.report import summarize
from chaos.report.figures import Figures, clock
from chaos.report.page import render

AWKWARD = '<img src="x">[/red]\x1b[2J'


class Page(HTMLParser):
    def __init__(self, history):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(render(history, check(history)))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def awkward_history(script):
    script.place(script.request(AWKWARD), "h1")
    script.list()
    script.fault(kind=AWKWARD, detail=AWKWARD)
    script.events.append(Ownership(1, 1, AWKWARD, {AWKWARD: 4}))
    return History({"command": AWKWARD}, script.events)


def test_the_page_shows_the_proof_keeps_text_as_text_and_loads_nothing(script):
    page = Page(awkward_history(script))
    assert f"{AWKWARD} was placed, and is gone" in page.text
    assert f"POST /v1/requests {AWKWARD}" in page.text
    assert page.tags.count("svg") == 4
    assert not {"img", "script", "link"} & set(page.tags)
    assert not {"src", "href"} & page.attributes
    assert "url(" not in page.text


def test_the_summary_shows_the_proof_and_no_control_code(script):
    history, printed = awkward_history(script), io.StringIO()
    summarize(history, check(history), Console(file=printed))
    assert "Verdict: invalid (1 lost)" in printed.getvalue()
    assert "[/red]\\x1b[2J -> 201 uid u1 on h1" in printed.getvalue()
    assert "\x1b" not in printed.getvalue()


def test_an_empty_history_has_a_page():
    assert "This run proves nothing" in Page(History({})).text


def test_a_stall_runs_to_the_first_write_after_recovery():
    writes = [Operation("c", "r1", 0, at * SECOND, "DELETE", "/v1/requests/a", status=204) for at in (1, 11, 17, 40)]
    fault = Fault("pause", "r1", 10 * SECOND, 13 * SECOND, True, recovered=15 * SECOND)
    (kind,) = Figures(History({}, [*writes, fault])).fault_kinds()
    assert kind.cells == ("pause", "1", "1", "2.0 s", "2.0 s", "6.0 s")


def soak(script, memory, nodes, minutes=30):
    history = script.whole_run().history
    events = [each for each in history.events if not (isinstance(each, Phase) and each.name == "healed")]
    spans = enumerate(zip(memory, nodes, strict=True), 1)
    samples = [Sample(n * minutes * 10 * SECOND, {"r1": mib * 2**20, "r2": 1}, count) for n, (mib, count) in spans]
    return History({"scenario": "soak"}, events + samples)


LEVEL_MEMORY, LEVEL_NODES = (90, 95, 93, 95, 100, 102), (5000, 9000, 8000, 9000, 9500, 10_000)


@pytest.mark.parametrize(
    ("memory", "nodes", "growing"),
    [
        (LEVEL_MEMORY, LEVEL_NODES, []),
        ((90, 95, 93, 95, 110, 125), LEVEL_NODES, ["The largest replica's MiB does not level off: it grew by 13.6%"]),
        (LEVEL_MEMORY, range(5000, 23_000, 3000), ["ZooKeeper's node count does not level off: it grew by 42.9%"]),
    ],
)
def test_a_soak_fails_if_memory_or_the_store_keeps_growing(script, memory, nodes, growing):
    history, printed = soak(script, memory, nodes), io.StringIO()
    judgement = check(history)
    assert [each.summary.partition(",")[0] for each in judgement.violations] == growing
    summarize(history, judgement, Console(file=printed, width=80))
    (result,) = (line.split()[1:] for line in printed.getvalue().splitlines() if line.startswith("Result"))
    assert sorted(result) == ["growing"] * len(growing) + ["level"] * (2 - len(growing))
    assert Page(history).tags.count("polyline") == 3


def test_the_store_may_grow_with_the_rate_of_writes(script):
    history = soak(script, LEVEL_MEMORY, (5000, 9000, 8000, 9000, 15_000, 16_000))
    history.events = history.all(Sample)
    for minute, writes in (12, 10), (27, 10), (28, 10):
        assert list(growth.check(history))
        history.events += [
            Operation("c", "r1", 1, minute * 60 * SECOND, "DELETE", "/v1/requests/a", None, 204)
        ] * writes
    assert not list(growth.check(history))


def test_a_short_soak_says_that_growth_was_not_judged(script):
    history = soak(script, range(100, 700, 100), LEVEL_NODES, minutes=8)
    assert not check(history).violations and "not judged" in Page(history).text


def test_a_finding_makes_a_run_invalid(script):
    history = script.whole_run().history
    assert check(history).verdict == "valid"
    history.events.append(Finding(1, "logged-error", AWKWARD))
    assert check(history).verdict == "invalid" and AWKWARD in Page(history).text


def test_a_time_rounds_into_the_next_minute():
    assert [clock(59.96 * SECOND), clock(5 * SECOND, 0), clock(61.5 * SECOND, 3)] == ["1:00.0", "0:05", "1:01.500"]
