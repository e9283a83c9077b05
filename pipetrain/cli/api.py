"""`pipetrain.train`: a run from a Python program."""

import os
import signal
from collections.abc import Callable, Sequence
from typing import Any

from pipetrain.cli import commands
from pipetrain.cli.job import without_quickstart
from pipetrain.config import references, rules
from pipetrain.config.composer import Composer
from pipetrain.config.overrides import Override
from pipetrain.config.schema import Config
from pipetrain.config.typed import to_config, to_settings
from pipetrain.trainer.summary import Summary
from pipetrain.utils.errors import Interrupted, RefusedError
from pipetrain.utils.redaction import concealing


def train(
    config: Config,
    run_dir: str | os.PathLike[str] | None = None,
    *,
    model: Any = None,  # an nn.Module; naming the type would import torch
    train_data: Any = None,
    eval_data: Any = None,
    collate: Callable[[list[Any]], Any] | None = None,
    loss: Callable[[Any, Any], Any] | None = None,
    callbacks: Sequence[Any] | None = None,
) -> Summary:
    """Trains as the command does, resuming if `run_dir` holds a checkpoint.

    The objects stand in for the config's `_target_`s. The ranks get copies, and `model` then gets the trained weights.
    Raises `RefusedError` or `RunError`. After Ctrl-C or SIGTERM the summary's `stop_signal` is set.
    """
    if not isinstance(config, Config):
        raise RefusedError(f"config is a {type(config).__name__}. Pass what pipetrain.load_config makes of it.")
    named = {"model": model, "train_data": train_data, "eval_data": eval_data, "collate": collate, "loss": loss}
    given = {name: item for name, item in (named | {"callbacks": callbacks}).items() if item is not None}
    with concealing(references.hidden(config.from_environment)):
        if given:
            from pipetrain.cli import objects  # imports torch

            config = objects.with_objects(config if model is None else without_quickstart(config), given)
        rules.check(to_config(to_settings(config)))  # the program may have changed it since it was loaded
        folder = [] if run_dir is None else [str(Override.literal("hydra.run.dir", os.fspath(run_dir)))]
        composition = Composer().compose(folder).resolve_run_dir()
        try:
            return objects.train(config, composition, given) if given else commands.train(config, composition)
        except Interrupted as error:  # before there was anything to save, or for the second time
            if error.signal == signal.SIGINT:
                raise KeyboardInterrupt from None
            raise
