"""Each kind of model that docs/capture.md says no graph holds: it equals the plain loop, or is refused as listed."""

import itertools
import random
import time
from functools import partial

import numpy
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import checkpoint

from pipetrain.utils.errors import RefusedError
from tests.support import Scenario, assert_equals_plain, assert_same, train_plain
from tests.toys import tokens, vectors

pytestmark = [pytest.mark.slow, pytest.mark.timeout(240)]

SETTINGS = ("train.steps=3", "pipeline.split=[middle]")


class Net(nn.Module):
    """The second stage begins at `middle`, and `act(self, hidden)` runs on both."""

    def __init__(self, act):
        super().__init__()
        random.seed(1)
        numpy.random.seed(1)
        self.act, self.calls, self.kept, self.history = act, 0, None, []
        self.first, self.middle, self.last = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 4)
        self.generator, self.plain, self.began = torch.Generator().manual_seed(2), torch.ones(8), time.time()
        self.edges, self.ticks = torch.eye(8).flip(0).to_sparse(), itertools.count()
        self.register_buffer("gain", torch.ones(8))
        self.register_buffer("table", torch.ones(1, 1), persistent=False)

    def forward(self, x, labels):
        hidden = self.middle(self.act(self, self.first(x), 0)).tanh()
        return functional.cross_entropy(self.last(self.act(self, hidden, 1)), labels)


def on(*stages):
    return lambda act: partial(_on_stages, act, stages)


def _on_stages(act, stages, self, x, stage):
    return act(self, x) if stage in stages else x


def packed(self, x):
    rows = nn.utils.rnn.pack_padded_sequence(x.view(-1, 4, 2), [4, 2][: len(x)], batch_first=True)
    return nn.utils.rnn.pad_packed_sequence(rows, batch_first=True)[0].flatten(1)


def seeded(self, x):
    torch.manual_seed(int(100 * x.detach().abs().sum()) // 50)
    return x + torch.rand(8)


def counter(self, x):
    self.calls += 1
    return x * (1 + self.calls / 20)


def flag(self, x):
    was_started, self.kept = self.kept, True
    return x if was_started else -x


def average(self, x):
    self.kept = x.detach().mean(0) if self.kept is None else self.kept.lerp(x.detach().mean(0), 0.3)
    return x - self.kept


def average_in_place(self, x):
    return x * self.plain.lerp_(x.detach().mean(0), 0.1).clone()


def queue(self, x):
    self.history = [*self.history[-2:], x.detach().mean(0)]
    return x + self.history[0]


def random_tensor(self, x):
    self.kept = torch.randn(8, generator=self.generator) if self.kept is None else self.kept
    return x * self.kept


def growing(self, x):
    self.history.append(None)
    return x if len(self.history) < 6 else -x


def by_shape(self, x):
    if len(x) == 1:
        self.kept = 0.25
        return x
    return x * (self.kept or 1.0)


def for_evaluation(self, x):
    if self.training:
        self.kept = x.detach().mean(0)
    return x if self.training or self.kept is None else x - self.kept


def through_data(self, x):
    x = x.clone()
    x.data = x.data.sign()
    return x


@torch.library.custom_op("tests::halve_", mutates_args=("x",))
def halve_(x: torch.Tensor) -> None:
    x.mul_(0.5)


def custom_op(self, x):
    halve_(scale := x.detach().clone())
    return x * scale


def flex(self, x):
    heads = x.detach().repeat(1, 2)[None, None]  # on a CPU it has no backward pass
    return x * flex_attention(heads, heads, heads)[0, 0, :, :8]


def drawing_in_backward(self, x):
    def noisy(gradient):
        return gradient * (torch.rand(8) < 2)

    if x.requires_grad:
        x.register_hook(noisy)
    return x


def buffer_in_backward(self, x):
    def note(gradient):
        self.gain.add_(gradient.abs().sum(0) > 0)

    if x.requires_grad:
        x.register_hook(note)
    return x


def buffer_in_checkpoint(self, x):
    return checkpoint(lambda x: x * self.gain.mul_(0.9).clone(), x, use_reentrant=False)


def iterator(self, x):
    return x * (1 + next(self.ticks) / 20)


def longer_table(self, x):
    if len(self.table) < len(x):
        self.table = torch.arange(len(x))[:, None].cos()
    return x * self.table[: len(x)]


def changed_parameter(self, x):
    self.last.weight.data.mul_(0.9)
    return x


def longer_buffer(self, x):
    self.gain = torch.cat([self.gain, self.gain[:1]])
    return x


TRAINED = {
    "branch": on(0, 1)(lambda self, x: x if x.sum() > 0 else -x),
    "numpy": on(0, 1)(lambda self, x: x * float(x.detach().numpy().max())),
    "size": on(0, 1)(lambda self, x: x + x[:, : 1 + int((x[0] > 0).sum())].mean()),
    "packed": on(0, 1)(packed),
    "random": on(0, 1)(lambda self, x: x * (random.random() + numpy.random.rand())),
    "generator": on(0, 1)(lambda self, x: x + torch.randn(8, generator=self.generator)),
    "seed": on(0, 1)(seeded),
    "counter": on(0, 1)(counter),
    "flag": on(1)(flag),
    "average": on(0)(average),
    "average in place": on(1)(average_in_place),
    "queue": on(0)(queue),
    "random tensor": on(0, 1)(random_tensor),
    "growing list": on(0, 1)(growing),
    "by shape": on(0, 1)(by_shape),
    "for evaluation": on(0)(for_evaluation),
    "data": on(0, 1)(through_data),
    "cond": on(0, 1)(lambda self, x: torch.cond(x.sum() > 0, lambda x: x * self.first.bias, torch.cos, (x,))),
    "custom op": on(0, 1)(custom_op),
    "sparse": on(0, 1)(lambda self, x: (self.edges @ x.T).T),
    "draw in backward": on(0, 1)(drawing_in_backward),
    "longer table": on(0, 1)(longer_table),
    "clock": on(0, 1)(lambda self, x: x if time.time() - self.began < 3600 else -x),
}


@pytest.mark.parametrize("name", TRAINED)
def test_it_equals_the_plain_loop(tmp_path, name):
    rows = vectors(15 if name == "by shape" else 16)
    assert_equals_plain(tmp_path, partial(Net, TRAINED[name]), rows, *SETTINGS, eval_samples=vectors(4))


def test_what_evaluation_leaves_for_training(tmp_path):
    def act(self, x):
        self.kept = self.kept or not self.training
        return -x if self.training and self.kept else x

    def expected(self, x):
        self.calls += self.training
        return -x if self.training and self.calls > 4 else x

    ours = Scenario(partial(Net, on(0)(act)), vectors(16), eval_samples=vectors(4))
    plain = Scenario(partial(Net, on(0)(expected)), vectors(16), eval_samples=vectors(4))
    assert_same(
        ours.train(tmp_path, *SETTINGS, "train.eval_every=1"), train_plain(plain, plain.config(*SETTINGS)), 1e-3
    )


def test_experts_in_a_loop(tmp_path):
    def build():
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
        config = transformers.MixtralConfig(
            vocab_size=64, num_hidden_layers=2, experts_implementation="eager", use_cache=False, **sizes
        )
        return transformers.MixtralForCausalLM(config)

    assert_equals_plain(tmp_path, build, tokens())


REFUSED = {
    "parameter": (on(1)(changed_parameter), "changes the parameter last.weight"),
    "buffer": (on(1)(longer_buffer), "changes the shape or type of the buffer gain"),
    "buffer in backward": (on(0)(buffer_in_backward), "gain during backward"),
    "buffer in checkpoint": (on(0)(buffer_in_checkpoint), "gain inside torch.utils.checkpoint"),
    "flex": (on(0)(flex), "uses flex_attention"),
    "iterator": (on(0)(iterator), "in ticks, which can be neither copied"),
    "clock": (on(0)(lambda self, x: x * (1 + time.time() % 1)), "the clock"),
    "system": (on(0)(lambda self, x: x * random.SystemRandom().random()), "unseeded generator"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_it_is_refused_with_the_line(tmp_path, name):
    act, words = REFUSED[name]
    with pytest.raises(RefusedError, match=rf"test_without_a_graph\.py:\d+ .*{words}"):
        Scenario(partial(Net, act), vectors(16)).train(tmp_path, *SETTINGS)
