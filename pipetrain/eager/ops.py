"""Sees each op of a call of the model: a torch function, a custom autograd function, TorchScript or vmap."""

import functools
import sys
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pipetrain.utils import torch_private
from pipetrain.utils.errors import RefusedError
from pipetrain.utils.user_code import current_place

Function = Callable[..., Any]

# A placeholder answers these itself, so they are no ops.
_METADATA = frozenset(
    [getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim", "is_cuda", "is_cpu", "is_meta")]
    + [getattr(Tensor, name) for name in ("size", "dim", "numel", "__len__", "is_floating_point", "element_size")]
    + [torch.is_floating_point, torch.numel]
)
_VALUE_GETTERS = frozenset(f"{name}.__get__" for name in ("data", "T", "mT", "H", "mH", "real", "imag", "grad"))
CLAMPS = ("clamp_", "clip_", "clamp_min_", "clamp_max_")  # allowed on a parameter for as long as it is within bounds
FLAG_SETTERS = ("requires_grad_", "requires_grad.__set__")


class OpMode(TorchFunctionMode):
    """Enter it with `watching`, before any other mode, so that it sees what those make of the model's ops."""

    is_inside: ClassVar[bool] = False  # of an op. Only the stage that runs the op sees what happens there

    def op(self, function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        raise NotImplementedError

    def inner_op(self, function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """One that a custom autograd function runs."""
        return function(*args, **kwargs)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _METADATA:
            return function(*args, **kwargs) if kwargs else function(*args)
        if OpMode.is_inside:
            return self.inner_op(function, args, kwargs or {})
        if isinstance(function, torch_private.HigherOrderOperator) and function.name() != "custom_function_call":
            raise RefusedError(
                f"{current_place()} uses {function.name()}, which needs torch.compile. Write it with plain ops and "
                "masks, such as scaled_dot_product_attention."
            )
        OpMode.is_inside = True
        try:
            return self.op(function, args, kwargs or {})
        finally:
            OpMode.is_inside = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        handle = functools.partial(self._whole_call, threading.get_ident())
        with uncompiled(), self, torch_private.whole_calls_sent_to(handle), torch_private.cond_as_branch():
            yield

    @contextmanager
    def unwatched(self) -> Iterator[None]:
        """For our own work between two ops."""
        before, OpMode.is_inside = OpMode.is_inside, True
        try:
            with torch_private.DisableTorchFunction():
                yield
        finally:
            OpMode.is_inside = before

    def _whole_call(self, thread: int, name: str, function: Function, args: Any, kwargs: Any) -> Any:
        if OpMode.is_inside or threading.get_ident() != thread:
            return function(*args, **kwargs)
        with torch_private.DisableTorchFunction():
            return self.__torch_function__(WholeCall(name, function), (), args, kwargs)


class WholeCall:
    """An op that no torch function mode is told of. The modes still see the ops inside it."""

    def __init__(self, name: str, function: Function) -> None:
        self.__name__, self._function = name, function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with torch_private.EnableTorchFunction():
            return self._function(*args, **kwargs)


def uncompiled() -> AbstractContextManager[Any]:
    """For parts of the model that the user has compiled. Importing Dynamo takes seconds."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


def name_of(function: Function) -> str:
    """Such as `linear`, or `data.__get__`."""
    name = getattr(function, "__name__", type(function).__name__)
    return f"{function.__self__.__name__}.{name}" if name in ("__get__", "__set__") else name  # type: ignore[attr-defined]


@functools.cache
def reads_values(name: str) -> bool:
    """A model may use any weight's flags, such as `requires_grad`, wherever the weight is held."""
    return name in _VALUE_GETTERS if name.endswith(".__get__") else name not in FLAG_SETTERS


@functools.lru_cache(maxsize=4096)
def code_of(text: str) -> int:
    """Unlike `hash`, the same in every process."""
    return zlib.crc32(text.encode(errors="replace"))


def tensors_in(items: Iterable[Any]) -> list[Tensor]:
    found = []
    for item in items:
        if isinstance(item, Tensor):
            found.append(item)
        elif isinstance(item, list | tuple):
            found += tensors_in(item)
        elif isinstance(item, dict):
            found += tensors_in(item.values())
        elif type(item) is slice:
            found += tensors_in((item.start, item.stop, item.step))
    return found


def storage_of(tensor: Tensor) -> int:
    """The same for tensors that share memory, and 0 for one that has none of its own."""
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and torch_private.has_storage(tensor)
    return torch_private.storage_id(tensor) if is_plain else 0


def is_shared_with_numpy(tensor: Tensor) -> bool:
    """If so, it may change with no op and no new version. torch forbids resizing such memory."""
    return bool(storage_of(tensor)) and not tensor.untyped_storage().resizable()


def form_of(tensor: Tensor) -> tuple[Any, ...]:
    """Two tensors of one storage and one form have the same values."""
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype, tensor.is_conj(), tensor.is_neg()
