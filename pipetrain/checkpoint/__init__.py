"""Sharded checkpoints that are saved in the background and open on any mesh. See docs/checkpoints.md."""

from pipetrain.checkpoint.manager import Checkpoints
from pipetrain.checkpoint.reader import Checkpoint

__all__ = ["Checkpoint", "Checkpoints"]
