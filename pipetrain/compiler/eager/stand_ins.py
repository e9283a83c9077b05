"""Lets the probe call a model of any size, by leaving out the kernels that would need large weights or results.

A blank tensor has the right shape and strides, and zeros that take no memory on a CPU. A kernel that reads one is not
run. Its large results are blank too, and its small ones get made-up values, so that Python can still branch on them.
"""

import math
import mmap
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor, fx

from pipetrain.compiler.cost.cost_model import CostModel
from pipetrain.compiler.cost.work import flops
from pipetrain.eager.ops import storage_of, tensors_in
from pipetrain.utils import torch_private

SMALL = 1 << 16  # elements
_LARGE = 1 << 24
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)


class Storages:
    """A set, which forgets a storage when it is freed, as the next one may get its address."""

    def __init__(self) -> None:
        self._alive = WeakValueDictionary[int, torch.UntypedStorage]()

    def add(self, tensor: Tensor) -> None:
        if storage := storage_of(tensor):
            self._alive[storage] = tensor.untyped_storage()

    def __contains__(self, tensor: Tensor) -> bool:
        return storage_of(tensor) in self._alive


class StandIns:
    """Unless `allowed`, every kernel runs."""

    def __init__(self, *, allowed: bool) -> None:
        self.allowed, self.were_used, self.blanks = allowed, False, Storages()
        self._generator = torch.Generator().manual_seed(0)

    def seed(self, number: int) -> None:
        self._generator.manual_seed(number)

    def blank(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        """Dense. Nothing writes to it, so the system never gives it pages."""
        if device.type == "cpu" and (size := math.prod(shape) * dtype.itemsize):
            memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | _NO_RESERVE)
            storage = torch.frombuffer(memory, dtype=dtype).untyped_storage()
            tensor = torch.empty(0, dtype=dtype).set_(storage, 0, tuple(shape))  # type: ignore[call-overload]
        else:
            tensor = torch.zeros(shape, dtype=dtype, device=device)
        self.blanks.add(tensor)
        self.were_used = True
        return tensor

    def made_up(
        self, shape: Sequence[int], dtype: torch.dtype, device: torch.device, seed: int | None = None
    ) -> Tensor:
        """Between 0 and 1, where logarithms and roots are defined."""
        self.were_used = True
        generator = self._generator if seed is None else torch.Generator().manual_seed(seed)
        return torch.rand(tuple(shape), generator=generator, device="cpu").to(device, dtype)

    def like(self, meta: Tensor, device: torch.device) -> Tensor:
        make = self.made_up if meta.numel() <= SMALL else self.blank
        size = meta.untyped_storage().nbytes() // meta.element_size()
        flat = make([size], meta.dtype, device)
        return flat.set_(flat.untyped_storage(), 0, meta.shape, meta.stride())


class _Kernel(NamedTuple):
    seconds: float
    has_flops: bool


class Kernels(torch_private.TorchDispatchMode):
    """Runs each kernel or leaves it out, and adds up its cost. `on_write` hears of each tensor that one changes."""

    def __init__(self, stand_ins: StandIns, costs: CostModel, on_write: Callable[[Tensor, bool], None]) -> None:
        super().__init__()
        self._stand_ins, self._costs, self._on_write = stand_ins, costs, on_write
        self._kernels: dict[Hashable, _Kernel] = {}
        self._shapes: dict[Hashable, Any] = {}
        self.seconds = self.matmul_seconds = 0.0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch_private.DisableTorchFunction():
            tensors = tensors_in((args, kwargs))
            if op.is_view or torch.Tag.inplace_view in op.tags or not all(map(_is_plain, tensors)):
                return op(*args, **kwargs)
            key, written = (op, _signature((args, kwargs))), _written(op, args, kwargs)
            is_left_out = self._is_too_large(tensors, args, kwargs)
            for tensor in written:
                self._on_write(tensor, is_left_out)
            result = self._stand_in(key, op, args, kwargs, tensors) if is_left_out else op(*args, **kwargs)
            if key not in self._kernels:
                self._kernels[key] = self._price(op, args, kwargs, result)
            seconds, has_flops = self._kernels[key]
            self.seconds, self.matmul_seconds = self.seconds + seconds, self.matmul_seconds + seconds * has_flops
            return result

    def _is_too_large(self, tensors: Sequence[Tensor], args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        if not self._stand_ins.allowed:
            return False
        if not tensors:  # as `zeros`
            shape = args[0] if args and isinstance(args[0], list) else ()
            return math.prod(shape) > _LARGE and (kwargs.get("dtype") or torch.float32).is_floating_point
        return any(at in self._stand_ins.blanks or (at.numel() > _LARGE and at.is_floating_point()) for at in tensors)

    def _stand_in(self, key: Hashable, op: Any, args: Any, kwargs: Any, tensors: Sequence[Tensor]) -> Any:
        self._stand_ins.were_used = True
        declared = torch_private.schema_of(op)
        if any(at.alias_info and at.alias_info.is_write for at in declared.returns):
            written = _written(op, args, kwargs)
            return written[0] if len(declared.returns) == 1 else tuple(written)
        if key not in self._shapes:
            self._shapes[key] = _on_meta(op, args, kwargs)
        metas = tensors_in((shapes := self._shapes[key],))
        # Indices and counts must be valid, so their kernels do run.
        has_indices = any(at.dim() > 0 and at.numel() <= SMALL and not at.is_floating_point() for at in metas)
        has_indices |= not any(at.is_floating_point() or at.numel() > SMALL for at in metas)
        if shapes is NotImplemented or (declared.returns and has_indices and max(map(Tensor.numel, tensors)) <= _LARGE):
            args, kwargs = torch_private.tree_map_only(Tensor, self._with_values, (args, kwargs))
            return op(*args, **kwargs)
        devices = [tensor.device for tensor in tensors if not tensor.is_cpu]
        device = torch.device(kwargs.get("device") or next(iter(devices), "cpu"))
        return torch_private.tree_map_only(Tensor, lambda meta: self._stand_ins.like(meta, device), shapes)

    def _with_values(self, tensor: Tensor) -> Tensor:
        """So that a router does not send every token to one expert."""
        if tensor in self._stand_ins.blanks and tensor.is_floating_point() and tensor.numel() <= 16 * SMALL:
            return self._stand_ins.made_up(tensor.shape, tensor.dtype, tensor.device)
        return tensor

    def _price(self, op: Any, args: Any, kwargs: Any, result: Any) -> _Kernel:
        """As a graph's op."""
        if not all(map(_is_plain, tensors_in((result,)))):
            return _Kernel(0.0, False)
        graph = fx.Graph()

        def as_input(tensor: Tensor) -> fx.Node:
            (given := graph.placeholder("given")).meta["val"] = _meta(tensor)
            return given

        node = graph.call_function(op, *torch_private.tree_map_only(Tensor, as_input, (tuple(args), kwargs)))
        node.meta["val"] = torch_private.tree_map_only(Tensor, _meta, result)
        return _Kernel(self._costs.op(node), bool(flops(node)))


def _on_meta(op: Any, args: Any, kwargs: Any) -> Any:
    """The results without values, or `NotImplemented` if their shapes depend on values."""
    args, kwargs = torch_private.tree_map_only(Tensor, _meta, (args, kwargs))
    kwargs |= {key: value for key, value in (("device", "meta"), ("generator", None)) if key in kwargs}
    is_grouped = op is torch.ops.aten._grouped_mm.default  # whose shapes torch knows only in bf16
    try:
        if is_grouped:
            return op(args[0].bfloat16(), args[1].bfloat16(), *args[2:], **kwargs).to(args[0].dtype)
        return op(*args, **kwargs)
    except Exception:
        return NotImplemented


def _written(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    declared = torch_private.schema_of(op)
    if not (declared.is_mutable or "batch_norm" in declared.name):
        return []
    given = dict(zip((at.name for at in declared.arguments), args)) | dict(kwargs)
    names = [at.name for at in declared.arguments if at.alias_info and at.alias_info.is_write]
    names += ["running_mean", "running_var"] * bool(given.get("training"))  # which its schema does not tell
    return tensors_in(map(given.get, names))


def _is_plain(tensor: Tensor) -> bool:
    is_dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)
    return is_dense and type(tensor) in (Tensor, torch.nn.Parameter)


def _meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _signature(item: Any) -> Any:
    if isinstance(item, Tensor):
        return item.shape, item.stride(), item.dtype
    if isinstance(item, list | tuple):
        return tuple(map(_signature, item))
    if isinstance(item, dict):
        return _signature(list(item.items()))
    return (type(item), item) if isinstance(item, int | float | str | torch.dtype) else type(item)
