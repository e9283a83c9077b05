"""`pipetrain -m`: Hydra's sweeper and launcher choose and place the jobs."""

import itertools
import json
import math
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from hydra.types import RunMode
from omegaconf import DictConfig

from pipetrain.cli.commands import check_job, new_folder
from pipetrain.cli.job import validated
from pipetrain.cli.sweep.folders import JobFolders
from pipetrain.cli.sweep.results import report
from pipetrain.cli.sweep.task import Stop, SweepTask, numbering
from pipetrain.config import limits, references
from pipetrain.config.composer import Composer, record_overrides, refusing_hydra_errors
from pipetrain.config.composition import Composition, unresolved
from pipetrain.config.load import checked
from pipetrain.config.overrides import Override
from pipetrain.config.repository import PRIMARY
from pipetrain.config.schema import Config
from pipetrain.launch import submitit_jobs
from pipetrain.utils.errors import Interrupted, RefusedError, RunError, disk_problem
from pipetrain.utils.files import writing
from pipetrain.utils.hydra_private import Hydra
from pipetrain.utils.redaction import concealing, hidden_values, variables_in
from pipetrain.utils.run_folder import place_aside

_BEST_TRIAL = "optimization_results.yaml"  # as the Optuna sweeper names it
_TRIED_BEFOREHAND = 200  # jobs whose settings are loaded, in search of one that is not refused


class _SweepComposer(Composer):
    """Hydra's sweeper sees only the swept overrides, and a job that cannot be composed must not stop the others."""

    master: DictConfig
    fixed: list[str]

    def load_configuration(
        self, config_name: str | None, overrides: list[str], run_mode: RunMode, *args: Any, **kwargs: Any
    ) -> DictConfig:
        if run_mode == RunMode.MULTIRUN:
            return self.master
        swept = [item for item in map(Override.parse, overrides) if not item.for_hydra]
        try:
            composition = self.compose([*self.fixed, *map(str, swept)])
            with suppress(RefusedError):
                checked(composition)  # the job's folder is named after the values that it runs with
        except RefusedError:  # the job itself says why
            composition = self.compose(self.fixed, sweep=True)
        record_overrides(composition.config.hydra, swept)
        return composition.config


class Sweep:
    def __init__(self, command: str, config_dir: str | None, arguments: list[str], composition: Composition) -> None:
        self.command, self.composition, self.hydra = command, composition, composition.config.hydra
        self.overrides = [*map(Override.parse, arguments)]
        self.composer = _SweepComposer(config_dir)
        self.composer.master = composition.config

    def run(self) -> int:
        """Runs every job, and returns the exit status."""
        if "WORLD_SIZE" in os.environ and "RANK" in os.environ:
            raise RefusedError("A sweep starts its own ranks. Run it without torchrun or deepspeed.")
        with concealing(hidden_values(variables_in(self.composition.written))):
            with refusing_hydra_errors(), self.composition.resolving():
                self._prepare()
                folder = Path(str(self.hydra.sweep.dir)).expanduser().absolute()
            # Two sweeps started in the same second must not share the folder that is named after it.
            return self._run_in(new_folder(folder, reuse=self.composition.sets("hydra.sweep.dir")))

    def _prepare(self) -> None:
        """Gives the sweeper only the overrides that concern it, and refuses what can be known to fail."""
        options = partial(self.composer.get_group_options, overrides=unresolved(self.hydra.overrides.hydra))
        params, referring = _params(self.hydra.sweeper, options)
        swept = [item for item in self.overrides if item.is_sweep() or any(item.key == param.key for param in params)]
        self.composer.fixed = [str(item) for item in self.overrides if item not in swept]
        self.hydra.overrides.task = [str(item) for item in [*referring, *swept]]
        self.hydra.mode = RunMode.MULTIRUN
        axes = list({item.key: item for item in [*params, *referring, *swept]}.values())
        choices = [axis.choices(options) for axis in axes]
        is_grid = self.hydra.sweeper._target_.endswith("BasicSweeper")
        _check_axes(axes, choices, is_grid)
        # A slip that every job would be refused for is reported once, before any is submitted.
        refusals: list[RefusedError] = []
        if not next(self._accepted(choices, refusals), None) and math.prod(map(len, choices)) <= _TRIED_BEFOREHAND:
            raise refusals[0]
        if is_grid:
            self._refuse_shared_folders(choices)
        submitit_jobs.adjust(self.hydra, self.composition.sets, self._accepted(choices, refusals))

    def _accepted(self, choices: list[list[str]], refusals: list[RefusedError]) -> Iterator[Config]:
        runs_here = self.hydra.runtime.choices["hydra/launcher"] in ("basic", "joblib", "submitit_local")
        for number, job in enumerate(itertools.islice(itertools.product(*choices), _TRIED_BEFOREHAND)):
            try:
                config = validated(self.composer.compose([*self.composer.fixed, *job, *numbering(number, number)]))
                with concealing(references.hidden(config.from_environment)):
                    check_job(self.command, config, paths=runs_here, may_resume=True)
                yield config
            except RefusedError as error:
                refusals.append(error)

    def _refuse_shared_folders(self, choices: list[list[str]]) -> None:
        """A sampler's jobs are not known yet. Where theirs clash, `JobFolders` numbers the folders."""
        name = unresolved(self.hydra.sweep)["subdir"]
        if re.search(r"job\.(num|id)\b", str(name)):
            return
        owners: dict[str, tuple[str, ...]] = {}
        for job in itertools.product(*choices):
            config = self.composer.load_sweep_config(self.composition.config, list(job))
            with Composition(config).resolving():
                folder = os.path.normpath(str(config.hydra.sweep.subdir))
            if folder in owners:
                validated(self.composer.compose([*self.composer.fixed, *job]))  # a slip in it would be the cause
                raise RefusedError(
                    f"hydra.sweep.subdir={name} gives one folder to the jobs '{' '.join(owners[folder])}' and "
                    f"'{' '.join(job)}'. Name every swept key in it, or ${{hydra.job.num}}."
                )
            owners[folder] = job

    def _run_in(self, folder: Path) -> int:
        self.hydra.sweep.dir = references.escaped(str(folder), variables_in(unresolved(self.hydra.sweep)))
        with writing(folder):
            if (best := folder / _BEST_TRIAL).exists():
                print(f"The earlier {_BEST_TRIAL} is now {best.rename(place_aside(folder, _BEST_TRIAL))}.")
            scratch = tempfile.TemporaryDirectory(prefix=".jobs-", dir=folder)
        # A job's node may have other variables.
        self.composer.fixed.append(str(Override.literal("hydra.sweep.dir", str(folder))))
        with scratch:
            shared, composer = Path(scratch.name), self.composer
            folders, gpus = JobFolders.of(folder, shared), submitit_jobs.visible_gpus(self.hydra)
            maximises = unresolved(self.hydra.sweeper).get("direction") in ("maximize", ["maximize"])
            task = SweepTask(self.command, composer.config_dir, composer.fixed, shared, folders, gpus, maximises)
            try:
                with refusing_hydra_errors():
                    Hydra(PRIMARY, composer).multirun(PRIMARY, task, composer.fixed)
            except Stop as stop:
                raise Interrupted(stop.args[0]) from None
            except (RefusedError, RunError):
                raise
            except Exception as error:  # a plugin's own, such as a job that the cluster killed
                cause = disk_problem(error.__cause__ or error) or f"{type(error).__name__}: {error}"
                raise RunError(f"The sweep could not go on: {cause}") from error
            finally:
                rows = [json.loads(file.read_text()) for file in shared.glob("*.json")]
                report(sorted(rows, key=lambda row: row["job"]), folder, self.command)
        return 0 if all(row["status"] == "done" for row in rows) else 1


def _params(sweeper: DictConfig, options: Callable[[str], list[str]]) -> tuple[list[Override], list[Override]]:
    """`hydra.sweeper.params` as the sweeper reads them; and as written, those that choose among references.

    The latter are handed to it as overrides, which it does not resolve, and which win over the former.
    """
    params, referring = [], []
    for key, text in (unresolved(sweeper).get("params") or {}).items():
        params.append(Override.parse(f"{key}={sweeper.params[key]}"))
        written = Override.parse(f"{key}={text}")
        with suppress(RefusedError):  # such as range(${oc.env:SEEDS}), which has no meaning until it is resolved
            counts = {len(each.choices(options)) for each in (written, params[-1])}
            referring += [written] if variables_in(text) and len(counts) == 1 else []
    return params, referring


def _check_axes(axes: list[Override], choices: list[list[str]], is_grid: bool) -> None:
    count = math.prod(map(len, choices))
    if is_grid and count > limits.SWEEP_JOBS:
        raise RefusedError(f"The sweep has more jobs than the limit of {limits.SWEEP_JOBS}.")
    if count == 0:
        raise RefusedError(f"The sweep has no jobs: {axes[choices.index([])]} gives no values.")
    for axis in axes:
        if is_grid and axis.is_sweep() and axis.parsed().is_interval_sweep():
            raise RefusedError(f"{axis} needs a sweeper that samples. Add hydra/sweeper=optuna.")
