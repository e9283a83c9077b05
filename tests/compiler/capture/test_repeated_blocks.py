"""A replayed block gets the ops that tracing it would give, and one that only looks like another is traced."""

import re
from collections import Counter
from functools import partial
from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.data import default_collate

from pipetrain.compiler.capture.capture import Capturer
from pipetrain.compiler.capture.guards import Guard
from pipetrain.compiler.capture.repeated_blocks.template import Template
from pipetrain.compiler.capture.tracer import Tracer
from pipetrain.compiler.passes.simplify import simplify
from pipetrain.config.schema import Config
from pipetrain.ir.batch import FlatBatch
from pipetrain.ir.graph import accumulations, evaluate, fingerprints, origin
from pipetrain.ir.nodes import Source, input_name, layout, tensors
from pipetrain.trainer.build import build_objective
from pipetrain.utils.errors import RefusedError
from pipetrain.utils.torch_private import FakeTensorMode
from tests.support import Scenario
from tests.toys import TinyLM, llama, pad, tokens, vectors

CPU = torch.device("cpu")
DEPTH, ODD = 5, 3  # the block that may differ


class Layer(nn.Module):
    def __init__(self, act, index):
        super().__init__()
        self.act, self.index, self.is_odd, self.linear = act, index, index == ODD, nn.Linear(8, 8)
        self.register_buffer("average", torch.zeros(8))

    def forward(self, x, notes):
        return self.act(self, x, notes)


def simply(layer, x, notes):
    return layer(x, notes)


class Stack(nn.Module):
    def __init__(self, act, call=simply):
        super().__init__()
        self.first, self.call = nn.Linear(8, 8), call
        self.layers = nn.ModuleList(Layer(act, index) for index in range(DEPTH))

    def forward(self, x, labels):
        x, notes = self.first(x), []
        for layer in self.layers:
            x = self.call(layer, x, notes)
        return functional.cross_entropy(sum(notes, x), labels)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        with torch.enable_grad():
            return x.tanh()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def plain(self, x, notes):
    return x + self.linear(x).tanh()


def in_place_inside(self, x, notes):
    y = functional.dropout(self.linear(x), 0.5)
    y[:, :4] *= torch.tensor(2.0)
    return y.t().contiguous().t()


def scaled_by_index(self, x, notes):
    return self.linear(x) * (1 / (1 + self.index))


def two_kinds(self, x, notes):
    return self.linear(x).tril(1 + self.index % 2)


def other_zero(self, x, notes):
    return self.linear(x).copysign(-0.0 if self.is_odd else 0.0)


def other_operand(self, x, notes):
    y = self.linear(x)
    return y * (x if self.is_odd else y)


def other_result(self, x, notes):
    y = self.linear(x)
    return (y.sin(), y.cos())[self.is_odd]


def stops_early(self, x, notes):
    y = self.linear(x)
    return y if self.is_odd else y.tanh()


def custom_function(self, x, notes):
    return (Reversed.apply if self.is_odd else torch.Tensor.tanh)(self.linear(x))


def without_gradient(self, x, notes):
    with torch.set_grad_enabled(self.is_odd):
        y = self.linear(x)
    return x + y


def in_autocast(self, x, notes):
    with torch.autocast("cpu", enabled=not self.is_odd, cache_enabled=False):
        return self.linear(x).float()


def checkpoints_inside(self, x, notes):
    return (checkpoint(self.linear, x, use_reentrant=False) if self.index % 2 else self.linear(x)).tanh()


def gradient_hook(self, x, notes):
    y = self.linear(x)
    y.register_hook(lambda gradient: gradient * self.index)
    return y


def keeps_a_tensor(self, x, notes):
    y = self.linear(x)
    notes += [y] * self.is_odd
    return y.tanh()


def marks_its_result(self, x, notes):
    y = self.linear(x) * getattr(x, "scale", 1)
    y.scale = 2
    return y


def changes_its_input(self, x, notes):
    return x.add_(self.linear(x.detach().clone()))


def changes_a_buffer(self, x, notes):
    self.average.add_(x.detach().mean(0))
    return self.linear(x)


def swallows_errors(self, x, notes):
    try:
        return self.linear(x) * (1 + self.is_odd)
    except BaseException:
        return x


def branches_on_a_constant(self, x, notes):
    return self.linear(x) * (2 if notes.pop().sum() > ODD else 3)


def with_constant(layer, x, notes):
    return layer(x, [torch.ones(2) * layer.index])


def attends(self, x, notes):
    y = self.linear(x)[None, None]
    return functional.scaled_dot_product_attention(y, y, y, notes[0][None])[0, 0]


def with_window(layer, x, notes):
    return layer(x, [torch.ones(4, 4, dtype=torch.bool).tril().triu(-1 if layer.is_odd else -4)])


def returns_two(self, x, notes):
    return x.tanh(), self.linear(x)


def using_one_or_both(layer, x, notes):
    first, second = layer(x, notes)
    return first if layer.is_odd else first + second


def returns_aliases(self, x, notes):
    y = self.linear(x)
    return y, y[:]


def changing_an_alias(layer, x, notes):
    first, second = layer(x, notes)
    second.mul_(2)
    return first


def checkpointed(layer, x, notes):
    return checkpoint(layer, x, notes, use_reentrant=layer.index % 2 == 0)


def with_penalty(layer, x, notes):
    y = layer(x, notes)
    notes += torch.autograd.grad(y.sum(), x, create_graph=True) if layer.is_odd else []
    return y


def returns_an_operand_too(self, x, notes):
    y = self.linear(x)
    return y.tanh(), y


def hooking_the_operand(layer, x, notes):
    result, operand = layer(x, notes)
    operand.register_hook(torch.sign)
    return result + operand


def differentiating_by_the_operand(layer, x, notes):
    result, operand = layer(x, notes)
    notes += torch.autograd.grad((result + operand).sum(), operand, retain_graph=True)
    return result


def hooking_the_last_op(layer, x, notes):
    y = layer(x, notes)
    y.grad_fn.register_hook(lambda given, _: (given[0] * 2, *given[1:]))
    return y


def batch_of(samples, collate=default_collate):
    return FlatBatch.of(collate(samples), len(samples))


def captured(model, batches, *, replays, training=True):
    """The last batch's graph, and how many blocks were copied into it."""
    capturer = Capturer(build_objective(model, Config(), CPU), CPU, replay_blocks=replays)
    with patch.object(Template, "copy_forward", autospec=True, side_effect=Template.copy_forward) as copy:
        step = [capturer(batch, training) for batch in batches][-1]
    places = [call.args[2][0] for call in copy.call_args_list if call.args[1][0].graph is step.graph]
    return step, len({re.search(r"\d+", place.module)[0] for place in places})


def contents(step):
    simplify(step, None)
    step.remove_dead()
    names = fingerprints(step.graph.nodes)
    ops = Counter((names[node], node.target, origin(node), *map(layout, tensors(node))) for node in step.ops())
    return ops, step.module_starts


def assert_same_graph(model, batches, copies, **options):
    (replayed, count), (traced, _) = (captured(model, batches, replays=each, **options) for each in (True, False))
    (ops, starts), (traced_ops, traced_starts) = contents(replayed), contents(traced)
    assert (ops - traced_ops, traced_ops - ops, starts) == ({}, {}, traced_starts)
    assert count == copies
    return replayed


@pytest.mark.parametrize(
    ("act", "call", "copies"),
    [
        (plain, simply, 4),
        (in_place_inside, simply, 3),
        (plain, checkpointed, 4),
        (scaled_by_index, simply, 0),
        (two_kinds, simply, 3),
        (other_zero, simply, 3),
        (other_operand, simply, 3),
        (other_result, simply, 3),
        (stops_early, simply, 3),
        (custom_function, simply, 3),
        (without_gradient, simply, 3),
        (in_autocast, simply, 3),
        (checkpoints_inside, simply, 3),
        (gradient_hook, simply, 0),
        (keeps_a_tensor, simply, 0),
        (marks_its_result, simply, 0),
        (changes_its_input, simply, 0),
        (changes_a_buffer, simply, 0),
        (swallows_errors, simply, 3),
        (branches_on_a_constant, with_constant, 0),
        (attends, with_window, 3),
        (returns_two, using_one_or_both, 0),
        (returns_aliases, changing_an_alias, 0),
        (plain, with_penalty, 0),
        (plain, hooking_the_last_op, 0),
        (returns_an_operand_too, hooking_the_operand, 0),
        (returns_an_operand_too, differentiating_by_the_operand, 0),
    ],
)
def test_the_graph_is_that_of_tracing_every_block(act, call, copies):
    assert_same_graph(Stack(act, call), [batch_of(vectors(4))], copies)


CHANGES = {
    "frozen": (lambda layer: layer.linear.bias.requires_grad_(False), 3),
    "weight hook": (lambda layer: layer.linear.weight.register_hook(torch.sign), 4),
    "forward hook": (lambda layer: layer.linear.register_forward_hook(lambda *given: given[2] * 2), 3),
    "backward hook": (lambda layer: layer.register_full_backward_hook(lambda *given: (given[1][0] * 2, None)), 0),
    "adapter": (lambda layer: setattr(layer, "linear", nn.Sequential(layer.linear, nn.Linear(8, 8))), 3),
}


@pytest.mark.parametrize(("change", "copies"), CHANGES.values(), ids=CHANGES)
def test_a_block_that_was_changed_gets_its_own_ops(change, copies):
    model = Stack(plain)
    change(model.layers[ODD])
    assert_same_graph(model, [batch_of(vectors(4))], copies)


@pytest.mark.slow
def test_a_transformer_with_symbolic_lengths_gets_the_same_graph():
    batches = [batch_of(tokens(2, [length, 3]), pad) for length in (6, 9)]
    # The first layer shows that the mask is as long as the tokens, so the second has other inputs.
    assert_same_graph(llama(num_hidden_layers=3), batches, 1)


def test_the_gradient_of_what_all_blocks_read_is_the_sum_of_theirs():
    """It adds up in another order than when they are traced, so the values are compared."""

    def act(self, x, notes):
        return self.linear(x) * notes[0] + notes[0].sin()

    def call(layer, x, notes):
        notes += [x.cos()] * (not notes)
        return layer(x, notes)

    model, batch = Stack(act, call), batch_of(vectors(4))
    step, copies = captured(model, [batch], replays=True)
    given = {Source.BATCH.key(str(index)): tensor for index, tensor in enumerate(batch.tensors.values())}
    given |= {Source.PARAMETER.key(name): parameter.detach() for name, parameter in model.named_parameters()}
    step.constants |= given | {Source.SCALAR.key("seed"): torch.ones(())}
    model(**batch.batch).backward()
    found = {input_name(node.args[0]): evaluate(step, node.args[1]) for node in accumulations(step)}
    torch.testing.assert_close(found, {name: parameter.grad for name, parameter in model.named_parameters()})
    assert copies == DEPTH - 1


def test_evaluation_gets_the_same_graph():
    assert_same_graph(Stack(two_kinds), [batch_of(vectors(4))], 3, training=False)


def test_a_replayed_block_keeps_its_branch_on_a_size():
    def act(self, x, notes):
        return self.linear(x) * (2 if self.is_odd and x.shape[1] > 10 else 1)

    def batch(length):
        return FlatBatch.of({"x": torch.ones(2, length, 8), "labels": torch.zeros(2, 8, dtype=torch.int64)}, 2)

    step = assert_same_graph(Stack(act), [batch(4), batch(6)], 3)
    assert Guard(step).bind(batch(10)) and not Guard(step).bind(batch(11))


def test_state_in_a_replayed_block_is_refused():
    def act(self, x, notes):
        self.calls = getattr(self, "calls", 0) + self.is_odd
        return self.linear(x)

    with pytest.raises(RefusedError, match=f"carries state .* in layers.{ODD}.calls"):
        captured(Stack(act), [batch_of(vectors(4))], replays=True)


def test_an_iterator_is_refused_though_a_later_attempt_finds_it_spent():
    once = iter([2])

    def act(self, x, notes):
        return self.linear(x) * (next(once, 1) if self.is_odd else 1)

    with pytest.raises(RefusedError, match="carries state"):
        captured(Stack(act), [batch_of(vectors(4))], replays=True)


def test_a_change_of_what_a_replayed_block_has_saved_is_refused():
    def call(layer, x, notes):
        y = layer(x, notes)
        return y.mul_(2) if layer.is_odd else y

    with pytest.raises(RefusedError, match="modified by an inplace operation"):
        captured(Stack(lambda self, x, notes: self.linear(x).tanh(), call), [batch_of(vectors(4))], replays=True)


def test_further_layers_take_no_work_on_fake_tensors():
    def dispatched(layers):
        ops, dispatch = [], FakeTensorMode.dispatch
        with patch.object(
            FakeTensorMode, "dispatch", lambda mode, op, *rest: ops.append(op) or dispatch(mode, op, *rest)
        ):
            Scenario(partial(TinyLM, layers), tokens()).plan("pipeline.cache=false", "mesh.pp=1")
        return sum(op is torch.ops.aten.mm.default or op is torch.ops.aten.addmm_.default for op in ops)

    def traced(layers):
        with patch.object(Tracer, "_record", autospec=True, side_effect=Tracer._record) as record:
            captured(TinyLM(layers), [batch_of(tokens(2))], replays=True)
        return record.call_count

    assert dispatched(3) >= dispatched(6) > 0  # torch caches some of its own work
    assert 0 < traced(3) == traced(6)
