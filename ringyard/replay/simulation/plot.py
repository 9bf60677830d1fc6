"""A simulation as one self-contained SVG picture: allocation, hosts in use and refusals over time."""

import math
from collections.abc import Iterator, Mapping, Sequence
from html import escape

from ringyard.replay.simulation.run import SimulationResult

_WIDTH, _LEFT, _RIGHT, _TOP, _GAP = 900, 70, 870, 90, 62
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_TIME_UNITS = (("days", 86_400), ("hours", 3_600), ("minutes", 60))
_LEGEND_CHARS = 11


def plot(result: SimulationResult, title: str) -> str:
    summary, steps = result.summary, result.steps
    fullest = sorted(summary.allocation, key=lambda name: -summary.allocation[name].peak)[: len(_COLOURS)]
    allocation = {name: [step.percent[name] for step in steps] for name in sorted(fullest)}
    panels: list[tuple[str, Mapping[str, Sequence[float]], float, int]] = [
        ("Allocated, % of capacity", allocation, 100, 220),
        (f"Hosts in use, of {summary.hosts:,}", {"": [step.hosts_in_use for step in steps]}, summary.hosts, 120),
        ("Requests refused so far", {"": [step.refused for step in steps]}, max(summary.refused, 1), 120),
    ]
    unit, seconds = next((each for each in _TIME_UNITS if summary.seconds >= 3 * each[1]), ("seconds", 1))
    counts = f"{summary.placed:,} of {summary.requests:,} requests placed, {summary.refused:,} refused"
    parts, top = [_text(_LEFT, 28, title, 'font-size="18" font-weight="bold"'), _text(_LEFT, 48, counts)], _TOP
    for heading, lines, highest, height in panels:
        parts += [_text(_LEFT, top - 12, heading, 'font-weight="bold"')]
        parts += [*_axes(top, height, highest, summary.seconds / seconds), *_lines(top, height, highest, lines)]
        top += height + _GAP
    parts.append(_text((_LEFT + _RIGHT) / 2, top - 22, f"{unit} from the first arrival", 'text-anchor="middle"'))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{top}" viewBox="0 0 {_WIDTH} {top}" '
        f'font-family="sans-serif" font-size="13" fill="#222" role="img"><title>{escape(title)}</title>\n'
        f'<rect width="{_WIDTH}" height="{top}" fill="#fff"/>\n' + "\n".join(parts) + "\n</svg>\n"
    )


def _axes(top: int, height: int, highest: float, span: float) -> Iterator[str]:
    for tick in _ticks(highest, least_step=1):
        y = top + height * (1 - tick / highest)
        yield f'<path d="M{_LEFT} {y:.1f}H{_RIGHT}" stroke="#ddd"/>'
        yield _text(_LEFT - 8, y + 4, f"{tick:,.0f}", 'text-anchor="end"')
    for tick in _ticks(span, least_step=0.001):
        x = _LEFT + (_RIGHT - _LEFT) * tick / (span or 1)
        yield f'<path d="M{x:.1f} {top + height}v4" stroke="#888"/>'
        yield _text(x, top + height + 18, f"{tick:g}", 'text-anchor="middle"')
    yield f'<rect x="{_LEFT}" y="{top}" width="{_RIGHT - _LEFT}" height="{height}" fill="none" stroke="#888"/>'


def _lines(top: int, height: int, highest: float, lines: Mapping[str, Sequence[float]]) -> Iterator[str]:
    for index, (name, values) in enumerate(lines.items()):
        colour, width = _COLOURS[index], (_RIGHT - _LEFT) / len(values)
        heights = [top + height * (1 - value / highest) for value in values]
        path = "".join(f"V{y:.1f}H{_LEFT + width * (step + 1):.1f}" for step, y in enumerate(heights))
        yield f'<path d="M{_LEFT} {heights[0]:.1f}{path}" fill="none" stroke="{colour}" stroke-width="1.5"/>'
        if name:
            x = _RIGHT - 100 * (len(lines) - index)
            short = name if len(name) <= _LEGEND_CHARS else f"…{name[1 - _LEGEND_CHARS :]}"
            yield f'<path d="M{x} {top - 16}h14" stroke="{colour}" stroke-width="3"/>{_text(x + 18, top - 12, short)}'


def _ticks(highest: float, least_step: float) -> list[float]:
    """From 0, at a round step."""
    rough = max(highest / 6, least_step)
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    return [step * number for number in range(int(highest / step) + 1)]


def _text(x: float, y: float, text: str, style: str = "") -> str:
    printable = "".join(character if character.isprintable() else "?" for character in text)
    return f'<text x="{x:.1f}" y="{y:.1f}" {style}>{escape(printable)}</text>'
