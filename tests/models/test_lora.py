import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from pipetrain.utils.errors import RefusedError
from tests.models import builders
from tests.models.helpers import BERT, GPT2, LLAMA, VIT, assert_starts_as, build, custom, hf, save_trained, whole
from tests.models.hf.test_hf import pretrained, stock

TOKENS = {"input_ids": torch.tensor([[5, 6, 7, 8]])}


def test_adapters_start_as_peft_starts_them_on_a_deferred_base(tmp_path):
    stock("causal_lm", LLAMA, seed=50).save_pretrained(tmp_path)
    model = build(hf(tmp_path, lora={"rank": 2, "alpha": 6, "targets": ["q_proj", "down_proj"]}))
    settings = peft.LoraConfig(r=2, lora_alpha=6, target_modules=["q_proj", "down_proj"], task_type="CAUSAL_LM")
    assert_starts_as(model, peft.get_peft_model(pretrained("causal_lm", tmp_path), settings))
    assert model.notes == []
    assert model.vocab_size == 300
    assert model.module.get_input_embeddings().weight.untyped_storage().nbytes() == 4


@pytest.mark.parametrize(
    ("saved_as", "task", "config", "batch"),
    [
        ("causal_lm", "causal_lm", GPT2, TOKENS),
        ("masked_lm", "text_classification", BERT, TOKENS),
        ("image_classification", "image_classification", VIT, {"pixel_values": torch.ones(1, 3, 16, 16)}),
    ],
    ids=["gpt2", "bert with a new head and pooler", "vit"],
)
def test_the_result_opens_with_peft_and_as_init_from(saved_as, task, config, batch, tmp_path):
    stock(saved_as, config, seed=50).save_pretrained(tmp_path / "base")
    model = build(hf(tmp_path / "base", task=task, lora={"rank": 2}))
    before = whole(hf(tmp_path / "base", task=task, lora={"rank": 2})).eval()
    values = save_trained(model, tmp_path / "out")
    trained = whole(hf(tmp_path / "base", task=task, lora={"rank": 2}, init_from=tmp_path / "out"))
    assert all(torch.equal(parameter, values[name]) for name, parameter in trained.named_parameters())

    base = type(trained.get_base_model()).from_pretrained(tmp_path / "base")
    opened = peft.PeftModel.from_pretrained(base, tmp_path / "out")
    assert opened.peft_config["default"].base_model_name_or_path == str(tmp_path / "base")
    torch.testing.assert_close(opened(**batch).logits, trained.eval()(**batch).logits)
    assert not torch.allclose(opened(**batch).logits, before(**batch).logits)
    assert not any("base_layer" in key for key in load_file(tmp_path / "out/adapter_model.safetensors"))


def test_a_users_model_gets_adapters_over_its_starting_weights(tmp_path):
    saved = builders.stack()
    save_file(saved.state_dict(), tmp_path / "start.safetensors")
    model = build(custom(builders.stack, lora={"rank": 2}, init_from=tmp_path / "start.safetensors"))
    trainable = [name for name, parameter in model.module.named_parameters() if parameter.requires_grad]
    assert len(trainable) == 4
    assert all("lora_" in name for name in trainable)
    weight = model.values["base_model.model.1.base_layer.weight"].read()
    assert torch.equal(weight, saved[1].weight)


def test_a_target_that_matches_nothing_is_refused_even_beside_one_that_does():
    with pytest.raises(RefusedError, match=r"no module named 'v_prog'. Did you mean 'v_proj'"):
        build(hf(config=LLAMA, lora={"rank": 2, "targets": ["q_proj", "v_prog"]}))
