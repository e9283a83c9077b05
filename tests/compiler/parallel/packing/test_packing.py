"""Which models and losses can be packed, and that those give the padded step's loss and gradients."""

import math
import random
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional

from pipetrain.utils.errors import RefusedError
from tests import families
from tests.compiler.parallel.packing.packed import WIDTH, Own, PackedStep, hf, pad, rows

attend = functional.scaled_dot_product_attention
slow = partial(pytest.param, marks=pytest.mark.slow)
BATCH, OTHER = pad(rows([5, 2, 7]), width=7), pad(rows([1, 7, 4], seed=1), width=7)


def distance(query):
    places = torch.arange(query.shape[2])
    return places[:, None] - places


def windowed(query, key, value, mask, left=3, right=0):
    near = (distance(query) <= left) & (distance(query) >= -right)
    return attend(query, key, value, near & mask.bool()[:, None, None])


def biased(query, key, value, mask):
    return attend(query, key, value, (-0.5 * distance(query)).masked_fill(distance(query) < 0, -math.inf))


def written_out(query, key, value, mask):
    scores = query @ key.transpose(2, 3) / 4 + (1.0 - mask[:, None, None]) * -1e4
    return scores.softmax(-1) @ value


def by_einsum(query, key, value, mask):
    scores = torch.einsum("bhqd,bhkd->bhqk", query, key[:, :1].repeat(1, 2, 1, 1))
    return torch.einsum("bhqk,bhkd->bhqd", scores.masked_fill(distance(query) < 0, -math.inf).softmax(-1), value)


def unshifted(logits, labels, mask, **settings):
    return functional.cross_entropy(logits.transpose(1, 2), labels, **settings)


def by_row(logits, labels, mask):
    return unshifted(logits, labels, mask, reduction="none").sum(1).square().mean()


def gathered(logits, labels, mask):
    picked = logits[:, :-1].log_softmax(2).gather(2, labels[:, 1:, None].clamp(min=0))[..., 0]
    return -(picked * mask[:, 1:]).sum() / mask.sum()


def in_blocks(logits, labels, mask):
    blocks = zip(logits.flatten(0, 1).split(8), labels.flatten().split(8))
    losses = torch.cat(
        [block.logsumexp(1) + functional.cross_entropy(block, at, reduction="none") for block, at in blocks]
    )
    return losses.masked_fill(labels.flatten() < 0, 0).sum() / mask.sum()


def last_token(logits, labels, mask):
    return functional.cross_entropy(logits[torch.arange(len(mask)), mask.sum(1) - 1], labels[:, 0])


def pooled(logits, labels, mask):
    return functional.cross_entropy((logits * mask[..., None]).sum(1) / mask.sum(1, keepdim=True), labels[:, 0])


def test_any_lengths_on_either_side_equal_the_padded_step_with_few_graphs():
    draw = random.Random(0)
    step = PackedStep(partial(Own, windowed, unshifted), BATCH)
    for seed in range(40):
        lengths = [draw.choice([1, 2, draw.randint(1, 20)]) for _ in range(3)]
        step.assert_equals_plain(pad(rows(lengths, seed), draw.choice(["left", "right"]), width=5))
    assert step.variants.planned == 2  # the first batch's, and one for all other lengths


@pytest.mark.slow
def test_a_window_that_the_first_lengths_do_not_reach_is_found_later():
    step = PackedStep(partial(Own, partial(windowed, left=8)), BATCH)
    for lengths in ([5, 2, 1], [3, 14, 10]):
        step.assert_equals_plain(pad(rows(lengths)))


def test_samples_that_make_any_number_of_rows():
    PackedStep(Own, BATCH).assert_equals_plain(pad(rows([2, 6, 1, 4])))


def test_one_row_of_one_token():
    batch = pad(rows([1]), width=4)
    PackedStep(partial(Own, score=unshifted), batch).assert_equals_plain(batch)


def test_empty_rows_and_gated_activations():
    def mix(x):
        return functional.prelu(functional.glu(x.repeat(1, 1, 2)), torch.tensor([0.2]))

    step = PackedStep(partial(Own, score=partial(unshifted, reduction="sum"), mix=mix), BATCH)
    for lengths in ([0, 4, 0], [0, 0, 0]):
        step.assert_equals_plain(pad(rows(lengths), width=7))


@pytest.mark.parametrize(
    "score",
    [by_row, gathered, in_blocks, last_token, pooled, partial(unshifted, label_smoothing=0.1)],
    ids=lambda score: getattr(score, "__name__", "smoothed"),
)
def test_a_loss_that_leaves_the_padding_out(score):
    PackedStep(partial(Own, score=score), BATCH).assert_equals_plain(OTHER)


@pytest.mark.parametrize(
    ("attention", "reason"),
    [
        (partial(windowed, left=6, right=2), None),
        (biased, "its mask is not"),
        (written_out, "it runs as matmuls"),
        (by_einsum, "it runs as matmuls"),
    ],
    ids=["both sides", "biased", "written out", "einsum"],
)
def test_attention_is_packed_or_the_plan_says_why_not(attention, reason):
    step = PackedStep(partial(Own, attention), BATCH)
    step.assert_equals_plain(OTHER)
    notes = [note for note in step.plan.notes if "keeps the padding" in note]
    assert [reason in note for note in notes] == [True] * bool(reason) and step.ops["packed_attention"] == (not reason)


def family(kind, **settings):
    return partial(hf, families.LLAMA, model_type=kind, pad_token_id=0, bos_token_id=1, eos_token_id=2, **settings)


@pytest.mark.parametrize(
    "model",
    [
        slow(partial(hf, families.MIXTRAL, num_hidden_layers=1), id="experts with a router loss"),
        slow(partial(hf, families.BERT, "MaskedLM"), id="bert"),
        slow(partial(hf, families.T5, "Seq2SeqLM"), id="t5"),
        slow(family("llama", attn_implementation="eager"), id="eager"),
        slow(family("gemma3_text", head_dim=8, sliding_window=4), id="gemma3"),
        slow(family("opt", ffn_dim=32, word_embed_proj_dim=16, dropout=0.0), id="positions from the mask"),
        slow(family("bloom"), id="alibi"),
    ],
)
def test_a_family(model):
    PackedStep(model, BATCH).assert_equals_plain(OTHER)


def test_a_llama_is_packed_from_end_to_end_and_its_head_still_fused():
    model = family("llama", vocab_size=8192, num_hidden_layers=1)
    step = PackedStep(model, BATCH, "pipeline.disabled_passes=[counted_rows]")
    step.assert_equals_plain(OTHER)
    assert not step.ops["_log_softmax"] and step.ops["packed_attention"]
    assert step.ops["index_select"] == 4  # the ids, the labels and two rotary tables are packed, and nothing unpacked


@pytest.mark.parametrize("mask", [slow(BATCH["attention_mask"]), torch.ones(3, 7).long()], ids=["padded", "all ones"])
def test_changing_the_first_row_leaves_the_second_s_logits_alone(mask):
    def llama():
        model = family("llama", num_hidden_layers=1)()
        model.loss_function = lambda logits, labels, **_: (logits.sin() * (labels >= 0)[..., None]).sum()
        return model

    batch = BATCH | {"attention_mask": mask, "labels": BATCH["labels"].index_fill(0, torch.tensor([0, 2]), -100)}
    step, changed = PackedStep(llama, batch), batch["input_ids"].clone()
    changed[0, :5] = 7
    step.assert_equals_plain(batch)
    assert step.run(batch)[0] == step.run(batch | {"input_ids": changed})[0]


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0]


def shifting(x):
    return torch.cat([x[:, -1:], x[:, :-1]], 1)


NEXT = {"head_dim": 8, "num_experts": 2, "num_experts_per_tok": 1, "linear_num_value_heads": 16}


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (family("qwen3_next", num_hidden_layers=1, **NEXT), r"layers.0.linear_attn \(.*\) works across positions"),
        slow(family("mamba"), r"layers.0.mixer \(.*\) works across positions"),
        slow(family("lfm2", full_attn_idxs=[1]), r"layers.0.conv \(.*\) works across positions"),
        (lambda: Own(mix=Recurrent(WIDTH, WIDTH, batch_first=True)), r"mix \(.*test_packing.py:\d+\) works across"),
        (partial(Own, mix=shifting), "works across positions with slice"),
        (partial(Own, mix=lambda x: x.cumsum(1)), "works across positions with cumsum"),
        (partial(Own, lambda *heads: attend(*heads[:3])), "lets tokens attend to padding"),
        (partial(Own, score=lambda logits, *_: logits.mean()), "lets padded positions count"),
        (partial(Own, score=lambda logits, *_: logits[:, -1].mean()), "reads a padded position"),
    ],
    ids=["qwen3-next", "mamba", "lfm2", "lstm", "shift", "cumsum", "no mask", "mean", "last position"],
)
def test_a_model_whose_rows_or_padding_would_leak_is_refused(model, message):
    with pytest.raises(RefusedError, match=message):
        PackedStep(model, BATCH)


def test_a_later_microbatch_in_which_padding_counts_is_refused():
    step = PackedStep(Own, BATCH)
    with pytest.raises(RefusedError, match="lets padded positions count"):
        step.run(OTHER | {"labels": OTHER["input_ids"]})
    with pytest.raises(RefusedError, match="lets tokens attend to padding"):
        step.run(pad(rows([1, 7, 4]), "left"))


@pytest.mark.slow
def test_a_mask_that_only_the_device_has_is_checked_there():
    step = PackedStep(partial(Own, lambda *given: written_out(*given[:3], given[3].roll(1, 0)), unshifted), BATCH)
    with pytest.raises(RuntimeError, match="lets tokens attend to padding"):
        step.run(BATCH)


@pytest.mark.slow
def test_a_window_over_a_gap_is_refused():
    gap = BATCH["attention_mask"].index_fill(1, torch.tensor([1]), 0)
    batch = BATCH | {"attention_mask": gap, "labels": BATCH["labels"].masked_fill(gap == 0, -100)}
    PackedStep(partial(Own, partial(windowed, left=9), unshifted), batch).assert_equals_plain(batch)
    with pytest.raises(RefusedError, match="window spans padding"):
        PackedStep(partial(Own, windowed, unshifted), batch)


@pytest.mark.slow
def test_without_a_mask_the_plan_says_that_nothing_is_packed():
    step = PackedStep(
        family("llama", num_hidden_layers=1), {"input_ids": BATCH["input_ids"], "labels": BATCH["labels"]}
    )
    assert any("data.packing changes nothing" in note for note in step.plan.notes)
