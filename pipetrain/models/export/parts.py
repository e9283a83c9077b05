"""The transformers models that an export may be besides the whole: a submodule, or the model with merged adapters."""

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipetrain.models.export.files import CONFIG, pack, read_files, with_setting, write_files
from pipetrain.models.export.structure import ModelState
from pipetrain.models.export.weight_file import WeightFile, within
from pipetrain.models.hf.modules import is_transformers
from pipetrain.utils.run_folder import notice


@dataclass
class Part:
    weights: WeightFile
    files: dict[str, str]  # its configs, packed


def parts_of(model: ModelState, beside: Mapping[str, bytes], configs: Mapping[str, bytes]) -> dict[str, Part]:
    """By the start of their keys. `beside` are the run's files, and `configs` those of the model without adapters."""
    parts = {}
    for name, module in model.merged_module.named_modules(remove_duplicate=False):
        if is_transformers(module) and (name or model.updates):
            path = name and f"{name}."
            try:
                parts[path] = _part(module, within(model.merged, path), model.names, beside, {} if name else configs)
            except Exception as error:  # which must not cost the run its model
                notice(f"An export of {name or 'the merged model'} will lack a config: {type(error).__name__}: {error}")
    return parts


def _part(
    module: Any, state: dict[str, Any], names: dict[int, str], beside: Mapping[str, bytes], configs: Mapping[str, bytes]
) -> Part:
    from pipetrain.models.hf import saved_files

    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        tokenizer = {name: each for name, each in beside.items() if name == saved_files.TOKENIZER_CONFIG}
        write_files(folder, {**tokenizer, **configs})
        if not configs:
            saved_files.write_own_configs(module, folder)
        saved_files.keep_tokenizer_class(folder)
        files = read_files(folder)
    ties = getattr(module, "all_tied_weights_keys", {})
    is_untied = any(state.get(key) is not state.get(other) for key, other in ties.items())
    # In an encoder-decoder this key may also switch a scaling. transformers does not tie stored weights that differ.
    if is_untied and not module.config.is_encoder_decoder:
        files[CONFIG] = with_setting(files[CONFIG], "tie_word_embeddings", False)
    own = {name: pack(contents) for name, contents in files.items() if contents != tokenizer.get(name)}
    return Part(WeightFile.of(module, state, names, restores_ties=not is_untied), own)
