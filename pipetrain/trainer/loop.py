"""The training loop, as each rank runs it."""

import math
import statistics
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from pipetrain.checkpoint import Checkpoints
from pipetrain.config.record import settings_of
from pipetrain.config.schema import Config
from pipetrain.distributed.world import World
from pipetrain.optim.lr_schedule import LrSchedule
from pipetrain.report import plan_view
from pipetrain.report.run_logger import RunLogger
from pipetrain.report.timings import Timings
from pipetrain.runtime.step import StepResult
from pipetrain.trainer import resuming
from pipetrain.trainer.engine import TrainEngine
from pipetrain.trainer.state import TrainState
from pipetrain.trainer.summary import Summary
from pipetrain.utils.errors import RefusedError, RunError
from pipetrain.utils.run_folder import notice
from pipetrain.utils.tracebacks import LoadingError

_RECENT_STEPS = 100  # that the summary's figures are taken from


def train(config: Config, world: World) -> Summary:
    checkpoints = Checkpoints(config.checkpoint, world, settings_of(config))
    engine, start = resuming.prepare(config, world, checkpoints)
    step, total = start.step, start.total_steps
    schedule = LrSchedule(config.lr_schedule, engine.optimizer, start.schedule_start)
    if start.checkpoint:
        schedule.load_state_dict(start.checkpoint.state.get("schedule", {}))

    def goes_on() -> bool:
        return total is None or step < total

    if goes_on():
        schedule.rate(step + 1, total)  # it may refuse the schedule, and must do so before the run folder changes
    state = TrainState(engine, checkpoints, start, schedule)
    state.restore()
    timings = Timings(engine.plan, engine.runner.clock, world, config.log.trace_steps)
    recent: deque[dict[str, Any]] = deque(maxlen=_RECENT_STEPS)
    evaluation: dict[str, float] = {}
    stop_signal = None
    if world.rank == 0:
        plan_view.write_plan(engine.plan, world.run_dir)  # first, as it shows that the folder is a run's
    with ExitStack() as stack:
        logger = stack.enter_context(RunLogger(config.log, world.run_dir, step + 1, total)) if world.rank == 0 else None
        stack.enter_context(_finishing_save(checkpoints, world))
        while goes_on() and stop_signal is None:
            try:
                lr = schedule.rate(step + 1, total)
            except RefusedError:  # a stream has outlasted the schedule
                state.save(step, last=True)
                raise
            step, started = step + 1, time.perf_counter()
            timings.begin(step)
            world.activity = "waiting for data"
            batch = next(engine.loader)
            total = engine.loader.total_steps(step)
            result = engine.step(step, batch, lr)
            stop_signal = result.stop_signal
            recent.append(_metrics(step, lr, result, batch.samples, time.perf_counter() - started))
            timings.end()
            if logger:
                logger.expect(total)
                logger.record(recent[-1])
            if goes_on() and _is_due(step, config.train.eval_every):
                evaluation = _evaluate(engine, step, logger)
                schedule.observe(step, evaluation)
            checkpoints.poll()
            if _is_due(step, config.checkpoint.every) and goes_on() and stop_signal is None:
                state.save(step, last=False)
        state.save(step, last=True)
        if not goes_on():  # after the save, so that a fault in evaluation loses no training
            evaluation = _evaluate(engine, step, logger)
    if not goes_on():
        state.write_model()
    timings.report()
    summary = _summarise(step, recent, evaluation, stop_signal)
    if world.rank == 0:
        if recent and all(line["skipped"] for line in recent):
            notice(f"Warning: the last {len(recent)} steps were all skipped: no labels, or gradients not finite.")
        print(f"{'Saved and stopped' if goes_on() else 'Finished'} after step {step}. Run folder: {world.run_dir}")
    return summary


@contextmanager
def _finishing_save(checkpoints: Checkpoints, world: World) -> Iterator[None]:
    """A fault in the data leaves the ranks sound, so a checkpoint that is being written need not be lost."""
    try:
        yield
    except (LoadingError, RefusedError):
        activity = world.activity
        with suppress(RunError):  # the data's fault is the one to show
            checkpoints.wait()
        world.activity = activity
        raise


def _is_due(step: int, every: int | None) -> bool:
    return bool(every and step % every == 0)


def _evaluate(engine: TrainEngine, step: int, logger: RunLogger | None) -> dict[str, float]:
    if not engine.data.has_eval:
        return {}
    result = engine.evaluate()
    evaluation = {f"eval_{name}": value for name, value in {"loss": result.loss, **result.metrics}.items()}
    if logger:
        logger.amend(step, evaluation)
    return evaluation


def _metrics(step: int, lr: float, result: StepResult, samples: int, seconds: float) -> dict[str, Any]:
    line = {
        "step": step,
        "loss": result.loss,
        "grad_norm": result.grad_norm,
        "lr": lr,
        "loss_scale": result.loss_scale,
        "skipped": result.skipped,
        "step_seconds": seconds,
        "samples_per_second": samples / seconds,
        "tokens_per_second": result.tokens / seconds if result.tokens else None,
        "peak_memory_bytes": result.peak_memory_bytes,
    }
    return line | {name: value for name, value in result.metrics.items() if name not in line}


def _summarise(steps: int, lines: Sequence[dict[str, Any]], evaluation: dict[str, float], stop: int | None) -> Summary:
    def median(name: str) -> float | None:
        known = [line[name] for line in lines if line[name] is not None]
        return statistics.median(known) if known else None

    loss = next((line["loss"] for line in reversed(lines) if math.isfinite(line["loss"])), None)
    speeds = median("samples_per_second"), median("tokens_per_second")
    return Summary(steps, loss, evaluation.get("eval_loss"), *speeds, stop)
