"""`model.lora`: adapters through peft."""

import warnings
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

from torch import nn

from pipetrain.config.schema import ModelConfig
from pipetrain.ir.nf4 import import_bitsandbytes
from pipetrain.models.hf.modules import is_transformers
from pipetrain.utils.errors import RefusedError, suggest

PEFT_PREFIX = "base_model."
TASK_TYPES = {"causal_lm": "CAUSAL_LM", "seq2seq": "SEQ_2_SEQ_LM", "text_classification": "SEQ_CLS"}
PEFT_HEADS = ("classifier", "score", "pre_classifier")  # which peft itself trains whole in a text classifier


def import_peft() -> Any:
    try:
        import peft
    except ImportError as error:
        raise RefusedError("model.lora needs peft: pip install 'pipetrain[lora]'.") from error
    if find_spec("bitsandbytes"):  # peft would import it with its hub kernel
        import_bitsandbytes()
    return peft


def add_adapters(module: nn.Module, model: ModelConfig, new_weights: Sequence[str]) -> nn.Module:
    """Freeze the model and add adapters. Newly initialised layers, and a classifier's head, are trained whole."""
    peft, lora = import_peft(), model.lora
    head = [] if model.kind == "hf" else _head(module)
    settings = peft.LoraConfig(
        r=lora.rank,
        target_modules=_targets(module, lora.targets, peft),
        lora_dropout=lora.dropout,
        modules_to_save=_trained_whole(model, new_weights) or None,
        task_type=TASK_TYPES.get(model.task) if model.kind == "hf" else None,
        **({} if lora.alpha is None else {"lora_alpha": lora.alpha}),
    )
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft corrects the setting itself
            adapted = peft.get_peft_model(module, settings)
    except (ValueError, TypeError) as error:
        raise RefusedError(f"model.lora could not be applied: {error}") from error
    for parameter in head:
        parameter.requires_grad_()
    return adapted


def _trained_whole(model: ModelConfig, new_weights: Sequence[str]) -> list[str]:
    whole = {name.rpartition(".")[0] for name in new_weights} - {""}
    if model.kind == "hf" and model.task == "image_classification":
        whole.add("classifier")
    # Given a module and a part of it, peft trains a copy of the part that the model never calls.
    outer = whole | set(PEFT_HEADS if model.task == "text_classification" else ())
    return sorted(name for name in whole if not any(name.startswith(f"{each}.") for each in outer))


def _head(module: Any) -> list[nn.Parameter]:
    """What a builder's transformers classifier trains outside its backbone. It is usually new, and so random."""
    if not is_transformers(module) or not any("Classification" in kind.__name__ for kind in type(module).__mro__):
        return []
    backbone = set(module.base_model.parameters())
    return [parameter for parameter in module.parameters() if parameter.requires_grad and parameter not in backbone]


def _targets(module: nn.Module, targets: list[str] | str | None, peft: Any) -> list[str] | str:
    if targets is None:
        family = getattr(getattr(module, "config", None), "model_type", None)
        # Named here, because peft fails to look them up itself for a model with fused experts.
        return peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING.get(family, "all-linear")
    if isinstance(targets, str) and not targets.isidentifier():  # all-linear, or a regular expression
        return targets
    listed = [targets] if isinstance(targets, str) else list(targets)
    names = [name for name, _ in module.named_modules()]
    for target in listed:  # peft is content if any one of them matches
        if not any(f".{name}".endswith(f".{target}") for name in names):
            hint = suggest(target, {name.rpartition(".")[2] for name in names})
            raise RefusedError(f"model.lora.targets: the model has no module named '{target}'.{hint}")
    return listed
