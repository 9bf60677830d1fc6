"""The report as one HTML page, with its charts.

It loads nothing and runs no script, and any plain string in it stays text.
"""

import itertools
import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from importlib.resources import files

from chaos.checker import Judgement, Verdict, Violation, ViolationKind, growth
from chaos.history import SECOND, History, Operation, Ownership, Sample
from chaos.report import figures as words
from chaos.report.figures import Figures, Outcome, Series, clock, milliseconds, outcome_of, percentile, shown_seconds


class Markup(str):
    __slots__ = ()


Content = str | Iterable["Content"]


def element(tag: str, *content: Content, **attributes: object) -> Markup:
    """In an attribute's name, a trailing underscore is dropped and the others become hyphens."""
    written = "".join(itertools.starmap(_attribute, attributes.items()))
    return Markup(f"<{tag}{written}>{_joined(content)}</{tag}>")


def _attribute(name: str, value: object) -> str:
    name = name.rstrip("_").replace("_", "-")
    text = f"{value:.1f}" if isinstance(value, float) else str(value)
    return f' {name}="{escape(text)}"'


def _joined(content: Content) -> str:
    if isinstance(content, str):
        return content if isinstance(content, Markup) else escape(content)
    return "".join(map(_joined, content))


_WIDTH, _LEFT, _RIGHT = 1100, 124, 16
_TOP, _AXIS, _PLOT, _LANE = 8, 22, 130, 20
_MOST_BARS, _MOST_TICKS = 180, 12
_LATENCY_DECADES = ("1 ms", "10 ms", "100 ms", "1 s", "10 s")
_SERIES = ("median", "placed", "tail", "refused", "in_doubt", "other")
"""Styles that are borrowed for their colours."""


class Charts:
    """Charts over one time axis: faults, throughput, latency, ownership, memory and the store's size."""

    def __init__(self, history: History, figures: Figures, violations: Sequence[Violation]) -> None:
        self._ownership = history.all(Ownership)
        self._figures = figures
        self._violations = violations
        self._step = _round_up(figures.end / _MOST_BARS, SECOND // 4)
        self._buckets: dict[int, list[Operation]] = {}
        for operation in figures.operations:
            self._buckets.setdefault(operation.completed // self._step * self._step, []).append(operation)

    def faults(self) -> Markup:
        kinds = sorted({fault.kind for fault in self._figures.faults})
        marks: list[Content] = [_label(kind, _lane(row) + _LANE / 2) for row, kind in enumerate(kinds)]
        for fault in self._figures.faults:
            top = _lane(kinds.index(fault.kind)) + 3
            about = f"{clock(fault.started)} {fault.kind}: {fault.target} {fault.detail}"
            if fault.recovered:
                marks.append(self._bar(fault.healed or fault.ended, fault.recovered, top, _LANE - 6, "recovery", about))
            marks.append(
                self._bar(fault.started, fault.ended, top, _LANE - 6, "fault" if fault.took_effect else "miss", about)
            )
        return self._chart("Faults over time", max(1, len(kinds)) * _LANE, marks)

    def throughput(self) -> Markup:
        per_second = SECOND / self._step
        ceiling = _round_up(max(map(len, self._buckets.values()), default=1) * per_second / 4, 1) * 4
        marks: list[Content] = [_level(f"{ceiling * part // 4}/s", _height(part / 4)) for part in range(5)]
        for start, operations in self._buckets.items():
            counts, below = Counter(map(outcome_of, operations)), 0.0
            for outcome in filter(counts.__contains__, Outcome):
                share = counts[outcome] * per_second / ceiling
                below += share
                about = f"{clock(start)}: {counts[outcome]} {outcome}"
                end = min(start + 0.85 * self._step, self._figures.end)
                marks.append(self._bar(start, end, _height(below), share * _PLOT, outcome.name.lower(), about))
        return self._chart("Calls a second, by outcome", _PLOT, marks)

    def latency(self) -> Markup:
        decades = len(_LATENCY_DECADES) - 1
        marks: list[Content] = [_level(name, _height(n / decades)) for n, name in enumerate(_LATENCY_DECADES)]
        for style, share in ("tail", 0.99), ("median", 0.5):
            strokes, previous = [], None
            for start, operations in sorted(self._buckets.items()):
                if answered := [milliseconds(each) for each in operations if not each.in_doubt]:
                    level = min(1.0, math.log10(max(1.0, percentile(answered, share))) / decades)
                    pen = "L" if previous == start - self._step else "M"  # A gap in the answers stays a gap.
                    strokes.append(
                        f"{pen}{self._x(min(start + self._step / 2, self._figures.end)):.1f} {_height(level):.1f}h0"
                    )
                    previous = start
            marks.append(element("path", d="".join(strokes), class_=f"line {style}"))
        return self._chart("Latency of answered calls", _PLOT, marks)

    def ownership(self) -> Markup:
        names = sorted({name for each in self._ownership for name in each.hosts})
        most = max([1, *(count for each in self._ownership for count in each.hosts.values())])
        lane = 1.6 * _LANE
        marks: list[Content] = [_label(name, _TOP + (row + 0.5) * lane) for row, name in enumerate(names)]
        ends = [*(each.at for each in self._ownership[1:]), self._figures.end]
        for each, end in zip(self._ownership, ends, strict=False):
            for name, count in each.hosts.items():
                height = 2 + (lane - 8) * count / most
                top = _TOP + (names.index(name) + 1) * lane - 3 - height
                style = "coordinator" if name == each.coordinator else "shard"
                marks.append(
                    self._bar(each.at, end, top, height, style, f"epoch {each.epoch}: {name} owns {count} hosts")
                )
        return self._chart("Hosts owned by each replica", max(1, len(names)) * lane, marks)

    def lines(self, title: str, series: Series) -> Markup:
        ceiling = _round_up(max(value for points in series.values() for _, value in points) / 4, 1) * 4
        marks: list[Content] = [_level(f"{ceiling * part // 4:,}", _height(part / 4)) for part in range(5)]
        for name, style in zip(sorted(series), itertools.cycle(_SERIES)):
            points = " ".join(f"{self._x(at):.1f},{_height(value / ceiling):.1f}" for at, value in series[name])
            marks.append(element("polyline", element("title", name), points=points, class_=f"line {style}"))
        return self._chart(title, _PLOT, marks)

    def _x(self, moment: float) -> float:
        return _LEFT + (_WIDTH - _LEFT - _RIGHT) * moment / self._figures.end

    def _bar(self, start: float, end: float, top: float, height: float, style: str, about: str) -> Markup:
        width = max(2.0, self._x(end) - self._x(start))
        return element(
            "rect", element("title", about), x=self._x(start), y=top, width=width, height=height, class_=style
        )

    def _chart(self, title: str, height: float, marks: Content) -> Markup:
        bottom = _TOP + height
        alarms = (self._upright(violation.at, bottom, "alarm") for violation in self._violations)
        box = f"0 0 {_WIDTH} {bottom + _AXIS:.0f}"
        return element("svg", self._ticks(bottom), marks, alarms, viewBox=box, role="img", aria_label=title)

    def _ticks(self, bottom: float) -> Iterator[Markup]:
        step = _round_up(self._figures.end / _MOST_TICKS, SECOND)
        if step > 10 * SECOND:
            step = _round_up(self._figures.end / _MOST_TICKS, 30 * SECOND)
        for moment in range(0, self._figures.end + 1, step):
            yield self._upright(moment, bottom, "grid")
            yield element("text", clock(moment, 0), x=self._x(moment), y=bottom + 16, text_anchor="middle")

    def _upright(self, moment: float, bottom: float, style: str) -> Markup:
        return element("line", x1=self._x(moment), x2=self._x(moment), y1=_TOP, y2=bottom, class_=style)


def _round_up(value: float, unit: int) -> int:
    """To the unit times 1, 2, 5, 10, 20 and so on."""
    scale = unit * 10 ** int(math.log10(max(1, value / unit)))
    return int(next(scale * factor for factor in (1, 2, 5, 10, 20) if scale * factor >= value))


def _lane(row: int) -> float:
    return _TOP + row * _LANE


def _height(share: float) -> float:
    return _TOP + (1 - share) * _PLOT


def _label(text: str, middle: float) -> Markup:
    return element("text", text, x=_LEFT - 10, y=middle + 4, text_anchor="end")


def _level(text: str, y: float) -> list[Markup]:
    return [element("line", x1=_LEFT, x2=_WIDTH - _RIGHT, y1=y, y2=y, class_="grid"), _label(text, y)]


_VIOLATIONS_SHOWN = 20
_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">"
)
_HEADLINES = {
    Verdict.VALID: "No violation was found",
    Verdict.INVALID: "The cluster broke a guarantee",
    Verdict.UNKNOWN: "This run proves nothing",
}
_CHECKS = {
    ViolationKind.OVERBOOKED: "No host, device, cell or pool past its capacity",
    ViolationKind.LOST: "No placement lost",
    ViolationKind.DOUBLED: "No request placed twice",
    ViolationKind.PARTIAL: "No request placed in part",
    ViolationKind.RESURRECTED: "No released request back again",
    ViolationKind.BROKEN_CONSTRAINT: "No hard constraint broken",
    ViolationKind.BROKEN_GUARANTEE: "No guarantee broken",
    ViolationKind.OUT_OF_ORDER: "No waiter passed out of turn",
    ViolationKind.STALE_READ: "No stale read",
    ViolationKind.FALSE_REFUSAL: "No refusal of what fitted",
    ViolationKind.LEAK: "No capacity leaked",
    ViolationKind.NO_PROGRESS: "Progress after healing",
    ViolationKind.UNEXPECTED_REPLY: "No unexpected reply",
    ViolationKind.LOGGED_ERROR: "No error in a replica's log",
    ViolationKind.UNBOUNDED_GROWTH: "Memory and the store level off",
    ViolationKind.OVER_QUOTA: "No tenant past its quota",
    ViolationKind.BROKEN_POLICY: "No policy broken",
    ViolationKind.BROKEN_RESERVATION: "No reservation broken",
    ViolationKind.WRONGLY_EVICTED: "No wrong eviction",
    ViolationKind.ENDED_EARLY: "Nothing ended early",
    ViolationKind.LOST_WAKE_UP: "No waiter forgotten",
    ViolationKind.OVERDUE: "Nothing overdue",
    ViolationKind.WRONGLY_LOST_HOST: "No live host taken for lost",
    ViolationKind.BROKEN_STREAM: "No event missed or repeated",
    ViolationKind.FAILED_AUDIT: "No difference in an audit",
    ViolationKind.WRONG_HISTORY: "A true history of requests",
}


def render(history: History, judgement: Judgement) -> str:
    figures, shown = Figures(history), judgement.violations[:_VIOLATIONS_SHOWN]
    style = Markup(files(__package__).joinpath("style.css").read_text(encoding="utf-8"))
    head = element("head", _HEAD, element("title", f"Ringyard chaos: {judgement.verdict}"), element("style", style))
    more = len(judgement.violations) - len(shown)
    charts = Charts(history, figures, shown)
    content = [
        _banner(history, judgement),
        _tiles(figures),
        _section("Violations", map(_violation, shown), _note(f"And {more:,} later ones.") if more else "")
        if shown
        else "",
        _section("Timeline", _charts(charts)),
        _section("Memory and store", _levels(charts, figures)) if figures.memory else "",
        _section("Recovery", _recovery(figures)),
        _section("Checks", _checks(history, judgement)),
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
    return element("article", title, table if violation.proof else "")


def _charts(timeline: Charts) -> Iterator[Markup]:
    for title, chart, legend in (
        ("Faults", timeline.faults(), {"fault": "in force", "recovery": "recovering", "miss": "no effect"}),
        ("Throughput", timeline.throughput(), {each.name.lower(): each.value for each in Outcome}),
        ("Latency", timeline.latency(), {"median": "median", "tail": "99th percentile"}),
        ("Hosts owned", timeline.ownership(), {"shard": "shard", "coordinator": "shard and coordinator"}),
    ):
        yield _figure(title, chart, legend.items())


def _levels(charts: Charts, figures: Figures) -> Iterator[Markup]:
    for title, series in ("Resident memory in MiB", figures.memory), ("ZooKeeper's node count", figures.nodes):
        if series:
            yield _figure(title, charts.lines(title, series), zip(itertools.cycle(_SERIES), sorted(series)))
    yield _note(
        "The run is divided into six equal parts. The last peak of memory is compared with the first five parts, and "
        f"that of the node count with the first four. Only a soak of {growth.LEAST_MINUTES} minutes or more is judged."
    )
    yield _table(words.LEVEL_COLUMNS, figures.levels, "numbers")


def _figure(title: str, chart: Markup, legend: Iterable[tuple[str, str]]) -> Markup:
    keys = (element("span", element("i", class_=style), text) for style, text in legend)
    return element("figure", element("figcaption", element("b", title), keys), element("div", chart, class_="wide"))


def _recovery(figures: Figures) -> Iterator[Markup]:
    yield _note(
        "Recovery runs from the end of a fault, and of any injected with it, until every replica "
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


def _checks(history: History, judgement: Judgement) -> Markup:
    checks = {kind: _CHECKS.get(kind, f"No {kind}") for kind in ViolationKind}
    if not history.all(Sample):  # Only a run that samples its replicas also has their logs in its history.
        del checks[ViolationKind.LOGGED_ERROR]
    if not growth.is_judged(history):
        del checks[ViolationKind.UNBOUNDED_GROWTH]
    found = Counter(violation.kind for violation in judgement.violations)
    clean = "open" if judgement.doubts else "passed"
    items = (
        element("li", f"{text}: {found[kind]:,} found", class_="failed")
        if found[kind]
        else element("li", text, class_=clean)
        for kind, text in checks.items()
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
