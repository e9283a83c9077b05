"""Follows the sizes that depend on values, as that of `losses[mask]` does, through the ops of an eager call."""

from typing import Any

import torch

from pipetrain.eager.nodes import ACTIVATIONS, PICKED, Node

_SELECTING = ("masked_select", "nonzero", "argwhere", "unique", "unique_consecutive", "pack_padded_sequence")
PICKS = frozenset((*_SELECTING, "getitem", "where"))
_PUTTING = ("setitem", "index_put", "index_add", "index_copy", "index_fill", "masked_scatter", "scatter", "copy")
_REDUCING = ("sum", "nansum", "mean", "max", "min", "amax", "amin", "logsumexp", "norm", "var", "std", "getitem")


def follow_pick(node: Node) -> Node | None:
    """Sets its `picked`. If it picks by a mask that follows from no activation, returns that size as a `read`."""
    mask, node.picked = _picking(node) or (None, _inherited(node))
    node.flags = node.flags & ~PICKED | PICKED * (node.picked is not None)
    if mask is None or mask.flags & ACTIVATIONS:
        return None
    return Node("read", (None, node.picked), {}, [mask], torch.Size(), torch.int64, mask.flags & ~PICKED)


def _picking(node: Node) -> tuple[Node, int] | None:
    """The mask, and how many elements it picks."""
    if not node.shape or node.name not in PICKS:
        return None
    if node.name != "getitem":
        is_pick = node.name != "where" or len(node.args) + len(node.kwargs) == 1
        return (node.inputs[-1], node.shape[0]) if is_pick and not (node.output and node.name != "where") else None
    index: Any = node.args[1] if type(node.args[1]) is tuple else node.args[1:]
    for place, item in enumerate(index):
        if isinstance(item, Node) and item.dtype == torch.bool and item.shape:
            kept = [at is None or type(at) is slice for at in index]
            dim = -1 - sum(kept[place:]) if ... in index[:place] else sum(kept[:place])
            return item, node.shape[min(dim, len(node.shape) - 1)]
    return None


def _inherited(node: Node) -> int | None:
    sources = node.inputs[:1] if node.name.startswith(_PUTTING) else node.inputs
    for source in sources if node.shape else ():
        if (size := source.picked) is None:
            continue
        if node.name == "cat":
            return node.shape[node.argument(1, "dim", "axis") or 0]
        is_reduced = node.name in _REDUCING and source is sources[0]
        if node.shape.count(size) >= (source.shape.count(size) if is_reduced else 1):
            return size
        if node.name == "view":
            return node.shape[0]
    return None
