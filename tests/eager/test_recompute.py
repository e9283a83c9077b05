"""Recomputation in eager stages: the bits of a run without it, less memory, and plain PyTorch's checkpoints."""

import random
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from pipetrain.eager.ops import OpMode, name_of, tensors_in
from pipetrain.eager.quantized import QuantizedWeights
from pipetrain.eager.recompute import Recomputation
from pipetrain.eager.saved import SavedTensors
from pipetrain.utils.errors import RefusedError
from tests import support, toys
from tests.compiler import memory
from tests.compiler.capture.test_activation_checkpoint import Checkpointed, llama, normalised, peculiar, stored
from tests.eager.jobs import Trained
from tests.support import Scenario

EAGER = "pipeline.capture=eager"
pytestmark = pytest.mark.filterwarnings("ignore:None of the inputs")


class Noisy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.factor = random.random()
        ctx.save_for_backward(x)
        return x.sin() * ctx.factor

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].cos() * ctx.factor


def through_a_view(net, x):
    y = x * 2
    y[:, :3].mul_(x[:, 3:6])
    y[0] = x[1].cos()
    return y + 1


def by_value(net, x):
    rows = (x[:, 0] > x[:, 0].median().item()).nonzero()[:, 0]
    return x.index_add(0, rows, net.linear(x[rows]).tanh())


def updates_state(net, x):
    y = (x + net.level).sin()
    net.level.mul_(0.5).add_(x.detach().mean(0))
    return y + (x - net.level).cos()


def rounds_through_data(net, x):
    y = x.sigmoid()
    y.data.mul_(4).round_().div_(4)
    return y + 1


def writes_through_numpy(net, x):
    mask = torch.ones_like(x)
    mask.numpy()[random.randrange(len(x))] = 0
    return (x + mask).sin()


def writes_through_numpy_between_uses(net, x):
    shift = torch.ones(8)
    array = shift.numpy()
    for place in range(2):
        array[place] = 3
        x = (x + shift).sin()
    return x


def seeds_again(net, x):
    with torch.random.fork_rng([]):
        torch.manual_seed(3)
        first = functional.dropout(x)
        torch.manual_seed(3)
        return first * functional.dropout(x.cos()) + 0


def in_half(net, x):
    with torch.autocast("cpu", torch.bfloat16):
        return net.linear(net.linear(x).tanh()).float()


def attends(net, x):
    with sdpa_kernel(SDPBackend.MATH):
        y = functional.scaled_dot_product_attention(*[x[None, None]] * 3)[0, 0]
    return net.attention(y, y, y)[0] + 0


def differentiates(net, x):
    return x + torch.autograd.grad(net.linear(x).tanh().square().sum(), x, create_graph=True)[0]


def without_gradient(net, x):
    with torch.no_grad():
        scale = net.linear(x).abs()
    return (x * scale).tanh() + 0


def changes_a_list(net, x):
    parts = [x.sin(), x.cos()]
    y = torch.stack(parts).prod(0)
    parts.reverse()
    parts.pop()
    return y + 0


STEPS = [
    lambda net, x: net.linear(x),
    lambda net, x: functional.dropout(x, 0.3),
    lambda net, x: functional.relu(x + 0.5, inplace=True) + x,
    lambda net, x: net.norm(x),
    lambda net, x: x.add_(1).mul_(0.5),
    lambda net, x: (x * 3).t_().unsqueeze_(0).sin()[0].T + 0,
    lambda net, x: Noisy.apply(x * 2),
    lambda net, x: x * torch.rand(x.shape, generator=net.generator),
    *(through_a_view, by_value, updates_state, rounds_through_data, writes_through_numpy, seeds_again, in_half),
    *(attends, differentiates, without_gradient, changes_a_list, writes_through_numpy_between_uses),
]


class OneStage(OpMode):
    def __init__(self, net):
        super().__init__()
        self.regions = Recomputation([torch.default_generator], ())
        state = {buffer.untyped_storage()._cdata for buffer in net.buffers()}
        self.saved = SavedTensors(state.__contains__, self.regions, QuantizedWeights({}))

    def op(self, function, args, kwargs):
        return self.saved.run(name_of(function), tensors_in((args, kwargs)), function, args, kwargs)


def gradients_and_state(regions, *, recomputed):
    """Of two microbatches that are both under way before the first backward."""
    torch.manual_seed(0)
    random.seed(0)
    net = nn.ModuleDict({"linear": nn.Linear(8, 8), "norm": nn.BatchNorm1d(8)})
    net.attention, net.generator = nn.MultiheadAttention(8, 2, 0.2), torch.Generator().manual_seed(0)
    net.register_buffer("level", torch.zeros(8))
    losses = []
    for x in torch.randn(2, 6, 8):
        stage = OneStage(net)
        with stage.saved.hooks(), stage.watching():
            x = net.linear(x)
            for steps in regions:
                if recomputed:
                    stage.regions.enter()
                for step in steps:
                    x = step(net, x) + 0 if step is not STEPS[4] else step(net, x)
                if recomputed:
                    stage.regions.leave()
        stage.saved.finish()
        losses.append(x.square().mean())
    for loss in losses:
        loss.backward()
    return [at.grad for at in net.parameters()], net.state_dict(), torch.get_rng_state(), random.random()


@pytest.mark.parametrize("seed", range(3))
def test_any_ops_give_the_bits_of_a_run_that_stores_everything(seed):
    draws = random.Random(seed)
    for step in STEPS:
        regions = [[step, *draws.sample(STEPS, 2)], [*draws.sample(STEPS, 2), step]]
        ours, plain = (gradients_and_state(regions, recomputed=at) for at in (True, False))
        torch.testing.assert_close(ours, plain, rtol=0, atol=0, msg=lambda text, at=regions: f"{at}: {text}")


def test_a_saved_tensor_that_the_region_goes_on_to_change_is_recomputed_as_it_was():
    ours = gradients_and_state([[lambda net, x: net.linear(x).tanh().add_(x)]], recomputed=True)
    plain = gradients_and_state([[lambda net, x: net.linear(x).tanh() + x]], recomputed=False)
    torch.testing.assert_close(ours, plain, rtol=0, atol=0)


def test_a_region_holds_only_its_input_and_nothing_after_backward():
    blocks, x = nn.Sequential(*(toys.Block(16, 0.1) for _ in range(3))), torch.randn(4096, 16)

    def held(*, recomputed):
        before, stage = memory.tensor_bytes(), OneStage(blocks)
        with stage.saved.hooks(), stage.watching():
            hidden = x
            for block in blocks:
                if recomputed:
                    stage.regions.enter()
                hidden = block(hidden)
                if recomputed:
                    stage.regions.leave()
        stage.saved.finish()
        loss, hidden = hidden.sum(), None
        during = memory.tensor_bytes() - before
        loss.backward()
        return during / x.nbytes, (memory.tensor_bytes() - before) / x.nbytes

    assert held(recomputed=False)[0] > 18
    assert held(recomputed=True) == pytest.approx((2, 0), abs=0.2)


def across_a_cut(self, x, run):
    def inner(x):
        x = self.blocks[0](x)
        self.kept = x.sin().mean()
        total.add_(x.mean())
        return self.blocks[1](x.relu() * (1 + (x > 0).sum().item() / 64)), self.side(x)

    total = torch.zeros(())
    return run(inner, self.first(x))[0] + self.kept + total


def frozen_norm_first(self, x, run):
    return run(self.blocks[1], run(self.blocks[0], x) + self.first(x))


def with_frozen_norm(reentrant):
    model = Checkpointed(frozen_norm_first, reentrant)
    model.blocks[0].requires_grad_(False)
    return model


def with_dropout(self, x, run):
    def inner(x):
        return functional.dropout(self.blocks[1][0](functional.dropout(self.blocks[0][0](x)).tanh())).sin()

    return run(inner, self.first(x))


FORMS = {"plain": None, "hooks": False, "reentrant": True}
MODELS = {act.__name__: partial(Checkpointed, act) for act in (peculiar, normalised, across_a_cut, with_dropout)}
MODELS["frozen_norm"] = with_frozen_norm
LIKE_PLAIN = [f"{name}-{form}" for name in MODELS for form in ("hooks", "reentrant") if name != "with_dropout"]


class Drifting(nn.Linear):
    """Its first call makes the state that later ones change, with no new version."""

    def forward(self, x):
        if not hasattr(self, "scale"):
            self.scale, shift = torch.ones(8), torch.ones(8)
            self.array = shift.numpy()
        else:
            self.scale.data += 1
            self.array += 1
            shift = torch.from_numpy(self.array)
        return (super().forward(x) * self.read(self.scale) * self.read(shift)).sin()

    def read(self, state):
        return state


class Copying(Drifting):
    """For the plain loop, which runs all forward passes before the first backward pass."""

    def read(self, state):
        return state.clone()


class Drifts(nn.Module):
    def __init__(self, block=Drifting):
        super().__init__()
        self.blocks = nn.Sequential(*(block(8, 8) for _ in range(4)))

    def forward(self, x):
        return self.blocks(x).square().mean()


DRIFTS = Scenario(Drifts, [{"x": row} for row in torch.randn(8, 8, generator=torch.Generator().manual_seed(0))])


@pytest.fixture(scope="module")
def checkpointed(tmp_path_factory):
    jobs = {}
    for name in [*LIKE_PLAIN, *(f"with_dropout-{form}" for form in FORMS)]:
        model, form = name.split("-")
        jobs[name] = (Scenario(partial(MODELS[model], FORMS[form]), toys.vectors(), None, toys.vectors(8, seed=1)),)
    for mode in ("none", "full"):
        jobs[f"drifts {mode}"] = DRIFTS, f"pipeline.recompute={mode}", "train.microbatch_size=2"
    # One microbatch, as the plain loop runs all of a step's forward passes before the first backward pass.
    settings = EAGER, "train.microbatch_size=8", "optim.weight_decay=0.1", "pipeline.split=[blocks.1]"
    return Trained(tmp_path_factory.mktemp("checkpointed"), jobs, *settings)


@pytest.mark.parametrize("name", LIKE_PLAIN)
def test_what_checkpointing_changes_in_a_plain_loop_changes_here(checkpointed, name):
    checkpointed.assert_equals_plain(name)


@pytest.mark.parametrize("mode", ["none", "full"])
def test_backward_sees_state_as_its_own_call_did(checkpointed, mode):
    checkpointed.assert_equals_plain(f"drifts {mode}", partial(Drifts, Copying))


def test_dropout_gives_the_bits_of_a_run_without_checkpoints(checkpointed):
    plain, *others = (support.Result.read(checkpointed.folder / f"with_dropout-{form}") for form in FORMS)
    for other in others:
        torch.testing.assert_close(other.weights, plain.weights, rtol=0, atol=0)


@pytest.mark.slow
def test_recomputed_blocks_give_the_same_bits_in_less_memory(tmp_path):
    job = Scenario(partial(toys.TinyLM, layers=6, dropout=0.1), toys.tokens(length=1024))
    settings = EAGER, "pipeline.split=[blocks.2.down]", "pipeline.schedule=gpipe", "data.prefetch=false"
    trained = Trained(tmp_path, {mode: (job, f"pipeline.recompute={mode}") for mode in ("none", "full")}, *settings)
    plain, ours = (support.Result.read(trained.folder / mode).weights for mode in ("none", "full"))
    torch.testing.assert_close(ours, plain, rtol=0, atol=0)
    configs = [job.config(*settings, f"pipeline.recompute={mode}") for mode in ("none", "full")]
    for stores, recomputes in zip(*job.launch(tmp_path / "weighed", task=partial(memory.each, memory.weigh, configs))):
        assert recomputes.measured < 0.6 * stores.measured, (recomputes, stores)


def changes_in_place(self, x, run):
    return run(lambda x: x * self.gain.mul_(0.9), self.first(x))


def replaces(self, x, run):
    def inner(x):
        self.gain = self.gain * 0.9
        return x * self.gain

    return run(inner, self.first(x))


def overwrites(self, x, run):
    return run(lambda x: x * self.gain.data.copy_(x.detach().mean(0)).clone(), self.first(x))


def test_a_buffer_for_which_the_second_run_matters_is_refused():
    for act in (changes_in_place, replaces):
        with pytest.raises(RefusedError, match=r"(?s)test_recompute\.py.* changes the buffer gain inside torch\.utils"):
            Scenario(partial(Checkpointed, act, False), toys.vectors()).plan(EAGER)
    assert Scenario(partial(Checkpointed, overwrites, False), toys.vectors()).plan(EAGER).stages


@pytest.mark.slow
@pytest.mark.parametrize("reentrant", [False, True])
def test_the_plan_stores_less(reentrant):
    plain, ours = (Scenario(partial(llama, at, True), toys.tokens(length=32)) for at in (None, reentrant))
    assert stored(ours, EAGER) < 0.5 * stored(plain, EAGER)


@pytest.mark.slow
def test_transformers_checkpointing_equals_a_plain_loop(tmp_path):
    samples = toys.tokens(length=[5, 5, 7, 3])

    def job(*settings):
        return Scenario(partial(llama, *settings), samples, toys.pad, samples[:2])

    jobs = {
        "hooks": (job(False), "pipeline.split=[model.layers.0.mlp]"),
        "reentrant": (job(True), "pipeline.split=[model.layers.0.mlp]"),
        "lora": (job(False, True), "amp=bf16"),
        "lora reentrant": (job(True, True), "pipeline.schedule=interleaved"),
    }
    trained = Trained(tmp_path, jobs, EAGER)
    for name in jobs:
        trained.assert_equals_plain(name)
