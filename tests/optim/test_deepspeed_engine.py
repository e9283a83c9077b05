import dataclasses
import gc
from functools import partial

import pytest
import torch
from torch import nn

from pipetrain.trainer import check, loop
from pipetrain.trainer.engine import TrainEngine
from pipetrain.utils.errors import RefusedError
from tests import toys
from tests.optim import optimizers
from tests.support import Result, Scenario, assert_same, train_plain


class Awkward(toys.TinyLM):
    """Tied, with sizes that do not divide, a layer that is never used and one that only short batches use."""

    def __init__(self):
        super().__init__(layers=1, width=15, tied=True, vocabulary=33)
        self.gain = nn.Parameter(torch.tensor(0.5))
        self.unused, self.sometimes = nn.Linear(15, 15), nn.Linear(15, 15)

    def forward(self, input_ids, labels):
        x = self.hidden(input_ids) * self.gain
        return self.score(self.sometimes(x) if input_ids.shape[1] < 6 else x, labels)


JOB = Scenario(Awkward, toys.tokens(16, length=[4] * 8 + [8] * 8, counted=[1, 3, 4]))
EVALUATED = dataclasses.replace(JOB, eval_samples=toys.tokens(4, seed=1))
MESH = "mesh.pp=2 mesh.dp=2 train.steps=4 checkpoint.every=2 train.engine=deepspeed"
ADAMW = "optim=adamw optim.lr=0.01 optim.weight_decay=0.3 train.decay=matrices train.clip_norm=0.5"
CASES = {
    "zero0": "optim.lr=0.02 +optim.momentum=0.9",
    "zero1": f"mesh.zero=1 {ADAMW}",
    "zero2": "mesh.zero=2 optim.lr=0.02 +optim.momentum=0.9 optim.weight_decay=0.1 pipeline.schedule=zb_h1",
    "offload": f"mesh.zero=2 deepspeed.offload_optimizer=true {ADAMW}",
    "zero3": f"mesh.zero=3 deepspeed.offload_optimizer=true {ADAMW}",
}
UNUSUAL = {
    "Averaging": "optim._target_=tests.optim.optimizers.Averaging lr_schedule=linear mesh.zero=3",
    "Lookahead": "optim._target_=tests.optim.optimizers.Lookahead lr_schedule=linear deepspeed.offload_optimizer=true",
}


def config_of(settings):
    job = EVALUATED if "eval_every" in settings else JOB
    return job.config(*{setting.partition("=")[0]: setting for setting in f"{MESH} {settings}".split()}.values())


def state_bytes(config, world):
    """The bytes in all optimizers of all ranks after a step, and in the parameters that they hold."""
    training = TrainEngine(config, world)
    training.start_afresh()
    training.step(1, next(training.loader), 0.01)
    gc.collect()
    found = [thing for thing in gc.get_objects() if type(thing) is torch.optim.AdamW]
    ours = [optimizer for optimizer in found if optimizer.defaults["lr"] == config.optim.target["lr"]]
    own = sum(item.nbytes for optimizer in ours for state in optimizer.state.values() for item in state.values())
    everyone = [None] * world.mesh.size()
    torch.distributed.all_gather_object(
        everyone, (own, sum(tensor.nbytes for tensor in training.store.tensors.values()))
    )
    return everyone


def in_turn(runs, _, world):
    results = {}
    for name, (task, config) in runs.items():
        (world.run_dir / name).mkdir(exist_ok=True)
        results[name] = task(config, dataclasses.replace(world, run_dir=world.run_dir / name))
    return results


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """All on one set of ranks, because importing DeepSpeed is slow."""
    folder = tmp_path_factory.mktemp("deepspeed")
    resume = f"checkpoint.resume={folder}/%s/checkpoints/step_2"
    settings = CASES | {
        "native": f"{CASES['zero1']} train.engine=native",
        "from_native": f"{CASES['offload']} {resume % 'native'}",
        "to_native": f"{ADAMW} train.engine=native {resume % 'zero1'}",
    }
    for name, setting in UNUSUAL.items():
        settings[name] = f"{setting} train.eval_every=1"
        settings[f"{name}_resumed"] = f"{setting} train.eval_every=null {resume % name}"
    tasks = {name: (loop.train, config_of(setting)) for name, setting in settings.items()}
    tasks["check"] = check.check, config_of(CASES["zero1"])
    tasks["state"] = state_bytes, config_of("mesh.zero=1 optim=adamw optim.lr=0.123")
    return folder, EVALUATED.launch(folder, *MESH.split(), task=partial(in_turn, tasks))


@pytest.mark.parametrize("case", CASES)
def test_it_equals_plain(runs, case):
    ours, plain = Result.read(runs[0] / case), train_plain(JOB, config_of(CASES[case]))
    assert_same(ours, plain, 1e-3)
    assert torch.equal(ours.weights["unused.weight"], plain.start["unused.weight"])


@pytest.mark.parametrize("case", ["from_native", "to_native"])
def test_a_run_continues_on_the_other_engine(runs, case):
    ours, plain = Result.read(runs[0] / case), train_plain(JOB, config_of(ADAMW))
    ours.metrics, plain.metrics = ours.metrics[-2:], plain.metrics[-2:]
    assert_same(ours, plain, 1e-3)


@pytest.mark.parametrize("name", UNUSUAL)
def test_an_optimizer_with_modes_or_around_another(runs, name):
    ours, resumed = Result.read(runs[0] / name), Result.read(runs[0] / f"{name}_resumed")
    optimizers.assert_trained_as_plain(ours, EVALUATED, config_of(UNUSUAL[name]))
    torch.testing.assert_close(resumed.weights, ours.weights, rtol=0, atol=0)


def test_check_passes(runs):
    assert runs[1]["check"] is True


def test_deepspeed_shards_the_state(runs):
    state, weights = map(sum, zip(*runs[1]["state"]))
    unused = 2 * (15 * 15 + 15) * 4  # on two replicas
    assert state == pytest.approx(2 * (weights - unused) / 2, rel=0.05)


def half_frozen():
    model = toys.TinyLM()
    nn.ModuleList([model.embed, *model.blocks[:2]]).requires_grad_(False)
    return model


def test_a_stage_with_nothing_to_train_and_a_skipped_step(tmp_path):
    job = Scenario(half_frozen, toys.tokens(16, counted=[0] * 8 + [4] * 8))
    settings = "train.engine=deepspeed", "pipeline.split=[blocks.2]", "optim.weight_decay=0.1"
    ours = job.train(tmp_path, *settings)
    assert [line["skipped"] for line in ours.metrics] == [True, False]
    assert_same(ours, train_plain(job, job.config(*settings)), 1e-3)


class Complex(toys.TinyLM):
    def __init__(self):
        super().__init__(layers=1)
        self.gain = nn.Parameter(torch.ones(16, dtype=torch.complex64))

    def forward(self, input_ids, labels):
        return self.score(self.hidden(input_ids) * self.gain.abs(), labels)


def test_complex_parameters_are_refused(tmp_path):
    with pytest.raises(RefusedError, match="complex64, but DeepSpeed keeps its master weights in float32"):
        Scenario(Complex, toys.tokens()).train(tmp_path, "train.engine=deepspeed", "mesh.pp=1")


def test_native_zero_holds_its_share_of_the_state(tmp_path):
    job = Scenario(partial(toys.TinyLM, width=64), toys.tokens())
    for state, weights in job.launch(
        tmp_path, "mesh.pp=1", "mesh.dp=3", "mesh.zero=1", "optim=adamw", task=state_bytes
    ):
        assert state == pytest.approx(2 * weights / 3, rel=0.05)
