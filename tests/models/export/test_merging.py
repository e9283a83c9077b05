"""A merged export computes what the model with its adapters does, and opens without peft."""

import copy
import json

import peft
import pytest
import torch
from safetensors.torch import load_file, load_model
from torch import nn

from pipetrain.config.schema import ExportConfig
from pipetrain.models.export.structure import check_export
from pipetrain.utils.errors import RefusedError
from tests.models.export.test_adapters import DISTILBERT, IMAGES, TOKENS, changed, logits
from tests.models.helpers import GPT2, LLAMA, MIXTRAL, T5, VIT, build, custom, hf, save_model, tensors_of, whole
from tests.models.hf.test_hf import AUTO, stock

TIED = LLAMA | {"tie_word_embeddings": True}
GPT_OSS = MIXTRAL | {"model_type": "gpt_oss", "num_experts_per_tok": 2, "head_dim": 32}
EXPERTS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


def lora(targets=None, **options):
    return {"rank": 2, "alpha": 3, "targets": targets, "options": options}


def trained_and_saved(config, folder, facts=(), **settings):
    module = whole(config, **dict(facts)).eval()
    for parameter in module.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn(parameter.shape)
    values = {name: each.detach() for name, each in tensors_of(module).items()}
    save_model(build(config, **dict(facts)), folder, values, **settings)
    return module


def opened(folder, auto=AUTO["causal_lm"], **options):
    model, report = auto.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values()), report
    return model


CASES = {
    "patterns": (LLAMA, lora("all-linear", use_rslora=True, rank_pattern={"v_proj": 5}, alpha_pattern={"k_proj": 9})),
    "dora": (LLAMA, lora(["q_proj", "down_proj", "embed_tokens"], use_dora=True)),
    "conv1d": (GPT2, lora("all-linear", lora_bias=True, bias="all")),
    "conv1d with dora": (GPT2, lora("all-linear", use_dora=True)),
    "tied embedding": (TIED, lora(["embed_tokens"])),
    "tied head": (GPT2, lora(["lm_head", "c_proj"])),
    "tied head trained whole": (TIED, lora(modules_to_save=["lm_head", "norm"])),
    "tied copies": (TIED, lora(modules_to_save=["embed_tokens"], ensure_weight_tying=True)),
    "tied rows": (TIED, lora(trainable_token_indices=[7, 5])),
    "experts": (MIXTRAL, lora(["q_proj"], **EXPERTS)),
    "transposed experts": (GPT_OSS, lora(["q_proj"], **EXPERTS)),
}


@pytest.mark.parametrize("case", CASES)
def test_a_merged_language_model_gives_the_adapters_logits(case, tmp_path):
    config, settings = CASES[case]
    base = stock("causal_lm", config)
    base.save_pretrained(tmp_path / "base")
    trained = trained_and_saved(hf(tmp_path / "base", lora=settings), out := tmp_path / "out", merge_lora=True)
    assert {path.name for path in out.iterdir()} == {"config.json", "generation_config.json", "model.safetensors"}
    torch.testing.assert_close(logits(opened(out), TOKENS), logits(trained, TOKENS))
    assert not torch.allclose(logits(base.eval(), TOKENS), logits(trained, TOKENS), atol=1e-3)
    # Servers believe the config, and would drop a head that it calls tied.
    is_tied = json.loads((out / "config.json").read_text())["tie_word_embeddings"]
    assert is_tied == (case in ("conv1d", "conv1d with dora", "tied copies", "tied rows"))
    assert is_tied == ("lm_head.weight" not in load_file(out / "model.safetensors"))


@pytest.mark.parametrize(
    ("saved_as", "task", "config", "targets"),
    [
        ("masked_lm", "text_classification", DISTILBERT, ["q_lin"]),
        ("image_classification", "image_classification", VIT, ["projection", "q_proj"]),
        ("seq2seq", "seq2seq", T5 | {"decoder_start_token_id": 0}, ["q", "lm_head"]),
    ],
)
def test_other_tasks_merge_too(saved_as, task, config, targets, tmp_path):
    stock(saved_as, config).save_pretrained(tmp_path / "base")
    facts = {} if task == "seq2seq" else {"class_names": ("a", "dtype", "c")}
    config = hf(tmp_path / "base", task=task, lora=lora(targets))
    trained = trained_and_saved(config, out := tmp_path / "out", facts, merge_lora=True)
    batch = IMAGES if task == "image_classification" else TOKENS | ({} if facts else {"labels": TOKENS["input_ids"]})
    model = opened(out, AUTO[task])
    torch.testing.assert_close(logits(model, batch), logits(trained, batch))
    assert not facts or model.config.label2id == {"a": 0, "dtype": 1, "c": 2}
    assert not (out / "base").exists()


@pytest.mark.parametrize("change", ["add_adapter", "own peft model", "resized"])
def test_a_builders_transformers_model_merges(change, tmp_path):
    stock("causal_lm", LLAMA).save_pretrained(base := tmp_path / "base")
    config = custom(changed, folder=str(base), change=change, lora=lora() if change == "resized" else None)
    trained = trained_and_saved(config, tmp_path / "out", merge_lora=True)
    torch.testing.assert_close(logits(opened(tmp_path / "out"), TOKENS), logits(trained, TOKENS))


class Own(nn.Module):
    def __init__(self, groups=1):
        super().__init__()
        self.conv = nn.Conv2d(3, 6, (3, 2), stride=2, groups=groups)
        self.norm = nn.BatchNorm2d(6)
        self.first, self.again = nn.Linear(8, 8), nn.Linear(8, 8)
        self.again.bias = self.first.bias
        self.head = nn.utils.parametrizations.weight_norm(nn.Linear(8, 2))

    def forward(self, pixel_values):
        return self.head(self.again(self.first(self.norm(self.conv(pixel_values))).tanh()))


@pytest.mark.parametrize("use_dora", [False, True])
def test_a_users_model_loads_its_merged_weights(use_dora, tmp_path):
    config = custom(Own, lora=lora(["conv", "first", "again"], use_dora=use_dora))
    trained = trained_and_saved(config, tmp_path / "out", merge_lora=True)
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["model.safetensors"]
    load_model(model := Own().eval(), tmp_path / "out/model.safetensors")
    torch.testing.assert_close(logits(model, IMAGES), logits(trained, IMAGES))


def two_adapters(active):
    model = peft.get_peft_model(Own(), peft.LoraConfig(r=2, target_modules=["conv"]))
    model.add_adapter("other", peft.LoraConfig(r=3, target_modules=["conv"], init_lora_weights=False))
    model.base_model.set_adapter(list(active))
    return model


@pytest.mark.parametrize("active", [["default"], ["default", "other"]])
def test_the_active_adapters_are_merged(active, tmp_path):
    trained = trained_and_saved(custom(two_adapters, active=active), tmp_path / "out", merge_lora=True)
    load_model(model := Own().eval(), tmp_path / "out/model.safetensors")
    torch.testing.assert_close(logits(model, IMAGES), logits(trained, IMAGES))


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        (None, "no LoRA adapters"),
        (peft.IA3Config(target_modules=["first"], feedforward_modules=[]), r"ia3\.layer\.Linear"),
        (peft.LoraConfig(r=3, target_modules=["conv"]), "groups=3"),
        (peft.LoraConfig(r=3, target_modules=["head"]), "stores none"),
        (peft.LoraConfig(target_modules=["first"], lora_bias=True), r"ties first\.bias to again\.bias"),
    ],
)
@pytest.mark.filterwarnings("ignore:LoRA adapter added to ConvNd")
def test_what_is_no_sum_of_weights_is_refused(settings, reason):
    model = peft.get_peft_model(Own(groups=3), copy.deepcopy(settings)) if settings else Own()
    with pytest.raises(RefusedError, match=f"export.merge_lora.*{reason}"):
        check_export(model, ExportConfig(merge_lora=True))
