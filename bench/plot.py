"""Ringyard beside kube-scheduler, as a small SVG of paired bars."""

from bench.targets import Results

_WIDTH, _LEFT, _LONGEST, _ROW = 720, 250, 370, 58
_FONT = 'font-family="sans-serif" font-size="13"'
_COLOURS = {"Ringyard": "#1f6feb", "kube-scheduler": "#9aa4b2"}


def plot(results: Results) -> str:
    speed, kube = results["speed"], results["kube-scheduler"]
    rows = [
        ("Placements/s, one per call", speed["per_second"], kube["end_to_end_per_s"]),
        ("Placements/s, in batches", speed["batch_per_second"], kube["end_to_end_per_s"]),
        ("Median latency, ms (less is better)", speed["single_p50_ms"], kube["single_p50_ms"]),
        ("Failover, s (less is better)", speed["failover_seconds"], kube["failover_s"]),
    ]
    height = 44 + _ROW * len(rows)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" {_FONT}>',
        f'<rect width="{_WIDTH}" height="{height}" fill="#fff"/>',
    ]
    for number, (name, colour) in enumerate(_COLOURS.items()):
        left = _LEFT + 100 * number
        parts.append(f'<rect x="{left}" y="12" width="12" height="12" fill="{colour}"/>')
        parts.append(f'<text x="{left + 17}" y="23">{name}</text>')
    for row, (title, *values) in enumerate(rows):
        top = 42 + _ROW * row
        parts.append(f'<text x="{_LEFT - 12}" y="{top + 25}" text-anchor="end">{title}</text>')
        for number, (value, colour) in enumerate(zip(values, _COLOURS.values(), strict=True)):
            y, width = top + 21 * number, _LONGEST * value / max(values)
            label = f"{value:,.0f}" if value >= 100 else f"{value:.1f}"
            parts.append(f'<rect x="{_LEFT}" y="{y}" width="{width:.1f}" height="19" fill="{colour}"/>')
            parts.append(f'<text x="{_LEFT + width + 6:.1f}" y="{y + 14}">{label}</text>')
    return "\n".join([*parts, "</svg>\n"])
