"""The CPU kernels of eager stages, against torch's own."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import pytest
import torch
from torch.nn import functional

from pipetrain.eager import cpu_kernels
from pipetrain.ir import cpu
from tests.compiler.passes.test_passes import MODEL, ZEN_5
from tests.support import Result, Scenario, assert_same, train_plain
from tests.toys import tokens


def train_on_zen_5(config, world):
    from pipetrain.trainer import loop

    cpu.features, cpu._ONEDNN_SMALLEST = lambda: ZEN_5, 0
    with mock.patch.object(cpu, "onednn_linear", wraps=cpu.onednn_linear) as kernel:
        loop.train(config, world)
    return kernel.called


@pytest.mark.parametrize("disabled", ["", pytest.param("onednn", marks=pytest.mark.slow)])
def test_training_through_onednn_equals_plain(tmp_path, disabled):
    job = Scenario(partial(MODEL, attention_bias=True), tokens(counted=[3, 8]))
    overrides = "pipeline.capture=eager", "launch.device=cpu", f"pipeline.disabled_passes=[{disabled}]"
    assert job.launch(tmp_path, *overrides, task=train_on_zen_5) == (not disabled)
    assert_same(Result.read(tmp_path), train_plain(job, job.config(*overrides)), 1e-3)


@pytest.fixture
def onednn(monkeypatch):
    monkeypatch.setattr(cpu, "features", lambda: ZEN_5)
    monkeypatch.setattr(cpu, "_ONEDNN_SMALLEST", 0)
    monkeypatch.setattr(cpu, "onednn_linear", kernel := mock.Mock(wraps=cpu.onednn_linear))
    return kernel


def layouts(rows, columns):
    yield torch.randn(rows, columns)
    yield torch.randn(columns, rows).T
    yield torch.randn(rows + 1, 2 * columns)[1:, ::2]
    yield torch.randn(columns).expand(rows, columns)
    yield torch.randn(rows, columns)._neg_view()


@pytest.mark.parametrize("sizes", [(5, 7, 3), (1, 7, 3), (5, 1, 3), (5, 7, 1), (3, 3, 3), (5, 0, 3)])
def test_matmuls_equal_torch_s_in_any_layout(onednn, sizes):
    torch.manual_seed(0)
    rows, inner, columns = sizes
    biases = torch.randn(columns), torch.randn(2 * columns)[::2], torch.randn(rows, 1), torch.randn(())

    def products(left, right):
        scaled = torch.addmm(biases[0], left, right, beta=0.5, alpha=2)
        return [left @ right, scaled, *(torch.addmm(bias, left, right) for bias in biases)]

    for left in layouts(rows, inner):
        for right in layouts(inner, columns):
            with cpu_kernels.replaced(["onednn"]):
                ours = products(left, right)
            torch.testing.assert_close(ours, products(left, right))
    assert onednn.called == bool(inner)


def test_other_threads_and_later_code_keep_torch_s_kernels(onednn):
    square = torch.ones(4, 4)
    with cpu_kernels.replaced(["onednn"]), ThreadPoolExecutor(1) as loader:
        loader.submit(torch.mm, square, square).result()
    torch.mm(square, square)
    assert not onednn.called


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("mask", ["causal", "given"])
def test_attention_s_gradients_are_no_worse_than_torch_s(mask, overlap):
    torch.manual_seed(0)
    inputs = [torch.randn(2, heads, 9, 8).bfloat16() for heads in (4, 2, 2)]
    if overlap:
        inputs[1] = torch.randn(2, 2, 16).bfloat16().unfold(-1, 8, 1)
    allowed, seed = torch.rand(9, 9) < 0.6, torch.randn(2, 4, 9, 8).bfloat16()
    allowed[3] = False
    settings = {"is_causal": True} if mask == "causal" else {"attn_mask": allowed}

    def gradients(dtype):
        leaves = [at.to(dtype).detach().requires_grad_() for at in inputs]
        result = functional.scaled_dot_product_attention(*leaves, enable_gqa=True, **settings)
        return torch.cat([at.flatten() for at in torch.autograd.grad(result, leaves, seed.to(dtype))]).double()

    with cpu_kernels.replaced(["attention"]):
        ours = gradients(torch.bfloat16)
    exact = gradients(torch.float64)
    assert (ours - exact).norm() < (gradients(torch.bfloat16) - exact).norm()


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
def test_widened_kernels_round_an_fp32_result_once(onednn, monkeypatch, half):
    monkeypatch.setattr(cpu, "slow_dtypes", lambda: {half})
    torch.manual_seed(0)
    first, second = torch.randn(2, 3, 8, 8).to(half)

    def results(first, second):
        with torch.autocast("cpu", half, enabled=first.dtype == half):
            attended = functional.scaled_dot_product_attention(first[None], second[None], second[None], first[0])
            linear = functional.linear(first, second[0], second[1, 0])
            return [attended, linear, first[0].T @ second[0], first @ second, first.baddbmm(first, second, beta=2)]

    with cpu_kernels.replaced(["onednn", "widen_matmuls"]):
        ours = results(first, second)
        assert onednn.call_count == 2
        exact = results(first.float(), second.float())
        with pytest.raises(RuntimeError, match="dtype"):
            first[0] @ second[0].float()
    torch.testing.assert_close(ours, [result.to(half) for result in exact], rtol=0, atol=0)
