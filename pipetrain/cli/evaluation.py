"""`pipetrain eval` and `pipetrain predict`: the folder that they write to, and their launch."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from pipetrain.cli import commands
from pipetrain.config.composition import Composition
from pipetrain.config.schema import Config
from pipetrain.utils import run_folder

_TASKS = {"eval": "pipetrain.trainer.evaluation.evaluate", "predict": "pipetrain.trainer.evaluation.predict"}


def evaluate(command: str, config: Config, composition: Composition) -> None:
    """A training run's folder gains the result, and keeps its own record. The run may still be going on."""
    folder = composition.run_dir
    is_a_runs = composition.sets("hydra.run.dir") and (run_folder.is_live(folder) or run_folder.is_training_run(folder))
    commands.check_job(command, config, may_resume=is_a_runs or bool(run_folder.resume_path(config.checkpoint.resume)))
    place: AbstractContextManager[Path] = nullcontext(folder)
    with place if is_a_runs else commands.side_folder(command, config, composition) as folder:
        commands.launch_job(_TASKS[command], config, folder)
