"""`train.freeze`."""

from collections.abc import Sequence

from torch import nn

from pipetrain.models.parameter_globs import ParameterGlobs, count_parameters
from pipetrain.utils.errors import RefusedError
from pipetrain.utils.formatting import some


def freeze(module: nn.Module, globs: Sequence[str]) -> None:
    for parameter in ParameterGlobs(module).matches(globs) if globs else ():
        parameter.requires_grad_(False)


def check_freezing(module: nn.Module, globs: Sequence[str]) -> list[str]:
    """For the finished model. The result is for the user's notes."""
    if not globs:
        return []
    parameters = ParameterGlobs(module)
    parameters.check("train.freeze", globs)
    frozen = parameters.matches(globs)
    ties = parameters.ties(frozen, globs)
    tied = f" It also freezes {some(ties)}." if ties else ""
    if not any(parameter.requires_grad for parameter in module.parameters()):
        raise RefusedError(f"train.freeze leaves no parameter to train.{tied} Narrow its globs.")
    return [f"train.freeze matches {count_parameters(frozen)}.{tied}"]
