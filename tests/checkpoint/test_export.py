import json
import os
import shutil
import signal
import weakref

import peft
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from pipetrain import load_config, train
from pipetrain.checkpoint import Checkpoint, Checkpoints
from pipetrain.checkpoint.export import describe, export, write_model
from pipetrain.checkpoint.weights import trained_model
from pipetrain.cli.main import main
from pipetrain.config.schema import Config
from pipetrain.data.dataset import Data
from pipetrain.data.info import DataInfo
from pipetrain.ir.shard import Shard
from pipetrain.trainer.preview import preview
from pipetrain.utils.errors import RefusedError
from tests.checkpoint.test_resume import FIXTURES, RECIPE
from tests.models.export.test_adapters import TOKENS, assert_computes_as
from tests.models.helpers import BERT, LLAMA, MIXTRAL, VIT, build, hf, tensors_of, whole
from tests.models.hf.test_generation import PLAIN, tokenizer
from tests.models.hf.test_hf import AUTO, stock


def weights(step):
    return {
        "a.weight": torch.arange(12.0).view(3, 4) * step,
        "b.weight": torch.arange(3.0).bfloat16(),
        "count": torch.tensor(step),
        "empty": torch.zeros(2, 0),
    }


@pytest.fixture
def run(world):
    checkpoints = Checkpoints(Config().checkpoint, world, {})
    for step in (1, 2):
        tensors = {f"model/{name}": value for name, value in weights(step).items()}
        tensors |= {"model/cache": torch.ones(2), "optimizer/a.weight/exp_avg": torch.ones(3, 4)}
        shards = {key: Shard.whole(value) for key, value in tensors.items()}
        checkpoints.save(step, shards.items(), {"unsaved_buffers": ["cache"]}, wait=True)
    return world.run_dir


@pytest.mark.parametrize(
    "source, out, file, step",
    [
        ("checkpoints/step_1", "my é.safetensors", "my é.safetensors", 1),
        ("checkpoints", "a/b", "a/b/model.safetensors", 2),
        (".", ".", "model.safetensors", 2),
    ],
)
def test_the_state_dict_is_exported(run, tmp_path, source, out, file, step):
    export(run / source, tmp_path / out)
    torch.testing.assert_close(load_file(tmp_path / file), weights(step), rtol=0, atol=0)


def test_tensors_are_not_gathered_in_memory(run, tmp_path, monkeypatch):
    read, references, most_alive = Checkpoint.read, [], []

    def watched(self, key):
        tensor = read(self, key)
        references.extend([weakref.ref(tensor.untyped_storage())] if tensor.numel() else [])
        most_alive.append(sum(reference() is not None for reference in references))
        return tensor

    monkeypatch.setattr(Checkpoint, "read", watched)
    export(run, tmp_path / "out")
    assert len(most_alive) == 4
    assert max(most_alive) == 1


@pytest.mark.parametrize("existing, out", [("w.safetensors",) * 2, ("model.safetensors", "."), ("notes", "notes")])
def test_nothing_is_overwritten(run, tmp_path, existing, out):
    (tmp_path / existing).write_text("mine")
    with pytest.raises(RefusedError, match="already exists"):
        export(run, tmp_path / out)
    assert (tmp_path / existing).read_text() == "mine"


def test_damage_is_never_exported(run, tmp_path, capsys):
    os.truncate(run / "checkpoints/step_2/rank_0.bin", 80)
    with pytest.raises(RefusedError, match=r"rank_0\.bin was truncated"):
        export(run / "checkpoints/step_2", tmp_path / "out")
    assert not (tmp_path / "out").exists()
    assert load_file(export(run, tmp_path / "out"))["count"] == 1
    assert "step_2 is damaged" in capsys.readouterr().err


@pytest.mark.parametrize("source, message", [("nowhere", "no such folder"), (".", "neither index.json")])
def test_what_is_not_a_checkpoint_is_refused(tmp_path, source, message):
    with pytest.raises(RefusedError, match=message):
        export(tmp_path / source, tmp_path / "out")


@pytest.mark.parametrize("final, described", [(weights(2), True), ({"merged": torch.ones(1)}, False)])
def test_a_folder_gets_the_config_of_a_matching_final_model(run, tmp_path, final, described):
    (run / "model").mkdir()
    save_file(final, run / "model/model.safetensors")
    (run / "model/config.json").write_text("{}")
    assert load_file(export(run / "checkpoints/step_1", tmp_path / "out"))["count"] == 1
    assert (tmp_path / "out/config.json").exists() == described


def save(world, tensors, state, step=1, settings=()):
    checkpoints = Checkpoints(Config().checkpoint, world, dict(settings))
    shards = {f"model/{name}": Shard.whole(value.detach()) for name, value in tensors.items()}
    checkpoints.save(step, shards.items(), state, wait=True)
    return checkpoints.newest()


def moved(module):
    for parameter in module.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn(parameter.shape)
    return module.eval()


def described(config, ends=(2,)):
    """A model, its data, and its tensors after some training."""
    data = Data([], None, list, info=DataInfo(end_token_ids=ends), save=tokenizer(PLAIN).save_pretrained)
    return build(config), data, tensors_of(moved(whole(config)))


def files(folder):
    paths = [path for path in folder.rglob("*") if path.is_file()]
    return {str(path.relative_to(folder)): path.read_bytes().replace(bytes(folder), b"HERE") for path in paths}


@pytest.mark.parametrize(
    ("task", "config", "lora", "ends"),
    [
        ("causal_lm", MIXTRAL, None, (3,)),
        ("image_classification", VIT, None, ()),
        ("causal_lm", LLAMA, {"rank": 2}, (2,)),
        ("causal_lm", MIXTRAL, {"rank": 2}, (3,)),
    ],
    ids=["experts", "renamed", "lora", "lora with a base of its own"],
)
def test_a_checkpoint_alone_gives_the_files_of_the_model_folder(world, tmp_path, task, config, lora, ends):
    stock(task, config).save_pretrained(tmp_path / "base")
    model, data, tensors = described(hf(tmp_path / "base", task=task, lora=lora), ends)
    checkpoint = save(world, tensors, describe(model, data))
    trained = trained_model(checkpoint, {}, world.device, lambda: None)
    write_model(model, data, trained, Config().export, 1, world.run_dir / "model", lambda: None)
    expected = files(world.run_dir / "model")
    assert {"model.safetensors", "tokenizer.json", "adapter_config.json" if lora else "config.json"} <= expected.keys()
    shutil.move(checkpoint.path, tmp_path / "alone")
    export(tmp_path / "alone", tmp_path / "out")
    assert files(tmp_path / "out") == expected
    assert export(tmp_path / "alone", tmp_path / "one.safetensors").read_bytes() == expected["model.safetensors"]
    if not lora:  # its name may have come from the environment
        assert str(tmp_path / "base") not in json.dumps(Checkpoint(tmp_path / "alone").state)
        assert not any(bytes(tmp_path / "base") in contents for contents in expected.values())


@pytest.mark.parametrize("name", ["config.json", "adapter_config.json", "special_tokens_map.json"])
def test_a_folder_with_another_models_files_is_refused(world, tmp_path, name):
    model, data, tensors = described(hf(config=LLAMA))
    checkpoint = save(world, tensors, describe(model, data))
    tokenizer(PLAIN).save_pretrained(out := tmp_path / "out")
    (out / name).write_text("mine")
    before = files(out)
    with pytest.raises(RefusedError, match=f"{name} already exists"):
        export(checkpoint.path, out)
    assert files(out) == before
    (out / name).rename(out / "notes")
    export(checkpoint.path, out)
    assert files(out).keys() > {"notes", "config.json"}


def test_a_checkpoint_names_no_file_outside_the_folder(world, tmp_path):
    model, data, tensors = described(hf(config=LLAMA))
    state = describe(model, data)
    state["saved_model"]["files"]["../outside"] = state["saved_model"]["files"]["config.json"]
    with pytest.raises(RefusedError, match="outside the model's folder"):
        export(save(world, tensors, state).path, tmp_path / "out")


def test_a_conversion_that_transformers_lacks_leaves_names_that_still_open(world, tmp_path, capsys):
    model, data, tensors = described(hf(config=MIXTRAL))
    state = describe(model, data)
    state["saved_model"]["weights"]["conversion"]["class"] = "pipeline"
    export(save(world, tensors, state).path, tmp_path / "out")
    assert "keep their state_dict names" in capsys.readouterr().err
    torch.testing.assert_close(tensors_of(AUTO["causal_lm"].from_pretrained(tmp_path / "out")), tensors)


def test_a_tokenizer_that_cannot_be_saved_does_not_cost_the_checkpoint(world, tmp_path, capsys):
    model, data, tensors = described(hf(config=LLAMA))
    data.save = lambda folder: (folder / "no/such/file").touch()
    checkpoint = save(world, tensors, describe(model, data))
    assert "lacks the model's config and tokenizer" in capsys.readouterr().err
    assert load_file(export(checkpoint.path, tmp_path / "out")).keys() == model.module.state_dict().keys()


@pytest.mark.parametrize("whole", [None, ["classifier.dense", "classifier.out_proj"]], ids=["head", "unused copies"])
def test_adapters_of_format_1_are_exported_with_their_runs_config(world, tmp_path, whole):
    stock("masked_lm", {**BERT, "model_type": "roberta"}).save_pretrained(base := tmp_path / "base")
    settings = peft.LoraConfig(r=2, task_type="SEQ_CLS", modules_to_save=whole)
    module = peft.get_peft_model(AUTO["text_classification"].from_pretrained(base), settings)
    module.peft_config["default"].save_pretrained(world.run_dir / "model")
    save_file({name: each.data for name, each in module.named_parameters()}, world.run_dir / "model/model.safetensors")
    settings = {"model.kind": "hf", "model.task": "text_classification"}
    checkpoint = save(world, dict(moved(module).named_parameters()), {}, settings=settings)
    with pytest.raises(RefusedError, match="records too little"):  # it has no class names
        export(checkpoint.path, tmp_path / "out", merge_lora=True)
    export(checkpoint.path, tmp_path / "out")
    assert_computes_as(module, TOKENS, peft.AutoPeftModelForSequenceClassification.from_pretrained(tmp_path / "out"))
    assert not any("base_layer" in key for key in load_file(tmp_path / "out/adapter_model.safetensors"))


def test_a_checkpoint_of_format_1_is_described_by_a_later_one_of_its_run(world, tmp_path):
    model, data, tensors = described(hf(config=MIXTRAL))
    early = save(world, tensors, {})
    save(world, {name: each + 1 for name, each in tensors.items()}, describe(model, data), step=2)
    export(early.path, tmp_path / "out")
    torch.testing.assert_close(tensors_of(AUTO["causal_lm"].from_pretrained(tmp_path / "out")), tensors)


def test_a_run_folder_stands_for_its_best_checkpoint(run, tmp_path, capsys):
    (run / "checkpoints/best").symlink_to("step_1")
    assert safe_open(export(run, tmp_path / "out"), "pt").metadata()["step"] == "1"
    assert "Exported step 1 of" in capsys.readouterr().out
    assert load_file(tmp_path / "out/model.safetensors")["count"] == 1
    shutil.rmtree(run / "checkpoints/step_1")
    with pytest.raises(RefusedError, match="damaged"):
        export(run, tmp_path / "newest")


def test_the_command_changes_the_settings_of_the_run(world, tmp_path):
    source = str(save(world, weights(1), {"export": {"dtype": "bf16", "shard_gb": 1e-9}}).path)
    assert main(["export", source, str(tmp_path / "bare")]) == 0
    assert load_file(tmp_path / "bare/model-00001-of-00004.safetensors")["a.weight"].dtype == torch.bfloat16
    assert main(["export", "export.dtype=FP16", source, str(tmp_path / "a=b"), "export.shard_gb=null"]) == 0
    assert load_file(tmp_path / "a=b/model.safetensors")["a.weight"].dtype == torch.float16
    assert main(["export", source, str(tmp_path / "b.safetensors"), "export.module=b"]) == 0
    assert load_file(tmp_path / "b.safetensors").keys() == {"weight"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("out export.dtpe=bf16", "Did you mean 'export.dtype'"),
        ("out dtype=bf16", "Did you mean 'export.dtype'"),
        ("out export.dtype=bfloat16", "Did you mean 'bf16'"),
        ("out export.shard_gb=0", "above 0"),
        ("out export.shard_gb=true", "a number"),
        ("out export.module=aa", "Did you mean 'a'"),
        ("out export.merge_lora=true", "earlier release"),
        ("out export.frozen=false", "earlier release"),
        ("w.safetensors export.shard_gb=1", "is one file"),
        ("export.dtype=bf16", "two paths"),
        ("out more", "two paths"),
        ("run/checkpoints/step_1/index.json/out", "index.json already exists"),
    ],
)
def test_wrong_settings_are_refused(run, tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    assert main(["export", str(run), *arguments.split()]) == 2
    assert message in capsys.readouterr().err
    assert os.listdir(tmp_path) == ["run"]


@pytest.mark.parametrize("out", ["new/deep", "mine", "mine/w.safetensors"])
@pytest.mark.parametrize(("cause", "status"), [("overflow", 2), ("signal", 128 + signal.SIGTERM)])
def test_an_export_that_stops_leaves_nothing(world, tmp_path, monkeypatch, out, cause, status):
    source = save(world, {"a": torch.ones(2), "b": torch.tensor([1e5])}, {"export": {"shard_gb": 1e-9}}).path
    (tmp_path / "mine").mkdir()
    before = sorted(tmp_path.rglob("*"))
    if cause == "signal":
        monkeypatch.setattr(Checkpoint, "read", lambda *_: signal.raise_signal(signal.SIGTERM))
    assert main(["export", str(source), str(tmp_path / out), "export.dtype=fp16"]) == status
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(("first", "second"), [(None, 1e-9), (1e-9, None), (1e-9, 4e-7)])
def test_shards_are_not_mixed_with_an_earlier_export(run, tmp_path, first, second):
    export(run, tmp_path / "out", shard_gb=first)
    before = files(tmp_path / "out")
    with pytest.raises(RefusedError, match="already exists"):
        export(run, tmp_path / "out", shard_gb=second)
    assert files(tmp_path / "out") == before


@pytest.mark.parametrize("ends", [(2,), (3,)], ids=["named base", "own base"])
def test_adapters_merge_from_a_checkpoint_that_does_not_record_its_structure(world, tmp_path, ends):
    stock("causal_lm", LLAMA).save_pretrained(tmp_path / "base")
    lora = {"rank": 2, "options": {"use_dora": True, "alpha_pattern": {"v_proj": 3}}}
    model, data, tensors = described(hf(tmp_path / "base", lora=lora), ends)
    state = describe(model, data)
    export(save(world, tensors, state).path, tmp_path / "expected", merge_lora=True, dtype="bf16")
    del state["saved_model"]["structure"], state["saved_model"]["parts"]
    older = save(world, tensors, state, step=2, settings={"model.kind": "hf", "model.task": "causal_lm"})
    export(older.path, tmp_path / "out", merge_lora=True, dtype="bf16")
    found, expected = (files(tmp_path / name) for name in ("out", "expected"))
    assert found | {"model.safetensors": found["model.safetensors"].replace(b'"step":"2"', b'"step":"1"')} == expected


def test_a_finished_run_writes_its_model_again_with_other_keys(tmp_path):
    shutil.copytree(FIXTURES / "format_3", folder := tmp_path / "run")
    trained = load_file(folder / "model/model.safetensors")
    settings = "export.dtype=bf16", "export.module=first", "export.frozen=false"
    train(load_config([RECIPE, "mesh.pp=1", *settings]), folder)
    assert safe_open(folder / "model/model.safetensors", "pt").metadata()["step"] == "6"
    expected = {"weight": trained["first.weight"].bfloat16()}
    torch.testing.assert_close(load_file(folder / "model/model.safetensors"), expected, rtol=0, atol=0)


def test_planning_refuses_wrong_keys(monkeypatch):
    monkeypatch.syspath_prepend(FIXTURES)
    with pytest.raises(RefusedError, match=r"export\.module.*Did you mean 'second'"):
        preview(load_config([RECIPE, "export.module=secnd"]))
