"""Showing a plan: in the terminal and in the run folder."""

import dataclasses
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from pathlib import Path

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from pipetrain.ir.plan import LETTERS, Job, Plan
from pipetrain.report import plan_text as words
from pipetrain.report import search_text
from pipetrain.report.plan_json import render_json
from pipetrain.report.plan_page import render_page
from pipetrain.schedule import Prediction, predict
from pipetrain.schedule.prediction import Span
from pipetrain.utils.files import write_whole, writing
from pipetrain.utils.formatting import some
from pipetrain.utils.redaction import conceal

LISTED = 6  # names on a line; plan.json and the page have them all
JOBS_LISTED = 64
RANKS_LISTED = 8  # in a short plan
_STYLES = {"F": "blue", "B": "green", "I": "cyan", "W": "yellow", "U": "magenta", "#": "green", ".": "dim"}


def print_summary(plan: Plan) -> None:
    """The few lines that come before training."""
    console = _console()
    console.print(f"Plan: {words.headline(plan)}", style="bold", soft_wrap=True)
    lines = [
        f"  stage {index} on rank {stage.pp_rank}: {stage.parameter_count:,} parameters; {some(words.outline(stage))}"
        for index, stage in enumerate(plan.stages)
    ]
    if len(lines) > 8:
        lines[3:-2] = [f"  ... and {len(lines) - 5} stages between"]
    lines += [f"  {words.trained(plan.run)}"] if plan.run else []
    lines.append(f"  predicted {words.forecast(plan, predict(plan))}")
    lines += [f"  search: {line}" for line in search_text.search_lines(plan)] if plan.search else []
    for line in (*lines, *(f"  note: {note}" for note in plan.notes)):
        console.print(line.rstrip("; "), soft_wrap=True)


def print_forward_summary(plan: Plan) -> None:
    """For a plan that only evaluates, whose schedule and times say nothing."""
    console, peak = _console(), words.amount(plan, max(predict(plan).peak_bytes))
    console.print(f"Plan: forward passes on {words.mesh(plan)}, peak memory {peak} on a rank", style="bold")
    for note in plan.notes:
        console.print(f"  note: {note}", soft_wrap=True)


def print_plan(plan: Plan, *, whole: bool = True) -> None:
    """The verdict and the predictions first. Unless `whole`, the rest is cut down to fit a screen."""
    console = _console()
    prediction = predict(plan)

    def section(title: str, *parts: object) -> None:
        console.print(title, style="bold", soft_wrap=True)
        for part in parts:
            console.print(part, soft_wrap=isinstance(part, str))
        console.print()

    if plan.run:
        console.print(search_text.verdict(plan, prediction), style="bold", soft_wrap=True)
    section(f"Plan: {words.headline(plan)}", *([f"It {words.trained(plan.run)}."] if plan.run else []))
    if plan.run:
        section("Predicted", _labelled(search_text.run_facts(plan, prediction)))
    if plan.search:
        meshes = [_table(search_text.mesh_rows(plan), text=(0, -1))] * (len(plan.search.trials) > 1)
        section("Meshes compared, as predicted", *meshes, *search_text.search_lines(plan))
    timeline = f"Timeline, 0 to {words.duration(plan, prediction.step_seconds)}"
    if whole:
        if words.has_model(plan):
            for index, stage in enumerate(plan.stages):
                section(f"Stage {index}, on rank {stage.pp_rank}", _labelled(words.stage_facts(plan, index, LISTED)))
            section("Time per microbatch", _table(words.stage_rows(plan)))
        notation = "2F3: stage 2's forward of microbatch 3; >, <: the peer stage"
        section(f"Job order ({notation})", _labelled(_job_order(plan)))
        section(timeline, *_timeline(prediction, console.width))
        section("Peak memory per rank", _table(words.memory_rows(plan, prediction)))
        section("Schedules compared", _table(words.comparison_rows(plan, prediction)))
    else:
        rows = words.rank_rows(plan, prediction, RANKS_LISTED)
        section("Peak memory per rank", _table(rows, text=(0, -1)), *words.busiest_stage_lines(plan))
        if not plan.search and len(plan.jobs) <= RANKS_LISTED:
            section(timeline, *_timeline(prediction, console.width))
    for note in plan.notes:
        console.print(f"Note: {note}", soft_wrap=True)
    if whole:
        console.print(f"Predicted {words.forecast(plan, prediction)}", style="bold", soft_wrap=True)
    else:
        console.print("plan.html has every stage's ops and jobs, and so does the output with log.plan=full.")


def write_plan(plan: Plan, run_dir: Path, html: bool = False) -> None:
    """Writes plan.json, and plan.html if asked."""
    prediction = predict(plan)
    plan = dataclasses.replace(plan, notes=tuple(map(conceal, plan.notes)))
    for name, render in {"plan.json": render_json, **({"plan.html": render_page} if html else {})}.items():
        with writing(run_dir / name):
            run_dir.mkdir(parents=True, exist_ok=True)
            write_whole(run_dir / name, render(plan, prediction))


def _console() -> Console:
    # Names from the user's model must not be read as markup.
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = max(console.width, 120)
    return console


def _table(rows: words.Rows, text: Sequence[int] = (0,)) -> Table:
    """The columns of `text` hold words, and the others figures."""
    left = {at % len(rows[0]) for at in text}
    columns = (
        Column(name, justify="left" if at in left else "right", overflow="fold") for at, name in enumerate(rows[0])
    )
    table = Table(*columns, box=None, header_style="dim")
    for row in rows[1:]:
        table.add_row(*row)
    return table


def _labelled(lines: Sequence[tuple[str, str]]) -> Table:
    table = Table(Column(style="dim", no_wrap=True), Column(overflow="fold"), box=None, show_header=False)
    for line in lines:
        table.add_row(*line)
    return table


def _job_order(plan: Plan) -> list[tuple[str, str]]:
    """Whole lists if they are short; else compute jobs only, and of many only the start and the end."""

    def spell(jobs: Sequence[Job]) -> str:
        return " ".join(map(str, jobs))

    whole = max(map(len, plan.jobs)) <= JOBS_LISTED
    lines = []
    for rank, jobs in enumerate(plan.jobs):
        shown = [job for job in jobs if whole or job.kind in LETTERS]
        if len(shown) > JOBS_LISTED:
            lines.append((f"rank {rank}", f"{spell(shown[:12])} ({len(shown) - 16} more) {spell(shown[-4:])}"))
        else:
            lines.append((f"rank {rank}", spell(shown)))
    return lines


def _timeline(prediction: Prediction, width: int) -> list[Text]:
    """A row per rank and a key. Jobs narrower than a character would alias, so then it shows how busy a rank is."""
    columns = max(20, width - 11)
    edges = [column / columns * prediction.step_seconds for column in range(columns + 1)]
    if max(map(len, prediction.spans)) <= columns:
        draw, key = _jobs_row, "F forward, B backward, I backward_input, W backward_weight, U update, . idle; "
        key += "lower case: odd microbatches"
    else:
        draw, key = _load_row, "# busy, 1-9 tenths busy, . idle. plan.html shows each job."
    rows = []
    for rank, (spans, once) in enumerate(zip(prediction.spans, prediction.once_seconds, strict=True)):
        letters = ((letter, _STYLES.get(letter.upper(), "")) for letter in draw(spans, once, edges))
        rows.append(Text.assemble(f" rank {rank:<4}", *letters))
    return [*rows, Text(key)]


def _jobs_row(spans: Sequence[Span], once: float, edges: Sequence[float]) -> Iterator[str]:
    starts = [span.start for span in spans]
    for left, right in pairwise(edges):
        time = (left + right) / 2
        job, start, end, _ = spans[max(0, bisect_right(starts, time) - 1)]
        if start <= time < end:
            yield LETTERS[job.kind].lower() if (job.microbatch or 0) % 2 else LETTERS[job.kind]
        else:
            yield "U" if time < once else "."


def _load_row(spans: Sequence[Span], once: float, edges: Sequence[float]) -> Iterator[str]:
    starts = [0.0, *(span.start for span in spans)]
    lengths = [once, *(span.end - span.start for span in spans)]
    before = list(accumulate(lengths, initial=0.0))

    def busy_until(time: float) -> float:
        index = max(0, bisect_right(starts, time) - 1)
        return before[index] + min(lengths[index], time - starts[index])

    for left, right in pairwise(edges):
        yield ".123456789#"[round(10 * (busy_until(right) - busy_until(left)) / (right - left or 1))]
