import json
import math
from dataclasses import replace
from functools import partial

import pytest
import torch
import transformers

from pipetrain import load_config
from pipetrain.config.rules import check_trainable
from pipetrain.objectives.dpo import token_log_probs
from pipetrain.schedule import predict
from pipetrain.trainer import loop
from pipetrain.trainer.check import check
from pipetrain.trainer.evaluation import evaluate
from pipetrain.utils.errors import RefusedError
from tests.families import T5, lora_llama
from tests.objectives.plain import assert_trains_as, pad_pairs, pairs, with_dpo
from tests.support import Scenario, train_plain
from tests.toys import TinyLM, llama, pad, tokens

slow = partial(pytest.param, marks=pytest.mark.slow)
DPO = "objective=dpo", "objective.beta=0.5"
# A vocabulary that is large enough for the head to be fused and spread, and dropout that must stay off.
WIDE = partial(llama, vocab_size=8200, tie_word_embeddings=True, attention_dropout=0.5)


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        (WIDE, "mesh.pp=2"),
        pytest.param(llama, "mesh.pp=1 mesh.dp=2 mesh.zero=2", marks=pytest.mark.slow),
        slow(llama, "mesh.pp=2 mesh.dp=2 mesh.zero=3"),
        slow(WIDE, "mesh.pp=2 mesh.tp=2"),
        slow(llama, "mesh.pp=2 pipeline.schedule=zb_v pipeline.recompute=full"),
        slow(llama, "mesh.pp=2 amp=bf16 amp.level=O2"),
    ],
)
def test_equals_a_plain_loop(tmp_path, model, layout):
    job = Scenario(model, pairs(13), pad_pairs, pairs(3))
    lines = assert_trains_as(tmp_path, job, with_dpo(model, 0.5), *DPO, *layout.split()).metrics
    assert lines[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)
    last = lines[-1]
    assert last["eval_reward_margin"] == pytest.approx(last["eval_reward_chosen"] - last["eval_reward_rejected"], 1e-3)
    assert last["eval_reward_accuracy"] == pytest.approx(1)  # the pairs were trained on


@pytest.mark.parametrize("layout", ["mesh.pp=2", "mesh.pp=1 mesh.dp=2 mesh.zero=3"])
@pytest.mark.slow
def test_a_trained_adapter_is_part_of_the_reference_and_a_resume_keeps_it(tmp_path, layout):
    job, overrides = Scenario(lora_llama, pairs(), pad_pairs), (*DPO, "optim.lr=2", *layout.split())
    job.launch(tmp_path, *overrides, "train.steps=1")
    job.launch(tmp_path, *overrides, "train.steps=3")
    lines = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]

    plain = train_plain(
        Scenario(with_dpo(lora_llama, 0.5), job.samples, pad_pairs), job.config(*overrides, "train.steps=3")
    )
    assert lines[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)
    for name in ("loss", "grad_norm"):
        assert [line[name] for line in lines] == pytest.approx([line[name] for line in plain.metrics], rel=1e-3)
    index = (tmp_path / "checkpoints" / "step_3" / "index.json").read_text()
    assert "reference.base_model" not in index
    with pytest.raises(RefusedError, match="reference is the model as it starts"):
        job.launch(tmp_path / "other", *overrides, "train.steps=4", "train.seed=1", f"checkpoint.resume={tmp_path}")


def freezing_later(config, world):
    def run(task, name, **train):
        checkpoint = replace(config.checkpoint, resume="auto" if name == "first" else str(world.run_dir / "first"))
        (folder := world.run_dir / name).mkdir()
        own = replace(config, checkpoint=checkpoint, train=replace(config.train, **train))
        return task(own, replace(world, run_dir=folder))

    run(loop.train, "first", steps=1)
    for task in (loop.train, evaluate):
        with pytest.raises(RefusedError, match="shares the model's frozen weights"):
            run(task, task.__name__, steps=2, freeze=["*.layers.*"])


@pytest.mark.slow
def test_trained_weights_never_reach_the_reference_by_being_frozen_later(tmp_path):
    job = Scenario(partial(llama, num_hidden_layers=1), pairs(), pad_pairs, pairs(3))
    job.launch(tmp_path, *DPO, "mesh.pp=1", task=freezing_later)


def test_the_reference_is_cut_like_the_model():
    plan = Scenario(partial(llama, num_hidden_layers=6), pairs(), pad_pairs).plan(*DPO, "mesh.pp=3")
    for stage in plan.stages:
        own = {name for name in stage.parameters if not name.startswith("reference.")}
        assert own and set(stage.parameters) - own == {f"reference.{name}" for name in own}


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["mesh.pp=3", "mesh.pp=1 mesh.dp=2 mesh.zero=3"])
def test_with_new_adapters_there_is_no_second_copy(layout):
    model, overrides = partial(llama, num_hidden_layers=6), ("model.lora.rank=2", *layout.split())
    plan = Scenario(model, pairs(), pad_pairs).plan(*DPO, *overrides)
    names = [name for stage in plan.stages for name in stage.parameters]
    assert len(names) == len(set(names)) and not any(name.startswith("reference.") for name in names)
    assert (
        predict(plan).memory[0].weights
        < 1.1 * predict(Scenario(model, tokens(), pad).plan(*overrides)).memory[0].weights
    )
    if plan.zero == 3:  # the reference runs block by block with the model, so one gather serves both
        whole = sum(bucket.weight_bytes for bucket in plan.buckets)
        alone = predict(Scenario(model, pairs(), pad_pairs).plan(*overrides)).memory[0]
        assert predict(plan).memory[0].total < alone.total + whole / 3


def test_labels_are_shifted_unless_the_model_has_an_encoder_and_a_decoder():
    t5 = transformers.AutoModelForSeq2SeqLM.from_config(transformers.AutoConfig.for_model(**T5))
    causal, batch = llama(), pad(tokens(2))
    causal.listener = torch.nn.Identity()
    causal.listener.config = t5.config
    for model in (t5, causal):
        log_probs = token_log_probs(model, batch)
        torch.testing.assert_close(-log_probs.sum() / log_probs.count_nonzero(), model(**batch).loss)


@pytest.mark.slow
def test_check_agrees_with_new_adapters(tmp_path):
    job = Scenario(llama, pairs(), pad_pairs)
    assert job.launch(tmp_path, *DPO, "model.lora.rank=2", "optim.lr=2", "mesh.pp=2", task=check)


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("objective=dpo data=instruct", "Set data=preference"),
        ("data=preference", "would learn the rejected answers"),
        ("objective=dpo data=preference loss._target_=a.b", "loss._target_: the objective computes"),
        ("objective=distill", "objective.teacher: none is given"),
        ("objective=dpo objective.alpha=0.5", "objective=dpo has only beta, reference"),
        ("objective.beta=0.5", "objective=model has no keys"),
        ("objective=dpo objective.beta=0", "above 0"),
    ],
)
def test_settings_that_do_not_go_together_are_refused(overrides, words):
    with pytest.raises(RefusedError, match=words):
        check_trainable(load_config(["model.name=a/b", "data.path=rows.jsonl", *overrides.split()]))


def test_rows_that_are_no_pairs_and_a_model_without_logits_are_refused():
    with pytest.raises(RefusedError, match="two rows of labels for each pair"):
        Scenario(llama, tokens(), pad).plan(*DPO)
    with pytest.raises(RefusedError, match="needs the model's logits"):
        Scenario(TinyLM, pairs(), lambda rows: {key: pad_pairs(rows)[key] for key in ("input_ids", "labels")}).plan(
            *DPO
        )
