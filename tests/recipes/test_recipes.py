"""Each bundled recipe, briefly, on two ranks. Tiny local models stand in for those on the hub."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

from pipetrain import load_config
from pipetrain.cli.main import main
from pipetrain.data.tokenizers.tokenizer import Bytes

TINY = {"vocab_size": 256, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}


@pytest.fixture
def train(tmp_path, monkeypatch):
    monkeypatch.setenv("PIPETRAIN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")

    def train(recipe, *overrides):
        run = tmp_path / "run"
        settings = "mesh.pp=2", "launch.device=cpu", "train.steps=3", "lr_schedule.warmup_steps=1"
        assert main([f"recipe={recipe}", f"hydra.run.dir={run}", *settings, *overrides]) == 0
        lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
        assert [line["step"] for line in lines] == [1, 2, 3]
        assert all(line["loss"] > 0 and line["grad_norm"] > 0 for line in lines)
        assert lines[-1]["eval_loss"] > 0
        return lines[-1], run / "model"

    return train


@pytest.fixture
def stand_in(tmp_path):
    def save(model_class, **settings):
        torch.manual_seed(0)
        model_class(model_class.config_class(**TINY, **settings)).save_pretrained(tmp_path / "base")
        Bytes().save(tmp_path / "base")
        return f"model.name={tmp_path / 'base'}"

    return save


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text("the quick brown fox jumps over the lazy dog\n" * 100)
    return f"data.path={tmp_path / 'text.txt'}"


@pytest.mark.slow
def test_char_gpt(train, text):
    last, folder = train("char_gpt", text)
    model, tokenizer = transformers.AutoModelForCausalLM, transformers.AutoTokenizer.from_pretrained(folder)
    assert model.from_pretrained(folder).config.vocab_size == len(tokenizer) == 28
    assert last["eval_loss"] < torch.tensor(28).log()


def test_char_gpt_is_nanogpts_setting():
    config = load_config(["recipe=char_gpt"])
    assert [config.model.config[key] for key in ("n_layer", "n_head", "n_embd")] == [4, 4, 128]
    assert (config.data.seq_len, config.train.batch_size, config.train.steps) == (64, 12, 2000)
    assert (config.optim.target["betas"], config.optim.target["weight_decay"]) == ([0.9, 0.99], 0.1)


def test_distilgpt2(train, stand_in, text, tmp_path):
    _, folder = train("distilgpt2", stand_in(transformers.GPT2LMHeadModel, bos_token_id=3, eos_token_id=3), text)
    before, after = (transformers.GPT2LMHeadModel.from_pretrained(path) for path in (tmp_path / "base", folder))
    assert 0 < (after.lm_head.weight - before.lm_head.weight).abs().max() < 1e-3
    assert transformers.AutoTokenizer.from_pretrained(folder)("ab")["input_ids"] == [97, 98]


def test_lora_instruct(train, stand_in):
    peft = pytest.importorskip("peft")
    _, folder = train("lora_instruct", stand_in(transformers.LlamaForCausalLM, intermediate_size=32), "data.seq_len=32")
    model = peft.AutoPeftModelForCausalLM.from_pretrained(folder)
    learned = [bool(value.any()) for name, value in model.named_parameters() if "lora_B" in name]
    assert learned == [True] * 8


@pytest.mark.slow
def test_packing(train, stand_in):
    _, folder = train("packing", stand_in(transformers.LlamaForCausalLM, intermediate_size=32), "data.seq_len=32")
    assert "packed_attention_backward" in (folder.parent / "plan.json").read_text()


def test_bert_classify(train, stand_in):
    last, folder = train(
        "bert_classify", stand_in(transformers.BertForMaskedLM, intermediate_size=32), "data.seq_len=16"
    )
    assert (last["eval_accuracy"] * 8).is_integer()
    assert transformers.AutoConfig.from_pretrained(folder).id2label == {0: "negative", 1: "positive"}


def test_vision(train):
    last, folder = train("vision", "model.config.num_hidden_layers=2", "data.eval.count=8")
    assert (last["eval_accuracy"] * 8).is_integer()
    assert transformers.AutoConfig.from_pretrained(folder).id2label == {0: "disc", 1: "ring", 2: "cross"}


def test_own_model(train):
    _, folder = train("own_model", "model.depth=2", "data.eval.count=8")
    assert load_file(folder / "model.safetensors")["head.1.weight"].shape == (10, 64)


@pytest.mark.slow
def test_dpo(train, stand_in):
    pytest.importorskip("peft")
    last, folder = train("dpo", stand_in(transformers.LlamaForCausalLM, intermediate_size=32), "data.packing=true")
    assert (last["eval_reward_accuracy"] * 8).is_integer()
    assert all("lora_" in name for name in load_file(folder / "adapter_model.safetensors"))


def test_distill(train, stand_in, text):
    name = stand_in(transformers.GPT2LMHeadModel, bos_token_id=3, eos_token_id=3)
    last, folder = train("distill", name, name.replace("model.name", "objective.teacher"), text)
    assert 0 < last["eval_kl"] < 0.01  # it began as its teacher
    assert not any(name.startswith("teacher") for name in load_file(folder / "model.safetensors"))
