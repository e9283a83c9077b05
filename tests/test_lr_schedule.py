import pytest

from pipetrain.config.schema import LrScheduleConfig
from pipetrain.lr_schedule import rate


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (LrScheduleConfig(), [4, 4, 4, 4, 4]),
        (LrScheduleConfig(warmup_steps=4), [1, 2, 3, 4, 4]),
        (LrScheduleConfig("linear", warmup_steps=2, min_lr=1), [2, 4, 3, 2, 1]),
        (LrScheduleConfig("cosine", warmup_steps=2), [2, 4, 3, 1, 0]),
        (LrScheduleConfig("cosine", warmup_steps=8), [0.5, 1, 1.5, 2, 2.5]),
        (LrScheduleConfig("linear", total_steps=4, min_lr=2), [3.5, 3, 2.5, 2, 2]),
    ],
)
def test_five_steps(schedule, expected):
    assert [rate(schedule, 4.0, step, 5) for step in range(1, 6)] == pytest.approx(expected)
