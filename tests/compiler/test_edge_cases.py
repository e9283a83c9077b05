"""Unusual but valid models: they equal plain PyTorch, or are refused before training."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional

from pipetrain.utils.errors import RefusedError
from tests.support import Scenario, assert_equals_plain, assert_same, train_plain
from tests.toys import vectors


class Around(nn.Module):
    """Calls `act(self, hidden)` between two layers."""

    def __init__(self, act):
        super().__init__()
        self.act, self.cache, self.started, self.plain = act, None, False, torch.zeros(8)
        self.first, self.middle, self.wide = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 32)
        self.norm, self.last = nn.GroupNorm(2, 8), nn.Linear(8, 4)
        self.register_buffer("current", torch.ones(8))
        self.register_buffer("previous", torch.zeros(8))

    def forward(self, x, labels):
        return functional.cross_entropy(self.last(self.act(self, self.first(x))), labels)


def pooled_group_norm(self, x):
    return self.norm(self.wide(x).view(-1, 8, 4)).mean(2)


def pooled_product(self, x):
    return (self.wide(x) * self.wide(x * 2).tanh()).view(-1, 8, 4).mean(2)


def pooled_distances(self, x):
    return torch.cdist(self.middle.weight, self.wide(x).view(-1, 4, 8), p=1.5).mean(2)


def pooled_complex(self, x):
    return torch.view_as_real(torch.view_as_complex(self.wide(x).view(-1, 8, 2, 2)) * 1j).mean((2, 3))


def attention_on_columns(self, x):
    rows = self.wide(x).view(-1, 1, 4, 8).transpose(2, 3).repeat(1, 1, 1, 1)
    return functional.scaled_dot_product_attention(rows, rows, rows, x.detach()[:, None, None]).sum(-1)[:, 0]


@pytest.mark.parametrize(
    "act", [pooled_group_norm, pooled_product, pooled_distances, pooled_complex, attention_on_columns]
)
def test_passes_may_change_how_a_tensor_lies_in_memory(tmp_path, act):
    assert_equals_plain(tmp_path, partial(Around, act), vectors(), "mesh.pp=1")


def buffer_handed_on(self, x):
    self.previous, self.current = self.current, x.detach().mean(0)
    return self.middle(x + self.previous)


def buffer_only_read_by_a_short_microbatch(self, x):
    if len(x) > 1:
        self.current = 0.5 * self.current + x.detach().var(0)
    return self.middle(x * self.current.rsqrt())


def cache_of_a_shape(self, x):
    if self.cache is None:
        self.cache = x.new_ones(8).cumsum(0) * torch.ones_like(x[0])
    return x * self.cache


@pytest.mark.parametrize("act", [buffer_handed_on, buffer_only_read_by_a_short_microbatch, cache_of_a_shape])
def test_state_that_a_graph_can_hold(tmp_path, act):
    assert_equals_plain(tmp_path, partial(Around, act), vectors(13))


def random_features_drawn_once(self, x):
    if self.cache is None:
        self.cache = torch.randn(8, 8)
    return x @ self.cache


def first_batch_kept(self, x):
    if self.cache is None:
        self.cache = x.detach().std()
    return x / self.cache


def average_in_a_plain_attribute(self, x):
    if self.training:
        self.plain = 0.9 * self.plain + 0.1 * x.detach().mean(0)
    return x - (x.mean(0) if self.training else self.plain)


def buffer_started_by_a_flag(self, x):
    self.current.lerp_(x.detach().mean(0), 0.1 if self.started else 1.0)
    self.started = True
    return x


@pytest.mark.parametrize(
    "act", [random_features_drawn_once, first_batch_kept, average_in_a_plain_attribute, buffer_started_by_a_flag]
)
def test_state_that_a_graph_would_lose_is_refused(act):
    with pytest.raises(RefusedError, match="carries state from one call to the next"):
        Scenario(partial(Around, act), vectors()).plan("pipeline.capture=graph")


def test_a_counter_in_the_loss_or_in_an_object_is_refused():
    class Delayed(nn.Module):
        calls = 0

        def forward(self, output, target):
            self.calls += 1
            return functional.cross_entropy(output, target, label_smoothing=0.1 * (self.calls > 100))

    def act(self, x):
        self.progress.calls += 1
        return x if self.progress.calls < 100 else -x

    def build():
        model = Around(act)
        model.progress = SimpleNamespace(calls=0)
        return model

    with pytest.raises(RefusedError, match="carries state from one call to the next in the loss"):
        Scenario(partial(nn.Linear, 8, 4), vectors(), loss=Delayed()).plan("mesh.pp=1", "pipeline.capture=graph")
    with pytest.raises(RefusedError, match="carries state from one call to the next in progress"):
        Scenario(build, vectors()).plan("pipeline.capture=graph")


def test_weights_merged_for_evaluation(tmp_path):
    class Merging(Around):
        """Folds an adapter into a frozen weight whenever it leaves training mode."""

        def __init__(self):
            super().__init__(lambda self, x: self.middle(x) + (0 if self.started else x @ self.adapter.T))
            self.adapter = nn.Parameter(torch.randn(8, 8))
            self.middle.requires_grad_(False)

        def train(self, mode=True):
            if mode == self.started:
                self.middle.weight.data += self.adapter.data * (-1 if mode else 1)
                self.started = not mode
            return super().train(mode)

    job = Scenario(Merging, vectors(), eval_samples=vectors(4))
    ours, model = job.train(tmp_path), Merging()
    model.load_state_dict(ours.weights)
    expected = model.eval()(**torch.utils.data.default_collate(job.eval_samples))
    assert ours.metrics[-1]["eval_loss"] == pytest.approx(expected.item(), rel=1e-4)


def test_no_cut_falls_where_a_size_depends_on_values():
    class Total(nn.Module):
        def forward(self, rows):
            return rows.sum()

    def build():
        model = Around(lambda self, x: x * self.total(x.detach()[x > 0]))
        model.total = Total()
        return model

    with pytest.raises(RefusedError, match="no cut can fall at 'total'"):
        Scenario(build, vectors()).plan("pipeline.split=[total]", "pipeline.capture=graph")


def test_empty_scalar_and_odd_typed_tensors(tmp_path):
    def act(self, x):
        self.flag.logical_not_(), self.none.mul_(0.9), self.rough.add_(1)
        total = torch.tensor(0.0)
        total += x.mean()
        y = torch.cat([self.middle(x), x @ self.nothing.T + self.none], 1)
        return (y * self.scalar * self.precise).float() + total

    def build():
        model = Around(act)
        model.scalar, model.nothing = nn.Parameter(torch.tensor(0.5)), nn.Parameter(torch.zeros(0, 8))
        buffers = {"rough": torch.rand(8).half(), "precise": torch.rand(8).double(), "none": torch.zeros(0)}
        for name, buffer in (buffers | {"flag": torch.tensor(False)}).items():
            model.register_buffer(name, buffer)
        return model

    job, overrides = Scenario(build, vectors()), ("mesh.dp=2", "mesh.zero=2", "optim=adamw", "optim.lr=0.01")
    plain = train_plain(job, job.config(*overrides))
    plain.weights["rough"] -= 4  # a buffer of the model's own is replica 0's, which ran half of the 8 microbatches
    assert_same(job.train(tmp_path, *overrides), plain, 1e-3)


@pytest.mark.parametrize("layout", [[], ["pipeline.schedule=zb_h1", "mesh.dp=2", "mesh.zero=2"]])
def test_an_encoder_that_the_first_batch_does_not_use(tmp_path, layout):
    class TwoInputs(Around):
        def __init__(self):
            super().__init__(None)
            self.other = nn.Embedding(4, 8)

        def forward(self, labels, x=None, ids=None):
            x = self.first(x if ids is None else self.other(ids))
            return functional.cross_entropy(self.last(self.middle(x.tanh())), labels)

    samples = [
        row if at % 6 < 2 else {"ids": torch.tensor(at % 4), "labels": row["labels"]}
        for at, row in enumerate(vectors())
    ]
    assert_equals_plain(tmp_path, TwoInputs, samples, "pipeline.split=[middle]", *layout, eval_samples=samples[:4])


def test_evaluation_joins_weights_that_training_keeps_apart(tmp_path):
    def act(self, x):
        if self.training:
            self.current.lerp_(x.detach().var(0), 0.1)
            return self.middle(x * (x.var(0) + 1).rsqrt()) * self.norm.weight
        return self.middle(x) * (self.norm.weight * self.current.rsqrt())

    assert_equals_plain(tmp_path, partial(Around, act), vectors(), "pipeline.split=[middle]", eval_samples=vectors(3))
