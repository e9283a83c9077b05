"""Which folder a sweep's job gets: never one that another job has, or that holds the results of other settings."""

import hashlib
import itertools
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipetrain.cli.run_record import HYDRA, keeps_length, recorded_settings
from pipetrain.config.record import differences
from pipetrain.utils import run_folder

# A job goes on when one of these has changed, unless it is swept.
_NO_EFFECT = (
    *("launch.timeout", "launch.max_restarts", "launch.nodes", "launch.address", "checkpoint.every", "checkpoint.keep"),
    *("log.", "simulate.", "train.eval_every", "import_paths"),
)


@dataclass(frozen=True)
class JobFolders:
    """Jobs may run at once on several machines, so each claims its folder with a file in `claims`."""

    claims: Path
    earlier: list[Path]  # the run folders that were there before this sweep

    @classmethod
    def of(cls, sweep: Path, claims: Path) -> "JobFolders":
        earlier = []
        for parent, names, _ in os.walk(sweep):
            is_run = HYDRA in names and run_folder.results(Path(parent))
            earlier += [Path(parent)] if is_run else []
            is_job = is_run and Path(parent) != sweep
            names[:] = [] if is_job else sorted(name for name in names if name != run_folder.SET_ASIDE)
        return cls(claims, earlier)

    def take(self, job: int, wanted: Path, settings: Mapping[str, Any] | None, swept: Sequence[str]) -> Path:
        """The folder in which this job has run before, else `wanted`, else the first free one of `wanted_2`, ...

        `settings` is None for a job that will be refused.
        """
        for folder in sorted(self.earlier, key=lambda folder: folder != wanted) if settings else ():
            if _continues(folder, settings or {}, swept) and self._claim(folder, job):
                return folder
        numbered = (wanted.with_name(f"{wanted.name}_{number}") for number in itertools.count(2))
        return next(
            folder
            for folder in itertools.chain([wanted], numbered)
            if self._claim(folder, job, is_free=not (run_folder.results(folder) or run_folder.is_live(folder)))
        )

    def _claim(self, folder: Path, job: int, is_free: bool = True) -> bool:
        """Whether the folder is now this job's. One that is not free may be so already, if the job was requeued."""
        path = self.claims / f"{hashlib.sha256(os.fsencode(folder.resolve())).hexdigest()}.claim"
        if is_free:
            self.claims.mkdir(parents=True, exist_ok=True)  # a queued job may outlive the sweep's own process
            with suppress(FileExistsError), path.open("x") as file:
                file.write(str(job))
        return path.exists() and path.read_text() == str(job)


def _continues(folder: Path, settings: Mapping[str, Any], swept: Sequence[str]) -> bool:
    """Whether going on in the folder gives the result that a fresh run of these settings would."""
    before = recorded_settings(folder, settings)
    if before is None:
        return False
    if "recipe" in swept:  # two recipes may differ only in the modules beside them
        swept = [*swept, "import_paths"]
    same_rates = settings["lr_schedule.kind"] == "constant" or "lr_schedule.total_steps" in settings
    for key, old, new in differences(before, settings):
        is_longer = key in ("train.steps", "train.epochs") and type(old) is type(new) is int and new > old
        harmless = key.startswith(_NO_EFFECT) or (is_longer and same_rates) or keeps_length(folder, key, new)
        if not harmless or any(f"{key}.".startswith(f"{name}.") or name.startswith(f"{key}.") for name in swept):
            return False
    return True
