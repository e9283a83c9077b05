"""A packed run against the plain loop over padded rows, on each kind of mesh."""

import json
from functools import partial

import pytest

from tests import families
from tests.compiler.parallel.packing.packed import Own, hf, pad, rows
from tests.gpus import on_gpu
from tests.support import assert_equals_plain

SAMPLES = rows([5, 12, 1, 9, 3, 7, 12, 2, 8, 8, 4, 11, 6, 1, 10, 2])
PAD = partial(pad, width=12)
MODELS = {
    "llama": partial(hf, families.LLAMA),
    "gpt2": partial(hf, families.GPT2),
    "window": partial(hf, families.LLAMA, model_type="mistral", sliding_window=4),
    "own": partial(Own, layers=2),
}
MESHES = {
    "pp2": ("mesh.pp=2", "pipeline.schedule=zb_h1"),
    "zero": ("mesh.pp=1", "mesh.dp=2", "mesh.zero=3", "pipeline.recompute=full"),
    "tp2": ("mesh.pp=1", "mesh.tp=2"),
}
QUICK = {("window", "pp2"), ("own", "zero")}


def assert_packs(run_dir, model, *settings, collate=PAD, **options):
    assert_equals_plain(run_dir, model, SAMPLES, "data.packing=true", *settings, collate=collate, **options)
    stages = json.loads((run_dir / "plan.json").read_text())["stages"]
    found = [op for stage in stages for op in stage["ops"] if op["name"] == "packed_attention_backward"]
    assert len(found) == 2
    return found


@pytest.mark.parametrize(
    ("model", "mesh"),
    [pytest.param(at, mesh, marks=[pytest.mark.slow] * ((at, mesh) not in QUICK)) for at in MODELS for mesh in MESHES],
)
def test_it_equals_the_plain_loop(tmp_path, model, mesh):
    found = assert_packs(tmp_path, MODELS[model], *MESHES[mesh], eval_samples=SAMPLES[:4] if model == "own" else None)
    assert {op["placement"] for op in found} == {"shard:1" if mesh == "tp2" else "replicate"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "settings"),
    [
        (MODELS["llama"], ("mesh.tp=2", "pipeline.schedule=zb_v", "pipeline.recompute=selective")),
        (MODELS["llama"], ("amp=bf16", "amp.level=O2", "pipeline.schedule=interleaved")),
        (MODELS["gpt2"], ("amp=fp16", "amp.init_scale=128", "mesh.dp=2", "mesh.zero=1", "pipeline.schedule=gpipe")),
        (MODELS["llama"], ("train.microbatch_size=1", "mesh.pp=1", "mesh.tp=2")),
        (MODELS["own"], ("compile.enabled=true", "mesh.pp=1")),
        (MODELS["own"], ("pipeline.cost_model=profile",)),
        (families.lora_llama, ("pipeline.recompute=full",)),
        (partial(hf, families.MIXTRAL), ("mesh.tp=2",)),
    ],
    ids=["tp", "O2", "fp16", "one row", "inductor", "profile", "lora", "experts"],
)
def test_further_settings_with_changing_lengths(tmp_path, model, settings):
    assert_packs(tmp_path, model, *settings, collate=pad, eval_samples=SAMPLES[:5])


@pytest.mark.parametrize("device", [on_gpu("launch.backend=gloo", name="gpu")])
@pytest.mark.parametrize("model", MODELS)
def test_the_variable_length_kernel(tmp_path, model, device):
    assert_packs(tmp_path, MODELS[model], "amp=bf16", *device)


@pytest.mark.slow
def test_attention_that_keeps_the_padding_is_divided_by_heads(tmp_path):
    model = partial(hf, families.GPT2, attn_implementation="eager")
    assert_equals_plain(tmp_path, model, SAMPLES, "data.packing=true", "mesh.tp=2", collate=PAD)
    stages = json.loads((tmp_path / "plan.json").read_text())["stages"]
    assert "replicate" not in {op["placement"] for stage in stages for op in stage["ops"] if op["name"] == "bmm"}
