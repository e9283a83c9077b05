"""`amp.level=O2`: half-precision parameters, with gradients and master weights in fp32."""

import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional

from pipetrain.schedule import predict
from pipetrain.trainer.check import check
from pipetrain.utils.errors import RefusedError
from tests import gpus, toys
from tests.compiler.memory import each, weigh
from tests.support import Scenario, assert_equals_plain, assert_same, train_plain

O2 = "amp=bf16", "amp.level=O2"
DEEPSPEED, OFFLOAD = "train.engine=deepspeed", "deepspeed.offload_optimizer=true"
LLAMA = partial(toys.llama, num_hidden_layers=1, tie_word_embeddings=True)
SHALLOW = partial(toys.TinyLM, layers=2)


@pytest.mark.parametrize(
    "settings",
    [
        ("amp=bf16", "mesh.pp=1", "mesh.dp=2", "mesh.zero=3", OFFLOAD),
        pytest.param(("amp=fp16", "amp.init_scale=256", "mesh.dp=2", "mesh.zero=1"), marks=pytest.mark.slow),
    ],
    ids=["offloaded", "fp16"],
)
def test_the_deepspeed_engine_equals_plain_beside_weights_that_stay_in_fp32(tmp_path, settings):
    settings = *settings, "amp.level=O2", "amp.keep_fp32=[embed]", DEEPSPEED
    assert_equals_plain(tmp_path, partial(SHALLOW, width=15), toys.tokens(), *settings)


@pytest.mark.parametrize("device", [(), gpus.on_gpu("mesh.pp=1", name="gpu")])
def test_a_llama_equals_plain_and_passes_its_check(tmp_path, device):
    assert_equals_plain(tmp_path / "train", LLAMA, toys.tokens(), *O2, *device)
    assert Scenario(LLAMA, toys.tokens()).launch(tmp_path / "check", *O2, *device, "optim=adamw", task=check)


@pytest.mark.parametrize(
    "engine", [(), pytest.param((DEEPSPEED, OFFLOAD), marks=pytest.mark.slow)], ids=["native", "offloaded"]
)
def test_loaded_weights_keep_every_digit(tmp_path, engine):
    torch.manual_seed(7)
    save_file(loaded := SHALLOW().state_dict(), tmp_path / "start.safetensors")
    settings = (
        f"train.init_from={tmp_path / 'start.safetensors'}",
        "optim.lr=0",
        "mesh.pp=1",
        "mesh.dp=2",
        "mesh.zero=1",
    )
    result = Scenario(SHALLOW, toys.tokens()).train(tmp_path / "run", *O2, *settings, *engine)
    torch.testing.assert_close(result.weights, dict(loaded), rtol=0, atol=0)


def test_updates_below_the_last_digit_add_up_and_survive_a_resume_at_either_level(tmp_path):
    job, settings = Scenario(SHALLOW, toys.tokens()), ("amp=bf16", "optim=adamw", "optim.lr=1e-6", "train.steps=6")
    sharded = *settings, "amp.level=O2", "mesh.dp=2", "mesh.zero=3", "checkpoint.every=3"
    whole = job.train(tmp_path / "whole", *sharded)
    plain = train_plain(job, job.config(*sharded))
    gain = whole.weights["blocks.0.norm.weight"]
    assert (gain != 1).all() and (gain.bfloat16() == 1).all()

    def resumed(name, *overrides):
        shutil.copytree(tmp_path / "whole", tmp_path / name, ignore=shutil.ignore_patterns("step_6", "model"))
        return job.train(tmp_path / name, *overrides)

    torch.testing.assert_close(resumed("same", *sharded).weights, whole.weights, rtol=0, atol=0)
    updates = [
        result.weights["head.weight"] - plain.start["head.weight"] for result in (whole, resumed("O1", *settings))
    ]
    job.train(tmp_path / "back", *settings[:-1], "train.steps=3")
    back = job.train(tmp_path / "back", *settings, "amp.level=O2", DEEPSPEED)
    for other in (updates[1], back.weights["head.weight"] - plain.start["head.weight"]):
        assert (other - updates[0]).norm() < 5e-2 * updates[0].norm()


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("frequencies", torch.logspace(0, -2, 8)[None])
        self.first, self.last = nn.Linear(8, 8), nn.Linear(8, 1)

    def forward(self, positions):
        phases = positions[:, None].float() @ self.frequencies
        return self.last(self.first(phases.cos().to(self.first.weight.dtype))).float().square().mean()


def test_what_the_model_computes_in_fp32_stays_so(tmp_path):
    """In bf16, 257 is 256, and a phase of 2,000 is off by up to 4."""
    samples = [{"positions": torch.tensor(position)} for position in (256, 257, 2000, 2001) * 4]
    result = assert_equals_plain(tmp_path, Rotary, samples, *O2)
    assert torch.equal(result.weights["frequencies"], Rotary().frequencies)


class Mixed(nn.Module):
    """Cast to half precision, it would fail on its input, its table, its statistics and its target."""

    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.linspace(-1, 1, 16))
        self.register_buffer("calls", torch.zeros((), dtype=torch.float16))
        self.first, self.statistics = nn.Linear(8, 16, bias=False), nn.BatchNorm1d(16)
        self.norm, self.recurrent, self.last = nn.LayerNorm(16), nn.GRU(16, 8), nn.Bilinear(8, 8, 1)

    def forward(self, x, labels):
        self.calls += 1
        hidden = self.norm(self.statistics(self.first(x)) + self.table)
        return functional.mse_loss(self.last(self.recurrent(hidden)[0], x)[:, 0], labels.float())


def test_fp32_inputs_and_buffers_need_no_cast_in_the_model(tmp_path):
    job, settings = Scenario(Mixed, toys.vectors()), ("train.microbatch_size=8", "optim.lr=0.01")
    result = job.train(tmp_path, *settings, *O2)
    assert_same(result, train_plain(job, job.config(*settings)), 5e-2)
    assert result.weights["statistics.running_var"].dtype == torch.float32 and result.weights["calls"] == 2


def test_transformers_keeps_its_own_modules_in_fp32():
    from transformers import T5Config, T5ForConditionalGeneration

    config = T5Config(vocab_size=32, d_model=16, d_kv=8, d_ff=32, num_layers=1, num_heads=2, decoder_start_token_id=0)
    job = Scenario(partial(T5ForConditionalGeneration, config), toys.tokens())
    bf16, fp16 = (job.plan("mesh.pp=1", "launch.device=cuda", f"amp={amp}", "amp.level=O2") for amp in ("bf16", "fp16"))
    assert len(bf16.buckets) == 1
    assert [name.split(".")[-2] for name in fp16.buckets[1].parameters] == ["wo", "wo"]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_parameter_takes_6_and_12_over_dp_bytes_and_a_frozen_one_2(device):
    def model():
        made = toys.TinyLM(layers=2, width=256)
        made.blocks[0].requires_grad_(False)
        return made

    trained, frozen = (sum(at.numel() for at in model().parameters() if at.requires_grad == is_so) for is_so in (1, 0))
    settings = "optim=adamw", "mesh.pp=1", "mesh.dp=4", "mesh.zero=1", f"launch.device={device}"
    (memory,) = predict(Scenario(model, toys.tokens()).plan(*O2, *settings)).memory
    held = memory.weights + memory.gradients + memory.optimizer
    assert held == pytest.approx((6 + 12 / 4) * trained + 2 * frozen, rel=2e-3)


@pytest.mark.slow
def test_ranks_hold_what_the_plan_says(tmp_path):
    wide = partial(toys.llama, hidden_size=256, intermediate_size=768)
    job, mesh = Scenario(wide, toys.tokens(length=256)), ("mesh.pp=1", "mesh.dp=2")
    configs = [job.config(*O2, *mesh, "optim=adamw", *more) for more in (["mesh.zero=1"], [DEEPSPEED])]
    for predicted, measured, _ in (
        at for ranks in job.launch(tmp_path, *mesh, task=partial(each, weigh, configs)) for at in ranks
    ):
        assert predicted == pytest.approx(measured, rel=0.05)


def test_it_is_refused_without_a_half_precision():
    with pytest.raises(RefusedError, match=r"amp.level.*Choose amp=bf16"):
        Scenario(SHALLOW, []).config("amp.level=O2")
