"""Reports where a run's time went: a trace of chosen steps, and planned against measured time at the end."""

import json
import statistics
import time
from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from pipetrain.distributed.exchange import gather_json
from pipetrain.distributed.world import World
from pipetrain.ir.plan import Kind, Plan
from pipetrain.report.plan_text import duration
from pipetrain.runtime.clock import Clock, TimedStep
from pipetrain.schedule import predict
from pipetrain.utils.files import write_whole
from pipetrain.utils.formatting import counted
from pipetrain.utils.run_folder import notice, place_aside

TRACE = "trace.json"
_REMEMBERED_STEPS = 100
_WHOLE, _UPDATE = "step", "update"  # beside the stages' numbers

Seconds = dict[int | str, float]


class Timings:
    """Every rank calls its methods at the same points."""

    def __init__(self, plan: Plan, clock: Clock, world: World, trace_steps: Collection[int]) -> None:
        self._plan, self._clock, self._world, self._traced = plan, clock, world, set(trace_steps)
        self._recent: deque[Seconds] = deque(maxlen=_REMEMBERED_STEPS + 1)
        self._events: list[dict[str, Any]] | None = None
        self._step = 0

    def begin(self, step: int) -> None:
        self._step = step
        self._clock.begin(step, detailed=step in self._traced)

    def end(self) -> None:
        self._clock.end()
        steps = self._clock.collect(wait=self._step in self._traced)
        now = time.time()
        self._recent.extend(map(_totals, steps))
        if self._step in self._traced:
            self._world.activity = "writing the trace"
            everyone = gather_json(list(_events(steps[-1], now - steps[-1].seconds, self._world)), self._world.control)
            if self._world.rank == 0:
                self._write_trace([event for events in everyone for event in events])

    def report(self) -> None:
        self._recent.extend(map(_totals, self._clock.collect(wait=True)))
        steps = list(self._recent)[1:] or list(self._recent)  # the first one also warms up
        if not steps:
            return
        self._world.activity = "comparing times"
        keys = {key for step in steps for key in step}
        medians = [(key, statistics.median(step.get(key, 0.0) for step in steps)) for key in keys]
        everyone = list(map(dict, gather_json(medians, self._world.control)))
        if self._world.rank == 0:
            print(f"Planned against measured time, over {counted(len(steps), 'step')}:")
            print(*(f"  {line}" for line in compare(self._plan, everyone)), sep="\n")
            if self._events:
                print(f"Trace: {self._world.run_dir / TRACE}. Open it in Perfetto or chrome://tracing.")
            if missed := sorted(step for step in self._traced if step > self._step):
                notice(f"log.trace_steps: the run ended at step {self._step}, so it did not trace {missed}.")

    def _write_trace(self, events: list[dict[str, Any]]) -> None:
        path = self._world.run_dir / TRACE
        if self._events is None and path.exists():
            aside = path.rename(place_aside(self._world.run_dir, TRACE))
            notice(f"Moved an earlier run's trace to {aside}.")
        self._events = [*(self._events or ()), *events]
        write_whole(path, json.dumps({"displayTimeUnit": "ms", "traceEvents": self._events}))


def compare(plan: Plan, ranks: Sequence[Seconds]) -> Iterator[str]:
    """`ranks` has each rank's seconds in a typical step. A rank's update is shared among its stages as planned."""
    prediction = predict(plan)
    for index, stage in enumerate(plan.stages):
        share = stage.cost.once / (prediction.once_seconds[stage.pp_rank] or 1.0)
        copies = [own[index] + share * own.get(_UPDATE, 0.0) for own in ranks if index in own]
        planned = duration(plan, prediction.stage_seconds[index])
        measured = duration(plan, statistics.mean(copies or [0]))
        yield f"stage {index} on rank {stage.pp_rank}: planned {planned}, measured {measured}"
    whole = statistics.mean(own[_WHOLE] for own in ranks)
    busy = statistics.mean(sum(own.values()) - own[_WHOLE] for own in ranks)
    yield f"whole step: planned {duration(plan, prediction.step_seconds)}, measured {duration(plan, whole)}"
    yield f"bubble: planned {prediction.bubble:.1%}, measured {max(0.0, 1 - busy / whole):.1%}"


def _totals(step: TimedStep) -> Seconds:
    totals: Seconds = defaultdict(float, {_WHOLE: step.seconds})
    for job, start, end in step.computing:
        if job.kind is not Kind.SYNC_SCALE:  # which mostly waits for the slowest rank
            totals[_UPDATE if job.stage is None else job.stage] += end - start
    return totals


def _events(step: TimedStep, began: float, world: World) -> Iterator[dict[str, Any]]:
    """In Chrome's trace format: a process for each rank, with one row for computing and one for all its jobs."""
    at, rank = world.coordinate, world.rank

    def event(name: str, kind: str, row: int, start: float, end: float, **details: Any) -> dict[str, Any]:
        fields = {"ts": (began + start) * 1e6, "dur": (end - start) * 1e6, "args": {"step": step.number, **details}}
        return {"name": name, "cat": kind, "ph": "X", "pid": rank, "tid": row, **fields}

    title = f"rank {rank} (pp {at['pp']}, dp {at['dp']}, tp {at['tp']})"
    yield {"name": "process_name", "ph": "M", "pid": rank, "args": {"name": title}}
    for row, name in enumerate(("steps", "computing", "jobs, with their waiting")):
        yield {"name": "thread_name", "ph": "M", "pid": rank, "tid": row, "args": {"name": name}}
    yield event(f"step {step.number}", "step", 0, 0.0, step.seconds)
    computing = [span for span in step.computing if span.job.kind is not Kind.SYNC_SCALE]
    for row, spans in ((1, computing), (2, step.jobs)):
        for job, start, end in spans:
            yield event(str(job), job.kind, row, start, end, stage=job.stage, microbatch=job.microbatch)
