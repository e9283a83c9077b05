"""`model.lora`: adapters through peft, and writing them in peft's own format."""

import copy
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from pipetrain.config.schema import ModelConfig
from pipetrain.errors import RefusedError, suggest
from pipetrain.models.names import named_tensors
from pipetrain.models.weights import write_safetensors

PEFT_PREFIX = "base_model."
TASK_TYPES = {"causal_lm": "CAUSAL_LM", "seq2seq": "SEQ_2_SEQ_LM", "text_classification": "SEQ_CLS"}


def import_peft() -> Any:
    try:
        import peft
    except ImportError as error:
        raise RefusedError("model.lora needs peft: pip install 'pipetrain[lora]'.") from error
    return peft


def add_adapters(module: nn.Module, model: ModelConfig, new_weights: Sequence[str]) -> nn.Module:
    """Freeze the model and add adapters. Newly initialised layers, and a classifier's head, are trained whole."""
    peft, lora = import_peft(), model.lora
    whole = {name.rpartition(".")[0] for name in new_weights} - {""}
    if model.kind == "hf" and model.task == "image_classification":
        whole = {name for name in whole if not name.startswith("classifier.")} | {"classifier"}
    settings = peft.LoraConfig(
        r=lora.rank,
        target_modules=_targets(module, lora.targets, peft),
        lora_dropout=lora.dropout,
        modules_to_save=sorted(whole) or None,
        task_type=TASK_TYPES.get(model.task) if model.kind == "hf" else None,
        **({} if lora.alpha is None else {"lora_alpha": lora.alpha}),
    )
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft corrects the setting itself
            return peft.get_peft_model(module, settings)
    except (ValueError, TypeError) as error:
        raise RefusedError(f"model.lora could not be applied: {error}") from error


def _targets(module: nn.Module, targets: list[str] | str | None, peft: Any) -> list[str] | str | None:
    if targets is None:
        family = getattr(getattr(module, "config", None), "model_type", None)
        return None if family in peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING else "all-linear"
    if isinstance(targets, str) and not targets.isidentifier():  # all-linear, or a regular expression
        return targets
    listed = [targets] if isinstance(targets, str) else list(targets)
    names = [name for name, _ in module.named_modules()]
    for target in listed:  # peft is content if any one of them matches
        if not any(f".{name}".endswith(f".{target}") for name in names):
            hint = suggest(target, {name.rpartition(".")[2] for name in names})
            raise RefusedError(f"model.lora.targets: the model has no module named '{target}'.{hint}")
    return listed


def save_adapters(module: Any, folder: Path, read: Callable[[str], Tensor]) -> None:
    """What `PeftModel.save_pretrained` writes, with the values that `read` gives."""
    names = {id(tensor): name for name, tensor in named_tensors(module).items()}
    chosen: dict[str, Tensor] = {}

    def read_chosen(key: str) -> Tensor:
        return read(names[id(chosen[key])])

    for adapter, settings in module.peft_config.items():
        state = module.state_dict(keep_vars=True)
        # "auto" would ask the hub whether the vocabulary was resized.
        embeddings = any(name in (settings.target_modules or ()) for name in ("embed_tokens", "lm_head"))
        chosen = import_peft().get_peft_model_state_dict(module, state, adapter, save_embedding_layers=embeddings)
        target = folder if adapter == "default" else folder / adapter
        target.mkdir(exist_ok=True)
        layout = {key: (tensor.shape, tensor.dtype) for key, tensor in chosen.items()}
        write_safetensors(target / "adapter_model.safetensors", layout, read_chosen)
        saved, base = copy.deepcopy(settings), type(module.get_base_model())
        saved.inference_mode = True
        classes = {"base_model_class": base.__name__, "parent_library": base.__module__}
        saved.save_pretrained(target, auto_mapping_dict=None if settings.task_type else classes)
