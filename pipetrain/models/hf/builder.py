"""`model=hf`: a transformers model from a hub name, a folder or a bare config."""

import copy
import dataclasses
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D
from transformers.utils import logging

from pipetrain.config.schema import ModelConfig
from pipetrain.config.tasks import CLASSIFIERS, OF_WHOLE_TEXTS
from pipetrain.data.info import DataInfo
from pipetrain.data.model_name import Location, NamedModel, resolve_name, stored_config
from pipetrain.models.hf.config import load_config
from pipetrain.models.hf.generation_config import stored_settings
from pipetrain.models.hf.modules import set_location, text_limits
from pipetrain.models.hf.pretrained import PICKLE_FILE, open_pretrained
from pipetrain.models.weights import WEIGHTS_FILE, Load, Stored, WeightFiles
from pipetrain.utils.errors import RefusedError
from pipetrain.utils.formatting import some

AUTO_CLASSES = {
    "causal_lm": "AutoModelForCausalLM",
    "masked_lm": "AutoModelForMaskedLM",
    "seq2seq": "AutoModelForSeq2SeqLM",
    **dict.fromkeys(OF_WHOLE_TEXTS, "AutoModelForSequenceClassification"),
    "token_classification": "AutoModelForTokenClassification",
    "image_classification": "AutoModelForImageClassification",
}


class HfBuilder:
    """Making one resolves the config and finds the files. Calling it builds the model."""

    def __init__(self, model: ModelConfig, info: DataInfo) -> None:
        self.settings = model
        self.config = load_config(model, info)
        named = resolve_name(model) if model.name else NamedModel(Location(""))
        self.base, self.adapter = named.base._replace(name=self.config.name_or_path), named.adapter
        self.key = f"model.name={model.name}" if model.name else "model.config"
        self.files = self._open_weights() if model.name and model.pretrained else None
        self.new_weights: list[str] = []  # those that the pretrained files do not supply
        self.in_adapter: set[str] = set()  # those that an adapter will supply

    def __call__(self, load: Load, notes: list[str]) -> nn.Module:
        try:
            return self._from_weights(self.files.tensors, load, notes) if self.files else self._from_config()
        except RefusedError:
            raise
        except Exception as error:
            if "Unrecognized configuration class" in str(error):
                raise RefusedError(
                    f"model.task={self.settings.task}: transformers has no such model for "
                    f"'{self.config.model_type}'. The tasks are {', '.join(AUTO_CLASSES)}."
                ) from error
            raise RefusedError(f"{self.key} could not be built: {type(error).__name__}: {error}") from error

    def outline(self) -> Any:
        """The model on the meta device."""
        with torch.device("meta"), torch.random.fork_rng(devices=[]):
            return self._from_config()

    def _from_config(self) -> Any:
        auto = getattr(transformers, AUTO_CLASSES[self.settings.task])
        trust = self.settings.trust_remote_code
        # A class of the same repository, rather than "other/repository--module.Class".
        has_own_code = trust and "--" not in getattr(self.config, "auto_map", {}).get(auto.__name__, "--")
        code = {"code_revision": self.base.revision} if has_own_code and self.base.revision else {}
        module = auto.from_config(copy.deepcopy(self.config), dtype=torch.float32, trust_remote_code=trust, **code)
        set_location(module, self.base)
        if module.can_generate():
            module.generation_config = self._generation_config(module)
        return module

    def _from_weights(self, stored: Mapping[str, Stored], load: Load, notes: list[str]) -> nn.Module:
        """`from_pretrained` itself renames, fuses and ties the tensors and initialises new ones, deferred or not."""
        outline = self.outline()
        if any(each.nf4 for each in stored.values()) and any(isinstance(at, Conv1D) for at in outline.modules()):
            raise RefusedError(
                f"{self.key}: its NF4 weights are stored transposed, for Conv1D layers, which pipetrain cannot read. "
                "Name the unquantised model, and set model.quantize=nf4."
            )
        # Loader threads would be out of the InitRecorder's sight.
        with _quiet(), patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"):
            module, report = type(outline).from_pretrained(
                None,
                config=outline.config,
                state_dict={name: load(tensor) for name, tensor in stored.items()},
                generation_config=getattr(outline, "generation_config", None),
                dtype=torch.float32,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
        set_location(module, self.base)
        self._review(module, report, notes)
        return module

    def _review(self, module: Any, report: dict[str, Any], notes: list[str]) -> None:
        for name, found, wanted in sorted(report["mismatched_keys"]):
            if self.settings.task not in CLASSIFIERS or name.startswith(f"{module.base_model_prefix}."):
                raise RefusedError(
                    f"{self.key}: {name} has shape {list(found)} in the weights, but the config gives {list(wanted)}. "
                    "Remove the change from model.config, or set model.pretrained=false."
                )
        new = {*report["missing_keys"], *(name for name, _, _ in report["mismatched_keys"])}
        names = [name for name, _ in module.named_parameters()]
        self.new_weights = [name for name in names if name in new and name not in self.in_adapter]
        if len(self.new_weights) > len(names) / 2:
            raise RefusedError(
                f"{self.key}: the weights lack most of {type(module).__name__}: {some(self.new_weights)}. "
                "Check model.task and model.config, or set model.pretrained=false."
            )
        name = self.base.name if self.adapter else self.settings.name
        if self.new_weights:
            notes.append(f"Newly initialised, as {name} has none to fit: {some(self.new_weights)}.")
        was, now = stored_config(self.base).get("problem_type"), module.config.problem_type
        if was and now and was != now and not self.new_weights:
            notes.append(f"The head of {name} was trained for {was}, and model.task now uses it for {now}.")
        if report["unexpected_keys"]:
            notes.append(f"Not used from {name}: {some(sorted(report['unexpected_keys']))}.")

    def _generation_config(self, outline: Any) -> Any:
        """The named model's settings, with what `model.config` says of them."""
        settings = stored_settings(self.base) if self.settings.name else outline.generation_config
        for key, value in self.settings.config.items():
            if key in vars(transformers.GenerationConfig()):
                setattr(settings, key, value)
        if settings.decoder_start_token_id is None:  # the data may have supplied it
            settings.decoder_start_token_id = getattr(self.config, "decoder_start_token_id", None)
        return settings

    def _open_weights(self) -> WeightFiles:
        if (files := open_pretrained(self.key, self.base.name, revision=self.base.revision)) is None:
            raise RefusedError(
                f"{self.key}: found neither {WEIGHTS_FILE} nor {PICKLE_FILE}, whole or sharded. "
                "To train from a random start, set model.pretrained=false."
            )
        return dataclasses.replace(files, setting="model.name")


def max_length(model: ModelConfig) -> int | None:
    """The longest sequence that it takes. The data asks before the model, which depends on the data, is built."""
    builder = HfBuilder(dataclasses.replace(model, pretrained=False), DataInfo())
    try:
        return text_limits(builder.outline())[1]
    except Exception:  # building the model says why
        return None


@contextmanager
def _quiet() -> Iterator[None]:
    """Every rank would print a progress bar and a load report; the notes say the same once."""
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
