"""What a model's own Python may do across a cut. Each model runs on real ranks, against a plain loop."""

import copy
import json
import random
from functools import partial

import numpy
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence

from pipetrain.utils.errors import RefusedError
from tests import toys
from tests.compiler import memory
from tests.eager.jobs import Trained
from tests.support import Scenario

WIDTH = 8
SAMPLES = toys.vectors()
INPUT = next(key for key in SAMPLES[0] if key != "labels")
SPLIT = "pipeline.split=[blocks.2]"


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)

    def forward(self, h):
        change = self.linear(h).tanh()
        self.penalty = change.square().mean()
        return h + change


class Net(nn.Module):
    """`body(net, x)` gives the head's input, or that and a further term of the loss."""

    def __init__(self, body):
        super().__init__()
        self.body, self.head = body, nn.Linear(WIDTH, 4)
        self.blocks = nn.ModuleList(Block() for _ in range(4))
        self.lstm = nn.LSTM(2, WIDTH) if body is packs_sequences else None
        self.register_buffer("scale", torch.ones(WIDTH))

    def early(self, h):
        return self.blocks[1](self.blocks[0](h))

    def late(self, h):
        return self.blocks[3](self.blocks[2](h))

    def forward(self, labels, **inputs):
        result = self.body(self, inputs[INPUT])
        h, more = result if isinstance(result, tuple) else (result, 0)
        return functional.cross_entropy(self.head(h), labels) + more


def ends_early(net, x):
    for block in net.blocks:
        x = block(x)
        if x[0, 0] > 0.3:
            break
    return x


def stashes_a_loss(net, x):
    return net.late(net.early(x)), sum(block.penalty for block in net.blocks)


def calls_a_block_twice(net, x):
    return net.blocks[0](net.late(net.early(x)))


def skips_blocks(net, x):
    for index, block in enumerate(net.blocks):
        x = block(x) if x[0, index] > 0 else x
    return x


def draws_in_every_block(net, x):
    for block in net.blocks:
        x = block(x) * random.uniform(0.5, 1) if numpy.random.rand() < 0.8 else x
    return x


def reads_values(net, x):
    h = net.early(x)
    order, (low, _) = h.detach().numpy().argsort(-1), h.min(-1)
    picked, text = h[h > 0], f"{h.mean():.1f}"
    h = h.gather(1, torch.from_numpy(order)) * len(text) * low.tolist()[0] / 4
    return net.late(h), picked.mean() * picked.numel() / 50


def writes_through_views(net, x):
    both = torch.cat([net.early(x), x], 1)
    left, right, wide = both[:, :WIDTH], both[:, WIDTH:], x[:1].expand(len(x), -1)
    right += net.late(left.clone() + wide)
    return both.view(len(x), 2, WIDTH).sum(1)


def changes_its_input(net, x):
    first = x[:, :2]
    x.mul_(0.5).unsqueeze_(1)
    h = net.late(net.early(x.clone()))
    return (h + x)[:, 0] + first.sum(1, keepdim=True)


def detaches(net, x):
    """The first blocks get no gradient, and so no weight decay."""
    h = net.early(x)
    return net.late(h.detach()) * (h > 0)


class Halved(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor):
        return tensor * float(tensor.abs().max() > 0)

    @staticmethod
    def backward(context, gradient):
        return gradient / 2


halved = Halved.apply


def uses_other_kinds_of_ops(net, x):
    h = halved(net.early(torch.autograd.Variable(x * 2)))
    h = torch.vmap(torch.roll, (0, None))(h, 1) + torch.Tensor(len(x), WIDTH).fill_(0.1)
    if h.requires_grad:
        h.register_hook(lambda gradient: gradient.mul(3))
    try:
        torch.linalg.cholesky(-torch.eye(2))
    except torch.linalg.LinAlgError:
        h = h / 2
    with torch.no_grad():
        gate = net.blocks[2](h).sigmoid()
    return net.blocks[3](h) * gate


def packs_sequences(net, x):
    lengths = (x[:, 0] > 0) + 3
    packed = pack_padded_sequence(net.early(x).view(-1, 4, 2), lengths, batch_first=True, enforce_sorted=False)
    return net.late(net.lstm(packed)[1][0][0])


def decays_a_buffer(net, x):
    """Backward needs the value that its own forward saw, though later ones have run."""
    net.scale.data.mul_(0.8 if net.training else 1.0)  # the last evaluation follows the export
    scale = net.scale if torch.distributed.group.WORLD else net.scale.clone()  # as the plain loop defers backward
    return net.late(net.early(x) * scale) * scale


def counts_at_the_end(net, x):
    h = net.late(net.early(x) / getattr(net, "calls", 1))
    net.calls = getattr(net, "calls", 1) + 1
    return h


def seeds_torch(net, x):
    torch.manual_seed(int(x.abs().sum() * 1000))
    return functional.dropout(net.late(functional.dropout(net.early(x), 0.3)), 0.3)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor):
        return tensor.view_as(tensor)

    @staticmethod
    def backward(context, gradient):
        return -gradient


def reverses_the_gradient(net, x):
    return net.late(Reversed.apply(net.early(x)))


def keeps_a_view_without_gradient(net, x):
    h = net.early(x)
    with torch.no_grad():
        fixed = h[:]
    return net.late(h) + fixed.square()


def hooks_a_view(net, x):
    def hooked(flat):
        if flat.requires_grad:
            flat.register_hook(lambda gradient: gradient / 2)
        return flat.view(-1, WIDTH)

    return net.late(hooked(net.early(x).view(-1)))


def copies_deeply(net, x):
    first, second = copy.deepcopy([{"a": x, "b": x * 2}, {"a": x + 1}])
    return net.late(net.early(first["a"] + first["b"] + second["a"]))


BODIES = [
    reverses_the_gradient,
    keeps_a_view_without_gradient,
    hooks_a_view,
    copies_deeply,
    ends_early,
    stashes_a_loss,
    calls_a_block_twice,
    skips_blocks,
    draws_in_every_block,
    reads_values,
    writes_through_views,
    changes_its_input,
    detaches,
    uses_other_kinds_of_ops,
    packs_sequences,
    decays_a_buffer,
    counts_at_the_end,
    seeds_torch,
]


def job(body):
    return Scenario(partial(Net, body), SAMPLES, eval_samples=None if body is draws_in_every_block else SAMPLES[:5])


DECAY = "optim.weight_decay=0.1"
LM = Scenario(partial(toys.TinyLM, tied=True), toys.tokens(counted=[1, 3, 0, 0, 7, 2]))
JOBS = {body.__name__: (job(body), SPLIT, f"+{DECAY}") for body in BODIES}
JOBS |= {name: (job(stashes_a_loss), f"pipeline.schedule={name}") for name in ("gpipe", "zb_h1", "zb_v", "auto")}
JOBS |= {
    "interleaved": (job(writes_through_views), "pipeline.schedule=interleaved"),
    "blocking messages": (job(skips_blocks), "pipeline.schedule=zb_v", "launch.blocking=true"),
    "ties, token weights and clipping": (LM, "train.clip_norm=0.1"),
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return Trained(tmp_path_factory.mktemp("eager"), JOBS, "pipeline.capture=eager", "train.steps=3")


@pytest.mark.parametrize("name", JOBS)
def test_it_equals_a_plain_loop(trained, name):
    trained.assert_equals_plain(name)


def test_each_stage_holds_its_own_weights(trained):
    plan = json.loads((trained.folder / "stashes_a_loss" / "plan.json").read_text())
    held = [{name.rpartition(".")[0].removesuffix(".linear") for name in at["parameters"]} for at in plan["stages"]]
    assert plan["capture"] == "eager"
    assert held == [{"blocks.0", "blocks.1"}, {"blocks.2", "blocks.3", "head"}]


@pytest.mark.slow
def test_a_middle_stage_relays_what_it_does_not_use(tmp_path):
    jobs = {body.__name__: (job(body), "pipeline.split=[blocks.1,blocks.2]") for body in BODIES}
    trained = Trained(tmp_path, jobs, "pipeline.capture=eager", "mesh.pp=3")
    for name in jobs:
        trained.assert_equals_plain(name)


def late_feedback(net, x):
    """It begins after the planner's calls."""
    net.calls = getattr(net, "calls", 0) + 1
    h = net.late(net.early(x) * getattr(net, "size", 1.0))
    if net.calls > 12:
        net.size = h.mean().item()
    return h


def late_reordering(net, x):
    net.calls = getattr(net, "calls", 0) + 1
    return net.late(net.early(x)) if net.calls <= 12 else net.early(net.late(x))


def keeps_a_weight(net, x):
    net.kept = getattr(net, "kept", net.blocks[0].linear.bias.data)
    return net.late(net.early(x)) + net.kept


def unfreezes(net, x):
    net.calls = getattr(net, "calls", 0) + 1
    net.head.bias.requires_grad_(net.calls <= 12)
    return net.late(net.early(x))


class StoredView(Net):
    def __init__(self):
        super().__init__(lambda net, x: net.late(net.early(x)) @ net.view)
        self.view = self.blocks[0].linear.weight.data.t()


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (partial(Net, late_feedback), r"getattr\(net, \"size\".*differs between the stages.*mesh.pp=1"),
        (partial(Net, late_reordering), r"needs blocks.0.linear.weight on stage 1.*pipeline.shared="),
        pytest.param(partial(Net, keeps_a_weight), r"net.kept`.*a kept view", marks=pytest.mark.slow),
        pytest.param(partial(Net, unfreezes), "changes whether head.bias is trained", marks=pytest.mark.slow),
    ],
)
def test_what_would_be_wrong_ends_the_run(tmp_path, model, message):
    with pytest.raises(RefusedError, match=message):
        Scenario(model, SAMPLES).train(tmp_path, "pipeline.capture=eager", SPLIT, "train.steps=4")


@pytest.mark.parametrize("capture", ["graph", pytest.param("eager", marks=pytest.mark.slow)])
def test_a_stored_view_of_a_weight_is_refused(tmp_path, capture):
    """It would keep the starting values."""
    job = Scenario(StoredView, SAMPLES)
    run = job.plan if capture == "graph" else partial(job.train, tmp_path)
    with pytest.raises(RefusedError, match=r"reaches blocks.0.linear.weight through a stored view"):
        run(f"pipeline.capture={capture}")


def test_shared_weights_may_be_used_in_any_order(tmp_path):
    jobs = {"shared": (Scenario(partial(Net, late_reordering), SAMPLES), "pipeline.shared=['blocks.[01].*']")}
    Trained(tmp_path, jobs, "pipeline.capture=eager", SPLIT, "train.steps=4").assert_equals_plain("shared")


def test_memory_does_not_grow_with_the_microbatches(tmp_path):
    wide = Scenario(partial(toys.TinyLM, layers=2), toys.tokens(64))
    configs = [
        wide.config("pipeline.capture=eager", "pipeline.split=[blocks.1]", f"train.batch_size={size}")
        for size in (8, 32)
    ]
    few, many = wide.launch(tmp_path, task=partial(memory.each, memory.weigh, configs))
    assert [rank.measured for rank in many] == pytest.approx([rank.measured for rank in few], rel=0.05)
