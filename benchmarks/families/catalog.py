"""Finds the families, which are transformers' model types, and the classes that may train each."""

import inspect
import re
import sys

import transformers
from transformers.models.auto import modeling_auto

# An auto mapping and its task. A family is trained for the first that its tiny model can do.
TASKS = {
    "FOR_IMAGE_TEXT_TO_TEXT": "image and text to text",
    "FOR_SPEECH_SEQ_2_SEQ": "speech to text",
    "FOR_MULTIMODAL_LM": "speech to text",
    "FOR_SEQ_TO_SEQ_CAUSAL_LM": "sequence to sequence",
    "FOR_CTC": "CTC",
    "FOR_RNNT": "transducer",
    "FOR_TDT": "transducer",
    "FOR_MASKED_LM": "masked LM",
    "FOR_CAUSAL_LM": "causal LM",
    "FOR_OBJECT_DETECTION": "detection",
    "FOR_ZERO_SHOT_OBJECT_DETECTION": "detection",
    "FOR_UNIVERSAL_SEGMENTATION": "instance segmentation",
    "FOR_ZERO_SHOT_IMAGE_CLASSIFICATION": "contrastive",
    "FOR_IMAGE_CLASSIFICATION": "image classification",
    "FOR_VIDEO_CLASSIFICATION": "video classification",
    "FOR_AUDIO_CLASSIFICATION": "audio classification",
    "FOR_SEMANTIC_SEGMENTATION": "semantic segmentation",
    "FOR_DEPTH_ESTIMATION": "depth estimation",
    "FOR_TOKEN_CLASSIFICATION": "token classification",
    "FOR_SEQUENCE_CLASSIFICATION": "text classification",
    "FOR_TIME_SERIES_CLASSIFICATION": "time series",
    "FOR_TIME_SERIES_PREDICTION": "time series",
    "FOR_VISUAL_QUESTION_ANSWERING": "visual question answering",
    "FOR_PRETRAINING": "pretraining",
}
OTHER = "other"

_TARGET = re.compile(r"^(?!input_).*labels$|^return_loss$|^(target|future)_values$|^(start_positions|actions)$")


def _mappings() -> list[tuple[str, dict]]:
    found = {
        name[6:-14]: at for name, at in vars(modeling_auto).items() if re.fullmatch(r"MODEL_.*MAPPING_NAMES", name)
    }
    return [(TASKS.get(name, OTHER), found[name]) for name in [*TASKS, *sorted(found.keys() - TASKS.keys())]]


def model_types() -> list[str]:
    """All of them, with or without a loss, since telling which takes an import of each."""
    return sorted({name for _, mapping in _mappings() for name in mapping})


def arguments(model_class: type) -> list[str]:
    return list(inspect.signature(model_class.forward).parameters)


def trainable_classes(family: str) -> dict[str, str]:
    """The task of each class that computes a loss, by the class's name. Some such classes are in no auto mapping."""
    listed = [(task, mapping.get(family, ())) for task, mapping in _mappings()]
    tasks = [(name, task) for task, names in listed for name in ([names] if isinstance(names, str) else names)]
    found = {}
    for name, task in tasks:
        if _has_loss(model_class := getattr(transformers, name, None), task):
            found.setdefault(name, _task(model_class, task))
    if not found and (first := getattr(transformers, tasks[0][0], None)):
        module, config_class = sys.modules[first.__module__], transformers.CONFIG_MAPPING[family]
        for name in getattr(module, "__all__", ()):
            if getattr(other := getattr(module, name), "config_class", None) is config_class and _has_loss(
                other, OTHER
            ):
                found[name] = _task(other, OTHER)
    return found


def _task(model_class: type, listed: str) -> str:
    """Some mappings mix tasks, which the arguments tell apart."""
    names = arguments(model_class)
    if listed == "sequence to sequence" and "input_features" in names and "decoder_input_ids" not in names:
        return "speech to text"
    return "time series" if "past_values" in names else "contrastive" if "return_loss" in names else listed


def _has_loss(model_class: type | None, task: str) -> bool:
    if not inspect.isfunction(getattr(model_class, "forward", None)):
        return False
    takes_target = task == "pretraining" or any(map(_TARGET.search, arguments(model_class)))
    return takes_target and (task not in (OTHER, "pretraining") or "loss" in inspect.getsource(model_class.forward))
