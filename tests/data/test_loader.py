import dataclasses
import itertools
import json
import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter

import numpy as np
import psutil
import pytest
import torch

from pipetrain.config.schema import Config, DataConfig, TrainConfig
from pipetrain.data import Data, SourceContext, load_data
from pipetrain.data.collate import as_batch, stack
from pipetrain.data.loader import Loader, fingerprint, microbatches_per_replica
from pipetrain.data.seeding import Shuffle
from pipetrain.utils.errors import RefusedError, RunError

pytestmark = pytest.mark.timeout(90)


class Rows:
    def __init__(self, size, load):
        self.size, self.load = size, load

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.load(index)


def noisy(index):
    return {"id": index, "noise": torch.tensor([torch.rand(()), random.random(), np.random.rand()])}


def noisy_collate(samples):
    return {**stack(samples), "draw": torch.rand(())}


def configure(batch_size=6, microbatch_size=2, seed=0, **data):
    train = TrainConfig(batch_size=batch_size, microbatch_size=microbatch_size, seed=seed)
    return Config(train=train, data=DataConfig(kind="custom", **data))


def loader_of(data, config, *replica):
    return Loader(data, config.data, config.train, *replica)


def example(data, config):
    return loader_of(data, config).example()


def run(config, steps, replicas=1, start=None):
    """Each step's microbatches in order, gathered from replicas that share nothing, and the state after it."""
    streams = [loader_of(Data(Rows(13, noisy), None, noisy_collate), config, at, replicas) for at in range(replicas)]
    for stream in streams if start else ():
        stream.load_state_dict(json.loads(json.dumps(start)))
    result = []
    for shares in itertools.islice(zip(*streams), steps):
        parts = sorted((part for share in shares for part in share.microbatches), key=lambda part: part.index)
        assert [part.index for part in parts] == list(range(len(parts)))
        assert {share.samples for share in shares} == {sum(part.samples for part in parts)}
        assert max(len(share.microbatches) for share in shares) <= microbatches_per_replica(config.train, replicas)
        batches = [{key: value.tolist() for key, value in part.batch.items()} for part in parts]
        result.append((batches, streams[-1].state_dict()))
    return result


def ids(steps):
    return [index for batches, _ in steps for batch in batches for index in batch["id"]]


def test_steps_take_consecutive_samples_and_the_short_batch_is_a_step():
    config = configure(batch_size=5, shuffle=False)
    steps = [[batch["id"] for batch in batches] for batches, _ in run(config, 4)]
    assert steps == [[[0, 1], [2, 3], [4]], [[5, 6], [7, 8], [9]], [[10, 11], [12]], [[0, 1], [2, 3], [4]]]
    data = Data(Rows(13, noisy), None, stack)
    assert loader_of(data, config).total_steps() == 3
    config.train.epochs = 2
    assert loader_of(data, config).total_steps() == 6


def test_each_epoch_has_every_sample_in_an_order_of_its_own():
    first, second = ids(run(configure(), 3)), ids(run(configure(), 6)[3:])
    assert sorted(first) == sorted(second) == list(range(13))
    assert len({tuple(first), tuple(second), tuple(ids(run(configure(seed=1), 3)))}) == 3


@pytest.mark.parametrize("size", [1, 2, 63, 64, 65, 1000, 4097])
def test_shuffle_is_a_permutation(size):
    order = Shuffle(size, 3, 1)
    assert sorted(order[position] for position in range(size)) == list(range(size))


def test_shuffle_favours_no_order():
    orders = Counter(tuple(map(Shuffle(3, 0, epoch).__getitem__, range(3))) for epoch in range(1200))
    assert len(orders) == 6
    assert all(150 < count < 250 for count in orders.values())


@pytest.mark.parametrize("replicas", [2, 3, 4])
def test_every_mesh_sees_the_same_microbatches(replicas):
    assert run(configure(), 5, replicas) == run(configure(), 5)


def test_resuming_continues_exactly_on_any_mesh():
    whole = run(configure(), 6)
    for stop in (2, 3):
        assert run(configure(), 6 - stop, replicas=2, start=whole[stop - 1][1]) == whole[stop:]


def test_resuming_with_another_batch_size_loses_no_sample():
    first = run(configure(), 1)
    assert ids(first + run(configure(batch_size=4), 2, start=first[0][1])) == ids(run(configure(), 3))


def test_the_state_counts_consumed_batches_and_loading_it_drops_the_prefetched():
    loader = loader_of(Data(Rows(13, noisy), None, stack), configure())
    assert loader.state_dict() == {"epoch": 0, "sample": 0, "order": None}
    next(loader)
    state = loader.state_dict()
    assert state == {"epoch": 0, "sample": 6, "order": [0, True]}
    second = next(loader).microbatches[0].batch
    loader.load_state_dict(state)
    assert loader.total_steps(done=1) == 3
    assert fingerprint(next(loader).microbatches[0].batch) == fingerprint(second)


def test_resuming_past_the_end_of_shrunken_data_is_refused():
    with pytest.raises(RefusedError, match="now has only 13"):
        run(configure(), 1, start={"epoch": 0, "sample": 18, "order": [0, True]})


def test_random_draws_differ_by_sample_epoch_and_generator():
    batches = [batch for step, _ in run(configure(shuffle=False), 6) for batch in step]
    draws = [value for batch in batches for row in [*batch["noise"], [batch["draw"]]] for value in row]
    assert len(set(draws)) == len(draws)


@pytest.mark.parametrize("prefetch", [True, False])
def test_loading_leaves_the_global_generators_alone(prefetch):
    expected = run(configure(), 4)
    states = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].copy()
    assert run(configure(prefetch=prefetch), 4) == expected
    assert torch.equal(torch.get_rng_state(), states[0])
    assert random.getstate() == states[1]
    assert (np.random.get_state()[1] == states[2]).all()


def test_example_is_the_first_microbatch():
    batch = example(Data(Rows(13, noisy), None, noisy_collate), configure())
    assert {key: value.tolist() for key, value in batch.items()} == run(configure(), 1)[0][0][0]
    assert fingerprint(batch) == fingerprint(dict(batch)) != fingerprint({**batch, "draw": batch["draw"] + 1})


def test_evaluation_counts_each_sample_once_and_leaves_training_unchanged():
    config, data = configure(), Data(Rows(13, noisy), Rows(13, noisy), noisy_collate)
    training = loader_of(data, config)
    steps = [next(training)]
    shares = [list(loader_of(data, config, replica, 2).eval_batches()) for replica in range(2)]
    steps.append(next(training))
    assert [len(share) for share in shares] == [3, 3]
    assert shares[1][-1].microbatches == []
    seen = [index for share in shares for step in share for part in step.microbatches for index in part.batch["id"]]
    assert sorted(seen) == list(range(13))
    noise = [[part.batch["noise"].tolist() for part in step.microbatches] for step in steps]
    assert noise == [[batch["noise"] for batch in batches] for batches, _ in run(config, 2)]


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize("thread_safe", [True, False])
def test_the_next_step_loads_without_being_asked_for(tmp_path, thread_safe):
    def load(index):
        (tmp_path / str(index)).touch()
        return {"id": index}

    data = Data(Rows(100, load), None, stack, thread_safe=thread_safe)
    steps = loader_of(data, configure(shuffle=False))
    next(steps)
    wait_until((tmp_path / "11").exists)


def test_shapes_types_and_other_values_arrive_intact():
    def collate(lengths):
        grid = torch.arange(lengths[0] * 3).view(3, -1)
        values = {"flags": grid > 2, "half": grid.bfloat16(), "turned": grid.T, "wide": grid[:1].expand(4, -1)}
        return {**values, "scalar": grid.sum(), "empty": grid[:0], "same": grid, "again": grid, "name": "x"}

    lengths = [5, 9, 1, 12]
    step = next(loader_of(Data(lengths, None, collate), configure(4, 1, shuffle=False)))
    assert len(step.microbatches) == 4
    for part, length in zip(step.microbatches, lengths):
        expected = collate([length])
        assert part.batch.pop("name") == expected.pop("name")
        torch.testing.assert_close(part.batch, expected, rtol=0, atol=0)
    batch = as_batch(collate([2]))
    assert batch["same"].data_ptr() != batch["again"].data_ptr()


@pytest.mark.parametrize("prefetch", [True, False])
def test_an_error_in_the_dataset_comes_at_its_own_step_with_its_traceback(prefetch):
    def divide(index):
        return {"x": 1 / (index - 7)}

    data = Data(Rows(13, divide), None, stack)
    steps = loader_of(data, configure(shuffle=False, prefetch=prefetch))
    next(steps)
    with pytest.raises(RunError, match=r"(?s)sample 7 of data.train failed: ZeroDivisionError.*test_loader.py.*divide"):
        next(steps)


def test_a_killed_worker_is_reported():
    data = Data(Rows(4, lambda _: os.kill(os.getpid(), signal.SIGKILL)), None, stack)
    for _ in range(2):
        with pytest.raises(RunError, match="loads the data was killed by SIGKILL"):
            example(data, configure())


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_the_worker_survives_ctrl_c_and_ends_with_its_data():
    data = Data(Rows(4, lambda _: {"pid": os.getpid()}), None, stack)
    pid = int(example(data, configure())["pid"][0])
    os.kill(pid, signal.SIGINT)
    assert example(data, configure())["pid"][0] == pid != os.getpid()
    del data
    wait_until(lambda: has_ended(pid))


def test_a_busy_worker_ends_with_its_killed_rank():
    script = (
        "import os, time; from pipetrain.data.worker import Worker\n"
        "Worker(lambda _: (print(os.getpid(), flush=True), time.sleep(80))).submit(0).result()"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as rank:
        pid = int(rank.stdout.readline())
        rank.kill()
    wait_until(lambda: has_ended(pid))


@dataclasses.dataclass(frozen=True)
class Note:
    weight: float
    name: str


def test_default_collate():
    samples = [
        {"x": np.ones(2, np.float32)[::-1], "ids": [n, 1, 2], "text": "ab", "note": Note(n / 2, "n"), "none": None}
        for n in range(2)
    ]
    batch = stack(samples)
    assert torch.equal(batch["x"], torch.ones(2, 2))
    assert batch["ids"].tolist() == [[0, 1, 2], [1, 1, 2]]
    assert (batch["text"], batch["none"], batch["note"].name) == (["ab", "ab"], None, ["n", "n"])
    assert torch.equal(batch["note"].weight, torch.tensor([0, 0.5]))


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([(torch.ones(2), 1)] * 2, "are a tuple.*return dicts"),
        ([torch.ones(2)] * 2, "are a Tensor"),
        ([{"x": torch.ones(2)}, {"x": torch.ones(3)}], r"\['x'\] has the shapes \(2,\) and \(3,\).*data.collate"),
        ([{"x": 1}, {"y": 1}], "has the keys"),
        ([{"x": 1}, {"x": None}], "cannot be made a tensor"),
        ([{"x": lambda: 1}] * 2, "data.prefetch=false"),
    ],
)
def test_samples_that_make_no_batch_are_refused(samples, message):
    with pytest.raises(RefusedError, match=message):
        example(Data(samples, None, stack), configure())


@pytest.fixture
def task(tmp_path, monkeypatch):
    (tmp_path / "loader_task.py").write_text(
        "import torch\n"
        "def rows(count): return [{'input_ids': row} for row in torch.randint(50, (count, 8))]\n"
        "def batches(): return torch.utils.data.DataLoader([1])\n"
        "def splits(): return {'train': [1]}\n"
        "def encode(samples, extra):\n"
        "    from transformers import BatchEncoding\n"
        "    return BatchEncoding({'count': torch.tensor(len(samples) + extra)})\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    return lambda name, **arguments: {"_target_": f"loader_task.{name}", **arguments}


def test_a_dataset_built_at_random_is_the_same_on_every_rank(task):
    config = configure(train=task("rows", count=4), eval=task("rows", count=4))
    first = load_data(SourceContext(config.data))
    torch.rand(1)
    assert torch.equal(first.train[0]["input_ids"], load_data(SourceContext(config.data)).train[0]["input_ids"])
    assert not torch.equal(first.train[0]["input_ids"], first.eval[0]["input_ids"])


def test_a_partial_collate_may_return_any_mapping(task):
    config = configure(train=task("rows", count=4), collate=task("encode", extra=10, _partial_=True))
    batch = example(load_data(SourceContext(config.data)), config)
    assert type(batch) is dict
    assert batch == {"count": 12}


def test_unusable_targets_are_refused(task):
    for settings, message in [
        ({"train": task("batches")}, "not a DataLoader"),
        ({"train": task("splits")}, "Return one split"),
        ({"train": task("rows", count=0)}, "is empty"),
        ({"train": task("rows", count=2), "collate": task("encode", extra=1)}, "_partial_: true"),
        ({"train": task("rows", count=2), "collate": task("absent", _partial_=True)}, "data.collate.*absent"),
    ]:
        with pytest.raises(RefusedError, match=message):
            load_data(SourceContext(configure(**settings).data))


@pytest.mark.parametrize(("limits", "message"), [((10, 8), "vocabulary of 10"), ((50, 7), "8 tokens.*the 7 positions")])
def test_a_users_tokens_are_checked_as_they_load(task, limits, message):
    config = configure(train=task("rows", count=4))
    data = load_data(SourceContext(config.data))
    data.check_fits(50, 8)
    example(data, config)
    data.check_fits(*limits)
    with pytest.raises(RefusedError, match=message):
        example(data, config)


def test_a_hugging_face_dataset_works():
    pytest.importorskip("datasets")
    mapping = {"input_ids": [[1, 2, 3], [4, 5, 6]], "text": ["a", "b"]}
    config = configure(train={"_target_": "datasets.Dataset.from_dict", "mapping": mapping}, shuffle=False)
    batch = example(load_data(SourceContext(config.data)), config)
    assert {"input_ids": batch["input_ids"].tolist(), "text": batch["text"]} == mapping
