"""How a training run ended."""

from dataclasses import dataclass
from typing import Any

from pipetrain.utils.files import select


@dataclass(frozen=True)
class Summary:
    steps: int
    loss: float | None
    eval_loss: float | None
    samples_per_second: float | None
    tokens_per_second: float | None
    stop_signal: int | None = None  # set when a signal ended it early, after a save

    def to_json(self) -> dict[str, Any]:
        return select(self, "steps", "loss", "eval_loss", "samples_per_second", "tokens_per_second", "stop_signal")
