"""The transformers config of `model=hf`: the named model's or a bare one, the user's keys, and the data's sizes."""

import inspect
import re
import sys
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import transformers
from transformers import AutoConfig, PreTrainedConfig
from transformers.models.auto import modeling_auto

from pipetrain.config.schema import ModelConfig
from pipetrain.config.tasks import CLASSIFIERS, OF_WHOLE_TEXTS, PROBLEM_TYPES
from pipetrain.data.info import DataInfo
from pipetrain.data.model_name import Location, resolve_name, stored_config
from pipetrain.models.hf.modules import locate
from pipetrain.models.hf.nf4_files import check_format
from pipetrain.utils.errors import RefusedError, refusing, suggest

_CLASSES: dict[Any, Any] = {
    "seq2seq": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,  # first, as BART's is a masked LM's too
    "causal_lm": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "masked_lm": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "text_classification": modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    "token_classification": modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
    "image_classification": modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
}


def load_config(model: ModelConfig, info: DataInfo) -> Any:
    given = dict(model.config)
    base = resolve_name(model).base if model.name else None
    kind, stored = _named(model, base) if base else (_bare(given), {})
    if given.pop("model_type", kind.model_type) != kind.model_type:
        raise RefusedError(
            f"model.config.model_type differs from that of {model.name}, '{kind.model_type}'. Remove it."
        )
    if quantization := stored.get("quantization_config"):
        check_format(str(model.name), quantization)
        stored = {key: value for key, value in stored.items() if key != "quantization_config"}
    given = {kind.attribute_map.get(key, key): value for key, value in given.items()}
    if "num_labels" in given:
        stored = {key: value for key, value in stored.items() if key not in ("id2label", "label2id")}
    if "layer_types" in stored and isinstance(given.get("num_hidden_layers"), int):
        stored["layer_types"] = list(islice(cycle(stored["layer_types"] or ()), given["num_hidden_layers"])) or None
        stored["num_hidden_layers"] = given["num_hidden_layers"]
    if "rope_theta" in given and "rope_parameters" in stored:  # the stored, newer spelling would win
        given["rope_parameters"] = {"rope_theta": given.pop("rope_theta"), **given.get("rope_parameters", {})}

    # The config without the user's keys. One that only joins two others cannot be made without its parts.
    parts = {key: value for key, value in given.items() if kind.sub_configs.get(key) is AutoConfig}
    plain = _construct(kind, stored or parts)
    config = _construct(kind, _merge(_merge(stored, _from_data(model, info, plain, given)), given))
    _refuse_unknown("model.config", given, config, plain)
    _check_head(model, info, config)
    config.architectures = config.architectures or []  # the Auto classes look through it
    config.name_or_path = locate(base.name) if base else ""
    return config


def _check_head(model: ModelConfig, info: DataInfo, config: Any) -> None:
    needed = len(info.class_names or info.target_names or ()) if model.task in CLASSIFIERS else 0
    is_exact = model.task in ("regression", "multi_label")  # whose labels have a value for each output
    if config.num_labels < needed or (is_exact and needed not in (0, config.num_labels)):
        kind = "classes" if info.class_names else "numbers to a record"
        raise RefusedError(f"model.config gives {config.num_labels} labels, but the data has {needed} {kind}.")
    if (needed or is_exact) and config.problem_type != PROBLEM_TYPES.get(model.task, config.problem_type):
        task = next((task for task, kind in PROBLEM_TYPES.items() if kind == config.problem_type), model.task)
        raise RefusedError(f"model.config.problem_type={config.problem_type}: remove it, and set model.task={task}.")


def with_saved_task(model: ModelConfig) -> ModelConfig:
    """With the task of the class that the named model was saved from, if it is known."""
    config = load_config(model, DataInfo())
    for task, classes in _CLASSES.items():
        names = classes.get(config.model_type, ())
        if {*([names] if isinstance(names, str) else names)} & {*config.architectures}:
            by_problem: dict[str, Any] = {kind: each for each, kind in PROBLEM_TYPES.items() if task in PROBLEM_TYPES}
            return replace(model, task=by_problem.get(config.problem_type, task))
    return model


def _named(model: ModelConfig, base: Location) -> tuple[Any, dict[str, Any]]:
    name, path = base.name, Path(base.name).expanduser()
    if path.is_dir() and not (path / "config.json").is_file():
        raise RefusedError(f"model.name={name}: the folder has no config.json. Name one written by save_pretrained.")
    if not path.is_dir() and (path.is_file() or name.startswith((".", "/", "~"))):
        raise RefusedError(f"model.name={name} is not a folder. Name a model on the hub, or a folder with config.json.")
    with refusing(f"model.name={name} could not be opened"):
        stored = stored_config(base)
        known = stored.get("model_type") in transformers.CONFIG_MAPPING
        if "AutoConfig" in stored.get("auto_map", {}) and not known and not model.trust_remote_code:
            raise RefusedError(
                f"model.name={name} needs its own Python code. If you trust it, set model.trust_remote_code=true."
            )
        trust = model.trust_remote_code
        return type(AutoConfig.from_pretrained(locate(name), revision=base.revision, trust_remote_code=trust)), stored


def _bare(given: dict[str, Any]) -> Any:
    if "model_type" not in given:
        raise RefusedError("model=hf needs model.name, or model.config with a model_type such as llama.")
    if (name := str(given["model_type"])) not in transformers.CONFIG_MAPPING:
        hint = suggest(name, transformers.CONFIG_MAPPING.keys())
        raise RefusedError(f"model.config.model_type: transformers has no '{name}'.{hint}")
    return transformers.CONFIG_MAPPING[name]


def _construct(kind: Any, values: dict[str, Any]) -> Any:
    with refusing(f"model.config is not a valid {kind.__name__}"):
        return kind.from_dict(_merge({}, values))


def _merge(base: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    """A new nested dict. Label maps are replaced whole."""
    merged = dict(base)
    for key, value in over.items():
        below = base.get(key) if isinstance(base.get(key), dict) and key not in ("id2label", "label2id") else None
        merged[key] = _merge(below or {}, value) if isinstance(value, dict) else value
    return merged


def _from_data(model: ModelConfig, info: DataInfo, plain: Any, given: dict[str, Any]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    names = (info.class_names or info.target_names) if model.task in CLASSIFIERS else None
    if model.task == "regression" and not (names or "num_labels" in given or plain.problem_type == "regression"):
        names = ("score",)
    if names and "id2label" not in given and given.get("num_labels") in (None, len(names)):
        values["id2label"] = dict(enumerate(names))
        values["label2id"] = {name: index for index, name in enumerate(names)}
    # With a dataset of the user's own, transformers tells a classifier's problem from its labels.
    if model.task in ("regression", "multi_label") or (names and model.task != "token_classification"):
        values["problem_type"] = PROBLEM_TYPES.get(model.task, "single_label_classification")
    if not model.name and hasattr(plain, "vocab_size"):
        values["vocab_size"] = size = given.get("vocab_size") or info.vocab_size or plain.vocab_size
        for key in ("bos_token_id", "eos_token_id", "pad_token_id"):  # defaults for the family's own tokenizer
            if isinstance(token := getattr(plain, key, None), int) and token >= size:
                values[key] = None
    # Elsewhere a pad id is left unset, as it stops that token's embedding from training. A classifier needs it to
    # find each text's last token.
    has_default = not model.name and getattr(plain, "pad_token_id", None) is not None
    if info.pad_token_id is not None and (has_default or model.task in OF_WHOLE_TEXTS):
        values["pad_token_id"] = info.pad_token_id
    if model.task == "seq2seq":
        pad = given.get("pad_token_id", values.get("pad_token_id", getattr(plain, "pad_token_id", None)))
        if getattr(plain, "decoder_start_token_id", None) is None:
            values["decoder_start_token_id"] = pad
    return values


def _refuse_unknown(path: str, given: dict[str, Any], config: Any, plain: Any) -> None:
    """A config keeps any key that it is given, so a typo would otherwise build another model without a word."""
    for key, value in given.items():
        if isinstance(value, dict) and isinstance(getattr(plain, key, None), PreTrainedConfig):
            _refuse_unknown(f"{path}.{key}", value, getattr(config, key), getattr(plain, key))
        elif key in vars(config) and not hasattr(plain, key) and not _model_reads(type(config), key):
            known = [name for name in (*vars(plain), *plain.attribute_map) if not name.startswith("_")]
            raise RefusedError(f"{path}.{key} is not a setting of {type(config).__name__}.{suggest(key, known)}")


def _model_reads(kind: type, key: str) -> bool:
    """Some settings are declared nowhere, and are only looked up by the model's code."""
    folder = Path(inspect.getfile(sys.modules[kind.__module__])).parent
    use = re.compile(rf"config\.{re.escape(key)}\b|config, [\"']{re.escape(key)}[\"']")
    return any(use.search(file.read_text(encoding="utf-8")) for file in folder.glob("modeling*.py"))
