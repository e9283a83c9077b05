"""What the `export` settings choose from: a model's submodules, its frozen weights, and its form without adapters."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from pipetrain.config.schema import ExportConfig
from pipetrain.models.export.merging import CannotMerge, Unloader, Update
from pipetrain.models.export.weight_file import within
from pipetrain.models.hf.modules import fp32_parameters, is_transformers, unwrapped
from pipetrain.models.module_tensors import named_tensors, state_keys
from pipetrain.models.precision import HALF_TYPES
from pipetrain.utils.errors import RefusedError, suggest

PEFT_WRAPPER = "base_model.model."  # what a peft model puts before its base's keys
_STATISTICS = ("running_mean", "running_var")  # a norm layer needs them in the dtype of its weights
_NOT_RECORDED = (
    "this checkpoint is from an earlier release, and records too little of its model. "
    "Continue its run with the export keys instead; a finished run then only writes model/ again"
)


class ModelState:
    """A model's `state_dict` as it is, and with its adapters merged. The tensors need not have their values."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.names = {id(tensor): name for name, tensor in named_tensors(module).items()}
        self.extra: dict[str, Tensor] = {}  # those of `get_extra_state`
        self.state = self._state_of(module)
        unloader = Unloader(self.names)
        try:
            self.merged_module, self.updates = unloader(module), unloader.updates
            self.merged = self.state if self.merged_module is module else self._state_of(self.merged_module)
            self.obstacle = "" if self.updates else "the model has no LoRA adapters"
        except Exception as error:  # a kind of adapter that is unknown here must not cost the run its model
            self.merged_module, self.updates, self.merged = module, {}, self.state
            self.obstacle = str(error) if isinstance(error, CannotMerge) else f"its adapters are unusual ({error!r})"

    def _state_of(self, module: nn.Module) -> dict[str, Tensor]:
        tensors = named_tensors(module)
        state = {key: tensors[name] for name, keys in state_keys(module).items() for key in keys}
        for key, value in module.state_dict(keep_vars=True).items():
            if key.endswith("_extra_state") and isinstance(value, Tensor) and key not in state:
                state[key] = self.extra.setdefault(key, value.detach().clone().contiguous())
                self.names[id(state[key])] = key
        return state


@dataclass
class Structure:
    """Holds only JSON values, so that a checkpoint can keep it."""

    state: dict[str, str]  # `state_dict` key -> tensor's name
    obstacle: str  # why there is nothing to merge, if so
    merged: dict[str, str] = field(default_factory=dict)  # the state with `updates`
    updates: dict[str, Update] = field(default_factory=dict)  # by the name of each result
    frozen: list[str] | None = None  # if it is known
    unrounded: dict[str, list[str]] = field(default_factory=dict)  # for each half precision, what does not take it
    transformers: list[str] = field(default_factory=list)  # how the keys of each such model begin, once it is merged

    @classmethod
    def of(cls, model: ModelState) -> "Structure":
        names, modules = model.names, dict.fromkeys([model.module, model.merged_module])
        # Rounding a buffer, such as rotary frequencies, saves little and may change what the model computes.
        buffers = [name for name, _ in model.module.named_buffers() if not name.endswith(_STATISTICS)]
        unrounded = {
            kind: sorted(
                {names[id(at)] for each in modules for at in fp32_parameters(each, half)} | {*buffers, *model.extra}
            )
            for kind, half in HALF_TYPES.items()
        }
        state, merged = ({key: names[id(tensor)] for key, tensor in at.items()} for at in (model.state, model.merged))
        frozen = [name for name, parameter in model.module.named_parameters() if not parameter.requires_grad]
        paths = [name and f"{name}." for name, each in model.merged_module.named_modules() if is_transformers(each)]
        return cls(state, model.obstacle, merged if model.updates else {}, model.updates, frozen, unrounded, paths)

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> "Structure":
        return cls(**{**values, "updates": {name: Update(*update) for name, update in values["updates"].items()}})

    @classmethod
    def unknown(cls, state: dict[str, str]) -> "Structure":
        return cls(state, _NOT_RECORDED)

    def select(self, settings: ExportConfig) -> dict[str, str]:
        """The part of the state that is to be written, under the keys of the module that will load it."""
        if settings.merge_lora and self.obstacle:
            raise RefusedError(f"export.merge_lora: nothing can be merged, because {self.obstacle}.")
        if not settings.frozen and self.frozen is None:
            raise RefusedError(f"export.frozen: it cannot be false, because {_NOT_RECORDED}.")
        state = self.merged if settings.merge_lora else self.state
        if settings.module:
            parts = (key.split(".") for key in state)
            starts = sorted({".".join([*each[:depth], ""]) for each in parts for depth in range(1, len(each))})
            paths = {start.replace(PEFT_WRAPPER, ""): start for start in starts}
            if module_path(settings) not in paths:
                nearest = suggest(settings.module, [path.removesuffix(".") for path in paths if path])
                raise RefusedError(f"export.module: the model has no module '{settings.module}' with weights.{nearest}")
            state = within(state, paths[module_path(settings)])
        if settings.merge_lora and module_path(settings) not in self.transformers:  # whose config can untie them
            self._check_ties(module_path(settings))
        left_out = set(() if settings.frozen else self.frozen or ())
        if state and left_out.issuperset(state.values()):
            raise RefusedError(
                f"export.frozen=false leaves nothing to write: {settings.module or 'the model'} is all frozen."
            )
        return {key: name for key, name in state.items() if name not in left_out}

    def _check_ties(self, path: str) -> None:
        firsts: dict[str, str] = {}
        for wrapped, name in self.state.items():
            key = unwrapped(wrapped).replace(PEFT_WRAPPER, "")
            if key.startswith(path) and key in self.merged:
                first = firsts.setdefault(name, key)
                if self.merged[first] != self.merged[key]:
                    raise RefusedError(
                        f"export.merge_lora: the model ties {first} to {key}, but their adapters differ, so it could "
                        "not load the merged weights. Untie them in the model, or give neither an adapter."
                    )


def module_path(settings: ExportConfig) -> str:
    """How the keys of `export.module` begin in the model without adapters."""
    return f"{settings.module}.".replace(PEFT_WRAPPER, "") if settings.module else ""


def check_export(module: nn.Module, settings: ExportConfig) -> None:
    """Refuses, before any training, the settings with which `model/` could not be written."""
    if settings.merge_lora or settings.module or not settings.frozen:
        Structure.of(ModelState(module)).select(settings)
