"""Each pass changes the program, and leaves the result alone."""

from collections import Counter
from functools import partial

import pytest
import torch
from torch import nn

from pipetrain.compiler.passes.cpu import attention
from pipetrain.compiler.passes.registry import optional_passes
from pipetrain.ir import cpu
from pipetrain.ir.nodes import op_name
from pipetrain.ir.plan import Kind
from pipetrain.trainer.engine import TrainEngine
from tests.support import Result, Scenario, assert_equals_plain, assert_same, train_plain
from tests.toys import TinyLM, llama, pad, tokens, vectors

MODEL = partial(llama, num_hidden_layers=1, tie_word_embeddings=True, pad_token_id=3)
OLD_CPU, ZEN_4 = frozenset(), frozenset({"AuthenticAMD", "avx512f", "avx512_bf16"})
ZEN_5 = ZEN_4 | {"avx512_vp2intersect"}


def op_counts(job, *overrides):
    return Counter((op.name, op.role) for stage in job.plan(*overrides).stages for op in stage.ops)


def train_on(features, config, world):
    from pipetrain.trainer import loop

    cpu.features, cpu._ONEDNN_SMALLEST = lambda: features, 0
    attention._SMALLEST_HALF = 0
    return loop.train(config, world)


TESTED_APART = ("fuse_head", "spread_head", "early_send", "cheap_recompute", "rms_norm", "fuse_bf16_accumulation")
TESTED_APART += ("block_replay", "counted_rows", "skip_padding", "deal_by_work")


@pytest.mark.parametrize("name", [name for name in optional_passes() if name not in TESTED_APART])
def test_a_pass_changes_the_program(name, monkeypatch):
    monkeypatch.setattr(cpu, "features", lambda: ZEN_4 if name == "onednn" else OLD_CPU)
    monkeypatch.setattr(cpu, "_ONEDNN_SMALLEST", 0)
    job = Scenario(MODEL, tokens())
    amp = "amp=bf16" if name in ("widen_matmuls", "attention") else "amp=fp32"
    assert op_counts(job, amp) != op_counts(job, amp, f"pipeline.disabled_passes=[{name}]")


def test_the_result_is_the_same_without_any(tmp_path):
    assert_equals_plain(
        tmp_path, MODEL, tokens(counted=[3, 8]), f"pipeline.disabled_passes=[{','.join(optional_passes())}]"
    )


@pytest.mark.parametrize(
    "features",
    [*(pytest.param(cpu, marks=pytest.mark.slow) for cpu in (OLD_CPU, ZEN_4)), ZEN_5],
    ids=["old", "zen4", "zen5"],
)
@pytest.mark.parametrize(("amp", "tolerance"), [("fp32", 1e-3), ("bf16", 5e-2)])
def test_the_result_is_the_same_with_each_cpu_s_kernels(tmp_path, features, amp, tolerance):
    job, overrides = Scenario(partial(MODEL, attention_bias=True), tokens(counted=[3, 8])), (f"amp={amp}",)
    job.launch(tmp_path, *overrides, task=partial(train_on, features))
    assert_same(Result.read(tmp_path), train_plain(job, job.config(*overrides)), tolerance)


def kernels_for_a_new_length(length, config, world):
    cpu.features = lambda: ZEN_4
    work = TrainEngine(config, world).variants.bind(pad(tokens(2, length=length), mask=False), 2, 0, training=True)
    return {op_name(node) for node in work.variant.stages[0].programs[Kind.FORWARD].nodes}


@pytest.mark.parametrize(("width", "length", "is_chosen"), [(16, 5000, False), (256, 3, True)])
def test_a_changing_length_leaves_the_choice_of_onednn_to_the_weights(tmp_path, width, length, is_chosen):
    job = Scenario(partial(TinyLM, layers=1, width=width), tokens())
    kernels = job.launch(tmp_path, "mesh.pp=1", "launch.device=cpu", task=partial(kernels_for_a_new_length, length))
    assert ("onednn_linear" in kernels) == is_chosen


class Masked(nn.Module):
    def __init__(self, diagonal):
        super().__init__()
        self.diagonal, self.mix, self.out = diagonal, nn.Linear(2, 6), nn.Linear(8, 4)

    def forward(self, x, labels):
        query, key, value = self.mix(x.view(-1, 1, 4, 2)).chunk(3, -1)
        mask = torch.ones(4, 4, dtype=torch.bool).tril(self.diagonal)
        mixed = nn.functional.scaled_dot_product_attention(query, key, value, mask)
        return nn.functional.cross_entropy(self.out(mixed.flatten(1)), labels, reduction="none").square().mean()


@pytest.mark.parametrize("diagonal", [-1, 0, 1])
def test_only_a_causal_mask_is_taken_for_one(tmp_path, diagonal):
    assert_equals_plain(tmp_path, partial(Masked, diagonal), vectors())
