"""Rehearses the GPU benchmark on the CPU."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from benchmarks.gpu import __main__ as command
from benchmarks.gpu.rows import COMPILED, GRAPHS, OURS, PLAIN, Results, Row, in_order
from benchmarks.gpu.worker import ROOT, CallFailed, TimedOut, Worker

FAULTS = "tests.benchmarks.faults"
TINY = ["--device", "cpu", "--cells", "tiny/O2", "--steps", "2", "--skip-compiled"]


def read_rows(folder):
    return [json.loads(line) for line in (folder / "rows.jsonl").read_text().splitlines()]


@pytest.mark.slow
def test_it_times_then_tests_and_outlives_contenders_that_fail(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # threads that wait for a busy core make a tiny model crawl
    monkeypatch.setenv("PIPETRAIN_TEST_CARDS", "")
    extra = [f"log.loggers=[{{_target_:{FAULTS}.die}}]", "pipeline.split=[nowhere] mesh.pp=2", "optim.lr=0.1"]
    arguments = [*TINY, "--out", str(tmp_path), "--row-seconds", "200", *(f"--try={each}" for each in extra)]
    assert command.main(arguments) == 1
    plain, default, graphs, killed, refused, other_rate = read_rows(tmp_path)
    assert [len(row["seconds"]) for row in (plain, default, graphs, other_rate)] == [2] * 4
    assert [row["losses_agree"] for row in (default, graphs, other_rate)] == [True, True, False]
    assert "graphs are off" in graphs["warnings"][0]
    assert "SIGKILL" in killed["failed"] and "nowhere" in refused["failed"]
    table = (tmp_path / "table.md").read_text()
    assert table.count("FAILED") == 2 and "LOSSES DIFFER" in table
    assert "The gpu tests ended with status 0: " in table and " skipped." in table
    with pytest.raises(SystemExit):
        command.main(arguments)
    assert (tmp_path / "table.md").read_text() == table


def test_a_call_that_raises_dies_or_hangs_costs_only_itself(tmp_path):
    with Worker(tmp_path / "log") as worker:
        with pytest.raises(CallFailed, match="MemoryError"):
            worker.call(f"{FAULTS}.run_out_of_memory", seconds=100)
        with pytest.raises(CallFailed, match="status -9"):
            worker.call(f"{FAULTS}.die", seconds=100)
        child = worker.call(f"{FAULTS}.start_child", seconds=100)
        with pytest.raises(TimedOut):
            worker.call("signal.pause", seconds=0.2)
        assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE
        assert worker.call("os.getppid", seconds=100) == os.getpid()


def test_the_deadline_holds_when_every_call_hangs(tmp_path, monkeypatch):
    now = [0.0]

    def call(self, function, *_, seconds):
        if function.endswith("describe_machine"):
            return {"device": "a GPU", "cards": 2, "torch": "", "transformers": ""}
        now[0] += seconds
        raise TimedOut("stopped")

    monkeypatch.setattr(Worker, "call", call)
    monkeypatch.setattr(command, "time", SimpleNamespace(monotonic=lambda: now[0], strftime=str))
    assert command.main(["--out", str(tmp_path)]) == 1
    rows = read_rows(tmp_path)
    assert 400 < now[0] < 480 and len(rows) == 33
    assert "failed" in rows[0] and rows[-1]["skipped"] == "no time was left"
    assert "did not finish" in (tmp_path / "table.md").read_text()


def test_the_process_that_keeps_the_deadline_imports_no_torch():
    code = "import sys, benchmarks.gpu.__main__; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT, timeout=100).returncode == 0


def test_after_the_first_cell_compiling_waits_for_every_cell_s_other_rows():
    rows = in_order(["a/O2", "b/bf16", "c/fp32"], [], 1, compiled=True)
    assert [COMPILED in row.overrides for row in rows] == [False] * 3 + [True] * 2 + [False] * 6 + [True] * 4


def test_a_fine_tuning_cell_runs_whole_and_without_cuda_graphs():
    rows = in_order(["a/O2", "b/bf16", "finetune-0.5b/bf16"], [], 1, compiled=True)
    assert [row.cell for row in rows] == ["a/O2"] * 5 + ["finetune-0.5b/bf16"] * 4 + ["b/bf16"] * 5
    assert Row("finetune-0.5b/bf16", PLAIN, COMPILED) in rows and not any(GRAPHS in row.overrides for row in rows[5:9])


@pytest.mark.slow
def test_fine_tuning_agrees_with_the_plain_loop(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    arguments = [*TINY, "--cells", "tiny-finetune/fp32", "--skip-tests", "--out", str(tmp_path), "--row-seconds", "200"]
    assert command.main(arguments) == 0
    plain, own = read_rows(tmp_path)
    assert own["losses"] == pytest.approx(plain["losses"], rel=1e-5) and len(set(own["tokens"])) == 2


def test_losses_that_are_not_finite_never_agree(tmp_path):
    results = Results(tmp_path)
    figures = {"seconds": [1], "tokens": [1], "predicted_seconds": None, "reserved_bytes": None, "warnings": []}
    for trainer in (PLAIN, OURS):
        results.add(Row("tiny/bf16", trainer), figures | {"losses": [1.0, float("inf")]})
    assert not results.is_sound and read_rows(tmp_path)[1]["losses"] == [1.0, None]
