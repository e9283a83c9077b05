"""Plans from a few random paths through each model, and then follows many others from stage to stage, without ranks."""

import itertools
import random
from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from pipetrain.compiler.cost.cost_model import CostModel
from pipetrain.compiler.eager.placement import UnitChain
from pipetrain.compiler.eager.probe import ProbeJob, probe
from pipetrain.config.schema import AmpConfig
from pipetrain.eager.results import Wanted
from pipetrain.ir.batch import FlatBatch
from pipetrain.ir.hardware import Hardware
from pipetrain.ir.mesh import Mesh
from pipetrain.models.model import Model
from pipetrain.objectives.objective import Objective

CPU, DEPTH = torch.device("cpu"), 5


def layer():
    return nn.Linear(2, 2, bias=False)


def layers(count=DEPTH, make=layer):
    return nn.ModuleList(make() for _ in range(count))


def pair():
    return nn.Sequential(layer(), layer())


class Net(nn.Module):
    """`body(self, h, chance)` is the middle of its forward. `chance(p)` is true with that probability."""

    def __init__(self, body, **parts):
        super().__init__()
        self.stem, self.body = layer(), body
        for name, part in parts.items():
            setattr(self, name, part)
        self.norm, self.head = layer(), layer()

    def forward(self, x, seed):
        draws = random.Random(seed)
        return self.head(self.norm(self.body(self, self.stem(x), lambda p: draws.random() < p))).sum()


class Skipping(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = layer(), layer()

    def forward(self, h, chance):
        if chance(0.4):
            return h
        return self.second(self.first(h) if chance(0.9) else h)


def drop(self, h, chance):
    for block in self.blocks:
        if chance(0.6):
            h = block(h)
    return h


def drop_inside(self, h, chance):
    for block in self.blocks:
        h = block(h, chance)
    return h


def zipped(self, h, chance):
    for block, after in zip(self.blocks, self.afters):
        if chance(0.6):
            h = after(block(h))
    return h


def one_exit(self, h, chance):
    for block in self.blocks:
        h = block(h)
        self.head(self.norm(h))
        if chance(0.7):
            break
    return h


def many_exits(self, h, chance):
    for index, block in enumerate(self.blocks):
        h = block(h)
        if index < len(self.exits) and self.exits[index](h) is not None and chance(0.7):
            break
    return h


def experts(self, h, chance):
    for router, own, block in zip(self.routers, self.experts, self.blocks):
        h = router(h)
        for expert in own:
            h = expert(h) if chance(0.3) else h
        h = block(h)
    return h


def tower(self, h, chance):
    h = h + self.tower(h) if chance(0.1) else h
    for block in self.blocks:
        h = block(h)
    return h


def twice(self, h, chance):
    for block in self.blocks:
        if chance(0.7):
            h = block(block(h))
    return h


def loop(self, h, chance):
    while True:
        h = self.second(self.first(h))
        if chance(0.7):
            return h


def loop_of_experts(self, h, chance):
    for _ in range(3):
        h = self.router(h)
        for expert in self.blocks:
            h = expert(h) if chance(0.7) else h
    return h


def tied(self, h, chance):
    return self.last(drop(self, self.first(h), chance)) @ self.stem.weight


def direct(self, h, chance):
    for weight in self.weights:
        if chance(0.6):
            h = h @ weight * self.scale
    return h


def u_net(self, h, chance):
    for down in self.downs:
        h = down(h)
    for up in reversed(self.ups):
        h = up(h) if chance(0.9) else h
    return h


def two_stacks(self, h, chance):
    for block in self.blocks:
        h = block(h) if chance(0.6) else h
    for block in self.afters:
        h = block(h) if chance(0.6) else h
    return h


def shuffled(self, h, chance):
    for block in sorted(self.blocks, key=lambda _: [chance(0.5) for _ in range(4)]):
        h = block(h)
    return h


def two_views(self, h, chance):
    return drop(self, h, chance) + drop(self, -h, chance)


def recycled(self, h, chance):
    for _ in range(1 + chance(0.8) + chance(0.5)):
        for block in self.blocks:
            h = block(h)
    return h


def again_at_the_end(self, h, chance):
    h = self.last(drop(self, self.first(h), chance))
    return h if self.training else self.first(h)


def by_task(self, h, chance):
    h = self.towers["audio"](h) if chance(0.4) else h
    h = self.towers["image"](h) if chance(0.4) else h
    for block in self.blocks:
        h = block(h)
    return self.tasks[chance(0.5) + chance(0.5)](h)


def evaluation(self, h, chance):
    h = drop(self, h, chance)
    return h if self.training else self.calibration(h)


# With the weights that must each be on one stage.
MODELS = {
    "drop": (lambda: Net(drop, blocks=layers(make=pair)), ""),
    "drop_inside": (lambda: Net(drop_inside, blocks=layers(make=Skipping)), "stem"),
    "zipped": (lambda: Net(zipped, blocks=layers(), afters=layers()), ""),
    "one_exit": (lambda: Net(one_exit, blocks=layers()), "blocks"),
    "many_exits": (lambda: Net(many_exits, blocks=layers(make=pair), exits=layers(DEPTH - 1)), "stem"),
    "experts": (lambda: Net(experts, routers=layers(3), experts=layers(3, lambda: layers(3)), blocks=layers(3)), "b"),
    "tower": (lambda: Net(tower, tower=pair(), blocks=layers()), "blocks"),
    "twice": (lambda: Net(twice, blocks=layers()), "stem"),
    "loop": (lambda: Net(loop, first=layer(), second=pair()), "head"),
    "loop_of_experts": (lambda: Net(loop_of_experts, router=layer(), blocks=layers()), "head"),
    "shared": (lambda: Net(drop, blocks=nn.ModuleList([pair()] * DEPTH)), "head"),
    "tied": (lambda: Net(tied, first=layer(), blocks=layers(), last=layer()), "blocks"),
    "direct": (
        lambda: Net(
            direct,
            weights=nn.ParameterList(torch.ones(2, 2) for _ in range(DEPTH)),
            scale=nn.Parameter(torch.ones(())),
        ),
        "weights",
    ),
    "u_net": (lambda: Net(u_net, downs=layers(3), ups=layers(4)), ""),
    "two_stacks": (lambda: Net(two_stacks, blocks=layers(3), afters=layers(3)), "stem"),
    "shuffled": (lambda: Net(shuffled, blocks=layers()), "head"),
    "two_views": (lambda: Net(two_views, blocks=layers()), "head"),
    "recycled": (lambda: Net(recycled, blocks=layers(3)), "head"),
    "again_at_the_end": (lambda: Net(again_at_the_end, first=layer(), blocks=layers(), last=layer()), "blocks"),
    "by_task": (
        lambda: Net(
            by_task, towers=nn.ModuleDict({"image": pair(), "audio": pair()}), blocks=layers(), tasks=layers(3)
        ),
        "blocks",
    ),
    "evaluation": (lambda: Net(evaluation, blocks=layers(), calibration=layer()), ""),
}


def probed_paths(net, seeds):
    sources = {name: tensor.detach().clone() for name, tensor in net.state_dict().items()}
    job = ProbeJob(
        Objective(lambda model, batch: model(**batch), None, net, {}, AmpConfig(), CPU),
        Model(net, [], None, None, None, sources, []),
        lambda number: FlatBatch.of({"x": torch.ones(1, 2), "seed": seeds[number % len(seeds)]}, 1),
        *(True, True, Wanted(False, {}, False), CPU, 0, CostModel(Hardware("cpu"), Mesh({}))),
    )
    with patch("pipetrain.compiler.eager.probe.MOST_CALLS", len(seeds)):
        return probe(job).paths


def events_of(net, seed):
    """Each module's call and each weight's use, as seen without the planner's help."""
    names, events, calls = {parameter: name for name, parameter in net.named_parameters()}, [], {}

    class Uses(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            events.extend(names[item] for item in args if isinstance(item, nn.Parameter))
            return function(*args, **(kwargs or {}))

    def enter(name):
        calls[name] = calls.get(name, 0) + 1
        events.append((name, calls[name]))

    hooks = [at.register_forward_pre_hook(lambda *_, name=name: enter(name)) for name, at in net.named_modules()]
    with Uses():
        net.train(seed % 4 > 0)(torch.ones(1, 2), seed)
    for hook in hooks:
        hook.remove()
    return tuple(events)


def missing_weight(events, placement):
    stage = 0
    for event in events:
        if isinstance(event, tuple):
            stage = max(stage, placement.starts.get(event, 0))
        elif (stage := min((at for at in placement.parameters[event] if at >= stage), default=None)) is None:
            return event
    return None


def check_random_paths(name, plans):
    make, alone = MODELS[name]
    net, draws = make(), random.Random(0)
    followed = {events_of(net, seed) for seed in range(40 + 5 * plans)}
    for _ in range(plans):
        seeds = [draws.randrange(10**6) for _ in range(draws.randint(3, 4))]
        chain = UnitChain(net.train(), probed_paths(net.train(), seeds), finest=True)
        choices = [cuts for count in (1, 2, 3) for cuts in itertools.combinations(range(1, len(chain.units)), count)]
        for cuts in draws.sample(choices, min(len(choices), 25)):
            placement = chain.place(cuts)
            for events in followed:
                assert not missing_weight(events, placement), (seeds, placement, events)
            own = {weight: stages for weight, stages in placement.parameters.items() if weight.startswith(alone)}
            assert all(len(stages) == 1 for stages in own.values()), (seeds, own)
            assert len(placement.parameters["stem.weight"]) <= 1 + (name == "tied")


@pytest.mark.parametrize("name", MODELS)
def test_any_path_finds_its_weights(name):
    check_random_paths(name, plans=1)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_any_path_finds_its_weights_under_many_plans(name):
    check_random_paths(name, plans=12)


def test_no_cut_parts_a_tensor_from_its_gradient():
    def penalty(self, h, _):
        start = h = self.blocks[0](h)
        h = self.blocks[2](self.blocks[1](h))
        if self.training:
            h = h + torch.autograd.grad(h.sum(), start, create_graph=True)[0]
        return self.blocks[3](h)

    net = Net(penalty, blocks=layers(4))
    chain = UnitChain(net, probed_paths(net, [0]), finest=True)
    stages = chain.place(range(1, len(chain.units))).parameters
    assert [stages[f"blocks.{index}.weight"] for index in range(4)] == [(1,), (1,), (1,), (2,)]
