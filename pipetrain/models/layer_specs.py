"""A list of layers, as DeepSpeed's `PipelineModule` takes it, as one ordinary module."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from pipetrain.utils.errors import RefusedError


class LayerList(nn.Module):
    """Runs the layers in order, each on the last one's result. Parameters are named as in a `PipelineModule`."""

    def __init__(self, layers: Sequence[Any]) -> None:
        super().__init__()
        self.tied_modules = nn.ModuleDict()
        self.notes: list[str] = []
        # Modules are looked up by name when called, so that copying the model or wrapping a layer works.
        self.calls: list[tuple[str | None, Callable[..., Any] | None]] = []
        for index, layer in enumerate(layers):
            if _is_spec(layer, "TiedLayerSpec"):
                if layer.key not in self.tied_modules:
                    self._add_tied(layer)
                self.calls.append((f"tied_modules.{layer.key}", layer.forward_fn))
            elif _is_spec(layer, "LayerSpec") or isinstance(layer, nn.Module):
                self.add_module(str(index), layer if isinstance(layer, nn.Module) else layer.build())
                self.calls.append((str(index), None))
            elif callable(layer) and not isinstance(layer, type):
                self.calls.append((None, layer))
            else:
                raise RefusedError(
                    f"model._target_ returned a list whose item {index} is {layer!r}. "
                    "Each must be a LayerSpec, a TiedLayerSpec, a module or a function."
                )

    def _add_tied(self, spec: Any) -> None:
        module = self.tied_modules[spec.key] = spec.build()
        names = [name for name, _ in module.named_parameters(remove_duplicate=False)]
        if unknown := [name for name in spec.tied_weight_attr if name not in names]:
            raise RefusedError(
                f"TiedLayerSpec '{spec.key}' has tied_weight_attr '{unknown[0]}', "
                f"but its parameters are: {', '.join(names)}."
            )
        if others := [name for name in names if name not in spec.tied_weight_attr]:
            self.notes.append(
                f"TiedLayerSpec '{spec.key}' shares its whole module, as DeepSpeed does within one stage: "
                f"also {', '.join(others)}."
            )

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Several inputs reach the first layer as a tuple, in the batch's order."""
        inputs = (*args, *kwargs.values())
        value = inputs[0] if len(inputs) == 1 else inputs
        for name, function in self.calls:
            modules = [self.get_submodule(name)] if name else []
            value = function(*modules, value) if function else modules[0](value)
        return value


def _is_spec(layer: Any, kind: str) -> bool:
    specs = sys.modules.get("deepspeed.runtime.pipe.module")  # imported by the user's code if it made any
    return specs is not None and isinstance(layer, getattr(specs, kind))
