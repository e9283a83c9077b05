"""Taking a microbatch apart into tensors and structure, and putting it together again around fake tensors."""

import copy
import dataclasses
import pickle
from collections.abc import Callable, Mapping
from typing import Any

import torch

from pipetrain.utils.errors import NoGraph

Path = tuple[Any, ...]


def _children(item: Any) -> dict[Any, Any]:
    if isinstance(item, Mapping):
        return dict(item)
    if isinstance(item, list | tuple):
        return dict(enumerate(item))
    if dataclasses.is_dataclass(item) and not isinstance(item, type):
        return {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
    return {} if isinstance(item, torch.Tensor | type) else dict(getattr(item, "__dict__", {}))


def _holds_tensor(item: Any, depth: int = 8) -> bool:
    if isinstance(item, torch.Tensor):
        return True
    return depth > 0 and any(_holds_tensor(child, depth - 1) for child in _children(item).values())


def rebuild(item: Any, replace: Callable[[Path, Any], Any], path: Path = ()) -> Any:
    """A copy with each leaf replaced. A leaf is a tensor, or a whole value that holds none."""
    if path and (isinstance(item, torch.Tensor) or not _holds_tensor(item)):
        return replace(path, item)
    children = {name: rebuild(child, replace, (*path, name)) for name, child in _children(item).items()}
    if isinstance(item, list | tuple):
        return type(item)(*children.values()) if hasattr(item, "_fields") else type(item)(children.values())
    if type(item) is dict:
        return children
    rebuilt = copy.copy(item)
    for name, child in children.items():
        if isinstance(item, Mapping):
            rebuilt[name] = child
        else:
            object.__setattr__(rebuilt, name, child)
    return rebuilt


@dataclasses.dataclass(frozen=True)
class FlatBatch:
    batch: Mapping[str, Any]
    samples: int
    tensors: dict[Path, torch.Tensor]
    others: dict[Path, Any]
    varying: frozenset[tuple[str, int]] = frozenset()  # for a run's first, the data's; see `guards.varying_sizes`

    @classmethod
    def of(cls, batch: Mapping[str, Any], samples: int) -> "FlatBatch":
        flat = cls(batch, samples, {}, {})

        def collect(path: Path, leaf: Any) -> Any:
            (flat.tensors if isinstance(leaf, torch.Tensor) else flat.others)[path] = leaf
            return leaf

        rebuild(dict(batch), collect)
        return flat

    def structure(self) -> tuple[Any, ...]:
        tensors = tuple((path, tensor.dtype, tensor.dim()) for path, tensor in self.tensors.items())
        return self.samples, tensors, tuple((path, type(other)) for path, other in self.others.items())

    def tokens(self) -> int:
        return self.tensors[("input_ids",)].numel() if ("input_ids",) in self.tensors else 0

    def shapes(self) -> tuple[torch.Size, ...]:
        return tuple(tensor.shape for tensor in self.tensors.values())

    def describe(self) -> str:
        tensors = [f"{describe(path)} {tensor.dtype}{list(tensor.shape)}" for path, tensor in self.tensors.items()]
        return ", ".join(tensors + [f"{describe(path)} {type(other).__name__}" for path, other in self.others.items()])

    def content(self, path: Path) -> bytes:
        """An entry that is not a tensor, in a form that can be compared."""
        try:
            return pickle.dumps(self.others[path])
        except Exception as error:
            problem = f"batch's {describe(path)} cannot be compared"
            raise NoGraph(f"the {problem}", message=f"The {problem}: {error}. Make it a tensor.") from None


def describe(path: Path) -> str:
    return "'" + ".".join(map(str, path)) + "'"
