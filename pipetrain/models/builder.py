"""From the config to a module in fp32: seed, construct, load starting weights and add adapters."""

import copy
import random
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from hydra.utils import get_object
from torch import nn

from pipetrain.config import instantiate
from pipetrain.config.schema import ModelConfig, TrainConfig
from pipetrain.data.info import DataInfo
from pipetrain.data.seeding import globals_kept
from pipetrain.models import lora
from pipetrain.models.hf.modules import adapted_base, is_transformers, switch_cache_off, without_hub_kernels
from pipetrain.models.init_from import load_into
from pipetrain.models.layer_specs import LayerList
from pipetrain.models.module_tensors import named_tensors, overlapping
from pipetrain.models.train_mode import left_in_eval, start_training
from pipetrain.models.weights import Load, WeightFiles, open_weights
from pipetrain.utils.errors import RefusedError, refusing
from pipetrain.utils.formatting import some

_QUANTISERS = ("bitsandbytes.", "torchao.")


@dataclass
class Built:
    module: nn.Module
    notes: list[str]
    hf_config: Any  # the config to save, for a transformers model with or without adapters


class Builder:
    """Making one does the imports and opens the files, so that calling it does the same thing every time."""

    def __init__(self, model: ModelConfig, train: TrainConfig, info: DataInfo) -> None:
        self._model, self._train = model, train
        self.hf = None
        if model.kind == "hf":
            from pipetrain.models.hf.builder import HfBuilder

            self.hf = HfBuilder(model, info)
        else:
            with suppress(Exception):  # calling the target reports it
                get_object((model.target or {})["_target_"])
        if model.lora.rank:
            lora.import_peft()
        path = train.init_from
        self.start = open_weights("train.init_from", Path(path).expanduser()) if path else None
        self.files = [self.hf.files] if self.hf and self.hf.files else []
        if path and self.start:
            place = Path(path).expanduser()
            # In the hub's cache a file is a link to one of another name, away from the other shards.
            place = place.resolve() if place.is_dir() else place.parent.resolve() / place.name
            self.files.append(WeightFiles("train.init_from", str(place), self.start))

    def __call__(self, load: Load) -> Built:
        notes: list[str] = []
        with globals_kept(), without_hub_kernels():
            torch.manual_seed(self._train.seed)
            random.seed(self._train.seed)
            np.random.seed(self._train.seed % 2**32)
            module = self.hf(load, notes) if self.hf else self._call_target(notes)
            _refuse_unusable(module)
            _widen(module, notes)
            kept = left_in_eval(module)  # before adapters freeze the rest
            # Starting weights may be those of the base model, or those of an earlier run with its adapters.
            adapted = bool(self._model.lora.rank)
            start_has_adapters = adapted and any(key.startswith(lora.PEFT_PREFIX) for key in self.start or ())
            if not start_has_adapters:
                self._load_start(module, load)
            if adapted:
                module = lora.add_adapters(module, self._model, self.hf.new_weights if self.hf else ())
                _refuse_unusable(module)
            if start_has_adapters:
                self._load_start(module, load)
                lora.mark_loaded(module)
        base = adapted_base(module)
        hf_config = copy.deepcopy(base.config) if is_transformers(base) else None
        switch_cache_off(module)
        start_training(module, kept)
        return Built(module, notes, hf_config)

    def _call_target(self, notes: list[str]) -> nn.Module:
        spec = self._model.target or {}
        result = instantiate.build("model", spec)
        if isinstance(result, list | tuple) and result:
            with refusing(f"A layer of model._target_={spec['_target_']} failed"):
                result = LayerList(result)
            notes += result.notes
        if not isinstance(result, nn.Module):
            raise RefusedError(
                f"model._target_={spec['_target_']} returned {type(result).__name__}. "
                "It must return an nn.Module or a list of layers."
            )
        return result

    def _load_start(self, module: nn.Module, load: Load) -> None:
        if self.start is not None:
            load_into(module, self.start, load, str(self._train.init_from))


def _refuse_unusable(module: nn.Module) -> None:
    tensors = named_tensors(module)
    if lazy := [name for name, tensor in tensors.items() if nn.parameter.is_lazy(tensor)]:
        raise RefusedError(
            f"The model has lazy layers with no shape yet: {some(lazy)}. Call it once on an example in its builder."
        )
    if empty := [name for name, tensor in tensors.items() if tensor.is_meta]:
        raise RefusedError(
            f"The model has tensors on the meta device, with no values: {some(empty)}. "
            "Build it in the ordinary way; pipetrain keeps it out of memory itself."
        )
    if packed := [name for name, tensor in tensors.items() if type(tensor).__module__.startswith(_QUANTISERS)]:
        raise RefusedError(
            f"The model's builder quantises {some(packed)}. Build it unquantised, and set model.quantize=nf4."
        )
    if pair := overlapping(tensors):
        raise RefusedError(
            f"{pair[0]} and {pair[1]} are different tensors on the same memory, and would drift apart in training. "
            "To tie them, use one Parameter in both places (a.weight = b.weight); else clone one."
        )


def _widen(module: nn.Module, notes: list[str]) -> None:
    """Cast half-precision parameters to fp32, and with them the buffers of the same dtype."""
    others = {parameter.dtype for parameter in module.parameters() if parameter.is_floating_point()}
    others -= {torch.float32, torch.float64}
    for tensor in named_tensors(module).values():
        if tensor.dtype in others:
            tensor.data = tensor.data.float()
    if others:
        dtypes = " and ".join(sorted(map(str, others)))
        notes.append(f"The model is built with {dtypes} weights, but `amp` and amp.level set their precision.")
