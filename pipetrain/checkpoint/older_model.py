"""The structure of a model whose checkpoint does not record it, found by building the model again without weights."""

import json
from typing import Any

import torch

from pipetrain.checkpoint.reader import Checkpoint
from pipetrain.checkpoint.saved_model import SAVED_MODEL
from pipetrain.data.model_name import ADAPTER_CONFIG, Location
from pipetrain.models import lora
from pipetrain.models.export.files import CONFIG, GENERATION_FILE, pack, unpack
from pipetrain.models.export.parts import parts_of
from pipetrain.models.export.saved_model import SavedModel
from pipetrain.models.export.structure import ModelState, Structure
from pipetrain.models.hf.modules import without_hub_kernels
from pipetrain.models.hf.pretrained import base_file
from pipetrain.models.module_tensors import named_tensors
from pipetrain.utils.run_folder import notice


def add_structure(saved: SavedModel, checkpoint: Checkpoint) -> None:
    """Only transformers' and peft's own classes are built, so this works for `model=hf`, and runs nobody's code."""
    files = {name: unpack(packed) for name, packed in saved.files.items()}
    if checkpoint.index.settings.get("model.kind") != "hf" or not files.keys() & {CONFIG, ADAPTER_CONFIG}:
        return
    try:
        files = files if CONFIG in files else _named_configs(json.loads(files[ADAPTER_CONFIG]), checkpoint) | files
        with torch.device("meta"), torch.random.fork_rng(devices=[]), without_hub_kernels():
            state = ModelState(_outline(files, checkpoint.index.settings["model.task"]))
        shapes = {name: tuple(tensor.shape) for name, tensor in named_tensors(state.module).items()}
        if shapes != checkpoint.model_shapes():
            raise ValueError("it has other tensors")
    except Exception as error:
        notice(f"The model of {checkpoint.path} could not be built from its config: {type(error).__name__}: {error}")
        return
    saved.structure, saved.parts = Structure.of(state), parts_of(state, files, {})
    saved.structure.frozen = None
    if "" in saved.parts and GENERATION_FILE in files:
        saved.parts[""].files[GENERATION_FILE] = pack(files[GENERATION_FILE])


def _named_configs(adapter: dict[str, Any], checkpoint: Checkpoint) -> dict[str, bytes]:
    """From format 2 on, an adapter has a config beside it unless its base is as the named one."""
    settings = checkpoint.index.settings
    may_differ = "classification" in settings["model.task"] or any(key.startswith("model.config.") for key in settings)
    if may_differ and SAVED_MODEL not in checkpoint.state:
        raise ValueError("its classes, or what model.config changed, were not saved")
    named = Location(adapter["base_model_name_or_path"] or "", adapter.get("revision"))
    return {name: file.read_bytes() for name in (CONFIG, GENERATION_FILE) if (file := base_file(named, name))}


def _outline(files: dict[str, bytes], task: str) -> Any:
    import transformers

    from pipetrain.models.hf.builder import AUTO_CLASSES

    adapter, settings = json.loads(files.get(ADAPTER_CONFIG, b"{}")), json.loads(files[CONFIG])
    settings = {key: at for key, at in settings.items() if key not in ("quantization_config", "transformers_weights")}
    config = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
    module = getattr(transformers, AUTO_CLASSES[task]).from_config(config, trust_remote_code=False)
    if not adapter:
        return module
    adapter |= {"init_lora_weights": False, "base_model_name_or_path": None}
    return lora.wrap(module, lora.import_peft().LoraConfig.from_peft_type(**adapter), ADAPTER_CONFIG, trains_head=False)
