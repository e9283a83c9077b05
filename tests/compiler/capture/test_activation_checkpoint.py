"""The model's own `torch.utils.checkpoint`: the plain loop's result, and less memory."""

import warnings
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

from pipetrain.utils.errors import RefusedError
from tests import toys
from tests.support import Scenario, assert_equals_plain


def llama(reentrant=None, lora=False, **settings):
    model = toys.llama(**{"num_hidden_layers": 2} | settings)
    if reentrant is not None:
        with warnings.catch_warnings(action="ignore"):
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    if lora:
        import peft

        model.enable_input_require_grads()
        adapters = peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
        model = peft.get_peft_model(model, adapters)
    return model


def stored(job, *overrides):
    return sum(stage.cost.activation_bytes for stage in job.plan("mesh.pp=1", *overrides).stages)


@pytest.mark.parametrize("reentrant", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_transformers_model_trains_as_in_a_plain_loop(tmp_path, reentrant):
    samples = toys.tokens(length=[5, 5, 7, 3])
    assert_equals_plain(tmp_path, partial(llama, reentrant), samples, collate=toys.pad, eval_samples=samples[:2])


@pytest.mark.parametrize(("reentrant", "lora"), [(False, True), (True, True)])
def test_the_plan_stores_less(reentrant, lora):
    plain, ours = (Scenario(partial(llama, at, lora), toys.tokens(length=32)) for at in (None, reentrant))
    assert stored(ours) < 0.5 * stored(plain)


class Checkpointed(nn.Module):
    """Calls `act(self, hidden, run)`, where `run` is `checkpoint` or a plain call."""

    def __init__(self, act, reentrant):
        super().__init__()
        self.act, self.kept = act, None
        self.run = (
            (lambda call, *args: call(*args)) if reentrant is None else partial(checkpoint, use_reentrant=reentrant)
        )
        self.first, self.side, self.last = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 4)
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh()) for _ in range(2)))
        self.register_buffer("gain", torch.ones(8))

    def forward(self, x, labels):
        return functional.cross_entropy(self.last(self.act(self, x, self.run)), labels)


def peculiar(self, x, run):
    def inner(x):
        self.kept = self.side(x).sigmoid()
        return self.blocks[0][0](x).tanh(), self.blocks[1][0](x)

    x = run(self.first, x) + self.last.weight.sum(0)  # no input of this call needs a gradient
    used, _ = run(lambda x: run(inner, x.sin()), x)
    return used.mul_(2) * self.kept


def normalised(self, x, run):
    return checkpoint_sequential(self.blocks, 2, run(self.blocks[0][0], self.first(x)), **run.keywords)


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("act", [peculiar, normalised])
def test_what_checkpointing_changes_in_a_plain_loop_changes_here(tmp_path, act, reentrant):
    # One microbatch, as the plain loop runs all of a step's forward passes before the first backward pass.
    settings = "train.microbatch_size=8", "optim.weight_decay=0.1"
    assert_equals_plain(tmp_path, partial(Checkpointed, act, reentrant), toys.vectors(), *settings)


def test_dropout_gives_the_bits_of_a_run_without_checkpoints(tmp_path):
    def act(self, x, run):
        return run(lambda x: functional.dropout(self.side(functional.dropout(x).tanh())).sin(), self.first(x))

    plain, *others = (
        Scenario(partial(Checkpointed, act, reentrant), toys.vectors()).train(tmp_path / str(reentrant), "mesh.pp=1")
        for reentrant in (None, False, True)
    )
    for other in others:
        torch.testing.assert_close(other.weights, plain.weights, rtol=0, atol=0)


def read_after_change(self, x, run):
    return run(lambda x: x * self.gain.mul_(0.9), self.first(x))


def used_twice(self, x, run):
    return self.blocks(run(self.blocks, self.first(x)))


@pytest.mark.parametrize("act", [read_after_change, used_twice])
def test_a_buffer_for_which_the_second_run_matters_is_refused(act):
    with pytest.raises(RefusedError, match=r"changes the buffer .* inside torch\.utils\.checkpoint"):
        Scenario(partial(Checkpointed, act, False), toys.vectors()).plan("pipeline.capture=graph")
