"""All the weights of a checkpoint: those that it holds, and those that a LoRA run leaves in its base's files."""

from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from pipetrain.checkpoint.index import DTYPES, dtype_name
from pipetrain.checkpoint.reader import EVALUATION_PREFIX, MODEL_PREFIX, NF4_PREFIX, Checkpoint
from pipetrain.ir.nf4 import Nf4
from pipetrain.ir.program import ParamSpec
from pipetrain.models.hf.pretrained import open_pretrained
from pipetrain.models.saved_adapter import ADAPTER_PICKLE, NAMED_ADAPTER
from pipetrain.models.weights import Stored, WeightFiles, open_files, open_weights
from pipetrain.utils.errors import RefusedError
from pipetrain.utils.phases import phase
from pipetrain.utils.run_folder import digest


@dataclass
class Base:
    """Files that hold frozen weights. It has only JSON values, so that a checkpoint can keep it."""

    setting: str  # that named them
    place: str  # a hub name or an absolute path
    revision: str | None
    digest: str  # of all their tensors
    keys: dict[str, str] = field(default_factory=dict)  # a weight's name -> its key in the files
    converted: dict[str, str] = field(default_factory=dict)  # or its key once transformers has converted them
    conversion: dict[str, Any] = field(default_factory=dict)

    def open(self) -> WeightFiles:
        try:
            if self.setting == NAMED_ADAPTER or Path(self.place).name == ADAPTER_PICKLE:
                tensors = open_files(self.setting, [Path(self.place)], allow_pickle=True)
                return WeightFiles(self.setting, self.place, tensors)
            if self.setting == "train.init_from":
                return WeightFiles(self.setting, self.place, open_weights(self.setting, Path(self.place)))
            if files := open_pretrained(self.setting, self.place, revision=self.revision):
                return files
            problem = "it has no weights"
        except RefusedError as error:
            problem = str(error)
        raise RefusedError(
            f"The checkpoint's frozen weights are in {self.place}, which cannot be read. Put them back, "
            f"or link their new place there. {problem}"
        )

    def weights(self, files: WeightFiles) -> dict[str, Stored]:
        """`files` must have their digest."""
        if files.digest != self.digest:
            raise RefusedError(
                f"{self.setting}: the checkpoint's adapters were trained on another base than {files.place} now holds. "
                f"That base was in {self.place}. Put it back or name a copy of it, or start afresh in another folder."
            )
        found = {name: files.tensors[key] for name, key in self.keys.items()}
        if self.converted:
            from pipetrain.models.hf.tensor_conversion import outline_from, own_names

            tensors = own_names(outline_from(self.conversion), files.tensors)
            found |= {name: tensors[key] for name, key in self.converted.items()}
        return {name: replace(stored, base=files.place) for name, stored in found.items()}


def bases_of(checkpoint: Checkpoint) -> list[Base]:
    return [Base(**values) for values in checkpoint.state.get("bases", ())]


def describe_frozen(specs: Mapping[str, ParamSpec], in_bases: Container[str]) -> dict[str, Any]:
    """How the run holds each weight that has no plain values in the checkpoint."""
    return {
        spec.whole_name(name): {"shape": spec.shape, "dtype": dtype_name(spec.dtype), "nf4": spec.nf4}
        for name, spec in specs.items()
        if spec.nf4 or spec.whole_name(name) in in_bases
    }


def read_bases(bases: Iterable[Base], progress: Callable[[], None]) -> dict[str, Stored]:
    """In one process, from where the records say that they are."""
    weights: dict[str, Stored] = {}
    for base in bases:
        files = base.open()
        checksums = []
        with phase("checking the base's tensors", len(files.tensors)) as checking:
            for key, stored in files.tensors.items():
                progress()
                checksums.append((key, stored.checksum()))
                checking.advance()
        files.digest = digest_of(checksums)
        weights |= base.weights(files)
    return weights


def digest_of(checksums: Iterable[Iterable[str]]) -> str:
    return digest(sorted(map(tuple, checksums)))


def own_weights(checkpoint: Checkpoint) -> dict[str, Stored]:
    """Those that training goes on from."""
    weights = _under(checkpoint, MODEL_PREFIX)
    for name, packed in _under(checkpoint, NF4_PREFIX).items():
        form = checkpoint.state["frozen"][name]
        weights[name] = Stored.packed(tuple(form["shape"]), torch.float32, Nf4(*form["nf4"]), packed.read)
    return weights


def trained_model(
    checkpoint: Checkpoint, bases: Mapping[str, Stored], device: torch.device, progress: Callable[[], None]
) -> dict[str, Stored]:
    """The parameters and buffers as the trained model uses them. `device` is the one to quantise on."""
    weights = {**own_weights(checkpoint), **_under(checkpoint, EVALUATION_PREFIX)}
    for name, form in checkpoint.state.get("frozen", {}).items():
        stored = weights.get(name) or bases[name]
        weights[name] = stored.as_held(DTYPES[form["dtype"]], form["nf4"] and Nf4(*form["nf4"]), device)

    def read(stored: Stored) -> torch.Tensor:
        progress()
        return stored.read().cpu()

    return {name: replace(stored, read=partial(read, stored)) for name, stored in weights.items()}


def _under(checkpoint: Checkpoint, prefix: str) -> dict[str, Stored]:
    return {
        key.removeprefix(prefix): Stored(stored.shape, stored.dtype, partial(checkpoint.read, key))
        for key, stored in checkpoint.tensors.items()
        if key.startswith(prefix)
    }
