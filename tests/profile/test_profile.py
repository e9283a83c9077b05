import dataclasses
import gc
import itertools
import json
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional

from pipetrain.profile.profiler import FORMAT, read_profile
from pipetrain.profile.stopwatch import Stopwatch
from pipetrain.trainer import loop
from tests import toys
from tests.compiler.memory import each, weigh
from tests.compiler.parallel.packing.packed import Own, pad, rows
from tests.support import Result, Scenario, assert_same, train_plain

PROFILE = "pipeline.cost_model=profile"


def train_three_times(config, world):
    """Each rank's plan in a first run, in one that resumes it, and in one that finds the profile damaged."""
    path, texts = world.run_dir / "profile.json", []
    for steps in (2, 3, 4):
        loop.train(dataclasses.replace(config, train=dataclasses.replace(config.train, steps=steps)), world)
        if world.rank == 0:
            texts.append((path.read_text(), json.loads((world.run_dir / "plan.json").read_text())["step_seconds"]))
            if steps == 3:
                path.write_text(path.read_text()[:100])
    return texts


def test_a_profile_leaves_training_alone_and_is_reused(tmp_path, capfd):
    job = Scenario(partial(toys.TinyLM, tied=True), toys.tokens())
    first, resumed, redone = job.launch(tmp_path, PROFILE, task=train_three_times)
    assert first == resumed != redone
    stored = json.loads(first[0])
    assert stored["format"] == FORMAT
    assert set(stored["ops"]) >= set(stored["subject"]["ops"])
    assert {"latency", "reduction_per_byte", "update_per_byte", "job"} <= set(stored["rates"])
    assert "profile.json is not used: it is damaged" in capfd.readouterr().err
    assert (tmp_path / "set_aside/profile.json").exists()
    assert_same(Result.read(tmp_path), train_plain(job, job.config("train.steps=4")), 1e-3)


class Picky(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.drop, self.head = nn.Linear(8, 8), nn.Dropout(), nn.Linear(8, 4)

    def forward(self, x, labels):
        x = self.drop(self.first(x))
        return functional.cross_entropy(self.head(x), labels) + x[x > 0].erf().sum()


def test_a_plan_says_what_it_could_not_time_and_draws_no_random_numbers():
    job = Scenario(Picky, toys.vectors())
    estimated, state = job.plan(), torch.get_rng_state()
    profiled = job.plan(PROFILE)
    assert torch.equal(torch.get_rng_state(), state)
    assert profiled.units != estimated.units
    ops, links = profiled.notes[-2:]
    assert "erf" in ops and "nll_loss" not in ops and "addmm" not in ops
    assert "messages and reductions could not be timed" in links


def test_a_stall_that_few_calls_meet_counts_but_no_collection_does():
    watch, calls, now = Stopwatch(torch.device("cpu"), None), itertools.cycle([1.0, 1.0, 7.0]), [0.0]
    watch.clock.mark = lambda: now[0]

    def call():
        now[0] += next(calls) + 100 * gc.isenabled()

    assert watch.seconds(call, 6) == 3.0
    assert gc.isenabled()


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"format": FORMAT + 1}, "its format is"),
        ({"subject": {"device": "another"}}, "differs in its device"),
        ({"ops": {"mm": -1}}, "negative"),
        ({"ops": {"mm": "fast"}}, "damaged"),
        ({"rates": {}}, "damaged"),
    ],
)
def test_an_unfit_profile_is_not_read(tmp_path, change, reason):
    sound = {"format": FORMAT, "subject": {"device": "cpu"}, "ops": {}, "rates": {"update_per_byte": 1, "job": 1}}
    (tmp_path / "profile.json").write_text(json.dumps(sound | change))
    with pytest.raises(ValueError, match=reason):
        read_profile(tmp_path / "profile.json", sound["subject"])


def test_predicted_tensor_memory_is_within_a_tenth(tmp_path):
    job = Scenario(partial(toys.TinyLM, width=64, tied=True, vocabulary=2048), toys.tokens(length=64))
    plain = ["pipeline.split=[blocks.3]"]
    split_backward = ["pipeline.schedule=zb_v", "amp=bf16", "pipeline.split=[blocks.1,blocks.2,head]"]
    configs = [job.config("optim=adamw", *more) for more in (plain, split_backward)]
    for ranks in job.launch(tmp_path, task=partial(each, weigh, configs)):
        for predicted, measured, _ in ranks:
            assert predicted == pytest.approx(measured, rel=0.1)


def test_ops_that_take_a_changing_length_are_timed():
    job = Scenario(Own, rows([3, 5, 7, 9, 11, 13, 20, 8]), pad)
    plan = job.plan(PROFILE, "mesh.pp=1", "train.microbatch_size=2", "data.prefetch=true")
    assert not [note for note in plan.notes if "could not be timed" in note]
