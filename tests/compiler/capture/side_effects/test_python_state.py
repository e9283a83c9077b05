"""State that a model keeps in Python: a graph cannot hold it, so it is harmless or refused."""

import functools
import inspect
import itertools
import sys
import warnings
from collections import OrderedDict
from dataclasses import dataclass
from functools import partial

import numpy
import pytest
import torch
from torch import nn
from torch.nn import functional

from pipetrain.utils.errors import RefusedError
from tests.support import Scenario, assert_equals_plain, assert_same, train_plain
from tests.toys import vectors


class Around(nn.Module):
    """Calls `act(self, hidden)` between two layers."""

    calls = 0

    def __init__(self, act):
        super().__init__()
        self.act, self.kept = act, None
        self.first, self.last = nn.Linear(8, 8), nn.Linear(8, 4)

    def forward(self, x, labels):
        return functional.cross_entropy(self.last(self.act(self, self.first(x))), labels)


def assert_refused(act, message, *overrides, marked=None, **parts):
    lines, first = inspect.getsourcelines(marked or act)
    line = first + next(index for index, text in enumerate(lines) if text.endswith("# here\n"))
    with pytest.raises(RefusedError, match=rf"test_python_state\.py:{line} .*{message}"):
        Scenario(partial(Around, act), vectors(), **parts).plan(*overrides, "pipeline.capture=graph")


@dataclass(slots=True)
class Progress:
    steps: int = 0


CALLS, STARTED, WARNED, TABLES, HISTORY = 0, False, False, {}, []
RUN, TICKS, GENERATOR = {"progress": Progress()}, itertools.count(), numpy.random.default_rng(0)
SETTINGS, TURNS, RECENT = sys.modules[__name__], OrderedDict(plus=1, minus=-1), OrderedDict(low=0.5, high=2.0)


def in_a_global(self, x):
    global CALLS
    CALLS += 1  # here
    return x if CALLS < 100 else -x


def in_a_module(self, x):
    SETTINGS.CALLS += 1  # here
    return x if SETTINGS.CALLS < 100 else -x


def in_a_global_object(self, x):
    RUN["progress"].steps += 1  # here
    return x if RUN["progress"].steps < 100 else -x


def in_an_iterator(self, x):
    return x if next(TICKS) < 100 else -x  # here


def in_an_order(self, x):
    TURNS.move_to_end(name := next(iter(TURNS)))  # here
    return x * TURNS[name]


def in_the_class(self, x):
    type(self).calls += 1  # here
    return x if self.calls < 100 else -x


def in_a_default(self, x, calls=[0]):  # noqa: B006
    calls[0] += 1  # here
    return x if calls[0] < 100 else -x


def make_closure():
    calls = 0

    def in_a_closure(self, x):
        nonlocal calls
        calls += 1  # here
        return x if calls < 100 else -x

    return in_a_closure


def first_call_differs(self, x):
    global STARTED
    x = x if STARTED else -x
    STARTED = True  # here
    return x


@pytest.mark.parametrize(
    "act",
    [
        in_a_global,
        in_a_module,
        in_a_global_object,
        in_an_iterator,
        in_an_order,
        in_the_class,
        in_a_default,
        make_closure(),
        first_call_differs,
    ],
)
def test_a_counter_or_flag_is_refused_wherever_it_is_kept(act):
    assert_refused(act, "carries state .*register_buffer")
    assert (CALLS, STARTED, RUN["progress"].steps, Around.calls) == (0, False, 0, 0)


def test_a_counter_in_the_backward_pass_is_refused():
    class Reversal(torch.autograd.Function):
        calls = 0

        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            Reversal.calls += 1  # here
            return gradient if Reversal.calls < 100 else -gradient

    assert_refused(lambda self, x: Reversal.apply(x), "carries state .*Reversal.calls", marked=Reversal.backward)


def test_a_global_generator_is_refused():
    def act(self, x):
        return x if GENERATOR.random() < 0.999 else -x  # here

    assert_refused(act, "torch.rand")


@functools.cache
def ramp(width):
    return torch.arange(width) / width


def harmless(self, x):
    global WARNED
    if not WARNED:
        WARNED = True
        with warnings.catch_warnings(action="ignore"):
            warnings.warn("once", stacklevel=1)
    if "signs" not in TABLES:
        TABLES["signs"] = torch.arange(8.0).cos()
    HISTORY.append(x.detach())
    RECENT.move_to_end("low")
    self.kept = x.detach()
    return x * TABLES["signs"] + ramp(8) * RECENT["low"]


def test_caches_warning_flags_and_records_are_harmless(tmp_path):
    assert_equals_plain(tmp_path, partial(Around, harmless), vectors(13), eval_samples=vectors(3))


def statistic_for_evaluation(self, x):
    if self.training:
        self.kept = x.detach().mean(0)  # here
    return x if self.training or self.kept is None else x - self.kept


def flag_for_evaluation(self, x):
    if self.training:
        self.trained = True  # here
    return x if self.training or not hasattr(self, "trained") else -x


def weight_for_evaluation(self, x):
    if self.training or self.kept is None:
        self.kept = self.first.weight.tanh()  # here
    return x @ self.kept


def needed_by_evaluation(self, x):
    if self.training:
        self.scale = 2.0  # here
    return x * self.scale


@pytest.mark.parametrize(
    "act", [statistic_for_evaluation, flag_for_evaluation, weight_for_evaluation, needed_by_evaluation]
)
def test_what_training_leaves_for_evaluation_is_refused_before_training(act):
    assert_refused(act, "in training, and evaluation reads it.*register_buffer", eval_samples=vectors(2))
    Scenario(partial(Around, act), vectors()).plan("pipeline.capture=graph")  # with no evaluation, nothing reads it


def test_what_evaluation_leaves_for_training_is_refused(tmp_path):
    def act(self, x):
        self.kept = self.kept or not self.training
        return -x if self.training and self.kept else x

    with pytest.raises(RefusedError, match="sets kept in evaluation, and training reads it"):
        Scenario(partial(Around, act), vectors(), eval_samples=vectors(2)).train(
            tmp_path, "train.eval_every=1", "mesh.pp=1", "pipeline.capture=graph"
        )


def test_weights_rescaled_for_evaluation_and_back(tmp_path):
    def act(self, x):
        if bool(self.kept) == self.training:
            self.last.weight.data.mul_(2 if self.training else 0.5)
            self.kept = not self.training
        return x * 2 if self.kept else x

    model, overrides = partial(Around, act), ("train.eval_every=1", "mesh.pp=1")
    ours = Scenario(model, vectors(), eval_samples=vectors(2)).train(tmp_path, *overrides)
    job = Scenario(partial(Around, lambda self, x: x), vectors(), eval_samples=vectors(2))
    assert_same(ours, train_plain(job, job.config(*overrides)), 1e-3)


def clamped(self, x):
    self.last.weight.data.clamp_(-0.1, 0.1)  # here
    return x


def started_once(self, x):
    if not self.kept:
        with torch.no_grad():
            self.last.weight[0] = x.mean(0)  # here
        self.kept = True
    return x


def replaced(self, x):
    self.last.weight = nn.Parameter(self.last.weight.detach() * 2)  # here
    return x


def changed_in_backward(self, x):
    def decay(gradient):
        self.last.weight.data.mul_(0.9)  # here

    x.register_hook(decay)
    return x


@pytest.mark.parametrize("act", [clamped, started_once, replaced, changed_in_backward])
def test_a_changed_parameter_is_refused_with_the_line(act):
    assert_refused(act, r"changes the parameter last\.weight")


def test_a_loss_module_is_evaluated_in_eval_mode(tmp_path):
    class Smoothed(nn.Module):
        def forward(self, output, target):
            return functional.cross_entropy(output, target, label_smoothing=0.5 * self.training)

    model = partial(nn.Linear, 8, 4)
    assert_equals_plain(tmp_path, model, vectors(), "mesh.pp=1", loss=Smoothed(), eval_samples=vectors(3))
