"""What surrounds the jobs of a step: weighing microbatches, agreeing on overflow and the norm, and the update."""

import math
import resource
import signal
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist

from pipetrain.checkpoint.reader import Checkpoint
from pipetrain.codegen.microbatch_weight import Counts, WeightCounter, check_agreement
from pipetrain.config.metric_names import Asked
from pipetrain.config.schema import AmpConfig, TrainConfig
from pipetrain.distributed.exchange import all_gather_json
from pipetrain.eager.loss_weight import Weighing, check_step
from pipetrain.ir.nodes import Source
from pipetrain.ir.plan import Kind, Plan
from pipetrain.ir.program import BoundMicrobatch
from pipetrain.ir.shard import Shards
from pipetrain.metrics import selection
from pipetrain.runtime.executor import Fetched
from pipetrain.runtime.runner import Runner
from pipetrain.runtime.scaler import PATIENCE, Scaler
from pipetrain.utils.errors import RunError

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class OptimizerBackend(Protocol):
    """What runs the optimize role."""

    peak_lr: float
    groups: list[dict[str, Any]]  # the settings of each of train.groups, and then of the other parameters, if any
    scheduled: Sequence[Mapping[str, Any]]  # what a torch scheduler sets in each for the next step, in place of `lr`

    def step(self, lr: float, divisor: float, trained: Container[str]) -> None: ...

    def evaluating(self) -> AbstractContextManager[None]:
        """Within it the weights are those to evaluate with. Collective."""
        ...

    def state_shards(self) -> Shards: ...

    def load(self, checkpoint: Checkpoint, settings: Mapping[str, Any]) -> None:
        """`settings` are this run's, as a checkpoint records them."""
        ...


@dataclass
class StepResult:
    """The same on every rank."""

    loss_scale: float = 1.0
    loss: float = math.nan
    grad_norm: float = math.nan
    skipped: bool = False
    metrics: dict[str, float] = field(default_factory=dict)
    tokens: int = 0
    samples: int = 0  # of an evaluation
    peak_memory_bytes: int = 0
    stop_signal: int | None = None
    divisor: float = 1.0  # turns what is in the gradient buffers into the gradient of the step's loss
    trained: frozenset[str] = frozenset()

    def as_evaluation(self) -> dict[str, float]:
        """The loss and the metrics, under the names that are recorded."""
        return {f"eval_{name}": value for name, value in {"loss": self.loss, **self.metrics}.items()}


class StepAbandoned(Exception):
    """On every rank, before anything has changed, because one of them has asked for it."""


class _Weighed(NamedTuple):
    bound: BoundMicrobatch
    weight: float  # its part of the step's total
    factor: float  # of its loss


class Stepper:
    def __init__(
        self,
        runner: Runner,
        optimizer: OptimizerBackend,
        amp: AmpConfig,
        train: TrainConfig,
        outputs: Sequence[str],
        asked: Asked,
    ) -> None:
        store, plan, world = runner.store, runner.store.plan, runner.store.world
        self.scaler = Scaler.start(amp)
        self.before_update: Callable[[StepResult], None] | None = None  # may look at the reduced gradients
        self.shares: dict[int, float] = {}  # of the latest step's weight, for this replica's microbatches by index
        self._plan, self._store, self._runner, self._optimizer = plan, store, runner, optimizer
        self._world, self._amp, self._train = world, amp, train
        self._metrics = {mode: selection.select_metrics(outputs, asked, training=mode) for mode in (True, False)}
        self._names = ["loss", "weight", *selection.total_names(self._metrics[False])]
        self._totals = torch.zeros(len(self._names), dtype=torch.float64, device=world.device)
        store.resident.update(zip(map(Source.TOTAL.key, self._names), self._totals))
        self._trainable = [name for bucket in plan.buckets if bucket.is_trained for name in bucket.parameters]
        self._count = WeightCounter()

    def train(
        self, step: int, microbatches: Sequence[BoundMicrobatch], lr: float, abandons: bool = False
    ) -> StepResult:
        weighed, expected, trained = self._weigh(microbatches, abandons)
        result = StepResult(loss_scale=self.scaler.scale, trained=trained)
        self.shares = {bound.index: factor / expected for bound, _, factor in weighed}

        def sync_scale() -> None:
            squares, weight = self._agree(result, self._host_totals(microbatches, weighed), training=True)
            result.skipped = not (weight > 0 and math.isfinite(squares))
            if weight > 0:
                result.divisor = result.loss_scale * weight / expected
                result.grad_norm = math.sqrt(squares) / result.divisor
                self.scaler.update(self._amp, overflowed=result.skipped)
            if self.scaler.hopeless_steps >= PATIENCE:
                raise RunError(self._explain_overflow(step))

        def optimize() -> None:
            if self.before_update:
                self.before_update(result)
            if not result.skipped:
                limit = self._train.clip_norm
                clipping = 1.0 if limit is None else max(1.0, (result.grad_norm + 1e-6) / limit)
                self._optimizer.step(lr, result.divisor * clipping, result.trained)
            for bucket in self._store.buckets.values():
                bucket.clear_gradients()

        # A graph that finds its weight late multiplies its seed by that weight itself.
        scalars = [
            (result.loss_scale * (1.0 if bound.variant.late_weight else factor) / expected, factor)
            for bound, _, factor in weighed
        ]
        closing = {Kind.SYNC_SCALE: sync_scale, Kind.OPTIMIZE: optimize}
        if buffers := self._store.sharing:
            buffers.begin()
        self._runner.run(self._plan, step, [at.bound for at in weighed], scalars, closing)
        if buffers:
            buffers.share(self._plan.microbatches * self._world.mesh.size("dp"))
        return result

    def evaluate(
        self, plan: Plan, batches: Iterable[Sequence[BoundMicrobatch]], take: Callable[[list[Fetched]], None]
    ) -> StepResult:
        """After each batch, every rank passes to `take` what it has fetched."""
        totals = torch.zeros(3, dtype=torch.float64)
        first = None
        for number, microbatches in enumerate(batches):
            counted = [(bound, self._count(bound)) for bound in microbatches]
            first = first or next((counts for _, counts in counted), None)
            weighed = _weighed(counted, first)
            totals += self._host_totals(microbatches, weighed)
            scalars = [(0.0, at.factor) for at in weighed]
            take(self._runner.run(plan, -number, [at.bound for at in weighed], scalars, {}))
        result = StepResult()
        self._world.activity = "finishing an evaluation"
        self._agree(result, totals, training=False)
        return result

    def _weigh(
        self, microbatches: Sequence[BoundMicrobatch], abandons: bool
    ) -> tuple[list[_Weighed], float, frozenset[str]]:
        """The microbatches that count, their total weight, which the loss scale needs early, and what they train."""
        counted = [(bound, self._count(bound)) for bound in microbatches]
        everyone = {bound.index: counts for bound, counts in counted}
        must_compare = not all(counts.stands_alone(self._train.microbatch_samples) for _, counts in counted)
        weighed = _weighed(counted, None)
        total = sum(at.weight for at in weighed)
        trained = frozenset[str]().union(*{at.bound.variant.trained for at in weighed})
        if self._world.mesh.size("dp") > 1:
            self._world.activity = "weighing a step"
            own = [total if self._leads_replica() else 0.0, must_compare, *(at in trained for at in self._trainable)]
            agreed = torch.tensor([abandons, *own], dtype=torch.float64)
            dist.all_reduce(agreed, group=self._world.control)
            abandons, total, must_compare, *flags = agreed.tolist()
            trained = frozenset(name for name, flag in zip(self._trainable, flags) if flag)
            if must_compare:
                gathered = all_gather_json(everyone, self._world.control, dict[int, Counts])
                everyone = {index: counts for theirs in gathered for index, counts in theirs.items()}
        if abandons:
            raise StepAbandoned
        if must_compare:
            check_agreement(everyone.values())
            weighed = _weighed(counted, everyone[0])
            total = sum(counts.weight(everyone[0]) for counts in everyone.values())
        return weighed if total else [], total, trained

    def _leads_replica(self) -> bool:
        return (self._world.coordinate["pp"], self._world.coordinate["tp"]) == (0, 0)

    def _host_totals(self, microbatches: Sequence[BoundMicrobatch], weighed: Sequence[_Weighed]) -> torch.Tensor:
        """The weight known early, all shares, and the tokens."""
        early = sum(weight for bound, weight, _ in weighed if not bound.variant.late_weight)
        totals = [early, sum(at.factor for at in weighed), sum(bound.tokens for bound in microbatches)]
        return torch.tensor(totals, dtype=torch.float64) * self._leads_replica()

    def _agree(self, result: StepResult, host_totals: torch.Tensor, *, training: bool) -> tuple[float, float]:
        """The step's one wait on the device and one collective over the whole mesh.

        Returns the gradients' sum of squares, which is not finite if any rank overflowed, and the step's weight.
        """
        world, mesh = self._world, self._world.mesh
        squares = self._totals.new_zeros(1)
        for index, bucket in self._store.buckets.items() if training else ():
            is_sharded = "tp" in self._store.param_specs[self._plan.buckets[index].parameters[0]].placements
            copies = 1 if is_sharded else mesh.size("tp")
            squares += torch.stack(list(bucket.squared_norms())).double().sum() / copies
        memory = torch.zeros(self._world.mesh.size(), dtype=torch.float64)
        memory[world.rank] = _peak_memory(world.device)
        stops = torch.tensor([training and world.stop_signal == number for number in _SIGNALS])
        late = self._runner.stages.trained if training else None
        flags = torch.tensor([] if late is None else [name in late for name in self._trainable])
        weighings = self._runner.stages.weighings if training else ()
        doubts = torch.tensor([not all(weighing.stands_alone for weighing in weighings)])
        parts = [squares, self._totals / mesh.size("tp"), host_totals, memory, stops, flags, doubts]
        agreed = torch.cat([torch.cat(parts[:2]).cpu(), *parts[2:]])
        self._totals.zero_()
        if self._world.mesh.size() > 1:
            dist.all_reduce(agreed, group=world.control)
        sums = agreed.split([len(part) for part in parts])
        (total_squares,), totals, (early, shares, tokens), peaks, stopped, reached = map(torch.Tensor.tolist, sums[:-1])
        if sums[-1].item():  # eager stages have found weights that must be compared, which is still before the update
            check_step([at for theirs in all_gather_json(weighings, world.control, list[Weighing]) for at in theirs])
        result.trained |= {name for name, count in zip(self._trainable, reached) if count}
        named = dict(zip(self._names, totals))
        weight = early + named["weight"]
        if weight > 0:
            result.loss = named["loss"] / weight
        result.metrics = selection.compute(self._metrics[training], named, weight, shares)
        result.tokens, result.peak_memory_bytes = int(tokens), int(max(peaks))
        result.stop_signal = next((int(number) for number, count in zip(_SIGNALS, stopped) if count), None)
        return total_squares, weight

    def _explain_overflow(self, step: int) -> str:
        own = [
            (self._store.param_specs[name].stages[-1], self._trainable.index(name))
            for bucket in self._store.buckets.values()
            for name, _, _, gradient in bucket.pieces()
            if not gradient.abs().square().sum().isfinite()
        ]
        found = [tuple(item) for items in all_gather_json(own, self._world.control) for item in items]
        # It spreads towards the first stage, so the last one is nearest to the cause.
        stage, index = max(found, default=(0, None))
        where = "" if index is None else f" The last stage affected is stage {stage}, at {self._trainable[index]}."
        advice = "Lower optim.lr, and look for NaN in the data."
        if self._amp.kind == "fp16":
            advice = f"The loss scale is at amp.min_scale. Try amp=bf16 or amp.keep_fp32. {advice}"
        return f"The gradients were not finite in {PATIENCE} steps in a row, up to step {step}.{where} {advice}"


def _weighed(counted: Iterable[tuple[BoundMicrobatch, Counts]], first: Counts | None) -> list[_Weighed]:
    """The microbatches that add to the loss."""
    weights = ((bound, counts, counts.weight(first)) for bound, counts in counted)
    return [_Weighed(bound, weight, factor) for bound, counts, weight in weights if (factor := counts.factor(weight))]


def _peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
