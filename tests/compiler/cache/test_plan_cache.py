import dataclasses
import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

from pipetrain.compiler.cache import codec, conditions, plan_cache
from pipetrain.compiler.cache.plan_cache import CachingCapturer, PlanCache
from pipetrain.compiler.capture.guards import Guard
from pipetrain.compiler.capture.side_effects.between_calls import ReadsState
from pipetrain.compiler.context import PlanContext
from pipetrain.config.schema import Config, TrainConfig
from pipetrain.data.io import cache as store
from pipetrain.ir.batch import FlatBatch
from pipetrain.ir.graph import fingerprints
from pipetrain.ir.nodes import value
from pipetrain.trainer import loop
from pipetrain.trainer.build import build_objective
from tests import toys
from tests.support import Scenario, slow_among

CPU, HIT = torch.device("cpu"), "The plan is from the cache."


@pytest.fixture(autouse=True)
def quick_keys(monkeypatch):
    """test_state.py covers the libraries' part of the key, which takes a third of a second."""
    monkeypatch.setattr(plan_cache.StateDigest, "libraries", lambda _: "")


class Scaled(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.weight, self.factor = nn.Parameter(torch.ones(())), factor

    def forward(self, x, **entries):
        return (x * self.weight).sum() * self.factor(self, x, **entries)


def capturer_of(model):
    return CachingCapturer(build_objective(model, Config(), CPU), CPU, PlanCache())


def batch(length=4, **entries):
    return FlatBatch.of({"x": torch.ones(2, length), **entries}, 2)


def captured(factor, **entries):
    """The graph's ops, and whether they are from the cache."""
    step = capturer_of(Scaled(factor))(batch(**entries), True)
    return [*fingerprints(step.graph.nodes).values()], not hasattr(step.mode, "recording")


def _train_apart(folders, config, world):
    """Each rank has a cache of its own. Returns how many entries it has added."""
    os.environ["PIPETRAIN_CACHE"] = str(folders[world.rank])
    before = {*folders[world.rank].glob("*/plans/*")}
    loop.train(config, world)
    return len({*folders[world.rank].glob("*/plans/*")} - before)


# With padding and a head that are worth leaving out.
WIDE = partial(toys.llama, hidden_size=128, vocab_size=1024, attention_dropout=0.1), toys.pad, "mesh.tp=2", "mesh.pp=1"
JOBS = {"small": (partial(toys.TinyLM, layers=2, dropout=0.1), partial(toys.pad, mask=False), "amp=bf16"), "wide": WIDE}


@pytest.mark.parametrize("case", slow_among(JOBS, "wide"))
def test_a_hit_trains_as_a_miss_does_bit_for_bit_also_beside_a_rank_that_misses(tmp_path, case):
    (model, collate, *settings), samples = JOBS[case], toys.tokens(length=[8, 8, 5, 6], counted=[3, 4])
    job = Scenario(model, samples, collate, samples[2:4])
    kept, runs, added = tmp_path / "kept", {}, {}
    for name, folders in {"miss": (kept, tmp_path / "other"), "hit": (kept, tmp_path / "empty")}.items():
        added[name] = job.launch(tmp_path / name, *settings, task=partial(_train_apart, folders))
        lines = map(json.loads, (tmp_path / name / "metrics.jsonl").read_text().splitlines())
        runs[name] = [(at["loss"], at["grad_norm"], at.get("eval_loss")) for at in lines]
        runs[name] += [(tmp_path / name / file).read_bytes() for file in ("model/model.safetensors", "plan.json")]
    # A graph and a plan for each of two shapes and for evaluation, and the graph that identifies the model.
    assert added["miss"] >= 7 and not added["hit"]
    assert runs["hit"] == runs["miss"]


def test_a_sweep_hits_and_a_setting_that_planning_reads_misses(capsys, entries):
    job = Scenario(partial(toys.TinyLM, layers=2), toys.tokens())
    first = job.plan()
    assert HIT not in capsys.readouterr().err
    assert job.plan("optim.lr=0.5", "train.seed=3", "train.clip_norm=2") == first
    assert HIT in capsys.readouterr().err
    for count, setting in enumerate(["pipeline.schedule=gpipe", "hardware.tflops=7", "pipeline.cache=false"]):
        job.plan(setting)
        assert HIT not in capsys.readouterr().err
        assert len(entries()) == min(4, 3 + count)  # they share the graph


def test_planning_reads_no_setting_that_the_key_leaves_out(monkeypatch):
    def plan_blindly(graph, hardware, mesh, settings, largest):
        train = dataclasses.replace(settings.train)
        train.__class__ = type("Blind", (TrainConfig,), dict.fromkeys(plan_cache.UNPLANNED, property()))
        optim = dataclasses.replace(settings.optim, target={"_target_": settings.optim.target["_target_"]})
        planned.append(plan(graph, hardware, mesh, dataclasses.replace(settings, train=train, optim=optim), largest))
        raise StopIteration

    plan, planned = plan_cache.plan, []
    monkeypatch.setattr(plan_cache, "plan", plan_blindly)
    with pytest.raises(StopIteration):
        Scenario(partial(toys.TinyLM, layers=2), toys.tokens()).plan("mesh.tp=2", "pipeline.cache=false")
    assert planned


def test_a_search_is_not_repeated(capsys, monkeypatch):
    job, settings = Scenario(partial(toys.TinyLM, layers=2), toys.tokens()), ("mesh=search", "mesh.tp=1")
    first = job.plan(*settings)
    capsys.readouterr()
    monkeypatch.setattr("pipetrain.compiler.search.search.Trials", None)
    assert job.plan(*settings, "optim.lr=0.5") == first
    assert first.search.trials[1:] and HIT in capsys.readouterr().err


def test_the_batch_the_environment_and_the_source_are_in_the_key(monkeypatch, tmp_path):
    def factor(_, x, by=1):
        return float(os.getenv("FACTOR", "2")) * by

    ops = captured(factor, by=1)[0]
    assert captured(factor, by=1) == (ops, True)
    for entries in ({"by": 3}, {"by": 1, "length": 5}, {}):
        assert not captured(factor, **entries)[1]
    monkeypatch.setenv("UNREAD", "1")
    assert captured(factor, by=1) == (ops, True)
    monkeypatch.setenv("FACTOR", "5")
    assert captured(factor, by=1)[0] != ops
    monkeypatch.setattr(conditions, "PACKAGE", tmp_path)
    for text in ("A = 1", "A = 2"):
        (tmp_path / "part.py").write_text(text)
        assert not captured(factor, by=1)[1]


def test_a_loaded_graph_knows_what_was_assumed_of_its_sizes():
    def factor(_, x, y):
        return (x + y).sum() if x.shape[1] > 5 else 1.0

    def of(length, other):
        return batch(length, y=torch.ones(2, other))

    shapes = []
    for is_hit in (False, True):
        capturer = capturer_of(Scaled(factor))
        capturer(of(4, 4), True)
        step = capturer(of(6, 6), True)
        assert hasattr(step.mode, "recording") != is_hit
        assert [Guard(step).bind(of(*at)) is not None for at in ((9, 9), (9, 8), (5, 5))] == [True, False, False]
        shapes.append([str(value(node).shape) for node in step.graph.nodes])
    assert shapes[0] == shapes[1]


def test_a_plan_that_leaves_rows_out_is_stored_and_depends_on_the_labels(capsys):
    model = partial(toys.TinyLM, layers=2, vocabulary=1024)
    for counted, is_hit in (([3], False), ([3], True), ([4], False)):
        notes = Scenario(model, toys.tokens(counted=counted)).plan().notes
        assert any("whose labels count" in note for note in notes)
        assert (HIT in capsys.readouterr().err) == is_hit


def test_a_loaded_guard_accepts_an_equal_entry_that_is_pickled_otherwise(monkeypatch):
    context = PlanContext(None, None, None)
    monkeypatch.setattr(plan_cache, "_values", lambda *_: [])
    for names in (["ab"] * 2, ["ab", "".join("ab")]):  # one object twice, and two objects
        capturer = capturer_of(Scaled(lambda _, x, names: len(names)))
        step = capturer(batch(names=names), True)
        (guard,) = capturer.cache.remember("plan", step, context, lambda step=step: [Guard(step)])
        assert guard.bind(step.batch) is not None


def test_a_model_that_reads_a_file_is_not_cached(tmp_path, capsys, entries):
    path = tmp_path / "factor.txt"
    path.write_text("2")
    capturer = capturer_of(Scaled(lambda *_: float(path.read_text())))
    capturer(batch(), True)
    capturer(batch(), False)
    assert not entries()
    assert capsys.readouterr().err.count(f"not cached, because the model looks at the file {path}") == 1


def test_calls_are_still_checked_against_one_another_after_a_hit():
    def factor(model, x):
        if x.shape[1] == 4:
            model.seen = 2.0
        return getattr(model, "seen", 1.0)

    capturer_of(Scaled(factor))(batch(), True)
    capturer = capturer_of(Scaled(factor))
    assert not hasattr(capturer(batch(), True).mode, "recording")
    assert [set(effects.sets) for _, effects in capturer.writers] == [{"seen"}]
    with pytest.raises(ReadsState, match="sets seen"):
        capturer(batch(6), True)


def test_a_damaged_entry_is_made_again(capsys, entries):
    def factor(*_):
        return torch.tensor(2.5)

    ops = captured(factor)[0]
    (entry,) = entries()
    table, tensors = entry / "table.json", entry / "tensors.safetensors"
    for damage in (
        lambda: table.write_text(table.read_text().replace('"mul"', '"div"')),
        lambda: tensors.write_bytes(tensors.read_bytes()[:-1] + b"\0"),
        lambda: (entry / "index.json").write_text("["),
        tensors.unlink,
    ):
        damage()
        assert captured(factor) == (ops, False)
        assert "cannot be read, so it is made again" in capsys.readouterr().err
        assert captured(factor) == (ops, True)


def test_an_entry_can_name_no_code(tmp_path):
    mark = tmp_path / "ran"
    code = f"__import__('os').mkdir({str(mark)!r})"
    graph, empty, args = ["graph"], ["dict"], ["tuple"]
    start = [graph, args, empty, ["op", "aten", "view", "default"]]
    place = ["named", "pipetrain.ir.graph.Origin", *codec.Origin(0, f"\r{code}", False)]
    tensors = codec.dumps(None)[1]

    def load(*rows):
        return codec.loads(json.dumps([*rows, ["tuple", 1]]).encode(), tensors)

    assert load(*start, ["node", [0], "view", [3], [1], [2]]) == 1
    for rows in (
        [["constant", "os.mkdir"]],
        [["record", "subprocess.Popen", code]],
        [["op", "__class__", "load_library", "__call__"]],
        [["op", "aten", "from_file", "default"]],
        [["symbol", code]],
        [["rational", code, 1]],
        [["expression", "sympy.core.add.Add", code, code]],
        [["constant", "sympy.core.add.Add"]],
        [["constant", "builtins.int"], ["number", code, None, [0], 1]],
        [*start, ["node", [0], code, [3], [1], [2]]],
        [*start, ["dict", code, 1], ["node", [0], "view", [3], [1], [4]]],
        [*start, ["tuple", None, code], ["node", [0], "view", [3], [4], [2]]],
        [*start, place, ["node", [0], "view", [3], [1], [2], "origin", [4]]],
        [*start, ["constant", "_operator.getitem"], ["tuple", 0, code], ["node", [0], "item", [4], [5], [2]]],
    ):
        with pytest.raises((KeyError, ValueError)):
            load(*rows)
    assert not mark.exists()


def test_the_entries_that_were_used_longest_ago_are_removed(entries):
    for age, key in enumerate("abc"):
        store.write_files("plans", key, {"file": bytes(1000)}, 3500)
        os.utime(entries()[-1], (age, age))
    assert store.read_files("plans", "a", ["file"]) == [bytes(1000)]
    store.write_files("plans", "d", {"file": bytes(1000)}, 3500)
    assert [entry.name for entry in entries()] == ["a", "c", "d"]


def test_a_cache_that_cannot_be_written_does_not_stop_the_run(tmp_path, capsys):
    (tmp_path / "cache").write_text("a file")
    assert not captured(lambda *_: 2.0)[1]
    assert "the cache cannot be written" in capsys.readouterr().err


CAPTURE = """
import torch
from pipetrain.compiler.cache.plan_cache import CachingCapturer, PlanCache
from pipetrain.config.schema import Config
from pipetrain.ir.batch import FlatBatch
from pipetrain.trainer.build import build_objective
from tests import toys

cpu = torch.device("cpu")
capturer = CachingCapturer(build_objective(toys.TinyLM(layers=1), Config(), cpu), cpu, PlanCache())
capturer(FlatBatch.of(toys.pad(toys.tokens(2), mask=False), 2), True)
"""


def test_two_interpreters_find_the_same_key(entries):
    """Ranks are forks of one process, so no other test would notice an address or a hash in the key."""
    started = [subprocess.Popen([sys.executable, "-c", CAPTURE], cwd=Path(__file__).parents[3]) for _ in range(2)]
    assert [process.wait(120) for process in started] == [0, 0]
    assert len(entries()) == 1
