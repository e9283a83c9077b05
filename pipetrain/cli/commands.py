"""What each command does with a loaded config, and the run folder that each gets."""

import atexit
import gc
import itertools
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from pipetrain.cli import run_history, run_record
from pipetrain.cli.job import check_schedule
from pipetrain.config import references, rules
from pipetrain.config.composition import Composition
from pipetrain.config.paths import check_paths
from pipetrain.config.schema import Config
from pipetrain.distributed.devices import owns_run_folder, spans_nodes
from pipetrain.launch import launch
from pipetrain.report.phase_view import PhaseView
from pipetrain.trainer.summary import Summary
from pipetrain.utils import run_folder, run_log
from pipetrain.utils.errors import Interrupted, RefusedError, RunError
from pipetrain.utils.frames import with_room
from pipetrain.utils.garbage import collected_seldom
from pipetrain.utils.phases import phase
from pipetrain.utils.redaction import concealing, hidden_values, variables_in

_TRAIN = "pipetrain.trainer.loop.train"


def run(command: str, config: Config, composition: Composition) -> int:
    """Returns the exit status."""
    with concealing(hidden_values(variables_in(composition.written)) | references.hidden(config.from_environment)):
        for note in composition.notes if owns_run_folder(config) else ():
            run_folder.notice(note)
        if command == "check":
            check_job(command, config)
            with side_folder(command, config, composition) as folder:
                return 0 if launch_job("pipetrain.trainer.check.check", config, folder) else 1
        if command in ("eval", "predict"):
            from pipetrain.cli.evaluation import evaluate

            evaluate(command, config, composition)
        elif command == "data":
            _show_data(config)
        elif command != "train":
            atexit.register(gc.freeze)  # or the exit would spend a second on collecting a large model's graph
            with PhaseView().showing(), collected_seldom():
                with_room(_show_plan, command, config, composition)
        elif stop_signal := train(config, composition).stop_signal:
            raise Interrupted(stop_signal)
    return 0


def new_folder(path: Path, reuse: bool) -> Path:
    """Creates `path`. Unless it may be reused, one that exists gets a number: runs can start in the same second."""
    for number in itertools.count(1):
        folder = path if number == 1 else path.with_name(f"{path.name}_{number}")
        try:
            folder.mkdir(parents=True, exist_ok=reuse)
            break
        except OSError as error:
            if reuse or not (isinstance(error, FileExistsError) and folder.is_dir()):
                raise RefusedError(f"Cannot create the folder {path}: {error.strerror}. Choose another.") from None
    return folder


def check_job(command: str, config: Config, *, paths: bool = True, may_resume: bool = False) -> None:
    """What loading cannot check: the command's needs, and the schedules and passes that higher layers register."""
    check_schedule(config)
    if config.pipeline.disabled_passes:
        from pipetrain.compiler.passes.registry import check_disabled  # imports torch

        check_disabled(config.pipeline.disabled_passes)
    if command != "simulate":
        rules.check_trainable(config, command)
        # A file may be missing on one node alone. If that node left now, the others would wait until the timeout.
        if paths and (command in ("plan", "data") or not spans_nodes(config)):
            check_paths(config, may_resume=may_resume)


def launch_job(task: str, config: Config, folder: Path) -> Any:
    precheck = "" if spans_nodes(config) else "pipetrain.trainer.build.check_model_config"
    return launch(task, config, folder, precheck=precheck)


def _train_ranks(config: Config, folder: Path) -> Summary:
    return launch_job(_TRAIN, config, folder)


def train(
    config: Config, composition: Composition, run_ranks: Callable[[Config, Path], Summary] = _train_ranks
) -> Summary:
    run_dir = composition.run_dir
    named = run_folder.resume_path(config.checkpoint.resume)
    check_job("train", config, may_resume=bool(named or run_folder.results(run_dir)))
    is_logged = not composition.is_sweep_job  # the sweep logs all of its job's output
    with run_log.wanted(is_logged), _claimed(run_dir, config, composition, trains=True) as folder:
        if not owns_run_folder(config):
            return run_ranks(config, folder)
        metrics = run_history.metrics_size(folder)
        try:
            summary = run_ranks(config, folder)
        except (RunError, Interrupted):
            if run_history.metrics_size(folder) != metrics:
                run_record.set_summary_aside(folder)
            raise
        run_record.write_summary(summary, folder)
    return summary


def _show_data(config: Config) -> None:
    check_job("data", config, may_resume=True)  # like a resume, it needs no starting weights
    _add_import_paths(config)
    with PhaseView().showing(), phase("loading the data"):
        from pipetrain.trainer.data_preview import preview_data

        preview = preview_data(config)
    preview.print()


def _add_import_paths(config: Config) -> None:
    sys.path[:0] = [folder for folder in config.import_paths if folder not in sys.path]


def _show_plan(command: str, config: Config, composition: Composition) -> None:
    from pipetrain.report import plan_view

    check_job(command, config)
    if command == "simulate":
        from pipetrain.cli.simulate import simulate

        plan = simulate(config)
    else:
        _add_import_paths(config)
        from pipetrain.report.memory import fits
        from pipetrain.trainer.preview import preview, tracing_device, without_download
        from pipetrain.trainer.remedies import SEARCHING, fitting_settings, nothing_fits

        with phase("searching for a mesh" if config.mesh.search else "planning"):
            data, model, plan = preview(config)
            if config.mesh.search and not fits(plan):
                with tracing_device(config) as device:
                    raise nothing_fits(without_download(config), data, model, plan, device)
    if not owns_run_folder(config):
        return
    with side_folder(command, config, composition) as folder:
        plan_view.write_plan(plan, folder, html=True)
    plan_view.print_plan(plan, whole=command == "simulate" or config.log.plan == "full")
    print(f"Wrote {folder / 'plan.json'} and {folder / 'plan.html'}")
    if command == "plan" and not fits(plan):
        print(SEARCHING, flush=True)
        with tracing_device(config) as device, phase("searching for settings that fit"):
            print(fitting_settings(without_download(config), data, model, plan, device))


def beside_results(folder: Path, command: str) -> tuple[Path, str]:
    """Where a command that does not train can write without harm, and why if that is a subfolder."""
    if run_folder.is_live(folder) or run_folder.is_training_run(folder):
        reason = "belongs to a training run"
    elif _holds_users_files(folder):
        reason = "holds files that pipetrain did not write"
    else:
        return folder, ""
    inside = beside_results(folder / command, command)[0]
    return inside, f"{folder} {reason}, so {command} writes to {inside}."


def side_folder(command: str, config: Config, composition: Composition) -> AbstractContextManager[Path]:
    folder = composition.run_dir
    if composition.sets("hydra.run.dir"):
        folder, why = beside_results(folder, command)
        if why and owns_run_folder(config):
            run_folder.notice(why)
    return _claimed(folder, config, composition, trains=False)


def _holds_users_files(folder: Path) -> bool:
    is_ours = run_record.recorded_settings(folder, {}) is not None
    names = (run_record.HYDRA, "plan.html", run_folder.CURVES, run_folder.SUMMARY)
    return bool(run_folder.foreign_files(folder)) or (not is_ours and any((folder / name).exists() for name in names))


@contextmanager
def _claimed(folder: Path, config: Config, composition: Composition, *, trains: bool) -> Iterator[Path]:
    """Holds the folder, with the config recorded in it. A run that is refused leaves it as it was."""
    if not owns_run_folder(config):  # the ranks are told rank 0's folder
        yield folder
        return
    folder = new_folder(folder, reuse=composition.sets("hydra.run.dir"))
    files = run_record.settings_files(config) | run_record.hydra_files(composition.config.hydra)
    resume = config.checkpoint.resume if trains else "auto"  # only training has anything to lose
    history = run_history.keeping(folder, composition.notes) if trains else nullcontext()
    with run_folder.claim(folder, resume), history, run_record.recording(folder, files):
        yield folder
