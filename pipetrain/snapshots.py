"""What a checkpoint holds of a training job, and how the job continues from one."""

import dataclasses

from pipetrain.checkpoint import Checkpoints, export
from pipetrain.checkpoint.reader import MODEL_PREFIX
from pipetrain.data.loader import Position
from pipetrain.errors import RefusedError
from pipetrain.run_folder import MODEL
from pipetrain.runtime.scaler import Scaler
from pipetrain.training import Training


class Snapshots:
    """There is no random state to save: dropout and data order follow from the seed, the step and the position."""

    def __init__(self, training: Training) -> None:
        self._training = training
        shapes = {name: held.shape for name, held in training.store.holdings.items()}
        self.checkpoints = Checkpoints(training.config, training.world, shapes)

    def restore(self) -> tuple[int, Position]:
        """Sets the weights, from a checkpoint if there is one. Returns the steps done and the place in the data."""
        training, store = self._training, self._training.store
        checkpoint = self.checkpoints.find()
        if checkpoint is None:
            training.start_afresh()
            return 0, Position()
        training.world.activity = "loading a checkpoint"
        state, optimizer = checkpoint.state, training.config.optim.target["_target_"]
        if state["optimizer"] != optimizer:
            raise RefusedError(
                f"{checkpoint.path} holds the state of {state['optimizer']}, but optim is {optimizer}. To start again "
                "from its weights, export them and name them in train.init_from, with another run folder."
            )
        checkpoint.load({MODEL_PREFIX + name: store.shard(name, tensor) for name, tensor in store.tensors.items()})
        training.engine.load(checkpoint)
        if state["amp"] == training.config.amp.kind:
            training.stepper.scaler = Scaler(**state["scaler"])
        return checkpoint.step, Position(**state["position"])

    def save(self, step: int, position: Position, *, last: bool) -> None:
        training = self._training
        shards = {MODEL_PREFIX + name: shard for name, shard in training.store.weight_shards().items()}
        state = {
            "position": dataclasses.asdict(position),
            "amp": training.config.amp.kind,
            "scaler": dataclasses.asdict(training.stepper.scaler),
            "optimizer": training.config.optim.target["_target_"],
            **export.describe(training.model, training.data),
        }
        self.checkpoints.save(step, shards | training.engine.state_shards(), state, wait=last)

    def write_model(self) -> None:
        """Rank 0 reads the last checkpoint a tensor at a time, so no process holds the whole model."""
        training, checkpoint = self._training, self.checkpoints.newest()
        if training.world.rank == 0 and checkpoint is not None:

            def progress() -> None:
                training.world.activity = "writing the model"

            export.write_model(training.model, training.data, checkpoint, training.world.run_dir / MODEL, progress)
