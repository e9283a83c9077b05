import random

import pytest
import torch

from pipetrain import RefusedError
from pipetrain.config.schema import LrScheduleConfig
from pipetrain.optim.rate_curves import rate


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (LrScheduleConfig(), [4, 4, 4, 4, 4]),
        (LrScheduleConfig(warmup_steps=4), [1, 2, 3, 4, 4]),
        (LrScheduleConfig("linear", warmup_steps=2, min_lr=1), [2, 4, 4, 3, 2]),
        (LrScheduleConfig("cosine", warmup_steps=2), [2, 4, 4, 3, 1]),
        (LrScheduleConfig("cosine", warmup_steps=8), [0.5, 1, 1.5, 2, 2.5]),
        (LrScheduleConfig("linear", total_steps=2, min_lr=2), [4, 3, 2, 2, 2]),
        (LrScheduleConfig(warmup_ratio=0.21), [2, 4, 4, 4, 4]),
        (LrScheduleConfig("wsd", warmup_steps=2, decay_ratio=0.4), [2, 4, 4, 4, 2]),
        (LrScheduleConfig("wsd", warmup_ratio=0.2, decay_ratio=1, min_lr=2), [4, 4, 3.5, 3, 2.5]),
        (LrScheduleConfig("wsd", decay_ratio=0.5, min_lr=2, total_steps=4), [4, 4, 4, 3, 2]),
    ],
)
def test_five_steps(schedule, expected):
    assert [rate(schedule, 4.0, step, 5) for step in range(1, 6)] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("kind", "scheduler", "arguments"),
    [
        ("linear", torch.optim.lr_scheduler.LinearLR, (1.0, 0.0, 7)),
        ("cosine", torch.optim.lr_scheduler.CosineAnnealingLR, (7,)),
    ],
)
def test_rates_are_those_of_torchs_schedulers(kind, scheduler, arguments):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.5)
    scheduler = scheduler(optimizer, *arguments)
    for step in range(1, 8):
        assert rate(LrScheduleConfig(kind), 0.5, step, 7) == pytest.approx(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()


def test_every_step_has_a_rate_or_the_first_is_refused():
    draw = random.Random(0)
    for _ in range(300):
        length, warmup, end = draw.randint(1, 9), draw.randint(0, 11), draw.choice([None, *range(1, 12)])
        schedule = LrScheduleConfig(draw.choice(["linear", "cosine"]), warmup_steps=warmup, total_steps=end)
        if end and length > max(end, warmup + 1):
            with pytest.raises(RefusedError, match=r"lr_schedule\.total_steps"):
                rate(schedule, 1.0, 1, length)
        else:
            assert min(rate(schedule, 1.0, step, length) for step in range(1, length + 1)) > 0
