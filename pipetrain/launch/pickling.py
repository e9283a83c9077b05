"""Pickling a program's objects so that they act the same on a rank, and finding the part that cannot be pickled."""

import copyreg
import functools
import inspect
import io
import linecache
import marshal
import mmap
import os
import sys
import types
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils.spectral_norm import SpectralNorm


class Reducer:
    """For what cloudpickle would lose, copy needlessly or refuse."""

    def __init__(self, objects: Mapping[str, Any]) -> None:
        self._objects, self._latest, self._of_libraries = objects, None, dict[int, Any]()
        model = objects.get("model", nn.Module())
        self._trained = {
            at: name for name, each in model.named_parameters() if each.requires_grad and (at := _address(each))
        }
        # torch's spectral_norm leaves such a view, and replaces it before each call.
        hooks = ((part, hook) for part in model.modules() for hook in part._forward_pre_hooks.values())
        self._replaced = {id(getattr(part, hook.name)) for part, hook in hooks if isinstance(hook, SpectralNorm)}

    def __call__(self, item: Any) -> Any:
        """None leaves the item to cloudpickle."""
        self._latest, kind = item, type(item)
        if kind is Tensor and id(item) not in self._replaced and (name := self._trained.get(_address(item))):
            raise TypeError(f"it shares the memory of the parameter {name}, and would not follow its training")
        if kind is types.FunctionType:
            self._of_libraries |= _library_globals(item)
        return self._of_libraries.get(id(item)) or _reduce(item)

    def explain(self, error: Exception) -> str:
        """Of the item that pickling failed at."""
        advice = "Remove it, or create it on first use, which is then on the ranks."
        if isinstance(self._latest, types.GeneratorType):
            advice = "Give a list, or an IterableDataset whose __iter__ yields the samples."
        cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        culprit = _path_to(self._latest, self._objects) or f"Something in {' or '.join(self._objects)}"
        return f"{culprit} cannot be sent to the ranks: {cause}. {advice}"


def cell_sources() -> dict[str, Any]:
    """Entries for `linecache`. A notebook's code is in no file, and messages quote its lines."""
    entries = linecache.cache.copy().items()
    return {
        name.strip("<>"): at
        for name, at in entries
        if at[1:2] == (None,) and ("ipykernel" in name or "ipython" in name)
    }


def _address(tensor: Tensor) -> int:
    with suppress(RuntimeError, ValueError):  # it is sparse, or has no shape yet
        return tensor.untyped_storage().data_ptr()
    return 0


def _library_globals(function: types.FunctionType) -> dict[int, Any]:
    """A library's closure, such as a hook of transformers, must use that library's own state on the ranks too."""
    code, module = function.__code__, sys.modules.get(function.__globals__.get("__name__", ""))
    if not module or module.__name__ == "__main__" or "-packages" not in code.co_filename:
        return {}
    used = {name: vars(module)[name] for name in code.co_names if name in vars(module)}
    states = {name: value for name, value in used.items() if not (callable(value) or inspect.ismodule(value))}
    return {id(value): (getattr, (module, name)) for name, value in states.items()}


def _reduce(item: Any) -> Any:
    kind = type(item)
    if kind is types.CodeType:  # cloudpickle drops the file's name, by which capture and messages know the user's code
        return marshal.loads, (marshal.dumps(_named(item)),)
    if item is sys.stdout or item is sys.stderr:
        return getattr, (sys, "stdout" if item is sys.stdout else "stderr")
    if issubclass(kind, io.IOBase) and not issubclass(kind, io.StringIO | io.BytesIO):
        raise TypeError("it is an open file")  # cloudpickle would send its text, in which seek counts otherwise
    if issubclass(kind, nn.Parameter) and kind.__reduce_ex__ is nn.Parameter.__reduce_ex__:  # which drops its hooks
        hooks = [list((table or {}).values()) for table in (item._backward_hooks, item._post_accumulate_grad_hooks)]
        arguments = kind, item.requires_grad, *item.data.__reduce_ex__(5)
        return _parameter, arguments, (vars(item), *hooks), None, None, _restore
    if issubclass(kind, nn.Module) and parametrize.is_parametrized(item):
        return copyreg.__newobj__, (kind,), vars(item)  # type: ignore[attr-defined]
    is_whole_file = kind is np.memmap and isinstance(item.base, mmap.mmap) and os.path.isfile(item.filename or "")
    if is_whole_file and item.mode != "c":
        order = "C" if item.flags.c_contiguous else "F"
        return np.memmap, (item.filename, item.dtype, "r" if item.mode == "r" else "c", item.offset, item.shape, order)
    return None


def _named(code: types.CodeType) -> types.CodeType:
    """A name such as `<stdin>` would pass for generated code."""
    inner = tuple(_named(item) if isinstance(item, types.CodeType) else item for item in code.co_consts)
    return code.replace(co_filename=code.co_filename.strip("<>"), co_consts=inner)


def _parameter(kind: type[nn.Parameter], requires_grad: bool, rebuild: Any, arguments: Any) -> nn.Parameter:
    return nn.Parameter.__new__(kind, rebuild(*arguments), requires_grad)  # type: ignore[call-arg]


def _restore(parameter: nn.Parameter, state: tuple[Any, ...]) -> None:
    attributes, before, after = state
    vars(parameter).update(attributes)
    for hook in before:
        parameter.register_hook(hook)
    for hook in after:
        parameter.register_post_accumulate_grad_hook(hook)


def _path_to(wanted: Any, objects: Mapping[str, Any]) -> str | None:
    """The shortest, such as `model.blocks.0.lock`."""
    waiting, seen = deque(objects.items()), dict[int, Any]()
    while waiting:
        path, item = waiting.popleft()
        if item is wanted:
            return path
        if id(item) not in seen and not isinstance(item, str | bytes | int | float | types.ModuleType):
            seen[id(item)] = item
            with suppress(Exception):  # the user's code may run here, and the path is only a help
                waiting.extend((path + step, part) for step, part in _parts(item))
    return None


def _parts(item: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(item, dict):
        yield from ((f"[{key!r:.40}]", part) for key, part in dict.items(item))
    elif isinstance(item, list | tuple | set | deque):
        yield from ((f"[{index}]", part) for index, part in enumerate(item))
    elif isinstance(item, nn.Module):
        yield from ((f".{name}", part) for name, part in item.named_children())
    elif isinstance(item, types.MethodType):
        yield from (("", item.__self__), ("", item.__func__))
    elif isinstance(item, functools.partial):
        yield from (("", item.func), (".args", item.args), (".keywords", item.keywords))
    elif isinstance(item, types.FunctionType):
        found = inspect.getclosurevars(item)
        used = {**found.nonlocals, **(found.globals if item.__module__ == "__main__" else {})}
        yield from ((f", through its variable {name}", part) for name, part in used.items())
        yield ".__defaults__", item.__defaults__
    if not isinstance(item, type) or item.__module__ == "__main__":  # any other class is sent by its name
        yield from ((f".{name}", part) for name, part in getattr(item, "__dict__", {}).items())
        yield "", type(item)
