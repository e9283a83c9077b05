"""Any optimizer updates as in a plain loop and resumes, or is refused before it trains."""

import dataclasses
from functools import partial

import pytest
import torch
from torch import nn

from pipetrain import load_config
from pipetrain.ir.mesh import Mesh
from pipetrain.optim.optimizer import make_updater
from pipetrain.optim.optimizer_probe import check_optimizer
from pipetrain.optim.settings import OptimizerSettings
from pipetrain.trainer import loop
from pipetrain.utils.errors import RefusedError
from tests import toys
from tests.optim import optimizers
from tests.support import Result, Scenario


class Tied(toys.TinyLM):
    """With a scalar and vectors of 16, which have the shapes of some of `Hoarding`'s counters."""

    def __init__(self):
        super().__init__(layers=1, tied=True)
        self.gain = nn.Parameter(torch.tensor(0.5))

    def forward(self, input_ids, labels):
        return self.score(self.hidden(input_ids) * self.gain, labels)


JOB = Scenario(Tied, toys.tokens(), eval_samples=toys.tokens(4, seed=1))
COMMON = "optim.lr=0.05 lr_schedule=linear train.steps=4 train.microbatch_size=4 checkpoint.every=2"
MESHES = {"pipeline": "mesh.pp=2", "zero": "mesh.pp=1 mesh.dp=2 mesh.zero=1", "tensor": "mesh.pp=1 mesh.tp=2"}
RUNS = {
    "pipeline": ["SlowVectors", "Paired", "Hoarding", "Factored", "Averaging"],
    "zero": ["Lookahead", "Hoarding", "Averaging"],
}
MOVES = [("pipeline", "zero", "Hoarding"), ("zero", "tensor", "Hoarding"), ("pipeline", "tensor", "SlowVectors")]
CASES = [(mesh, name) for mesh, names in RUNS.items() for name in names]


def config_of(mesh, name, *settings):
    target = [f"optim._target_=tests.optim.optimizers.{name}"] if name else []
    settings = [*COMMON.split(), *MESHES[mesh].split(), *target, *settings]
    return JOB.config(*{setting.partition("=")[0]: setting for setting in settings}.values())


def in_turn(configs, _, world):
    """Each run's refusal, if any. Starting ranks takes longer than these runs do."""
    refusals = {}
    for name, config in configs.items():
        (world.run_dir / name).mkdir(exist_ok=True)
        try:
            loop.train(config, dataclasses.replace(world, run_dir=world.run_dir / name))
        except RefusedError as error:
            refusals[name] = str(error)
    return refusals


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder, refusals = tmp_path_factory.mktemp("optimizers"), {}

    def resuming(mesh, name):
        return f"checkpoint.resume={folder / mesh / name}/checkpoints/step_2"

    for mesh in MESHES:
        configs = {
            f"{name}_moved": config_of(to, name, resuming(start, name)) for start, to, name in MOVES if to == mesh
        }
        for name in RUNS.get(mesh, ()):
            configs[name] = config_of(mesh, name, "train.eval_every=2")
            configs[f"{name}_resumed"] = config_of(mesh, name, resuming(mesh, name))
        if mesh == "zero":
            configs["undisturbed"] = config_of(mesh, "Averaging", "checkpoint.every=null")
            configs["adamw"] = config_of(mesh, None, "optim=adamw")
            configs["amsgrad"] = config_of(mesh, None, "optim=adamw", "+optim.amsgrad=true", resuming(mesh, "adamw"))
            configs["sgd"] = config_of(mesh, None)
            configs["momentum"] = config_of(mesh, None, "+optim.momentum=0.9", resuming(mesh, "sgd"))
        refusals |= JOB.launch(folder / mesh, *MESHES[mesh].split(), task=partial(in_turn, configs))
    return folder, refusals


def assert_identical(ours, theirs):
    torch.testing.assert_close(Result.read(ours).weights, Result.read(theirs).weights, rtol=0, atol=0)


@pytest.mark.parametrize(("mesh", "name"), CASES)
def test_it_trains_as_in_a_plain_loop_and_resumes_bit_for_bit(runs, mesh, name):
    folder = runs[0] / mesh
    optimizers.assert_trained_as_plain(Result.read(folder / name), JOB, config_of(mesh, name))
    assert_identical(folder / f"{name}_resumed", folder / name)


@pytest.mark.parametrize(("mesh", "name"), [move[1:] for move in MOVES])
def test_it_resumes_on_another_mesh(runs, mesh, name):
    optimizers.assert_trained_as_plain(Result.read(runs[0] / mesh / f"{name}_moved"), JOB, config_of(mesh, name))


def test_evaluating_and_saving_leave_training_as_it_was(runs):
    assert_identical(runs[0] / "zero/undisturbed", runs[0] / "zero/Averaging")


def test_a_setting_that_needs_new_state_works_or_is_refused_by_name(runs):
    folder, refusals = runs
    assert list(refusals) == ["amsgrad"]
    assert refusals["amsgrad"].startswith("optim.amsgrad: ") and "max_exp_avg_sq" in refusals["amsgrad"]
    faster, plain = (Result.read(folder / "zero" / name).weights["gain"] for name in ("momentum", "sgd"))
    assert not torch.equal(faster, plain)


def test_a_new_rate_scales_the_one_that_the_optimizer_had_reached():
    def updater(lr):
        config = load_config(["model=hf", "optim._target_=tests.optim.optimizers.Hoarding", f"optim.lr={lr}"])
        return make_updater(OptimizerSettings(config.optim), {"weight": torch.ones(3)}, {"weight": (3,)})

    old, new = updater(0.5), updater(0.1)
    old.step({"weight": torch.ones(3)}, 0.25, 0.5)
    new.restore(old.state())
    assert new.optimizer.param_groups[0]["lr"] == pytest.approx(0.1 * 0.8)


def test_a_rank_with_only_vectors_updates_them():
    config = load_config(["model=hf", "optim._target_=tests.optim.optimizers.Paired", "optim.lr=0.4"])
    bias = torch.zeros(3)
    make_updater(OptimizerSettings(config.optim), {"bias": bias}, {"bias": (3,)}).step(
        {"bias": torch.ones(3)}, 0.2, 0.4
    )
    assert bias.tolist() == pytest.approx([-0.05 / 1.001] * 3)


def test_groups_that_only_the_models_own_sizes_show_are_refused(tmp_path):
    job = Scenario(partial(toys.TinyLM, layers=1, width=128), toys.tokens())
    settings = "optim._target_=tests.optim.optimizers.SlowVectors", "+optim.most=20000", "mesh.pp=1", "mesh.tp=2"
    with pytest.raises(RefusedError, match=r"SlowVectors gives blocks\.0\.up\.weight the settings"):
        job.train(tmp_path, *settings)


class Opaque(torch.optim.SGD):
    def step(self):
        for weight in optimizers.flat(self.param_groups):
            self.state[weight]["helpers"] = [object()]


class Listing(optimizers.Elementwise):
    def step(self):
        self.sums = [
            before + weight.grad for before, (weight, _) in zip(getattr(self, "sums", [0] * 9), self.trained())
        ]
        for total, (weight, group) in zip(self.sums, self.trained()):
            weight.data -= group["lr"] * total


class Stubborn(optimizers.Elementwise):
    def step(self):
        for weight, _ in self.trained():
            weight.data -= self.defaults["lr"] * weight.grad


class Noisy(optimizers.Elementwise):
    def step(self):
        for weight, group in self.trained():
            weight.data -= group["lr"] * (weight.grad + torch.randn_like(weight))


class Stacking(optimizers.Elementwise):
    def step(self):
        for weight, group in self.trained():
            both = self.state[weight].setdefault("both", torch.zeros(2, *weight.shape)).add_(weight.grad)
            weight.data -= group["lr"] * both[0]


def merging(params, lr):
    return torch.optim.AdamW(optimizers.flat(params), lr)


@pytest.mark.parametrize(
    ("name", "settings", "words"),
    [
        ("Opaque", "", "object in its state, at 'helpers/0'"),
        ("Listing", "", "would not resume"),
        ("Stubborn", "lr_schedule.warmup_steps=5", "lr_schedule would do nothing"),
        ("Noisy", "mesh.dp=2", "random numbers"),
        ("Stacking", "mesh.tp=2", "mesh.tp=1"),
        ("merging", "train.decay=matrices", "train.decay=all"),
        ("optimizers.SlowVectors", "train.decay=matrices", "train.decay=all"),
        ("optimizers.SlowVectors", "mesh.dp=2 mesh.zero=1", "mesh.zero=0"),
        ("optimizers.SlowVectors", "train.engine=deepspeed", "train.engine=native"),
    ],
)
def test_what_would_differ_is_refused_with_a_way_on(name, settings, words):
    def check(*settings):
        target = f"tests.optim.{name}" if "." in name else f"{__name__}.{name}"
        config = load_config(["model=hf", f"optim._target_={target}", "optim.lr=0.1", *settings])
        mesh, optimizer = (
            Mesh({"dp": config.mesh.dp, "tp": config.mesh.tp}),
            OptimizerSettings(config.optim, config.train.decay),
        )
        check_optimizer(optimizer, config.lr_schedule, mesh, config.mesh.zero, config.train.engine)

    with pytest.raises(RefusedError, match=f"{name}.*{words}"):
        check(*settings.split())
    if settings:
        check()
