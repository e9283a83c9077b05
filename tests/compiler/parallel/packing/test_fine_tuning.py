"""Uneven rows with masked prompts, under the default settings, against the plain loop on each kind of mesh."""

import json
import random
from functools import partial

import peft
import pytest
import torch

from pipetrain.distributed.exchange import all_gather_json
from pipetrain.ir.plan import Role
from tests import families
from tests.compiler.parallel.packing.packed import hf, pad
from tests.gpus import on_gpu
from tests.support import Result, Scenario, assert_equals_plain, assert_same, slow_among, train_plain

WORDS = 8192  # enough for `fuse_head`
SHAPE = {"hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": WORDS}


def qwen(**changes):
    model = hf(families.LLAMA, model_type="qwen2", tie_word_embeddings=True, **SHAPE | changes)
    for parameter in model.parameters():
        parameter.data *= 0.2 if parameter.dim() > 1 else 1
    return model


def adapted(**settings):
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False, **settings)
    return peft.get_peft_model(qwen(), config)


def samples(lengths):
    draw, found = random.Random(0), []
    for length in lengths:
        ids = torch.tensor([draw.randrange(1, WORDS) for _ in range(length)])
        is_prompt = torch.arange(length) < length * draw.uniform(0.3, 0.8)
        found.append({"input_ids": ids, "labels": ids.masked_fill(is_prompt, -100)})
    return found


SAMPLES = samples([30, 21, 4, 9, 27, 36, 12, 6, 8, 2, 40, 11, 2, 2, 10, 19])
MESHES = {
    "pipeline": (qwen, "mesh.pp=2"),
    "zero": (qwen, "mesh.pp=1", "mesh.dp=2", "mesh.zero=3", "pipeline.recompute=full"),
    "tensor": (qwen, "mesh.pp=1", "mesh.tp=2"),
    "both": (qwen, "mesh.pp=2", "mesh.dp=2", "mesh.zero=1", "pipeline.schedule=zb_v"),
    "lora": (adapted, "pipeline.schedule=zb_h1"),
    "bf16": (qwen, "amp=bf16", "pipeline.schedule=interleaved"),
    "O2": (qwen, "amp=fp16", "amp.level=O2", "amp.init_scale=128", "mesh.tp=2"),
    "inductor": (qwen, "compile.enabled=true", "mesh.pp=1"),
    "profile": (qwen, "pipeline.cost_model=profile"),
    "search": (qwen, "mesh=search", "mesh.pp=auto"),
}


@pytest.mark.parametrize("mesh", slow_among(MESHES, *MESHES.keys() - {"pipeline"}))
def test_it_equals_the_plain_loop(tmp_path, mesh):
    model, *settings = MESHES[mesh]
    assert_equals_plain(
        tmp_path, model, SAMPLES, *settings, collate=pad, eval_samples=SAMPLES[:3] * (mesh != "pipeline") or None
    )
    notes = " ".join(json.loads((tmp_path / "plan.json").read_text())["notes"])
    assert "The padding is left out" in notes and "The head runs only" in notes


@pytest.mark.parametrize("device", [on_gpu("launch.backend=gloo", name="gpu")])
def test_on_a_gpu(tmp_path, device):
    assert_equals_plain(tmp_path, qwen, SAMPLES, "amp=bf16", *device, collate=pad)


def _train_noting_the_order(config, world):
    from pipetrain.runtime.step import Stepper
    from pipetrain.trainer import loop

    ran, train = [], Stepper.train
    Stepper.train = lambda own, step, bound, *rest, **more: (
        ran.append([at.index for at in bound]) or train(own, step, bound, *rest, **more)
    )
    loop.train(config, world)
    return all_gather_json(ran, world.control)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (("mesh.pp=1", "mesh.dp=2"), [[[1, 2], [1]], [[0, 3], [0]]]),
        pytest.param(("mesh.pp=2",), 2 * [[[1, 0, 2, 3], [0, 1]]], marks=pytest.mark.slow),
    ],
    ids=["replicas", "pipeline"],
)
def test_microbatches_are_dealt_and_ordered_by_their_work(tmp_path, settings, expected):
    job = Scenario(partial(qwen, num_hidden_layers=1, vocab_size=WORDS), SAMPLES[:12], pad)
    assert job.launch(tmp_path, *settings, task=_train_noting_the_order) == expected
    assert_same(Result.read(tmp_path), train_plain(job, job.config(*settings)), 1e-3)


def test_lora_runs_no_backward_below_the_first_adapter_and_stores_nothing_for_frozen_weights():
    job = Scenario(partial(adapted, layers_to_transform=[1]), SAMPLES, pad)
    first, second = job.plan("pipeline.split=[base_model.model.model.layers.1]").stages
    assert {op.role for op in first.ops} <= {Role.FORWARD} and first.cost.activation_bytes == first.backward_bytes == 0
    products = [op.module for op in second.ops if op.role is Role.BACKWARD_WEIGHT and "mm" in op.name]
    assert len(products) == 4 and all("lora_" in module for module in products)
