"""`pipetrain check`: a few steps on the mesh and in plain PyTorch, side by side, with dropout off.

Each step starts from the same weights. Gradients are compared tensor by tensor. The plain optimizer is then given the
mesh's gradients, because Adam would turn the rounding noise of a near-zero gradient into a full-sized update.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist

from pipetrain.checkpoint.boxes import boxes_of
from pipetrain.checkpoint.index import DTYPES, dtype_name
from pipetrain.checkpoint.reader import MODEL_PREFIX
from pipetrain.compiler.eager.planning import EagerStep
from pipetrain.config.schema import Config
from pipetrain.distributed.exchange import gather_json
from pipetrain.distributed.world import World
from pipetrain.eager.draws import Draws
from pipetrain.eager.state import as_built
from pipetrain.ir.shard import Shard, Shards, slices
from pipetrain.models.python_state.copies import Copies
from pipetrain.optim.lr_schedule import LrSchedule
from pipetrain.optim.updater import Scheduled
from pipetrain.runtime.step import StepResult
from pipetrain.trainer.build import KnownCause
from pipetrain.trainer.engine import TrainEngine
from pipetrain.trainer.late_refusals import starting_again
from pipetrain.trainer.reference import PlainLoop
from pipetrain.utils.formatting import some

_STEPS = 3
_MOST_SKIPS = 20  # while fp16 looks for its scale
_OTHER_DIGITS = 1.00002  # a loss scale that makes backward round differently
_PLAIN_LOOPS = ("plain", "alike", "otherwise")

Tensors = Mapping[str, torch.Tensor]


def check(config: Config, world: World) -> bool:
    return starting_again(partial(_check, config, world))


def _check(config: Config, world: World, no_graph: KnownCause | None) -> bool:
    engine = TrainEngine(config, world, dropout=False, no_graph=no_graph)
    engine.start_afresh()
    comparison = _Comparison(engine) if world.rank == 0 else None
    gradients: dict[str, torch.Tensor] = {}

    def keep_gradients(result: StepResult) -> None:
        gradients.clear()
        for name, gradient in _gather(engine.store.gradient_shards(result.trained), world).items():
            gradients[name] = gradient / result.divisor

    engine.stepper.before_update = keep_gradients
    schedule = LrSchedule(config.lr_schedule, engine.optimizer)
    total, updates = engine.loader.total_steps() or _STEPS, 0
    for step in range(1, _STEPS + _MOST_SKIPS + 1):
        lr = schedule.rate(min(step, total), total)
        result = engine.step(step, next(engine.loader), lr)
        weights = _weights(engine)
        everyone = gather_json(engine.stepper.shares, world.control, dict[int, float])
        shares = {index: share for theirs in everyone for index, share in theirs.items()}
        if comparison:
            world.activity = "running the plain PyTorch step"
            comparison.add(step, lr, result, shares, gradients, weights)
        updates += not result.skipped
        if updates == _STEPS:
            break
    with engine.optimizer.evaluating():
        weights = _weights(engine)
    is_equal = torch.tensor(comparison.report(weights) if comparison else True)
    dist.broadcast(is_equal, 0, world.control)  # every launcher exits with its own ranks' result
    return bool(is_equal)


def _weights(engine: TrainEngine) -> dict[str, torch.Tensor]:
    """Without those in NF4, which nothing changes."""
    shards = engine.store.weight_shards(without=engine.compiled.context.settings.quantized)
    return _gather([(key.removeprefix(MODEL_PREFIX), shard) for key, shard in shards], engine.world)


def _gather(shards: Shards, world: World) -> dict[str, torch.Tensor]:
    """Whole tensors, on rank 0."""
    world.activity = "gathering tensors to compare"
    flats = [shard.data.cpu() for _, shard in shards]
    own = [
        (name, dtype_name(at.data.dtype), at.shape, at.offsets, at.sizes, at.start, len(at.data)) for name, at in shards
    ]
    wholes: dict[str, torch.Tensor] = {}
    for rank, theirs in enumerate(gather_json(own, world.control)):
        for index, (name, dtype, shape, offsets, sizes, start, count) in enumerate(theirs):
            data = torch.empty(count, dtype=DTYPES[dtype]) if rank else flats[index]
            if rank and count:
                dist.recv(data.view(torch.uint8), rank, world.control)
            if name not in wholes:
                wholes[name] = data.new_zeros(shape)
            for box in boxes_of(Shard(data, shape, offsets, sizes, start)):
                wholes[name][slices(box.offsets, box.data.shape)] = box.data
    for data in filter(len, flats if world.rank else ()):
        dist.send(data.view(torch.uint8), 0, world.control)
    return {name: whole.to(world.device) for name, whole in wholes.items()}


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def _norm(tensor: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(_widened(tensor)))


def _relative(error: float, size: float) -> float:
    return 0.0 if error <= 0 else error / size if size > 0 and math.isfinite(error) else math.inf


def _on_cpu(tensors: Tensors) -> Tensors:
    return {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}


class _Suspect(NamedTuple):
    """A gradient that differs by more than the limit."""

    plain: torch.Tensor
    error: float
    typical: float  # the norm of a gradient of its size whose elements are like all the step's


class _Step(NamedTuple):
    """What it takes to run a step of the plain loop again."""

    scale: float
    shares: Mapping[int, float]
    weights: Tensors  # after it, if they changed
    suspects: Mapping[str, _Suspect]


class _Comparison:
    def __init__(self, engine: TrainEngine) -> None:
        self._engine = engine
        self._copies: Copies | None = None
        if isinstance(step := engine.compiled, EagerStep):
            built = as_built(step.objective)
            self._copies = Copies(built, (tensor for tensor, _ in built.tensors), "mesh", _PLAIN_LOOPS)
        with self._apart("plain"):
            self._plain = self._plain_loop(engine.config)
        self._start = _on_cpu(self._plain.tensors()) if self._plain.enter_eval_mode else {}
        has_tf32 = engine.config.amp.tf32 and engine.world.device.type == "cuda"  # which has the digits of fp16
        self._tolerance = 1e-3 if engine.config.amp.kind == "fp32" and not has_tf32 else 5e-2
        self._worst: dict[str, tuple[float, str]] = {}
        self._steps: list[_Step] = []
        self._noisy: set[str] = set()
        self._differing_buffers: set[str] = set()  # other than the norms' statistics

    def _plain_loop(self, config: Config) -> PlainLoop:
        engine, device = self._engine, self._engine.world.device
        forms = engine.compiled.context.settings.quantized
        dequantized = {name: engine.model.values[name].as_held(torch.float32, at, device) for name, at in forms.items()}
        draws = Draws(config.train.seed, device, engine.model.streams if engine.plan.dp == 1 else None)
        expects_count = isinstance(engine.compiled, EagerStep) and engine.compiled.wanted.has_count
        return PlainLoop(config, engine.data, device, dequantized, draws if engine.eager_state else None, expects_count)

    @contextmanager
    def _apart(self, loop: str) -> Iterator[None]:
        """A plain loop's model has the classes and globals of this rank's, but must not share their state."""
        if self._copies:
            self._copies.switch(loop)
        yield
        if self._copies:
            self._copies.switch("mesh")

    def _note(self, measure: str, difference: float, place: str) -> None:
        if measure not in self._worst or difference > self._worst[measure][0]:
            self._worst[measure] = difference, place

    def add(
        self, step: int, lr: float, ours: StepResult, shares: Mapping[int, float], gradients: Tensors, weights: Tensors
    ) -> None:
        plain, place, suspects = self._plain, f"step {step}", {}
        before = {name: tensor.clone() for name, tensor in plain.tensors().items()}
        with self._apart("plain"):
            loss, expected = plain.next_gradients(ours.loss_scale, shares)
        norm = math.hypot(*map(_norm, expected.values())) if expected else math.nan
        print(
            f"{place}: loss {ours.loss:.6g} (plain {loss:.6g}), gradient norm {ours.grad_norm:.6g} (plain {norm:.6g})"
        )
        if ours.skipped or not math.isfinite(norm):
            # At the edge of fp16's range, rounding alone decides which side overflows.
            if ours.skipped == math.isfinite(norm) and self._engine.config.amp.kind != "fp16":
                self._note("gradient norm", math.inf, f"{place}, which only one side skips")
        else:
            self._note("loss", _relative(abs(ours.loss - loss), abs(loss)), place)
            self._note("gradient norm", _relative(abs(ours.grad_norm - norm), norm), place)
            suspects = self._compare_gradients(gradients, expected, norm, place)
        if not ours.skipped:
            optimizer = self._engine.optimizer
            factor = lr / optimizer.peak_lr if optimizer.peak_lr else 1.0
            plain.update(gradients, factor, list(map(Scheduled, optimizer.groups, optimizer.scheduled)))
        self._compare_updates(weights, before, place)  # a skipped step still moves the running statistics
        plain.load(weights)
        self._steps.append(_Step(ours.loss_scale, shares, {} if ours.skipped else _on_cpu(weights), suspects))

    def _compare_gradients(self, ours: Tensors, expected: Tensors, norm: float, place: str) -> dict[str, _Suspect]:
        suspects, elements = {}, sum(gradient.numel() for gradient in expected.values())
        for name in sorted(ours.keys() | expected.keys()):
            if name not in ours or name not in expected:
                self._note("gradient", math.inf, f"{name}, which gets one on only one side, {place}")
                continue
            error, size = _norm(ours[name] - expected[name]), _norm(expected[name])
            if error > self._tolerance * size:
                typical = norm * math.sqrt(expected[name].numel() / elements)
                suspects[name] = _Suspect(expected[name].cpu(), error, typical)
            else:
                self._note("gradient", _relative(error, size), f"{name}, {place}")
        return suspects

    def _compare_updates(self, ours: Tensors, before: Tensors, place: str) -> None:
        self._note("update", 0.0, place)
        quantized = self._engine.compiled.context.settings.quantized
        for name, tensor in (item for item in self._plain.tensors().items() if item[0] not in quantized):
            expected, got, start = (_widened(at.to(tensor.device)) for at in (tensor, ours[name], before[name]))
            if not torch.allclose(expected, got, rtol=0, atol=0, equal_nan=True):
                # Storing the new weight rounds it, which can be much beside a small update.
                rounding = 2 * torch.finfo(torch.float32).eps * _norm(start) if tensor.is_floating_point() else 0.0
                error = _norm(got - expected) - rounding
                difference = _relative(error, _norm(expected - start))
                self._note("update", difference, f"{name}, {place}")
                held = self._engine.compiled.param_specs.buffers.get(name)
                if difference > self._tolerance and held and not held.statistic and (held.changes or self._copies):
                    self._differing_buffers.add(name)

    def _judge_suspects(self) -> None:
        """A difference is rounding noise only if plain PyTorch shows as much when it rounds otherwise.

        A repeat that rounds alike must show none, or else the model's state or its random draws could pass for noise.
        """
        config = self._engine.config
        with self._apart("alike"):
            alike = self._repeat(config, 1.0)
        with self._apart("otherwise"):
            otherwise = self._repeat(replace(config, amp=replace(config.amp, kind="fp32", level="O1")), _OTHER_DIGITS)
        # A GPU's kernels sum in no fixed order, so there a gradient that should be 0 does not repeat.
        jitter = self._tolerance if self._engine.world.device.type == "cuda" else 0.0
        for number, step in enumerate(self._steps, 1):
            for name, (plain, error, typical) in step.suspects.items():
                noise = otherwise[number, name]
                repeats = alike[number, name] <= self._tolerance * max(_norm(plain), jitter * typical)
                # Where a gradient should be 0 it has no true digit, and two samples of its noise may differ widely.
                is_nothing = _norm(plain) <= 10 * noise and error <= self._tolerance**1.5 * typical
                if repeats and (is_nothing or error <= 3 * noise) and noise < math.inf:
                    self._noisy.add(name)
                else:
                    self._note("gradient", _relative(error, _norm(plain)), f"{name}, step {number}")

    def _repeat(self, config: Config, scale: float) -> dict[tuple[int, str], float]:
        """Runs the plain steps again on a new model. For each step and suspect, how far the gradient then lies off."""
        world, distances = self._engine.world, {}
        plain = self._plain_loop(config)
        for number, step in enumerate(self._steps, 1):
            world.activity = f"repeating plain PyTorch's step {number}"
            gradients = plain.next_gradients(step.scale * scale, step.shares)[1]
            for name, (before, _, _) in step.suspects.items():
                distances[number, name] = _norm(gradients[name].cpu() - before) if name in gradients else math.inf
            plain.load(step.weights)
        return distances

    def report(self, weights: Tensors) -> bool:
        """`weights` are those that the mesh evaluates with."""
        if self._plain.enter_eval_mode:
            self._plain.enter_eval_mode()
            self._compare_updates(weights, self._start, "in the optimizer's eval mode")
        del self._plain  # to make room for the repeats
        if any(step.suspects for step in self._steps):
            self._judge_suspects()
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
        elif not is_equal and self._engine.compiled.is_random:
            print("The model draws random numbers besides dropout, and the two sides draw different ones.")
        if self._engine.world.mesh.size("dp") > 1 and (own := sorted(self._differing_buffers)):
            print(f"The model's own code updates {some(own)}. With dp above 1, such a buffer is replica 0's.")
        print("Equal." if is_equal else "NOT equal.", flush=True)
        return is_equal
