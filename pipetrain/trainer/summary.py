"""How a training run ended."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Summary:
    steps: int
    loss: float | None
    eval_loss: float | None
    samples_per_second: float | None
    tokens_per_second: float | None
    stop_signal: int | None = None  # set when a signal ended it early, after a save
