"""Which modules train in train mode, and which stay in the eval mode that their builder left them in."""

from itertools import chain

from torch import nn

from pipetrain.models.hf.modules import is_transformers


def left_in_eval(model: nn.Module) -> list[nn.Module]:
    """The modules that are in eval mode on purpose: a frozen teacher or batch norm, or a dropout that was switched off.

    A model that is itself in eval mode has none, as that is how `from_pretrained` returns one.
    """
    return _inside(model) if model.training else []


def start_training(model: nn.Module, kept: list[nn.Module]) -> None:
    model.train()  # which the model may override
    for module in kept:
        module.training = False


def _inside(parent: nn.Module) -> list[nn.Module]:
    # A dropout beside trained layers that are in eval mode too was only swept along with them.
    is_swept = any(not module.training and _is_trained(module) for module in (parent, *parent.children()))
    kept: list[nn.Module] = []
    for child in parent.children():
        if not child.training and not _is_trained(child):
            if not is_swept or next(chain(child.parameters(), child.buffers()), None) is not None:
                kept += [module for module in child.modules() if not module.training]
        elif child.training or not is_transformers(child):
            kept += _inside(child)
    return kept


def _is_trained(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())
