"""plan.json."""

import json
from dataclasses import asdict
from typing import Any

from pipetrain.ir.plan import Job, Plan, Stage
from pipetrain.schedule import Prediction

FORMAT = 1


def render_json(plan: Plan, prediction: Prediction) -> str:
    document = {
        "format": FORMAT,
        "schedule": plan.schedule,
        "microbatches": plan.microbatches,
        "chunks": len(plan.stages) // len(plan.jobs),
        "mesh": {"pp": len(plan.jobs), "dp": plan.dp, "tp": plan.tp, "zero": plan.zero},
        "bubble": prediction.bubble,
        "step_seconds": prediction.step_seconds,
        "memory": [{**asdict(memory), "total": memory.total} for memory in prediction.memory],
        "notes": plan.notes,
        "stages": [_stage(stage, busy) for stage, busy in zip(plan.stages, prediction.stage_seconds, strict=True)],
        "buckets": [asdict(bucket) for bucket in plan.buckets],
        "jobs": [[_job(job) for job in jobs] for jobs in plan.jobs],
    }
    # A line for each key: the figures can be read with `head`, and a large plan is not mostly indentation.
    lines = (f"  {json.dumps(key)}: {json.dumps(value, allow_nan=False)}" for key, value in document.items())
    return "{\n" + ",\n".join(lines) + "\n}\n"


def _stage(stage: Stage, busy_seconds: float) -> dict[str, Any]:
    return {
        "pp_rank": stage.pp_rank,
        "busy_seconds": busy_seconds,
        "cost": asdict(stage.cost),
        "memory": asdict(stage.memory),
        "forward_bytes": stage.forward_bytes,
        "backward_bytes": stage.backward_bytes,
        "collectives": stage.collectives,
        "regions": stage.regions,
        "parameter_count": stage.parameter_count,
        "parameters": dict(stage.parameters),
        "ops": [vars(op) for op in stage.ops],
    }


def _job(job: Job) -> dict[str, Any]:
    return {key: value for key, value in vars(job).items() if value is not None or key in ("stage", "microbatch")}
