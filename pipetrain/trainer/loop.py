"""The training loop, as each rank runs it."""

import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from pipetrain.checkpoint import Checkpoints
from pipetrain.config.record import settings_of
from pipetrain.config.schema import Config
from pipetrain.distributed.world import World
from pipetrain.optim.lr_schedule import LrSchedule
from pipetrain.report import plan_view
from pipetrain.report.run_logger import RunLogger
from pipetrain.report.timings import Timings
from pipetrain.report.trackers.processes import Trackers
from pipetrain.runtime.step import StepResult
from pipetrain.trainer import resuming
from pipetrain.trainer.build import KnownCause
from pipetrain.trainer.callbacks import Callbacks
from pipetrain.trainer.early_stopping import EarlyStopping
from pipetrain.trainer.late_refusals import LateRefusal, starting_again
from pipetrain.trainer.state import TrainState
from pipetrain.trainer.summary import Summary
from pipetrain.utils.errors import RefusedError, RunError
from pipetrain.utils.run_folder import METRICS, notice
from pipetrain.utils.tracebacks import LoadingError

_RECENT_STEPS = 100  # that the summary's figures are taken from


def train(config: Config, world: World) -> Summary:
    with Trackers(config, world) as trackers:
        summary = starting_again(partial(_Loop, config, world, Callbacks(config, world))).run(trackers)
        trackers.finish(summary.to_json())
    return summary


class _Loop:
    def __init__(self, config: Config, world: World, callbacks: Callbacks, no_graph: KnownCause | None) -> None:
        """Whatever refuses the run here does so before the run folder changes."""
        self._config, self._world, self._callbacks = config, world, callbacks
        self._checkpoints = checkpoints = Checkpoints(config.checkpoint, world, settings_of(config))
        self._engine, start = resuming.prepare(config, world, checkpoints, no_graph)
        self._start, self._step, self._total = start, start.step, start.total_steps
        self._stopping = EarlyStopping(self._engine, checkpoints, start, self._callbacks)
        self._schedule = LrSchedule(config.lr_schedule, self._engine.optimizer, start.schedule_start)
        if start.checkpoint:
            self._schedule.load_state_dict(start.checkpoint.state.get("schedule", {}))
        if self._goes_on():
            self._schedule.rate(self._step + 1, self._total)  # it may refuse the schedule
            if config.lr_schedule.target:
                evaluates = bool(config.train.eval_every or config.train.callbacks)
                self._schedule.check_monitor(self._engine.evaluation_metrics(), evaluates=evaluates)
        self._state = TrainState(self._engine, checkpoints, start, self._schedule, self._stopping)
        self._timings = Timings(self._engine.plan, self._engine.runner.clock, world, config.log.trace_steps)
        self._logger: RunLogger | None = None
        self._recent: deque[dict[str, Any]] = deque(maxlen=_RECENT_STEPS)
        self._evaluation: dict[str, float] = {}
        self._evaluated, self._saved = -1, start.step  # the last steps that were
        self._stop_signal: int | None = None
        self._hidden_outputs = {"loss"}  # those that need no further warning

    def run(self, trackers: Trackers) -> Summary:
        world, callbacks = self._world, self._callbacks
        self._state.restore()
        with ExitStack() as stack:
            if world.rank == 0:
                plan_view.write_plan(self._engine.plan, world.run_dir)  # first, as it shows that the folder is a run's
                logger = RunLogger(self._config.log, world.run_dir, self._step + 1, self._total)
                self._logger = stack.enter_context(logger)
                trackers.start(self._step + 1)
            stack.enter_context(_finishing_save(self._checkpoints, world))
            callbacks.start(self._step, self._total, has_eval=self._engine.data.has_eval)
            while self._trains_on():
                if self._take_step():
                    self._evaluate_and_save()
                else:
                    self._leave_graph()
            self._state.save(self._step, wait=True)
            if is_finished := not self._goes_on():  # after the save, so that a fault in evaluation loses no training
                self._evaluate(counts=_is_due(self._step, self._config.train.eval_every))
            self._state.amend()
            self._tell_saved()
        if is_finished:
            self._state.write_model()
        self._timings.report()
        summary = self._summarise(is_finished=is_finished)
        callbacks.tell("on_end", summary)
        callbacks.check()
        return summary

    def _has_steps_left(self) -> bool:
        return self._total is None or self._step < self._total

    def _goes_on(self) -> bool:
        """Whether the run is unfinished."""
        return self._has_steps_left() and not self._stopping.reason

    def _trains_on(self) -> bool:
        return self._goes_on() and self._stop_signal is None and not self._callbacks.failure

    def _take_step(self) -> bool:
        """False if no graph holds its batch, which then comes again."""
        engine = self._engine
        try:
            lr = self._schedule.rate(self._step + 1, self._total)
        except RefusedError:  # a stream has outlasted the schedule
            self._state.save(self._step, wait=True)
            raise
        self._step, started = self._step + 1, time.perf_counter()
        self._timings.begin(self._step)
        self._world.activity = "waiting for data"
        batch = next(engine.loader)
        try:
            result = engine.step(self._step, batch, lr)
        except LateRefusal:
            engine.loader.put_back(batch)
            self._step -= 1
            return False
        self._total = engine.loader.total_steps(self._step)
        self._stop_signal = result.stop_signal
        line = _metrics(self._step, lr, result, batch.samples, time.perf_counter() - started)
        self._recent.append(self._with_outputs(line, result.metrics))
        self._timings.end()
        if self._logger:
            self._logger.expect(self._total)
            self._logger.record(self._recent[-1])
        self._callbacks.step(self._recent[-1], self._total)
        return True

    def _leave_graph(self) -> None:
        """The weights reach the eager stages through a checkpoint, which also keeps the progress if these refuse."""
        engine, config, step = self._engine, self._config, self._step
        if step > self._start.step:
            self._state.save(step, wait=True)
            self._tell_saved()
            self._state.amend()
        start = replace(self._start, step=step, checkpoint=self._checkpoints.newest())
        observed = self._schedule.state_dict()
        del self._state, self._schedule  # they keep the graph's optimizer and weights alive
        try:
            engine.leave_graph(has_trained=step > 0)
        except RefusedError as error:
            raise RefusedError(f"{error}\nStep {step} is saved." if step else str(error)) from error.__cause__
        self._schedule = LrSchedule(config.lr_schedule, engine.optimizer, start.schedule_start)
        self._schedule.load_state_dict(observed)
        if step > start.schedule_start:
            self._schedule.rate(step, self._total)  # only then does it take in evaluations
        self._state = TrainState(engine, self._checkpoints, start, self._schedule, self._stopping)
        self._state.load()
        self._timings = Timings(engine.plan, engine.runner.clock, self._world, config.log.trace_steps)
        if self._world.rank == 0:
            plan_view.write_plan(engine.plan, self._world.run_dir)

    def _with_outputs(self, line: dict[str, Any], outputs: Mapping[str, float]) -> dict[str, Any]:
        for name in sorted((outputs.keys() & line.keys()) - self._hidden_outputs):
            self._hidden_outputs.add(name)
            if self._world.rank == 0:
                notice(f"Warning: the output '{name}' is not recorded, as {METRICS} has its own '{name}'. Rename it.")
        return line | {name: value for name, value in outputs.items() if name not in line}

    def _evaluate_and_save(self) -> None:
        """What is due or asked for after a step. The run's last save and evaluation are left to `run`."""
        step, asked = self._step, self._callbacks.asked
        if self._has_steps_left() and (_is_due(step, self._config.train.eval_every) or "evaluate" in asked):
            self._evaluate(counts=True)
        self._checkpoints.poll()
        is_due = _is_due(step, self._config.checkpoint.every) or "save" in asked or step == self._stopping.kept_step
        if is_due and self._trains_on():
            self._state.save(step, wait=self._callbacks.hear("on_save"))  # they get a whole checkpoint
            self._tell_saved()

    def _evaluate(self, *, counts: bool) -> None:
        """One that is made only because the run ends does not count, so that a longer run goes on as if unbroken."""
        if not self._engine.data.has_eval or self._evaluated == self._step:
            return
        result = None
        with suppress(LateRefusal):
            result = self._engine.evaluate()
        if is_late := result is None:
            self._leave_graph()
        result, self._evaluated = result or self._engine.evaluate(), self._step
        self._evaluation = result.as_evaluation()
        self._stopping.observe(self._step, self._evaluation, counts=counts)
        if counts:
            self._schedule.observe(self._step, self._evaluation)
        if self._logger:
            self._logger.amend(self._step, self._evaluation)
        self._callbacks.tell("on_evaluation", self._evaluation)
        if is_late:  # the step was saved before its evaluation
            self._state.amend()

    def _tell_saved(self) -> None:
        if self._saved != self._step:
            self._saved = self._step
            self._callbacks.tell("on_save", self._checkpoints.path_of(self._step))

    def _summarise(self, *, is_finished: bool) -> Summary:
        stopping, recent, is_early = self._stopping, self._recent, is_finished and self._has_steps_left()
        if self._world.rank == 0:
            if recent and all(line["skipped"] for line in recent):
                notice(f"Warning: the last {len(recent)} steps were all skipped: no labels, or gradients not finite.")
            for line in stopping.describe(is_early=is_early) if is_finished else ():
                print(line)
            ending = "Finished" if is_finished else "Saved and stopped"
            print(f"{ending} after step {self._step}. Run folder: {self._world.run_dir}")
        rest = {"stop_signal": self._stop_signal, "stopped_early": is_early, **stopping.summary()}
        return Summary.of(self._step, recent, self._evaluation, **rest)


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


def _metrics(step: int, lr: float, result: StepResult, samples: int, seconds: float) -> dict[str, Any]:
    return {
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
