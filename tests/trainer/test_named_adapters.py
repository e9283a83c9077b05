"""Whole runs from an adapter, and from a revision of a model in a hub cache that the tests lay out themselves."""

import json
import shutil
from functools import partial

import huggingface_hub
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from pipetrain import load_config, train
from pipetrain.checkpoint import Checkpoint
from pipetrain.checkpoint.export import export
from pipetrain.config.schema import DataConfig
from pipetrain.data.context import SourceContext
from pipetrain.data.sources.images import _choose_preparation
from pipetrain.data.tokenizers.choice import known_tokenizer
from pipetrain.report.plan_view import print_plan, print_summary
from pipetrain.trainer.preview import preview
from pipetrain.utils.errors import RefusedError
from tests import toys
from tests.checkpoint.test_base_weights import BITS, NF4, O2, eval_loss, opened, weights
from tests.models.export.test_adapters import TOKENS, assert_computes_as, base_keys, changed
from tests.models.export.test_adapters import train as train_and_save
from tests.models.helpers import LLAMA, VIT, hf, whole
from tests.models.hf.test_generation import PLAIN, tokenizer
from tests.models.hf.test_hf import stock
from tests.models.test_saved_adapter import edit, save_adapter, save_both
from tests.support import DEFAULTS, Result, Scenario, assert_same, train_plain

DATA = [f"+data.{part}={{_target_:tests.toys.tokens,count:{count}}}" for part, count in (("train", 16), ("eval", 2))]
OLD, NEW = "a" * 40, "b" * 40


def job(*overrides):
    return load_config([*DEFAULTS, *DATA, "data.shuffle=false", "checkpoint.every=1", *overrides])


def after_one_step(run, copy):
    return shutil.copytree(run, copy, ignore=shutil.ignore_patterns("step_2", "model"))


def held(run):
    """The frozen weights in its checkpoint."""
    keys = Checkpoint(run / "checkpoints/step_2").tensors
    return {key for key in keys if ".default" not in key and "rotary" not in key}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Gives the folder of a repository's commit, and points a branch or tag at it."""
    for name, value in (("HF_HUB_CACHE", str(tmp_path / "hub")), ("HF_HUB_OFFLINE", "1")):
        monkeypatch.setenv(name, value)
        monkeypatch.setattr(huggingface_hub.constants, name, value)

    def snapshot(name, commit, ref):
        repository = tmp_path / "hub" / f"models--{name.replace('/', '--')}"
        (repository / "refs").mkdir(parents=True, exist_ok=True)
        (repository / "refs" / ref).write_text(commit)
        return repository / "snapshots" / commit

    return snapshot


@pytest.fixture
def old(hub):
    """The folder of owner/model at the tag v1. Everything differs on its main branch."""
    for commit, ref, seed, words in ((NEW, "main", 51, PLAIN[::-1]), (OLD, "v1", 50, PLAIN)):
        model = stock("causal_lm", LLAMA | {"rms_norm_eps": seed * 1e-4}, seed=seed)
        model.generation_config.num_beams = seed
        model.save_pretrained(folder := hub("owner/model", commit, ref))
        tokenizer(words).save_pretrained(folder)
    return folder


def words_of(config):
    return known_tokenizer(DataConfig(), config.model).fingerprint


def test_a_revision_gives_every_file_and_is_saved_as_its_commit(old, hub, tmp_path):
    config = hf("owner/model", revision="v1", lora={"rank": 2})
    module, expected = whole(config), whole(hf(old, lora={"rank": 2})).eval()
    assert_computes_as(expected, TOKENS, module)
    assert (module.config.rms_norm_eps, module.generation_config.num_beams) == (50e-4, 50)
    assert words_of(config) == words_of(hf(old)) != words_of(hf("owner/model"))

    trained = train_and_save(config, TOKENS, out := tmp_path / "out")
    assert base_keys(out) == set()
    assert not (out / "base").exists()
    hub("owner/model", NEW, "v1")
    assert_computes_as(trained, TOKENS, peft.AutoPeftModelForCausalLM.from_pretrained(out), whole(hf(out)))
    assert_computes_as(trained, TOKENS, opened(out, revision=OLD))
    with pytest.raises(RefusedError, match=r"model\.revision=v2"):
        whole(hf("owner/model", revision="v2"))


def test_a_revision_gives_the_image_processor(hub):
    for commit, ref, size in ((NEW, "main", 8), (OLD, "v1", 16)):
        transformers.AutoConfig.for_model(**VIT).save_pretrained(folder := hub("owner/vit", commit, ref))
        settings = {"image_processor_type": "ViTImageProcessor", "size": {"height": size, "width": size}}
        (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    prepare, _ = _choose_preparation(SourceContext(DataConfig(), hf("owner/vit", revision="v1").model), {})
    assert prepare(pytest.importorskip("PIL.Image").new("RGB", (4, 4))).shape == (3, 16, 16)


def test_an_adapter_on_the_hub_has_its_own_revision_and_its_tokenizer_or_its_bases(old, hub):
    saved = save_adapter(changed(old, ""), folder := hub("owner/adapter", NEW, "tuned"))
    edit(folder, base_model_name_or_path="owner/model", revision="v1")
    config = hf("owner/adapter", revision="tuned")
    assert_computes_as(saved, TOKENS, whole(config))
    assert words_of(config) == words_of(hf(old))
    tokenizer([*PLAIN, "more"]).save_pretrained(folder)
    assert words_of(config) == words_of(hf(folder)) != words_of(hf(old))

    saved.merge_and_unload().save_pretrained(folder)
    assert not isinstance(whole(config), peft.PeftModel)


def test_a_plan_needs_no_weights_and_says_how_many_are_trained(old, tmp_path, capsys):
    saved = save_adapter(changed(old, ""), tmp_path / "adapter", use_dora=True, modules_to_save=["lm_head"])
    edit(tmp_path / "adapter", base_model_name_or_path="owner/model", revision="v1")
    (old / "model.safetensors").unlink()
    plan = preview(job(f"model.name={tmp_path / 'adapter'}", "data.prefetch=false"))[2]
    for show in (print_plan, print_summary):
        show(plan)
        assert "trains {:,} of {:,} parameters".format(*saved.get_nb_trainable_parameters()) in capsys.readouterr().out


def test_a_run_goes_on_from_model_name_as_peft_does_and_other_adapters_are_another_job(tmp_path):
    save_both(tmp_path, use_dora=True, use_rslora=True, modules_to_save=["norm"])
    base, adapter, run = tmp_path / "base", tmp_path / "adapter", tmp_path / "run"
    config = job(f"model.name={adapter}")
    summary = train(config, run)
    start = partial(peft.PeftModel.from_pretrained, opened(base), adapter, is_trainable=True)
    assert_same(Result.read(run), train_plain(Scenario(start, toys.tokens(16)), config), 1e-3)
    assert held(run) == set()
    result = peft.AutoPeftModelForCausalLM.from_pretrained(export(run, tmp_path / "export").parent)
    assert eval_loss(result) == pytest.approx(summary.eval_loss, rel=1e-5)

    save_adapter(opened(base), adapter, use_dora=True, modules_to_save=["norm"])
    with pytest.raises(RefusedError, match=r"the adapter of model\.name\s+the adapters' alpha"):
        train(job(f"model.name={adapter}", "train.steps=3", "mesh.pp=1"), run)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("named", "settings", "change"),
    [
        (["model.name={adapter}"], [*O2, NF4], ""),
        (["model.name={adapter}"], [], "resized"),
        (["model.name={base}", "train.init_from={adapter}"], [NF4], ""),
        ([f"model._target_={opened.__module__}.opened", "+model.folder={base}", "train.init_from={adapter}"], [], ""),
    ],
    ids=["qlora", "added tokens", "init_from", "own builder"],
)
def test_a_run_resumes_with_an_adapter_that_has_moved_or_is_gone(named, settings, change, tmp_path):
    save_both(tmp_path, change=change, use_dora=True)
    places, run = {"base": tmp_path / "base", "adapter": tmp_path / "adapter"}, tmp_path / "run"
    summary = train(job(*(each.format(**places) for each in named), *settings), run)
    assert held(run) == set()
    torch.testing.assert_close(load_file(export(run, tmp_path / "export")), weights(run), rtol=0, atol=0)
    bits = {"quantization_config": transformers.BitsAndBytesConfig(**BITS)} if NF4 in settings else {}
    base = changed(places["base"], change) if change else opened(places["base"], **bits)
    tolerance = 5e-3 if "amp=bf16" in settings else 1e-5
    assert eval_loss(peft.PeftModel.from_pretrained(base, run / "model")) == pytest.approx(summary.eval_loss, tolerance)

    moved = places["adapter"].rename(tmp_path / "moved")
    places["adapter"] = moved if len(named) == 1 else places["adapter"]
    train(job(*(each.format(**places) for each in named), *settings), after_one_step(run, tmp_path / "resumed"))
    torch.testing.assert_close(weights(tmp_path / "resumed"), weights(run), rtol=0, atol=0)


@pytest.mark.slow
def test_a_checkpoint_keeps_the_commit_of_its_base(old, hub, tmp_path):
    named, run = ("model.name=owner/model", "model.lora.rank=2"), tmp_path / "run"
    train(job(*named, "model.revision=v1"), run)
    assert [base["revision"] for base in Checkpoint(run / "checkpoints/step_2").state["bases"]] == [OLD]
    hub("owner/model", NEW, "v1")
    torch.testing.assert_close(load_file(export(run, tmp_path / "export")), weights(run), rtol=0, atol=0)
    assert base_keys(tmp_path / "export") == set()
    with pytest.raises(RefusedError, match="the pretrained weights"):
        train(job(*named, "model.revision=v1", "train.steps=3"), run)
    train(job(*named, f"model.revision={OLD}"), after_one_step(run, tmp_path / "resumed"))
    torch.testing.assert_close(weights(tmp_path / "resumed"), weights(run), rtol=0, atol=0)
