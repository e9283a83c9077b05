"""Saving a peft model to open as it was trained: its adapters, and all in which its base is not the named one."""

import copy
import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from pipetrain.data.model_name import ADAPTER_CONFIG, BASE
from pipetrain.models.export.files import as_json
from pipetrain.models.export.structure import PEFT_WRAPPER
from pipetrain.models.export.weight_file import Tensors, WeightFile, within
from pipetrain.models.hf.modules import adapted_base, is_peft, loaded_parts, locate, location_of, unwrapped
from pipetrain.models.hf.pretrained import open_pretrained
from pipetrain.models.lora import import_peft
from pipetrain.models.saved_adapter import ADAPTER_FILE
from pipetrain.models.weights import Stored
from pipetrain.utils.errors import RefusedError
from pipetrain.utils.formatting import some
from pipetrain.utils.run_folder import notice

_WITH_ADDED_TOKENS = {"vocab_size", "pad_token_id", "id2label", "label2id"}  # which a caller can pass on opening


@dataclass
class Adapters:
    names: dict[str, dict[str, str]]  # by each adapter's folder: the key in its file -> the tensor's name
    base_names: dict[str, str]  # the same for the base's tensors that are in use, should they have to be added
    pretrained: list[tuple[str, WeightFile]]  # where parts of the base were loaded from, and their names there
    base: WeightFile | None = None  # a base to be written beside the adapters, as no named one has its settings
    names_own_base: bool = False  # whether the adapters' configs name that one
    revision: str | None = None  # of the named one

    @classmethod
    def of(cls, module: Any, names: Mapping[int, str], folder: Path, changes: set[str]) -> "Adapters":
        """Writes the adapters' configs to `folder`. `names` has each tensor's name by its id.

        `changes` are the settings in which the base differs from the named one.
        """
        base, state = adapted_base(module), module.state_dict(keep_vars=True)
        own, replaced = _base_state(base, module.peft_config, names)
        adapters: dict[str, dict[str, str]] = {}
        for adapter, settings in module.peft_config.items():
            place = "." if adapter == "default" else adapter
            prefix = "" if is_peft(module) else PEFT_WRAPPER
            chosen = _adapter_state(module, state, adapter)
            if computed := [key for key, tensor in chosen.items() if id(tensor) not in names]:
                raise ValueError(f"{computed[0]} is computed, and only peft can save it")
            adapters[place] = {prefix + key: names[id(tensor)] for key, tensor in chosen.items()}
            _write_config(settings, base, folder / place)
        # Keys as peft will look them up: on a PeftModel, or without the prefix on a model that holds the adapters.
        start = (
            next(name + "." for name, at in module.named_modules() if at is base) if is_peft(module) else PEFT_WRAPPER
        )
        in_use = {start + key: names[id(tensor)] for key, tensor in own.items() if key not in replaced}
        plain = {unwrapped(key): tensor for key, tensor in own.items()}
        pretrained = [
            (locate(part.name_or_path), WeightFile.of(part, within(plain, unwrapped(path)), names))
            for path, part in loaded_parts(base)
        ]
        revision = location_of(base).revision
        if not changes:
            return cls(adapters, in_use, pretrained, revision=revision)
        # peft resizes a base itself, and needs the original's name to tell that it must save the embeddings again.
        is_resized = "vocab_size" in changes and changes <= _WITH_ADDED_TOKENS
        return cls(adapters, in_use, pretrained, WeightFile.of(base, plain, names), not is_resized, revision)

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> "Adapters":
        pretrained = [(name, WeightFile(**file)) for name, file in values["pretrained"]]
        base = values["base"] and WeightFile(**values["base"])
        names = values["names"], values["base_names"]
        return cls(*names, pretrained, base, values["names_own_base"], values.get("revision"))

    def weight_files(self, tensors: Tensors, left_out: Collection[str]) -> dict[str, WeightFile]:
        """By their paths. They hold none of the base's tensors that are `left_out`."""
        same = {name for source, file in self.pretrained for name in _unchanged(source, self.revision, file, tensors)}
        changed = {key: name for key, name in self.base_names.items() if name not in same}
        lacking = [unwrapped(key).removeprefix(PEFT_WRAPPER) for key, name in changed.items() if name in left_out]
        if lacking:
            notice(f"The adapter needs frozen weights that no named base has, and that are left out: {some(lacking)}.")
        elif self.base and left_out:
            notice("The base is left out, though the run's has other settings than the named one, such as its classes.")
        changed = {key: name for key, name in changed.items() if name not in left_out}
        return {str(Path(place, ADAPTER_FILE)): WeightFile(changed | names) for place, names in self.names.items()}

    def configs_for(self, folder: Path, files: Mapping[str, bytes]) -> dict[str, bytes]:
        """Those of `files` that change if the base is written to `folder` too."""
        own_base = {"base_model_name_or_path": str(folder.resolve() / BASE), "revision": None}
        paths = [str(Path(place, ADAPTER_CONFIG)) for place in self.names if self.names_own_base]
        return {path: as_json(json.loads(files[path]) | own_base) for path in paths}


def _base_state(base: nn.Module, adapters: Any, names: Mapping[int, str]) -> tuple[dict[str, Tensor], set[str]]:
    """The base's own tensors, and the keys of those that every adapter replaces with a trained copy."""
    state = base.state_dict(keep_vars=True)
    own = {key: value for key, value in state.items() if id(value) in names and not {*key.split(".")} & {*adapters}}
    replaced = {
        key
        for key in own
        if "original_module." in key
        and all(key.replace("original_module.", f"modules_to_save.{each}.", 1) in state for each in adapters)
    }
    return own, replaced


def _adapter_state(module: Any, state: dict[str, Tensor], adapter: str) -> dict[str, Tensor]:
    if module.peft_config[adapter].is_prompt_learning:
        # peft would compute the prompt from the module, whose values are not the trained ones.
        encoder = module.prompt_encoder[adapter]
        if [name for name, _ in encoder.named_parameters()] != ["embedding.weight"]:
            raise ValueError(f"the prompt of a {type(encoder).__name__} is computed, and only peft can save it")
        return {"prompt_embeddings": encoder.embedding.weight}
    # Embeddings are added where they differ from the named base's, like any other tensor.
    chosen = import_peft().get_peft_model_state_dict(module, state, adapter, save_embedding_layers=False)
    # transformers' from_pretrained misses DoRA's magnitudes under peft's key, and would leave them untrained.
    return chosen | {f"{key}.weight": tensor for key, tensor in chosen.items() if key.endswith("magnitude_vector")}


def _write_config(settings: Any, base: Any, folder: Path) -> None:
    settings = copy.deepcopy(settings)
    settings.inference_mode = True
    name, revision = location_of(base)
    settings.base_model_name_or_path, settings.revision = name or None, revision or settings.revision
    for key, value in vars(settings).items():
        if isinstance(value, set):  # so that the file is the same every time
            setattr(settings, key, sorted(value))
    classes = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
    settings.save_pretrained(folder, auto_mapping_dict=None if settings.task_type else classes)


def _quantises_alike(theirs: Stored, ours: Stored) -> bool:
    """A weight that was dequantised and is quantised again keeps its codes, while its scales are rounded once more."""
    assert ours.nf4
    form, packed = ours.nf4[0], ours.nf4[1]().cpu()
    expected, codes = theirs.in_nf4(form, packed.device), form.sections(ours.shape)[0]
    first, second = (Stored.packed(ours.shape, torch.float32, form, each.clone).read() for each in (expected, packed))
    return torch.equal(expected[codes], packed[codes]) and bool((first - second).norm() <= 1e-2 * first.norm())


def _unchanged(source: str, revision: str | None, file: WeightFile, tensors: Tensors) -> set[str]:
    """The names of the tensors that loading `source` gives, value for value."""
    known = {name for name, each in tensors.items() if each.base == source}  # though they may be held in fewer bits
    try:
        files = open_pretrained(source, source, download=False, revision=revision)
    except RefusedError:
        files = None
    if files is None and not known:
        notice(f"The weights of {source} are not here to compare with, so they all count as changed.")
    if files is None:
        return known
    stored = files.tensors
    # A model with a head loads the files of one without, and the other way round.
    shorter = {key.partition(".")[2]: each for key, each in stored.items()}

    def is_same(key: str, ours: Stored) -> bool:
        value = ours.read()
        theirs = stored.get(key) or stored.get(key.partition(".")[2]) or shorter.get(key)
        if theirs is None or theirs.shape != ours.shape:
            return False
        return _quantises_alike(theirs, ours) if ours.nf4 else torch.equal(theirs.read().to(ours.dtype), value)

    same, differing = set(known), set[str]()
    for names, part in (each for each in file.parts(tensors) if not known.issuperset(each[0])):
        results = [is_same(key, each) for key, each in part.items()]  # all are read, or a group would stay in memory
        (same if all(results) else differing).update(names)
    return same - differing
