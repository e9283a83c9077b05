"""Runs the optimize role on a DeepSpeed engine, which shards the optimizer state over the replicas and may offload it.

The norm, overflow and clipping are settled over the whole mesh beforehand, so DeepSpeed's own are off.
"""

import logging
import os
import warnings
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from pipetrain.checkpoint.reader import Checkpoint
from pipetrain.config.schema import DeepSpeedConfig
from pipetrain.distributed.world import World
from pipetrain.ir.bucket_policy import bucket_policy
from pipetrain.ir.plan import Plan
from pipetrain.ir.program import gradient_dtype
from pipetrain.ir.shard import Shards
from pipetrain.optim.optimizer import inspect_optimizer, make_updater, start_state
from pipetrain.optim.optimizer_state import OptimizerState, StateShard
from pipetrain.optim.settings import OptimizerSettings
from pipetrain.optim.updater import Scheduled
from pipetrain.runtime.buckets import FlatBucket
from pipetrain.runtime.param_store import MasterShard, ParamStore
from pipetrain.utils.errors import RefusedError, RunError

_PLACEHOLDER = ""  # a rank with nothing to train still needs an engine, and an engine needs a parameter


class _Delegate(torch.optim.Optimizer):
    """What DeepSpeed takes for the optimizer. It passes each flat part on to `update`.

    DeepSpeed replaces an optimizer's tensors and steps it once for each group, which few but torch's own survive.
    """

    def __init__(self, parameters: Mapping[str, nn.Parameter], update: Callable[[str, torch.Tensor], None]) -> None:
        # DeepSpeed makes one tensor of each group.
        super().__init__([{"params": [parameter], "name": name} for name, parameter in parameters.items()], {"lr": 0})
        self._update = update

    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            self._update(group["name"], group["params"][0].grad)


class DeepSpeedOptimizer:
    def __init__(self, config: OptimizerSettings, own: DeepSpeedConfig, bucket_mb: float, store: ParamStore) -> None:
        plan, world = store.plan, store.world
        _check_types(plan, store)
        deepspeed = _import_deepspeed(world)
        self._config, self._store = config.as_planned(store.param_specs), store
        # Where the weights are sharded already, DeepSpeed takes this rank's shards for a whole model of one replica.
        self._has_shards = bucket_policy(world.mesh, plan.zero).shard_weights
        self._replicas = world.mesh.size("dp")
        pieces = {piece[0]: piece for bucket in store.buckets.values() for piece in bucket.pieces()}
        self._traits = inspect_optimizer(config)
        self.peak_lr = self._lr = self._traits.peak_lr
        self.groups = self._traits.groups
        self.scheduled: Sequence[Mapping[str, Any]] = ()
        self._trained: Container[str] = ()
        # DeepSpeed moves these into buffers of its own, so the new weights are copied back after each update.
        self._weights = {name: store.tensors[name] for bucket in store.buckets.values() for name in bucket.spans}
        if self._has_shards:
            self._weights = {name: weights for name, _, weights, _ in pieces.values()}
        # It takes the first for the model's dtype, and keeps gradients in fp32 apart only if that is another.
        by_width = sorted(self._weights.items(), key=lambda item: item[1].element_size())
        self._weights = {name: weights for name, weights in by_width if weights.numel()}
        self._weights = self._weights or {_PLACEHOLDER: torch.zeros(1, device=world.device)}
        self._parameters = {name: nn.Parameter(weights.detach()) for name, weights in self._weights.items()}
        elements = sum(parameter.numel() for parameter in self._parameters.values())
        is_half = any(spec.has_master for spec in store.param_specs.values())
        shards_gradients = any(each.policy.shard_gradients for each in plan.buckets)
        self._engine = deepspeed.initialize(
            model=nn.ParameterList(self._parameters.values()),
            optimizer=_Delegate(self._parameters, self._update),
            mpu=_parallel_groups(world, self._has_shards),
            # Its stage 2 would round the gradients to the weights' dtype.
            config=_settings(own, bucket_mb, 2 if shards_gradients and not is_half else 1, elements),
            dist_init_required=False,
        )[0]
        self._zero = self._engine.optimizer
        self._pieces: dict[str, StateShard] = {}
        self._state: OptimizerState | None = None
        at = world.coordinate
        for group in self._zero.optimizer.param_groups:
            name, (part,) = group["name"], group["params"]
            start, size, self._device = at["dp"] * len(part), self._weights[name].numel(), part.device
            if name != _PLACEHOLDER and self._has_shards:
                saves = store.speaks_for(name, sharded=True)
                store.masters[name] = MasterShard(part.detach()[:size], pieces[name][1], saves)
            elif name != _PLACEHOLDER and start < size:
                first_holder = min(plan.stages[stage].pp_rank for stage in store.param_specs[name].stages)
                saves = store.speaks_for(name, sharded=True) and at["pp"] == first_holder
                store.masters[name] = MasterShard(part.detach()[: size - start], start, saves)  # the rest is padding

    @torch.no_grad()
    def _start(self) -> OptimizerState:
        """The weights are set, or restored, only after the engine is made, and a constructor may copy them."""
        if self._state is None:
            for name, (weights, start, saves) in self._store.masters.items():
                shapes = {name: self._store.param_specs[name].shape}
                updater = make_updater(self._config, {name: weights}, shapes, fused=self._traits.can_fuse)
                self._pieces[name] = StateShard(updater, start, saves)
            self._state = start_state(self._config, self._store, self._pieces, self._device)
        return self._state

    @torch.no_grad()
    def step(self, lr: float, divisor: float, trained: Container[str]) -> None:
        self._start()
        self._lr, self._trained = lr, trained
        self._hand_over_gradients(divisor)
        self._engine.step()
        if not self._engine.was_step_applied():
            raise RunError("DeepSpeed skipped an update whose gradients were finite, so the ranks no longer agree.")
        self._copy_back()

    def _update(self, name: str, gradient: torch.Tensor) -> None:
        """DeepSpeed gives zeros to what had no gradient, which would decay it and count as a step."""
        if name in self._pieces:
            updater = self._pieces[name].updater
            gradients = {name: gradient[: len(updater.weights[name])]} if name in self._trained else {}
            updater.step(gradients, self._lr, self.peak_lr, list(map(Scheduled, self.groups, self.scheduled)))

    def _copy_back(self) -> None:
        for name, parameter in self._parameters.items():
            self._weights[name].copy_(parameter.detach())

    def _hand_over_gradients(self, divisor: float) -> None:
        """Does for DeepSpeed what its hooks do in a backward pass."""
        places = {name: place for place, name in enumerate(self._parameters)}

        def hand_over(name: str, gradient: torch.Tensor) -> None:
            self._parameters[name].grad_dtype = gradient.dtype
            self._parameters[name].grad = gradient.view_as(self._parameters[name])
            self._zero.process_gradients(self._parameters[name], places[name])

        self._zero.set_gradient_accumulation_boundary(True)
        for bucket in self._store.buckets.values():
            if self._has_shards:
                for name, _, _, gradient in (piece for piece in bucket.pieces() if piece[0] in places):
                    hand_over(name, gradient.div_(divisor))
                continue
            gradients = self._to_average(bucket).div_(divisor)
            for name in filter(places.__contains__, bucket.spans):
                hand_over(name, gradients[bucket.spans[name].start : bucket.spans[name].stop])
        if _PLACEHOLDER in places:
            hand_over(_PLACEHOLDER, torch.zeros_like(self._weights[_PLACEHOLDER]))
        self._engine.allreduce_gradients()

    def _to_average(self, bucket: FlatBucket) -> torch.Tensor:
        """A tensor whose mean over the replicas, which DeepSpeed takes, is the bucket's reduced gradient."""
        if not bucket.policy.shard_optimizer:
            return bucket.owned_gradients
        whole = bucket.new_gradients()
        whole[bucket.owned.start : bucket.owned.stop] = bucket.owned_gradients
        if len(bucket.group.ranks) == self._replicas:
            return whole.mul_(self._replicas)
        bucket.group.all_gather(whole)()  # some parts of a tied weight are on another stage, outside DeepSpeed's group
        return whole

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        if not self._traits.has_eval_mode:
            yield
            return
        self._start()
        with ExitStack() as stack:
            for piece in self._pieces.values():
                stack.enter_context(piece.updater.evaluating())
            self._gather()
            yield
        self._gather()

    @torch.no_grad()
    def _gather(self) -> None:
        self._zero.update_lp_params()
        self._copy_back()
        for bucket in self._store.buckets.values():
            if self._has_shards and bucket.policy.gather_after_update:
                bucket.group.all_gather(bucket.weights)()

    def state_shards(self) -> Shards:
        return self._start().shards()

    def load(self, checkpoint: Checkpoint, settings: Mapping[str, Any]) -> None:
        self._start().load(checkpoint, settings)


def _check_types(plan: Plan, store: ParamStore) -> None:
    for name in (bucket.parameters[0] for bucket in plan.buckets if bucket.is_trained):
        if gradient_dtype(dtype := store.param_specs[name].dtype) != torch.float32:
            raise RefusedError(
                f"train.engine=deepspeed: {name} is {dtype}, but DeepSpeed keeps its master weights in float32. "
                "Use train.engine=native."
            )


def _import_deepspeed(world: World) -> Any:
    os.environ["DS_ACCELERATOR"] = world.device.type
    os.environ["LOCAL_RANK"] = str(world.device.index or 0)  # DeepSpeed takes it for the device's index
    try:
        import deepspeed
    except ImportError as error:
        raise RefusedError(f"train.engine=deepspeed: DeepSpeed cannot be imported ({error}). Install it.") from error
    if (found := deepspeed.get_accelerator().device_name()) != world.device.type:
        raise RefusedError(
            f"train.engine=deepspeed: DeepSpeed was already set up for {found}, but this run is on "
            f"{world.device.type}. Set DS_ACCELERATOR={world.device.type} in the environment."
        )
    warnings.filterwarnings("ignore", ".*all_gather_into_tensor", FutureWarning)  # about its call, not the user's
    deepspeed.utils.logger.setLevel(logging.ERROR)
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # slow to build, and used only for inference
    deepspeed.init_distributed(world.backend, verbose=False)
    return deepspeed


def _settings(own: DeepSpeedConfig, bucket_mb: float, stage: int, elements: int) -> dict[str, Any]:
    bucket = max(1, min(elements, int(bucket_mb * 2**20) // 4))
    zero = {"stage": stage, "reduce_bucket_size": bucket, "overlap_comm": False}
    # Its norm is not used, but offload cannot do without it.
    offload = {"offload_optimizer": {"device": "cpu"}}
    extra = offload if own.offload_optimizer else {"compute_grad_norm": False}
    return {
        "train_micro_batch_size_per_gpu": 1,  # it sees only each step's finished gradient
        "gradient_accumulation_steps": 1,
        "gradient_clipping": 0.0,
        "fp16": {"enabled": False, "loss_scale": 1},  # it scales for fp16 weights even so
        "zero_optimization": zero | extra,
        "zero_allow_untested_optimizer": True,  # the planner has tried it on pieces of matrices
        "zero_force_ds_cpu_optimizer": False,
    }


def _parallel_groups(world: World, has_shards: bool) -> SimpleNamespace:
    """DeepSpeed's `mpu`. Without it, it would average the gradients of different stages.

    Each rank is a whole model to it: it would otherwise meet the other stages once for each parameter group, and
    they have different numbers of those.
    """
    alone = [world.new_group([rank]) for rank in range(world.mesh.size())][world.rank]
    replicas = alone if has_shards else world.axis_group("dp")
    return SimpleNamespace(
        get_data_parallel_group=lambda: replicas,
        get_data_parallel_rank=replicas.rank,
        get_data_parallel_world_size=replicas.size,
        get_model_parallel_group=lambda: alone,
        get_model_parallel_rank=lambda: 0,
        get_model_parallel_world_size=lambda: 1,
        get_tensor_model_parallel_rank=lambda: 0,
    )
