"""What a capture or a plan may depend on beside the model: versions, pipetrain's source, torch's flags, the device."""

import functools
import hashlib
import os
import sys
import types
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from pipetrain.ir import cpu
from pipetrain.utils import torch_private
from pipetrain.utils.bundled import PACKAGE
from pipetrain.utils.user_code import is_users

# The modules through which a model calls torch, and those of pipetrain that capture and plan.
_TORCH = (
    *("torch", "torch._tensor", "torch.functional", "torch.nn", "torch.nn.functional", "torch.nn.utils.parametrize"),
    *("torch.autograd.function", "torch.utils.checkpoint", "torch.linalg", "torch.special", "torch.fft"),
)
_PACKAGES = (
    *("torch.nn.modules.", "pipetrain.compiler.", "pipetrain.ir.", "pipetrain.schedule."),
    *("pipetrain.metrics.metric", "pipetrain.objectives.", "pipetrain.models.precision"),
)


def _file(module_name: Any) -> str | None:
    return getattr(sys.modules.get(module_name), "__dict__", {}).get("__file__")


def _is_installed(path: str) -> bool:
    return "/site-packages" in path or "/dist-packages" in path


def is_users_module(name: Any) -> bool:
    if name == "__main__" or not isinstance(name, str):
        return True
    if file := _file(name) or _file(name.partition(".")[0]):
        return not _is_installed(file) and is_users(file)
    return name.partition(".")[0] not in sys.stdlib_module_names


def library_of(name: Any) -> str | None:
    """The installed package that has this module, unless that is torch, NumPy, sympy or pipetrain."""
    package = str(name).partition(".")[0]
    file = None if package in ("__main__", "torch", "numpy", "sympy", "pipetrain") else _file(name)
    return package if file and _is_installed(file) else None


def installed_files(package: str) -> list[tuple[str, int, int]]:
    """The size and time of each of its sources, which an edit by hand changes."""
    folders = vars(sys.modules[package]).get("__path__") or ()
    files = [f"{at}/{name}" for top in folders for at, _, names in os.walk(top) for name in names if name[-3:] == ".py"]
    found = {file: os.stat(file) for file in sorted(files) or filter(None, [_file(package)])}
    return [(os.path.basename(file), at.st_size, at.st_mtime_ns) for file, at in found.items()]


def machine(device: torch.device) -> list[Any]:
    """As JSON."""
    folders = [Path(at) for at in sys.path if _is_installed(at)]
    # Each is named after a version. Its time changes when the same version is installed again.
    packages = sorted(
        {(found.name, found.lstat().st_mtime_ns) for folder in folders for found in folder.glob("*-info")}
    )
    source = [hashlib.sha256(file.read_bytes()).hexdigest() for file in sorted(PACKAGE.rglob("*.py"))]
    features = sorted(word for word in cpu.features() if not word.replace(".", "").isdigit())  # less the clock rate
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else None
    variables = sorted(at for at in os.environ.items() if at[0].startswith(("TORCH_", "PYTORCH_", "ATEN_")))
    return [sys.version, torch.__version__, torch.version.git_version, packages, source, features, card, variables]


def torch_flags() -> tuple[Any, ...]:
    cuda, cudnn, mkldnn, einsum = (getattr(torch.backends, at) for at in ("cuda", "cudnn", "mkldnn", "opt_einsum"))
    getters = [
        *(torch.get_default_dtype, torch.get_default_device, torch.is_inference_mode_enabled, torch.is_anomaly_enabled),
        *(torch.are_deterministic_algorithms_enabled, torch.get_float32_matmul_precision, torch.cuda.is_available),
        *(cuda.flash_sdp_enabled, cuda.mem_efficient_sdp_enabled, cuda.math_sdp_enabled, cuda.cudnn_sdp_enabled),
        *(cuda.fp16_bf16_reduction_math_sdp_allowed, torch.backends.cpu.get_cpu_capability),
        *(functools.partial(torch.is_autocast_enabled, device) for device in ("cpu", "cuda")),
        *(functools.partial(torch.get_autocast_dtype, device) for device in ("cpu", "cuda")),
        lambda: (cudnn.enabled, cudnn.deterministic, cudnn.benchmark, mkldnn.enabled, einsum.enabled, einsum.strategy),
        lambda: (cuda.matmul.fp32_precision, cudnn.conv.fp32_precision),
    ]
    found: list[Any] = []
    for getter in getters:
        found.append(None)
        with suppress(RuntimeError):  # the older getter of the precision, once the newer setter has been used
            found[-1] = getter()
    return *found, *torch_private.global_hooks()


def _tables(is_wanted: Callable[[str], bool]) -> Iterator[tuple[str, Any]]:
    """The members of each such module that is loaded, and of each of its classes."""
    for name in sorted(filter(is_wanted, list(sys.modules))):
        members = dict(getattr(sys.modules[name], "__dict__", {}))
        yield name, members
        kinds = [at for at in members.values() if issubclass(type(at), type)]
        yield from ((name, table) for table in map(vars, kinds) if table.get("__module__") == name)


def patches(packages: Collection[str]) -> Iterator[tuple[str, str, Any]]:
    """The user's functions that have been put into the modules and classes of these packages."""
    is_patch = functools.cache(lambda home: home in sys.modules and is_users_module(home))
    for name, table in _tables(lambda name: name.partition(".")[0] in packages):
        for key, item in table.items():
            if (
                type(item) is types.FunctionType
                and (home := item.__globals__.get("__name__")) != name
                and is_patch(home)
            ):
                yield name, key, item


def core_namespaces() -> Iterator[tuple[Any, ...]]:
    """The members of those modules of torch and pipetrain, since any may have been replaced."""
    for name, table in _tables(lambda name: name in _TORCH or name.startswith(_PACKAGES)):
        yield name, *(at for at in table.items() if _is_fixed(*at))


def _is_fixed(name: str, item: Any) -> bool:
    """Code and constants. Submodules and variables come and go as a process runs."""
    is_code = callable(item) or isinstance(item, property | staticmethod | classmethod)
    return (is_code or name.isupper()) and not issubclass(type(item), types.ModuleType)
