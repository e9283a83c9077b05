"""A plan for GPUs that is made without one, and what a plan counts for the DeepSpeed engine."""

from functools import partial

import pytest
from torch import nn

from pipetrain.ir import cpu
from pipetrain.schedule import predict
from tests.compiler.memory import weigh
from tests.support import Scenario
from tests.toys import TinyLM, llama, tokens

GPU = ("launch.device=cuda", "mesh.pp=1")
DEEPSPEED, OFFLOAD = "train.engine=deepspeed", "deepspeed.offload_optimizer=true"
WIDE = partial(llama, num_hidden_layers=1, hidden_size=2048, intermediate_size=4096, num_key_value_heads=4)
ZEN_5 = frozenset({"AuthenticAMD", "avx512f", "avx512_bf16", "avx512_fp16", "avx512_vp2intersect"})


@pytest.mark.parametrize("amp", ["fp32", "bf16", "fp16"])
def test_it_is_the_same_on_every_cpu_and_has_no_cpu_pass(amp, monkeypatch):
    job, plans = Scenario(WIDE, tokens(length=128)), []
    for features, disabled in ((frozenset(), ""), (ZEN_5, ""), (ZEN_5, "attention,widen_matmuls,onednn")):
        monkeypatch.setattr(cpu, "features", lambda features=features: features)
        plans.append(job.plan(*GPU, f"amp={amp}", f"pipeline.disabled_passes=[{disabled}]"))
    assert plans[0] == plans[1] == plans[2]


def test_half_precision_is_priced_as_such():
    job = Scenario(WIDE, tokens(length=2048))
    full, half = (predict(job.plan(*GPU, f"amp={amp}")).step_seconds for amp in ("fp32", "bf16"))
    assert half < full / 3


class Encoder(TinyLM):
    def __init__(self):
        super().__init__(layers=0, width=32)
        self.blocks.append(nn.TransformerEncoderLayer(32, 2, 32, dropout=0.1, batch_first=True))


@pytest.mark.parametrize(
    ("model", "amp", "kernel"),
    [
        (partial(llama, num_hidden_layers=1, attention_dropout=0.1), "bf16", "flash"),
        (Encoder, "fp32", "efficient"),
    ],
)
def test_attention_with_dropout_keeps_no_scores(model, amp, kernel):
    job = Scenario(model, tokens(length=2048))
    plan, scores = job.plan(*GPU, f"amp={amp}", "mesh.tp=2"), 2 * 2048**2
    assert f"_scaled_dot_product_{kernel}_attention_backward" in {op.name for op in plan.stages[0].ops}
    assert predict(plan).memory[0].activations < scores
    assert predict(job.plan("launch.device=cpu", "mesh.pp=1", f"amp={amp}")).memory[0].activations > 4 * scores


def test_a_head_is_fused_from_a_gpu_s_size_on():
    def is_fused(words):
        job = Scenario(partial(TinyLM, layers=1, vocabulary=words), tokens())
        return "_log_softmax" not in {op.name for op in job.plan(*GPU).stages[0].ops}

    assert is_fused(32768) and not is_fused(16384)


def test_offload_takes_the_optimizer_s_state_off_the_gpu_and_costs_time():
    job = Scenario(partial(TinyLM, width=512), tokens())
    size = sum(parameter.nbytes for parameter in job.model().parameters())
    native, kept, offloaded = (
        predict(job.plan(*GPU, "optim=adamw", "mesh.bucket_mb=4", *more))
        for more in ((), (DEEPSPEED,), (DEEPSPEED, OFFLOAD))
    )
    assert [each.memory[0].optimizer for each in (native, kept, offloaded)] == [2 * size, 2 * size, 0]
    assert 2 * size < offloaded.memory[0].total < 2.5 * size < native.memory[0].total < kept.memory[0].total
    assert offloaded.step_seconds > native.step_seconds + 2 * size / 64e9  # both ways, at PCIe 5's peak


@pytest.mark.slow
@pytest.mark.parametrize("overrides", [(), (OFFLOAD, "mesh.dp=2", "mesh.zero=2")], ids=["kept", "offloaded"])
def test_deepspeed_holds_what_the_plan_says(tmp_path, overrides):
    job = Scenario(partial(TinyLM, layers=6, width=256), tokens())
    settings = ("launch.device=cpu", "mesh.pp=1", "optim=adamw", "mesh.bucket_mb=1", DEEPSPEED, *overrides)
    for predicted, measured, _ in job.launch(tmp_path, *settings, task=weigh):
        assert predicted == pytest.approx(measured, rel=0.1)
