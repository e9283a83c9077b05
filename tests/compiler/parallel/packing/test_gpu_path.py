"""What a GPU plan calls and costs, and the calls to the GPU's kernel with a stand-in for it."""

import itertools
import math
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from pipetrain.ir import packed_attention
from pipetrain.utils.errors import RefusedError
from tests import families
from tests.compiler.parallel.packing.packed import Own, hf, pad, rows
from tests.support import Scenario

aten = torch.ops.aten

H100 = "hardware=h100", "mesh.pp=1", "train.microbatch_size=4"
SAMPLES = rows([60, 3, 5, 4] * 2)


def dense(query, key, value, offsets, left, right, scale):
    """Tokens come first, as the kernel has them."""
    places = torch.arange(len(query))
    row, distance = torch.bucketize(places, offsets, right=True), places[:, None] - places
    visible = (row[:, None] == row) & ((distance <= left) | (left < 0)) & ((distance >= -right) | (right < 0))
    key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
    scores = (torch.einsum("qhd,khd->hqk", query, key) * scale).masked_fill(~visible, -math.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(2), value), scores.logsumexp(2)


def checked(op, compute):
    """Takes its arguments by the real op's schema."""

    def kernel(*args, **kwargs):
        names = [argument.name for argument in op.default._schema.arguments]
        given = SimpleNamespace(**dict(zip(names, args)), **kwargs)
        assert vars(given).keys() <= set(names) and given.cum_seq_q.dtype == torch.int32 and not given.dropout_p
        assert given.max_q == given.max_k == given.cum_seq_k.diff().max() and given.query.is_contiguous()
        right = 0 if given.is_causal else given.window_size_right
        inputs = given.query, given.key, given.value
        return compute(
            given, inputs, lambda *at: dense(*at, given.cum_seq_q, given.window_size_left, right, given.scale)
        )

    return kernel


def gradients(given, inputs, attend):
    (out, logsumexp), backward = torch.func.vjp(attend, *inputs)
    torch.testing.assert_close((given.out, given.logsumexp), (out, logsumexp))
    return backward((given.grad_out, torch.zeros_like(logsumexp)))


@pytest.mark.parametrize("window", [(-1, 0), (-1, -1), (2, 0), (1, 3)])
def test_the_kernel_is_asked_for_what_the_cpu_computes_row_by_row(monkeypatch, window):
    torch.manual_seed(0)
    starts = [0, *itertools.accumulate([6, 1, 0, 9])]
    gradient, query, key, value = (torch.randn(1, heads, starts[-1], 8) for heads in (4, 4, 2, 2))
    settings = torch.tensor(starts, dtype=torch.int32), starts, *window, 0.3
    results = packed_attention.by_rows(query, key, value, *settings)
    backward = gradient, query, key, value, *results, *settings
    expected = packed_attention.by_rows_backward(*backward)
    stand_ins = SimpleNamespace(
        _flash_attention_forward=checked(aten._flash_attention_forward, lambda _, inputs, attend: attend(*inputs)),
        _flash_attention_backward=checked(aten._flash_attention_backward, gradients),
    )
    monkeypatch.setattr(packed_attention, "aten", stand_ins)
    torch.testing.assert_close(packed_attention.variable_length(query, key, value, *settings), results)
    torch.testing.assert_close(packed_attention.variable_length_backward(*backward), expected)


def test_a_gpu_plan_has_the_kernel_and_no_mask():
    model = partial(hf, families.LLAMA, model_type="mistral", sliding_window=4, num_hidden_layers=1)
    plan = Scenario(model, SAMPLES, pad).plan(*H100, "data.packing=true", "amp=bf16")
    names = [op.name for op in plan.stages[0].ops]
    assert {"packed_attention", "packed_attention_backward", "_fused_rms_norm_backward"} <= set(names)
    assert not {"where", "bitwise_and", "masked_fill"} & set(names)


def test_in_fp32_a_gpu_s_attention_keeps_the_padding():
    plan = Scenario(Own, SAMPLES, pad).plan(*H100, "data.packing=true")
    assert any("needs bf16 or fp16" in note for note in plan.notes)


@pytest.mark.slow
def test_the_estimate_counts_only_the_kept_tokens():
    model = partial(hf, families.LLAMA, hidden_size=1024, num_hidden_layers=1)
    job = Scenario(model, rows([3, 8, 5, 6] * 2), partial(pad, width=32))  # the largest microbatch has padding too
    plans = [job.plan("mesh.pp=1", "train.microbatch_size=4", f"data.packing={at}") for at in (False, True)]
    padded, packed = (plan.stages[0].cost for plan in plans)
    assert packed.forward < 0.5 * padded.forward and packed.activation_bytes < 0.4 * padded.activation_bytes


def test_cuda_graphs_are_refused():
    with pytest.raises(RefusedError, match=r"cuda_graph\.enabled=false"):
        Scenario(Own, SAMPLES, pad).plan(*H100, "data.packing=true", "cuda_graph.enabled=true")
