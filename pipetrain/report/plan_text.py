"""A plan's figures and names in words, shared by the terminal and the page."""

import re
from collections import Counter

from pipetrain.ir.plan import Plan, Role, RunSize, Stage
from pipetrain.report.plan_json import RANK_MEMORY
from pipetrain.schedule import Prediction
from pipetrain.schedule.choice import compare
from pipetrain.schedule.timing import bubble
from pipetrain.utils.formatting import NUMBERED, collapse, counted, ranges, size, some

Rows = list[list[str]]  # a table, its heading first


def has_model(plan: Plan) -> bool:
    """False for `simulate`, whose times have the user's unit and whose memory is counted in microbatches."""
    return any(stage.ops or stage.parameters for stage in plan.stages)


def duration(plan: Plan, seconds: float) -> str:
    if not has_model(plan):
        return f"{seconds:.6g}"
    if seconds >= 1:
        return f"{seconds:,.2f} s"
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.999 else "1.00 s"


def amount(plan: Plan, count: float) -> str:
    return size(count) if has_model(plan) else f"{count:.3g} microbatch{'' if round(count, 3) == 1 else 'es'}"


def mesh(plan: Plan) -> str:
    return f"pp={len(plan.jobs)} dp={plan.dp} tp={plan.tp}" + (f" zero={plan.zero}" if plan.zero else "")


def headline(plan: Plan) -> str:
    stages, microbatches = counted(len(plan.stages), "stage"), counted(plan.microbatches, "microbatch")
    return f"{plan.schedule} on {mesh(plan)}: {stages}, {microbatches}"


def trained(run: RunSize) -> str:
    share = 100 * run.trained_parameters / (run.parameters or 1)
    return f"trains {run.trained_parameters:,} of {run.parameters:,} parameters ({share:.3g}%)"


def forecast(plan: Plan, prediction: Prediction) -> str:
    step, peak = duration(plan, prediction.step_seconds), amount(plan, max(at.total for at in prediction.memory))
    return f"step {step}, bubble {prediction.bubble:.2%}, peak memory {peak} on a rank"


def forward_modules(stage: Stage) -> list[str]:
    """In running order. Any stage may rebuild masks and constants, so a module needs a weight or a backward op."""
    # By last appearance, because once-a-step work on a module's weights is listed before all else.
    ran = dict.fromkeys(op.module for op in reversed(stage.ops) if op.role is Role.FORWARD and op.module)
    own = {op.module for op in stage.ops if op.role in (Role.BACKWARD_INPUT, Role.BACKWARD_WEIGHT)}
    own |= {name.rpartition(".")[0] for name in stage.parameters}
    return [module for module in reversed(ran) if module in own] or list(reversed(ran))


def outline(stage: Stage) -> list[str]:
    """A stage's modules, no deeper than the numbered blocks, and without the parents of those listed."""
    names = dict.fromkeys(
        match[1] + match[2] if (match := NUMBERED.fullmatch(name)) else name for name in forward_modules(stage)
    )
    parents = {name[: dot.start()] for name in names for dot in re.finditer(r"\.", name)}
    return collapse(name for name in names if name not in parents)


def stage_facts(plan: Plan, index: int, limit: int | None) -> list[tuple[str, str]]:
    """A label and a line for each thing that is known of a stage. Lists stop after `limit` items."""
    stage = plan.stages[index]
    modules = forward_modules(stage)
    facts = [("modules", some(outline(stage), limit))]
    if len(modules) > 1:
        facts.append(("runs", f"from {modules[0]} to {modules[-1]}"))
    for role in Role:
        names = Counter(op.name for op in stage.ops if op.role is role)
        if names:
            listed = some([f"{name} x{count}" for name, count in names.most_common()], limit)
            facts.append((role.value, f"{counted(names.total(), 'op')}: {listed}"))
    placed: dict[tuple[str, ...], list[str]] = {}
    for name, placements in stage.parameters.items():
        placed.setdefault(tuple(placements), []).append(name)
    for (dp, tp), group in placed.items():
        facts.append(("parameters", f"(dp {dp}, tp {tp}) {some(collapse(group), limit)}"))
    for bucket in plan.buckets:
        if index in bucket.stages and len(set(bucket.stages)) > 1:
            others = ranges(set(bucket.stages) - {index})
            facts.append(("shared", f"{some(collapse(bucket.parameters), limit)}, with stage {others}"))
    for count, peer in ((stage.forward_bytes, index + 1), (stage.backward_bytes, index - 1)):
        if count and 0 <= peer < len(plan.stages):
            local = " on the same rank" if plan.stages[peer].pp_rank == stage.pp_rank else ""
            facts.append(("traffic", f"{size(count)} per microbatch to stage {peer}{local}"))
    facts += [("collective", line) for line in stage.collectives]
    regions = stage.regions if limit is None else stage.regions[: 2 * limit]
    facts += [("region", line) for line in regions]
    if len(regions) < len(stage.regions):
        facts.append(("region", f"and {len(stage.regions) - len(regions)} more"))
    return [(label, line) for label, line in facts if line]


def stage_rows(plan: Plan) -> Rows:
    rows = [["stage", "rank", "forward", "backward_input", "backward_weight", "once a step", "parameters"]]
    for index, stage in enumerate(plan.stages):
        cost = stage.cost
        times = [duration(plan, time) for time in (cost.forward, cost.backward_input, cost.backward_weight, cost.once)]
        rows.append([str(index), str(stage.pp_rank), *times, f"{stage.parameter_count:,}"])
    return rows if has_model(plan) else [row[:-2] for row in rows]


def memory_rows(plan: Plan, prediction: Prediction) -> Rows:
    parts = RANK_MEMORY if has_model(plan) else ["activations"]
    alike: dict[tuple[str, ...], list[int]] = {}
    for rank, memory in enumerate(prediction.memory):
        alike.setdefault(tuple(amount(plan, getattr(memory, part)) for part in parts), []).append(rank)
    return [["rank", *parts], *([ranges(ranks), *figures] for figures, ranks in alike.items())]


def rank_rows(plan: Plan, prediction: Prediction, limit: int) -> Rows:
    """Each rank's memory and modules. Of more than `limit` ranks, only those at the ends and the fullest."""
    ranks = range(len(plan.jobs))
    fullest = max(ranks, key=prediction.peak_bytes.__getitem__)
    shown = ranks if len(ranks) <= limit else sorted({*ranks[:2], fullest, *ranks[-2:]})
    rows = [["rank" if shown is ranks else f"rank (of {len(ranks)})", *RANK_MEMORY, "modules"]]
    for rank in shown:
        modules = some([name for stage in plan.stages if stage.pp_rank == rank for name in outline(stage)], 2)
        rows.append([str(rank), *(size(getattr(prediction.memory[rank], part)) for part in RANK_MEMORY), modules])
    return rows


def busiest_stage_lines(plan: Plan) -> list[str]:
    """The collectives and CUDA graph regions of the stage that has most, as a sample of them all."""
    index, stage = max(enumerate(plan.stages), key=lambda each: len(each[1].collectives) + len(each[1].regions))
    lines = [f"Stage {index}'s collectives: {some(stage.collectives, 3)}"] if stage.collectives else []
    return lines + ([f"Stage {index}'s CUDA graph regions: {some(stage.regions, 6)}"] if stage.regions else [])


def comparison_rows(plan: Plan, prediction: Prediction) -> Rows:
    ranks, activations = len(plan.jobs), max(memory.activations for memory in prediction.memory)

    def row(name: str, stages: int, seconds: float, idle: float, held: float) -> list[str]:
        return [name, str(stages // ranks), duration(plan, seconds), f"{idle:.2%}", amount(plan, held)]

    rows = [
        ["schedule", "chunks", "step", "bubble", "activations"],
        row(f"{plan.schedule} (this plan)", len(plan.stages), prediction.step_seconds, prediction.bubble, activations),
    ]
    for other in compare(plan.units, ranks, plan.microbatches, "tuned" if has_model(plan) else "equal"):
        name, stages, seconds = other.schedule, len(other.placement), other.step_seconds
        if (name, stages) == (plan.schedule, len(plan.stages)):
            # The comparison's costs are the planner's before cutting, so even the same cuts would differ a little.
            if other.cuts == plan.cuts or seconds >= 0.98 * prediction.step_seconds:
                continue
            name += " (other cuts)"
        rows.append(row(name, stages, seconds, bubble(plan.units, ranks, plan.microbatches, seconds), other.peak_bytes))
    return rows
