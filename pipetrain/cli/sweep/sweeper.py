"""`pipetrain -m`: Hydra's sweeper and launcher choose and place the jobs."""

import itertools
import json
import math
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from hydra._internal.callbacks import Callbacks
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.core.utils import configure_log
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig

from pipetrain.cli.commands import new_folder
from pipetrain.cli.sweep.folders import JobFolders
from pipetrain.cli.sweep.results import report
from pipetrain.cli.sweep.task import Stop, SweepTask, unresolved
from pipetrain.config import limits, references, rules
from pipetrain.config.composed import PRIMARY, HydraSetup, refusing_hydra_errors
from pipetrain.config.load import load_config
from pipetrain.config.overrides import Override
from pipetrain.config.paths import check_paths
from pipetrain.config.schema import Config
from pipetrain.launch import submitit_jobs
from pipetrain.utils.errors import Interrupted, RefusedError, RunError, disk_problem
from pipetrain.utils.files import writing
from pipetrain.utils.redaction import concealing, hidden_values, variables_in
from pipetrain.utils.run_folder import place_aside

_BEST_TRIAL = "optimization_results.yaml"  # as the Optuna sweeper names it
_TRIED_BEFOREHAND = 200  # jobs whose settings are loaded, in search of one that is not refused


def sweep(setup: HydraSetup) -> int:
    """Runs every job, and returns the exit status."""
    if "WORLD_SIZE" in os.environ and "RANK" in os.environ:
        raise RefusedError("A sweep starts its own ranks. Run it without torchrun or deepspeed.")
    master = setup.compose({}, [], RunMode.MULTIRUN)
    with concealing(hidden_values(variables_in(unresolved(master)))):
        with refusing_hydra_errors():
            _prepare(setup, master)
            folder = Path(str(master.hydra.sweep.dir)).expanduser().absolute()
        # Two sweeps started in the same second must not share the folder that is named after it.
        return _sweep_in(new_folder(folder, reuse=setup.names_folder("sweep")), setup, master)


def _sweep_in(folder: Path, setup: HydraSetup, master: DictConfig) -> int:
    master.hydra.sweep.dir = references.escaped(str(folder), variables_in(unresolved(master.hydra.sweep)))
    setup.own.append(Override.literal("hydra.sweep.dir", str(folder)))  # a job's node may have other variables
    with writing(folder):
        if (best := folder / _BEST_TRIAL).exists():
            print(f"The earlier {_BEST_TRIAL} is now {best.rename(place_aside(folder, _BEST_TRIAL))}.")
        scratch = tempfile.TemporaryDirectory(prefix=".jobs-", dir=folder)
    with scratch:
        shared = Path(scratch.name)
        job = SweepTask(setup.fixed, shared, JobFolders.of(folder, shared), submitit_jobs.visible_gpus(master.hydra))
        try:
            _run_sweeper(setup, master, job)
        except Stop as stop:
            raise Interrupted(stop.args[0]) from None
        finally:
            rows = [json.loads(file.read_text()) for file in shared.glob("*.json")]
            rows.sort(key=lambda row: row["job"])
            report(rows, folder)
    return 0 if all(row["status"] == "done" for row in rows) else 1


def _prepare(setup: HydraSetup, master: DictConfig) -> None:
    """Gives the sweeper only the overrides that concern it, and refuses what can be known to fail."""
    params, referring = _params(master.hydra.sweeper)
    swept = [item for item in setup.task if item.is_sweep() or any(item.key == param.key for param in params)]
    setup.fixed = [str(item) for item in setup.task if item not in swept]
    master.hydra.overrides.task = [str(item) for item in [*referring, *swept]]
    master.hydra.mode = RunMode.MULTIRUN
    axes = list({item.key: item for item in [*params, *referring, *swept]}.values())
    choices = [axis.choices(limits.SWEEP_JOBS + 1) for axis in axes]
    _refuse_if_hopeless(setup.fixed, axes, choices, master.hydra.runtime.choices)
    if master.hydra.runtime.choices["hydra/sweeper"] == "basic":
        _refuse_shared_folders(setup, master, choices)
    submitit_jobs.adjust(master.hydra, setup.sets, _configs(setup.fixed, choices))


def _params(sweeper: DictConfig) -> tuple[list[Override], list[Override]]:
    """`hydra.sweeper.params` as the sweeper reads them; and as written, those that choose among references.

    The latter are handed to it as overrides, which it does not resolve, and which win over the former.
    """
    params, referring = [], []
    for key, text in (unresolved(sweeper).get("params") or {}).items():
        params.append(Override.parse(f"{key}={sweeper.params[key]}"))
        written = Override.parse(f"{key}={text}")
        with suppress(RefusedError):  # such as range(${oc.env:SEEDS}), which has no meaning until it is resolved
            counts = {len(each.choices(limits.SWEEP_JOBS + 1)) for each in (written, params[-1])}
            referring += [written] if variables_in(text) and len(counts) == 1 else []
    return params, referring


def _configs(fixed: list[str], choices: list[list[str]]) -> Iterator[Config]:
    for job in itertools.islice(itertools.product(*choices), _TRIED_BEFOREHAND):
        with suppress(RefusedError):
            yield load_config([*fixed, *job])


def _refuse_if_hopeless(fixed: list[str], axes: list[Override], choices: list[list[str]], plugins: DictConfig) -> None:
    """A slip that every job would be refused for is reported once, before any is submitted."""
    is_grid = plugins["hydra/sweeper"] == "basic"
    runs_here = plugins["hydra/launcher"] in ("basic", "joblib", "submitit_local")
    count = math.prod(map(len, choices))
    if is_grid and count > limits.SWEEP_JOBS:
        raise RefusedError(f"The sweep has more jobs than the limit of {limits.SWEEP_JOBS}.")
    if count == 0:
        raise RefusedError(f"The sweep has no jobs: {axes[choices.index([])]} gives no values.")
    for axis in axes:
        if is_grid and axis.is_sweep() and axis.parsed().is_interval_sweep():
            raise RefusedError(f"{axis} needs a sweeper that samples. Add hydra/sweeper=optuna.")
    first = None
    for job in itertools.islice(itertools.product(*choices), _TRIED_BEFOREHAND):
        try:
            config = load_config([*fixed, *job])
            with concealing(references.hidden(config.from_environment)):
                rules.check_trainable(config)
                if runs_here:
                    check_paths(config, may_resume=True)
            return
        except RefusedError as error:
            first = first or error
    if first and count <= _TRIED_BEFOREHAND:
        raise first


def _refuse_shared_folders(setup: HydraSetup, master: DictConfig, choices: list[list[str]]) -> None:
    """A sampler's jobs are not known yet. Where theirs clash, `JobFolders` numbers the folders."""
    name = unresolved(master.hydra.sweep)["subdir"]
    if re.search(r"job\.(num|id)\b", str(name)):
        return
    owners: dict[str, tuple[str, ...]] = {}
    for job in itertools.product(*choices):
        config = setup.load_sweep_config(master, list(job))
        if len(config) == 1:  # it has only Hydra's part, as the job will be refused
            continue
        HydraConfig.instance().set_config(config)  # for ${hydra:...}
        folder = os.path.normpath(str(config.hydra.sweep.subdir))
        if folder in owners:
            raise RefusedError(
                f"hydra.sweep.subdir={name} gives one folder to the jobs '{' '.join(owners[folder])}' and "
                f"'{' '.join(job)}'. Name every swept key in it, or ${{hydra.job.num}}."
            )
        owners[folder] = job


def _run_sweeper(setup: HydraSetup, master: DictConfig, job: SweepTask) -> None:
    with refusing_hydra_errors():
        configure_log(master.hydra.hydra_logging, master.hydra.verbose)
        callbacks = Callbacks(master)
        context = HydraContext(config_loader=setup, callbacks=callbacks)
        sweeper = Plugins.instance().instantiate_sweeper(config=master, hydra_context=context, task_function=job)
        callbacks.on_multirun_start(config=master, config_name=PRIMARY)
    try:
        with refusing_hydra_errors():
            sweeper.sweep(arguments=unresolved(master.hydra.overrides.task))
    except (RefusedError, RunError):
        raise
    except Exception as error:  # a plugin's own, such as a job that the cluster killed
        cause = disk_problem(error.__cause__ or error) or f"{type(error).__name__}: {error}"
        raise RunError(f"The sweep could not go on: {cause}") from error
    callbacks.on_multirun_end(config=master, config_name=PRIMARY)
