import csv
import json
import logging.config
import re
import signal
import time
from pathlib import Path

import pytest
import yaml

import pipetrain
from pipetrain.cli.main import main
from pipetrain.cli.sweep import task as sweep_task
from pipetrain.cli.sweep.results import FIGURES, report, training_figures
from pipetrain.config.composer import Composer
from pipetrain.launch import submitit_jobs
from pipetrain.launch.submitit_jobs import GPUS

SWEEP = "hydra.sweep.dir=mon balayage é"
FOLDER = Path("mon balayage é")


def results():
    with (FOLDER / "results.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def last_line(job):
    return json.loads((FOLDER / str(job) / "metrics.jsonl").read_text().splitlines()[-1])


def test_a_failed_job_neither_hides_nor_stops_the_rest(project):
    base = Path("ma tâche")
    (base / "broken.yaml").write_text("defaults: [recipe]\ndata: {train: {broken: true}}")
    (base / "single.yaml").write_text("defaults: [recipe]\nmesh: single")
    recipes = ",".join(str(base / f"{name}.yaml") for name in ("recipe", "broken", "single"))
    output = project.run("-m", f"recipe={recipes}", SWEEP, status=1)
    assert sorted(path.name for path in FOLDER.iterdir() if path.is_dir()) == ["0", "1", "2"]
    first, second, third = results()
    assert (first["status"], third["status"], second["eval_loss"]) == ("done", "done", "")
    assert second["status"] != "done" and "on fire" in second["error"]
    assert "the disk is on fire" in (FOLDER / "1" / "pipetrain.log").read_text()
    assert [float(row["eval_loss"]) for row in (first, third)] == [last_line(job)["eval_loss"] for job in (0, 2)]
    assert [len(json.loads((FOLDER / job / "plan.json").read_text())["jobs"]) for job in "02"] == [2, 1]
    assert f"{float(third['eval_loss']):.4f}" in output.partition("eval loss  samples/s")[2]
    assert not Path("outputs").exists()
    assert (FOLDER / "0" / "pipetrain.log").read_text().count("Finished after step 3") == 1
    assert "single.yaml" in (FOLDER / "runs.svg").read_text()


@pytest.mark.slow
def test_optuna_gets_the_evaluation_loss_and_outlives_a_refused_trial(project):
    Path("ma tâche/search.yaml").write_text(
        """
        defaults: [recipe, override hydra/sweeper: optuna, override hydra/sweeper/sampler: grid]
        hydra:
          mode: MULTIRUN
          sweeper: {n_jobs: 3, params: {optim.lr: "-1.0,0.001,0.2"}}
        """
    )
    project.run("recipe=ma tâche/search.yaml", SWEEP, status=1)
    rows = {row["optim.lr"]: row for row in results()}
    assert rows["-1.0"]["status"] == "refused"
    best = yaml.safe_load((FOLDER / "optimization_results.yaml").read_text())
    assert best["best_params"] == {"optim.lr": 0.2}
    assert best["best_value"] == float(rows["0.2"]["eval_loss"]) < float(rows["0.001"]["eval_loss"])


@pytest.mark.slow
def test_two_jobs_at_once_under_joblib(project):
    launcher = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"]
    project.run("-m", project.recipe, "optim.lr=0.01,0.1", "hydra.sweep.subdir=${optim.lr}", SWEEP, *launcher)
    assert [row["status"] for row in results()] == ["done", "done"]
    assert [last_line(lr)["lr"] for lr in (0.01, 0.1)] == [0.01, 0.1]


def test_a_signal_saves_the_running_job_and_ends_the_sweep(project):
    metrics = FOLDER / "0" / "metrics.jsonl"
    with project.start("-m", project.recipe, "train.steps=1000000", "train.seed=0,1", SWEEP) as process:
        try:
            deadline = time.monotonic() + 200
            while not (metrics.exists() and metrics.stat().st_size):
                assert time.monotonic() < deadline and process.poll() is None
                time.sleep(0.1)
            process.send_signal(signal.SIGTERM)
            output = process.communicate(timeout=60)[0]
        finally:
            process.kill()
    assert process.returncode == 128 + signal.SIGTERM, output
    assert [row["status"] for row in results()] == ["interrupted"]
    assert list((FOLDER / "0" / "checkpoints").glob("step_*")) and not (FOLDER / "1").exists()


def test_jobs_that_would_share_a_folder_are_refused(project, capsys):
    clash = ["-m", project.recipe, "optim.lr=0.1,0.2", "train.seed=0,1", "hydra.sweep.subdir=lr_${optim.lr}", SWEEP]
    for launcher in ("basic", "joblib", "submitit_local"):
        assert main([*clash, f"hydra/launcher={launcher}"]) == 2
        assert "'optim.lr=0.1 train.seed=0' and 'optim.lr=0.1 train.seed=1'" in capsys.readouterr().err
    assert not FOLDER.exists()


@pytest.fixture
def quick_sweep(project, monkeypatch):
    """Runs a sweep whose jobs are in this process, and returns each job's folder name and loss."""

    def run_here(command, *_):
        return main(command[3:]), "it failed", []

    def quick_sweep(*arguments, status=0):
        assert main(["-m", project.recipe, "mesh.pp=1", SWEEP, *arguments]) == status
        return [(Path(row["folder"]).name, row["loss"]) for row in results()]

    monkeypatch.setattr(sweep_task, "_run_logged", run_here)
    monkeypatch.setattr(logging.config, "dictConfig", lambda _: None)
    return quick_sweep


@pytest.mark.slow
def test_a_folder_keeps_the_settings_that_it_began_with(project, quick_sweep):
    def alone(*overrides):
        return str(pipetrain.train(pipetrain.load_config([project.recipe, "mesh.pp=1", *overrides])).loss)

    first, second = quick_sweep("train.seed=0,1")
    metrics = (FOLDER / "0" / "metrics.jsonl").read_text()
    assert quick_sweep("train.seed=2,1,0") == [("0_2", alone("train.seed=2")), second, first]
    assert quick_sweep("train.seed=choice(0)", "optim.lr=0.05") == [("0_3", alone("optim.lr=0.05"))]
    assert (FOLDER / "0" / "metrics.jsonl").read_text() == metrics
    assert quick_sweep("train.seed=choice(0)", "train.steps=5") == [("0", alone("train.steps=5"))]
    assert quick_sweep("train.seed=choice(0)") == [("0_4", first[1])]


@pytest.mark.slow
def test_trials_with_one_folder_name_get_a_folder_each(quick_sweep):
    search = ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=2", "optim.lr=interval(0.01,0.1)"]
    trials = [*quick_sweep(*search, "hydra.sweep.subdir=a"), *quick_sweep(*search, "hydra.sweep.subdir=a")]
    assert [name for name, _ in trials] == ["a", "a_2", "a_3", "a_4"]
    assert [last_line(name)["loss"] for name, _ in trials] == [float(loss) for _, loss in trials]


@pytest.mark.slow
def test_a_jobs_folder_is_named_after_the_value_that_it_runs_with(quick_sweep):
    jobs = quick_sweep("simulate.latency=0,0.5", "hydra.sweep.subdir=${simulate.latency}_${optim.lr}", "optim.lr=1")
    assert [name for name, _ in jobs] == ["0.0_1.0", "0.5_1.0"]


@pytest.mark.slow
def test_a_failed_job_shows_no_earlier_summary(quick_sweep):
    finished = quick_sweep("train.seed=choice(0)")
    task = Path("ma tâche/my_task.py")
    working = task.read_text()
    task.write_text(working.replace("if self.broken", "if True"))
    assert quick_sweep("train.seed=choice(0)", status=1) == [("0", "")]
    assert not (FOLDER / "0" / "summary.json").exists()
    task.write_text(working)
    assert quick_sweep("train.seed=choice(0)") == finished


@pytest.mark.slow
def test_any_command_is_swept(quick_sweep, capfd):
    simulate = ["simulate", "-m", "mesh.pp=2,4", "simulate.microbatches=6", "train.seed=${hydra:job.num}", SWEEP]
    assert main(simulate) == 0
    assert [float(row["bubble"]) for row in results()] == pytest.approx([1 / 7, 3 / 9])
    assert re.search(r"status .*bubble.*\n0 +mesh.pp=2 +done .*0.1429", capfd.readouterr().out)
    assert yaml.safe_load((FOLDER / "1/.hydra/config.yaml").read_text())["train"]["seed"] == 1

    recipe = "recipe=ma tâche/recipe.yaml"
    assert main(["-m", "plan", recipe, "mesh=pp2,nothing,single", SWEEP]) == 1
    first, second, third = results()
    assert (first["status"], second["status"], second["bubble"]) == ("done", "refused", "")
    assert float(first["bubble"]) > float(third["bubble"]) == 0 and float(third["memory_gib"]) > 0

    assert main(["check", "-m", recipe, "mesh.pp=1", "train.seed=choice(3)", SWEEP]) == 0
    assert [row["status"] for row in results()] == ["done"] and "Equal." in capfd.readouterr().out


@pytest.mark.parametrize(
    ("mode", "maximises", "given"), [(None, False, 2), ("min", False, 1), ("max", True, 1), ("max", False, -1)]
)
def test_the_optimiser_is_led_to_the_job_that_the_table_ranks_first(mode, maximises, given):
    assert sweep_task._objective({"loss": 3, "eval_loss": 2, "best_value": 1}, mode, maximises) == given
    assert sweep_task._objective({}, mode, maximises) == float("-inf" if maximises else "inf")


def test_an_evaluations_figures_are_ranked(tmp_path, capsys):
    rows = [{"job": job, "overrides": [f"a={job}"], "status": "done", "error": "", "folder": "é"} for job in (0, 1)]
    report([row | {"figures": {"eval_loss": 2 - row["job"], "eval_f1": 0.5}} for row in rows], tmp_path, "eval")
    assert re.search(r"eval loss +eval f1 *\n1 +a=1 +done +1.0000 +0.5000 *\n0 ", capsys.readouterr().out)


def test_the_results_have_the_figures_that_rank_the_jobs():
    ranking = {"eval_f1": 0.5, "best_step": 2, "best_value": 0.75}
    assert training_figures({"stopped_early": True, **ranking}) == dict.fromkeys(FIGURES) | ranking


def test_results_hold_no_formulas(tmp_path):
    row = {"job": 0, "overrides": ["+model.note==1+1", "optim.lr=-1e-3"], "status": "failed", "error": "@SUM(A1)"}
    report([row | {"figures": dict.fromkeys(FIGURES, -0.5), "folder": "é"}], tmp_path)
    (read,) = csv.DictReader((tmp_path / "results.csv").read_text().splitlines())
    assert (read["overrides"][:3], read["model.note"], read["error"]) == ("'+m", "'=1+1", "'@SUM(A1)")
    assert (read["optim.lr"], read["loss"]) == ("-1e-3", "-0.5")


def adjusted(*overrides):
    composition = Composer().compose(overrides)
    hydra = composition.config.hydra
    submitit_jobs.adjust(hydra, composition.sets, [pipetrain.load_config(["mesh.pp=3"])])
    return hydra


def test_submitits_defaults_yield_to_the_users():
    slurm = adjusted("hydra/launcher=submitit_slurm").launcher
    assert (slurm.max_num_timeout, slurm.cpus_per_task, slurm.setup) == (20, 6, ["export SRUN_CPUS_PER_TASK=6"])
    own = ["hydra/launcher=submitit_slurm", "hydra.launcher.max_num_timeout=0", "hydra.launcher.gpus_per_node=4"]
    assert (adjusted(*own).launcher.max_num_timeout, adjusted(*own).launcher.cpus_per_task) == (0, 8)
    assert adjusted(*own, "hydra.launcher.cpus_per_gpu=3").launcher.cpus_per_task is None
    with pytest.raises(pipetrain.RefusedError, match="each task would run the whole job"):
        adjusted(*own, "hydra.launcher.tasks_per_node=4")


@pytest.mark.parametrize(
    ("own", "override", "seen"),
    [
        (None, "hydra.launcher.gpus_per_node=null", {GPUS: None}),
        ("4,5,6", "hydra.launcher.gpus_per_node=2", {GPUS: "4,5"}),
        ("4", "hydra.launcher.gpus_per_node=0", {GPUS: ""}),
        ("4", f"hydra.job.env_copy=[{GPUS}]", {GPUS: "4"}),
        ("4", f"+hydra.job.env_set.{GPUS}='1'", {}),
    ],
)
def test_which_gpus_a_local_job_sees(monkeypatch, own, override, seen):
    monkeypatch.delenv(GPUS, raising=False) if own is None else monkeypatch.setenv(GPUS, own)
    assert submitit_jobs.visible_gpus(adjusted("hydra/launcher=submitit_local", override)) == seen


WARNED = """
import os, signal, psutil

class WarnedRows(Rows):
    '''Sends submitit's warning to its process during the first attempt, which then goes on until it is stopped.'''

    def __getitem__(self, index):
        metrics = Path("mon balayage é/0/metrics.jsonl")
        if metrics.exists() and metrics.stat().st_size and not Path("warned").exists():
            Path("warned").write_text(os.environ["CUDA_VISIBLE_DEVICES"])
            task = next(each for each in psutil.Process().parents() if "submitit.core._submit" in each.cmdline())
            task.send_signal(signal.SIGUSR2)
            os.kill(os.getpid(), signal.SIGUSR2)
        if not Path("mon balayage é/0/summary.json").exists():
            time.sleep(0.1 * Path("warned").exists())
        return super().__getitem__(index)
"""


@pytest.mark.slow
def test_submitits_time_limit_saves_and_requeues(project, monkeypatch):
    task = Path("ma tâche/my_task.py")
    task.write_text("import time\nfrom pathlib import Path\n" + task.read_text() + WARNED)
    monkeypatch.setenv(GPUS, "6,7")
    settings = [project.recipe, "mesh.pp=1", "train.steps=100", "data.prefetch=false"]
    launcher = ["hydra/launcher=submitit_local", "hydra.launcher.timeout_min=5"]
    project.run("-m", *settings, "data.train._target_=my_task.WarnedRows", SWEEP, *launcher)
    (row,) = results()
    assert (row["status"], row["steps"], Path("warned").read_text()) == ("done", "100", "6,7")
    saved = re.search(r"Saved and stopped after step (\d+)", log := (FOLDER / "0" / "pipetrain.log").read_text())
    assert f"Resuming after step {saved[1]}" in log
    assert float(row["loss"]) == pipetrain.train(pipetrain.load_config(settings)).loss
