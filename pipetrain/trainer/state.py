"""What a checkpoint holds of a training job, and how the job continues from one."""

from pipetrain.checkpoint import Checkpoint, Checkpoints, export
from pipetrain.checkpoint.reader import MODEL_PREFIX
from pipetrain.runtime.scaler import Scaler
from pipetrain.trainer.engine import TrainEngine
from pipetrain.trainer.resuming import Start, record_rules
from pipetrain.utils.files import select
from pipetrain.utils.run_folder import MODEL, notice

_SCALER_FIELDS = "scale", "hysteresis", "good_steps", "hopeless_steps"


class TrainState:
    """There is no random state to save: dropout and data order follow from the seed, the step and the position."""

    def __init__(self, training: TrainEngine, checkpoints: Checkpoints, start: Start) -> None:
        self._training, self._checkpoints, self._start = training, checkpoints, start

    def restore(self) -> None:
        """Sets the weights, from a checkpoint if there is one. Only then does anything in the run folder change."""
        training, checkpoint = self._training, self._start.checkpoint
        if checkpoint is None:
            training.start_afresh()
        else:
            self._load(checkpoint)
        self._checkpoints.adopt()
        for message in self._start.notices if training.world.rank == 0 else ():
            notice(message)

    def _load(self, checkpoint: Checkpoint) -> None:
        training, store = self._training, self._training.store
        training.world.activity = "loading a checkpoint"
        checkpoint.load({MODEL_PREFIX + name: store.shard(name, tensor) for name, tensor in store.tensors.items()})
        training.engine.load(checkpoint, self._checkpoints.settings)
        training.loader.load_state_dict(self._start.loader_state)
        if checkpoint.state["amp"] == training.config.amp.kind:
            training.stepper.scaler = Scaler(*(checkpoint.state["scaler"][name] for name in _SCALER_FIELDS))

    def save(self, step: int, *, last: bool) -> None:
        training = self._training
        shards = {MODEL_PREFIX + name: shard for name, shard in training.store.weight_shards().items()}
        state = {
            "position": training.loader.state_dict(),
            "schedule_start": self._start.schedule_start,
            **record_rules(training.rules),
            "identity": self._start.identity,
            "amp": training.config.amp.kind,
            "scaler": select(training.stepper.scaler, *_SCALER_FIELDS),
            "optimizer": training.config.optim.target["_target_"],
            **export.describe(training.model, training.data),
        }
        self._checkpoints.save(step, shards | training.engine.state_shards(), state, wait=last)

    def write_model(self) -> None:
        """Rank 0 reads the last checkpoint a tensor at a time, so no process holds the whole model."""
        training, world = self._training, self._training.world
        if world.rank != 0:
            return

        def progress() -> None:
            world.activity = "writing the model"

        self._checkpoints.confirm_place()
        try:
            if checkpoint := self._checkpoints.newest():
                export.write_model(training.model, training.data, checkpoint, world.run_dir / MODEL, progress)
        finally:
            self._checkpoints.confirm_place()  # a move is the cause of whatever else went wrong
