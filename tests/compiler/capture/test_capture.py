"""What a model may do, and what is refused with the user's own line."""

import inspect
import random
import sys
import threading
import time
import warnings
from dataclasses import dataclass
from functools import partial

import numpy
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.data import default_collate

from pipetrain.compiler.capture.capture import capture
from pipetrain.config.schema import Config
from pipetrain.ir.batch import FlatBatch
from pipetrain.launch.rank import running_module
from pipetrain.trainer.build import build_objective
from pipetrain.utils.errors import RefusedError
from tests.compiler.memory import tensor_bytes
from tests.support import Scenario, assert_equals_plain, assert_same, train_plain
from tests.toys import Block, TinyLM, pad, tokens, vectors


class Around(nn.Module):
    """Calls `act(self, hidden)` between two layers."""

    def __init__(self, act):
        super().__init__()
        self.act, self.calls, self.cache, self.plain = act, 0, None, torch.zeros(8)
        self.first, self.middle, self.last = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 4)
        self.register_buffer("average", torch.zeros(8))
        self.listed = [self.middle.weight]

    def forward(self, x, labels):
        return functional.cross_entropy(self.last(self.act(self, self.first(x))), labels)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x.tanh())
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient * ctx.saved_tensors[0]


def custom_function(self, x):
    return self.middle(Reversed.apply(x))


def hook(self, x):
    if x.requires_grad:
        x.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    return self.middle(x)


def no_grad(self, x):
    with torch.no_grad():
        scale = self.middle(x).sigmoid()
    return x * scale


def in_place_on_views(self, x):
    x = self.middle(x)
    x[:, :3] = x[:, 3:6] * 2
    x += 1
    x[:, 6:].relu_()
    return x


def strided(self, x):
    return (x[:, 1:].as_strided((len(x), 8), (8, 0)) + self.middle.weight.as_strided((8,), (9,))).sin()


def buffer_assigned(self, x):
    self.average = 0.5 * self.average + x.detach().mean(0)
    return self.middle(x * self.average)


def buffer_read_then_changed(self, x):
    y = self.middle(x * self.average.clone() + 1)
    self.average.data = y.mean(0)
    return y


def lazy_cache(self, x):
    if self.cache is None:
        self.cache = torch.arange(8.0) / 8
    return x @ self.listed[0] * self.cache


def sizes_from_values(self, x):
    rows = (x[:, 0] > 0).nonzero()[:, 0]
    return x.index_add(0, rows, self.middle(x[rows]))


def own_checkpoint(self, x):
    return checkpoint(self.middle, checkpoint(self.middle, x, use_reentrant=False).tanh(), use_reentrant=True)


def layer_drop_off(self, x):
    return x if torch.rand([]) < 0.0 or not torch.arange(3).sum() else self.middle(x)


def gradient_inside(self, x):
    y = self.middle(x).tanh()
    return y + torch.autograd.grad(y.sum(), x, create_graph=True)[0]


def number_from_values(self, x):
    return torch.compile(self.middle, backend="eager")(x / x.abs().max().item())


def complex_numbers(self, x):
    return torch.fft.irfft(torch.fft.rfft(self.middle(x)) * 1j)


@pytest.mark.parametrize(
    "act",
    [
        custom_function,
        hook,
        no_grad,
        in_place_on_views,
        strided,
        buffer_assigned,
        buffer_read_then_changed,
        lazy_cache,
        sizes_from_values,
        own_checkpoint,
        layer_drop_off,
        gradient_inside,
        number_from_values,
        complex_numbers,
    ],
)
def test_equal_to_plain(tmp_path, act):
    assert_equals_plain(tmp_path, partial(Around, act), vectors(), "mesh.pp=3", "pipeline.schedule=zb_h1")


def branch(self, x):
    return x if x.sum() > 0 else -x  # here


def branch_on_item(self, x):
    return x if x.sum().item() > 0 else -x  # here


def branch_on_buffer(self, x):
    return x if self.average.any() else -x  # here


def layer_drop(self, x):
    return x if torch.rand([]) < 0.1 else self.middle(x)  # here


def through_numpy(self, x):
    return x * x.detach().numpy().max()  # here


def python_random(self, x):
    x = self.middle(x)
    x = x * random.random()  # here
    return x


def numpy_random(self, x):
    x = x * numpy.random.rand()  # here
    return x


def counter(self, x):
    self.calls += 1  # here
    return x if self.calls < 100 else -x


def carried_tensor(self, x):
    x = x if self.cache is None else x + self.cache
    self.cache = x.detach()  # here
    return x


def plain_tensor_changed(self, x):
    self.plain.add_(1)  # here
    return x * self.plain


def data_assigned(self, x):
    x.data = x.data.sign()  # here
    return x


def conditional(self, x):
    return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))  # here


def own_generator(self, x):
    return x + torch.randn(8, generator=torch.default_generator)  # here


@pytest.mark.parametrize(
    ("act", "advice"),
    [
        (branch, "torch.where"),
        (branch_on_item, "torch.where"),
        (branch_on_buffer, "torch.where"),
        (layer_drop, "torch.where"),
        (through_numpy, "torch.where"),
        (python_random, "torch.rand"),
        (numpy_random, "torch.rand"),
        (counter, "register_buffer"),
        (carried_tensor, "register_buffer"),
        (plain_tensor_changed, "buffer"),
        (data_assigned, "detach"),
        (conditional, "plain ops"),
        (own_generator, "generator="),
    ],
)
def test_refused_with_the_line(act, advice):
    lines, first = inspect.getsourcelines(act)
    line = first + next(index for index, text in enumerate(lines) if text.endswith("# here\n"))
    with pytest.raises(RefusedError, match=rf"test_capture\.py:{line} .*{advice}"):
        Scenario(partial(Around, act), vectors()).plan("pipeline.capture=graph")


def test_a_sparse_embedding(tmp_path):
    def build():
        model = TinyLM(layers=1)
        model.embed.sparse = True
        return model

    ours = Scenario(build, tokens()).train(tmp_path)
    job = Scenario(partial(TinyLM, layers=1), tokens())
    assert_same(ours, train_plain(job, job.config()), 1e-3)


def test_weights_that_are_computed(tmp_path):
    def build():
        model = Around(lambda self, x: self.middle(x).tanh())
        nn.utils.parametrizations.spectral_norm(model.middle)
        with warnings.catch_warnings(action="ignore"):
            nn.utils.weight_norm(model.first)
        return model

    assert_equals_plain(tmp_path, build, vectors(), "mesh.pp=3")


@pytest.mark.parametrize("dp", [1, 2])
def test_batch_norm_is_updated_once_per_microbatch(tmp_path, dp):
    def build():
        return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 8), nn.BatchNorm1d(8))

    overrides = "train.steps=3", "train.batch_size=16", "train.microbatch_size=4", f"mesh.dp={dp}"
    samples, loss = vectors(48), nn.CrossEntropyLoss()
    ours = assert_equals_plain(tmp_path, build, samples, *overrides, loss=loss, eval_samples=samples[:5])
    assert ours.weights["1.num_batches_tracked"] == ours.weights["4.num_batches_tracked"] == 12


def test_recurrent_and_torch_transformer_layers(tmp_path):
    class Mixed(TinyLM):
        def __init__(self):
            super().__init__(layers=0)
            self.lstm = nn.LSTM(16, 16, batch_first=True)
            self.encoder = nn.TransformerEncoderLayer(16, 2, 16, dropout=0.0, batch_first=True)

        def hidden(self, input_ids):
            return self.encoder(self.lstm(self.embed(input_ids))[0])

    assert_equals_plain(tmp_path, Mixed, tokens(length=3), eval_samples=tokens(2, length=3))


def test_an_auxiliary_loss_from_every_block(tmp_path):
    class Balanced(TinyLM):
        def forward(self, input_ids, labels):
            x, balances = self.embed(input_ids), []
            for block in self.blocks:
                x = block(x)
                balances.append(x.softmax(-1).mean((0, 1)).square().sum())
            return {"loss": self.score(x, labels) + sum(balances), "first": balances[0], "count": (labels > 0).sum()}

    samples = tokens(counted=[2, 2, 6, 6])
    ours = assert_equals_plain(tmp_path, Balanced, samples, "mesh.pp=4", "log.outputs=[first,count]")
    assert ours.metrics[0]["count"] == pytest.approx((4 * 4 + 12 * 12) / (4 + 12))
    assert 1 / 16 < ours.metrics[0]["first"] < 1


@pytest.mark.parametrize("dp", [1, 2])
def test_labels_that_depend_on_activations(tmp_path, dp):
    class Choosy(TinyLM):
        def forward(self, input_ids, labels):
            x = self.hidden(input_ids)
            return self.score(x, labels.masked_fill(x[..., 0] < 0, -100))

    samples = tokens(counted=[8, 8, 0, 0, 3, 8, 8, 8])
    assert_equals_plain(tmp_path, partial(Choosy, layers=1), samples, f"mesh.dp={dp}", eval_samples=samples[:6])


@pytest.mark.parametrize("picked", [False, True])
def test_the_loss_scale_holds_for_labels_that_depend_on_activations(tmp_path, picked):
    class Choosy(TinyLM):
        def forward(self, input_ids, labels):
            x = self.hidden(input_ids)
            kept = x[..., 0] > -1
            if picked:
                loss = functional.cross_entropy(self.head(x)[kept], labels[kept])
            else:
                loss = self.score(x, labels.masked_fill(~kept, -100))
            return {"loss": loss, "same": loss * 1}

    model, samples = partial(Choosy, layers=1), tokens(length=[64, 64, 48, 48])
    ours = assert_equals_plain(tmp_path, model, samples, "amp=fp16", "log.outputs=[same]", "mesh.pp=1")
    assert not ours.metrics[0]["skipped"]
    assert ours.metrics[0]["same"] == pytest.approx(ours.metrics[0]["loss"])


def test_a_weight_from_the_batch(tmp_path):
    samples = [sample | {"importance": torch.tensor(float(index % 3))} for index, sample in enumerate(tokens())]
    assert_equals_plain(tmp_path, partial(TinyLM, layers=1), samples, "train.loss_weight=importance")


@dataclass
class Pair:
    ids: torch.Tensor
    note: str


def test_any_value_crosses_a_cut(tmp_path):
    class Odd(TinyLM):
        def forward(self, pair, labels, names, mode):
            x = self.embed(pair.ids)
            positive, largest, mean = x > 0, x.argmax(-1), x.mean()
            turned, spread, constant = x.transpose(1, 2), x[:, :1].expand_as(x), torch.full((16,), 0.5)
            for block in self.blocks:
                x = block(x)
            x = x * positive + self.embed(largest) + mean + turned.transpose(1, 2) + spread * constant
            return self.score(x if mode == "plain" else -x, labels)

    def collate(rows):
        batch = pad(rows, mask=False)
        first = int(batch["input_ids"][0, 0])
        extra = {"names": [str(row["input_ids"]) for row in rows], "mode": "plain" if first % 2 else "negated"}
        return {"pair": Pair(batch["input_ids"], f"row {first}"), "labels": batch["labels"], **extra}

    assert_equals_plain(tmp_path, Odd, tokens(), "mesh.pp=4", "launch.blocking=true", collate=collate)


def count_variants_and_bytes(config, world):
    from pipetrain.trainer.engine import TrainEngine

    training, held = TrainEngine(config, world), []
    training.start_afresh()
    for step, batch in zip(range(1, config.train.steps + 1), training.loader):
        training.step(step, batch, 0.01)
        if step in (50, 200):  # the same length, after all have been seen
            time.sleep(0.2)  # for gloo's threads to drop the step's last collective
            held.append(tensor_bytes())
    return training.variants.planned, *held


def test_many_lengths_take_a_handful_of_plans_and_no_growing_memory(tmp_path):
    job = Scenario(partial(TinyLM, layers=1), tokens(200, length=list(range(1, 51))))
    overrides = "train.steps=200", "train.batch_size=1", "data.prefetch=false"
    variants, early, late = job.launch(tmp_path, *overrides, task=count_variants_and_bytes)
    assert variants <= 3
    assert 0 < late <= early


def test_a_branch_on_a_size_is_followed(tmp_path):
    class Fussy(TinyLM):
        def hidden(self, input_ids):
            x, length = super().hidden(input_ids), input_ids.shape[1]
            return -x if length > 6 else x * 2 if length % 2 else x / length**0.5

    samples = tokens(length=[3, 4, 9, 5, 6, 1, 7, 2])
    assert_equals_plain(tmp_path, partial(Fussy, layers=1), samples, "train.microbatch_size=1")


def test_keep_fp32(tmp_path):
    class Large(nn.Module):
        def __init__(self):
            super().__init__()
            self.block, self.big, self.out = Block(8), nn.Linear(8, 8), nn.Linear(8, 4)

        def forward(self, x, labels):
            return functional.cross_entropy(self.out(self.big(self.block(x) * 1e6) / 1e6), labels)

    job, overrides = Scenario(Large, vectors()), ("amp=fp16", "amp.init_scale=8", "train.steps=1")
    assert job.train(tmp_path / "half", *overrides).metrics[0]["skipped"]
    for index, kept in enumerate(["big", "linear"]):
        assert not job.train(tmp_path / str(index), *overrides, f"amp.keep_fp32=[{kept}]").metrics[0]["skipped"]
    with pytest.raises(RefusedError, match="Did you mean 'big'"):
        job.plan(*overrides, "amp.keep_fp32=[bigg]")


def test_a_thread_that_looks_at_the_stack_does_not_change_the_graph():
    def positions(self, x):
        return x + sum(torch.arange(8) for _ in range(50))

    def traced():
        objective = build_objective(Around(positions), Config(), torch.device("cpu"))
        step = capture(objective, FlatBatch.of(default_collate(vectors(2)), 2), torch.device("cpu"))
        return [node.target for node in step.ops()]

    def look(thread):
        while not done.is_set():
            running_module(thread)

    alone, done, interval = traced(), threading.Event(), sys.getswitchinterval()
    threading.Thread(target=look, args=(threading.get_ident(),)).start()
    sys.setswitchinterval(1e-5)
    try:
        assert [traced() for _ in range(3)] == [alone] * 3
    finally:
        done.set()
        sys.setswitchinterval(interval)
