"""A model whose weights are made only where, and when, they are wanted."""

import math
import os
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from pipetrain.config.schema import ModelConfig, TrainConfig
from pipetrain.data.info import DataInfo
from pipetrain.models.builder import Builder, Built
from pipetrain.models.deferred_init.recorder import CannotDefer, InitRecorder
from pipetrain.models.deferred_init.tape import View, evaluate, stored_source
from pipetrain.models.hf.modules import loaded_parts, text_limits
from pipetrain.models.module_tensors import named_tensors
from pipetrain.models.weights import Stored, WeightFiles
from pipetrain.utils.errors import RefusedError

NOTABLE_BYTES = 1 << 24


@dataclass
class Model:
    """`module` has the right shapes, dtypes, tying and plain attributes. Take values only from `values`.

    A deferred parameter or buffer of `module` is one NaN expanded to its shape, so its strides mean nothing.
    """

    module: nn.Module
    notes: list[str]
    vocab_size: int | None
    max_length: int | None
    hf_config: Any  # the config to save, for a transformers model with or without adapters
    sources: dict[str, View | Tensor]
    files: list[WeightFiles]  # of model.name and train.init_from
    new_weights: list[str] = field(default_factory=list)  # those that the pretrained files do not supply
    streams: Any = None  # the states in which the builder left `random` and NumPy's global generator
    frozen: dict[str, "Model"] = field(default_factory=dict)  # the objective's, without the tensors that they share
    is_copy: bool = False  # for one of those: whether it is the model as it starts
    saved: Any = None  # its `SavedModel`, once the first checkpoint has needed it

    @property
    def pretrained(self) -> tuple[str, ...]:
        """The hub names or folders of the transformers models inside, whoever built them. A bare config has none."""
        return tuple(dict.fromkeys(str(part.name_or_path) for _, part in loaded_parts(self.module)))

    @property
    def built_config(self) -> dict[str, Any]:
        return self.hf_config.to_dict() if self.hf_config else {}

    @cached_property
    def values(self) -> dict[str, Stored]:
        """The starting parameters and buffers. One that is merely a file's is read from there, in its stored dtype."""
        own = {
            name: (stored_source(source) if isinstance(source, View) else None)
            or Stored(tuple(source.shape), source.dtype, partial(_value, source))
            for name, source in self.sources.items()
        }
        return own | self.frozen_values

    @cached_property
    def frozen_values(self) -> dict[str, Stored]:
        """Those of the objective's frozen models, which no checkpoint or export holds."""
        return {f"{prefix}.{name}": at for prefix, model in self.frozen.items() for name, at in model.values.items()}


def build_model(model: ModelConfig, train: TrainConfig, info: DataInfo) -> Model:
    builder = Builder(model, train, info)
    outcome = _defer(builder)
    if isinstance(outcome, str):
        built, views = _build_now(builder), dict[str, View]()
        built.notes.append(
            f"The model is built whole on every rank, because {outcome}. "
            "To save memory, build it plainly and give its weights with train.init_from, or use model=hf."
        )
    else:
        built, views = outcome
    sources = {name: views.get(name) or tensor.detach() for name, tensor in named_tensors(built.module).items()}
    limits, new = text_limits(built.module), builder.hf.new_weights if builder.hf else []
    return Model(built.module, built.notes, *limits, built.hf_config, sources, builder.files, new, built.streams)


def build_whole(model: ModelConfig, train: TrainConfig, info: DataInfo) -> nn.Module:
    """An ordinary module with the same starting weights, made without recording or replay."""
    return _build_now(Builder(model, train, info)).module


def _build_now(builder: Builder) -> Built:
    return builder(lambda stored: stored.read())


def _defer(builder: Builder) -> tuple[Built, dict[str, View]] | str:
    """The model without its weights and how to replay each, or the reason why it has to be built whole."""
    recorder = InitRecorder()
    outcome: tuple[Built, dict[str, View]] | str
    try:
        outcome = _record(builder, recorder)
    except CannotDefer as reason:
        outcome = str(reason)
    except RefusedError as error:
        # A fault of the builder's own will show again in a plain build, if there is room for one.
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if builder.hf or not error.__cause__ or sum(block.nbytes for block in recorder.pending.values()) > memory / 4:
            raise
        outcome = f"deferring it failed with {type(error.__cause__).__name__}: {error.__cause__}"
    in_use = recorder.finish()
    if recorder.written_unseen:
        return "its builder writes weights from another thread or from native code"
    if not isinstance(outcome, str):
        # A view that the model has stored must still be seen to share its weight's memory, or it would go stale unseen.
        for name, tensor in named_tensors(outcome[0].module).items():
            if (view := outcome[1].get(name)) and view.block in in_use:
                tensor.data = view.on(in_use[view.block])
    return outcome


def _record(builder: Builder, recorder: InitRecorder) -> tuple[Built, dict[str, View]]:
    with recorder.recording():
        built = builder(recorder.lazy)
    parameters = list(built.module.parameters())
    for parameter in parameters:
        recorder.count_outside(parameter)
    if builder.hf is None and recorder.outside_bytes > sum(parameter.nbytes for parameter in parameters) / 2:
        raise CannotDefer("its builder loads its own weights, or reads their values")
    if recorder.outside_bytes > NOTABLE_BYTES:
        built.notes.append(
            f"Every rank holds {recorder.outside_bytes >> 20} MB that the model's builder loaded or read."
        )
    tensors = named_tensors(built.module)
    views = {name: view for name, tensor in tensors.items() if (view := recorder.view(tensor))}
    for name, view in views.items():
        # The tensor itself stays, as other objects may refer to it. NaN makes any use of its values plain to see.
        filler = math.nan if view.dtype.is_floating_point else 0
        tensors[name].data = torch.full((), filler, dtype=view.dtype).expand(view.shape)
    return built, views


def _value(source: View | Tensor) -> Tensor:
    if isinstance(source, Tensor):
        return source.to("cpu", copy=True, memory_format=torch.contiguous_format)
    tensor = evaluate(source)
    is_whole = tensor.nbytes == source.block.nbytes and tensor.is_contiguous()
    return tensor if is_whole else tensor.clone(memory_format=torch.contiguous_format)
