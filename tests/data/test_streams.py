import itertools
import json
import os
import random
from fractions import Fraction
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset

from pipetrain.config.schema import DataConfig, TrainConfig
from pipetrain.data import Data, SourceContext, load_data
from pipetrain.data.collate import stack
from pipetrain.data.loader import Loader
from pipetrain.data.streams.json_state import decode, encode
from pipetrain.data.streams.stream import Stream
from pipetrain.utils.errors import RefusedError, RunError

pytestmark = pytest.mark.timeout(90)


class Plain(IterableDataset):
    def __init__(self, size=40, fails_at=None):
        self.size, self.fails_at = size, fails_at

    def __iter__(self):
        for index in range(self.size):
            if index == self.fails_at:
                raise OSError("the connection was lost")
            yield {"id": index}


class Stateful(Plain):
    start = 0

    def __iter__(self):
        start, self.start = self.start, 0
        return self.rows_from(start)

    def rows_from(self, start):
        for index in range(start, self.size):
            self.index = index
            yield {"id": index}

    def state_dict(self):
        return {"next": np.int64(self.index + 1)}

    def load_state_dict(self, state):
        self.start = int(state["next"])


class Noisy(Stateful):
    def __iter__(self):
        return ({**row, "noise": torch.rand(()) + random.random() + np.random.rand()} for row in super().__iter__())


class KeepsItsState(Stateful):
    def __iter__(self):
        return self.rows_from(self.start)


class OffByOne(Stateful):
    def state_dict(self):
        return {"next": self.index}


class Unsaveable(Stateful):
    def state_dict(self):
        return {"next": Fraction(self.index + 1)}


class Reshuffles(Plain):
    """By a generator of its own, so that an epoch's order depends on the earlier ones."""

    def __init__(self, size=40):
        self.size, self.draw = size, random.Random(0)

    def __iter__(self):
        return ({"id": index} for index in self.draw.sample(range(self.size), self.size))


class ByEpoch(Plain):
    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return ({"id": (index + self.epoch) % self.size} for index in range(self.size))


def one_shot(size=40):
    return ({"id": index} for index in range(size))


def loader_of(build, batch_size=6, *replica, limit=None, prefetch=False, lines=None, evaluate=None, **train):
    streams = [at and Stream(key, at(), at, limit) for key, at in (("data.train", build), ("data.eval", evaluate))]
    config = DataConfig(prefetch=prefetch), TrainConfig(batch_size=batch_size, **train)
    report = lambda line: lines.append(line) if line and lines is not None else None  # noqa: E731
    loader = Loader(Data(*streams, stack), *config, *(replica or (0, 1)), report)
    loader.example()
    return loader


def rows_of(shares):
    parts = sorted((part for share in shares for part in share.microbatches), key=lambda part: part.index)
    return [row for part in parts for row in zip(*(column.tolist() for column in part.batch.values()))]


def run(build, steps=None, state=None, batch_size=6, replicas=1, **settings):
    """The rows of so many steps, or of the rest of the run, and the state after them."""
    loaders = [loader_of(build, batch_size, replica, replicas, **settings) for replica in range(replicas)]
    for loader in loaders if state else ():
        loader.load_state_dict(json.loads(json.dumps(state)))
    rows = []
    for _ in itertools.count() if steps is None else range(steps):
        if loaders[0].total_steps() == 0:
            break
        rows += rows_of(map(next, loaders))
    return rows, loaders[-1].state_dict()


def ids(rows):
    return [row[0] for row in rows]


@pytest.mark.parametrize("build", [Plain, Stateful, KeepsItsState, Reshuffles, ByEpoch])
def test_the_order_is_that_of_a_plain_loop(build):
    stream, expected = build(13), []
    for epoch in range(3):
        getattr(stream, "set_epoch", int)(epoch)
        expected += [row["id"] for row in stream]
    assert ids(run(partial(build, 13), replicas=2, epochs=3)[0]) == expected


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    "kind", [Plain, Stateful, Noisy, KeepsItsState, OffByOne, Unsaveable, Reshuffles, ByEpoch, one_shot]
)
def test_any_resumes_give_the_unbroken_order(kind, seed):
    draw = random.Random(f"{kind.__name__}{seed}")
    build, settings = partial(kind, draw.choice([12, 31, 40])), {"epochs": 3, "limit": draw.choice([None, None, 24])}
    rows, state = [], None
    while not state or state["epoch"] < 3:
        more, state = run(build, draw.randint(1, 4), state, draw.choice([3, 4, 12]), draw.randint(1, 2), **settings)
        rows += more
    assert rows == run(build, **settings)[0]
    assert len(rows) == 3 * min(build.args[0], settings["limit"] or 40)


@pytest.mark.parametrize(
    ("build", "line"),
    [
        (Stateful, "goes on from its state_dict, 12 samples"),
        (Noisy, "goes on from its state_dict"),
        (Plain, "skips its first 12 samples, because it has no state_dict"),
        (OffByOne, "skips its first 12 samples, because its state_dict does not lead to"),
        (Unsaveable, "could not be saved (TypeError: it holds a Fraction)"),
    ],
)
def test_a_resume_says_how_it_finds_its_position(build, line):
    lines = []
    assert ids(run(build, 1, run(build, 2, prefetch=True)[1], lines=lines, prefetch=True)[0]) == list(range(12, 18))
    assert [line in each for each in lines] == [True]


def test_a_state_saves_reading_the_stream_again():
    state = run(partial(Stateful, 10**12), 2)[1]
    state["sample"] += 10**11
    assert ids(run(partial(Stateful, 10**12), 1, state)[0]) == list(range(12, 18))


def test_a_stream_may_refill_one_sample():
    def refilling():
        sample = {"id": 0, "tensor": torch.zeros(()), "array": np.zeros(1), "list": [0]}
        for index in range(9):
            sample["id"] = sample["array"][0] = sample["list"][0] = index
            sample["tensor"].fill_(index)
            yield sample

    assert run(refilling)[0] == [(index, index, [index], [index]) for index in range(9)]


def test_a_state_that_fails_does_not_move_the_reading_of_the_same_object():
    class Cursor(OffByOne):
        def __iter__(self):
            while self.start < self.size:
                self.index, self.start = self.start, self.start + 1
                yield {"id": self.index}

    state, same = run(partial(Cursor, 100), 2)[1], Cursor(100)
    assert not loader_of(lambda: same).can_load(state)


def test_a_stream_that_changed_is_not_resumed():
    state = run(partial(Plain, 200), 20)[1]
    assert loader_of(partial(Plain, 300)).can_load(state)
    assert not loader_of(partial(Plain, 100)).can_load(state)
    assert not loader_of(lambda: (row for row in Plain(200) if row["id"] != 90)).can_load(state)


def test_planning_loses_no_sample_of_a_source_that_can_be_read_once():
    reading, writing = os.pipe()
    os.write(writing, bytes(range(100)))
    os.close(writing)

    def build():
        return ({"id": byte[0]} for byte in iter(partial(os.read, reading, 1), b""))

    loader = loader_of(build, 50, prefetch=True)
    assert ids(rows_of([next(loader)]) + rows_of([next(loader)])) == list(range(100))
    assert loader.total_steps(2) == 2
    with pytest.raises(RefusedError, match="empty when it is read again"):
        next(loader)
    os.close(reading)


@pytest.mark.parametrize(
    ("stated", "totals"), [(None, [None, None, 6]), (5, [4, 4, 6]), (13, [6] * 3), (30, [10, 10, 6])]
)
def test_the_stream_ends_an_epoch_whatever_its_stated_length(stated, totals):
    kind, lines = type("Sized", (Plain,), {"__len__": lambda _: stated}) if stated else Plain, []
    loader = loader_of(partial(kind, 13), epochs=2, lines=lines)
    steps = [(next(loader).samples, loader.total_steps(step)) for step in range(1, 7)]
    assert [samples for samples, _ in steps] == [6, 6, 1] * 2
    assert [total for _, total in steps] == [3 if stated == 5 else totals[0], *totals[1:], 6, 6, 6]
    assert len(lines) == (stated in (5, 30))


@pytest.mark.parametrize("build", [Noisy, ByEpoch, one_shot])
def test_every_evaluation_takes_each_sample_once(build):
    loaders = [loader_of(Plain, 6, replica, 2, evaluate=partial(build, 13), prefetch=True) for replica in range(2)]
    first, second = ([rows_of(step) for step in zip(*(at.eval_batches() for at in loaders), strict=True)] for _ in "12")
    assert ids(itertools.chain(*first)) == list(range(13))
    assert first == second


def test_an_empty_stream_is_refused():
    with pytest.raises(RefusedError, match=r"data\.train is empty"):
        loader_of(partial(Plain, 0))
    with pytest.raises(RefusedError, match=r"data\.eval is empty"):
        loader_of(Plain, evaluate=partial(Plain, 0))


@pytest.mark.parametrize("prefetch", [True, False])
def test_an_error_comes_at_its_own_step_and_the_state_before_it_resumes(prefetch):
    loader = loader_of(partial(Plain, fails_at=12), prefetch=prefetch)
    next(loader), next(loader)
    with pytest.raises(RunError, match=r"(?s)sample 12 of data.train failed: OSError.*test_streams.py.*__iter__"):
        next(loader)
    assert ids(run(Plain, state=loader.state_dict())[0]) == list(range(12, 40))


def test_a_state_survives_json():
    state = {1: (b"\xff", {2}), "random": random.Random(0).getstate(), "big": 2**100, "none": [None, 0.5, np.int8(3)]}
    tensors = {"torch": torch.Generator().get_state(), "numpy": np.eye(2, dtype=np.float32)}
    assert repr(decode(json.loads(json.dumps(encode(state))))) == repr(state)
    torch.testing.assert_close(decode(json.loads(json.dumps(encode(tensors)))), tensors, rtol=0, atol=0)


@pytest.fixture
def shards(tmp_path):
    pytest.importorskip("datasets")
    for name, rows in enumerate([range(9), range(9, 21), range(21, 40)]):
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps({"id": row}) + "\n" for row in rows))
    files = str(tmp_path / "*.jsonl")
    target = {"_target_": "datasets.load_dataset", "path": "json", "data_files": files, "split": "train"}
    config = DataConfig("custom", train={**target, "streaming": True, "cache_dir": str(tmp_path / "cache")})
    return load_data(SourceContext(config)).train.build


@pytest.mark.parametrize("shuffles", [False, True])
def test_a_hugging_face_stream_resumes_twice(shards, shuffles):
    def build():
        return shards().shuffle(seed=1, buffer_size=8) if shuffles else shards()

    stream, expected, rows, state, lines = build(), [], [], None, []
    for epoch in range(2):
        stream.set_epoch(epoch)
        expected += [row["id"] for row in stream]
    for steps in (2, 2, None):
        more, state = run(build, steps, state, epochs=2, lines=lines)
        rows += more
    assert ids(rows) == expected
    assert ("leaves out the shuffle buffer" if shuffles else "goes on from its state_dict") in lines[0]
