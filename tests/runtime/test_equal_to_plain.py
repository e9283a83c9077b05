"""The update is that of plain PyTorch, whatever the mesh and the schedule."""

from functools import partial

import pytest
import torch
from torch import nn

from tests.support import Scenario, assert_equals_plain, slow_among
from tests.toys import TinyLM, llama, pad, tokens

SCHEDULES = ["1f1b", "gpipe", "eager_1f1b", "interleaved", "zb_h1", "zb_v", "auto"]
# Every rank traces the whole model, so a test's time goes with its layers times its ranks.
SHALLOW = partial(TinyLM, layers=2)
TIED_LLAMA = partial(llama, num_hidden_layers=1, tie_word_embeddings=True)


class Reusing(TinyLM):
    """Tied embeddings, a block that runs first and last, and a skip over all the others."""

    def __init__(self):
        super().__init__(layers=3, tied=True)

    def forward(self, input_ids, labels):
        first = self.blocks[0](self.embed(input_ids))
        x = first
        for block in self.blocks[1:]:
            x = block(x)
        return self.score(self.blocks[0](x + first) / 4, labels)


@pytest.mark.parametrize("pp", [1, 2, 4])
@pytest.mark.parametrize("microbatches", [1, 2, 8])
def test_gradients_are_scaled_once(tmp_path, pp, microbatches):
    assert_equals_plain(tmp_path, SHALLOW, tokens(), f"mesh.pp={pp}", f"train.microbatch_size={8 // microbatches}")


@pytest.mark.parametrize("dp", [1, 2])
def test_microbatches_count_by_their_labels(tmp_path, dp):
    samples = tokens(8, length=16, counted=[1, 3, 15, 0])
    assert_equals_plain(tmp_path, SHALLOW, samples, f"mesh.dp={dp}", "train.batch_size=4", "train.microbatch_size=1")


def test_a_step_without_labels_is_skipped_and_keeps_its_scale(tmp_path):
    samples = tokens(6, counted=[4, 4, 0, 0, 4, 4])
    overrides = "train.batch_size=2", "train.steps=3", "amp=fp16", "amp.init_scale=64"
    ours = assert_equals_plain(tmp_path, SHALLOW, samples, *overrides)
    assert [(line["skipped"], line["loss_scale"]) for line in ours.metrics] == [(False, 64), (True, 64), (False, 64)]


def test_clipping_uses_the_norm_of_all_stages(tmp_path):
    def lopsided():
        model = TinyLM()
        model.embed.weight.register_hook(lambda gradient: gradient * 100)
        return model

    ours = assert_equals_plain(tmp_path, lopsided, tokens(), "train.clip_norm=0.5")
    assert ours.metrics[0]["grad_norm"] > 5


@pytest.mark.parametrize("layout", [["mesh.pp=2"], ["mesh.pp=1"], ["mesh.pp=2", "pipeline.schedule=zb_v"]])
def test_tied_weights_stay_one(tmp_path, layout):
    overrides = "optim=adamw", "optim.lr=0.01", "train.clip_norm=0.5", "train.steps=3"
    ours = assert_equals_plain(tmp_path, partial(SHALLOW, tied=True), tokens(), *layout, *overrides)
    assert len({"embed.weight", "head.weight"} & set(ours.weights)) == 1


@pytest.mark.parametrize("schedule", slow_among(SCHEDULES, "gpipe", "auto"))
def test_every_schedule_takes_any_microbatch_count(tmp_path, schedule):
    # Microbatches of a batch of 5: 5, then 3 in the short last batch; of a batch of 2: 2, then 1.
    common = "mesh.pp=4", f"pipeline.schedule={schedule}", "train.microbatch_size=1", "launch.blocking=true"
    assert_equals_plain(tmp_path / "a", Reusing, tokens(8), *common, "train.batch_size=5")
    assert_equals_plain(tmp_path / "b", Reusing, tokens(3), *common, "train.batch_size=2")


@pytest.mark.parametrize("chunks", [2, 3])
def test_alike_messages_between_two_ranks_are_not_mixed_up(tmp_path, chunks):
    split = ",".join(f"blocks.{index}" for index in range(1, 2 * chunks))
    overrides = "pipeline.schedule=interleaved", f"pipeline.chunks={chunks}", f"pipeline.split=[{split}]"
    assert_equals_plain(tmp_path, partial(TinyLM, layers=2 * chunks), tokens(), *overrides)


@pytest.mark.parametrize("schedule", ["zb_h1", "zb_v"])
def test_split_backward_with_a_reused_layer_and_replicas(tmp_path, schedule):
    assert_equals_plain(tmp_path, Reusing, tokens(), "mesh.dp=2", f"pipeline.schedule={schedule}")


@pytest.mark.parametrize("zero", [0, 2, 3])
def test_zero_levels_on_a_tied_llama(tmp_path, zero):
    overrides = "mesh.dp=2", f"mesh.zero={zero}", "train.clip_norm=0.5", "mesh.bucket_mb=0.01", "+optim.momentum=0.9"
    samples = tokens(counted=[1, 7, 3, 0, 5])
    ours = assert_equals_plain(tmp_path, TIED_LLAMA, samples, *overrides)
    assert ours.metrics[0]["grad_norm"] > 0.5


@pytest.mark.parametrize("zero", [0, 3])
def test_a_last_batch_too_short_for_every_replica(tmp_path, zero):
    overrides = "mesh.pp=1", "mesh.dp=3", f"mesh.zero={zero}", "train.batch_size=6", "train.clip_norm=0.5"
    assert_equals_plain(tmp_path, TIED_LLAMA, tokens(7, counted=[2, 7, 4]), *overrides)


@pytest.mark.parametrize("amp", [["amp=bf16"], ["amp=fp16", "amp.init_scale=1024"]])
def test_half_precision(tmp_path, amp):
    assert_equals_plain(tmp_path, TIED_LLAMA, tokens(), *amp)


def test_middle_stages_see_the_mask_as_lengths_change(tmp_path):
    samples = tokens(15, length=[5, 3, 9, 9, 1, 1, 12, 7])
    overrides = "mesh.pp=4", "train.epochs=1"
    assert_equals_plain(tmp_path, llama, samples, *overrides, collate=pad, eval_samples=samples[:5])


@pytest.mark.parametrize("trained", ["embed", "head"])
def test_what_gets_no_gradient_is_not_decayed(tmp_path, trained):
    class Partly(TinyLM):
        def __init__(self):
            super().__init__(layers=2)
            self.requires_grad_(False)
            getattr(self, trained).requires_grad_(True)
            self.unused, self.cut_off = nn.Linear(4, 4), nn.Linear(16, 16)

        def forward(self, input_ids, labels):
            x = self.hidden(input_ids)
            return self.score(x + self.cut_off(x).detach(), labels)

    ours = assert_equals_plain(tmp_path, Partly, tokens(), "mesh.pp=4", "optim=adamw", "optim.weight_decay=0.5")
    moved = [name for name, tensor in ours.weights.items() if not torch.equal(tensor, ours.start[name])]
    assert moved == [f"{trained}.weight"]


def test_norms_and_biases_can_be_left_out_of_decay(tmp_path):
    overrides = "+optim.weight_decay=0.5", "train.decay=matrices", "mesh.dp=2", "mesh.zero=1"
    assert_equals_plain(tmp_path, SHALLOW, tokens(), *overrides)


def test_starting_weights_do_not_depend_on_the_layout(tmp_path):
    job = Scenario(TinyLM, tokens())
    runs = [job.train(tmp_path / str(pp), f"mesh.pp={pp}", "optim.lr=0", "train.steps=1").weights for pp in (1, 2, 4)]
    assert all(torch.equal(run[name], runs[0][name]) for run in runs for name in runs[0])
    assert len({float(runs[0][f"blocks.{index}.up.weight"].sum()) for index in range(4)}) == 4
