"""plan.json."""

import json
import math
from typing import Any

from pipetrain.config.search import as_overrides
from pipetrain.ir.hardware import Hardware
from pipetrain.ir.plan import Bucket, Job, Plan, Stage
from pipetrain.ir.search import Trial
from pipetrain.schedule import Prediction
from pipetrain.utils.files import select

FORMAT = 1
RANK_MEMORY = "weights", "gradients", "optimizer", "activations", "working", "total"
_STAGE_MEMORY = "weights", "gradients", "optimizer", "working", "working_by_kind", "updating"
_HARDWARE = "device", "name", "devices", "devices_per_node", "multiprocessors"
_RATES = "tflops", "matmul_efficiency", "fp32_tflops", "memory_gb_per_s", "link_gb_per_s", "network_gb_per_s"
_RUN = "samples", "tokens", "steps", "checkpoint_bytes", "disk_bytes", "host_bytes", "parameters", "trained_parameters"
_TIMES = "forward", "backward_input", "backward_weight"
_COST = *_TIMES, "activation_bytes", "deferred_bytes", "latency", "once", "sends_early"


def render_json(plan: Plan, prediction: Prediction) -> str:
    document = {
        "format": FORMAT,
        "schedule": plan.schedule,
        "capture": plan.capture,
        "microbatches": plan.microbatches,
        "chunks": len(plan.stages) // len(plan.jobs),
        "mesh": {"pp": len(plan.jobs), "dp": plan.dp, "tp": plan.tp, "zero": plan.zero},
        "bubble": prediction.bubble,
        "step_seconds": prediction.step_seconds,
        "fits": max(prediction.peak_bytes) <= plan.memory_limit if plan.memory_limit < math.inf else None,
        "memory_limit": plan.memory_limit if plan.memory_limit < math.inf else None,
        "tokens_per_second": plan.run.tokens / prediction.step_seconds if plan.run and plan.run.tokens else None,
        "hardware": plan.hardware and _hardware(plan.hardware),
        "overrides": plan.choice and as_overrides(plan.choice.settings),
        "run": plan.run and select(plan.run, *_RUN),
        "memory": [select(memory, *RANK_MEMORY) for memory in prediction.memory],
        "notes": plan.notes,
        "search": plan.search and [_trial(trial) for trial in plan.search.trials],
        "stages": [_stage(stage, busy) for stage, busy in zip(plan.stages, prediction.stage_seconds, strict=True)],
        "buckets": [_bucket(bucket, plan) for bucket in plan.buckets],
        "jobs": [[_job(job) for job in jobs] for jobs in plan.jobs],
    }
    # A line for each key: the figures can be read with `head`, and a large plan is not mostly indentation.
    lines = (f"  {json.dumps(key)}: {json.dumps(value, allow_nan=False)}" for key, value in document.items())
    return "{\n" + ",\n".join(lines) + "\n}\n"


def _hardware(hardware: Hardware) -> dict[str, Any]:
    memory = hardware.memory / 2**30 if hardware.memory < math.inf else None
    return select(hardware, *_HARDWARE, *_RATES) | {"memory_gib": memory}


def _trial(trial: Trial) -> dict[str, Any]:
    figures = select(trial, "step_seconds", "peak_bytes", "fits", "is_planned")
    return {"overrides": as_overrides(trial.candidate.settings), **figures}


def _stage(stage: Stage, busy_seconds: float) -> dict[str, Any]:
    return {
        "pp_rank": stage.pp_rank,
        "busy_seconds": busy_seconds,
        "cost": select(stage.cost, *_COST),
        "memory": select(stage.memory, *_STAGE_MEMORY),
        "forward_bytes": stage.forward_bytes,
        "backward_bytes": stage.backward_bytes,
        "collectives": stage.collectives,
        "regions": stage.regions,
        "parameter_count": stage.parameter_count,
        "parameters": dict(stage.parameters),
        "ops": [select(op, "name", "role", "module", "placement") for op in stage.ops],
    }


def _job(job: Job) -> dict[str, Any]:
    optional = {key: value for key, value in select(job, "peer", "bucket", "during").items() if value is not None}
    return select(job, "kind", "stage", "microbatch") | optional


def _bucket(bucket: Bucket, plan: Plan) -> dict[str, Any]:
    """`split` marks a tied weight whose holders each update a part."""
    return select(bucket, "stages", "parameters", "bytes") | {"split": bucket.policy.shard_optimizer and plan.dp == 1}
