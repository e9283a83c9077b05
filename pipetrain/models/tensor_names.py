"""The names that a module gives its tensors."""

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
