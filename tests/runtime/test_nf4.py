"""`model.quantize=nf4`, against plain loops over weights that bitsandbytes itself has quantised and dequantised."""

import random
import subprocess
import sys
from functools import partial

import pytest
import torch
from torch import nn

from pipetrain.ir.nf4 import Nf4, dequantize_nf4, import_bitsandbytes, quantize
from pipetrain.schedule import predict
from pipetrain.trainer.check import check
from pipetrain.utils.errors import RefusedError
from tests import gpus, toys
from tests.compiler.memory import each, weigh
from tests.compiler.passes import test_fuse_head
from tests.support import Scenario, assert_same, train_plain

NF4, O2 = "model.quantize=nf4", ("amp=bf16", "amp.level=O2")


def round_trip(weight, **settings):
    bnb = import_bitsandbytes()
    return bnb.dequantize_4bit(*bnb.quantize_4bit(weight, quant_type="nf4", **{"compress_statistics": True} | settings))


def adapted(dora=False, **sizes):
    import peft

    settings = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False, use_dora=dora)
    return peft.get_peft_model(toys.llama(**sizes), settings)


def dequantized(build, whole="lm_head"):
    model = build()
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear) and not module.weight.requires_grad and not name.endswith(whole):
            module.weight.data = round_trip(module.weight.data)
    return model


def assert_equals_dequantized(run_dir, build, samples, *settings):
    ours = Scenario(build, samples, eval_samples=samples[:3]).train(run_dir, NF4, *settings)
    job = Scenario(partial(dequantized, build), samples, eval_samples=samples[:3])
    assert_same(ours, train_plain(job, job.config(*settings)), 5e-2 if "amp=bf16" in settings else 1e-3)


@pytest.mark.parametrize(
    "settings",
    [
        (),
        ("mesh.dp=2", "mesh.zero=3", "pipeline.recompute=full", "amp=bf16"),
        pytest.param(("pipeline.schedule=zb_v", "pipeline.recompute=selective", *O2), marks=pytest.mark.slow),
        gpus.on_gpu("mesh.pp=1", *O2, name="gpu"),
    ],
)
def test_adapters_train_as_over_the_dequantised_weights(tmp_path, settings):
    assert_equals_dequantized(tmp_path, adapted, toys.tokens(counted=[1, 7, 3]), *settings)


@pytest.mark.slow
def test_dora_keeps_only_its_norms_for_the_step(tmp_path):
    builders = [partial(adapted, dora, hidden_size=256, intermediate_size=512) for dora in (False, True)]
    lora, dora = (predict(Scenario(at, toys.tokens()).plan(NF4, "mesh.pp=1")).memory[0].weights for at in builders)
    assert dora < 1.1 * lora
    assert_equals_dequantized(tmp_path, partial(adapted, dora=True), toys.tokens())


def test_a_fused_head_dequantises_a_block_at_a_time(tmp_path):
    build, samples = partial(test_fuse_head.Model, frozen=["head"]), test_fuse_head.samples()
    assert_equals_dequantized(tmp_path, build, samples)
    ops = Scenario(build, samples).plan(NF4, "mesh.pp=1").stages[0].ops
    assert sum(op.name == "dequantize_nf4" for op in ops) == 2 * 3


def test_check_compares_with_the_dequantised_weights(tmp_path):
    assert Scenario(adapted, toys.tokens()).launch(tmp_path, NF4, task=check)


@pytest.mark.parametrize("seed", range(12))
def test_any_rows_of_any_shape_are_those_of_bitsandbytes(seed):
    draw, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    shape, form = (draw.randint(3, 300), draw.randint(1, 99)), Nf4(draw.choice([64, 128]), nested=bool(seed % 2))
    weight, (start, stop) = torch.randn(shape, generator=generator), sorted(draw.sample(range(shape[0] + 1), 2))
    expected = round_trip(weight, blocksize=form.block, compress_statistics=form.nested)
    packed = quantize(weight, form)
    assert torch.equal(dequantize_nf4(packed, shape, *form, torch.float32, 0, shape[0]), expected)
    assert torch.equal(dequantize_nf4(packed, shape, *form, torch.float32, start, stop), expected[start:stop])


@pytest.mark.slow
def test_no_weight_is_stored_dequantised(tmp_path):
    job = Scenario(partial(adapted, hidden_size=512, intermediate_size=1024, num_hidden_layers=4), toys.tokens())
    linear = sum(at.numel() for name, at in job.model().named_parameters() if "proj" in name and "lora" not in name)
    configs = [job.config(NF4, "mesh.pp=1", *more) for more in (O2, ("amp=bf16", "pipeline.recompute=full"))]
    for ((predicted, measured, _),) in job.launch(tmp_path, "mesh.pp=1", task=partial(each, weigh, configs)):
        assert predicted == pytest.approx(measured, rel=0.05) and measured < 1.2 * linear  # a copy in bf16 would be 2
    assert predict(job.plan(NF4, "mesh.pp=1", *O2)).memory[0].weights < 0.55 * linear


BUILDS_ADAPTERS = """
import kernels
from tests.models.helpers import LLAMA, build, hf

kernels.get_kernel = lambda name, **settings: print("downloads", name)
build(hf(config=LLAMA, lora={"rank": 2}))
from kernels import get_kernel

get_kernel("what the user asks for")
"""


def test_bitsandbytes_downloads_no_kernel():
    if not import_bitsandbytes().has_avx512bf16():
        pytest.skip("it does so only on a CPU with AVX-512 BF16")
    done = subprocess.run([sys.executable, "-c", BUILDS_ADAPTERS], capture_output=True, text=True, timeout=120)
    assert (done.stdout, done.stderr) == ("downloads what the user asks for\n", "")


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        (toys.TinyLM, [NF4], "has none. Set model.lora.rank"),
        (adapted, [NF4, "mesh.tp=2"], "Set mesh.tp=1"),
        (adapted, ["model.quantize=int8"], "model.quantize: found 'int8', but it must be 'nf4'"),
    ],
)
def test_what_cannot_be_done_is_refused(model, settings, message):
    with pytest.raises(RefusedError, match=message):
        Scenario(model, toys.tokens()).plan(*settings)
