"""From the config to a module in fp32: seed, construct, load starting weights, add adapters and freeze."""

import copy
import random
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from hydra.utils import get_object
from torch import nn

from pipetrain.config import given, instantiate
from pipetrain.config.schema import ModelConfig, TrainConfig
from pipetrain.data.info import DataInfo
from pipetrain.data.model_name import Location
from pipetrain.data.seeding import global_states, globals_kept
from pipetrain.models import lora
from pipetrain.models.freezing import check_freezing, freeze
from pipetrain.models.hf.modules import (
    adapted_base,
    has_adapters,
    is_transformers,
    switch_cache_off,
    unwrapped,
    without_hub_kernels,
)
from pipetrain.models.init_from import load_into
from pipetrain.models.layer_specs import LayerList
from pipetrain.models.module_tensors import named_tensors, overlapping
from pipetrain.models.saved_adapter import NAMED_ADAPTER, START_SETTINGS, SavedAdapter, adapter_at, fit_vocabulary
from pipetrain.models.train_mode import left_in_eval, start_training
from pipetrain.models.weights import INDEX_SUFFIX, WEIGHTS_FILE, Load, Stored, WeightFiles, open_weights
from pipetrain.utils.errors import RefusedError, refusing
from pipetrain.utils.formatting import some

_QUANTISERS = ("bitsandbytes.", "torchao.")


@dataclass
class Built:
    module: nn.Module
    notes: list[str]
    hf_config: Any  # the config to save, for a transformers model with or without adapters
    streams: tuple[Any, ...]  # the states in which it left `random` and NumPy's global generator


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
        self.files = [self.hf.files] if self.hf and self.hf.files else []
        self._start: Mapping[str, Stored] | None = None  # a whole model, with or without adapters
        self._adapter = SavedAdapter(NAMED_ADAPTER, self.hf.adapter) if self.hf and self.hf.adapter else None
        self._adapter_tensors: Mapping[str, Stored] | None = None
        if self._adapter and model.pretrained:
            self._open_adapter(self._adapter)
        if train.init_from:
            self._open_start(Path(train.init_from).expanduser())
        elif stored := model.lora.options.get(START_SETTINGS):
            self._adapter = SavedAdapter("train.init_from", Location("the checkpoint"), stored)
            self._adapter_tensors = None
        if model.lora.rank or self._adapter:
            lora.import_peft()

    def _open_adapter(self, adapter: SavedAdapter) -> None:
        self.files.append(files := adapter.open_files())
        self._adapter, self._adapter_tensors = adapter, files.tensors
        if self.hf:
            self.hf.in_adapter = {unwrapped(key).removeprefix(f"{lora.PEFT_PREFIX}model.") for key in files.tensors}

    def _open_start(self, path: Path) -> None:
        adapter = adapter_at(path)
        if adapter and not any((path / name).is_file() for name in (WEIGHTS_FILE, WEIGHTS_FILE + INDEX_SUFFIX)):
            self._open_adapter(adapter)
            return
        self._start = open_weights("train.init_from", path)
        # In the hub's cache a file is a link to one of another name, away from the other shards.
        place = path.resolve() if path.is_dir() else path.parent.resolve() / path.name
        self.files.append(WeightFiles("train.init_from", str(place), self._start))
        if _is_adapted(self._start):  # an earlier run, whose file has the base too
            self._adapter, self._adapter_tensors = adapter or self._adapter, None

    def __call__(self, load: Load) -> Built:
        notes: list[str] = []
        with globals_kept(), without_hub_kernels():
            torch.manual_seed(self._train.seed)
            random.seed(self._train.seed)
            np.random.seed(self._train.seed % 2**32)
            module = self.hf(load, notes) if self.hf else self._call_target(notes)
            _refuse_unusable(module)
            if given.is_object(self._model.target):
                _read_through(load, module)
            _widen(module, notes)
            freeze(module, self._train.freeze)
            kept = left_in_eval(module)  # before adapters freeze the rest
            module = self._with_start(module, load, notes)
            freeze(module, self._train.freeze)  # now among the adapters too
            streams = global_states()[1:]
        notes += check_freezing(module, self._train.freeze)
        base = adapted_base(module)
        hf_config = copy.deepcopy(base.config) if is_transformers(base) else None
        switch_cache_off(module)
        start_training(module, kept)
        return Built(module, notes, hf_config, streams)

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

    def _with_start(self, module: nn.Module, load: Load, notes: list[str]) -> nn.Module:
        """With its adapters, and the weights that files give it and them."""
        adapter = None if has_adapters(module) else self._adapter
        adapts = bool(adapter or self._model.lora.rank)
        loads_last = adapts and _is_adapted(self._start)
        if not loads_last:
            self._load_start(module, load)
        if adapter:
            fit_vocabulary(module, self._adapter_tensors or self._start or {})
            module = adapter.add_to(module, self._model, notes)
        elif adapts:
            module = lora.add_adapters(module, self._model, self.hf.new_weights if self.hf else ())
        if adapts:
            _refuse_unusable(module)
        if loads_last:
            self._load_start(module, load)
        if self._adapter and self._adapter_tensors is not None:
            self._adapter.load_into(module, self._adapter_tensors, load)
        if loads_last or self._adapter:
            lora.mark_loaded(module)
        return module

    def _load_start(self, module: nn.Module, load: Load) -> None:
        if self._start is not None:
            load_into(module, self._start, load, str(self._train.init_from))


def _is_adapted(tensors: Mapping[str, Stored] | None) -> bool:
    return any(key.startswith(lora.PEFT_PREFIX) for key in tensors or ())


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
    if sparse := [name for name, tensor in tensors.items() if tensor.layout != torch.strided]:
        raise RefusedError(
            f"The model has sparse parameters or buffers, which checkpoints cannot hold: {some(sparse)}. Make them "
            "dense, or register the indices and values, and build the sparse tensor in forward."
        )
    if pair := overlapping(tensors):
        raise RefusedError(
            f"{pair[0]} and {pair[1]} are different tensors on the same memory, and would drift apart in training. "
            "To tie them, use one Parameter in both places (a.weight = b.weight); else clone one."
        )


def _read_through(load: Load, module: nn.Module) -> None:
    """The tensors of a model object are mapped from a file, so a rank touches only those that `load` comes to read."""
    for tensor in named_tensors(module).values():
        if type(tensor.data) is torch.Tensor and tensor.layout == torch.strided:
            read = partial(tensor.detach().clone, memory_format=torch.contiguous_format)
            tensor.data = load(Stored(tuple(tensor.shape), tensor.dtype, read))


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
