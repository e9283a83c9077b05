"""One job of a sweep, as a process of its own: its crash, environment and output are its alone, under any launcher."""

import json
import math
import os
import signal
import subprocess
import sys
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from pipetrain.cli import run_record
from pipetrain.cli.commands import beside_results
from pipetrain.cli.job import load_config
from pipetrain.cli.runs.folders import Run
from pipetrain.cli.sweep.folders import JobFolders
from pipetrain.cli.sweep.results import figures_in, training_figures
from pipetrain.config import references
from pipetrain.config.composition import unresolved
from pipetrain.config.overrides import Override
from pipetrain.distributed.devices import SLURM_TASKS
from pipetrain.launch import submitit_jobs
from pipetrain.launch.processes import STOP_SIGNALS, die_with_parent
from pipetrain.utils import run_log
from pipetrain.utils.errors import RefusedError
from pipetrain.utils.files import write_whole, writing
from pipetrain.utils.redaction import conceal, concealing, hidden_values, variables_in
from pipetrain.utils.run_folder import notice

_MINIMISED = ("eval_loss", "loss", "step_seconds")  # a sampler gets the first of these that the job has


class Stop(BaseException):
    """Carries a signal's number past Hydra, which takes any `Exception` for one job's failure."""


def numbering(number: int, identifier: object) -> list[str]:
    """The overrides that give `${hydra:job.num}` and `${hydra:job.id}` their values in a job's own process."""
    return [f"hydra.job.num={number}", str(Override.literal("hydra.job.id", str(identifier)))]


@dataclass(frozen=True)
class SweepTask:
    """Hydra's task function. It may run on another machine, so it leaves its row of the table in a file.

    Launchers store it in files, so it holds no value that the config takes from the environment.
    """

    command: str
    config_dir: str | None
    fixed: list[str]
    rows: Path
    folders: JobFolders
    environment: dict[str, str | None]
    maximises: bool  # the sweeper's direction

    def __call__(self, _: DictConfig) -> float:
        hydra = cast(DictConfig, HydraConfig.get())
        swept, wanted = [*map(Override.parse, unresolved(hydra.overrides.task))], Path(hydra.runtime.output_dir)
        arguments = [*self.fixed, *map(str, swept), *numbering(hydra.job.num, hydra.job.id), "hydra.mode=RUN"]
        keys = [item.key for item in swept]
        hidden, settings = hidden_values(variables_in([unresolved(hydra), arguments])), None
        with suppress(RefusedError):  # the job itself says why
            config = load_config([*arguments, str(Override.literal("hydra.run.dir", str(wanted)))], self.config_dir)
            hidden |= references.hidden(config.from_environment)
            settings = run_record.settings_in(run_record.settings_files(config))
        with concealing(hidden):
            with writing(wanted):
                folder = self.folders.take(hydra.job.num, wanted, settings, keys)
                folder = folder if self.command == "train" else beside_results(folder, self.command)[0]
                folder.mkdir(parents=True, exist_ok=True)
            if folder != wanted:
                notice(f"Job {hydra.job.num} runs in {folder}, as a folder keeps the settings that it began with.")
            figures = self._run({"job": hydra.job.num, "overrides": list(map(str, swept))}, arguments, folder)
            by_best = self.command == "train" and "checkpoint.best" in set(settings or ()) - set(keys)
            return _objective(figures, Run.read(folder).best_mode if by_best else None, self.maximises)

    def _run(self, row: dict[str, Any], arguments: list[str], folder: Path) -> dict[str, Any]:
        """Returns the job's figures, if it is done."""
        command = [sys.executable, "-m", "pipetrain", self.command, *arguments]
        command.append(str(Override.literal("hydra.run.dir", str(folder))))
        command += [f"--config-dir={self.config_dir}"] if self.config_dir else []
        warning = submitit_jobs.warning_signal()
        with closing(run_log.RunLog(run_log.find(folder, takes_empty=True))) as log:  # Hydra's logging makes it
            log.begin()
            code, cause, signals = _run_logged(command, log, self.environment, warning)
        figures = figures_in(folder, self.command) if code == 0 else {}
        status = "done" if code == 0 else "interrupted" if signals else "refused" if code == 2 else "failed"
        if status in ("failed", "refused") and self.command == "train":
            run_record.set_summary_aside(folder)
        row |= {"status": status, "folder": str(folder), "error": cause if code else ""}
        row["figures"] = training_figures(figures) if self.command == "train" else figures
        self._leave(row)
        if warning and warning in signals:
            if code:
                self._leave(row | {"error": submitit_jobs.requeue(warning)})
        elif signals:
            raise Stop(signals[0])
        return figures

    def _leave(self, row: dict[str, Any]) -> None:
        with writing(self.rows.parent):
            write_whole(self.rows / f"{row['job']}.json", json.dumps(row))


def _objective(figures: Mapping[str, Any], best_mode: str | None, maximises: bool) -> float:
    """The figure that ranks the job in the table. A job that failed or diverged is the worst trial."""
    result = next((figures[name] for name in (["best_value"] if best_mode else _MINIMISED) if name in figures), None)
    if result is None:
        return -math.inf if maximises else math.inf  # an exception would end the sweep
    # The sweeper's direction is set before any rank can tell which way a metric is better.
    return -result if best_mode and (best_mode == "max") != maximises else result


def _run_logged(
    command: list[str], log: run_log.RunLog, changes: Mapping[str, str | None], warning: signal.Signals | None
) -> tuple[int, str, list[int]]:
    """The exit status, the line that gives the cause of a failure, and the signals that asked this process to stop."""
    cause = last = ""
    signals: list[int] = []

    def prepare() -> None:
        die_with_parent(signal.SIGTERM)
        if warning:  # Slurm may send it to every process of the job
            signal.signal(warning, signal.SIG_IGN)

    environment = {**os.environ, "PYTHONUNBUFFERED": "1", SLURM_TASKS: None, **changes}
    # In a session of its own, the job hears each Ctrl-C once: from us. The kernel tells it if we are killed.
    process = subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env={name: value for name, value in environment.items() if value is not None},
        start_new_session=True,
        preexec_fn=prepare,
        text=True,
        errors="replace",
    )

    def forward(number: int, _: object) -> None:
        signals.append(number)
        process.send_signal(signal.SIGTERM if number == warning else number)

    previous = {number: signal.signal(number, forward) for number in (*STOP_SIGNALS, *filter(None, [warning]))}
    try:
        with process:
            for line in map(conceal, process.stdout or ()):
                log.write(line.removesuffix("\n"))
                print(line, end="", flush=True)
                last = line.strip() or last
                if line.startswith("Error: "):
                    cause = line.removeprefix("Error: ").strip()
            if process.wait() < 0:
                cause = f"The job was killed by signal {-process.returncode}."
                log.write(cause)
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    return process.returncode, cause or last, signals
