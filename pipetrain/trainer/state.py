"""What a checkpoint holds of a training job, and how the job continues from one."""

from contextlib import nullcontext
from typing import Any

from pipetrain.checkpoint import Checkpoint, Checkpoints, export
from pipetrain.checkpoint.weights import describe_frozen, own_weights, read_bases, trained_model
from pipetrain.optim.lr_schedule import LrSchedule
from pipetrain.runtime.scaler import Scaler
from pipetrain.trainer.base_weights import find_base_weights
from pipetrain.trainer.build import record_choice
from pipetrain.trainer.early_stopping import EarlyStopping
from pipetrain.trainer.engine import TrainEngine
from pipetrain.trainer.resuming import Start, record_cause, record_rules
from pipetrain.utils.files import select
from pipetrain.utils.run_folder import MODEL, notice

_SCALER_FIELDS = "scale", "hysteresis", "good_steps", "hopeless_steps"


class TrainState:
    """Dropout and data order need no saved state: they follow from the seed, the step and the position."""

    def __init__(
        self, engine: TrainEngine, checkpoints: Checkpoints, start: Start, schedule: LrSchedule, stopping: EarlyStopping
    ) -> None:
        self._engine, self._checkpoints, self._start, self._schedule = engine, checkpoints, start, schedule
        self._stopping, self._is_unevaluated = stopping, False
        self._saved = start.step, self._amendable()
        self._base = find_base_weights(engine, checkpoints.ranks, start.checkpoint)

    def restore(self) -> None:
        """Sets the weights, from a checkpoint if there is one. Only then does anything in the run folder change."""
        engine = self._engine
        self.load()
        if self._start.checkpoint:
            engine.loader.load_state_dict(self._start.loader_state)
        if self._owes_evaluation():
            engine.evaluate()
        self._checkpoints.adopt()
        for message in (*self._start.notices, *self._stopping.notices) if engine.world.rank == 0 else ():
            notice(message)

    def load(self) -> None:
        """All but the place in the data."""
        engine, store, checkpoint = self._engine, self._engine.store, self._start.checkpoint
        if checkpoint is None:
            return engine.start_afresh()
        engine.world.activity = "loading a checkpoint"
        store.load(checkpoint, {**self._base.values, **own_weights(checkpoint), **engine.model.frozen_values})
        engine.optimizer.load(checkpoint, self._checkpoints.settings)
        if checkpoint.state["amp"] == engine.config.amp.kind:
            engine.stepper.scaler = Scaler(*(checkpoint.state["scaler"][name] for name in _SCALER_FIELDS))
        self._is_unevaluated = bool(engine.eager_state and engine.eager_state.load(checkpoint))

    def _owes_evaluation(self) -> bool:
        """A run's last evaluation follows its save. An unbroken run would go on from the state that it leaves."""
        start, every = self._start, self._engine.config.train.eval_every
        is_due = bool(every and start.step % every == 0 and self._engine.data.has_eval)
        return self._is_unevaluated and is_due and start.is_same_job and start.total_steps != start.step

    def save(self, step: int, *, wait: bool) -> None:
        engine = self._engine
        in_bases = {name for base in self._base.bases for name in base.keys | base.converted}
        shards = engine.store.weight_shards(without={*in_bases, *engine.model.frozen_values})
        shards += engine.optimizer.state_shards()
        shards += engine.eager_state.shards() if engine.eager_state else []
        with engine.eager_state.model.with_built_buffers() if engine.eager_state else nullcontext():
            described = export.describe(engine.model, engine.data)
        state = {
            "position": engine.loader.state_dict(),
            "schedule_start": self._start.schedule_start,
            **self._amendable(),
            **record_rules(engine.rules),
            "identity": self._start.identity,
            "search": record_choice(engine.plan),
            "no_graph": record_cause(engine),
            "amp": engine.config.amp.kind,
            "scaler": select(engine.stepper.scaler, *_SCALER_FIELDS),
            "optimizer": engine.config.optim.target["_target_"],
            "bases": list(map(vars, self._base.bases)),
            "frozen": describe_frozen(engine.store.param_specs, in_bases),
            "export": vars(engine.config.export),
            **described,
        }
        self._checkpoints.save(step, shards, state, wait=wait)
        if step != self._saved[0]:  # a step is saved only once
            self._saved = step, self._amendable()

    def amend(self) -> None:
        """Adds to the last checkpoint what has happened since it was saved: an evaluation, or a callback's stop."""
        if (values := self._amendable()) != self._saved[1]:
            self._checkpoints.amend(values)

    def _amendable(self) -> dict[str, Any]:
        return {"schedule": self._schedule.state_dict(), **self._stopping.state_dict()}

    def write_model(self) -> None:
        if self._engine.world.rank != 0:
            return
        self._checkpoints.confirm_place()
        best = self._stopping.kept_step
        try:
            if checkpoint := self._checkpoints.newest() if best is None else self._checkpoints.verified(best):
                self._export(checkpoint)
        finally:
            self._checkpoints.confirm_place()  # a move is the cause of whatever else went wrong

    def _export(self, checkpoint: Checkpoint) -> None:
        """It reads the checkpoint a tensor at a time, so no process holds the whole model."""
        engine, world, base = self._engine, self._engine.world, self._base

        def progress() -> None:
            world.activity = "writing the model"

        bases = {**base.values, **read_bases(base.bases, progress)}  # its files may have changed while the run went on
        tensors = trained_model(checkpoint, bases, world.device, progress)
        settings, folder = engine.config.export, world.run_dir / MODEL
        export.write_model(engine.model, engine.data, tensors, settings, checkpoint.step, folder, progress)
