"""What a saved model consists of, in a form that a checkpoint can keep."""

import dataclasses
import json
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch

from pipetrain.data.model_name import ADAPTER_CONFIG, BASE
from pipetrain.models.export.adapters import Adapters
from pipetrain.models.export.files import CONFIG, GENERATION_FILE, pack, read_files, unpack, write_files
from pipetrain.models.export.parts import Part, parts_of
from pipetrain.models.export.structure import ModelState, Structure
from pipetrain.models.export.weight_file import WeightFile
from pipetrain.models.hf.modules import adapted_base, has_adapters
from pipetrain.models.model import Model
from pipetrain.models.weights import WEIGHTS_FILE, Stored
from pipetrain.utils.run_folder import notice


@dataclass
class SavedModel:
    """All but the values of the parameters and buffers. `model/` and `pipetrain export` are both written from it."""

    weights: WeightFile
    structure: Structure
    files: dict[str, str] = field(default_factory=dict)  # configs and tokenizer by their paths, packed
    adapters: Adapters | None = None
    extra_state: str | None = None  # the tensors of `get_extra_state`, as a packed safetensors file
    parts: dict[str, Part] = field(default_factory=dict)

    @classmethod
    def of(
        cls, model: Model, add_files: Callable[[Path], object] | None = None, ends: Sequence[int] = ()
    ) -> "SavedModel":
        """`add_files` puts a tokenizer into a folder. `ends` are the tokens that the model is trained to end with."""
        module, state = model.module, ModelState(model.module)
        saved = cls(WeightFile.of(module, state.state, state.names), Structure.of(state))
        saved.extra_state = pack(safetensors.torch.save(state.extra)) if state.extra else None
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            if add_files:
                add_files(folder)
            configs, changes = ({}, set[str]()) if model.hf_config is None else _write_configs(model, folder, ends)
            if has_adapters(module):
                try:
                    saved.adapters = Adapters.of(module, state.names, folder, changes)
                except ValueError as error:
                    notice(f"The adapter is saved only in {WEIGHTS_FILE}, because {error}.")
                    for path in (*folder.rglob(CONFIG), *folder.rglob(ADAPTER_CONFIG)):
                        path.unlink()  # they would promise files that are not written
            files = read_files(folder)
        saved.files = {name: pack(contents) for name, contents in files.items()}
        saved.parts = parts_of(state, files, configs)
        return saved

    @classmethod
    def from_json(cls, values: Mapping[str, Any], state: Mapping[str, str] = {}) -> "SavedModel":
        """`state` stands in for a structure that was not recorded."""
        weights = WeightFile(**values["weights"])
        adapters = values["adapters"] and Adapters.from_json(values["adapters"])
        extra = {key: key for key in weights.names.values() if key.endswith("_extra_state")}
        recorded = values.get("structure")
        structure = Structure.from_json(recorded) if recorded else Structure.unknown({**state, **extra})
        parts = {path: Part(WeightFile(**at["weights"]), at["files"]) for path, at in values.get("parts", {}).items()}
        names = [*values["files"], *(name for part in parts.values() for name in part.files)]
        for path in map(Path, [*names, *(adapters.names if adapters else ())]):
            if path.is_absolute() or ".." in path.parts:
                raise ValueError(f"the file {path} is outside the model's folder")
        return cls(weights, structure, values["files"], adapters, values["extra_state"], parts)

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def extra_tensors(self) -> dict[str, Stored]:
        extra = safetensors.torch.load(unpack(self.extra_state)) if self.extra_state else {}
        return {key: Stored(tuple(each.shape), each.dtype, each.clone) for key, each in extra.items()}


def _write_configs(model: Model, folder: Path, ends: Sequence[int]) -> tuple[dict[str, bytes], set[str]]:
    """Returns the configs of the model without adapters, and the settings in which it differs from the named one.

    With such settings, adapters need a base of their own.
    """
    from pipetrain.models.hf import saved_files

    base = adapted_base(model.module)
    saved_files.copy_processor(base, folder)
    with tempfile.TemporaryDirectory() as temporary:
        changes = saved_files.write_configs(base, model.hf_config, Path(temporary), folder, ends)
        configs = files = {path.name: path.read_bytes() for path in Path(temporary).iterdir() if path.is_file()}
    if has_adapters(model.module) and changes:
        # transformers then takes the base from inside the folder, wherever that is moved.
        config = json.loads(configs[CONFIG]) | {"transformers_weights": f"{BASE}/{WEIGHTS_FILE}"}
        files = configs | {f"{BASE}/{name}": contents for name, contents in configs.items()}
        files[CONFIG] = json.dumps(config, indent=2).encode()
    elif has_adapters(model.module):  # a config would make transformers take the folder for a whole model
        files = {name: contents for name, contents in configs.items() if name == GENERATION_FILE}
    write_files(folder, files)
    saved_files.keep_tokenizer_class(folder)
    return configs, changes
