"""A torch scheduler sets each group as it does in a plain loop, wherever the run was resumed."""

import json
import math
import random
from types import SimpleNamespace

import pytest
import torch
from torch.optim import lr_scheduler as torchs

from pipetrain import RefusedError
from pipetrain.config.schema import LrScheduleConfig, OptimConfig
from pipetrain.optim.lr_schedule import LrSchedule
from pipetrain.optim.optimizer import inspect_optimizer
from pipetrain.optim.settings import OptimizerSettings

STEPS, RATES, PEAK = 12, [0.5, 0.02], 0.1
METRICS = {"eval_loss": False, "eval_f1": True}


def halving(step):
    return 0.5**step


def with_warmup(optimizer, num_warmup_steps, num_training_steps):
    """Has the signature of transformers' functions."""
    return torchs.LambdaLR(optimizer, lambda step: min(step / num_warmup_steps, 1 - step / num_training_steps))


def to_final_rate(optimizer, final):
    """As transformers' polynomial decay, it reads the optimizer's own rate."""
    return torchs.LambdaLR(optimizer, lambda step: final / optimizer.defaults["lr"] if step else 1)


def target(name, **arguments):
    return {"_target_": name if "." in name else f"torch.optim.lr_scheduler.{name}", **arguments}


def schedule_of(spec, start=0):
    settings = OptimizerSettings(OptimConfig(), groups=tuple({"lr": rate} for rate in RATES))
    optimizer = SimpleNamespace(groups=inspect_optimizer(settings).groups, peak_lr=PEAK, scheduled=())
    return LrSchedule(LrScheduleConfig("custom", spec), optimizer, start), optimizer


PARTS = [target("LinearLR", start_factor=0.1, total_iters=3), target("ExponentialLR", gamma=0.8, _partial_=True)]


def parts(optimizer):
    return [torchs.LinearLR(optimizer, 0.1, total_iters=3), torchs.ExponentialLR(optimizer, 0.8)]


CASES = [
    (target(f"{__name__}.to_final_rate", final=0.001), lambda at: to_final_rate(at, 0.001)),
    (target("StepLR", step_size=3, _partial_=True), lambda at: torchs.StepLR(at, 3)),
    (target("CosineAnnealingLR", eta_min=0.01), lambda at: torchs.CosineAnnealingLR(at, STEPS, 0.01)),
    (
        target("CosineAnnealingWarmRestarts", T_0=3, T_mult=2, eta_min=0.01),
        lambda at: torchs.CosineAnnealingWarmRestarts(at, 3, 2, 0.01),
    ),
    (target("OneCycleLR"), lambda at: torchs.OneCycleLR(at, RATES, STEPS)),
    (target("OneCycleLR", max_lr=[1, 2], epochs=2, steps_per_epoch=9), lambda at: torchs.OneCycleLR(at, [1, 2], 18)),
    (target("CyclicLR", base_lr=0.001, step_size_up=2), lambda at: torchs.CyclicLR(at, 0.001, RATES, 2)),
    (
        target("LambdaLR", lr_lambda=target(f"{__name__}.halving", _partial_=True)),
        lambda at: torchs.LambdaLR(at, halving),
    ),
    (target("SequentialLR", schedulers=PARTS, milestones=[3]), lambda at: torchs.SequentialLR(at, parts(at), [3])),
    (target("ChainedScheduler", schedulers=PARTS), lambda at: torchs.ChainedScheduler(parts(at))),
    (target(f"{__name__}.with_warmup", num_warmup_steps=2), lambda at: with_warmup(at, 2, STEPS)),
    (
        target("ReduceLROnPlateau", patience=1, mode="max", min_lr=0.001, monitor="eval_f1"),
        lambda at: torchs.ReduceLROnPlateau(at, "max", patience=1, min_lr=0.001),
    ),
]


@pytest.mark.parametrize(("spec", "make"), CASES, ids=[spec["_target_"].rpartition(".")[2] for spec, _ in CASES])
def test_each_group_is_set_as_in_a_plain_loop(spec, make):
    draw = random.Random(0)
    for start in (0, 0, 5):
        plain = torch.optim.AdamW([{"params": [torch.zeros(1)], "lr": rate} for rate in RATES], PEAK)
        scheduler, (schedule, optimizer) = make(plain), schedule_of(spec, start)
        for step in range(start + 1, start + STEPS + 1):
            if draw.random() < 0.3:
                state = json.dumps(schedule.state_dict(), allow_nan=False)
                schedule, optimizer = schedule_of(spec, start)
                schedule.load_state_dict(json.loads(state))
            for _ in range(2):
                assert schedule.rate(step, start + STEPS) == plain.param_groups[-1]["lr"]
            for configured, now, expected in zip(optimizer.groups, optimizer.scheduled, plain.param_groups):
                assert configured | now == {key: expected[key] for key in configured}
            plain.step()
            if not isinstance(scheduler, torchs.ReduceLROnPlateau):
                scheduler.step()
            elif step % 2 == 0:
                scheduler.step(score := draw.choice([0.5 if step < start + 5 else 0.3, math.nan]))
                schedule.observe(step, {"eval_loss": 1.0, "eval_f1": score})
        assert plain.param_groups[0]["lr"] != RATES[0]


@pytest.mark.parametrize(
    ("spec", "total", "words"),
    [
        (target("StepLR"), STEPS, "StepLR failed: .*step_size"),
        (target("StepLR", stepsize=1), STEPS, "lr_schedule.stepsize: .*'step_size'"),
        (target("StepLR", step_size=1, warmup_steps=2), STEPS, "SequentialLR"),
        (target("Nothing"), STEPS, "Nothing"),
        (target("builtins.str"), STEPS, "built a str, not a scheduler"),
        (target("OneCycleLR", total_steps=5), STEPS, "fails after its step 6"),
        (target("OneCycleLR"), None, "stream of unknown length"),
        (target("OneCycleLR", max_lr=0.1), STEPS, "gives all groups one rate"),
        (target(f"{__name__}.with_warmup", num_warmup_steps=1, num_training_steps=4), STEPS, "step 6 the rate -"),
        (target("SequentialLR", schedulers=[target("StepLR")]), STEPS, r"lr_schedule\.schedulers\.0\._target_"),
        (target("StepLR", step_size=1, monitor="eval_loss"), STEPS, "follows no metric"),
        (target("ReduceLROnPlateau", monitor="f1"), STEPS, "Did you mean 'eval_f1'"),
        (target("ReduceLROnPlateau", monitor="eval_f1"), STEPS, "mode=max"),
    ],
)
def test_what_would_fail_or_mislead_is_refused_before_the_first_step(spec, total, words):
    schedule = schedule_of(spec)[0]
    with pytest.raises(RefusedError, match=words):
        schedule.rate(1, total)
        schedule.check_monitor(METRICS, evaluates=True)


def test_a_scheduler_that_follows_a_metric_needs_evaluations():
    schedule = schedule_of(target("ReduceLROnPlateau"))[0]
    schedule.rate(1, None)
    schedule.check_monitor(METRICS, evaluates=True)
    with pytest.raises(RefusedError, match=r"train\.eval_every"):
        schedule.check_monitor(METRICS, evaluates=False)
