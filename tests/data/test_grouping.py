import dataclasses
import random

import numpy as np
import pytest
import torch

from pipetrain.config.schema import DataConfig, TrainConfig
from pipetrain.data import Data
from pipetrain.data.grouping import group, length_of
from pipetrain.data.loader import Loader, microbatches_per_replica
from pipetrain.data.streams.stream import Stream
from pipetrain.utils.errors import RefusedError


def collate(samples):
    return {"ids": [at["id"] for at in samples], "lengths": [len(at["x"]) for at in samples], "draw": random.random()}


def samples_of(lengths):
    return [{"id": index, "x": torch.ones(length)} for index, length in enumerate(lengths)]


def loaders(samples, train, replicas=1, *, stream=False, may_group=False, **settings):
    def data():
        own = Stream("data.train", samples, samples.copy) if stream else samples
        return Data(own, samples, collate, may_group=may_group)

    config = DataConfig(prefetch=False, shuffle=False, **settings)
    return [Loader(data(), config, train, replica, replicas) for replica in range(replicas)]


def in_order(shares):
    parts = sorted((part for share in shares for part in share.microbatches), key=lambda part: part.index)
    assert [part.index for part in parts] == list(range(len(parts)))
    return [part.batch for part in parts]


@pytest.mark.parametrize("seed", range(20))
def test_a_step_keeps_its_samples_and_has_the_same_microbatches_on_every_mesh(seed):
    draw = random.Random(seed)
    samples, replicas = samples_of(draw.choices(range(1, 30), k=29)), draw.randint(2, 5)
    train = TrainConfig(batch_size=draw.randint(1, 16), microbatch_size=draw.randint(1, 5), group_by_length=True)
    settings = {"stream": draw.random() < 0.5, "packing": draw.random() < 0.3}
    (alone,), several = loaders(samples, train, **settings), loaders(samples, train, replicas, **settings)
    for start in range(0, 29, train.batch_size):
        shares = list(map(next, several))
        batches = in_order(shares)
        assert batches == in_order([next(alone)])
        assert sorted(at for batch in batches for at in batch["ids"]) == list(range(29))[start:][: train.batch_size]
        assert max(len(share.microbatches) for share in shares) <= microbatches_per_replica(train, replicas)
        assert all(len(batch["ids"]) == train.microbatch_size for batch in batches[:-1])
        lengths = [length for batch in batches for length in batch["lengths"]]
        assert settings["packing"] or lengths == sorted(lengths, reverse=True)


def test_replicas_get_even_work():
    groups = group([[0] * length for length in (1, 2, 3, 4, 5, 6, 7, 8)], 1, 2, packed=False)
    assert [sum(len(rows[0]) for rows, owner in groups if owner == replica) for replica in (0, 1)] == [18, 18]


def test_packed_microbatches_get_even_work():
    groups = group([[0] * length for length in (1, 2, 3, 4, 5, 6, 7, 8)], 2, 1, packed=True)
    assert [sum(map(len, rows)) for rows, _ in groups] == [9, 9, 9, 9]


def test_evaluation_keeps_its_order():
    (loader,) = loaders(samples_of(range(1, 7)), TrainConfig(group_by_length=True))
    assert [batch["ids"] for batch in in_order(loader.eval_batches())] == [[0, 1], [2, 3], [4, 5]]


@pytest.mark.parametrize(("saved", "first"), [({}, [0, 1]), ({"grouped": True}, [3, 2])])
def test_auto_keeps_the_order_of_a_run_that_began_without_it(saved, first):
    (loader,), state = loaders(samples_of(range(1, 5)), TrainConfig(), may_group=True), {"epoch": 1, "sample": 0}
    loader.load_state_dict(state | saved)
    assert next(loader).microbatches[0].batch["ids"] == first
    assert loader.state_dict() == {"epoch": 2, "sample": 0, "order": None, **saved}


@pytest.mark.parametrize(
    ("sample", "length"),
    [
        ({"input_ids": [1, 2, 3], "label": 1, "url": "a long name"}, 3),
        ({"messages": [{"content": "four"}, {"content": "2 "}]}, 6),
        ((np.ones((2, 5)), torch.tensor(1)), 10),
        (dataclasses.make_dataclass("Clip", ["sound"])(torch.ones(1, 7)), 7),
    ],
)
def test_lengths(sample, length):
    assert length_of(sample) == length


def test_samples_without_a_length_are_refused():
    with pytest.raises(RefusedError, match="have no length"):
        group([{"x": 1.0}], 1, 1, packed=False)
