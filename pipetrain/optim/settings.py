"""The settings from which an optimizer is built."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from torch import nn

from pipetrain.config.schema import Config, OptimConfig
from pipetrain.ir.program import ParamSpec
from pipetrain.optim.groups import assign_groups


class OptimizerSettings(NamedTuple):
    optim: OptimConfig
    decay: str = "all"  # train.decay
    groups: tuple[Mapping[str, Any], ...] = ({},)  # what each of train.groups sets, and then nothing for the rest
    members: Mapping[str, int] = {}  # each parameter's group

    @classmethod
    def of(cls, config: Config, module: nn.Module | None = None) -> "OptimizerSettings":
        """Without the model, they serve only to try the optimizer on other tensors."""
        train = config.train
        groups = [{key: value for key, value in group.items() if key != "match"} for group in train.groups]
        members = assign_groups(train, module) if groups and module is not None else {}
        has_rest = not members or len(groups) in members.values()
        return cls(config.optim, train.decay, (*groups, {}) if has_rest else tuple(groups), members)

    @property
    def name(self) -> str:
        return self.optim.target["_target_"]

    def group_of(self, name: str) -> int:
        return self.members[name] if len(self.groups) > 1 else 0

    def as_planned(self, specs: Mapping[str, ParamSpec]) -> "OptimizerSettings":
        """A plan may hold a parameter in several parts, under other names."""
        wholes = {name: spec.whole_name(name) for name, spec in specs.items()}
        return self._replace(members={name: self.members[at] for name, at in wholes.items() if at in self.members})

    def only(self, group: int) -> "OptimizerSettings":
        """With every parameter in that group."""
        return OptimizerSettings(self.optim, self.decay, (self.groups[group],))

    def as_arguments(self, group: int) -> "OptimizerSettings":
        """Without groups, and with that group's settings given to the constructor."""
        return OptimizerSettings(replace(self.optim, target=self.optim.target | dict(self.groups[group])), self.decay)
