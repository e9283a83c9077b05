"""What an op reads, writes and would return, found without running it."""

from typing import Any

import torch
from torch import Tensor

from pipetrain.utils.torch_private import schema_of, tree_leaves, tree_map_only


def meta_result(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The op's result with meta tensors for the new ones; None if that takes the inputs' values."""
    twins: list[tuple[Tensor, Tensor]] = []

    def twin(tensor: Tensor) -> Tensor:
        twins.append((torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta"), tensor))
        return twins[-1][0]

    meta_args, meta_kwargs = tree_map_only(Tensor, twin, (args, kwargs))
    if any(argument.name == "device" for argument in schema_of(op).arguments):
        meta_kwargs["device"] = torch.device("meta")
    try:
        result = op(*meta_args, **meta_kwargs)
    except Exception:  # if the op is at fault, running it for real gives the user the usual error
        return None
    if not all(isinstance(at, Tensor) and at.is_meta and at.layout == torch.strided for at in tree_leaves(result)):
        return None
    if any(meta.shape != tensor.shape for meta, tensor in twins):  # an `out=` tensor was resized
        return None
    originals = {id(meta): tensor for meta, tensor in twins}
    return tree_map_only(Tensor, lambda meta: originals.get(id(meta), meta), result)


def written_tensors(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    arguments = schema_of(op).arguments
    values = dict(zip((argument.name for argument in arguments), args)) | kwargs
    # Batch norm updates its running statistics without declaring it.
    names = [a.name for a in arguments if (a.alias_info and a.alias_info.is_write) or a.name.startswith("running_")]
    return tensors_in([values.get(name) for name in names])


def fills_storage(tensor: Tensor) -> bool:
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return tensor.nbytes == tensor.untyped_storage().nbytes() and tensor.detach().permute(order).is_contiguous()


def generator_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Generator:
    return next((x for x in (*args, *kwargs.values()) if isinstance(x, torch.Generator)), torch.default_generator)


def is_plain(tensor: Tensor) -> bool:
    ordinary = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    return ordinary and tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_quantized


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]
