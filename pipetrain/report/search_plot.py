"""Speed against memory for every candidate of a search, as SVG for the plan's page."""

import math
from collections.abc import Iterator
from html import escape

from pipetrain.ir.plan import Plan
from pipetrain.report import search_text
from pipetrain.utils.formatting import size

STYLE = """
.plot { max-width: 900px } .plot circle { fill: var(--F); opacity: .55 } .plot circle:hover { opacity: 1 }
.plot .over { fill: var(--weights) } .plot .chosen { fill: #e5534b; opacity: 1 }
.plot .limit { stroke: #e5534b; stroke-dasharray: 5 4 }
"""
_LEFT, _RIGHT, _TOP, _BOTTOM = 80, 880, 20, 340
_FURTHEST = 2  # times the limit; what needs more is drawn at the edge


def render_plot(plan: Plan) -> Iterator[str]:
    assert plan.search
    trials, limit, unit = plan.search.trials, plan.memory_limit, search_text.unit(plan)
    widest = 1.08 * min(max(trial.peak_bytes for trial in trials), _FURTHEST * limit)
    widest = max(widest, 1.08 * limit) if limit < 4 * widest else widest
    fastest = 1.08 * max(search_text.rate(plan, trial.step_seconds) for trial in trials)

    def x(memory: float) -> str:
        return f"{_LEFT + (_RIGHT - _LEFT) * min(1.0, memory / widest):.1f}"

    def y(rate: float) -> str:
        return f"{_BOTTOM - (_BOTTOM - _TOP) * rate / fastest:.1f}"

    yield '<svg class="plot" viewBox="0 0 900 385" role="img" aria-label="Predicted speed against memory">'
    scale = 1024 ** int(math.log(max(widest, 1), 1024))
    for memory in (scale * tick for tick in ticks(widest / scale)):
        yield f'<line x1="{x(memory)}" x2="{x(memory)}" y1="{_TOP}" y2="{_BOTTOM}"/>'
        yield f'<text x="{x(memory)}" y="{_BOTTOM + 16}" text-anchor="middle">{size(memory)}</text>'
    for rate in ticks(fastest):
        yield f'<line x1="{_LEFT}" x2="{_RIGHT}" y1="{y(rate)}" y2="{y(rate)}"/>'
        yield f'<text x="{_LEFT - 6}" y="{y(rate)}" dy="4" text-anchor="end">{rate:,.10g}</text>'
    yield f'<text x="{_LEFT}" y="12">predicted {unit} a second</text>'
    yield f'<text x="{_RIGHT}" y="{_BOTTOM + 36}" text-anchor="end">predicted memory of the fullest device</text>'
    if limit < widest:
        yield f'<line class="limit" x1="{x(limit)}" x2="{x(limit)}" y1="{_TOP}" y2="{_BOTTOM}"/>'
        yield f'<text x="{x(limit)}" y="12" text-anchor="middle">limit</text>'
    for trial in reversed(trials):
        kind, radius = ("chosen", 7) if trial is trials[0] else ("fits" if trial.fits else "over", 4)
        rate = search_text.rate(plan, trial.step_seconds)
        figures = f"{rate:,.0f} {unit} a second, {size(trial.peak_bytes)}; {search_text.why(trial, trials[0])}"
        title = escape(f"{search_text.describe(trial.candidate, plan)}: {figures}")
        place = f'cx="{x(trial.peak_bytes)}" cy="{y(rate)}" r="{radius}"'
        yield f'<circle class="{kind}" {place}><title>{title}</title></circle>'
    yield '</svg><p class="hint">Red is the choice, and grey does not fit. Point at a dot to see its settings.</p>'


def ticks(top: float) -> list[float]:
    """At most ten round numbers from 0 up to `top`, for an axis."""
    decade = 10 ** math.floor(math.log10(top / 10))
    step = next(factor * decade for factor in (1, 2, 5, 10, 20) if top / (factor * decade) <= 10)
    return [index * step for index in range(math.ceil(top / step))]
