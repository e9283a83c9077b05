import json
import sys

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.throughput import comparisons, ours, prediction, start
from benchmarks.throughput.__main__ import main
from benchmarks.throughput.results import Results
from benchmarks.throughput.series import Series
from benchmarks.throughput.workloads import WORKLOADS, step_tokens


class Scripted(Series):
    """Takes step times from a table instead of running anything."""

    times = None

    def estimate(self, cell, contender):
        return self.times.get(contender, self.times["rest"]) * cell.sequence / WORKLOADS[cell.workload].sequence

    def run(self, cell, contender, steps=None):
        values = {"seconds": [self.estimate(cell, contender)], "losses": [5.0, 4.0], "peak_bytes": [1 << 20]}
        self.record(cell.name, contender, values)

    def run_paired(self, cell, contender):
        ratio = self.estimate(cell, contender) / self.estimate(cell, "pipetrain")
        self.record(cell.name, contender, {"ratios": [ratio], "losses": [5.0, 4.0]})


def scripted(path, times, name="first"):
    series = Scripted(Results(path), path.parent, name=name)
    series.times = times
    series.record("fp32", "matmul", {"peak": 1e11, "eager": 1e11})
    earlier = len(series.results.records)
    comparisons.measure_peers(series, WORKLOADS["small"], extra=[], finalists=2, compiled=2)
    return [(record["cell"], record["contender"]) for record in series.results.records[earlier:]]


def rows(text, title):
    lines = text.partition(f"### {title}\n\n")[2].partition("\n\n")[0].splitlines()[2:]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]


TIMES = {
    "rest": 2.0,
    "DDP": 1.2,
    "DDP compiled": 0.9,
    "DeepSpeed pipeline": 1.5,
    "pipetrain": 0.6,
    "pipetrain pipeline.schedule=zb_v": 0.5,
    "pipetrain pipeline.schedule=zb_v compile.enabled=true": 0.3,
}


def test_ratios_are_against_the_fastest_of_each_kind(tmp_path, capsys):
    runs = scripted(tmp_path / "results", TIMES)
    assert [runs.count(("small/fp32", name)) for name in ["DDP", "pipetrain", "torch GPipe"]] == [2, 1, 1]
    assert main(["--report", f"--results={tmp_path / 'results'}"]) == 0
    text = capsys.readouterr().out
    assert rows(text, "Our best settings against the fastest peer")[0][3:] == ["DDP compiled", "0.900", "3.00"]
    assert rows(text, "Our defaults against the fastest uncompiled peer")[0][3:] == ["DDP", "1.200", "2.00"]
    assert rows(text, "Our default 1F1B against the faster of the peers' 1F1B")[0][-1] == "2.50"


def test_a_later_series_reruns_only_the_finalists(tmp_path):
    scripted(tmp_path / "results", TIMES)
    runs = scripted(tmp_path / "results", TIMES, "second")
    assert ("small/fp32", "DDP compiled") in runs
    assert ("small/fp32", "torch GPipe") not in runs


@pytest.mark.parametrize(("seconds", "rounds"), [(15.0, 2), (45.0, 1)])
def test_slow_peers_are_screened_on_a_shorter_sequence_but_compared_on_the_real_one(tmp_path, seconds, rounds):
    runs = scripted(tmp_path / "results", {"rest": 1.5 * seconds, "DDP": seconds, "pipetrain": 1.0})
    assert ("small/fp32 seq=8", "torch GPipe") in runs
    assert ("small/fp32", "torch GPipe") not in runs
    assert runs.count(("small/fp32", "DDP")) == rounds


@pytest.mark.parametrize("loss", [4.01, None, float("nan")])
def test_a_different_loss_fails_the_benchmark(tmp_path, capsys, loss):
    scripted(tmp_path / "results", TIMES)
    results = Results(tmp_path / "results")
    results.add(results.latest("small/fp32", "DDP")[-1] | {"contender": "torch GPipe", "losses": [5.0, loss]})
    assert main(["--report", f"--results={results.path}"]) == 1
    assert "DISAGREE" in capsys.readouterr().out


def test_each_start_has_an_empty_cache_and_then_the_one_it_left(tmp_path, monkeypatch):
    def seconds_until(step, arguments, folder, log):
        is_warm = (folder / "cache").exists()
        (folder / "cache").touch()
        return None if step is None and is_warm else 2.0 if is_warm else 30.0 if "deep" in log.name else 10.0

    monkeypatch.setattr(start, "seconds_until", seconds_until)
    monkeypatch.setattr(Series, "model_folder", lambda series, cell: tmp_path)
    series = Series(Results(tmp_path / "results"), tmp_path)
    table = start.table(series.results, [WORKLOADS["shallow"], WORKLOADS["deep"]], series)
    assert [row[2:] for row in table.rows] == [["10.0", "2.0"], ["30.0", "2.0"], ["3.00", "1.00"], ["10.0", "failed"]]


@pytest.mark.parametrize("workload", ["tiny", "tiny-head", "tiny-finetune"])
def test_the_flop_count_matches_torchs(workload):
    cell = WORKLOADS[workload]
    model, tokens = AutoModelForCausalLM.from_config(AutoConfig.for_model(**cell.model)), step_tokens(cell, 0)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(tokens, labels=tokens).loss.backward()
    assert cell.flops == pytest.approx(counter.get_total_flops(), rel=1e-3)


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmark reads /proc")
@pytest.mark.slow
def test_real_contenders_match_a_plain_loop(tmp_path, monkeypatch):
    monkeypatch.setattr(comparisons, "screening_cell", lambda series, cell: cell)  # else a busy core shortens it
    path, cell = tmp_path / "results", WORKLOADS["tiny-head"]
    options = [
        "--only=^(pipetrain|one process|torch 1F1B|pipetrain mesh.*)$",
        "--rounds=1",
        "--compiled=0",
        "--seconds=0.05",
    ]
    assert main(["peers", "--cells=tiny-head/fp32", *options, f"--results={path}"]) == 0

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**cell.model))
    optimizer, expected = torch.optim.AdamW(model.parameters(), lr=1e-3), []
    for step in range(2):
        loss = model(step_tokens(cell, step), labels=step_tokens(cell, step)).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        expected.append(loss.item())
    runs = [run for run in map(json.loads, path.read_text().splitlines()) if run["cell"] == cell.name]
    assert {run["contender"]: run["losses"][:2] for run in runs} == dict.fromkeys(
        ["torch 1F1B", "one process", "pipetrain", ours.ZERO], pytest.approx(expected, rel=1e-5)
    )


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmark reads /proc")
@pytest.mark.slow
def test_each_prediction_comes_from_a_profile_of_its_own(tmp_path, capsys):
    path = tmp_path / "results"
    assert main(["prediction", "--cells=tiny/fp32", "--profiles=2", "--seconds=0.05", f"--results={path}"]) == 0
    (first, _), (second, _) = Results(path).latest("tiny/fp32", prediction.LABEL)[0]["predicted_and_measured"]
    assert first != second and len(rows(capsys.readouterr().out, "The profiled prediction")) == 1
