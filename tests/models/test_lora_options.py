"""The keys under `model.lora` that go to peft."""

import dataclasses
from functools import partial

import peft
import pytest
import torch

from pipetrain import load_config, train
from pipetrain.config import lora_options
from pipetrain.models.lora import starts_as_base
from pipetrain.utils.errors import RefusedError
from tests import toys
from tests.models.export.test_adapters import TOKENS, assert_computes_as
from tests.models.export.test_adapters import train as train_and_save
from tests.models.helpers import GPT2, LLAMA, MIXTRAL, assert_starts_as, build, hf, is_deferred, whole
from tests.models.hf.test_hf import AUTO, pretrained, stock
from tests.support import DEFAULTS, Result, Scenario, assert_same, train_plain

BIASED = LLAMA | {"attention_bias": True}
TIED = LLAMA | {"tie_word_embeddings": True}
TARGETS = ["q_proj", "o_proj"]
ROWS = "+data.train={_target_:tests.toys.tokens,count:16}", "data.shuffle=false"
CASES = {
    "dora": (BIASED, {"use_dora": True}),
    "dora on conv1d": (GPT2, {"use_dora": True}),
    "rslora and patterns": (LLAMA, {"use_rslora": True, "rank_pattern": {"o_proj": 6}, "alpha_pattern": {"q_proj": 3}}),
    "a tied head": (TIED, {"modules_to_save": ["lm_head", "norm"]}),
    "kept tied": (TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "some layers": (LLAMA, {"layers_to_transform": [1], "layers_pattern": "layers", "exclude_modules": ["o_proj"]}),
    "biases": (BIASED, {"bias": "all", "lora_bias": True}),
    "own biases": (BIASED, {"bias": "lora_only", "init_lora_weights": "gaussian"}),
    "random": (LLAMA, {"init_lora_weights": False}),
    "orthogonal": (LLAMA, {"init_lora_weights": "orthogonal"}),
    "nora": (LLAMA, {"init_lora_weights": "nora"}),
    "tokens": (TIED, {"trainable_token_indices": [5, 7]}),
    "experts": (MIXTRAL, {"target_parameters": ["experts.down_proj"]}),
}


def targets_of(config):
    return ["c_attn"] if config["model_type"] == "gpt2" else TARGETS


def with_peft(folder, config, options):
    settings = peft.LoraConfig(r=4, target_modules=targets_of(config), task_type="CAUSAL_LM", **options)
    return peft.get_peft_model(pretrained("causal_lm", folder), settings)


@pytest.mark.parametrize(("config", "options"), CASES.values(), ids=CASES)
def test_it_starts_as_in_peft_without_the_weights_and_opens_again(config, options, tmp_path):
    stock("causal_lm", config, seed=50).save_pretrained(base := tmp_path / "base")
    job = hf(base, lora={"rank": 4, "targets": targets_of(config), "options": options})
    model = build(job)
    assert_starts_as(model, with_peft(base, config, options))
    assert is_deferred(model) or "trainable_token_indices" in options
    assert model.notes == []
    changes_base = "bias" in options or options.get("init_lora_weights") is False
    assert starts_as_base(model.module) != changes_base

    trained = train_and_save(job, TOKENS, out := tmp_path / "out")
    openers = (peft.AutoPeftModelForCausalLM, AUTO["causal_lm"])
    assert_computes_as(trained, TOKENS, *(each.from_pretrained(out) for each in openers))
    if not changes_base:
        with trained.disable_adapter():
            assert_computes_as(trained, TOKENS, whole(job))


TOGETHER = {"use_dora": True, "use_rslora": True, "modules_to_save": ["lm_head", "norm"]}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "options", "mesh"),
    [
        pytest.param(TIED | BIASED, TOGETHER, [], id="together"),
        pytest.param(LLAMA, TOGETHER, ["mesh.pp=1", "mesh.tp=2"], id="tp"),
        pytest.param(LLAMA, TOGETHER, ["mesh.pp=1", "mesh.dp=2", "mesh.zero=3"], id="zero"),
        *(pytest.param(*case, [], id=name) for name, case in CASES.items()),
    ],
)
def test_a_run_equals_a_plain_peft_loop(config, options, mesh, tmp_path):
    config = config | {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0} if config is GPT2 else config
    stock("causal_lm", config, seed=50).save_pretrained(base := tmp_path / "base")
    given = {"rank": 4, "targets": targets_of(config), **options}
    lora = [f"model.lora.{key}={value}".replace("'", "") for key, value in given.items()]
    job = load_config([*DEFAULTS, *ROWS, f"model.name={base}", "train.seed=3", *lora, *mesh])
    train(job, tmp_path / "run")
    plain = train_plain(Scenario(partial(with_peft, base, config, options), toys.tokens(16)), job)
    assert_same(Result.read(tmp_path / "run"), plain, 1e-3)
    expected = with_peft(base, config, options).eval()
    expected.load_state_dict(plain.weights)
    opened = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "run/model")
    torch.testing.assert_close(opened(**TOKENS).logits, expected(**TOKENS).logits, rtol=1e-4, atol=1e-5)


def test_every_key_of_pefts_is_passed_on_or_refused_with_a_reason():
    known = {*lora_options.OPTIONS, *lora_options.UNSUPPORTED, *lora_options.PEFT_NAMES.values()}
    assert known == {field.name for field in dataclasses.fields(peft.LoraConfig)}


def test_a_module_to_save_that_the_model_lacks_is_refused():
    with pytest.raises(RefusedError, match=r"modules_to_save: .* named 'lmhead'. Did you mean 'lm_head'"):
        build(hf(config=LLAMA, lora={"rank": 2, "options": {"modules_to_save": ["lmhead"]}}))
