"""What the runner asks of a rank's stages, whether they run a graph's programs or the model's own Python."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch

from pipetrain.eager.loss_weight import Weighing
from pipetrain.ir.plan import Job
from pipetrain.ir.program import BoundMicrobatch
from pipetrain.runtime.sharded_buckets import ShardedBuckets

Scalars = Sequence[tuple[float, float]]  # each microbatch's seed and share
Fetched = tuple[BoundMicrobatch, dict[str, torch.Tensor]]


class StageExecutor(Protocol):
    """It holds a microbatch's values from one job to the next."""

    trained: set[str] | None  # the parameters that have got a gradient in this step, unless the variants tell
    weighings: Sequence[Weighing]  # of the microbatches whose weights this rank has found in this step

    def begin(self, step: int, jobs: Sequence[Job], microbatches: Sequence[BoundMicrobatch], scalars: Scalars) -> None:
        """Before the first of the rank's `jobs`."""

    def prepare(self, job: Job) -> list[Callable[[], None]]:
        """What computes the stage's values that all microbatches share."""

    def drop_prepared(self) -> None:
        """An update makes them stale."""

    def collect(self, job: Job, source: int) -> None:
        """Waits for what the job needs from the stage `source`."""

    def compute(self, job: Job, during: Sequence[Job], sharded: ShardedBuckets) -> None:
        """Runs a forward or backward job, and has `sharded` run ZeRO's collectives `during` it."""

    def send(self, job: Job) -> None: ...

    def receive(self, job: Job) -> None: ...

    def free(self, job: Job) -> None: ...

    def end(self) -> list[Fetched]:
        """After the last job. Returns what the microbatches have for the host."""
