import csv
import json
import signal
import time
from pathlib import Path

import yaml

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


def check_two_jobs_at_once(project, *launcher):
    project.run("-m", project.recipe, "optim.lr=0.01,0.1", "hydra.sweep.subdir=${optim.lr}", SWEEP, *launcher)
    assert [row["status"] for row in results()] == ["done", "done"]
    assert [last_line(lr)["lr"] for lr in (0.01, 0.1)] == [0.01, 0.1]


def test_joblib(project):
    check_two_jobs_at_once(project, "hydra/launcher=joblib", "hydra.launcher.n_jobs=2")


def test_submitit(project):
    check_two_jobs_at_once(project, "hydra/launcher=submitit_local")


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
