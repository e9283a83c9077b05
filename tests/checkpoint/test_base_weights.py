"""A LoRA run's checkpoint leaves its frozen weights in the files that they came from."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from pipetrain import load_config, train
from pipetrain.checkpoint import Checkpoint
from pipetrain.checkpoint.export import export
from pipetrain.utils.errors import RefusedError
from tests import toys
from tests.models.helpers import GPT2, LLAMA, MIXTRAL, T5

NF4, O2 = "model.quantize=nf4", ("amp=bf16", "amp.level=O2")
BITS = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}


def save_base(folder, config=LLAMA, seed=0, dtype=torch.float32):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(**config, initializer_range=0.3)
    transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).save_pretrained(folder)
    return folder


def opened(folder, **settings):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **settings)


def run(folder, *overrides, steps=2):
    data = [f"+data.{part}={{_target_:tests.toys.tokens,count:{count}}}" for part, count in (("train", 8), ("eval", 2))]
    lora = "model.lora.rank=2", "model.lora.targets=[q_proj,v_proj]", "optim.lr=0.01", "train.batch_size=4"
    return train(load_config([*data, *lora, "checkpoint.every=1", f"train.steps={steps}", *overrides]), folder)


def written(folder):
    keys = Checkpoint(folder / "checkpoints/step_2").tensors
    return {key for key in keys if "lora_" not in key and "rotary" not in key}


def weights(folder):
    return load_file(folder / "model/model.safetensors")


def eval_loss(model):
    batch = torch.utils.data.default_collate(toys.tokens(2))
    for module in model.modules():  # on a CPU with bf16, bitsandbytes would evaluate in it, and only for some shapes
        module.support_avx512bf16_for_cpu = False
    with torch.no_grad():
        return model.eval()(**batch).loss.item()


@pytest.mark.parametrize(
    ("config", "named", "settings"),
    [
        (LLAMA, ["model.name={}"], [*O2, NF4]),
        pytest.param(MIXTRAL, ["model.name={}"], [], marks=pytest.mark.slow),
        pytest.param(
            LLAMA, ["model.name={}", "model.pretrained=false", "train.init_from={}"], [], marks=pytest.mark.slow
        ),
        pytest.param(LLAMA, [f"model._target_={__name__}.opened", "+model.folder={}"], O2, marks=pytest.mark.slow),
    ],
    ids=["nf4", "fused experts", "init_from", "own builder"],
)
def test_it_holds_only_adapters_and_resumes_and_exports_with_a_base_that_has_moved(tmp_path, config, named, settings):
    base, whole = save_base(tmp_path / "base", config), tmp_path / "whole"
    summary = run(whole, *(each.format(base) for each in named), *settings)
    merged = opened(export(whole, tmp_path / "merged", merge_lora=True, shard_gb=1e-4).parent)
    assert eval_loss(merged) == pytest.approx(summary.eval_loss, rel=1e-2 if settings else 1e-5)
    assert written(whole) == set()
    torch.testing.assert_close(load_file(export(whole, tmp_path / "export")), weights(whole), rtol=0, atol=0)

    moved = base.rename(tmp_path / "moved")
    with pytest.raises(RefusedError, match=f"frozen weights are in {base}"):
        export(whole, tmp_path / "nowhere")
    shutil.copytree(whole, tmp_path / "resumed", ignore=shutil.ignore_patterns("step_2", "model"))
    run(tmp_path / "resumed", *(each.format(moved) for each in named), *settings)
    torch.testing.assert_close(weights(tmp_path / "resumed"), weights(whole), rtol=0, atol=0)
    assert written(tmp_path / "resumed") == set()

    save_base(base, config, seed=1)
    with pytest.raises(RefusedError, match="another base"):
        export(whole, tmp_path / "nowhere")
    with pytest.raises(RefusedError, match=r"another base|the pretrained weights"):
        path = f"checkpoint.resume={whole}"
        run(tmp_path / "other", *(each.format(base) for each in named), *settings, path, steps=3)


@pytest.mark.slow
def test_a_base_that_no_file_holds_is_saved_as_it_is_held(tmp_path):
    settings = [f"+model.config.{key}={value}" for key, value in LLAMA.items()] + [NF4, *O2]
    run(tmp_path / "whole", *settings)
    tensors = Checkpoint(tmp_path / "whole/checkpoints/step_2").tensors
    assert {tensors[key].dtype for key in written(tmp_path / "whole")} == {torch.uint8, torch.bfloat16}
    shutil.copytree(tmp_path / "whole", tmp_path / "resumed", ignore=shutil.ignore_patterns("step_2", "model"))
    with pytest.raises(RefusedError, match=r"model.quantize"):
        run(tmp_path / "resumed", *settings, "model.quantize=null")
    run(tmp_path / "resumed", *settings)
    torch.testing.assert_close(weights(tmp_path / "resumed"), weights(tmp_path / "whole"), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("nested", [True, False])
def test_a_model_that_is_stored_in_nf4_trains_and_opens_with_the_run_s_loss(tmp_path, nested):
    import peft

    base, stored = save_base(tmp_path / "base"), tmp_path / "stored"
    bits = transformers.BitsAndBytesConfig(**BITS | {"bnb_4bit_use_double_quant": nested})
    opened(base, quantization_config=bits).save_pretrained(stored)
    summary = run(tmp_path / "run", f"model.name={stored}")
    assert written(tmp_path / "run") == set()
    assert all("lora_" in key for key in load_file(tmp_path / "run/model/adapter_model.safetensors"))
    model = peft.PeftModel.from_pretrained(opened(stored), tmp_path / "run/model")
    assert eval_loss(model) == pytest.approx(summary.eval_loss, rel=1e-4)
    assert eval_loss(peft.PeftModel.from_pretrained(opened(base), tmp_path / "run/model")) != pytest.approx(
        summary.eval_loss, rel=1e-3
    )
    merged = opened(export(tmp_path / "run", tmp_path / "merged", merge_lora=True).parent)
    assert eval_loss(merged) == pytest.approx(summary.eval_loss, rel=1e-5)
    if nested:  # and quantising while loading gives the same weights
        run(tmp_path / "own", f"model.name={base}", NF4)
        torch.testing.assert_close(weights(tmp_path / "own"), weights(tmp_path / "run"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "kind", "task"),
    [
        (GPT2, "CausalLM", "causal_lm"),
        (T5 | {"decoder_start_token_id": 0}, "Seq2SeqLM", "seq2seq"),
    ],
)
def test_adapters_open_on_the_base_that_transformers_quantises_also_after_a_second_run(tmp_path, config, kind, task):
    import peft

    auto, base = getattr(transformers, f"AutoModelFor{kind}"), tmp_path / "base"
    auto.from_config(transformers.AutoConfig.for_model(**config, initializer_range=0.3)).save_pretrained(base)
    settings = f"model.name={base}", f"model.task={task}", "model.lora.targets=null", NF4, "mesh.pp=1"
    first = run(tmp_path / "first", *settings)
    second = run(tmp_path / "second", *settings, f"train.init_from={tmp_path / 'first/model'}")
    for name, summary, tolerance in (("first", first, 1e-5), ("second", second, 1e-3)):
        quantised = auto.from_pretrained(base, quantization_config=transformers.BitsAndBytesConfig(**BITS))
        model = peft.PeftModel.from_pretrained(quantised, tmp_path / name / "model")
        assert eval_loss(model) == pytest.approx(summary.eval_loss, rel=tolerance)
        merged = auto.from_pretrained(export(tmp_path / name, tmp_path / f"{name} merged", merge_lora=True).parent)
        assert eval_loss(merged) == pytest.approx(summary.eval_loss, rel=1e-5)


@pytest.mark.parametrize(
    ("settings", "found"),
    [({"quant_method": "gptq"}, "gptq"), ({"load_in_8bit": True}, "int8"), ({"load_in_4bit": True}, "fp4")],
)
def test_another_format_is_refused_by_its_config(tmp_path, settings, found):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | {"quantization_config": settings}))
    with pytest.raises(RefusedError, match=f"quantized as {found}.*model.quantize=nf4"):
        run(tmp_path / "run", f"model.name={tmp_path}")


def test_a_base_inside_the_run_s_own_folder_is_saved_too(tmp_path):
    base = save_base(tmp_path / "base")
    (tmp_path / "run").mkdir()
    save_file(load_file(base / "model.safetensors"), start := tmp_path / "run/start.safetensors")
    run(tmp_path / "run", f"model.name={base}", f"train.init_from={start}", "mesh.pp=1")
    assert len(written(tmp_path / "run")) == len(load_file(start))
