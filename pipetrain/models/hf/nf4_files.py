"""A pretrained model that bitsandbytes has quantised. Its files hold several tensors for each weight."""

import json
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from pipetrain.ir import nf4
from pipetrain.models.weights import Stored
from pipetrain.utils.errors import RefusedError, refusing

_STATE = "quant_state.bitsandbytes__nf4"
_PARTS = (_STATE, "absmax", "quant_map", "nested_absmax", "nested_quant_map")


def check_format(name: str, settings: Mapping[str, Any]) -> None:
    """`settings` are the `quantization_config` of the model `name`."""
    found = settings.get("quant_method", "bitsandbytes")
    if found == "bitsandbytes":
        found = settings.get("bnb_4bit_quant_type", "fp4") if settings.get("load_in_4bit") else "int8"
    if found != "nf4":
        raise RefusedError(
            f"model.name={name} is quantized as {found}, and pipetrain reads only the NF4 of bitsandbytes. Name such a "
            "copy, or one with fp32, bf16 or fp16 weights, which model.quantize=nf4 quantises as they are loaded."
        )


def with_nf4_joined(key: str, tensors: Mapping[str, Stored]) -> dict[str, Stored]:
    """With one entry for each weight in NF4. `key` is the setting that names the files."""
    joined = dict(tensors)
    for name in [name.removesuffix(f".{_STATE}") for name in tensors if name.endswith(f".{_STATE}")]:
        with refusing(f"{key}: the NF4 weight {name} cannot be read"):
            parts = {part: joined.pop(f"{name}.{part}") for part in _PARTS if f"{name}.{part}" in joined}
            state = json.loads(parts[_STATE].read().numpy().tobytes())
            form, read = nf4.Nf4(state["blocksize"], "nested_absmax" in parts), partial(_read, tensors[name], parts)
            joined[name] = Stored.packed(tuple(state["shape"]), torch.float32, form, read)
    return joined


def _read(codes: Stored, parts: Mapping[str, Stored]) -> torch.Tensor:
    values = {name: stored.read() for name, stored in parts.items()}
    return nf4.pack(codes.read(), nf4.import_bitsandbytes().QuantState.from_dict(values, torch.device("cpu")))
