"""Fused projections, experts and few key heads are divided, in unedited models."""

import json
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests import families
from tests.compiler.parallel.test_tensor_parallel import TP2
from tests.support import Scenario, assert_equals_plain, slow_among
from tests.toys import TinyLM, pad, tokens

ONE_LAYER = {"num_hidden_layers": 1, "hidden_size": 32}
MODELS = {
    "llama": partial(families.lively, families.LLAMA, num_key_value_heads=2, **ONE_LAYER),
    "gpt2": partial(families.lively, families.GPT2, n_layer=1, n_embd=32),
    "phi3": partial(families.lively, families.PHI3, **ONE_LAYER),
    "neox": partial(families.lively, families.NEOX, **ONE_LAYER),
    "mixtral": partial(families.lively, families.MIXTRAL, num_key_value_heads=2, **ONE_LAYER),
}
ODD = "train.microbatch_size=1", "train.batch_size=4", "train.clip_norm=0.5"


def samples():
    return tokens(8, length=7, counted=[1, 6, 3])


def whole_matrices(run_dir, model):
    shapes = {name: parameter.dim() for name, parameter in model().named_parameters()}
    stages = json.loads((run_dir / "plan.json").read_text())["stages"]
    placed = {name: tp for stage in stages for name, (_, tp) in stage["parameters"].items()}
    return [name.split(".")[-2] for name, tp in placed.items() if tp == "replicate" and shapes[name] > 1]


@pytest.mark.parametrize("family", slow_among(MODELS, "llama", "neox"))
def test_every_matrix_but_a_router_is_divided(tmp_path, family):
    ours = assert_equals_plain(tmp_path, MODELS[family], samples(), *TP2, *ODD)
    assert ours.metrics[0]["grad_norm"] > 0.5
    assert whole_matrices(tmp_path, MODELS[family]) == ["gate"] * (family == "mixtral")


@pytest.mark.parametrize(("family", "collate", "whole"), [("llama", None, ["k_proj", "v_proj"]), ("phi3", pad, [])])
def test_fewer_key_heads_than_ranks_are_repeated(tmp_path, family, collate, whole):
    """With a mask the model repeats them itself, and without one the kernel does."""
    assert_equals_plain(tmp_path, MODELS[family], samples(), "mesh.pp=1", "mesh.tp=4", *ODD, collate=collate)
    assert whole_matrices(tmp_path, MODELS[family]) == whole


@pytest.mark.slow
def test_adapters_on_fused_projections_follow_changing_lengths(tmp_path):
    def adapted():
        import peft

        settings = peft.LoraConfig(r=2, target_modules=["qkv_proj", "gate_up_proj", "o_proj"], init_lora_weights=False)
        return peft.get_peft_model(MODELS["phi3"](), settings)

    rows = tokens(8, length=[5, 3, 7, 7, 9, 2])
    assert_equals_plain(tmp_path, adapted, rows, *TP2, *ODD, collate=pad, eval_samples=rows[:2])
    assert whole_matrices(tmp_path, adapted) == ["default"] * 3  # the side of each adapter that has only its rank


def test_the_grouped_kernel_with_one_experts_gradient_far_larger(tmp_path):
    def lopsided():
        """Each token takes every expert, so that rounding does not choose others."""
        model = MODELS["mixtral"](output_router_logits=False, num_experts_per_tok=4)
        model.model.layers[0].mlp.experts.down_proj.data[3] *= 30
        return model

    assert_equals_plain(tmp_path, lopsided, samples(), *TP2, *ODD, "amp=bf16", "amp.level=O2")
    assert "grouped_mm" in (tmp_path / "plan.json").read_text()


def test_experts_that_the_ranks_do_not_divide_stay_whole_and_the_plan_says_why():
    plan = Scenario(partial(MODELS["mixtral"], num_local_experts=3), samples()).plan(*TP2)
    assert any("2 equal parts" in note and "experts.down_proj" in note for note in plan.notes)


class HandWritten(nn.Module):
    """Attention that unbinds one matrix's product, gates by `.T` and by einsum, and experts as batched matmuls."""

    def __init__(self):
        super().__init__()
        self.qkv, self.out, self.router = nn.Linear(16, 48), nn.Linear(16, 16), nn.Linear(16, 4)
        self.gates = nn.ParameterList(torch.randn(shape) / 4 for shape in ((24, 16), (16, 12)) * 2)
        self.experts = nn.ParameterList(torch.randn(4, *shape) / 4 for shape in ((16, 8), (8, 16)))

    def forward(self, x):
        query, key, value = self.qkv(x).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4).unbind()
        x = x + self.out(functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2))
        x = x + torch.mul(*(x @ self.gates[0].T).chunk(2, -1)) @ self.gates[1].T
        gated = torch.mul(*torch.einsum("btd,ed->bte", x.tanh(), self.gates[2]).chunk(2, -1))
        x = x + torch.einsum("bte,de->btd", gated, self.gates[3])
        rows = x.flatten(0, 1)
        results = torch.bmm(torch.bmm(rows.repeat(4, 1, 1), self.experts[0]).tanh(), self.experts[1])
        return x + (results * self.router(rows).softmax(-1).t()[..., None]).sum(0).view_as(x)


def test_hand_written_attention_and_experts(tmp_path):
    def model():
        built = TinyLM(layers=0)
        built.blocks.append(HandWritten())
        return built

    assert_equals_plain(tmp_path, model, samples(), *TP2, *ODD, "optim=adamw", "optim.eps=1e-3", "train.decay=matrices")
    assert set(whole_matrices(tmp_path, model)) <= {"router"}
