import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, load_model, save_file
from torch import nn

from tests.models.helpers import (
    BERT,
    GPT2,
    LLAMA,
    MIXTRAL,
    RESNET,
    VIT,
    build,
    custom,
    hf,
    materialize,
    save_model,
    tensors_of,
    whole,
)
from tests.models.hf.test_generation import BART, PLAIN, tokenizer
from tests.models.hf.test_hf import AUTO, stock

LORA = {"rank": 2}
TOKENS = {"input_ids": torch.tensor([[5, 6, 7, 2]])}
IMAGES = {"pixel_values": torch.linspace(-1, 1, 2 * 3 * 16 * 16).view(2, 3, 16, 16)}
DISTILBERT = {"model_type": "distilbert", "vocab_size": 300, "dim": 16, "hidden_dim": 32, "n_layers": 1, "n_heads": 2}


def train(config, batch, folder, **facts):
    """Two steps of plain PyTorch, saved. Returns the trained module, in eval mode."""
    module = whole(config, **facts)
    optimizer = torch.optim.Adam([each for each in module.parameters() if each.requires_grad], lr=0.05)
    for _ in range(2):
        optimizer.zero_grad()
        logits(module, batch).sin().sum().backward()
        optimizer.step()
    save_model(build(config, **facts), folder, {name: each.detach() for name, each in tensors_of(module).items()})
    torch.manual_seed(99)  # whatever is drawn when the result is opened differs from the run's
    return module.eval()


def logits(module, batch):
    output = module(**batch)
    return getattr(output, "logits", output)


def assert_computes_as(trained, batch, *opened):
    for each in opened:
        torch.testing.assert_close(logits(each.eval(), batch), logits(trained, batch))


def base_keys(folder):
    return {key for key in load_file(folder / "adapter_model.safetensors") if "lora_" not in key}


@pytest.mark.parametrize(
    ("saved_as", "config"),
    [
        ("masked_lm", BERT),
        ("masked_lm", {**BERT, "model_type": "roberta"}),
        ("masked_lm", DISTILBERT),
        ("causal_lm", GPT2),
        ("seq2seq", BART),
        ("image_classification", VIT),
        ("image_classification", RESNET),
    ],
    ids=lambda value: value if isinstance(value, str) else value["model_type"],
)
def test_a_new_head_is_trained_and_opens_every_way_with_its_classes(saved_as, config, tmp_path):
    base, out, is_text = tmp_path / "base", tmp_path / "out", saved_as != "image_classification"
    task, batch = ("text_classification", TOKENS) if is_text else (saved_as, IMAGES)
    stock(saved_as, config, seed=50).save_pretrained(base)
    lora = LORA | {"targets": {"resnet": ["convolution"], "distilbert": ["q_lin"]}.get(config["model_type"])}
    facts = {"class_names": ("a", "b", "c"), "pad_token_id": 1 if is_text else None}
    trained = train(hf(base, task=task, lora=lora), batch, out, **facts)
    assert all(each.grad is not None for each in trained.parameters() if each.requires_grad)
    assert not any("base_layer" in key for key in base_keys(out))

    pad = {"pad_token_id": 1} if is_text else {}
    named = AUTO[task].from_pretrained(base, num_labels=3, ignore_mismatched_sizes=True, **pad)
    auto = (peft.AutoPeftModelForSequenceClassification if is_text else peft.AutoPeftModel).from_pretrained(out)
    assert_computes_as(trained, batch, peft.PeftModel.from_pretrained(named, out), auto)
    moved = AUTO[task].from_pretrained(out.rename(tmp_path / "moved"))
    assert_computes_as(trained, batch, moved)
    for opened in (auto, moved):
        assert opened.config.id2label == {0: "a", 1: "b", 2: "c"}
        assert getattr(opened.config, "pad_token_id", None) == facts["pad_token_id"]


@pytest.mark.parametrize("config", [GPT2, LLAMA, MIXTRAL], ids=lambda config: config["model_type"])
def test_on_an_unchanged_base_only_the_adapters_are_saved(config, tmp_path):
    stock("causal_lm", config, seed=50).bfloat16().save_pretrained(tmp_path / "base", max_shard_size="50KB")
    trained = train(hf(tmp_path / "base", lora=LORA), TOKENS, out := tmp_path / "out")
    assert base_keys(out) == set()
    assert not (out / "base").exists()
    openers = (peft.AutoPeftModelForCausalLM, AUTO["causal_lm"])
    assert_computes_as(trained, TOKENS, *(each.from_pretrained(out, dtype=torch.float32) for each in openers))


def changed(folder, change):
    model = AUTO["causal_lm"].from_pretrained(folder)
    if change == "resized":
        model.resize_token_embeddings(304, mean_resizing=False)
    elif change == "one weight":
        nn.init.normal_(model.model.norm.weight)
    elif change == "add_adapter":
        model.add_adapter(peft.LoraConfig(r=2, target_modules=["q_proj"]))
    elif change == "own peft model":
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights="olora"))
        model.get_base_model().model.norm.requires_grad_()
    elif change == "prompt":
        model = peft.get_peft_model(model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    elif change == "prompt encoder":
        settings = peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=2, encoder_hidden_size=4)
        model = peft.get_peft_model(model, settings)
    return model


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("config", [GPT2, LLAMA], ids=lambda config: config["model_type"])
def test_added_tokens_are_kept(config, tied, tmp_path):
    stock("causal_lm", {**config, "tie_word_embeddings": tied}, seed=50).save_pretrained(base := tmp_path / "base")
    batch = {"input_ids": torch.tensor([[5, 301, 303]])}
    trained = train(custom(changed, folder=str(base), change="resized", lora=LORA), batch, out := tmp_path / "out")
    assert len(base_keys(out)) == 2
    on_own_base = peft.PeftModel.from_pretrained(changed(base, "resized"), out)
    on_own_base.save_pretrained(tmp_path / "again")
    assert base_keys(tmp_path / "again") == base_keys(out)
    tokenizer([*PLAIN, *map(str, range(304 - len(PLAIN)))]).save_pretrained(out)  # from which peft takes the size
    openers = (peft.AutoPeftModelForCausalLM, AUTO["causal_lm"])
    assert_computes_as(trained, batch, on_own_base, *(each.from_pretrained(out) for each in openers))


@pytest.mark.parametrize("how", ["one weight", "add_adapter", "own peft model", "init_from", "random", "config"])
def test_a_base_that_is_not_the_named_one_opens_as_it_was_trained(how, tmp_path):
    stock("causal_lm", LLAMA, seed=50).save_pretrained(base := tmp_path / "base")
    stock("causal_lm", LLAMA, seed=51).save_pretrained(tmp_path / "other")
    config = {
        "init_from": hf(base, lora=LORA, init_from=tmp_path / "other"),
        "random": hf(base, lora=LORA, pretrained=False),
        "config": hf(base, lora=LORA, config={"hidden_act": "relu"}),
    }.get(how) or custom(changed, folder=str(base), change=how, lora=LORA if how == "one weight" else None)
    trained = train(config, TOKENS, out := tmp_path / "out")
    openers = (peft.AutoPeftModelForCausalLM, AUTO["causal_lm"])
    assert_computes_as(trained, TOKENS, *(each.from_pretrained(out) for each in openers))
    if how == "one weight":
        assert base_keys(out) == {"base_model.model.model.norm.weight"}


def test_a_tuned_prompt_opens(tmp_path):
    stock("causal_lm", LLAMA, seed=50).save_pretrained(base := tmp_path / "base")
    trained = train(custom(changed, folder=str(base), change="prompt"), TOKENS, tmp_path / "out")
    assert_computes_as(trained, TOKENS, peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out"))


def test_a_computed_prompt_is_saved_in_the_whole_state_only(tmp_path, capsys):
    stock("causal_lm", LLAMA, seed=50).save_pretrained(base := tmp_path / "base")
    trained = train(custom(changed, folder=str(base), change="prompt encoder"), TOKENS, tmp_path / "out")
    assert "saved only in model.safetensors" in capsys.readouterr().err
    assert not (tmp_path / "out/adapter_config.json").exists()
    opened = changed(base, "prompt encoder")
    load_model(opened, tmp_path / "out/model.safetensors")
    assert_computes_as(trained, TOKENS, opened)


def test_a_bare_config_brings_its_base(tmp_path):
    trained = train(hf(config=MIXTRAL, lora=LORA), TOKENS, out := tmp_path / "out")
    openers = (peft.AutoPeftModelForCausalLM, AUTO["causal_lm"])
    on_another = peft.PeftModel.from_pretrained(stock("causal_lm", MIXTRAL, seed=51), out)
    assert_computes_as(trained, TOKENS, on_another, *(each.from_pretrained(out) for each in openers))


def classifier(folder):
    return transformers.AutoModelForSequenceClassification.from_pretrained(folder, num_labels=3)


def test_the_head_of_a_builders_classifier_is_trained(tmp_path):
    stock("masked_lm", BERT, seed=50).save_pretrained(base := tmp_path / "base")
    trained = train(custom(classifier, folder=str(base), lora=LORA), TOKENS, tmp_path / "out")
    assert trained.classifier.weight.grad.any()
    assert_computes_as(trained, TOKENS, peft.PeftModel.from_pretrained(classifier(base), tmp_path / "out"))


class Wrapper(nn.Module):
    def __init__(self, folder):
        super().__init__()
        self.encoder = transformers.AutoModel.from_pretrained(folder)
        self.head = nn.Sequential(nn.Linear(16, 4), nn.BatchNorm1d(4))

    def forward(self, input_ids):
        return self.head(self.encoder(input_ids).last_hidden_state[0])


def test_a_users_model_keeps_its_random_layers_and_statistics_but_not_what_it_loaded(tmp_path):
    stock("masked_lm", BERT, seed=50).save_pretrained(base := tmp_path / "base")
    config = custom(Wrapper, folder=str(base), lora={"rank": 2, "targets": ["query"]})
    trained = train(config, TOKENS, out := tmp_path / "out")
    assert {key.split(".")[3] for key in base_keys(out)} == {"0", "1", "pooler"}
    assert_computes_as(trained, TOKENS, peft.PeftModel.from_pretrained(Wrapper(base), out))


def test_a_base_that_is_gone_or_rewritten_is_held_by_the_adapter(tmp_path, capsys):
    stock("causal_lm", LLAMA, seed=50).save_pretrained(base := tmp_path / "base")
    model = build(hf(base, lora=LORA))
    values = materialize(model)
    stored = load_file(base / "model.safetensors")
    save_file(stored | {"model.norm.weight": torch.zeros(64)}, tmp_path / "new.safetensors")
    shutil.move(tmp_path / "new.safetensors", base / "model.safetensors")
    save_model(model, tmp_path / "out", values)
    assert base_keys(tmp_path / "out") == {"base_model.model.model.norm.weight"}
    (base / "model.safetensors").unlink()
    save_model(model, tmp_path / "out", values)
    assert len(base_keys(tmp_path / "out")) == len(stored)
    assert "not here to compare with" in capsys.readouterr().err
    assert json.loads((tmp_path / "out/adapter_config.json").read_text())["base_model_name_or_path"] == str(base)
