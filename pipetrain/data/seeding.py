"""Randomness that depends only on the seed and a sample's place in the run."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

_ROUNDS = 8
_WORD = 2**64 - 1


def derive(*parts: int | str) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little")


def seed_globals(*parts: int | str) -> None:
    """Seed the global CPU generators of torch, random and numpy."""
    # All three are Mersenne twisters: given one seed they would draw related numbers.
    torch.default_generator.manual_seed(derive("torch", *parts))
    random.seed(derive("random", *parts))
    np.random.seed(derive("numpy", *parts) % 2**32)


def global_states() -> tuple[Any, ...]:
    return torch.get_rng_state(), random.getstate(), np.random.get_state()


def set_global_states(states: tuple[Any, ...]) -> None:
    torch.set_rng_state(states[0])
    random.setstate(states[1])
    np.random.set_state(states[2])


@contextmanager
def globals_kept() -> Iterator[None]:
    """Put the global generators back as they were."""
    states = global_states()
    try:
        yield
    finally:
        set_global_states(states)


class Shuffle:
    """A permutation of range(size) that takes no memory: a Feistel network, applied until the result is in range."""

    def __init__(self, size: int, seed: int, epoch: int) -> None:
        self._size = size
        bits = max((size - 1).bit_length(), 6)  # narrower networks favour some orders
        self._widths = bits // 2, bits - bits // 2
        self._keys = [derive("order", seed, epoch, number) for number in range(_ROUNDS)]

    def __getitem__(self, position: int) -> int:
        index = self._scramble(position)
        while index >= self._size:
            index = self._scramble(index)
        return index

    def _scramble(self, value: int) -> int:
        high_bits, low_bits = self._widths
        for key in self._keys:
            high, low = value >> low_bits, value & ((1 << low_bits) - 1)
            mixed = (low + key) * 0xBF58476D1CE4E5B9 & _WORD
            mixed = (mixed ^ mixed >> 31) * 0x94D049BB133111EB & _WORD
            value = low << high_bits | high ^ mixed >> (64 - high_bits)
            high_bits, low_bits = low_bits, high_bits
        return value
