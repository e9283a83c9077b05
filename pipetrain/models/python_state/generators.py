"""The states of random generators: Python's, NumPy's two kinds, and torch's."""

import random
from typing import Any

import numpy
import torch

from pipetrain.models.python_state.reachable import PythonState
from pipetrain.utils import torch_private

KINDS = (random.Random, numpy.random.RandomState, numpy.random.Generator, torch.Generator)
# What the functions of `random` and `numpy.random` draw from.
GLOBAL: tuple[Any, ...] = tuple(getattr(module.random, "__self__", None) for module in (random, numpy.random))


def own_generators(state: PythonState) -> list[Any]:
    shared = set(map(id, (*GLOBAL, torch.default_generator, *torch.cuda.default_generators)))
    return [generator for generator in (*state.generators, *state.torch_generators) if id(generator) not in shared]


def state_of(generator: Any) -> Any:
    if isinstance(generator, numpy.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, numpy.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, numpy.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def position(generator: Any) -> Any:
    """It can be compared, and changes with each draw."""
    state = state_of(generator)
    if isinstance(state, torch.Tensor):
        with torch_private.DisableTorchFunction(), torch_private.disable_current_modes():
            return state.numpy().tobytes()
    return _comparable(state)


def _comparable(item: Any) -> Any:
    if type(item) is dict:
        return list(map(_comparable, item.values()))
    return item.tobytes() if isinstance(item, numpy.ndarray) else item
