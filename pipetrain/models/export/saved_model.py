"""What a saved model consists of, in a form that a checkpoint can keep, and writing it from the trained tensors."""

import base64
import dataclasses
import json
import tempfile
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from pipetrain.data.model_name import ADAPTER_CONFIG, BASE
from pipetrain.models.export.adapters import Adapters
from pipetrain.models.export.weight_file import Tensors, WeightFile
from pipetrain.models.hf.modules import adapted_base, has_adapters
from pipetrain.models.model import Model
from pipetrain.models.module_tensors import named_tensors, state_keys
from pipetrain.models.weights import WEIGHTS_FILE, Stored
from pipetrain.utils.run_folder import notice


@dataclass
class SavedModel:
    """All but the values of the parameters and buffers. `model/` and `pipetrain export` are both written from it."""

    weights: WeightFile
    files: dict[str, str] = field(default_factory=dict)  # configs and tokenizer by their paths, packed
    adapters: Adapters | None = None
    extra_state: str | None = None  # the tensors of `get_extra_state`, as a packed safetensors file

    @classmethod
    def of(
        cls, model: Model, add_files: Callable[[Path], object] | None = None, ends: Sequence[int] = ()
    ) -> "SavedModel":
        """`add_files` puts a tokenizer into a folder. `ends` are the tokens that the model is trained to end with."""
        module, tensors = model.module, named_tensors(model.module)
        state = {key: tensors[name] for name, keys in state_keys(module).items() for key in keys}
        extra = {
            key: value.detach().clone().contiguous()
            for key, value in module.state_dict(keep_vars=True).items()
            if key.endswith("_extra_state") and isinstance(value, Tensor) and key not in state
        }
        names = {id(tensor): name for name, tensor in (tensors | extra).items()}
        saved = cls(WeightFile.of(module, state | extra, names))
        saved.extra_state = pack(safetensors.torch.save(extra)) if extra else None
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            if add_files:
                add_files(folder)
            changes = set() if model.hf_config is None else _write_configs(model, folder, ends)
            if has_adapters(module):
                try:
                    saved.adapters = Adapters.of(module, names, folder, changes)
                except ValueError as error:
                    notice(f"The adapter is saved only in {WEIGHTS_FILE}, because {error}.")
                    for path in (*folder.rglob("config.json"), *folder.rglob(ADAPTER_CONFIG)):
                        path.unlink()  # they would promise files that are not written
            paths = sorted(path for path in folder.rglob("*") if path.is_file())
            saved.files = {str(path.relative_to(folder)): pack(path.read_bytes()) for path in paths}
        return saved

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> "SavedModel":
        adapters = values["adapters"] and Adapters.from_json(values["adapters"])
        saved = cls(WeightFile(**values["weights"]), values["files"], adapters, values["extra_state"])
        for path in map(Path, saved.paths()):
            if path.is_absolute() or ".." in path.parts:
                raise ValueError(f"the file {path} is outside the model's folder")
        return saved

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def paths(self) -> list[str]:
        adapters = self.adapters.files() if self.adapters else ()
        return [str(Path(path)) for path in (WEIGHTS_FILE, *self.files, *adapters)]

    def write_weights(self, path: Path, tensors: Tensors) -> int:
        """Returns the number of tensors written."""
        extra = safetensors.torch.load(unpack(self.extra_state)) if self.extra_state else {}
        stored = {key: Stored(tuple(each.shape), each.dtype, each.clone) for key, each in extra.items()}
        return self.weights.write(path, {**tensors, **stored})

    def write(self, folder: Path, final: Path, tensors: Tensors) -> int:
        """Write all to the empty `folder`, whose files will be moved to `final`."""
        for name, packed in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(unpack(packed))
        if self.adapters:
            self.adapters.write(folder, final, tensors)
        return self.write_weights(folder / WEIGHTS_FILE, tensors)


def pack(contents: bytes) -> str:
    return base64.b64encode(zlib.compress(contents)).decode()


def unpack(packed: str) -> bytes:
    return zlib.decompress(base64.b64decode(packed))


def _write_configs(model: Model, folder: Path, ends: Sequence[int]) -> set[str]:
    """Returns the settings in which the model differs from the named one. Adapters then need a base of their own."""
    from pipetrain.models.hf import saved_files

    base = adapted_base(model.module)
    saved_files.copy_processor(base, folder)
    with tempfile.TemporaryDirectory() as temporary:
        changes = saved_files.write_configs(base, model.hf_config, Path(temporary), folder, ends)
        files = {path.name: path.read_bytes() for path in Path(temporary).iterdir() if path.is_file()}
    if has_adapters(model.module) and changes:
        # transformers then takes the base from inside the folder, wherever that is moved.
        config = json.loads(files["config.json"]) | {"transformers_weights": f"{BASE}/{WEIGHTS_FILE}"}
        files |= {f"{BASE}/{name}": contents for name, contents in files.items()}
        files["config.json"] = json.dumps(config, indent=2).encode()
        (folder / BASE).mkdir()
    elif has_adapters(model.module):  # a config would make transformers take the folder for a whole model
        files = {name: contents for name, contents in files.items() if name == saved_files.GENERATION_FILE}
    for name, contents in files.items():
        (folder / name).write_bytes(contents)
    saved_files.keep_tokenizer_class(folder)
    return changes
