"""Four charts over one time axis: faults, throughput, latency and ownership."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from chaos.checker import Violation
from chaos.history import SECOND, History, Operation, Ownership
from chaos.report.figures import Figures, Outcome, clock, milliseconds, outcome_of, percentile
from chaos.report.markup import Content, Markup, element

_WIDTH, _LEFT, _RIGHT = 1100, 124, 16
_TOP, _AXIS, _PLOT, _LANE = 8, 22, 130, 20
_MOST_BARS, _MOST_TICKS = 180, 12
_LATENCY_DECADES = ("1 ms", "10 ms", "100 ms", "1 s", "10 s")


class Timeline:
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
