"""Follows from which weights the probe's values come, to find state that a call's start reads and its end computes.

A stage begins the next microbatch before the later stages have finished this one, so it cannot have such a value.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from pipetrain.eager.op_effects import written_by
from pipetrain.eager.ops import tensors_in
from pipetrain.utils import torch_private
from pipetrain.utils.user_code import current_place

_OVERWRITES = ("copy_", "fill_", "zero_")


class _Source(NamedTuple):
    order: int  # of the weight's first use
    weight: str  # the last that the value depends on
    call: int


class EarlyRead(NamedTuple):
    place: str
    source: str  # a weight on which the value depends
    before: str  # the next weight that the call uses


class _Number(float):
    """What `item` gives. Python's arithmetic passes its source on."""

    source: _Source


def _number(value: Any, sources: Sequence[_Source]) -> Any:
    if type(value) is float and sources:
        value = _Number(value)
        value.source = max(sources)
    return value


def _passing_on(method: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: _number(method(*args), [at.source for at in args if type(at) is _Number])


for _name in ("add", "sub", "mul", "truediv", "pow"):
    for _method in (f"__{_name}__", f"__r{_name}__"):
        setattr(_Number, _method, _passing_on(getattr(float, _method)))


class WeightSources:
    """What it cannot follow, such as a value in NumPy, the stages notice as they run."""

    def __init__(self, module: nn.Module) -> None:
        self._names = {id(parameter): name for name, parameter in module.named_parameters()}
        self._order: dict[str, int] = {}
        self._sources, self._call = WeakIdKeyDictionary(), 0
        self._waiting: list[tuple[str, str]] = []  # the reads that no weight has followed yet
        self.reads: dict[EarlyRead, None] = {}

    def begin_call(self) -> None:
        self._call, self._waiting = self._call + 1, []

    def follow(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> Any:
        """After an op. Returns what the model is to get as its result."""
        tensors = tensors_in((args, kwargs))
        if name.endswith("_like") or name.startswith("new_"):  # only the form of their tensor counts
            return result
        used = tensors[:1] if name in ("to", "type_as", "view_as", "expand_as") else tensors[name in _OVERWRITES :]
        sources = [source for tensor in used if (source := self._sources.get(tensor))]
        sources += [at.source for at in torch_private.tree_leaves((args, kwargs)) if type(at) is _Number]
        self._waiting += [(current_place(), source.weight) for source in sources if source.call < self._call]
        for weight in filter(None, (self._names.get(id(tensor)) for tensor in used)):
            sources.append(_Source(self._order.setdefault(weight, len(self._order)), weight, self._call))
            self.reads |= dict.fromkeys(EarlyRead(*read, weight) for read in self._waiting)
            self._waiting = []
        sources = [source._replace(call=self._call) for source in sources]
        made = [tensor for tensor in tensors_in((result,)) if not any(tensor is given for given in tensors)]
        for tensor in (*made, *written_by(name, args, kwargs)):
            self._sources[tensor] = max(sources, default=None)
        return _number(result, sources) if name == "item" else result
