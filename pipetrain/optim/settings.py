"""The settings from which an optimizer is built."""

from typing import NamedTuple

from pipetrain.config.schema import Config, OptimConfig


class OptimizerSettings(NamedTuple):
    optim: OptimConfig
    decay: str = "all"  # train.decay

    @classmethod
    def of(cls, config: Config) -> "OptimizerSettings":
        return cls(config.optim, config.train.decay)

    @property
    def name(self) -> str:
        return self.optim.target["_target_"]
