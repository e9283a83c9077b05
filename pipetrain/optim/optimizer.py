"""Runs any torch optimizer on this rank's parts of the flat buffers."""

from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import nn

from pipetrain.checkpoint.reader import Checkpoint
from pipetrain.config import instantiate
from pipetrain.config.schema import Config
from pipetrain.data.seeding import globals_kept
from pipetrain.ir.shard import Shards
from pipetrain.optim.groups import describe_groups
from pipetrain.optim.nested import tensors_by_path
from pipetrain.optim.optimizer_state import OptimizerState, StateShard, StateShards
from pipetrain.optim.settings import OptimizerSettings
from pipetrain.optim.updater import Scheduled, Updater, has_eval_mode, is_optimizer, with_wrapped
from pipetrain.runtime.param_store import MasterShard, ParamStore
from pipetrain.utils.errors import RefusedError

Shapes = Mapping[str, tuple[int, ...]]

_SAMPLE_SHAPES = {"matrix": (5, 7), "vector": (11,)}
_PRICED_SIDE = 256  # large enough for optimizers that factor or quantise only large matrices


def build_optimizer(config: OptimizerSettings, parameters: Any, **extra: Any) -> torch.optim.Optimizer:
    """`parameters` are tensors or groups. An optimizer that has modes is left in train mode."""
    parameters = list(parameters)
    if len(parameters) == 1 and isinstance(parameters[0], dict) and parameters[0].keys() == {"params"}:
        parameters = parameters[0]["params"]  # as `model.parameters()` gives them, which is all that some take
    try:
        optimizer = instantiate.build("optim", config.optim.target, _copied(parameters), **extra)
    except RefusedError as refusal:
        try:
            optimizer = instantiate.build("optim", config.optim.target, _of_both_kinds(parameters), **extra)
        except RefusedError:
            raise refusal from refusal.__cause__
    if not is_optimizer(optimizer):
        raise RefusedError(f"optim._target_ built a {type(optimizer).__name__}, not a torch.optim.Optimizer.")
    if has_eval_mode(optimizer):
        optimizer.train()
    return optimizer


def _copied(parameters: list[Any]) -> list[Any]:
    """A constructor writes into the groups that it is given."""
    return [dict(item) if isinstance(item, dict) else item for item in parameters]


def _of_both_kinds(parameters: list[Any]) -> list[Any]:
    """Adds an idle matrix and vector: an optimizer with a part for each may fail on a rank that holds one kind."""
    is_grouped = isinstance(parameters[0], dict)
    first = parameters[0]["params"][0] if is_grouped else parameters[0]
    idle = [first.new_ones(shape).requires_grad_() for shape in _SAMPLE_SHAPES.values()]
    for parameter in idle:
        parameter.grad = torch.zeros_like(parameter)
    return [*_copied(parameters), *([{"params": idle}] if is_grouped else idle)]


def parameter_groups(
    config: OptimizerSettings, tensors: Mapping[str, torch.Tensor], shapes: Shapes
) -> list[dict[str, Any]]:
    """`tensors` are parts of the parameters that have the whole `shapes`."""
    members: dict[tuple[int, bool], list[torch.Tensor]] = {}
    for name, tensor in tensors.items():
        is_exempt = config.decay == "matrices" and len(shapes[name]) < 2
        members.setdefault((config.group_of(name), is_exempt), []).append(tensor)
    return [
        {**config.groups[index], "params": members[index, is_exempt]} | ({"weight_decay": 0.0} if is_exempt else {})
        for index, is_exempt in sorted(members)
    ]


def make_updater(
    config: OptimizerSettings, weights: Mapping[str, torch.Tensor], shapes: Shapes, *, fused: bool = False
) -> Updater:
    """`weights` are parts of the parameters that have the whole `shapes`."""
    parameters = {name: tensor.detach().requires_grad_() for name, tensor in weights.items()}
    groups = parameter_groups(config, parameters, shapes)
    optimizer = build_optimizer(config, groups, **{"fused": True} if fused else {})
    members = {name: config.group_of(name) for name in parameters}
    return Updater(optimizer, parameters, members, trusted=config.optim.kind != "custom")


class Traits(NamedTuple):
    peak_lr: float  # `optim.lr`, or if that is 0 the first group's that is not. 0 if it has no rate
    groups: list[dict[str, Any]]  # all the settings of each
    can_fuse: bool  # whether it may be built with `fused=True`
    has_eval_mode: bool
    takes_vectors: bool


def inspect_optimizer(config: OptimizerSettings) -> Traits:
    tensors = [torch.ones(shape, requires_grad=True) for shape in _SAMPLE_SHAPES.values()]
    with globals_kept():
        try:
            sample, takes_vectors = build_optimizer(config, tensors), True
        except RefusedError:  # as Muon does
            sample, takes_vectors = build_optimizer(config, tensors[:1]), False
    rates = [at.get("lr") for at in (config.optim.target, getattr(sample, "defaults", {}), *sample.param_groups)]
    peak = float(next(filter(None, [*rates, *(group.get("lr") for group in config.groups)]), 0.0))
    defaults: dict[str, Any] = {}
    for each in with_wrapped(sample):
        defaults = {**each.param_groups[0], **getattr(each, "defaults", {})} | defaults
    defaults = {key: value for key, value in defaults.items() if key not in ("params", "param_names")}
    defaults["lr"] = float(next(filter(None, rates), 0.0))
    is_adam = type(sample) in (torch.optim.Adam, torch.optim.AdamW)
    is_chosen = {"fused", "foreach", "differentiable"} & set(config.optim.target).union(*config.groups)
    can_fuse = is_adam and not is_chosen and config.name.startswith("torch.optim.")
    groups = [defaults | dict(group) for group in config.groups]
    return Traits(peak, groups, can_fuse, has_eval_mode(sample), takes_vectors)


def group_notes(config: Config, module: nn.Module) -> list[str]:
    """Each group's size and rate, for the user. Refuses groups that do not fit the model."""
    if not config.train.groups:
        return []
    settings = OptimizerSettings.of(config, module)
    traits = inspect_optimizer(settings)
    rates = [group["lr"] if traits.peak_lr else None for group in traits.groups]
    return describe_groups(config.train, module, settings.members, rates)


def start_state(
    config: OptimizerSettings, store: ParamStore, pieces: StateShards, device: torch.device
) -> OptimizerState:
    """For the `pieces` that this rank updates on `device`."""
    if config.optim.kind == "custom":
        with globals_kept():
            _check_groups(config, store, pieces)
    return OptimizerState(config, store, pieces, lambda group: _stepped_sample(config.only(group), device))


def _stepped_sample(config: OptimizerSettings, device: torch.device) -> Updater:
    takes_vectors = inspect_optimizer(config).takes_vectors
    shapes = {name: shape for name, shape in _SAMPLE_SHAPES.items() if takes_vectors or len(shape) > 1}
    generator = torch.Generator().manual_seed(0)
    values = {name: torch.randn(2, *shape, generator=generator).to(device) for name, shape in shapes.items()}
    with globals_kept():
        sample = make_updater(config, {name: both[0].clone() for name, both in values.items()}, shapes)
        sample.step({name: both[1] for name, both in values.items()}, 1.0, 1.0)
    return sample


def state_ratio(config: OptimizerSettings) -> float:
    """The optimizer's state for each byte of weights, as one step on a matrix shows it, in the group that has most."""
    return max(_state_ratio(config.as_arguments(group)) for group in range(len(config.groups)))


def _state_ratio(config: OptimizerSettings) -> float:
    if config.optim.kind == "sgd":
        return float(bool(config.optim.target.get("momentum")))
    if config.optim.kind == "adamw":
        return 2.0 + bool(config.optim.target.get("amsgrad"))
    matrix = torch.eye(_PRICED_SIDE)
    with globals_kept():
        sample = make_updater(config, {"matrix": matrix}, {"matrix": matrix.shape})
        sample.step({"matrix": matrix + 1}, 1.0, 1.0)
    held = {id(tensor): tensor.nbytes for _, tensor in tensors_by_path(sample.state())}
    return round(sum(held.values()) / matrix.nbytes, 2)


def _check_groups(config: OptimizerSettings, store: ParamStore, pieces: StateShards) -> None:
    """An optimizer may group by sizes that `check_optimizer` has not tried, so it is shown the model's own."""
    trained = {name for bucket in store.plan.buckets if bucket.is_trained for name in bucket.parameters}
    shapes = {name: held.shape for name, held in store.param_specs.items() if name in trained}
    is_whole = all(piece.updater.weights[name].shape == shapes[name] for name, piece in pieces.items())
    if is_whole and shapes.keys() <= store.tensors.keys():
        return
    try:
        whole = make_updater(config, {name: torch.empty(at, device="meta") for name, at in shapes.items()}, shapes)
    except Exception:  # its constructor needs values
        return
    for name, piece in pieces.items():
        if (ours := piece.updater.settings(name)) != (wanted := whole.settings(name)):
            raise RefusedError(
                f"{config.name} gives {name} the settings {wanted} in the whole model, but {ours} "
                "in one rank's part of it. Use mesh.zero=0, mesh.tp=1 and train.engine=native, and mesh.pp=1 if it "
                "goes by a parameter's place in the model."
            )


class NativeOptimizer:
    def __init__(self, config: OptimizerSettings, store: ParamStore) -> None:
        self._config, self._store, self._device = config.as_planned(store.param_specs), store, store.world.device
        self._traits = inspect_optimizer(config)
        self.peak_lr, self.groups = self._traits.peak_lr, self._traits.groups
        self.scheduled: Sequence[Mapping[str, Any]] = ()
        self._starts: dict[str, tuple[int, bool]] = {}
        weights: dict[str, torch.Tensor] = {}
        self._gradients: dict[str, torch.Tensor] = {}
        for bucket in store.buckets.values():
            bucket.keep_masters()
            for name, start, weights[name], self._gradients[name] in bucket.pieces():
                self._starts[name] = start, store.speaks_for(name, sharded=bucket.policy.shard_optimizer)
                if store.param_specs[name].has_master:
                    store.masters[name] = MasterShard(weights[name], *self._starts[name])
        self._weights = {name: weights[name] for name in store.param_specs if name in weights}  # in the model's order
        # The fused kernel also unscales and clips, in the same pass over memory.
        self._fused = self._traits.can_fuse and not any(tensor.is_complex() for tensor in weights.values())

    @cached_property
    def _built(self) -> tuple[Updater, OptimizerState] | None:
        """Made at first use, when the weights are set, because a constructor may copy them."""
        if not self._weights:
            return None
        shapes = {name: self._store.param_specs[name].shape for name in self._weights}
        updater = make_updater(self._config, self._weights, shapes, fused=self._fused)
        pieces = {name: StateShard(updater, *self._starts[name]) for name in self._weights}
        return updater, start_state(self._config, self._store, pieces, self._device)

    def step(self, lr: float, divisor: float, trained: Container[str]) -> None:
        """Updates with the gradients divided by `divisor`. What is not in `trained` had none, and is left alone."""
        if self._built is None:
            return
        updater = self._built[0]
        if divisor != 1 and self._fused:
            updater.optimizer.grad_scale = torch.full((), divisor, device=self._device)
        elif divisor != 1:
            for bucket in self._store.buckets.values():
                bucket.owned_gradients.div_(divisor)
        gradients = {name: at for name, at in self._gradients.items() if name in trained}
        updater.step(gradients, lr, self.peak_lr, list(map(Scheduled, self.groups, self.scheduled)))
        if divisor != 1 and self._fused:
            del updater.optimizer.grad_scale
        for bucket in self._store.buckets.values():
            bucket.round_masters()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        if not self._traits.has_eval_mode:
            yield
            return
        with self._built[0].evaluating() if self._built else nullcontext():
            self._gather()
            yield
        self._gather()

    def _gather(self) -> None:
        for bucket in self._store.buckets.values():
            bucket.round_masters()
            if bucket.policy.gather_after_update:
                bucket.group.all_gather(bucket.weights)()

    def state_shards(self) -> Shards:
        return self._built[1].shards() if self._built else []

    def load(self, checkpoint: Checkpoint, settings: Mapping[str, Any]) -> None:
        if self._built:
            self._built[1].load(checkpoint, settings)
