"""ZeRO-2 and ZeRO-3: weights and gradients are whole only while their block runs."""

from functools import partial

import pytest
import torch
from torch import nn

from pipetrain.ir.plan import Kind
from pipetrain.schedule import predict
from pipetrain.utils.errors import RefusedError
from tests import families
from tests.compiler.memory import each, weigh
from tests.support import Scenario, assert_equals_plain, assert_same, train_plain
from tests.toys import TinyLM, pad, tokens

REPLICAS = "mesh.pp=1", "mesh.dp=2"
WIDE = partial(TinyLM, layers=8, width=256)
BLOCK_BYTES = 4 * sum(parameter.numel() for parameter in WIDE().blocks[0].parameters())


def test_a_rank_holds_its_shards_and_two_blocks_as_the_plan_says(tmp_path):
    job = Scenario(WIDE, tokens(length=2))
    configs = [job.config(*REPLICAS, f"mesh.zero={zero}") for zero in (1, 2, 3)]
    levels = [ranks[0] for ranks in job.launch(tmp_path, *REPLICAS, task=partial(each, weigh, configs))]
    # Weights and gradients: of the 8 blocks, what lasts and what passes. A block's activations are far smaller.
    for level, blocks in zip(levels, (8 + 8, 8 + 4 + 2, 4 + 2 + 4 + 2)):
        assert level.measured / BLOCK_BYTES == pytest.approx(blocks + 0.5, abs=0.5)
        assert level.predicted == pytest.approx(level.measured, rel=0.03)


def test_a_pipeline_rank_keeps_its_gathered_weights_only_where_they_fit():
    def gathers(*settings):
        plan = job.plan("mesh.dp=2", "mesh.zero=3", "pipeline.split=[blocks.3]", "optim=adamw", *settings)
        return [sum(job.kind is Kind.GATHER and not job.during for job in jobs) for jobs in plan.jobs], plan

    job = Scenario(WIDE, tokens())
    once, kept = gathers()
    assert once == [1 + 3, 5 + 1] and not any(job.during is Kind.FORWARD for jobs in kept.jobs for job in jobs)
    once, tight = gathers(f"hardware.memory_gib={(max(predict(kept).peak_bytes) - 1) / 2**30}")
    assert once == [4, 0] and max(predict(tight).peak_bytes) <= tight.memory_limit
    assert "On pipeline rank 1, the weights are gathered a block at a time, for each microbatch." in tight.notes
    assert gathers("mesh.keep_gathered=false")[0] == [0, 0]


def test_cuda_graphs_are_refused_by_the_plan():
    with pytest.raises(RefusedError, match=r"cuda_graph.enabled=false, or mesh.zero=1"):
        Scenario(TinyLM, tokens()).plan("mesh.dp=2", "mesh.zero=3", "hardware=h100", "cuda_graph.enabled=true")


class Shuffled(TinyLM):
    """Short batches run the blocks backwards, use a layer that long ones do not, and leave one out."""

    def __init__(self):
        super().__init__(layers=4, tied=True)
        self.sometimes, self.scale = nn.Linear(16, 16), nn.Parameter(torch.zeros(16))
        self.blocks[2].up.requires_grad_(False)

    def hidden(self, input_ids):
        x = self.embed(input_ids) * self.scale.exp()
        for block in self.blocks if input_ids.shape[1] > 5 else (*self.blocks[:0:-1], self.sometimes):
            x = block(x)
        return x


@pytest.mark.parametrize(
    "layout",
    [pytest.param(["mesh.pp=1", "mesh.zero=3"], marks=pytest.mark.slow), ["mesh.zero=3", "pipeline.schedule=zb_h1"]],
)
def test_replicas_may_use_the_blocks_in_different_orders_or_not_at_all(tmp_path, layout):
    rows = tokens(11, length=[8, 4, 4, 8, 4])
    settings = "train.microbatch_size=1", "train.batch_size=5", "train.epochs=1", "train.clip_norm=0.5"
    settings += "mesh.dp=2", "mesh.keep_gathered=false", *layout
    assert_equals_plain(tmp_path, Shuffled, rows, *settings, eval_samples=rows[:6])


def test_two_pipeline_ranks_each_gather_their_own_copy_of_a_frozen_weight(tmp_path):
    def model():
        module = TinyLM(layers=2, tied=True)
        module.embed.requires_grad_(False)
        return module

    assert_equals_plain(tmp_path, model, tokens(), "mesh.dp=2", "mesh.zero=3")


def test_adapters_and_a_new_head_start_and_end_as_without_zero(tmp_path):
    def classifier():
        import peft
        import transformers

        config = transformers.AutoConfig.for_model(**families.LLAMA, num_labels=3, pad_token_id=0)
        base = transformers.AutoModelForSequenceClassification.from_config(config)
        return peft.get_peft_model(base, peft.LoraConfig(r=2, task_type="SEQ_CLS", init_lora_weights=False))

    rows = families.samples("labelled text")
    ours = assert_equals_plain(tmp_path, classifier, rows, *REPLICAS, "mesh.zero=3", "pipeline.recompute=full")
    frozen = [name for name in ours.weights if "base_layer" in name or "embed" in name]
    assert frozen and all(torch.equal(ours.weights[name], ours.start[name]) for name in frozen)


def test_all_work_on_weights_alone_waits_for_their_gather(tmp_path):
    """A norm's kernel is given a contiguous weight, and a parametrization computes one."""

    def model():
        built = families.UNet(widths=(4, 8))
        nn.utils.parametrizations.weight_norm(built.head)
        return built

    assert_equals_plain(tmp_path, model, families.samples("segmented image"), *REPLICAS, "mesh.zero=3")


def test_a_checkpoint_moves_between_layouts(tmp_path):
    def model():
        built = families.lively(families.GPT2, n_layer=1)
        built.transformer.wpe.requires_grad_(False), built.transformer.h[0].attn.c_proj.requires_grad_(False)
        return built

    layouts = [
        ("mesh.pp=1", "mesh.dp=3", "mesh.zero=3"),
        ("mesh.pp=1", "mesh.tp=2"),
        ("mesh.pp=1", "mesh.dp=2", "mesh.tp=2", "mesh.zero=3"),
        ("mesh.pp=2",),
    ]
    job, settings = Scenario(model, tokens(32), pad), ("optim=adamw", "optim.lr=0.01", "optim.eps=1e-3")
    for steps, layout in enumerate(layouts, 1):
        ours = job.train(tmp_path, *layout, *settings, f"train.steps={steps}")
    assert_same(ours, train_plain(job, job.config(*settings, "train.steps=4")), 1e-3)
