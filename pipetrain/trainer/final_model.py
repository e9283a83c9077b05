"""A finished run's `model/` folder."""

from pipetrain.checkpoint import Checkpoint, export
from pipetrain.checkpoint.weights import read_bases, trained_model
from pipetrain.trainer.base_weights import BaseWeights
from pipetrain.trainer.engine import TrainEngine
from pipetrain.utils.run_folder import MODEL


def write_final_model(engine: TrainEngine, checkpoint: Checkpoint, base: BaseWeights) -> None:
    """Rank 0 reads the checkpoint a tensor at a time, so no process holds the whole model."""
    world = engine.world

    def progress() -> None:
        world.activity = "writing the model"

    bases = {**base.values, **read_bases(base.bases, progress)}  # its files may have changed while the run went on
    tensors = trained_model(checkpoint, bases, world.device, progress)
    settings, folder = engine.config.export, world.run_dir / MODEL
    export.write_model(engine.model, engine.data, tensors, settings, checkpoint.step, folder, progress)
