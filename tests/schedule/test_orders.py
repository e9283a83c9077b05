import pytest

from pipetrain.ir.plan import Cost
from pipetrain.schedule import predict, verify
from tests.schedule.reference import NAMED, choose, make_plan, peak_activations, run_blocking


def even_plan(schedule, ranks, microbatches, chunks=None):
    """A rank takes 1 for each of a microbatch's three roles, and holds 1 for it."""
    count = chunks or (2 if schedule in ("interleaved", "zb_v") else 1)
    units = [Cost(1 / count, 1 / count, 1 / count, 1 / count, 0.5 / count)] * (ranks * count)
    return make_plan(units, schedule=schedule, ranks=ranks, microbatches=microbatches, chunks=chunks)


@pytest.mark.parametrize(
    ("schedule", "first", "second"),
    [
        ("gpipe", "0F0 0F1 0F2 0B0 0B1 0B2", "1F0 1F1 1F2 1B0 1B1 1B2"),
        ("1f1b", "0F0 0F1 0B0 0F2 0B1 0B2", "1F0 1B0 1F1 1B1 1F2 1B2"),
        ("eager_1f1b", "0F0 0F1 0F2 0B0 0B1 0B2", "1F0 1B0 1F1 1B1 1F2 1B2"),
        ("zb_h1", "0F0 0F1 0I0 0W0 0F2 0I1 0W1 0I2 0W2", "1F0 1I0 1F1 1I1 1W0 1F2 1I2 1W1 1W2"),
    ],
)
def test_two_ranks_and_three_microbatches(schedule, first, second):
    layout = choose([Cost(1, 1, 1)] * 2, schedule=schedule, ranks=2, microbatches=3)
    assert [" ".join(map(str, jobs)) for jobs in layout.order] == [first, second]


@pytest.mark.parametrize(
    ("schedule", "chunks"), [*((name, None) for name in (*NAMED, "auto")), *(("interleaved", n) for n in (1, 3, 4))]
)
@pytest.mark.parametrize("ranks", [1, 2, 3, 4, 7])
def test_any_microbatch_count_runs_with_every_operation_blocking(schedule, chunks, ranks):
    for microbatches in range(1, 2 * ranks + 3):
        plan = even_plan(schedule, ranks, microbatches, chunks)
        verify(plan)
        assert run_blocking(plan) == [list(range(microbatches))] * len(plan.stages)


@pytest.mark.parametrize(
    ("schedule", "chunks", "idle", "held"),
    [
        ("gpipe", None, 9, 12),
        ("1f1b", None, 9, 4),
        ("eager_1f1b", None, 9, 7),
        ("interleaved", 2, 9 / 2, 11 / 2),
        ("interleaved", 3, 9 / 3, 15 / 3),
        ("zb_h1", None, 3, 4),
        ("zb_v", None, 3 / 2, 4),
    ],
)
def test_idle_time_and_memory_on_four_ranks_are_the_textbook_ones(schedule, chunks, idle, held):
    plan = even_plan(schedule, 4, 12, chunks)
    assert predict(plan).step_seconds == pytest.approx(36 + idle)
    assert peak_activations(plan) == pytest.approx(held)


@pytest.mark.parametrize("microbatches", [5, 7, 9, 11])
def test_a_remainder_of_microbatches_adds_no_idle_time_to_interleaved(microbatches):
    assert predict(even_plan("interleaved", 4, microbatches)).step_seconds == pytest.approx(3 * microbatches + 9 / 2)
