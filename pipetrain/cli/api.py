"""`pipetrain.train`: a run from a Python program."""

import os

from pipetrain.cli import commands
from pipetrain.config import references, rules
from pipetrain.config.composer import Composer
from pipetrain.config.overrides import Override
from pipetrain.config.schema import Config
from pipetrain.config.typed import to_config, to_settings
from pipetrain.trainer.summary import Summary
from pipetrain.utils.redaction import concealing


def train(config: Config, run_dir: str | os.PathLike[str] | None = None) -> Summary:
    """Trains as the command does, resuming if `run_dir` holds a checkpoint.

    Raises `RefusedError` or `RunError`. After Ctrl-C or SIGTERM the summary's `stop_signal` is set.
    """
    with concealing(references.hidden(config.from_environment)):
        rules.check(to_config(to_settings(config)))  # the program may have changed it since it was loaded
        folder = [] if run_dir is None else [str(Override.literal("hydra.run.dir", os.fspath(run_dir)))]
        return commands.train(config, Composer().compose(folder).resolve_run_dir())
