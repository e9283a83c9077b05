import random
from collections import Counter

import pytest

from pipetrain.data.selection import Interleaved, Resampled


@pytest.mark.parametrize("seed", range(20))
def test_interleaving_keeps_every_sample_its_order_and_the_shares(seed):
    rng = random.Random(seed)
    datasets = [[(name, at) for at in range(rng.choice([0, 1, 2, rng.randrange(60)]))] for name in "abcd"]
    mixed = Interleaved(datasets, "abcd")
    samples = list(mixed)
    assert len(samples) == len(mixed)
    for number, (name, dataset) in enumerate(zip("abcd", datasets)):
        assert [sample for sample in samples if sample[0] == name] == dataset
        assert [samples[mixed.position(number, at)] for at in range(len(dataset))] == dataset
        for end in range(len(samples)):
            assert abs(sum(each == name for each, _ in samples[:end]) - end * len(dataset) / len(samples)) <= 2


@pytest.mark.parametrize("size", [1, 7, 40])
@pytest.mark.parametrize("count", [1, 6, 39, 40, 100])
def test_no_sample_is_repeated_before_all_are_taken(size, count):
    taken = Counter(Resampled(range(size), count))
    assert taken.total() == count and set(taken) <= set(range(size))
    assert {taken[index] for index in range(size)} <= {count // size, -(-count // size)}


@pytest.mark.parametrize("classes", [[0] * 100 + [1] * 100, [0, 1] * 100])
def test_a_part_has_both_classes_whether_they_are_sorted_or_alternate(classes):
    assert 15 <= sum(Resampled(classes, 50)) <= 35


def test_a_vast_mixture_holds_no_index():
    mixed = Interleaved([Resampled(range(10**12), 3 * 10**15), Resampled("ab", 10**15)], "xy")
    assert mixed[mixed.position(1, 10**14 + 1)] == "b"
