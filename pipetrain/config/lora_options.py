"""The keys of peft's `LoraConfig` that `model.lora` passes on. Spelled out because asking peft would import torch."""

from typing import Any, Literal

from pipetrain.config.schema import Count, Positive

OPTIONS: dict[str, Any] = {
    "use_dora": bool,
    "use_rslora": bool,
    "modules_to_save": list[str] | str,
    "exclude_modules": list[str] | str,
    "layers_to_transform": list[int] | int,
    "layers_pattern": list[str] | str,
    "rank_pattern": dict[str, Count],
    "alpha_pattern": dict[str, Positive],
    "bias": Literal["none", "all", "lora_only"],
    "lora_bias": bool,
    "init_lora_weights": bool | str,
    "fan_in_fan_out": bool,
    "ensure_weight_tying": bool,
    "trainable_token_indices": list[int] | dict[str, list[int]],
    "target_parameters": list[str],
}
PEFT_NAMES = {"rank": "r", "alpha": "lora_alpha", "targets": "target_modules", "dropout": "lora_dropout"}
NEUTRAL_STARTS = (True, "gaussian", "orthogonal", "nora")  # the values of `init_lora_weights` for which BA is zero
STARTS = (False, *NEUTRAL_STARTS)  # the others change the base's weights, or need data

_UNSUPPORTED = {
    "loftq_config eva_config corda_config astra_config lora_ga_config kasa_config": "it changes the base's weights, "
    "or needs data, before training",
    "layer_replication": "the saved base would not be the named one",
    "alora_invocation_tokens arrow_config": "the adapters in use would depend on the values in each batch",
    "velora_config monteclora_config use_bdlora": "pipetrain does not train this variant of LoRA",
    "use_qalora qalora_group_size": "it needs GPTQ weights, which pipetrain does not read",
    "megatron_config megatron_core runtime_config": "pipetrain places and divides the layers itself",
    "task_type": "it follows from model.task",
    "base_model_name_or_path revision": "it follows from model.name and model.revision",
    "peft_type peft_version auto_mapping inference_mode": "pipetrain sets it itself",
}
UNSUPPORTED = {name: reason for names, reason in _UNSUPPORTED.items() for name in names.split()}
