"""`model.lora`: adapters through peft."""

import warnings
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

from torch import nn

from pipetrain.config.lora_options import NEUTRAL_STARTS
from pipetrain.config.schema import ModelConfig
from pipetrain.config.tasks import OF_WHOLE_TEXTS
from pipetrain.ir.nf4 import import_bitsandbytes
from pipetrain.models.hf.modules import is_transformers
from pipetrain.utils.errors import RefusedError, refusing, suggest

PEFT_PREFIX = "base_model."
TASK_TYPES = {
    "causal_lm": "CAUSAL_LM",
    "seq2seq": "SEQ_2_SEQ_LM",
    **dict.fromkeys(OF_WHOLE_TEXTS, "SEQ_CLS"),
    "token_classification": "TOKEN_CLS",
}
PEFT_HEADS = ("classifier", "score", "pre_classifier")  # which peft itself trains whole in a text classifier
_STARTS_AS_BASE = "_pipetrain_starts_as_base"


def import_peft() -> Any:
    try:
        import peft
    except ImportError as error:
        raise RefusedError("model.lora needs peft: pip install 'pipetrain[lora]'.") from error
    if find_spec("bitsandbytes"):  # peft would import it with its hub kernel
        import_bitsandbytes()
    return peft


def starts_as_base(module: nn.Module) -> bool:
    """Whether the model with its adapters disabled is the model as it was built, however long it is trained."""
    return getattr(module, _STARTS_AS_BASE, False)


def mark_loaded(module: nn.Module) -> None:
    """Its adapters have been given other values than they were made with."""
    vars(module).pop(_STARTS_AS_BASE, None)


def scales(module: nn.Module) -> list[float]:
    """The factors of the LoRA layers' updates, which no tensor shows."""
    layers = (each for each in module.modules() if isinstance(vars(each).get("lora_alpha"), dict))
    return [float(scale) for layer in layers for scale in vars(layer).get("scaling", {}).values()]


def add_adapters(module: nn.Module, model: ModelConfig, new_weights: Sequence[str]) -> nn.Module:
    """Freeze the model and add adapters. Newly initialised layers, and a classifier's head, are trained whole."""
    peft, lora = import_peft(), model.lora
    options: dict[str, Any] = lora.options | ({} if lora.alpha is None else {"lora_alpha": lora.alpha})
    whole = _existing("modules_to_save", options.pop("modules_to_save", []), module)
    with refusing("model.lora is not valid"):
        settings = peft.LoraConfig(
            r=lora.rank,
            target_modules=targets(module, lora.targets),
            lora_dropout=lora.dropout or 0.0,
            modules_to_save=_trained_whole(model, new_weights, whole) or None,
            task_type=TASK_TYPES.get(model.task) if model.kind == "hf" else None,
            **options,
        )
    base = list(module.parameters())
    adapted = wrap(module, settings, "model.lora", trains_head=model.kind != "hf")
    is_neutral = settings.init_lora_weights in NEUTRAL_STARTS and not any(each.requires_grad for each in base)
    # Magnitudes and trained copies are made from the weights before these are quantised.
    if is_neutral and not (model.quantize and (settings.use_dora or settings.modules_to_save)):
        setattr(adapted, _STARTS_AS_BASE, True)
    return adapted


def wrap(module: nn.Module, settings: Any, where: str, *, trains_head: bool) -> nn.Module:
    """`settings` is a peft config, and `where` names its source."""
    head = _head(module) if trains_head else set()
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft corrects the setting itself
            adapted = import_peft().get_peft_model(module, settings)
    except (ValueError, TypeError) as error:
        raise RefusedError(f"{where} could not be applied: {error}") from error
    for name, parameter in adapted.named_parameters():
        if parameter in head and ".original_module." not in name:  # or peft trains a copy of it
            parameter.requires_grad_()
    return adapted


def _trained_whole(model: ModelConfig, new_weights: Sequence[str], given: Sequence[str]) -> list[str]:
    whole = {name.rpartition(".")[0] for name in new_weights} - {""} | set(given)
    if model.kind == "hf" and model.task == "image_classification":
        whole.add("classifier")
    # Given a module and a part of it, peft trains a copy of the part that the model never calls.
    outer = whole | set(PEFT_HEADS if model.task in (*OF_WHOLE_TEXTS, "token_classification") else ())
    return sorted(name for name in whole if not any(name.startswith(f"{each}.") for each in outer))


def _head(module: Any) -> set[nn.Parameter]:
    """What a builder's transformers classifier trains outside its backbone. It is usually new, and so random."""
    if not is_transformers(module) or not any("Classification" in kind.__name__ for kind in type(module).__mro__):
        return set()
    backbone = set(module.base_model.parameters())
    return {parameter for parameter in module.parameters() if parameter.requires_grad and parameter not in backbone}


def targets(module: nn.Module, given: list[str] | str | None) -> list[str] | str:
    """`model.lora.targets`, as peft's `target_modules`."""
    if given is None:
        family = getattr(getattr(module, "config", None), "model_type", None)
        # Named here, because peft fails to look them up itself for a model with fused experts.
        return import_peft().utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING.get(family, "all-linear")
    if isinstance(given, str) and not given.isidentifier():  # all-linear, or a regular expression
        return given
    return _existing("targets", [given] if isinstance(given, str) else given, module)


def _existing(key: str, listed: Sequence[str], module: nn.Module) -> list[str]:
    """peft passes over a name that matches nothing."""
    names = [name for name, _ in module.named_modules()]
    for each in listed:
        if not any(f".{name}".endswith(f".{each}") for name in names):
            hint = suggest(each, {name.rpartition(".")[2] for name in names})
            raise RefusedError(f"model.lora.{key}: the model has no module named '{each}'.{hint}")
    return list(listed)
