"""A plan as one HTML page with no scripts and nothing to fetch."""

from collections.abc import Iterator
from html import escape

from pipetrain.ir.plan import LETTERS, Plan, Role
from pipetrain.report import plan_text as words
from pipetrain.report import search_text
from pipetrain.report.search_plot import STYLE as PLOT_STYLE
from pipetrain.report.search_plot import render_plot, ticks
from pipetrain.schedule import Prediction
from pipetrain.utils.formatting import counted, some

ZOOMS = (1, 4, 16, 64)
_WIDTH = 1100  # of the unzoomed timeline in pixels, to tell which labels fit
_ROW = 26
_STYLE = """
:root { color-scheme: light dark; --line: #8884; --F: #5b9cf0; --B: #52b788; --I: #4cc9c0; --W: #f0b44c;
  --U: #b594e0; --weights: #8d99ae; --gradients: #52b788; --optimizer: #b594e0; --activations: #5b9cf0 }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 1180px; margin: 2em auto; padding: 0 1em }
h1 { font-size: 1.5em; margin-bottom: .2em } h2 { font-size: 1.15em; margin-top: 2em }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; margin: .8em 0 }
th, td { padding: .2em .8em; border-bottom: 1px solid var(--line); text-align: right; vertical-align: top }
th:first-child, td:first-child, .text td, .text th { text-align: left }
.text td { overflow-wrap: anywhere } .text td:first-child { white-space: nowrap }
.scroll { overflow-x: auto } .hint, figcaption { opacity: .75; font-size: .87em }
summary { cursor: pointer; padding: .2em 0; overflow-wrap: anywhere } details > :not(summary) { margin-left: 1.2em }
.key { white-space: nowrap; margin-right: 1em }
.key i { display: inline-block; width: .8em; height: .8em; margin-right: .3em; background: var(--c) }
.timeline { display: grid; grid-template-columns: 4.2em minmax(0, 1fr); margin-top: .6em }
.ranks div { height: 26px; font-size: .87em; line-height: 24px }
svg { display: block; width: 100% } svg text { font-size: 11px; fill: currentColor; pointer-events: none }
.jobs rect { height: 23px; fill: var(--c) } .jobs .odd { opacity: .72 } .jobs rect:hover { fill: #e5534b; opacity: 1 }
.jobs text { fill: #000; text-anchor: middle; display: none } line { stroke: var(--line) }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(270px, 1fr)); gap: 1em; margin: 1em 0 }
figure { margin: 0 } figure svg { height: 110px; border: 1px solid var(--line) } figure svg * { fill: var(--c) }
"""
_COLOURS = ("F", "B", "I", "W", "U", "weights", "gradients", "optimizer", "activations")


def render_page(plan: Plan, prediction: Prediction) -> str:
    style = _STYLE + PLOT_STYLE + "".join(f".{name} {{ --c: var(--{name}) }}\n" for name in _COLOURS)
    for zoom in ZOOMS:
        labels = ", ".join(f"#zoom{zoom}:checked ~ .timeline .jobs .z{least}" for least in ZOOMS if least <= zoom)
        style += f"#zoom{zoom}:checked ~ .timeline svg {{ width: {zoom}00% }} {labels} {{ display: block }}\n"
    title = escape(words.headline(plan))
    parts = [
        '<!doctype html><html lang="en"><head><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{title}</title><style>{style}</style></head><body><h1>{title}</h1>",
        *_verdict(plan, prediction),
        f"<p>Predicted {escape(words.forecast(plan, prediction))}.</p>",
        *(f'<p class="hint">{escape(note)}</p>' for note in plan.notes),
        *_search(plan),
        "<h2>Timeline</h2>",
        *_timeline(plan, prediction),
        "<h2>Memory over time</h2>",
        *_memory(plan, prediction),
        _table(words.memory_rows(plan, prediction)),
        "<h2>Schedules compared</h2>",
        '<p class="hint">Each at its own best cuts. Activations are those of the heaviest rank.</p>',
        _table(words.comparison_rows(plan, prediction)),
        "<h2>Stages</h2>",
        _table(words.stage_rows(plan)),
        *(part for index in range(len(plan.stages)) if words.has_model(plan) for part in _stage(plan, index)),
        "</body></html>\n",
    ]
    return "\n".join(parts)


def _table(rows: words.Rows, kind: str = "figures") -> str:
    head = "".join(f"<th>{escape(cell)}</th>" for cell in rows[0])
    body = "".join("<tr>" + "".join(f"<td>{escape(cell)}</td>" for cell in row) + "</tr>" for row in rows[1:])
    return f'<div class="scroll"><table class="{kind}"><tr>{head}</tr>{body}</table></div>'


def _verdict(plan: Plan, prediction: Prediction) -> Iterator[str]:
    if plan.run:
        yield f"<p><b>{escape(search_text.verdict(plan, prediction))}</b></p>"
        yield _table([["predicted", ""], *map(list, search_text.run_facts(plan, prediction))], "text")


def _search(plan: Plan) -> Iterator[str]:
    if plan.search:
        yield "<h2>Meshes compared, as predicted</h2>"
        if len(plan.search.trials) > 1:
            yield _table(search_text.mesh_rows(plan), "text")
            yield from render_plot(plan)
        yield from (f'<p class="hint">{escape(line)}</p>' for line in search_text.search_lines(plan))


def _legend(names: dict[str, str]) -> str:
    return "<p>" + " ".join(f'<span class="key {key}"><i></i>{name}</span>' for key, name in names.items()) + "</p>"


def _timeline(plan: Plan, prediction: Prediction) -> Iterator[str]:
    step = prediction.step_seconds or 1.0
    used = {span.job.kind for spans in prediction.spans for span in spans}
    names = {letter: f"{letter}: {kind.value}" for kind, letter in LETTERS.items() if kind in used}
    yield _legend(names | ({"U": "update and weight casts"} if any(prediction.once_seconds) else {}))
    yield "<div>Zoom"
    for zoom in ZOOMS:
        checked = " checked" if zoom == 1 else ""
        yield f'<input type="radio" name="zoom" id="zoom{zoom}"{checked}><label for="zoom{zoom}">{zoom}x</label>'
    height = _ROW * len(plan.jobs)
    yield '<div class="timeline"><div class="ranks">'
    yield "".join(f"<div>rank {rank}</div>" for rank in range(len(plan.jobs)))
    yield f'</div><div class="scroll"><svg height="{height + 22}" role="img" aria-label="Jobs of each rank over time">'
    for tick in ticks(step):
        x = f"{100 * tick / step:.4f}%"
        yield f'<line x1="{x}" x2="{x}" y2="{height + 18}"/>'
        yield f'<text x="{x}" dx="3" y="{height + 14}">{words.duration(plan, tick)}</text>'
    for rank, spans in enumerate(prediction.spans):
        yield f'<g class="jobs" transform="translate(0 {rank * _ROW})">'
        yield f'<rect class="U" width="{100 * prediction.once_seconds[rank] / step:.4f}%" height="23"/>'
        for job, start, end, _ in spans:
            left, width, name = 100 * start / step, 100 * (end - start) / step, str(job)
            odd = " odd" if (job.microbatch or 0) % 2 else ""
            yield (
                f'<rect class="{LETTERS[job.kind]}{odd}" x="{left:.4f}%" width="{width:.4f}%" height="23">'
                f"<title>{name}: {words.duration(plan, end - start)}</title></rect>"
            )
            if zooms := [zoom for zoom in ZOOMS if width / 100 * _WIDTH * zoom > 7 * len(name) + 1]:
                yield f'<text class="z{zooms[0]}" x="{left + width / 2:.4f}%" y="16">{name}</text>'
        yield "</g>"
    yield '</svg></div></div></div><p class="hint">2F3 is the forward of stage 2 on microbatch 3. Gaps are idle.</p>'


def _memory(plan: Plan, prediction: Prediction) -> Iterator[str]:
    fixed = ("weights", "gradients", "optimizer") if words.has_model(plan) else ()
    top = 1.05 * max(memory.total for memory in prediction.memory) or 1.0
    step = prediction.step_seconds or 1.0
    yield _legend({name: name for name in (*fixed, "activations")})
    yield '<p class="hint">One step, all ranks on one scale. Peaks include working memory, which is not drawn.</p>'
    yield '<div class="charts">'
    for rank, (memory, spans) in enumerate(zip(prediction.memory, prediction.spans, strict=True)):
        yield f"<figure><figcaption>rank {rank}: peak {words.amount(plan, memory.total)}</figcaption>"
        yield '<svg viewBox="0 0 1000 1000" preserveAspectRatio="none">'
        floor = 1000.0
        for name in fixed:
            height = 1000 * getattr(memory, name) / top
            floor -= height
            yield f'<rect class="{name}" y="{floor:.1f}" width="1000" height="{height:.1f}"/>'
        steps = "".join(f"H{1000 * span.end / step:.1f}V{floor - 1000 * span.held_bytes / top:.0f}" for span in spans)
        yield f'<path class="activations" d="M0 {floor:.1f}{steps}V{floor:.1f}Z"/></svg></figure>'
    yield "</div>"


def _stage(plan: Plan, index: int) -> Iterator[str]:
    stage = plan.stages[index]
    modules = escape(some(words.outline(stage)))
    yield "<details open>" if len(plan.stages) <= 4 else "<details>"
    yield f"<summary><b>Stage {index}</b>, on rank {stage.pp_rank}: {modules}</summary>"
    yield _table([[], *map(list, words.stage_facts(plan, index, None))], "text")
    for role in Role:
        rows = [[op.name, op.module, op.placement] for op in stage.ops if op.role is role]
        if rows:
            yield f"<details><summary>{role.value}: {counted(len(rows), 'op')} in order</summary>"
            yield _table([["op", "module", "placement"], *rows], "text") + "</details>"
    yield "</details>"
