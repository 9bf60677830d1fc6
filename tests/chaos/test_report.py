import io
from html.parser import HTMLParser

from rich.console import Console

from chaos.checker import check
from chaos.history import SECOND, Fault, Finding, History, Operation, Ownership, Sample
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


def test_memory_that_keeps_growing_is_told_from_a_store_that_levels_off():
    samples = [Sample(n * 100 * SECOND, {"r1": n * 100 * 2**20}, min(n, 2) * 1000) for n in range(1, 7)]
    history, printed = History({}, [*samples, Fault("pause", "r1", 0, 600 * SECOND, True)]), io.StringIO()
    summarize(history, check(history), Console(file=printed, width=100))
    rows = [" ".join(line.split()) for line in printed.getvalue().splitlines()]
    assert "r1, MiB 100 200 300 400 500 600 growing, +20.0%" in rows
    assert "ZooKeeper's nodes 1,000 2,000 2,000 2,000 2,000 2,000 level, +0.0%" in rows
    assert Page(history).tags.count("polyline") == 2


def test_a_finding_makes_a_run_invalid(script):
    history = script.whole_run().history
    assert check(history).verdict == "valid"
    history.events.append(Finding(1, "logged-error", AWKWARD))
    assert check(history).verdict == "invalid" and AWKWARD in Page(history).text


def test_a_time_rounds_into_the_next_minute():
    assert [clock(59.96 * SECOND), clock(5 * SECOND, 0), clock(61.5 * SECOND, 3)] == ["1:00.0", "0:05", "1:01.500"]
