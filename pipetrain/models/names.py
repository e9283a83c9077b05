"""The names that a module gives its tensors."""

from collections.abc import Iterable

from torch import Tensor, nn


def named_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Every parameter and buffer, a tied one under its first name."""
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


def state_keys(module: nn.Module) -> dict[str, list[str]]:
    """For each of `named_tensors` that is saved, its `state_dict` keys; a tied tensor has several."""
    names = {id(tensor): name for name, tensor in named_tensors(module).items()}
    keys: dict[str, list[str]] = {}
    for key, value in module.state_dict(keep_vars=True).items():
        if id(value) in names:
            keys.setdefault(names[id(value)], []).append(key)
    # A state_dict hook may leave a parameter out, or put something computed in its place. It is still not lost.
    return keys | {name: [name] for name, _ in module.named_parameters() if name not in keys}


def some(names: Iterable[str], limit: int = 4) -> str:
    """A few of the names, for a message."""
    listed = list(names)
    return ", ".join(listed[:limit]) + (f" and {len(listed) - limit} more" if len(listed) > limit else "")
