"""Small models that keep state from one call to the next."""

import itertools
import random
from collections import OrderedDict, deque
from dataclasses import dataclass

import numpy
import torch
from torch import nn
from torch.nn import functional

CLOCK = {"calls": 0}


def rows(count=24, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [{"x": torch.randn(6, generator=generator), "labels": torch.tensor(at % 3)} for at in range(count)]


class Chain(nn.Module):
    """A subclass acts before the blocks, after each, or on the loss."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(6, 6) for _ in range(4))
        self.head = nn.Linear(6, 3)

    def begin(self, x):
        return x

    def after(self, h, index):
        return h

    def end(self, loss):
        return loss

    def forward(self, x, labels):
        h = self.begin(x)
        for index, block in enumerate(self.blocks):
            h = self.after(h + block(h).tanh(), index)
        return self.end(functional.cross_entropy(self.head(h), labels))


class CountsLast(Chain):
    calls = 0

    def begin(self, x):
        return x * (1 + self.calls / 8)

    def end(self, loss):
        self.calls += 1
        return loss


class Draws(Chain):
    def after(self, h, index):
        return h * (0.5 + random.random()) + numpy.random.rand()


@dataclass
class Meter:
    total: float = 0.0


class Everything(Chain):
    """Some of its state first changes after the probe's calls. Evaluation counts too."""

    rounds = 0

    def __init__(self):
        super().__init__()
        Everything.rounds = CLOCK["calls"] = 0
        self.generators = random.Random(1), numpy.random.default_rng(2), torch.Generator().manual_seed(3)
        self.ticks, self.counts, self.window, self.meter = torch.zeros(()), numpy.zeros(2), deque(maxlen=3), None
        self.late, self.switches, self.losses = torch.ones(6), 0, []
        self.register_buffer("steps", torch.zeros(()))
        self.register_buffer("late_mean", torch.zeros(6))
        self.register_buffer("table", torch.ones(1), persistent=False)
        seen = 0

        def count(module, args, output):
            nonlocal seen
            seen += 1
            return output * (1 + seen / 50)

        self.blocks[1].register_forward_hook(count)

    def train(self, mode=True):
        self.switches += mode != self.training
        return super().train(mode)

    def begin(self, x):
        CLOCK["calls"] += 1
        self.ticks += 1
        self.window.append(self.generators[0].random())
        if CLOCK["calls"] > 6:
            self.late.data.mul_(0.9)
            self.meter = self.meter or Meter()
            self.meter.total += 0.1
            x = x + self.meter.total
        if CLOCK["calls"] % 4 == 3:
            self.register_buffer("table", torch.linspace(1, 2, len(self.table) + 1), persistent=False)
        return x * self.late + sum(self.window) / 3 + self.steps / 20 + Everything.rounds / 30 + self.switches / 4

    def after(self, h, index):
        self.counts[index % 2] += self.generators[1].random()
        self.stash, self.callback = h, lambda: index
        noise = torch.rand(6, generator=self.generators[2]) + random.random() + numpy.random.rand()
        return h * self.table.mean() / 1.5 + noise / 10 + self.ticks / 40 + self.counts.sum() / 100

    def end(self, loss):
        Everything.rounds += 1
        self.steps += self.training
        self.losses.append(loss.detach())
        if CLOCK["calls"] > 6 and self.training:
            self.late_mean = self.late_mean + self.stash.detach().mean(0)
        return loss * (2 if len(self.losses) > 9 else 1)


class ClearsLast(Chain):
    """Its calls leave nothing, but one that stops at a cut would."""

    def __init__(self):
        super().__init__()
        self.penalty = 0.0

    def after(self, h, index):
        self.penalty = self.penalty + h.square().mean()
        return h

    def end(self, loss):
        loss, self.penalty = loss + self.penalty / 10, 0.0
        return loss


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(context, h, model):
        context.model = model
        return h.clone()

    @staticmethod
    def backward(context, gradient):
        context.model.norms.append(float(gradient.norm()))
        return gradient * (1 - context.model.calls / 6) * context.model.strength, None


class ReadsInBackward(Chain):
    def __init__(self):
        super().__init__()
        self.calls, self.norms, self.is_high = 0, [], False
        self.register_buffer("strength", torch.ones(()))

    def begin(self, x):
        self.calls += 1
        self.strength *= 0.8
        return x

    def after(self, h, index):
        h.register_hook(lambda gradient: gradient * (1 + self.calls % 3) / self.last_loss * (2 if self.is_high else 1))
        return Reverse.apply(h, self)

    def end(self, loss):
        self.last_loss, self.is_high = loss.item(), bool(loss > 1.1)
        return loss


class WritesInBackward(Chain):
    scale = 1.0

    def after(self, h, index):
        h = h * self.scale
        h.register_hook(lambda gradient: setattr(self, "scale", 1 + float(gradient.norm())))
        return h


class Tally(torch.autograd.Function):
    @staticmethod
    def forward(context, h, model):
        model.tally += 1
        return h.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient, None


class CountsInFunction(Chain):
    tally = 0

    def after(self, h, index):
        return h if index else Tally.apply(h, self)

    def end(self, loss):
        return loss * (1 + self.tally)


class Harmless(Chain):
    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList([nn.BatchNorm1d(6), nn.BatchNorm1d(6, momentum=None)])
        self.instance = nn.InstanceNorm1d(2, track_running_stats=True)
        self.history, self.masks, self.warned, self.penalties = [], {}, False, []

    def begin(self, x):
        self.warned = True
        self.penalties.clear()
        if len(x) not in self.masks:
            self.masks[len(x)] = torch.ones(len(x), 1)
        return x * self.masks[len(x)]

    def after(self, h, index):
        self.penalties.append(h.square().mean())
        if index == 1:
            return h + self.instance(h.view(-1, 2, 3)).flatten(1) / 10
        return h + self.norms[index // 2](h) / 10 if index < 3 else h

    def end(self, loss):
        self.last_loss, self.stash = loss.item(), loss
        self.history.append(loss.item())
        return loss + sum(self.penalties) / 100


class ReadsLength(Chain):
    def __init__(self):
        super().__init__()
        self.losses = []

    def end(self, loss):
        self.losses.append(loss.detach())
        return loss * (2 if len(self.losses) > 100 else 1)


class Averages(Chain):
    average = 1.0

    def end(self, loss):
        self.average = 0.9 * self.average + 0.1 * loss.item()
        return loss / self.average


class CoolsByAverage(Averages):
    def begin(self, x):
        return x / (1 + self.average)


class RemembersOutput(Chain):
    memory = torch.zeros(6)

    def begin(self, x):
        return x + self.memory

    def after(self, h, index):
        self.memory = h.detach().mean(0)
        return h


class KeepsMaximum(Chain):
    largest = 0.0

    def begin(self, x):
        self.largest = max(self.largest, x.max().item())
        return x / self.largest


class CountsOnParameter(Chain):
    def begin(self, x):
        weight = self.blocks[0].weight
        weight.calls = getattr(weight, "calls", 0) + 1
        return x * weight.calls


class StartsFromData(Chain):
    spread = None

    def begin(self, x):
        if self.spread is None:
            self.spread = x.std()
        return x / self.spread


class OwnGenerator(Chain):
    def __init__(self):
        super().__init__()
        self.generator = numpy.random.default_rng(0)

    def begin(self, x):
        return x * self.generator.random()


class CountsRarely(Chain):
    outliers = 0

    def begin(self, x):
        if x.max() > 50:
            self.outliers += 1
        return x / (1 + self.outliers)


class Iterates(Chain):
    def __init__(self):
        super().__init__()
        self.scales = itertools.cycle([1.0, 2.0])

    def begin(self, x):
        return x * next(self.scales)


class GrowsSavedBuffer(Chain):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(0))

    def begin(self, x):
        self.seen = torch.cat([self.seen, x[0]])
        return x


class Stashes(Chain):
    def after(self, h, index):
        self.stash = h
        return h

    def end(self, loss):
        return loss + self.stash.square().mean()


class CountsFirst(Chain):
    calls = 0

    def begin(self, x):
        self.calls += 1
        return x * self.calls


class DrawsAfterWarmUp(CountsFirst):
    def after(self, h, index):
        return h * random.random() if self.calls > 6 else h


class ChangesPhase(CountsFirst):
    phase = 1

    def after(self, h, index):
        return h / self.phase

    def end(self, loss):
        if self.calls == 7:
            self.phase = 2
        return loss


class TakesTurns(Chain):
    def __init__(self):
        super().__init__()
        self.gains = OrderedDict(low=0.5, same=1.0, high=2.0)

    def begin(self, x):
        self.gains.move_to_end(name := next(iter(self.gains)))
        return x * self.gains[name]


class UsesUpSet(Chain):
    def __init__(self):
        super().__init__()
        self.left = set(range(5, 20))

    def begin(self, x):
        self.left.remove(largest := max(self.left))
        return x * largest / 10


class HasBackwardHooks(Chain):
    def __init__(self):
        super().__init__()
        self.gates = nn.ModuleList(nn.Tanh() for _ in self.blocks)
        for gate in self.gates:
            gate.register_full_backward_hook(lambda module, inputs, outputs: (inputs[0] / 2,))

    def after(self, h, index):
        return self.gates[index](h)


class HookAroundBlocks(Chain):
    def __init__(self):
        super().__init__()
        self.stem, self.blocks = nn.Linear(6, 6), nn.Sequential(*self.blocks)
        self.blocks.register_full_backward_hook(lambda module, inputs, outputs: (inputs[0] / 2,))

    def forward(self, x, labels):
        return functional.cross_entropy(self.head(self.blocks(self.stem(x))), labels)


class RemembersEachLayer(Chain):
    """As Transformer-XL does."""

    memories = None

    def forward(self, x, labels):
        h, inputs = x, []
        for index, block in enumerate(self.blocks):
            inputs.append(h)
            h = h + block(h + (self.memories[index].mean(0) if self.memories else 0)).tanh()
        loss = functional.cross_entropy(self.head(h), labels)
        self.memories = [torch.cat(pair)[-4:].detach() for pair in zip(self.memories or inputs, inputs)]
        return loss


class NormalisesWeights(Chain):
    def __init__(self):
        super().__init__()
        nn.utils.spectral_norm(self.blocks[1])
        nn.utils.parametrizations.spectral_norm(self.blocks[2])
        nn.utils.parametrizations.weight_norm(self.blocks[3])


class EncodesTwoViews(Chain):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(*(at for _ in range(3) for at in (nn.Linear(6, 6), nn.Tanh(), nn.BatchNorm1d(2))))
        self.blocks = self.blocks[:1]

    def begin(self, x):
        views = torch.stack([x, x.flip(1)], 1)
        return (self.encoder(views) + self.encoder(views.square())).mean(1)


class AssignsBuffer(CountsFirst):
    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.ones(6))

    def after(self, h, index):
        return h if index else h * self.scale.clone()

    def end(self, loss):
        self.scale = torch.full((6,), 1 / self.calls)
        return loss


class AssignsBufferLate(AssignsBuffer):
    def end(self, loss):
        if self.calls > 9:
            self.scale = loss.detach().expand(6) / 2
        return loss
