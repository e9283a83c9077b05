"""Adding LoRA's updates to the base's weights, one tensor at a time.

peft's own merge needs the whole model in memory. Here the model only says what is to be added to which weight, in a
form that a checkpoint can keep.
"""

import sys
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from pipetrain.models.hf.modules import is_peft
from pipetrain.models.weights import Stored


class CannotMerge(Exception):
    """Its text is the reason."""


class Update(NamedTuple):
    """What one adapter does to the tensor named `base`."""

    base: str
    kind: Literal["matrix", "experts", "bias", "rows"]
    tensors: tuple[str, ...]  # A, B and any magnitudes of DoRA; or the one bias, or the new rows
    scale: float = 1.0
    transposed: bool = False  # the weight has the inputs before the outputs
    rows: tuple[int, ...] = ()


def with_merged(tensors: Mapping[str, Stored], updates: Mapping[str, Update]) -> dict[str, Stored]:
    """`updates` has each result's name. A result is at least fp32: half precision would round a small update away."""
    merged = dict(tensors)
    for name, update in updates.items():
        base, parts = merged[update.base], [merged[each] for each in update.tensors]
        dtype = torch.promote_types(base.dtype, torch.float32)
        merged[name] = Stored(base.shape, dtype, partial(_merged, update, base, parts, dtype))
    return merged


@torch.autocast("cpu", enabled=False)
def _merged(update: Update, base: Stored, parts: list[Stored], dtype: torch.dtype) -> Tensor:
    weight, (first, *rest) = base.read().to(dtype).contiguous(), (each.read().to(dtype) for each in parts)
    if update.kind == "rows":
        return weight.index_copy_(0, torch.tensor(update.rows), first)
    if update.kind == "bias":
        return weight.add_(first, alpha=update.scale)
    if update.kind == "experts":  # A's rows are in the order of the experts, and B's columns in that of the rank
        a, b = first.unflatten(0, (len(weight), -1)), rest[0].unflatten(1, (-1, len(weight))).permute(2, 0, 1)
        return weight.baddbmm_(*((a.mT, b.mT) if update.transposed else (b, a)), alpha=update.scale)
    matrix = weight.t() if update.transposed else weight.flatten(1)
    matrix.addmm_(rest[0].flatten(1), first.flatten(1), alpha=update.scale)
    for magnitudes in rest[1:]:
        matrix *= magnitudes.reshape(-1, 1) / torch.linalg.vector_norm(matrix, dim=1, keepdim=True)
    return weight


class Unloader:
    """Gives a model the structure that peft's `merge_and_unload` would, and changes nothing in it.

    A merged weight is on the meta device. `names` has each tensor's name by its id, and gains those of the new ones.
    """

    def __init__(self, names: dict[int, str]) -> None:
        self._names = names
        self._modules: dict[nn.Module, nn.Module] = {}
        self._merged: dict[Update, nn.Parameter] = {}  # so that weights stay tied if their adapters are

    @property
    def updates(self) -> dict[str, Update]:
        return {self._names[id(weight)]: update for update, weight in self._merged.items()}

    def __call__(self, module: nn.Module) -> nn.Module:
        if module not in self._modules:
            self._modules[module] = self._unloaded(module) if "peft" in sys.modules else module
        return self._modules[module]

    def _unloaded(self, module: Any) -> nn.Module:
        from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
        from peft.utils.other import ModulesToSaveWrapper, TrainableTokensWrapper

        if is_peft(module):
            if module.active_peft_config.is_prompt_learning:
                raise CannotMerge("a learnt prompt is no part of any weight")
            return self(module.base_model)
        if isinstance(module, BaseTuner):
            return self(module.model)
        if isinstance(module, TrainableTokensWrapper):
            return self(module.token_adapter)
        if isinstance(module, ModulesToSaveWrapper):
            copies = _active(module, module.modules_to_save)
            return self(module.modules_to_save[copies[0]] if copies else module.original_module)
        if isinstance(module, BaseTunerLayer):
            return self._merged_layer(module)
        children = {name: None if child is None else self(child) for name, child in module._modules.items()}
        is_plain = all(children[name] is child for name, child in module._modules.items())
        return module if is_plain else _like(module, _modules=children)

    def _merged_layer(self, layer: Any) -> nn.Module:
        base = self(layer.base_layer)
        parameters = dict(base._parameters)
        for key, kind, tensors, *rest in _updates(layer):
            if (weight := parameters.get(key)) is None:
                raise CannotMerge(f"an adapter changes the {key} of a {type(base).__name__}, which stores none")
            update = Update(self._names[id(weight)], kind, tuple(self._names[id(each)] for each in tensors), *rest)
            if update not in self._merged:
                self._merged[update] = nn.Parameter(torch.empty(weight.shape, dtype=weight.dtype, device="meta"))
                self._names[id(self._merged[update])] = f"merged/{len(self._merged)}"
            parameters[key] = self._merged[update]
        return _like(base, _parameters=parameters)


def _like(module: nn.Module, **attributes: Any) -> nn.Module:
    made = object.__new__(type(module))  # copy.copy refuses a module with parametrizations
    vars(made).update(vars(module) | attributes)
    return made


def _active(layer: Any, held: Any) -> list[str]:
    if layer.disable_adapters or getattr(layer, "merged", False):
        return []
    return [adapter for adapter in layer.active_adapters if adapter in held]


def _updates(layer: Any) -> Iterator[tuple[Any, ...]]:
    """The fields of each `Update`, with a key of the base layer for its `base`, and tensors for their names."""
    from peft.tuners.lora import layer as lora
    from peft.tuners.trainable_tokens import TrainableTokensLayer

    if isinstance(layer, TrainableTokensLayer):
        for adapter in _active(layer, layer.trainable_tokens_delta):
            rows = tuple(map(int, layer.token_indices[adapter]))
            yield "weight", "rows", [layer.trainable_tokens_delta[adapter]], 1.0, False, rows
        return
    if type(layer) not in (lora.Linear, lora.Embedding, lora.Conv1d, lora.Conv2d, lora.Conv3d, lora.ParamWrapper):
        raise CannotMerge(f"pipetrain does not know what {type(layer).__module__}.{type(layer).__name__} computes")
    adapters = _active(layer, layer.r)
    for adapter in adapters:
        _check_is_a_sum(layer, adapter, len(adapters))
        scale = float(layer.scaling[adapter])
        dora = [layer.lora_magnitude_vector[adapter].weight] if layer.use_dora[adapter] else []
        if isinstance(layer, lora.Embedding):
            factors = layer.lora_embedding_A[adapter], layer.lora_embedding_B[adapter]
            yield "weight", "matrix", [*factors, *dora], scale, True
            continue
        a, b, key = layer.lora_A[adapter], layer.lora_B[adapter], getattr(layer, "parameter_name", "weight")
        if isinstance(layer, lora.ParamWrapper) and layer.get_param().dim() == 3:
            yield key, "experts", [a.weight, b.weight], scale, bool(getattr(layer.get_base_layer(), "is_transposed", 0))
        else:
            yield key, "matrix", [a.weight, b.weight, *dora], scale, bool(getattr(layer, "fan_in_fan_out", False))
        if b.bias is not None:
            yield "bias", "bias", [b.bias], scale


def _check_is_a_sum(layer: Any, adapter: str, active: int) -> None:
    base, variant = layer.get_base_layer(), type(layer.lora_variant.get(adapter)).__name__
    if adapter in layer.lora_variant and not variant.startswith("Dora"):
        raise CannotMerge(f"pipetrain does not know what peft's {variant} computes")
    if layer.use_dora[adapter] and active > 1:
        raise CannotMerge("DoRA is active in one layer together with another adapter")
    for setting, plain in {"groups": 1, "padding_mode": "zeros", "max_norm": None}.items():
        if (value := getattr(base, setting, plain)) != plain:
            raise CannotMerge(
                f"no one weight can stand for the adapter of a {type(base).__name__} with {setting}={value}"
            )
