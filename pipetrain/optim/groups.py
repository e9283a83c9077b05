"""`train.groups`: which parameters are in which group."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from pipetrain.config.schema import TrainConfig
from pipetrain.models.parameter_globs import ParameterGlobs, count_parameters
from pipetrain.utils.errors import RefusedError
from pipetrain.utils.formatting import some


def globs_of(group: Mapping[str, Any]) -> list[str]:
    return [group["match"]] if isinstance(group["match"], str) else group["match"]


def assign_groups(train: TrainConfig, module: nn.Module) -> dict[str, int]:
    """The group of each trained parameter, by its first name. What matches none is in one more group, the last."""
    parameters = ParameterGlobs(module)
    taken: dict[nn.Parameter, int] = {}
    for index, group in enumerate(train.groups):
        key, globs = f"train.groups.{index}", globs_of(group)
        parameters.check(f"{key}.match", globs)
        matched = parameters.matches(globs)
        own = [parameter for parameter in matched if parameter.requires_grad and parameter not in taken]
        if not own:
            cause = _why_empty(train, parameters, matched, taken)
            raise RefusedError(f"{key}: no parameter is left for {_quoted(globs)}. {cause}")
        if train.decay == "matrices" and group.get("weight_decay") and all(each.dim() < 2 for each in own):
            raise RefusedError(
                f"{key}.weight_decay: {_quoted(globs)} has no matrix, so train.decay=matrices decays none of it. "
                "Set train.decay=all, and give weight_decay 0 to a group of what should not decay."
            )
        taken |= dict.fromkeys(own, index)
    return {name: taken.get(at, len(train.groups)) for name, at in module.named_parameters() if at.requires_grad}


def describe_groups(
    train: TrainConfig, module: nn.Module, members: Mapping[str, int], rates: Sequence[float | None]
) -> list[str]:
    parameters, named, lines = ParameterGlobs(module), dict(module.named_parameters()), []
    for index, (group, rate) in enumerate(zip([*train.groups, {}], rates)):
        own = [named[name] for name in members if members[name] == index]
        settings = {"lr": rate} | {key: value for key, value in group.items() if key != "match"}
        shown = "".join(f", {key} {value}" for key, value in settings.items() if value is not None)
        title = f"Group {index}, {_quoted(globs_of(group))}" if group else "In no group"
        ties = parameters.ties(own, globs_of(group)) if group else []
        lines.append(f"{title}: {count_parameters(own)}{shown}." + (f" It also has {some(ties)}." if ties else ""))
    return lines


def _why_empty(
    train: TrainConfig, parameters: ParameterGlobs, matched: Sequence[nn.Parameter], taken: Mapping[nn.Parameter, int]
) -> str:
    first = next((parameter for parameter in matched if parameter in taken), matched[0])
    globs = globs_of(train.groups[taken[first]]) if first in taken else train.freeze
    name = next(iter(parameters.ties([first], globs)), parameters.name(first))
    if first in taken:
        return f"The first match wins, and {_quoted(globs)} comes before it and takes {name}. Reorder or narrow them."
    if first in set(parameters.matches(train.freeze)):
        return f"All that it matches is frozen: train.freeze takes {name}. Remove the group, or narrow train.freeze."
    return f"All that it matches, such as {name}, is frozen by LoRA or by the model's builder."


def _quoted(globs: Sequence[str]) -> str:
    return " or ".join(f"'{glob}'" for glob in globs)
