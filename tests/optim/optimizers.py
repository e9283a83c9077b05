"""Optimizers as users write them, and a plain loop that treats them as their authors expect."""

import math
from collections import deque

import numpy as np
import torch
from hydra.utils import instantiate
from torch.utils.data import default_collate


def flat(params):
    return [tensor for item in params for tensor in (item["params"] if isinstance(item, dict) else [item])]


class Elementwise(torch.optim.Optimizer):
    def __init__(self, params, lr, **defaults):
        super().__init__(params, {"lr": lr, **defaults})

    def trained(self):
        return [(at, group) for group in self.param_groups for at in group["params"] if at.grad is not None]


class SlowVectors(torch.optim.SGD):
    """Takes no groups, and makes its own by the number of dimensions."""

    def __init__(self, params, lr, most=math.inf):
        params = list(params)
        fast = [tensor for tensor in params if tensor.dim() > 1 and tensor.numel() <= most]
        slow = [tensor for tensor in params if tensor.dim() < 2 or tensor.numel() > most]
        super().__init__([{"params": fast}, {"params": slow, "lr": lr / 10}], lr=lr, momentum=0.5)


class Paired(torch.optim.Optimizer):
    """One optimizer for the matrices and one for the vectors, neither of which takes an empty list."""

    def __init__(self, params, lr):
        params = flat(params)
        super().__init__(params, {"lr": lr})
        self.parts = [
            torch.optim.SGD([tensor for tensor in params if tensor.dim() > 1], lr=lr, momentum=0.9),
            torch.optim.Adagrad([tensor for tensor in params if tensor.dim() < 2], lr=lr / 4, eps=1e-3),
        ]

    def step(self):
        for part in self.parts:
            part.step()


class Lookahead:
    """Not a subclass, with state in a dict and a counter of its own, around an optimizer with a tensor rate."""

    def __init__(self, params, lr):
        self.base = torch.optim.SGD(params, lr=torch.tensor(lr), momentum=0.9)
        self.param_groups, self.calls = self.base.param_groups, 0
        self.slow = {tensor: tensor.detach().clone() for tensor in flat(self.param_groups)}

    @torch.no_grad()
    def step(self):
        self.base.step()
        self.calls += 1
        for tensor, slow in self.slow.items() if self.calls % 3 == 0 else ():
            tensor.copy_(slow.lerp_(tensor, 0.5))


class Hoarding(Elementwise):
    """Lowers its own rate, and keeps every ordinary form of state, with gradients that it does not copy."""

    @torch.no_grad()
    def step(self):
        self.state["calls"] = self.state.get("calls", 0) + 1
        for weight, group in self.trained():
            state = self.state[weight]
            if not state:
                state.update(last=deque(maxlen=2), count=torch.zeros(()), nothing=None, empty=[], mode="a/b:c")
                state["nested"] = {1: (torch.zeros_like(weight), np.float32(0.5)), "1": [torch.zeros(16)]}
            assert (state["nothing"], state["empty"], state["mode"]) == (None, [], "a/b:c")
            (total, share), (tally,) = state["nested"][1], state["nested"]["1"]
            state["last"].append(weight.grad)
            state["count"] += 1
            tally += 1
            total += weight.grad
            weight -= group["lr"] * (sum(state["last"]) + total * share / (state["count"] + tally.mean()))
            weight *= 1 - 0.01 / self.state["calls"] / group.setdefault("seen", [1])[-1]
        for group in self.param_groups:
            group["lr"] *= 0.8
            group["seen"] = [*group.get("seen", [1]), self.state["calls"] + 1]


class Factored(Elementwise):
    """A list of statistics for each axis, one of which lies transposed in memory."""

    @torch.no_grad()
    def step(self):
        for weight, group in self.trained():
            update = weight.grad
            axes = self.state[weight].setdefault("axes", [torch.eye(size).T for size in weight.shape])
            for axis, moment in enumerate(axes):
                rows = weight.grad.movedim(axis, 0).reshape(len(moment), -1)
                moment += rows @ rows.T
                update = (update.movedim(axis, -1) @ moment).movedim(-1, axis)
            weight -= group["lr"] * update


class Averaging(Elementwise):
    """Schedule-free SGD. It finds the average from the weights, so `train()` undoes `eval()` only roughly."""

    training = False

    @torch.no_grad()
    def switch(self, training, share):
        for weight, state in self.state.items() if training != self.training else ():
            weight.lerp_(state["fast"], share)
        self.training = training

    def train(self):
        self.switch(True, 1 - 0.7)

    def eval(self):
        self.switch(False, 1 - 1 / 0.7)

    @torch.no_grad()
    def step(self):
        assert self.training
        for group in self.param_groups:
            group["count"] = group.get("count", 0) + 1
        for weight, group in self.trained():
            fast = self.state[weight].setdefault("fast", weight.clone())
            weight.lerp_(fast, 1 / group["count"])
            weight += group["lr"] * (0.7 * (1 - 1 / group["count"]) - 1) * weight.grad
            fast -= group["lr"] * weight.grad


def train_plain(job, config):
    """The starting weights, the final ones and the evaluation loss, under torch's own linear schedule."""
    torch.manual_seed(config.train.seed)
    model, size, steps = job.model(), config.train.batch_size, config.train.steps
    start = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    optimizer = instantiate(config.optim.target, _partial_=True)(model.parameters())
    parts = getattr(optimizer, "parts", [getattr(optimizer, "base", optimizer)])
    schedules = [torch.optim.lr_scheduler.LinearLR(part, 1.0, 0.0, steps) for part in parts]
    getattr(optimizer, "train", int)()
    for step in range(steps):
        first = step * size % len(job.samples)
        model.zero_grad()
        model(**default_collate(job.samples[first : first + size])).backward()
        optimizer.step()
        for schedule in schedules:
            schedule.step()
    getattr(optimizer, "eval", int)()
    return start, model.state_dict(), model(**default_collate(job.eval_samples)).item()


def assert_trained_as_plain(result, job, config):
    start, weights, eval_loss = train_plain(job, config)
    assert math.isclose(result.metrics[-1]["eval_loss"], eval_loss, rel_tol=1e-5)
    for name, tensor in result.weights.items():
        assert (tensor - weights[name]).norm() <= 1e-3 * (weights[name] - start[name]).norm(), name
