"""Models and batches in which padding has a gradient or reaches the loss in a roundabout way, under the defaults."""

from collections import Counter
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional

from pipetrain.ir.nodes import is_collective, op_name
from pipetrain.utils.errors import RefusedError
from tests import families
from tests.compiler.parallel.packing.packed import WIDTH, Own, PackedStep, hf, pad, rows, shifted
from tests.compiler.parallel.packing.test_left_out import BATCH, BOTH, OTHER, Step, prompted
from tests.support import slow_among

pytestmark = pytest.mark.usefixtures("even_for_tiny_models")


class SideInput(Own):
    """Adds a second trained tensor to the tokens, which `read` reads too, padding and all."""

    def __init__(self, read):
        super().__init__()
        self.read, self.side = read, nn.Embedding(2, 2 * WIDTH)

    def forward(self, input_ids, attention_mask, labels):
        added, other = self.read(self.side(attention_mask))
        return shifted(self.head(self.embed(input_ids) + added), labels, None) + other.square().mean()


READS = {
    "penalty": lambda side: [side[..., :WIDTH]] * 2,
    "halves": lambda side: side.chunk(2, 2),
    "pooled": lambda side: ((half := side[..., :WIDTH]) + half.mean(1, keepdim=True), side.detach()),
}


@pytest.mark.parametrize("name", slow_among(READS, "pooled"))
def test_a_tensor_with_a_second_reader_keeps_its_gradient_in_the_padding(name):
    step = Step(partial(SideInput, READS[name]), BATCH, "pipeline.disabled_passes=[counted_rows]")
    step.assert_equals_plain(OTHER)
    assert step.variants.compiled.left_out == {"skip_padding"}


def max_pooled(logits, labels, mask):
    return functional.cross_entropy((logits * mask[..., None]).amax(1), mask.sum(1))


def trimmed(logits, labels, mask):
    longest = mask.sum(1).max().item()
    return shifted(logits[:, :longest], labels[:, :longest], mask)


def test_a_maximum_that_the_masked_padding_holds():
    Step(partial(Own, score=max_pooled), BATCH).assert_equals_plain(OTHER)


def test_a_later_batch_that_the_host_cannot_check():
    Step(partial(Own, score=trimmed), pad(rows([20, 20, 20]))).assert_equals_plain(pad(rows([9, 20, 4])))


def finitely_masked(query, key, value, mask, floor=-1e9):
    is_later = torch.ones(2 * [mask.shape[1]], dtype=torch.bool).triu(1)
    scores = (query @ key.mT).masked_fill(is_later, -1e9).masked_fill(mask[:, None, None] != 1, -1e9)
    return scores.clamp_min(floor).softmax(-1) @ value


def test_a_query_that_sees_no_key_attends_to_the_padding():
    step, batch = Step(partial(Own, finitely_masked), BATCH), prompted([3, 7, 4], [0, 0, 0])
    batch["attention_mask"][:, 0] = 2
    assert step.variants.compiled.left_out == BOTH
    step.assert_equals_plain(batch)


@pytest.mark.slow
def test_a_floor_under_the_scores_shows_the_padding_again():
    Step(partial(Own, partial(finitely_masked, floor=-1.0)), BATCH).assert_equals_plain(OTHER)


@pytest.mark.slow
def test_a_decoder_whose_source_is_empty():
    batch = pad(rows([5, 0, 7])) | {"labels": pad(rows([4, 4, 4]))["labels"]}
    Step(partial(hf, families.T5, "Seq2SeqLM", num_layers=1), batch).assert_equals_plain(batch)


class Custom(torch.autograd.Function):
    @staticmethod
    def forward(context, x, other, forward, backward):
        context.given, context.backward_code = (x.detach(), other.detach()), backward
        return forward(x, other)

    @staticmethod
    def backward(context, gradient):
        return *context.backward_code(gradient, *context.given), None, None


class WithCustom(Own):
    def __init__(self, backward):
        super().__init__(mix=lambda x: Custom.apply(x, self.weight, torch.mul, backward))
        self.weight = nn.Parameter(torch.randn(WIDTH))


BACKWARDS = {
    "reversed": lambda gradient, x, weight: (-2 * gradient.clamp(-0.01, 0.01) * x.sign(), (gradient * x).sum((0, 1))),
    "shifted": lambda gradient, x, weight: (gradient + 0.1, None),
    "centred": lambda gradient, x, weight: (gradient - gradient.mean(1, keepdim=True), None),
    "normalised": lambda gradient, x, weight: (gradient / x.abs().mean(), None),
    "hebbian": lambda gradient, x, weight: (gradient, (gradient * x + 0.01 * x * x).sum((0, 1))),
    "decorrelated": lambda gradient, x, weight: (gradient, (gradient * x).sum((0, 1)) + x.square().sum((0, 1))),
}


@pytest.mark.parametrize("name", slow_among(BACKWARDS, "shifted", "decorrelated"))
def test_backward_code_that_gives_padding_a_gradient_or_reads_it(name):
    step = Step(partial(WithCustom, BACKWARDS[name]), BATCH)
    step.assert_equals_plain(OTHER)
    assert step.variants.compiled.left_out == (BOTH if name == "reversed" else {"counted_rows"})


def auxiliary(x):
    """Trains on a loss that is not part of the one that the model returns."""
    return Custom.apply(x, x.square().mean(), lambda x, _: x.clone(), lambda gradient, *_: (gradient, torch.ones(())))


def test_a_loss_that_only_backward_code_knows():
    Step(partial(Own, mix=auxiliary), BATCH).assert_equals_plain(OTHER)
    with pytest.raises(RefusedError, match=r"backward code at .*counts.py:\d+ that may give padding a gradient"):
        PackedStep(partial(Own, mix=auxiliary), BATCH)


def straight_through(logits, labels, mask):
    masked = Custom.apply(logits, mask[..., None], torch.mul, lambda gradient, *_: (gradient, None))
    return functional.cross_entropy(masked.mean(1), mask.sum(1))


def test_a_mask_that_backward_code_ignores():
    Step(partial(Own, score=straight_through), BATCH).assert_equals_plain(OTHER)


@pytest.mark.slow
def test_a_variant_does_not_depend_on_the_batch_that_it_was_captured_on():
    first, few, many = prompted([5, 7], [2, 3]), prompted([6, 9], [5, 8]), prompted([6, 10], [1, 2])

    def collectives(*batches):
        step = Step(partial(hf, families.LLAMA, num_hidden_layers=1), first, "mesh.tp=2")
        *_, bound = (step.variants.bind(batch, 2, 0, training=True) for batch in batches)
        programs = bound.variant.stages[0].programs.values()
        return Counter(op_name(node) for program in programs for node in program.nodes if is_collective(node))

    assert collectives(few, many) == collectives(many)
