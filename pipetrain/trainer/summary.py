"""How a training run ended."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from pipetrain.utils.files import select


@dataclass(frozen=True)
class Summary:
    steps: int
    loss: float | None
    eval_loss: float | None
    samples_per_second: float | None
    tokens_per_second: float | None
    stop_signal: int | None = None  # set when a signal ended it early, after a save
    stopped_early: bool = False  # by train.patience or a callback
    best_step: int | None = None  # these four are those of checkpoints/best
    best_metric: str | None = None
    best_mode: str | None = None  # min or max
    best_value: float | None = None
    evaluation: Mapping[str, float] = field(default_factory=dict)  # the last one. Its metrics are attributes too.

    @classmethod
    def of(cls, steps: int, lines: Sequence[Mapping[str, Any]], evaluation: Mapping[str, float], **rest: Any) -> Self:
        """`lines` are the metrics of the latest steps."""

        def median(name: str) -> float | None:
            known = [line[name] for line in lines if line[name] is not None]
            return statistics.median(known) if known else None

        loss = next((line["loss"] for line in reversed(lines) if math.isfinite(line["loss"])), None)
        speeds = median("samples_per_second"), median("tokens_per_second")
        return cls(steps, loss, evaluation.get("eval_loss"), *speeds, evaluation=evaluation, **rest)

    def __getattr__(self, name: str) -> float:
        if name.startswith("eval_") and name in self.evaluation:
            return self.evaluation[name]
        raise AttributeError(f"The summary has no {name}.")

    def to_json(self) -> dict[str, Any]:
        return {
            **select(self, "steps", "loss", "eval_loss"),
            **self.evaluation,
            **select(self, "samples_per_second", "tokens_per_second", "stop_signal", "stopped_early"),
            **select(self, "best_step", "best_metric", "best_mode", "best_value"),
        }
