import json
import os

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file, save_model

from pipetrain import load_config
from pipetrain.utils.errors import RefusedError
from tests.models import builders
from tests.models.helpers import (
    BERT,
    GPT2,
    LLAMA,
    MIXTRAL,
    RESNET,
    SEED,
    T5,
    VIT,
    assert_starts_as,
    build,
    custom,
    hf,
    is_deferred,
    save_trained,
    tensors_of,
    whole,
)

AUTO = {
    "causal_lm": transformers.AutoModelForCausalLM,
    "masked_lm": transformers.AutoModelForMaskedLM,
    "seq2seq": transformers.AutoModelForSeq2SeqLM,
    "text_classification": transformers.AutoModelForSequenceClassification,
    "image_classification": transformers.AutoModelForImageClassification,
}
FAMILIES = pytest.mark.parametrize(
    ("task", "config"),
    [
        ("causal_lm", GPT2),
        ("causal_lm", LLAMA),
        ("causal_lm", MIXTRAL),
        ("masked_lm", BERT),
        ("text_classification", BERT),
        ("seq2seq", T5),
        ("image_classification", VIT),
        ("image_classification", RESNET),
    ],
    ids=lambda value: value if isinstance(value, str) else value["model_type"],
)


def stock(task, config, seed=SEED):
    torch.manual_seed(seed)
    return AUTO[task].from_config(transformers.AutoConfig.for_model(**config))


def pretrained(task, folder, **settings):
    torch.manual_seed(SEED)
    return AUTO[task].from_pretrained(folder, dtype=torch.float32, **settings)


@FAMILIES
def test_a_bare_config_starts_as_transformers_starts_it(task, config):
    model = build(hf(task=task, config=config))
    assert model.notes == []
    assert is_deferred(model)
    assert model.module.training
    assert_starts_as(model, stock(task, config))


@FAMILIES
def test_a_sharded_bf16_folder_loads_as_from_pretrained_and_the_result_opens_with_it(task, config, tmp_path):
    stock(task, config, seed=50).bfloat16().save_pretrained(tmp_path / "in", max_shard_size="5KB")
    assert (tmp_path / "in/model.safetensors.index.json").exists()
    model = build(hf(tmp_path / "in", task=task))
    assert model.notes == []
    assert is_deferred(model)
    assert all(module.training for module in model.module.modules())
    assert_starts_as(model, pretrained(task, tmp_path / "in"))
    assert_starts_as(model, whole(hf(tmp_path / "in", task=task)))
    if config is not MIXTRAL:  # whose experts are joined from several tensors
        wider = {name for name, _ in model.module.named_parameters() if model.values[name].read().element_size() != 2}
        assert wider <= {"cls.predictions.bias"}  # which transformers pads after loading

    values = save_trained(model, tmp_path / "out")
    opened, report = AUTO[task].from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(tensors_of(opened), values, rtol=0, atol=0)
    opened.save_pretrained(tmp_path / "again")
    ours, theirs = (load_file(tmp_path / name / "model.safetensors") for name in ("out", "again"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert ours.keys() == json.loads((tmp_path / "in/model.safetensors.index.json").read_text())["weight_map"].keys()


@FAMILIES
def test_a_bare_config_is_saved_as_save_pretrained_saves_it_and_init_from_takes_both_names(task, config, tmp_path):
    values = save_trained(build(hf(task=task, config=config)), tmp_path / "out")
    trained = stock(task, config)
    trained.load_state_dict(values, strict=False)
    trained.save_pretrained(tmp_path / "theirs")
    ours, theirs = (load_file(tmp_path / name / "model.safetensors") for name in ("out", "theirs"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    save_model(trained, tmp_path / "own.safetensors")
    for start in ("out", "own.safetensors"):
        model = build(hf(task=task, config=config, init_from=tmp_path / start))
        assert is_deferred(model)
        assert_starts_as(model, trained)


def test_a_missing_expert_in_starting_weights_is_refused(tmp_path):
    stock("causal_lm", MIXTRAL).save_pretrained(tmp_path)
    state = load_file(tmp_path / "model.safetensors")
    for gone in ("0.block_sparse_moe.experts.2.", "0.block_sparse_moe.experts.2.w1"):
        save_file({key: value for key, value in state.items() if gone not in key}, tmp_path / "part.safetensors")
        with pytest.raises(RefusedError, match=r"train\.init_from=.*(has shape|cannot be converted)"):
            build(hf(config=MIXTRAL, init_from=tmp_path / "part.safetensors"))


def test_the_70b_recipe_builds_without_weights():
    config = load_config(["recipe=llama_70b"])
    model = build(config)
    assert is_deferred(model)
    assert round(sum(parameter.numel() for parameter in model.module.parameters()) / 1e9, 1) == 70.6
    assert (config.mesh.pp, config.train.batch_size // config.train.microbatch_size) == (16, 128)


def test_legacy_names_and_a_missing_prefix_are_converted_and_a_new_head_is_noted(tmp_path):
    base = stock("masked_lm", BERT, seed=50).bert
    base.config.save_pretrained(tmp_path)
    state = {
        key.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta"): value + 0.5
        for key, value in base.state_dict().items()
    }
    save_file(state, tmp_path / "model.safetensors")
    model = build(hf(tmp_path, task="text_classification"), class_names=("no", "maybe", "yes"))
    assert_starts_as(model, pretrained("text_classification", tmp_path, num_labels=3))
    assert "Newly initialised" in model.notes[0]
    assert "classifier.weight" in model.notes[0]
    assert model.module.config.id2label == {0: "no", 1: "maybe", 2: "yes"}


def test_a_head_of_another_size_is_replaced_but_a_body_of_another_size_is_refused(tmp_path):
    stock("image_classification", VIT).save_pretrained(tmp_path)
    model = build(hf(tmp_path, task="image_classification"), class_names=("a", "b", "c"))
    assert_starts_as(model, pretrained("image_classification", tmp_path, num_labels=3, ignore_mismatched_sizes=True))
    with pytest.raises(RefusedError, match=r"has shape \[32\] in the weights, but the config gives \[8\]"):
        build(hf(tmp_path, task="image_classification", config={"intermediate_size": 8}))


def test_without_pretrained_weights_only_the_config_is_used(tmp_path):
    stock("causal_lm", GPT2).config.save_pretrained(tmp_path)
    model = build(hf(tmp_path, pretrained=False, config={"num_hidden_layers": 1}), vocab_size=10)
    assert_starts_as(model, stock("causal_lm", {**GPT2, "n_layer": 1}))
    with pytest.raises(RefusedError, match=r"model\.pretrained=false"):
        build(hf(tmp_path))


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_pickle_is_opened_only_if_it_holds_nothing_but_tensors(tmp_path):
    saved = stock("causal_lm", GPT2, seed=50)
    saved.config.save_pretrained(tmp_path)
    torch.save(saved.state_dict(), tmp_path / "pytorch_model.bin")
    assert_starts_as(build(hf(tmp_path)), saved)
    torch.save({"weight": MakesFolder(str(tmp_path / "ran"))}, tmp_path / "pytorch_model.bin")
    with pytest.raises(RefusedError, match="without running code"):
        build(hf(tmp_path))
    assert not (tmp_path / "ran").exists()


REMOTE_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_models_own_code_is_used_only_when_asked_for(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    saved = stock("causal_lm", LLAMA, seed=50)
    saved.save_pretrained(tmp_path / "in")
    (tmp_path / "in/own.py").write_text(REMOTE_CODE)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    config = {**saved.config.to_dict(), "model_type": "own", "auto_map": classes}
    (tmp_path / "in/config.json").write_text(json.dumps(config))
    with pytest.raises(RefusedError, match=r"model\.trust_remote_code=true"):
        build(hf(tmp_path / "in"))
    assert not (tmp_path / "modules").exists()

    model = build(hf(tmp_path / "in", trust_remote_code=True))
    assert type(model.module).__name__ == "OwnModel"
    assert_starts_as(model, saved)
    save_trained(model, tmp_path / "out")
    assert (tmp_path / "out/own.py").read_text() == REMOTE_CODE


def test_kernels_from_the_hub_are_used_only_when_asked_for(tmp_path, monkeypatch):
    stock("causal_lm", LLAMA, seed=50).save_pretrained(tmp_path)
    own_builder = custom(builders.loads_pretrained, path=str(tmp_path))
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    assert [build(config).module.use_kernels for config in (hf(tmp_path), own_builder)] == [False, False]
    assert "USE_HUB_KERNELS" not in os.environ
    monkeypatch.setenv("USE_HUB_KERNELS", "YES")
    assert build(hf(tmp_path)).module.use_kernels


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"config": {**LLAMA, "hiden_size": 8}}, "model.config.hiden_size is not a setting.*'hidden_size'"),
        ({"config": {"model_type": "lama"}}, "no 'lama'. Did you mean 'llama'"),
        ({"config": {"hidden_size": 8}}, "needs model.name, or model.config with a model_type"),
        ({"config": {**LLAMA, "hidden_size": "wide"}}, "not a valid LlamaConfig"),
        ({"config": {**GPT2, "n_head": 5}}, "could not be built.*divisible"),
        ({"config": LLAMA, "task": "seq2seq"}, "model.task=seq2seq: transformers has no such model for 'llama'"),
        ({"name": "./nowhere"}, "is not a folder"),
    ],
)
def test_a_bad_config_is_refused(settings, message):
    with pytest.raises(RefusedError, match=message):
        build(hf(**settings))


def test_aliases_older_spellings_and_undeclared_settings_are_accepted(tmp_path):
    stock("causal_lm", {**LLAMA, "model_type": "qwen2"}).config.save_pretrained(tmp_path)
    given = {"rope_theta": 5.0, "head_dim": 4, "attn_implementation": "eager", "num_hidden_layers": 1}
    for config in (hf(config={**LLAMA, "model_type": "qwen2", **given}), hf(tmp_path, pretrained=False, config=given)):
        module = build(config).module
        assert module.config.rope_parameters["rope_theta"] == 5.0
        assert module.config._attn_implementation == "eager"
        assert [layer.self_attn.head_dim for layer in module.model.layers] == [4]


def test_the_data_supplies_what_a_bare_config_leaves_out():
    config = {key: value for key, value in GPT2.items() if key != "vocab_size"}
    model = build(hf(config=config), vocab_size=70, pad_token_id=5)
    assert (model.vocab_size, model.max_length, model.module.config.pad_token_id) == (70, 32, None)
    assert build(hf(config=GPT2), vocab_size=70).vocab_size == 300
    assert build(hf(config=GPT2, task="text_classification"), pad_token_id=5).module.config.pad_token_id == 5
    translator = build(hf(config=T5, task="seq2seq"), pad_token_id=5)
    assert (translator.module.config.decoder_start_token_id, translator.max_length) == (5, None)


def test_max_length_allows_for_positions_that_start_after_the_padding_row():
    config = hf(config={**BERT, "model_type": "roberta", "max_position_embeddings": 12}, task="masked_lm")
    length, module = build(config).max_length, whole(config)
    assert module(torch.full((1, length), 7)).logits.shape[1] == length
    with pytest.raises((IndexError, RuntimeError)):
        module(torch.full((1, length + 1), 7))


def test_the_cache_is_off_in_training_and_on_in_the_saved_config(tmp_path):
    assert not build(custom(builders.wraps_language_model)).module["body"].config.use_cache
    model = build(custom(builders.language_model))
    assert not model.module.config.use_cache
    save_trained(model, tmp_path / "model")
    opened = AUTO["causal_lm"].from_pretrained(tmp_path / "model")
    assert opened.config.use_cache
    assert opened.generation_config.use_cache


def test_generation_settings_are_carried_to_the_result(tmp_path):
    saved = stock("causal_lm", LLAMA)
    saved.generation_config.repetition_penalty = 1.5
    saved.save_pretrained(tmp_path / "in")
    save_trained(build(hf(tmp_path / "in")), tmp_path / "out")
    assert pretrained("causal_lm", tmp_path / "out").generation_config.repetition_penalty == 1.5


def test_a_tie_that_the_config_does_not_declare_survives_from_pretrained(tmp_path):
    values = save_trained(build(custom(builders.language_model, tie_by_hand=True)), tmp_path / "model")
    assert torch.equal(pretrained("causal_lm", tmp_path / "model").lm_head.weight, values["model.embed_tokens.weight"])


def test_a_builder_that_calls_from_pretrained_keeps_its_weights_with_a_notice(tmp_path):
    saved = stock("causal_lm", MIXTRAL, seed=50)
    saved.save_pretrained(tmp_path)
    model = build(custom(builders.loads_pretrained, path=str(tmp_path)))
    assert "built whole" in model.notes[0]
    assert model.module.training
    assert_starts_as(model, saved)
