"""A resume continues the same job, or is refused. Whole runs, on one rank in this process."""

import dataclasses
import json
import random
import shutil
import sys
from datetime import date
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from pipetrain import load_config
from pipetrain.checkpoint import Checkpoint
from pipetrain.trainer import differences, loop, model_identity, resuming
from pipetrain.utils import run_folder
from pipetrain.utils.errors import RefusedError
from tests.checkpoint.test_manager import contents

FIXTURES = Path(__file__).parents[1] / "checkpoint/fixtures"
TASK = '''
import numpy, torch
from safetensors.torch import load_file
from torch import nn

class Net(nn.Module):
    """Counts how often it is trained on each row."""

    def __init__(self, smoothing=0.0, act="tanh", token=None, base=None, unseeded=False):
        super().__init__()
        self.first, self.head, self.smoothing, self.act = nn.Linear(4, 6), nn.Linear(6, 3), smoothing, act
        nn.init.normal_(self.head.weight, std=0.5)
        self.register_buffer("seen", torch.zeros(64, dtype=torch.long))
        if base:
            self.first.load_state_dict(load_file(base))
        if unseeded:
            self.first.bias.data = torch.tensor(numpy.random.default_rng().random(6), dtype=torch.float32)

    def forward(self, x, labels, row):
        self.seen.add_((row[:, None] == torch.arange(64)).sum(0))
        hidden = getattr(torch, self.act)(self.first(x))
        return nn.functional.cross_entropy(self.head(hidden), labels, label_smoothing=self.smoothing)

class Rows(list):
    def __init__(self, start=0, count=13, classes=("a", "b", "c")):
        self.classes = list(classes)
        for n in range(start, start + count):
            self.append({"x": torch.arange(4.0).add(n).sin(), "labels": torch.tensor(n % 3), "row": torch.tensor(n)})
'''
OWN = ("model._target_=job.Net", "data.train._target_=job.Rows")
OTHER_ROWS = ("+data.train.start=20", "+data.train.count=5")


@pytest.fixture
def run(world, tmp_path, monkeypatch):
    """Trains in a folder, and returns its weights. The user's module is imported anew each time."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(FIXTURES)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("job.py").write_text(TASK)

    def train(*overrides, folder="run", job=(*OWN, "train.batch_size=4", "train.microbatch_size=4")):
        sys.modules.pop("job", None)
        given = {override.partition("=")[0]: override for override in (*job, *overrides)}
        config = load_config([*given.values(), "mesh.pp=1", "data.prefetch=false", "launch.device=cpu"])
        with run_folder.claim(tmp_path / folder, config.checkpoint.resume):
            loop.train(config, dataclasses.replace(world, run_dir=tmp_path / folder))
        return load_file(tmp_path / folder / "model/model.safetensors")

    yield train
    sys.modules.pop("job", None)


def edit(old, new):
    assert old in TASK
    Path("job.py").write_text(TASK.replace(old, new))


def column(name, folder="run"):
    return [json.loads(line)[name] for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def assert_refused(run, why, *overrides, folder="run", **options):
    def held():
        return {path: data for path, data in contents(Path(folder)).items() if path.name != ".lock"}

    before = held()
    with pytest.raises(RefusedError, match=f"(?s){why}"):
        run(*overrides, folder=folder, **options)
    assert held() == before


def test_another_model_or_other_data_is_refused(run):
    run("train.steps=2")
    more = "train.steps=3"
    assert_refused(run, "compute.*model.smoothing was.*checkpoint.resume=", more, "+model.smoothing=0.1")
    assert_refused(run, "compute.*model.act was", more, "+model.act=sin")
    assert_refused(run, "data and that of.*samples.*data.train.start was", more, "+data.train.start=1")
    assert_refused(run, "class 0 was 'a', is 'b'", more, "+data.train.classes=[b,a,c]")
    for old, new, why in [
        ("self.head(hidden)", "self.head(hidden * 2)", "compute"),
        ("self.head(hidden)", "self.head(hidden.detach())", "compute"),
        ("std=0.5", "std=0.1", "starting weights"),
        ("if base:", "self.first.requires_grad_(False)\n        if base:", "which parameters are trained"),
        ("nn.Linear(6, 3)", "nn.Linear(6, 5)", r"head.weight: \(3, 6\) in the checkpoint, \(5, 6\) in the model"),
        (".sin()", ".cos()", "the training samples"),
    ]:
        edit(old, new)
        assert_refused(run, why, more)


def test_data_whose_samples_cannot_be_compared_counts_by_its_settings(run):
    noise = "torch.tensor(numpy.random.default_rng().random(4)).float()"
    Path("job.py").write_text(f"{TASK}    def __getitem__(self, n): return super().__getitem__(n) | dict(x={noise})")
    run("train.steps=1")
    run("train.steps=2")
    assert_refused(run, "data.train.start was", "train.steps=3", "+data.train.start=1")


@pytest.mark.parametrize("count", [13, 200])
def test_a_datasets_file_stands_in_for_the_samples_that_were_not_compared(run, count):
    edit('"b", "c")):', '"b", "c"), file=None):')
    job = [*OWN, f"+data.train.count={count}", "+data.train.file=rows.bin"]
    Path("rows.bin").write_bytes(bytes(5000))
    run("train.steps=1", job=job)
    Path("rows.bin").rename("moved.bin")
    run("train.steps=2", "+data.train.file=moved.bin", job=job)
    Path("rows.bin").write_bytes(bytes(4999) + b"x")
    if count > 64:  # the most that are compared without a fork
        assert_refused(run, "the file of data.train.file", "train.steps=3", job=job)
    else:
        run("train.steps=3", job=job)
        assert column("step") == [1, 2, 3]


def test_a_template_keeps_the_day_on_which_the_run_began(run, monkeypatch):
    for steps, today in [(1, (2030, 1, 2)), (2, (2030, 1, 3))]:
        monkeypatch.setattr(resuming, "date", type("Day", (date,), {"today": partial(date, *today)}))
        run(f"train.steps={steps}")
    assert Checkpoint(Path("run/checkpoints/step_2")).state["data_day"] == "2030-01-02"


def test_a_dataset_that_sets_what_the_model_reads_is_refused(run):
    setting = (
        "    def __getitem__(self, n):\n        SCALE[0] = n\n        return super().__getitem__(n)\nSCALE = [1]\n"
    )
    Path("job.py").write_text(TASK.replace("self.head(hidden)", "self.head(hidden * SCALE[0])") + setting)
    with pytest.raises(RefusedError, match=r"SCALE.* while data is loaded"):
        run("train.steps=2")


def test_format_1_may_hold_unused_copies_of_a_head():
    old = Checkpoint(FIXTURES / "format_1/checkpoints/step_3")
    shapes = old.model_shapes()
    shapes["head.modules_to_save.default.dense.weight"] = (8, 8)
    for name in (
        "head.modules_to_save.default.dense.weight",
        "head.original_module.dense.modules_to_save.default.weight",
    ):
        old.tensors[f"model/{name}"] = old.tensors["model/first.weight"]
    assert differences.of_tensors(old, shapes) == []
    del shapes["first.weight"]
    assert differences.of_tensors(old, shapes) == ["first.weight: (8, 8) in the checkpoint, absent in the model"]


def test_another_loss_is_refused(run):
    edit(
        "return nn.functional.cross_entropy(self.head(hidden), labels, label_smoothing=self.smoothing)",
        "return self.head(hidden)",
    )
    Path("job.py").write_text(Path("job.py").read_text().replace("x, labels, row", "x, row"))
    run("train.steps=1", "loss._target_=torch.nn.CrossEntropyLoss")
    assert_refused(run, "compute.*loss._target_ was", "train.steps=2", "loss._target_=torch.nn.MultiMarginLoss")


def test_an_edit_is_seen_whatever_else_changed_but_a_new_library_is_no_edit(run, monkeypatch):
    run("train.steps=1")
    edit("self.head(hidden)", "self.head(hidden * 2)")
    assert_refused(run, "compute", "train.steps=2", "amp=bf16", "train.microbatch_size=3", "train.seed=1")
    edit("Counts how often", "Notes how often")
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.99.0"))
    monkeypatch.setattr(torch, "tanh", lambda x: 2 * torch.sigmoid(2 * x) - 1)
    run("train.steps=2")
    assert column("step") == [1, 2]


def test_harmless_changes_resume(run, capsys):
    run("train.steps=1", "+model.token=first", "+model.unseeded=true")
    edit("        hidden = getattr", "        # a comment\n        unused = 1\n        hidden = getattr")
    changes = "amp=bf16", "optim.lr=0.5", "train.microbatch_size=3", "pipeline.recompute=full", "+model.token=second"
    run("train.steps=2", *changes, "+model.unseeded=true")
    assert column("lr") == [1e-4, 0.5]
    assert capsys.readouterr().err.count("optim.lr was 0.0001, is 0.5") == 1


def test_weights_that_a_builder_loads_count_by_their_contents(run):
    for name, fill in ("a", 1.0), ("copy", 1.0), ("b", 2.0):
        save_file({"weight": torch.full((6, 4), fill), "bias": torch.zeros(6)}, name)
    run("train.steps=1", "+model.base=a")
    run("train.steps=2", "+model.base=copy")
    shutil.copy("b", "copy")
    assert_refused(run, "starting weights", "train.steps=3", "+model.base=copy")


def test_weights_that_a_builder_loads_may_move_to_another_kind_of_machine(run, monkeypatch):
    for name, fill in ("a", 1.0), ("copy", 1.0), ("b", 2.0):
        save_file({"weight": torch.full((6, 4), fill), "bias": torch.zeros(6)}, name)
    run("train.steps=1", "+model.base=a")
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "OTHER")
    assert_refused(run, "model.base was", "train.steps=2", "+model.base=b")
    run("train.steps=2", "+model.base=copy")
    assert column("step") == [1, 2]


def test_init_from_counts_by_its_contents_and_may_be_gone(run):
    for name, steps in ("a", 1), ("b", 2):
        run(f"train.steps={steps}", folder=name)
    assert_refused(run, "train.init_from", "train.steps=3", "train.init_from=b/model", folder="a")
    run("train.steps=1", "train.init_from=a/model")
    assert_refused(run, "train.init_from", "train.steps=2")
    Path("a").rename("moved")
    run("train.steps=2", "train.init_from=a/model")
    assert_refused(run, "train.init_from", "train.steps=3", "train.init_from=b/model")
    assert_refused(run, "does not exist", "train.steps=3", "train.init_from=typo")
    run("train.steps=3", "train.init_from=moved/model")
    assert column("step") == [1, 2, 3]


def test_a_transformers_model_counts_by_its_weights_and_config(run):
    import transformers

    config = transformers.GPT2Config(vocab_size=256, n_positions=8, n_embd=8, n_layer=1, n_head=1)
    for name in "ab":
        transformers.GPT2LMHeadModel(config).save_pretrained(name)
    transformers.GPT2LMHeadModel.from_pretrained("a").save_pretrained("sharded", max_shard_size=2000)
    Path("text.txt").write_text("one two three four. " * 4)
    job = ["model=hf", "model.name=./a", "data=text", "data.path=text.txt", "data.seq_len=8", "data.eval_fraction=0"]
    job += ["train.batch_size=2", "train.steps=2"]
    run("train.steps=1", job=job)
    assert_refused(run, "the pretrained weights.*model.name was", "model.name=./b", job=job)
    assert_refused(run, "transformers config, in n_head", "model.config.n_head=4", job=job)
    run("model.name=./sharded", f"data.path={shutil.copy('text.txt', 'copy.txt')}", job=job)
    assert column("step") == [1, 2]


def test_the_ranks_share_the_reading_of_weights(world):
    class Alone:
        def on_all(self, work):
            return [work()]

    read = []
    for rank in range(3):
        here = dataclasses.replace(world, rank=rank, mesh=type(world.mesh)({"pp": 3}))
        model_identity.shared_digest(here, Alone(), {name: (name, rank) for name in "abcd"}, read.append)
    assert sorted(read) == [("a", 0), ("b", 1), ("c", 2), ("d", 0)]


@pytest.mark.parametrize("seed", range(3))
def test_each_sample_is_trained_on_once_an_epoch_whatever_changed(run, seed):
    draw = random.Random(seed)

    def settings():
        shuffle = draw.random() < 0.7
        return f"train.batch_size={draw.randint(2, 6)}", f"train.seed={draw.randrange(9)}", f"data.shuffle={shuffle}"

    for steps in (1, 2, 4):
        seen = run(f"train.steps={steps}", *settings())["seen"][:13]
        assert seen.max() - seen.min() <= 1
    assert run("train.epochs=2", *settings())["seen"][:13].tolist() == [2] * 13


def test_a_finished_run_is_not_passed_off_as_trained_otherwise(run):
    weights = run("train.epochs=1")
    for change in ("train.seed=1", "optim.lr=0.5", "train.batch_size=2", "amp=bf16", "train.steps=3"):
        assert_refused(run, f"No step is left.*{change.partition('=')[0]}", change)
    assert_refused(run, "No step is left.*optim.lr", "optim.lr=0.5", "checkpoint.resume=run", folder="new")
    torch.testing.assert_close(run("train.steps=4", "train.microbatch_size=2"), weights, rtol=0, atol=0)
    torch.testing.assert_close(run("checkpoint.resume=run", folder="new"), weights, rtol=0, atol=0)


def test_other_data_by_path_has_epochs_and_a_schedule_of_its_own(run):
    linear = "lr_schedule=linear", "optim.lr=0.4"
    first = run("train.steps=3", *linear, folder="first")["seen"]
    second = (*OTHER_ROWS, *linear, "checkpoint.resume=first")
    assert_refused(run, "No step is left.*above 3", *second, "train.steps=2")
    assert_refused(run, "class 1 was 'b', is 'c'", *second, "+data.train.classes=[a,c,b]")
    seen = run(*second, "train.epochs=2")["seen"] - first
    assert seen.tolist() == [0] * 20 + [2] * 5 + [0] * 39
    assert (column("step"), column("lr")) == ([4, 5, 6, 7], pytest.approx([0.4, 0.3, 0.2, 0.1]))
    shutil.rmtree("first")
    assert (run(*second, "train.epochs=3")["seen"] - first)[20:25].tolist() == [3] * 5
    assert column("lr")[4:] == pytest.approx([0.4 * 2 / 6, 0.4 / 6])


def test_characters_keep_their_ids_with_other_data(run):
    for name, text in ("first", "abc "), ("same", "cab "), ("other", "abd "):
        Path(f"{name}.txt").write_text(text * 8)
    job = ["model._target_=tests.toys.TinyLM", "+model.layers=0", "data=text", "data.tokenizer=char", "data.seq_len=4"]
    job += ["data.eval_fraction=0", "train.batch_size=2", "train.steps=2"]
    run("data.path=first.txt", "train.steps=1", folder="first", job=job)
    assert_refused(run, "other ids", "data.path=other.txt", "checkpoint.resume=first", job=job)
    run("data.path=same.txt", "checkpoint.resume=first", job=job)
    assert column("step") == [2]


def test_train_steps_keeps_its_meaning_with_other_data(run):
    run("train.steps=2", folder="first")
    run(*OTHER_ROWS, "checkpoint.resume=first", "train.steps=4", "lr_schedule=linear", "optim.lr=0.4")
    assert (column("step"), column("lr")) == ([3, 4], pytest.approx([0.2, 0.1]))


def test_format_1_is_compared_by_its_settings_and_keeps_its_data_rules(run, capsys):
    job = [f"recipe='{FIXTURES / 'recipe.yaml'}'"]
    shutil.copytree(FIXTURES / "format_1", "old")
    assert_refused(run, "model.dropout was", "train.steps=9", "model.dropout=0.5", folder="old", job=job)
    assert_refused(run, "data.tokenizer was", "train.steps=9", "data.tokenizer=bytes", folder="old", job=job)
    run("train.steps=9", "checkpoint.every=1", folder="old", job=job)
    assert "seq_len" not in capsys.readouterr().err
    assert sorted(path.name for path in Path("old/checkpoints").iterdir()) == ["step_3", "step_6", "step_8", "step_9"]
    for number, source in enumerate(["old/checkpoints/step_6", "old"]):
        for rows, version in ("resume_task.rows", 1), ("job.more_tokens", 4):
            edit("class Rows", "import resume_task\ndef more_tokens(): return resume_task.rows()[3:]\nclass Rows")
            folder = f"new_{number}_{version}"
            run("train.steps=10", f"checkpoint.resume={source}", f"data.train._target_={rows}", folder=folder, job=job)
            assert Checkpoint(Path(folder, "checkpoints/step_10")).state["data_version"] == version
