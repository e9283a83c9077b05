"""`model.quantize`: which weights are held in NF4."""

from collections.abc import Collection, Container

import torch
from torch import nn

from pipetrain.ir.nf4 import Nf4, import_bitsandbytes
from pipetrain.models.hf.modules import fp32_parameters, is_transformers
from pipetrain.models.model import Model
from pipetrain.utils.errors import RefusedError


def nf4_weights(model: Model, quantize: str | None, kept: Container[nn.Parameter]) -> dict[str, Nf4]:
    """`kept` are the parameters that stay in fp32. Files that are in NF4 already decide for themselves."""
    if not quantize and not any(stored.nf4 for files in model.files for stored in files.tensors.values()):
        return {}
    cause = "model.quantize=nf4" if quantize else "model.name is stored in NF4, which"
    frozen = {name: weight for name, weight in model.module.named_parameters() if not weight.requires_grad}
    linear = _linear_weights(model.module)
    forms = {name: stored[0] for name in frozen if (stored := model.values[name].nf4)}
    forms = forms or {
        name: linear[weight] for name, weight in frozen.items() if weight in linear and weight not in kept
    }
    if not forms:
        raise RefusedError(
            f"{cause} holds frozen linear weights in 4 bits, but this model has none. "
            "Set model.lora.rank, which freezes the model and trains adapters."
        )
    import_bitsandbytes()
    return forms


def check_nf4_mesh(quantized: Collection[str], tp: int) -> None:
    if quantized and tp > 1:
        raise RefusedError("NF4 weights cannot be divided along mesh.tp. Set mesh.tp=1, and raise mesh.pp instead.")


def describe_nf4(model: Model, quantized: Container[str]) -> list[str]:
    frozen = {name: weight.numel() for name, weight in model.module.named_parameters() if not weight.requires_grad}
    count = sum(size for name, size in frozen.items() if name in quantized)
    return [f"NF4 holds {count:,} of the {sum(frozen.values()):,} frozen parameters."] if count else []


def _linear_weights(module: nn.Module) -> dict[nn.Parameter, Nf4]:
    """Those that transformers would quantise, and in the same way, so that adapters open on its base.

    It leaves out the vocabulary head, what another kind of module shares, what it keeps in fp32 under fp16, and
    adapters, which `train.freeze` may have frozen.
    """
    linear, others = {}, fp32_parameters(module, torch.float16)
    for member in module.modules():
        is_transposed = type(member).__name__ == "Conv1D"  # transformers' other linear layer
        for name, weight in member.named_parameters(recurse=False):
            is_matrix = name == "weight" and weight.dtype == torch.float32 and weight.dim() == 2 and weight.numel()
            if is_matrix and (is_transposed or isinstance(member, nn.Linear)):
                linear[weight] = Nf4(transposed=is_transposed)
            else:
                others.add(weight)
        if is_transformers(member) and (head := member.get_output_embeddings()) is not None:  # type: ignore[operator]
            others.update(head.parameters())
        if adapters := tuple(getattr(member, "adapter_layer_names", ())):
            others.update(weight for name, weight in member.named_parameters() if name.startswith(adapters))
    return {weight: form for weight, form in linear.items() if weight not in others}
