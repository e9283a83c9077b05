"""A picture of a run's loss, rate, loss scale and throughput. Plain SVG: a plotting library is slow to import."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from pipetrain.report.metrics_file import Line, is_number

Point = tuple[float, float]

PANEL_WIDTH, PANEL_HEIGHT = 480, 290
LEFT, RIGHT, TOP, BOTTOM = 66, 22, 38, 46  # margins around a panel's plot
MAX_POINTS = 800  # of one curve; a longer run is drawn as the extremes of runs of steps, so that spikes stay
BLUE, ORANGE, INK, GRID = "#2563eb", "#d9620b", "#374151", "#e5e7eb"
FIGURES = ("loss", "eval_loss", "lr", "loss_scale", "tokens_per_second", "samples_per_second")


class Curve(NamedTuple):
    label: str
    points: Sequence[Point]
    colour: str = BLUE
    dots: bool = False


def draw_curves(lines: Iterable[Line]) -> str:
    series: dict[str, list[Point]] = defaultdict(list)
    for line in lines:
        for name in FIGURES:
            if is_number(line.get(name)) and is_number(line["step"]):
                series[name].append((line["step"], line[name]))
    steps = [step for points in series.values() for step, _ in points] or [1]
    span = min(steps), max(max(steps), min(steps) + 1)
    unit = "tokens" if any(rate for _, rate in series["tokens_per_second"]) else "samples"
    exponents = [(step, math.log2(scale)) for step, scale in series["loss_scale"] if scale > 0]
    losses = [Curve("training", series["loss"]), Curve("evaluation", series["eval_loss"], ORANGE, dots=True)]
    panels = [
        _panel("Loss", losses, span),
        _panel("Learning rate", [Curve("", series["lr"])], span, from_zero=True),
        _panel("Loss scale", [Curve("", exponents)], span, powers_of_two=True),
        _panel(f"Throughput, {unit} per second", [Curve("", series[f"{unit}_per_second"])], span, from_zero=True),
    ]
    width, height = 2 * PANEL_WIDTH, 2 * PANEL_HEIGHT
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
        f'font-family="sans-serif" font-size="12" fill="{INK}" stroke-linejoin="round">',
        f'<rect width="{width}" height="{height}" fill="white"/>',
    ]
    for number, panel in enumerate(panels):
        row, column = divmod(number, 2)
        parts += [f'<g transform="translate({column * PANEL_WIDTH} {row * PANEL_HEIGHT})">', *panel, "</g>"]
    return "\n".join([*parts, "</svg>\n"])


def _panel(
    title: str, curves: Sequence[Curve], span: Point, *, from_zero: bool = False, powers_of_two: bool = False
) -> Iterator[str]:
    right, bottom = PANEL_WIDTH - RIGHT, PANEL_HEIGHT - BOTTOM
    yield f'<text x="{LEFT}" y="{TOP - 14}" font-size="14" font-weight="bold">{title}</text>'
    curves = [curve for curve in curves if curve.points]
    if not curves:
        yield _text((LEFT + right) / 2, (TOP + bottom) / 2, "no values", "middle")
        return
    values = [value for curve in curves for _, value in curve.points] + [0.0] * from_zero
    low, high = min(values), max(values)
    if high - low <= 1e-4 * abs(high) + 1e-300:  # flat: give it some room
        room = 1 if powers_of_two else abs(high) / 10 + (abs(high) < 1e-200)
        low, high = low if from_zero else low - room, high + room
    spacing = _spacing(high - low, whole=powers_of_two)
    ticks = [spacing * count for count in range(math.floor(low / spacing), math.ceil(high / spacing) + 1)]

    def x(step: float) -> float:
        return LEFT + (step - span[0]) / (span[1] - span[0]) * (right - LEFT)

    def y(value: float) -> float:
        return bottom - (value - ticks[0]) / (ticks[-1] - ticks[0]) * (bottom - TOP)

    for tick in ticks:
        yield f'<path d="M{LEFT} {y(tick):.1f}H{right}" stroke="{GRID}"/>'
        label = f"2^{tick:.0f}" if powers_of_two and abs(tick) > 19 else f"{2**tick if powers_of_two else tick:,.6g}"
        yield _text(LEFT - 8, y(tick) + 4, label, "end")
    every = int(_spacing(span[1] - span[0], whole=True))
    for step in range(math.ceil(span[0] / every) * every, int(span[1]) + 1, every):
        yield f'<path d="M{x(step):.1f} {bottom}v4" stroke="{INK}"/>' + _text(
            x(step), bottom + 17, f"{step:,}", "middle"
        )
    yield _text((LEFT + right) / 2, bottom + 34, "step", "middle")
    for number, curve in enumerate(curves):
        points = [(x(step), y(value)) for step, value in _thin(curve.points)]
        path = " ".join(f"{a:.1f},{b:.1f}" for a, b in points)
        yield f'<polyline points="{path}" fill="none" stroke="{curve.colour}" stroke-width="1.5"/>'
        if len(points) == 1 or (curve.dots and len(points) <= 50):
            yield from (f'<circle cx="{a:.1f}" cy="{b:.1f}" r="3" fill="{curve.colour}"/>' for a, b in points)
        if len(curves) > 1:
            label = _text(right - 76 * (len(curves) - 1 - number), TOP - 14, curve.label, "end")
            yield f'<g fill="{curve.colour}">{label}</g>'


def _text(x: float, y: float, text: str, anchor: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{text}</text>'


def _spacing(extent: float, whole: bool) -> float:
    """A round distance between ticks that gives at most six intervals."""
    power = 10.0 ** math.floor(math.log10(extent / 6))
    spacing = next(power * factor for factor in (1, 2, 5, 10, 20) if extent / (power * factor) <= 6)
    return max(1, round(spacing)) if whole else spacing


def _thin(points: Sequence[Point]) -> Sequence[Point]:
    if len(points) <= MAX_POINTS:
        return points
    length = math.ceil(2 * len(points) / MAX_POINTS)
    runs = (points[start : start + length] for start in range(0, len(points), length))
    return sorted({extreme(run, key=lambda point: point[1]) for run in runs for extreme in (min, max)})
