"""`pipetrain -m`: Hydra's sweeper and launcher choose and place the jobs, and each job is a process of its own.

That way a job's crash, environment and output are its alone, under any launcher.
"""

import csv
import itertools
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from hydra._internal.callbacks import Callbacks
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.core.utils import configure_log
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf
from rich.console import Console
from rich.table import Table
from rich.text import Text

from pipetrain import run_folder
from pipetrain.commands import SUMMARY, new_folder
from pipetrain.config import limits, rules
from pipetrain.config.composed import PRIMARY, HydraSetup, refusing_hydra_errors
from pipetrain.config.load import load_config
from pipetrain.config.overrides import Override
from pipetrain.config.paths import check_paths
from pipetrain.errors import Interrupted, RefusedError, RunError
from pipetrain.launch.processes import die_with_parent
from pipetrain.launch.server import STOP_SIGNALS

RESULTS = "results.csv"
LOG = "pipetrain.log"
_FIGURES = ("steps", "loss", "eval_loss", "samples_per_second", "tokens_per_second")
_TRIED_BEFOREHAND = 200  # jobs whose settings are loaded, in search of one that is not refused


class _Stop(BaseException):
    """Carries a signal's number past Hydra, which takes any `Exception` for one job's failure."""


def sweep(setup: HydraSetup) -> int:
    """Runs every job, and returns the exit status."""
    master = _prepare(setup)
    with refusing_hydra_errors():
        folder = Path(str(master.hydra.sweep.dir)).expanduser().absolute()
    # Two sweeps started in the same second must not share the folder that is named after it.
    folder = new_folder(folder, reuse=setup.names_folder("sweep"))
    setup.own.append(Override.literal("hydra.sweep.dir", str(folder)))
    master.hydra.sweep.dir = str(folder)
    with tempfile.TemporaryDirectory(prefix=".jobs-", dir=folder) as scratch:
        try:
            _run_sweeper(setup, master, _Job(setup.fixed, Path(scratch)))
        except _Stop as stop:
            raise Interrupted(stop.args[0]) from None
        finally:
            rows = [json.loads(file.read_text()) for file in Path(scratch).glob("*.json")]
            rows.sort(key=lambda row: row["job"])
            _report(rows, folder)
    return 0 if all(row["status"] == "done" for row in rows) else 1


def _unresolved(overrides: Any) -> list[str]:
    """Their `${...}` are for the job to resolve."""
    return cast(list[str], OmegaConf.to_container(overrides))


def _prepare(setup: HydraSetup) -> DictConfig:
    """Hydra's config for the sweep. Its sweeper is given only the overrides that concern it."""
    if "WORLD_SIZE" in os.environ and "RANK" in os.environ:
        raise RefusedError("A sweep starts its own ranks. Run it without torchrun or deepspeed.")
    master = setup.compose({}, [], RunMode.MULTIRUN)
    params = [Override.parse(f"{key}={text}") for key, text in (master.hydra.sweeper.get("params") or {}).items()]
    swept = [item for item in setup.task if item.is_sweep() or any(item.key == param.key for param in params)]
    setup.fixed = [str(item) for item in setup.task if item not in swept]
    master.hydra.overrides.task = [str(item) for item in swept]
    master.hydra.mode = RunMode.MULTIRUN
    axes = list({item.key: item for item in [*params, *swept]}.values())
    _refuse_if_hopeless(setup.fixed, axes, master.hydra.runtime.choices)
    return master


def _refuse_if_hopeless(fixed: list[str], axes: list[Override], plugins: DictConfig) -> None:
    """A slip that every job would be refused for is reported once, before any is submitted."""
    is_grid = plugins["hydra/sweeper"] == "basic"
    runs_here = plugins["hydra/launcher"] in ("basic", "joblib", "submitit_local")
    choices = [axis.choices(limits.SWEEP_JOBS + 1) for axis in axes]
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
            rules.check_trainable(config)
            if runs_here:
                check_paths(config)
            return
        except RefusedError as error:
            first = first or error
    if first and count <= _TRIED_BEFOREHAND:
        raise first


def _run_sweeper(setup: HydraSetup, master: DictConfig, job: "_Job") -> None:
    with refusing_hydra_errors():
        configure_log(master.hydra.hydra_logging, master.hydra.verbose)
        callbacks = Callbacks(master)
        context = HydraContext(config_loader=setup, callbacks=callbacks)
        sweeper = Plugins.instance().instantiate_sweeper(config=master, hydra_context=context, task_function=job)
        callbacks.on_multirun_start(config=master, config_name=PRIMARY)
    try:
        with refusing_hydra_errors():
            sweeper.sweep(arguments=_unresolved(master.hydra.overrides.task))
    except RefusedError:
        raise
    except Exception as error:  # a plugin's own, such as a job that the cluster killed
        raise RunError(f"The sweep could not go on: {type(error).__name__}: {error}") from error
    callbacks.on_multirun_end(config=master, config_name=PRIMARY)


@dataclass(frozen=True)
class _Job:
    """Hydra's task function. It may run on another machine, so it leaves its row of the table in a file."""

    fixed: list[str]
    rows: Path

    def __call__(self, _: DictConfig) -> float:
        hydra = HydraConfig.get()
        folder = Path(hydra.runtime.output_dir)
        swept = [str(Override.parse(item)) for item in _unresolved(hydra.overrides.task)]
        arguments = [*self.fixed, *swept, "hydra.mode=RUN", str(Override.literal("hydra.run.dir", str(folder)))]
        code, cause, stop = _run_logged([sys.executable, "-m", "pipetrain", *arguments], folder / LOG)
        summary = json.loads((folder / SUMMARY).read_text()) if code == 0 else {}
        status = "done" if code == 0 else "interrupted" if stop else "refused" if code == 2 else "failed"
        row = {"job": hydra.job.num, "overrides": swept, "status": status, "folder": str(folder)}
        row |= {name: summary.get(name) for name in _FIGURES} | {"error": cause if code else ""}
        (self.rows / f"{hydra.job.num}.json").write_text(json.dumps(row))
        if stop:
            raise _Stop(stop)
        # A job that failed or diverged is the worst trial. An exception would end the sweep.
        loss = summary.get("eval_loss", summary.get("loss"))
        return math.inf if loss is None else loss


def _run_logged(command: list[str], log: Path) -> tuple[int, str, int | None]:
    """The exit status, the line that gives the cause of a failure, and the signal that asked this process to stop."""
    cause = last = ""
    stops: list[int] = []
    # In a session of its own, the job hears each Ctrl-C once: from us. The kernel tells it if we are killed.
    process = subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=os.environ | {"PYTHONUNBUFFERED": "1"},
        start_new_session=True,
        preexec_fn=lambda: die_with_parent(signal.SIGTERM),
        text=True,
        errors="replace",
    )

    def forward(number: int, _: object) -> None:
        stops.append(number)
        process.send_signal(number)

    previous = {number: signal.signal(number, forward) for number in STOP_SIGNALS}
    try:
        with process, log.open("a", encoding="utf-8", buffering=1) as file:
            for line in process.stdout or ():
                file.write(line)
                print(line, end="", flush=True)
                last = line.strip() or last
                if line.startswith("Error: "):
                    cause = line.removeprefix("Error: ").strip()
            if process.wait() < 0:
                cause = f"The job was killed by signal {-process.returncode}."
                file.write(f"{cause}\n")
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    return process.returncode, cause or last, stops[0] if stops else None


def _report(rows: list[dict[str, Any]], folder: Path) -> None:
    if not rows:
        return
    path = folder / RESULTS
    if path.exists():
        print(f"The earlier {RESULTS} is now {path.rename(run_folder.place_aside(folder, RESULTS))}.")
    values = [{item.key: item.text for item in map(Override.parse, row["overrides"])} for row in rows]
    keys = list(dict.fromkeys(key for row in values for key in row))
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, ["job", "overrides", *keys, "status", *_FIGURES, "folder", "error"])
        writer.writeheader()
        writer.writerows(value | row | {"overrides": " ".join(row["overrides"])} for row, value in zip(rows, values))

    table = Table("job", "overrides", "status", "loss", "eval loss", "samples/s", box=None, pad_edge=False)
    table.columns[1].overflow = "fold"
    for row in rows:
        figures = [(row["loss"], ".4f"), (row["eval_loss"], ".4f"), (row["samples_per_second"], ".1f")]
        cells = ("-" if value is None else format(value, style) for value, style in figures)
        table.add_row(str(row["job"]), Text(" ".join(row["overrides"])), row["status"], *cells)
    print()
    Console(width=None if sys.stdout.isatty() else 240).print(table)
    for row in rows:
        if row["status"] in ("failed", "refused"):
            print(f"Job {row['job']} {row['status']}: {row['error']}\n  See {Path(row['folder']) / LOG}")
    print(f"Results: {path}")
