"""`export.dtype`, `.shard_gb`, `.frozen` and `.module`, alone and together."""

import json
import random

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn

from pipetrain.config.schema import ExportConfig
from pipetrain.models.export.structure import check_export
from pipetrain.models.weights import open_weights
from pipetrain.utils.errors import RefusedError
from tests.models.export.test_adapters import DISTILBERT, TOKENS, Wrapper, assert_computes_as
from tests.models.export.test_merging import Own, lora, opened, trained_and_saved
from tests.models.helpers import (
    BERT,
    LLAMA,
    MIXTRAL,
    T5,
    build,
    custom,
    hf,
    materialize,
    save_model,
    save_trained,
    tensors_of,
    whole,
)
from tests.models.hf.test_generation import PLAIN, tokenizer
from tests.models.hf.test_hf import AUTO, stock

HALF = {"bf16": torch.bfloat16, "fp16": torch.float16}


def stored(folder):
    return {key: each.read() for key, each in open_weights("test", folder).items()}


@pytest.mark.parametrize(("task", "config", "dtype"), [("causal_lm", MIXTRAL, "bf16"), ("seq2seq", T5, "fp16")])
def test_shards_in_half_precision_open_as_the_whole_model_does_in_it(task, config, dtype, tmp_path):
    model, out = build(hf(config=config, task=task)), tmp_path / "out"
    values = save_trained(model, tmp_path / "whole")
    save_model(model, out, values, dtype=dtype, shard_gb=2e-5)
    assert not (out / "model.safetensors").exists()
    expected = opened(tmp_path / "whole", AUTO[task], dtype=HALF[dtype]).state_dict()
    assert (torch.float32 in {each.dtype for each in expected.values()}) == (config is T5)
    torch.testing.assert_close(opened(out, AUTO[task]).state_dict(), expected, rtol=0, atol=0)
    started = whole(hf(config=config, task=task, init_from=out)).state_dict()
    torch.testing.assert_close(started, expected, rtol=0, atol=0, check_dtype=False)


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.bodyguard = Own(), nn.Linear(2, 2)
        self.body.register_buffer("frequencies", torch.tensor([0.123456, torch.finfo().min]))


@pytest.mark.parametrize("seed", range(3))
def test_any_settings_give_their_part_of_the_model_in_a_folder_that_is_written_again(seed, tmp_path):
    draw, out = random.Random(seed), tmp_path / "model"
    config = custom(Nested, lora=lora(["conv", "first"]))
    module, model = trained_and_saved(config, out), build(config)
    values = {name: each.detach().clone() for name, each in tensors_of(module).items()}
    unmerged = {key: each.detach().clone() for key, each in module.get_base_model().state_dict().items()}
    merged = module.merge_and_unload().state_dict()
    for _ in range(12):
        merge, frozen = draw.random() < 0.5, draw.random() < 0.5
        path = draw.choice(["body", "body.conv", *[None] * merge])
        dtype, shard_gb = draw.choice(["fp32", *HALF]), draw.choice([None, 1e-9, 1e-6, 1.0])
        save_model(model, out, values, merge_lora=merge, frozen=frozen, module=path, dtype=dtype, shard_gb=shard_gb)
        kept = ("conv.weight", "first.weight", "lora_", "running_", "num_batches", "frequencies")
        start, expected = f"{path}." if path else "", {}
        for key, each in (merged if merge else unmerged).items():
            if key.startswith(start) and "again.bias" not in key and (frozen or any(part in key for part in kept)):
                is_rounded = dtype in HALF and each.is_floating_point() and "frequencies" not in key
                expected[key.removeprefix(start)] = each.to(HALF[dtype]) if is_rounded else each
        torch.testing.assert_close(stored(out), expected)
        files = {file: load_file(file) for file in out.glob("*.safetensors")}
        assert sum(map(len, files.values())) == len(expected)
        assert len(list(out.iterdir())) == len(files) + (len(files) > 1)
        assert all(len(held) == 1 or file.stat().st_size <= (shard_gb or 1) * 1e9 for file, held in files.items())
    assert not (tmp_path / "set_aside").exists()


def test_a_value_beyond_fp16_is_refused_and_the_earlier_model_stays(tmp_path):
    model, out = build(custom(Own)), tmp_path / "model"
    values = materialize(model)
    values["first.weight"][0, :2] = torch.tensor([torch.nan, -torch.inf])  # which the rounding did not cause
    save_model(model, out, values, dtype="fp16")
    before = (out / "model.safetensors").read_bytes()
    values["first.weight"][1, 0] = -70000
    with pytest.raises(RefusedError, match=r"first\.weight holds -70000.*export\.dtype=bf16"):
        save_model(model, out, values, dtype="fp16", shard_gb=1e-9)
    assert [file.read_bytes() for file in out.iterdir()] == [before]


def test_an_adapter_opens_on_its_own_base_in_shards(tmp_path):
    trained = trained_and_saved(hf(config=LLAMA, lora=lora()), out := tmp_path / "out", shard_gb=1e-4)
    assert (out / "base/model.safetensors.index.json").exists()
    again = whole(hf(out))
    assert_computes_as(trained, TOKENS, peft.AutoPeftModelForCausalLM.from_pretrained(out), again)
    assert_computes_as(trained, TOKENS, AUTO["causal_lm"].from_pretrained(out.rename(tmp_path / "moved")))


def test_without_frozen_weights_an_adapter_is_all_that_is_left(tmp_path, capsys):
    stock("causal_lm", LLAMA, seed=50).save_pretrained(base := tmp_path / "base")
    trained = trained_and_saved(hf(base, lora=lora()), out := tmp_path / "out", frozen=False, shard_gb=1e-9)
    names = {"adapter_config.json", "adapter_model.safetensors", "generation_config.json"}
    assert {path.name for path in out.iterdir()} == names
    assert_computes_as(trained, TOKENS, AUTO["causal_lm"].from_pretrained(out), whole(hf(base, init_from=out)))
    assert "left out" not in capsys.readouterr().err

    trained_and_saved(hf(base, lora=lora(), pretrained=False), out, frozen=False)
    assert all("lora_" in key for key in stored(out))
    assert "needs frozen weights that no named base has" in capsys.readouterr().err


def test_a_backbone_is_a_model_of_its_own_with_the_tokenizer(tmp_path):
    model, out = build(hf(config=DISTILBERT, task="text_classification"), class_names=("a", "b")), tmp_path / "out"
    values = save_trained(model, out, add_files=tokenizer(PLAIN).save_pretrained, module="distilbert")
    assert json.loads((out / "config.json").read_text())["architectures"] == ["DistilBertModel"]
    for key, each in opened(out, transformers.AutoModel).state_dict().items():
        assert torch.equal(each, values[f"distilbert.{key}"])
    assert (out / "tokenizer.json").exists()


def test_a_transformers_model_inside_a_users_is_merged_and_opens(tmp_path):
    stock("masked_lm", BERT).save_pretrained(base := tmp_path / "base")
    config = custom(Wrapper, folder=str(base), lora=lora(["query"]))
    trained = trained_and_saved(config, out := tmp_path / "out", merge_lora=True, module="encoder")
    encoder = opened(out, transformers.AutoModel)
    torch.testing.assert_close(encoder(**TOKENS)[0], trained.encoder(**TOKENS)[0])
    assert encoder.config.use_cache


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"module": "bodi.conv"}, "Did you mean 'body.conv'"),
        ({"module": "body.conv.weight"}, "no module"),
        ({"module": "bodyguard", "frozen": False}, "bodyguard is all frozen"),
    ],
)
def test_settings_that_select_nothing_are_refused(settings, message):
    model = peft.get_peft_model(Nested(), peft.LoraConfig(target_modules=["conv"]))
    with pytest.raises(RefusedError, match=message):
        check_export(model, ExportConfig(**settings))
