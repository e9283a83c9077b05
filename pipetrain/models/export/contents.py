"""The files of one export: choosing them by the `export` settings, and writing them one tensor at a time."""

import json
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import torch

from pipetrain.config.schema import ExportConfig
from pipetrain.data.model_name import ADAPTER_CONFIG, BASE
from pipetrain.models.export.adapters import Adapters
from pipetrain.models.export.files import CONFIG, GENERATION_FILE, as_json, unpack, with_setting, write_files
from pipetrain.models.export.merging import with_merged
from pipetrain.models.export.saved_model import SavedModel
from pipetrain.models.export.structure import module_path
from pipetrain.models.export.weight_file import Tensors, WeightFile, within
from pipetrain.models.precision import HALF_TYPES
from pipetrain.models.weights import INDEX_SUFFIX, WEIGHTS_FILE, Stored, write_safetensors
from pipetrain.utils.errors import RefusedError
from pipetrain.utils.phases import phase

_BASE_INDEX = f"{BASE}.safetensors{INDEX_SUFFIX}"
_HEADER_BYTES = 96  # at most, besides names and shapes: for a file, and for each of its tensors


@dataclass
class Contents:
    """By their paths in the folder. No weight is read before `write`."""

    files: dict[str, bytes] = field(default_factory=dict)
    weights: dict[str, tuple[dict[str, Stored], dict[str, str]]] = field(default_factory=dict)  # with their metadata

    def paths(self) -> list[str]:
        """Those by which a model is found come last, so that a folder which has them is whole."""
        return sorted(
            [*self.files, *self.weights], key=lambda path: (path.endswith(INDEX_SUFFIX), path in self.weights)
        )

    def size(self) -> int:
        return sum(_size(stored) for tensors, _ in self.weights.values() for stored in tensors.values())

    def write(self, folder: Path) -> None:
        def read(stored: Stored) -> torch.Tensor:
            exporting.advance()
            return stored.read()

        write_files(folder, self.files)
        with phase("exporting tensors", sum(len(tensors) for tensors, _ in self.weights.values())) as exporting:
            for path, (tensors, metadata) in self.weights.items():
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                counted = {key: replace(stored, read=partial(read, stored)) for key, stored in tensors.items()}
                write_safetensors(folder / path, counted, metadata)


class Export:
    def __init__(self, saved: SavedModel, tensors: Tensors, settings: ExportConfig, step: int) -> None:
        self._saved, self._settings, self._step = saved, settings, step
        self._tensors = with_merged({**tensors, **saved.extra_tensors()}, saved.structure.updates)
        self._weights, self._configs = _chosen(saved, settings)

    def file(self, name: str) -> Contents:
        """Only the weights."""
        return Contents({}, {name: self._stored(self._weights)})

    def folder(self, final: Path) -> Contents:
        """`final` is where the folder will be."""
        saved, settings = self._saved, self._settings
        adapters = None if settings.merge_lora or settings.module else saved.adapters
        is_whole = self._weights is saved.weights
        files = saved.files
        if not is_whole:  # a config would make transformers take the folder for the whole model
            left_out = (CONFIG,) if adapters else (CONFIG, GENERATION_FILE, ADAPTER_CONFIG)
            files = {
                at: each for at, each in files.items() if Path(at).name not in left_out and Path(at).parts[0] != BASE
            }
        contents = Contents({name: unpack(packed) for name, packed in (files | self._configs).items()})
        if adapters:
            self._add_adapters(contents, adapters, final, is_whole)
        if is_whole or not adapters:
            self._add_shards(contents, "", self._weights)
        dtype = str(HALF_TYPES.get(settings.dtype, torch.float32)).removeprefix("torch.")
        for name in contents.files.keys() & {CONFIG, f"{BASE}/{CONFIG}"}:
            contents.files[name] = with_setting(contents.files[name], "dtype", dtype)
        return contents

    def _add_adapters(self, contents: Contents, adapters: Adapters, final: Path, with_base: bool) -> None:
        left_out = () if with_base else set(self._saved.structure.frozen or ())
        for path, file in adapters.weight_files(self._tensors, left_out).items():
            contents.weights[path] = self._stored(file)  # peft reads no shards
        if not (adapters.base and with_base):
            return
        contents.files |= adapters.configs_for(final, contents.files)
        if index := self._add_shards(contents, f"{BASE}/", adapters.base):
            # transformers looks for an index's shards in the folder that it was given.
            shards = {key: f"{BASE}/{name}" for key, name in index["weight_map"].items()}
            contents.files[_BASE_INDEX] = as_json(index | {"weight_map": shards})
            contents.files[CONFIG] = with_setting(contents.files[CONFIG], "transformers_weights", _BASE_INDEX)

    def _add_shards(self, contents: Contents, place: str, file: WeightFile) -> dict[str, dict[str, object]] | None:
        """As `save_pretrained` names them. Returns their index, unless one file holds all."""
        tensors, metadata = self._stored(file)
        shards = _shards(tensors, (self._settings.shard_gb or math.inf) * 1e9 - len(json.dumps(metadata)))
        if len(shards) == 1:
            contents.weights[place + WEIGHTS_FILE] = tensors, metadata
            return None
        named = {f"model-{number:05}-of-{len(shards):05}.safetensors": at for number, at in enumerate(shards, 1)}
        contents.weights |= {place + name: (shard, metadata) for name, shard in named.items()}
        index: dict[str, dict[str, object]] = {
            "metadata": {"total_size": sum(map(_size, tensors.values())), "step": self._step},
            "weight_map": {key: name for name, shard in named.items() for key in shard},
        }
        contents.files[place + WEIGHTS_FILE + INDEX_SUFFIX] = as_json(index)
        return index

    def _stored(self, file: WeightFile) -> tuple[dict[str, Stored], dict[str, str]]:
        half = HALF_TYPES.get(self._settings.dtype)
        unrounded = set(self._saved.structure.unrounded.get(self._settings.dtype, ()))
        tensors = {}
        for names, part in file.parts(self._tensors):
            for key, stored in part.items():
                if half and stored.dtype.is_floating_point and unrounded.isdisjoint(names):
                    stored = Stored(stored.shape, half, partial(_rounded, key, stored, half))
                tensors[key] = stored
        return tensors, {**file.tied, "step": str(self._step)}


def _chosen(saved: SavedModel, settings: ExportConfig) -> tuple[WeightFile, dict[str, str]]:
    """The weights, and their configs if they are another transformers model than the run's."""
    structure, path = saved.structure, module_path(settings)
    state = structure.select(settings)
    if state == structure.state and not settings.merge_lora:
        return saved.weights, {}
    if path in saved.parts and state == within(structure.merged or structure.state, path):
        return saved.parts[path].weights, saved.parts[path].files
    return WeightFile.of_state(state), {}


def _shards(tensors: Mapping[str, Stored], limit: float) -> Collection[dict[str, Stored]]:
    """A tensor above the limit has a shard to itself."""
    shards: list[dict[str, Stored]] = [{}]
    filled = _HEADER_BYTES
    for key, stored in tensors.items():
        size = _size(stored) + len(json.dumps([key, stored.shape])) + _HEADER_BYTES
        if shards[-1] and filled + size > limit:
            shards.append({})
            filled = _HEADER_BYTES
        shards[-1][key] = stored
        filled += size
    return shards


def _size(stored: Stored) -> int:
    return math.prod(stored.shape) * stored.dtype.itemsize


def _rounded(key: str, stored: Stored, half: torch.dtype) -> torch.Tensor:
    tensor = stored.read()
    rounded = tensor.to(half)
    may_overflow = rounded.numel() and not all(bound.isfinite() for bound in rounded.aminmax())
    if may_overflow and (lost := tensor[rounded.isinf() & tensor.isfinite()]).numel():
        raise RefusedError(
            f"export.dtype: {key} holds {lost[0]:g}, which is beyond the range of {half}. Nothing was written. The "
            f"checkpoint is whole: export it with export.dtype={'bf16' if half == torch.float16 else 'fp32'}."
        )
    return rounded
