"""Training on from a peft adapter that model.name or train.init_from names."""

import json

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from pipetrain.models.lora import starts_as_base
from pipetrain.utils.errors import RefusedError
from tests.models import builders
from tests.models.export.test_adapters import TOKENS, assert_computes_as, changed, classifier, train
from tests.models.helpers import BERT, LLAMA, MIXTRAL, assert_starts_as, build, custom, hf, is_deferred, whole
from tests.models.hf.test_hf import stock

TIED = LLAMA | {"tie_word_embeddings": True}
SETTINGS = {"r": 3, "lora_alpha": 12, "target_modules": ["q_proj", "o_proj"], "task_type": "CAUSAL_LM"}


def save_adapter(module, folder, settings=None, **options):
    """Written by peft, with every trained weight off its start."""
    model = peft.get_peft_model(module, settings or peft.LoraConfig(**SETTINGS | options))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn(parameter.shape)
    model.save_pretrained(folder)
    return model.eval()


def save_both(folder, config=LLAMA, change="", **options):
    stock("causal_lm", config, seed=50).save_pretrained(folder / "base")
    return save_adapter(changed(folder / "base", change), folder / "adapter", **options)


def trained_names(module):
    return {name for name, parameter in module.named_parameters() if parameter.requires_grad}


def edit(folder, **changes):
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize(
    ("config", "change", "options"),
    [
        (LLAMA, "", {"target_modules": "all-linear", "lora_dropout": 0.25}),
        (TIED, "", {"use_dora": True, "use_rslora": True, "modules_to_save": ["lm_head"]}),
        (LLAMA, "resized", {"task_type": None}),
        (LLAMA, "resized", {"modules_to_save": ["embed_tokens", "lm_head"]}),
        pytest.param(TIED, "resized", {"target_modules": ["embed_tokens", "q_proj"]}, marks=pytest.mark.slow),
        pytest.param(MIXTRAL, "", {"target_modules": ["q_proj", "w1", "w2", "w3"]}, marks=pytest.mark.slow),
    ],
    ids=["all-linear", "dora", "added tokens", "trained embeddings", "adapted embeddings", "experts"],
)
def test_pefts_folder_starts_as_it_was_saved_and_the_result_opens(config, change, options, tmp_path):
    saved, base, adapter = save_both(tmp_path, config, change, **options), tmp_path / "base", tmp_path / "adapter"
    builder = custom(changed, folder=str(base), change="", init_from=adapter)
    for job in (hf(adapter), hf(base, init_from=adapter), builder):
        module = whole(job)
        assert trained_names(module) == trained_names(saved)
        assert module.peft_config["default"].lora_dropout == options.get("lora_dropout", 0)
        assert_computes_as(saved, TOKENS, module)
    model = build(hf(adapter))
    assert_starts_as(model, whole(hf(adapter)))
    assert is_deferred(model)
    assert not starts_as_base(model.module)

    trained = train(hf(adapter), TOKENS, out := tmp_path / "out")
    assert json.loads((out / "adapter_config.json").read_text())["base_model_name_or_path"] == str(base)
    assert_computes_as(trained, TOKENS, peft.PeftModel.from_pretrained(changed(base, change), out))
    assert_computes_as(trained, TOKENS, whole(hf(out)), whole(hf(base, init_from=out)))


@pytest.mark.parametrize("how", ["settings", "weights", "bare config"])
def test_a_runs_folder_brings_the_base_that_it_was_trained_on_even_after_a_move(how, tmp_path):
    stock("causal_lm", LLAMA, seed=50).save_pretrained(base := tmp_path / "base")
    more = {"settings": {"config": {"hidden_act": "relu"}}, "weights": {"pretrained": False}}.get(how)
    first = train(hf(base if more else None, lora={"rank": 2}, **more or {"config": LLAMA}), TOKENS, tmp_path / "out")
    job = hf((tmp_path / "out").rename(tmp_path / "moved"))
    job.train.seed += 1
    assert_computes_as(first, TOKENS, whole(job))
    second = train(job, TOKENS, tmp_path / "second")
    assert_computes_as(second, TOKENS, peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "second"))


def test_a_classifier_keeps_its_head(tmp_path):
    stock("masked_lm", BERT, seed=50).save_pretrained(base := tmp_path / "base")
    options = {"task_type": "SEQ_CLS", "target_modules": ["query"], "modules_to_save": ["pooler"]}
    saved = save_adapter(classifier(base), adapter := tmp_path / "adapter", **options)
    job = hf(adapter, task="text_classification")
    module = whole(job, class_names=("a", "b", "c"))
    assert trained_names(module) == trained_names(saved)
    assert_computes_as(saved, TOKENS, module)
    assert not any("Newly initialised" in note for note in build(job, class_names=("a", "b", "c")).notes)
    with pytest.raises(RefusedError, match=r"does not fit.*classifier"):
        build(job, class_names=("a", "b"))
    with pytest.raises(RefusedError, match=r"Set model\.task=text_classification"):
        build(hf(adapter))


def test_a_users_model_takes_an_adapter_from_a_pickle(tmp_path):
    torch.manual_seed(3)
    saved = save_adapter(builders.stack(), tmp_path, task_type=None, target_modules=["1"])
    torch.save(load_file(tmp_path / "adapter_model.safetensors"), tmp_path / "adapter_model.bin")
    (tmp_path / "adapter_model.safetensors").unlink()
    assert_starts_as(build(custom(builders.stack, init_from=tmp_path)), saved)
    with pytest.raises(RefusedError, match=r"does not name its base.*train\.init_from"):
        build(hf(tmp_path))


def with_own_adapters(folder, alpha):
    return peft.get_peft_model(changed(folder, ""), peft.LoraConfig(**SETTINGS | {"lora_alpha": alpha}))


def test_a_builders_own_adapters_take_the_values_if_their_scale_is_the_same(tmp_path):
    saved, given = save_both(tmp_path), {"folder": str(tmp_path / "base"), "init_from": tmp_path / "adapter"}
    assert_computes_as(saved, TOKENS, whole(custom(with_own_adapters, alpha=12, **given)))
    with pytest.raises(RefusedError, match="lora_alpha=12"):
        whole(custom(with_own_adapters, alpha=8, **given))


def test_model_lora_may_repeat_its_settings_but_change_only_its_dropout(tmp_path):
    saved, adapter = save_both(tmp_path, target_modules="all-linear"), tmp_path / "adapter"
    same = {"rank": 3, "alpha": 12.0, "targets": "all-linear", "options": {"use_dora": False}}
    module = whole(hf(adapter, lora=same | {"dropout": 0.5}))
    assert {each.p for each in module.modules() if isinstance(each, torch.nn.Dropout)} == {0.5}
    assert_computes_as(saved, TOKENS, module)
    for lora, words in (
        ({"rank": 4}, "model.lora.rank is 4, but .* has 3"),
        ({"alpha": 8}, "model.lora.alpha is 8"),
        ({"targets": ["q_proj"]}, "Not in the model: .*model.lora.targets"),
        ({"options": {"use_rslora": True}}, "model.lora.use_rslora is True"),
        ({"options": {"modules_to_save": ["norm"]}}, "model.lora.modules_to_save"),
    ):
        with pytest.raises(RefusedError, match=words):
            build(hf(adapter, lora=lora))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"peft_type": "IA3"}, "of the type IA3"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights=pissa"),
        ({"alora_invocation_tokens": [5]}, "sets alora_invocation_tokens"),
        ({"of_a_later_peft": True}, "sets of_a_later_peft"),
        ({"base_model_name_or_path": "/gone"}, "adapter for /gone, but no whole model"),
        ({"target_modules": ["q_proj", "o_proj", "k_proj"]}, "Missing: .*k_proj"),
        ({"modules_to_save": ["lm_head"]}, "lacks .*lm_head"),
        ({"r": 4}, "does not fit"),
    ],
)
def test_what_would_not_be_the_saved_model_is_refused(changes, words, tmp_path):
    save_both(tmp_path)
    edit(tmp_path / "adapter", **changes)
    with pytest.raises(RefusedError, match=words):
        build(hf(tmp_path / "adapter"))


def test_a_damaged_folder_is_refused(tmp_path):
    save_both(tmp_path)
    weights, config = tmp_path / "adapter/adapter_model.safetensors", tmp_path / "adapter/adapter_config.json"
    for damage, words in (
        (lambda: save_file({}, weights), "Missing"),
        (lambda: weights.write_bytes(b"cut"), "not a whole safetensors file"),
        (weights.unlink, "neither adapter_model"),
        (lambda: config.write_text("[1"), "not a peft adapter's config"),
    ):
        damage()
        with pytest.raises(RefusedError, match=words):
            build(hf(tmp_path / "adapter"))
