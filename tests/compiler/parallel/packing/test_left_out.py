"""The passes that leave padding and uncounted rows out unasked: they do less work, and change no result."""

import random
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional

from pipetrain.ir.nodes import op_name
from pipetrain.ir.plan import Kind
from tests import families
from tests.compiler.parallel.packing.packed import WIDTH, Own, PackedStep, hf, pad, rows, shifted
from tests.compiler.parallel.packing.test_packing import by_row, family, gathered, unshifted, written_out
from tests.support import slow_among

Step = partial(PackedStep, packing=False)
BOTH = {"counted_rows", "skip_padding"}


pytestmark = pytest.mark.usefixtures("even_for_tiny_models")


def prompted(lengths, prompts, seed=0, **settings):
    batch = pad(rows(lengths, seed), **settings)
    for labels, mask, prompt in zip(batch["labels"], batch["attention_mask"], prompts):
        labels[mask.cumsum(0) <= prompt] = -100
    return batch


BATCH, OTHER = prompted([5, 2, 7], [3, 1, 4]), prompted([3, 7, 6], [3, 2, 5], seed=1)


def work(step, batch):
    bound = step.variants.bind(batch, step.samples, 0, training=True)
    return bound.variant.work(bound.values)


def matmul_rows(step, batch):
    """Those of each forward matmul, as it runs."""
    found = []

    class Watch(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm):
                found.append(len(args[-2]))
            return op(*args, **kwargs or {})

    programs = step.variants.bind(batch, step.samples, 0, training=True).variant.stages[0].programs
    with Watch():
        step.run(batch)
    return found[: sum(op_name(node) in ("mm", "addmm") for node in programs[Kind.FORWARD].nodes)]


def test_a_decoder_runs_on_its_tokens_and_after_its_last_attention_on_those_that_count():
    step = Step(family("qwen2", num_hidden_layers=2, tie_word_embeddings=True), BATCH)
    step.assert_equals_plain(OTHER)
    assert matmul_rows(step, OTHER) == [16] * (7 + 3) + [6] * (4 + 1)
    step.assert_equals_plain(OTHER, training=False)


def test_any_lengths_prompts_and_sides_equal_the_plain_step_with_few_graphs():
    draw, step = random.Random(0), Step(partial(Own, written_out_causal), BATCH)
    for seed in range(40):
        lengths = [draw.choice([2, draw.randint(2, 20)]) for _ in range(3)]
        prompts = [draw.randint(0, length - (row == 0)) for row, length in enumerate(lengths)]
        step.assert_equals_plain(prompted(lengths, prompts, seed, side=draw.choice(["left", "right"]), width=5))
    assert step.variants.planned <= 5  # of which two are for batches whose padding predicts a first token


def written_out_causal(query, key, value, mask):
    visible = mask.bool()[:, None, None] & torch.ones(2 * [mask.shape[1]], dtype=torch.bool).tril()
    return functional.scaled_dot_product_attention(query, key, value, visible)


def sequence_first(logits, labels, mask):
    return functional.cross_entropy(logits.transpose(0, 1)[:-1].flatten(0, 1), labels.t()[1:].flatten())


def capped(logits, labels, mask):
    return shifted(3 * torch.tanh(logits / 3), labels, mask)


def with_z_loss(logits, labels, mask):
    return shifted(logits, labels, mask) + logits.logsumexp(2).square().mean()


def two_tokens_ahead(logits, labels, mask):
    return shifted(logits, labels, mask) + shifted(logits[:, :-1], labels[:, 1:], mask)


def in_halves(logits, labels, mask):
    halves = zip(logits.flatten(0, 1).chunk(2), labels.flatten().chunk(2))
    return sum(functional.cross_entropy(*half, reduction="sum") for half in halves)


LOSSES = {
    "in halves": (in_halves, {"skip_padding"}),
    "sliced": (shifted, BOTH),
    "classes second": (unshifted, BOTH),
    "by row": (by_row, BOTH),
    "sequence first": (sequence_first, BOTH),
    "capped": (capped, BOTH),
    "weighted": (lambda *given: unshifted(*given, weight=torch.arange(families.VOCABULARY) + 1.0), BOTH),
    "smoothed": (partial(unshifted, label_smoothing=0.1), {"skip_padding"}),
    "gathered": (gathered, {"skip_padding"}),
    "two tokens ahead": (two_tokens_ahead, {"skip_padding"}),
    "z-loss": (with_z_loss, set()),
}


@pytest.mark.parametrize("name", slow_among(LOSSES, *LOSSES.keys() - {"sliced", "by row", "z-loss", "in halves"}))
def test_only_what_cannot_reach_the_loss_is_left_out(name):
    score, passes = LOSSES[name]
    step = Step(partial(Own, score=score), BATCH, "train.loss_weight=samples")
    step.assert_equals_plain(OTHER)
    assert step.variants.compiled.left_out == passes
    assert any("The padding is computed, because" in note for note in step.plan.notes) == (name == "z-loss")
    assert not any("failed" in note for note in step.plan.notes)


def test_a_batch_whose_padding_counts_keeps_it():
    step, batch = Step(Own, BATCH), prompted([3, 7, 6], [3, 2, 5])
    packed = work(step, batch)
    batch["labels"][0, -1] = 5
    step.assert_equals_plain(batch)
    assert work(step, batch) > 1.2 * packed


@pytest.mark.slow
def test_a_mask_that_only_the_device_could_check_keeps_the_padding():
    step = Step(partial(Own, written_out), BATCH)
    step.assert_equals_plain(OTHER)
    assert step.variants.compiled.left_out == {"counted_rows"}


@pytest.mark.parametrize("is_asked", [False, True])
def test_a_batch_in_which_nothing_counts_and_whose_first_token_is_padding(is_asked):
    model = partial(Own, written_out_causal, partial(unshifted, reduction="sum"))
    step = PackedStep(model, BATCH, packing=is_asked)
    step.assert_equals_plain(prompted([2, 7, 3], [2, 7, 3], side="left"))
    assert step.variants.planned == 1


def test_a_run_that_begins_with_full_rows_leaves_work_out_later():
    full = prompted([20, 20, 20], [0, 0, 0])
    step, batch = Step(Own, full), prompted([9, 20, 4], [3, 10, 1])
    assert not step.variants.compiled.left_out and step.variants.planned == 1
    step.assert_equals_plain(batch)
    assert matmul_rows(step, batch) == [33, 19, 19]


def test_memory_is_planned_as_if_every_token_counted():
    few, many = (Step(Own, batch).plan.stages[0].cost for batch in (BATCH, prompted([7, 5, 7], [1, 0, 1])))
    assert few.forward < many.forward and few.activation_bytes == many.activation_bytes


@pytest.mark.parametrize("name", sorted(BOTH))
@pytest.mark.slow
def test_each_pass_can_be_disabled(name):
    step = Step(Own, BATCH, f"pipeline.disabled_passes=[{name}]")
    step.assert_equals_plain(OTHER)
    assert step.variants.compiled.left_out == BOTH - {name}


@pytest.mark.parametrize(
    "model",
    [
        partial(Own, mix=lambda x: x.cumsum(1)),
        partial(Own, mix=lambda x: nn.functional.conv1d(x.mT, torch.ones(WIDTH, WIDTH, 3) / 9, padding=1).mT),
        pytest.param(
            partial(
                hf,
                families.LLAMA,
                "MaskedLM",
                model_type="bert",
                **{"hidden_dropout_prob": 0.0} | {"attention_probs_dropout_prob": 0.0},
            ),
            marks=pytest.mark.slow,
        ),
    ],
    ids=["running sum", "convolution", "bert"],
)
@pytest.mark.slow
def test_a_model_that_mixes_positions_still_skips_its_head(model):
    step = Step(model, BATCH)
    step.assert_equals_plain(OTHER)
    assert "counted_rows" in step.variants.compiled.left_out
