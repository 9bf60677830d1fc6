"""The report as one HTML page that loads nothing and runs no script."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from importlib.resources import files

from chaos.checker import Judgement, Kind, Verdict, Violation
from chaos.history import SECOND, History, Operation
from chaos.report import figures as words
from chaos.report.figures import Figures, Outcome, clock, shown_seconds
from chaos.report.markup import Content, Markup, element
from chaos.report.timeline import Timeline

_VIOLATIONS_SHOWN = 20
_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">"
)
_HEADLINES = {
    Verdict.VALID: "Every promise held",
    Verdict.INVALID: "A promise was broken",
    Verdict.UNKNOWN: "This run proves nothing",
}
_CHECKS = {
    Kind.OVERBOOKED: "No host, device, cell or pool past its capacity",
    Kind.LOST: "No placement lost",
    Kind.DOUBLED: "No request placed twice",
    Kind.PARTIAL: "No request placed in part",
    Kind.RESURRECTED: "No released request back again",
    Kind.BROKEN_CONSTRAINT: "No hard constraint broken",
    Kind.STALE_READ: "No stale read",
    Kind.FALSE_REFUSAL: "No refusal of what fitted",
    Kind.LEAK: "No capacity leaked",
    Kind.NO_PROGRESS: "Progress after healing",
    Kind.UNEXPECTED_REPLY: "No unexpected reply",
}


def render(history: History, judgement: Judgement) -> str:
    figures, shown = Figures(history), judgement.violations[:_VIOLATIONS_SHOWN]
    style = Markup(files(__package__).joinpath("style.css").read_text(encoding="utf-8"))
    head = element("head", _HEAD, element("title", f"Ringyard chaos: {judgement.verdict}"), element("style", style))
    more = len(judgement.violations) - len(shown)
    content = [
        _banner(history, judgement),
        _tiles(figures),
        _section("Violations", map(_violation, shown), _note(f"And {more:,} later ones.") if more else "")
        if shown
        else "",
        _section("Timeline", _charts(Timeline(history, figures, shown))),
        _section("Recovery", _recovery(figures)),
        _section("Checks", _checks(judgement)),
    ]
    return "<!doctype html>\n" + element("html", head, element("body", element("main", content)), lang="en")


def _banner(history: History, judgement: Judgement) -> Markup:
    settings = history.settings
    command = settings.get("command") or " ".join(f"{name}={value}" for name, value in settings.items())
    return element(
        "header",
        element("p", "Ringyard chaos report", class_="brand"),
        element("h1", element("span", judgement.verdict, class_="verdict"), _HEADLINES[judgement.verdict]),
        element("ul", (element("li", doubt) for doubt in judgement.doubts)) if judgement.doubts else "",
        element("code", str(command)),
        class_=judgement.verdict,
    )


def _tiles(figures: Figures) -> Markup:
    median = f"{words.percentile(figures.latencies, 0.5):,.0f} ms" if figures.latencies else "-"
    tiles = {
        "duration": clock(figures.end, 0),
        "faults took effect": f"{sum(fault.took_effect for fault in figures.faults):,}",
        "calls": f"{len(figures.operations):,}",
        **{each.value: f"{figures.outcomes[each]:,}" for each in (Outcome.PLACED, Outcome.REFUSED, Outcome.IN_DOUBT)},
        "median latency": median,
    }
    return element("div", (element("p", element("b", value), name) for name, value in tiles.items()), class_="tiles")


def _violation(violation: Violation) -> Markup:
    def row(each: Operation) -> list[Content]:
        whole = json.dumps({"sent": each.body, "reply": each.reply}, indent=1, ensure_ascii=False)
        answer = element("details", element("summary", words.answer_of(each)), element("pre", whole))
        return [
            clock(each.invoked, 3),
            clock(each.completed, 3),
            each.client,
            each.replica,
            words.call_of(each),
            answer,
        ]

    title = element("h3", element("span", violation.kind, class_="kind"), violation.summary)
    table = _table(("Sent", "Ended", "Client", "Replica", "Call", "Reply"), map(row, violation.proof), "proof")
    return element("article", title, table)


def _charts(timeline: Timeline) -> Iterator[Markup]:
    for title, chart, legend in (
        ("Faults", timeline.faults(), {"fault": "in force", "recovery": "recovering", "miss": "no effect"}),
        ("Throughput", timeline.throughput(), {each.name.lower(): each.value for each in Outcome}),
        ("Latency", timeline.latency(), {"median": "median", "tail": "99th percentile"}),
        ("Hosts owned", timeline.ownership(), {"shard": "shard", "coordinator": "shard and coordinator"}),
    ):
        keys = (element("span", element("i", class_=style), text) for style, text in legend.items())
        yield element("figure", element("figcaption", element("b", title), keys), element("div", chart, class_="wide"))


def _recovery(figures: Figures) -> Iterator[Markup]:
    yield _note(
        "Recovery runs from the end of a fault, and of any that struck with it, until every replica "
        "is ready in one ring. "
        "A stall is the longest time, during a fault and its recovery, in which nothing was placed or released."
    )
    yield _table(words.FAULT_COLUMNS, (kind.cells for kind in figures.fault_kinds()), "numbers")
    rows = (
        (
            clock(fault.started),
            fault.kind,
            words.subject_of(fault),
            shown_seconds((fault.ended - fault.started) / SECOND) if fault.took_effect else "no effect",
            shown_seconds(words.recovery_seconds(fault)),
            shown_seconds(figures.stall_seconds(fault)),
        )
        for fault in figures.faults
    )
    table = _table(("At", "Fault", "Target", "Lasted", "Recovery", "Stall"), rows)
    yield element("details", element("summary", "Each fault"), table, class_="all")


def _checks(judgement: Judgement) -> Markup:
    found = Counter(violation.kind for violation in judgement.violations)
    clean = "open" if judgement.doubts else "passed"
    items = (
        element("li", f"{text}: {found[kind]:,} found", class_="failed")
        if found[kind]
        else element("li", text, class_=clean)
        for kind, text in _CHECKS.items()
    )
    return element("ul", items, class_="checks")


def _section(title: str, *content: Content) -> Markup:
    return element("section", element("h2", title), content)


def _note(text: str) -> Markup:
    return element("p", text, class_="note")


def _table(titles: Sequence[str], rows: Iterable[Iterable[Content]], style: str = "") -> Markup:
    head = element("tr", (element("th", title) for title in titles))
    body = (element("tr", (element("td", cell) for cell in row)) for row in rows)
    return element("div", element("table", element("thead", head), element("tbody", body), class_=style), class_="wide")
