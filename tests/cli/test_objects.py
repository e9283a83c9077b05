"""`pipetrain.train` with the program's own model, data and functions."""

import copy
import json
import os
import threading
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, IterableDataset

import pipetrain
from pipetrain.checkpoint import Checkpoint
from pipetrain.cli.main import main
from pipetrain.cli.objects import with_objects
from pipetrain.config import given
from pipetrain.data import identity
from pipetrain.data.dataset import Data
from pipetrain.data.info import DataInfo
from pipetrain.launch import object_file
from pipetrain.models import build_model
from pipetrain.trainer.given_model import load_trained
from pipetrain.trainer.model_identity import _sent
from tests.support import Result, Scenario, assert_same, train_plain
from tests.toys import TinyLM, llama, pad, tokens, vectors

pytestmark = pytest.mark.timeout(240)

RECIPE = {
    "mesh": {"pp": 2},
    "launch": {"device": "cpu", "timeout": 120},
    "optim": {"kind": "sgd", "lr": 0.1},
    "data": {"shuffle": False},
    "train": {"steps": 2, "batch_size": 8, "clip_norm": None},
}


def config_with(**sections):
    return pipetrain.load_config(RECIPE | {name: RECIPE.get(name, {}) | keys for name, keys in sections.items()})


def seeded(build, seed=0):
    torch.manual_seed(seed)
    return build()


def assert_holds_plain_result(model, folder, scenario, config):
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    assert_same(Result(lines, model.state_dict()), train_plain(scenario, config), 1e-3)


def test_a_model_is_trained_in_place_and_known_again(tmp_path, capsys):
    class Tied(TinyLM):
        def __init__(self):
            super().__init__(layers=2, tied=True)
            self.norm = nn.BatchNorm1d(16)
            self.blocks[0].up.bias.register_hook(lambda gradient: 3 * gradient)

        def hidden(self, input_ids):
            return self.norm(super().hidden(input_ids).transpose(1, 2)).transpose(1, 2)

    rows, folder, longer = tokens(32), tmp_path / "run", config_with(train={"steps": 3})
    objects = {"train_data": rows, "eval_data": rows[:5], "collate": lambda samples: pad(samples, mask=False)}
    model = seeded(Tied).eval()
    parameters = [*model.parameters()]
    assert pipetrain.train(config_with(), folder, model=model, **objects).steps == 2
    shown = capsys.readouterr().out
    assert "Finished after step 2" in shown and "built whole" not in shown
    assert all(one is other for one, other in zip(parameters, model.parameters(), strict=True))
    assert model.head.weight is model.embed.weight and not model.training

    other = seeded(Tied, seed=1)
    with pytest.raises(pipetrain.RefusedError, match="the model object's weights"):
        pipetrain.train(longer, folder, model=other, **objects)
    torch.testing.assert_close(other.state_dict(), seeded(Tied, seed=1).state_dict(), rtol=0, atol=0)

    assert pipetrain.train(longer, folder, model=model, **objects).steps == 3
    plain = train_plain(Scenario(Tied, rows, objects["collate"], rows[:5]), longer)
    lines = Result.read(folder).metrics
    assert_same(Result(lines, model.state_dict()), plain, 1e-3)

    assert main([f"hydra.run.dir={folder}"]) == 2
    assert "pipetrain.train(config, folder, " in capsys.readouterr().err
    assert main(["export", str(folder), str(tmp_path / "out")]) == 0
    exported = load_file(tmp_path / "out" / "model.safetensors")
    torch.testing.assert_close(exported, {name: model.state_dict()[name] for name in exported}, rtol=0, atol=0)


def test_a_stream_and_a_loss_that_holds_the_model(tmp_path):
    class Rows(IterableDataset):
        def __iter__(self):
            return iter(vectors(16))

    def build():
        normed = nn.utils.spectral_norm(nn.Linear(8, 8)), nn.utils.parametrizations.weight_norm(nn.Linear(8, 4))
        built = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), *normed)
        models.append(built)
        return built

    def loss(output, target):
        return functional.cross_entropy(output, target) + models[-1][0].weight.square().sum()

    models, config = [], config_with(train={"steps": 3, "loss_weight": "samples"})
    model = seeded(build)
    pipetrain.train(config, tmp_path, model=model, train_data=Rows(), loss=loss)
    assert_holds_plain_result(model, tmp_path, Scenario(build, vectors(16), loss=loss), config)


def test_any_tensor_gets_its_value_but_none_unless_all_can_be_read(tmp_path):
    class Odd(TinyLM):
        def __init__(self):
            super().__init__(layers=1)
            self.head.weight = nn.Parameter(self.head.weight.detach().t().contiguous().t())
            self.register_buffer("seen", torch.zeros(1).expand(2), persistent=False)

        def hidden(self, input_ids):
            self.seen = self.seen + torch.arange(2)
            return super().hidden(input_ids)

    model = seeded(Odd)
    pipetrain.train(config_with(mesh={"pp": 1}), tmp_path, model=model, train_data=tokens())
    assert_holds_plain_result(model, tmp_path, Scenario(Odd, tokens()), config_with())
    assert model.seen.tolist() == [0, 8] and not model.head.weight.is_contiguous()

    with torch.inference_mode():
        other = seeded(Odd)
    checkpoint = Checkpoint(tmp_path / "checkpoints" / "step_2")
    last = checkpoint.tensors["model/seen"]
    checkpoint.tensors["model/seen"] = last._replace(chunks=[last.chunks[0]._replace(position=1 << 30)])
    with pytest.raises(pipetrain.RefusedError, match="truncated"):
        load_trained(other, checkpoint, None)
    torch.testing.assert_close(other.state_dict(), seeded(Odd).state_dict(), rtol=0, atol=0)
    load_trained(other, Checkpoint(checkpoint.path), None)
    torch.testing.assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_cell_that_is_run_again_is_known_by_its_code_and_numbers():
    def sent(cell):
        exec(cell, names := {"__name__": "__main__"})
        return sorted(_sent([names["Net"]]))

    cell = "K = 2\ndef act(x):\n    return K * x.tanh()\nclass Net:\n    def forward(self, x):\n        return act(x)\n"
    assert sent(cell) == sent(f"# a comment\nUNUSED = 1\n{cell}")
    for old, new in (("K = 2", "K = 3"), ("tanh", "relu"), ("return act(x)", "return -act(x)")):
        assert sent(cell) != sent(cell.replace(old, new))


def test_an_edit_to_any_sample_of_a_list_is_noticed():
    rows = tokens(200)
    config = with_objects(config_with(data={"prefetch": 0}), {"train_data": rows}).data  # so that 64 are surveyed
    before = identity.identify(Data(rows, None, pad), config)
    assert not identity.differences(before, identity.identify(Data(copy.deepcopy(rows), None, pad), config))
    for index in (0, 100, 199):
        edited = copy.deepcopy(rows)
        edited[index]["input_ids"][0] += 1
        assert identity.differences(before, identity.identify(Data(edited, None, pad), config))


def test_a_task_that_a_model_object_cannot_have_is_refused(tmp_path):
    config = config_with(model={"task": "regression"}, data={"kind": "labelled", "path": "stars.csv"})
    with pytest.raises(pipetrain.RefusedError, match=r"model\.task=regression needs a model from model\.name"):
        pipetrain.train(config, tmp_path, model=TinyLM())


def test_adapters_are_merged_into_the_model(tmp_path):
    from peft import PeftModel

    model, rows = seeded(llama), tokens(16)
    start, config = copy.deepcopy(model), config_with(model={"lora": {"rank": 2}}, optim={"lr": 1.0}, mesh={"pp": 1})
    batch = torch.stack([row["input_ids"] for row in rows])
    before = model(batch, output_hidden_states=True).logits
    pipetrain.train(config, tmp_path, model=model, train_data=rows)
    expected = PeftModel.from_pretrained(start, tmp_path / "model")(batch).logits
    assert (expected - before).abs().max() > 0.01
    torch.testing.assert_close(model(batch).logits, expected)
    assert model.state_dict().keys() == llama().state_dict().keys()
    assert all(parameter.requires_grad for parameter in model.parameters())


def test_adapters_that_cannot_be_merged_are_refused_and_the_class_is_left_alone(tmp_path):
    class Own(TinyLM):
        def hidden(self, input_ids):
            return super().hidden(input_ids)

    config, method = config_with(model={"lora": {"rank": 2, "targets": ["head"]}}, mesh={"pp": 1}), Own.hidden
    with pytest.raises(pipetrain.RefusedError, match=r"cannot be merged.*ties embed\.weight to head\.weight"):
        pipetrain.train(config, tmp_path, model=Own(tied=True), train_data=tokens())
    assert Own.hidden is method and not (tmp_path / "metrics.jsonl").exists()


def locked():
    model = TinyLM()
    model.blocks[1].state = {"guard": threading.Lock()}
    return model


def aliased():
    model = TinyLM()
    model.table = model.embed.weight.t()
    return model


def locking():
    lock = threading.RLock()
    return lambda samples: lock and samples


@pytest.mark.parametrize(
    ("name", "make", "message"),
    [
        ("model", locked, r"model\.blocks\.1\.state\['guard'\] cannot be sent to the ranks: .*lock"),
        ("model", lambda: TinyLM, "model is the class TinyLM, but it must be an nn.Module"),
        ("model", aliased, r"model\.table cannot be sent.*memory of the parameter embed\.weight"),
        ("collate", locking, "collate, through its variable lock cannot be sent"),
        ("train_data", lambda: (row for row in tokens()), "train_data cannot be sent.*generator.*IterableDataset"),
        ("train_data", lambda: DataLoader(tokens()), "train_data is a DataLoader.*Give its dataset"),
        ("eval_data", lambda: "dev.csv", "eval_data is a str.*data.eval_path"),
    ],
)
def test_what_cannot_be_sent_is_refused_with_its_path(tmp_path, name, make, message):
    objects = {"model": TinyLM(), "train_data": tokens(), name: make()}
    with pytest.raises(pipetrain.RefusedError, match=message):
        pipetrain.train(config_with(), tmp_path / "run", **objects)
    assert not (tmp_path / "run").exists()


def test_an_open_file_is_refused():
    with (
        open(__file__) as file,
        pytest.raises(pipetrain.RefusedError, match=r"train_data\[0\]\['source'\] cannot be sent.*open file"),
        object_file.written({"train_data": [{"source": file}]}),
    ):
        pass


def test_the_file_is_private_and_holds_shared_memory_once(tmp_path):
    table = torch.randn(200, 500)
    np.arange(10**6).tofile(tmp_path / "tokens.bin")
    mapped = np.memmap(tmp_path / "tokens.bin", np.int64, "r", offset=80)
    with object_file.written({"train_data": list(table), "eval_data": mapped}) as path:
        assert os.stat(path).st_size < 1.2 * table.nbytes and os.stat(path).st_mode & 0o077 == 0
        object_file.read(path)["train_data"][0].zero_()
        again = object_file.read(path)
    assert torch.equal(torch.stack(again["train_data"]), table) and np.array_equal(again["eval_data"], mapped)
    assert not os.path.exists(path)


def test_a_rank_makes_no_copy_of_a_weight_until_it_reads_it():
    model = TinyLM(tied=True).bfloat16()
    config = with_objects(config_with(), {"model": model})
    with object_file.written({"model": model}) as path:
        given.supply(given.Supply(object_file.ObjectFile(path).take, None))
        try:
            built = build_model(config.model, config.train, DataInfo())
        finally:
            given.supply(None)
    assert all(each.untyped_storage().nbytes() == 4 for each in built.module.parameters())
    values = {name: stored.read() for name, stored in built.values.items()}
    torch.testing.assert_close(values, dict(model.named_parameters()), rtol=0, atol=0)


@pytest.mark.slow
def test_a_new_folder_starts_from_the_present_weights_or_a_named_checkpoint(tmp_path, capsys):
    model, rows = seeded(TinyLM), tokens(8)
    for name in ("first", "second"):
        pipetrain.train(config_with(), tmp_path / name, model=model, train_data=rows)
    config = config_with(train={"steps": 3}, checkpoint={"resume": tmp_path / "second" / "checkpoints" / "step_2"})
    pipetrain.train(config, tmp_path / "third", model=model, train_data=rows)
    assert "model differs" not in capsys.readouterr().err
    plain = train_plain(Scenario(TinyLM, rows), config_with(train={"steps": 5}))
    assert_same(Result(plain.metrics, model.state_dict()), plain, 1e-3)


@pytest.mark.slow
def test_the_best_weights_whatever_is_exported(tmp_path):
    rows, held_out = tokens(8), tokens(8, seed=1)
    best = {"best": "eval_loss", "keep": 1}
    config = config_with(
        train={"steps": 6, "eval_every": 1}, optim={"lr": 3.0}, checkpoint=best, export={"dtype": "bf16"}
    )
    model = seeded(TinyLM)
    summary = pipetrain.train(config, tmp_path, model=model, train_data=rows, eval_data=held_out)
    assert summary.best_step < 6
    plain = train_plain(Scenario(TinyLM, rows), replace(config, train=replace(config.train, steps=summary.best_step)))
    assert_same(Result(plain.metrics, model.state_dict()), plain, 1e-3)
    assert pipetrain.train(config, tmp_path, model=model, train_data=rows, eval_data=held_out).steps == 6
    assert_same(Result(plain.metrics, model.state_dict()), plain, 1e-3)


@pytest.mark.slow
def test_frozen_weights_keep_their_digits_at_o2_and_dtypes_stay(tmp_path):
    model = seeded(TinyLM)
    model.embed.requires_grad_(False)
    model.head.bfloat16()
    start = copy.deepcopy(model)
    pipetrain.train(config_with(amp={"kind": "bf16", "level": "O2"}), tmp_path, model=model, train_data=tokens())
    assert torch.equal(model.embed.weight, start.embed.weight) and not torch.equal(model.head.weight, start.head.weight)
    saved = load_file(tmp_path / "model" / "model.safetensors")
    torch.testing.assert_close(model.head.weight, saved["head.weight"].bfloat16(), rtol=0, atol=0)


@pytest.mark.slow
def test_a_peft_model_equals_a_plain_loop(tmp_path):
    from peft import LoraConfig, get_peft_model

    def build():
        return get_peft_model(llama(), LoraConfig(r=2, init_lora_weights=False))

    model, config = seeded(build), config_with()
    pipetrain.train(config, tmp_path, model=model, train_data=tokens())
    assert_holds_plain_result(model, tmp_path, Scenario(build, tokens()), config)
    assert (tmp_path / "model" / "adapter_config.json").exists()


@pytest.mark.slow
def test_the_base_of_a_saved_adapter_must_stay_the_same(tmp_path):
    from peft import LoraConfig, get_peft_model

    get_peft_model(llama(), LoraConfig(r=2, init_lora_weights=False)).save_pretrained(tmp_path / "adapter")
    config = config_with(train={"init_from": tmp_path / "adapter"}, mesh={"pp": 1})
    pipetrain.train(config, tmp_path / "run", model=seeded(llama), train_data=tokens())
    with pytest.raises(pipetrain.RefusedError, match="the model object's weights"):
        pipetrain.train(config, tmp_path / "run", model=seeded(llama, seed=1), train_data=tokens())


@pytest.mark.slow
def test_a_named_model_takes_a_hugging_face_data_set(tmp_path):
    from datasets import Dataset

    seeded(llama).save_pretrained(tmp_path / "base")
    rows = Dataset.from_list([{key: value.tolist() for key, value in row.items()} for row in tokens()])
    config = config_with(model={"name": tmp_path / "base"})
    pipetrain.train(config, tmp_path / "run", train_data=rows)
    assert_same(Result.read(tmp_path / "run"), train_plain(Scenario(llama, tokens()), config), 1e-3)


@pytest.mark.slow
def test_a_classifier_learns_its_class_names_from_a_file(tmp_path):
    from transformers import AutoModelForSequenceClassification

    (tmp_path / "rows.csv").write_text("text,label\n" + "great,good\ndull,bad\n" * 10)
    model = AutoModelForSequenceClassification.from_config(llama(vocab_size=260, pad_token_id=0).config).eval()
    config = config_with(data={"kind": "labelled", "path": tmp_path / "rows.csv"}, model={"lora": {"rank": 2}})
    for config.train.steps in (1, 2):
        pipetrain.train(config, tmp_path / "run", model=model)
        model(torch.tensor([[5]]), labels=torch.tensor([0]))  # which sets config.problem_type
    saved = AutoModelForSequenceClassification.from_pretrained(tmp_path / "run" / "model")
    assert model.config.id2label == saved.config.id2label == {0: "bad", 1: "good"}
    batch = torch.tensor([[5, 6, 7]])
    torch.testing.assert_close(model(batch).logits, saved(batch).logits)


@pytest.mark.slow
def test_a_callback_stops_the_run(tmp_path):
    class Stop:
        def on_step(self, run, metrics):
            if metrics["step"] == 2:
                run.stop()

    model = seeded(TinyLM)
    pipetrain.train(config_with(train={"steps": 9}), tmp_path, model=model, train_data=tokens(), callbacks=[Stop()])
    assert_holds_plain_result(model, tmp_path, Scenario(TinyLM, tokens()), config_with())


@pytest.mark.slow
def test_a_reference_is_never_remade_from_trained_weights(tmp_path):
    (tmp_path / "pairs.jsonl").write_text('{"prompt": "a", "chosen": "b", "rejected": "cd"}\n' * 8)
    data = {"kind": "preference", "path": tmp_path / "pairs.jsonl", "eval_fraction": 0}
    config = config_with(data=data, objective={"kind": "dpo"}, mesh={"pp": 1})
    model = llama(vocab_size=260)
    start = copy.deepcopy(model)
    pipetrain.train(config, tmp_path / "run", model=model)
    config.train.steps = 3
    with pytest.raises(pipetrain.RefusedError, match="reference is the model as it starts"):
        pipetrain.train(config, tmp_path / "run", model=model)
    assert pipetrain.train(config, tmp_path / "run", model=start).steps == 3
