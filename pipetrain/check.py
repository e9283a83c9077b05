"""`pipetrain check`: a few steps on the mesh and in plain PyTorch, side by side, with dropout off.

Each step starts from the same weights. Gradients are compared tensor by tensor. The plain optimizer is then given the
mesh's gradients, because Adam would turn the rounding noise of a near-zero gradient into a full-sized update.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from pipetrain import lr_schedule
from pipetrain.config.schema import Config
from pipetrain.data.loader import Position
from pipetrain.launch.world import World
from pipetrain.plain_loop import PlainLoop
from pipetrain.runtime.stepper import Outcome
from pipetrain.shard import Shard
from pipetrain.training import Training

_STEPS = 3
_MOST_SKIPS = 20  # while fp16 looks for its scale

Tensors = Mapping[str, torch.Tensor]


def check(config: Config, world: World) -> bool:
    training = Training(config, world, dropout=False)
    training.start_afresh()
    comparison = _Comparison(training) if world.rank == 0 else None
    gradients: dict[str, torch.Tensor] = {}

    def keep_gradients(outcome: Outcome) -> None:
        gradients.clear()
        for name, gradient in _gather(training.store.gradient_shards(), world).items():
            if name in outcome.trained:
                gradients[name] = gradient / outcome.divisor

    training.stepper.before_update = keep_gradients
    batches, updates = training.batches(Position()), 0
    for step in range(1, _STEPS + _MOST_SKIPS + 1):
        lr = lr_schedule.rate(config.lr_schedule, training.engine.peak_lr, step, max(training.total_steps, step))
        outcome = training.step(step, next(batches), lr)
        weights = _gather(training.store.weight_shards(), world)
        if comparison:
            world.activity = "running the plain PyTorch step"
            comparison.add(step, lr, outcome, gradients, weights)
        updates += not outcome.skipped
        if updates == _STEPS:
            break
    dist.barrier(world.control)
    return comparison.report() if comparison else True


def _gather(shards: Mapping[str, Shard], world: World) -> dict[str, torch.Tensor]:
    """Whole tensors, on rank 0."""
    world.activity = "gathering tensors to compare"
    own = {name: dataclasses.replace(shard, data=shard.data.to("cpu", copy=True)) for name, shard in shards.items()}
    everyone: Any = [None] * world.mesh.size if world.rank == 0 else None
    dist.gather_object(own, everyone, dst=0, group=world.control)
    wholes: dict[str, torch.Tensor] = {}
    for name, shard in (item for theirs in everyone or () for item in theirs.items()):
        if name not in wholes:
            wholes[name] = shard.data.new_zeros(shard.shape)
        box = wholes[name][tuple(slice(at, at + size) for at, size in zip(shard.offsets, shard.sizes))]
        flat = box.flatten()
        flat[shard.start : shard.start + len(shard.data)] = shard.data
        box.copy_(flat.view(shard.sizes))
    return {name: whole.to(world.device) for name, whole in wholes.items()}


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def _norm(tensor: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(_widened(tensor)))


def _relative(error: float, size: float) -> float:
    return 0.0 if error <= 0 else error / size if size > 0 and math.isfinite(error) else math.inf


class _Comparison:
    def __init__(self, training: Training) -> None:
        self._training = training
        self._plain = PlainLoop(training.config, training.data, training.world.device, training.world.mesh.dp)
        self._tolerance = 1e-3 if training.config.amp.kind == "fp32" else 5e-2
        self._worst: dict[str, tuple[float, str]] = {}
        self._noisy: set[str] = set()

    def _note(self, measure: str, difference: float, place: str) -> None:
        if measure not in self._worst or difference > self._worst[measure][0]:
            self._worst[measure] = difference, place

    def add(self, step: int, lr: float, ours: Outcome, gradients: Tensors, weights: Tensors) -> None:
        plain, place = self._plain, f"step {step}"
        before = {name: tensor.clone() for name, tensor in plain.tensors().items()}
        loss, expected = plain.next_gradients(ours.loss_scale)
        norm = math.hypot(*map(_norm, expected.values())) if expected else math.nan
        print(
            f"{place}: loss {ours.loss:.6g} (plain {loss:.6g}), gradient norm {ours.grad_norm:.6g} (plain {norm:.6g})"
        )
        if ours.skipped or not math.isfinite(norm):
            # At the edge of fp16's range, rounding alone decides which side overflows.
            if ours.skipped == math.isfinite(norm) and self._training.config.amp.kind != "fp16":
                self._note("gradient norm", math.inf, f"{place}, which only one side skips")
            if not ours.skipped:
                plain.update(gradients, lr)
        else:
            self._note("loss", _relative(abs(ours.loss - loss), abs(loss)), place)
            self._note("gradient norm", _relative(abs(ours.grad_norm - norm), norm), place)
            self._compare_gradients(gradients, expected, before, ours.loss_scale, place)
            plain.update(gradients, lr)
            self._compare_updates(weights, before, place)
        plain.load(weights)

    def _compare_gradients(self, ours: Tensors, expected: Tensors, before: Tensors, scale: float, place: str) -> None:
        rounded_otherwise: Tensors | None = None
        for name in sorted(ours.keys() | expected.keys()):
            if name not in ours or name not in expected:
                self._note("gradient", math.inf, f"{name}, which gets one on only one side, {place}")
                continue
            error, size = _norm(ours[name] - expected[name]), _norm(expected[name])
            if error > self._tolerance * size:
                rounded_otherwise = rounded_otherwise or self._plain.repeat_rounded_otherwise(before, scale)
                if error <= 3 * _norm(rounded_otherwise[name] - expected[name]):
                    self._noisy.add(name)
                    continue
            self._note("gradient", _relative(error, size), f"{name}, {place}")

    def _compare_updates(self, ours: Tensors, before: Tensors, place: str) -> None:
        self._note("update", 0.0, place)
        for name, tensor in self._plain.tensors().items():
            expected, got, start = map(_widened, (tensor, ours[name], before[name]))
            if not torch.equal(expected, got):
                # Storing the new weight rounds it, which can be much beside a small update.
                rounding = 2 * torch.finfo(torch.float32).eps * _norm(start) if tensor.is_floating_point() else 0.0
                error = _norm(got - expected) - rounding
                self._note("update", _relative(error, _norm(expected - start)), f"{name}, {place}")

    def report(self) -> bool:
        print(f"Largest relative differences from plain PyTorch (limit {self._tolerance:g}):")
        for measure, (difference, place) in self._worst.items():
            print(f"  {measure:<14} {difference:9.2e}" + (f"  {place}" if difference else ""))
        if self._noisy:
            print(
                f"  {len(self._noisy)} gradients, such as {min(self._noisy)}, are left out as rounding noise: "
                "plain PyTorch differs from itself about as much when it rounds otherwise."
            )
        is_equal = "loss" in self._worst and all(at <= self._tolerance for at, _ in self._worst.values())
        if "loss" not in self._worst:
            print("No step made an update, so nothing was compared.")
        elif not is_equal and self._training.planner.is_random:
            print("The model draws random numbers besides dropout, and the two sides draw different ones.")
        print("Equal." if is_equal else "NOT equal.", flush=True)
        return is_equal
