"""Runs the optimize role on a DeepSpeed engine, which shards the optimizer state over the replicas and may offload it.

The norm, overflow and clipping are settled over the whole mesh beforehand, so DeepSpeed's own are off.
"""

import logging
import os
import warnings
from collections.abc import Container
from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from pipetrain.checkpoint.reader import Checkpoint
from pipetrain.config.schema import Config
from pipetrain.errors import RefusedError, RunError
from pipetrain.launch.world import World
from pipetrain.plan import Plan
from pipetrain.runtime.buckets import FlatBucket
from pipetrain.runtime.optimizer import build_optimizer, inspect_optimizer, parameter_groups
from pipetrain.runtime.optimizer_state import OptimizerState, Piece
from pipetrain.runtime.store import Store
from pipetrain.shard import Shard

_PLACEHOLDER = ""  # a rank with nothing to train still needs an engine, and an engine needs a parameter


class DeepSpeedOptimizer:
    def __init__(self, config: Config, plan: Plan, store: Store, world: World) -> None:
        _check_types(plan, store)
        deepspeed = _import_deepspeed(world)
        self._store, self._replicas = store, world.mesh.dp
        self.peak_lr, fused = inspect_optimizer(config)
        # DeepSpeed moves these into buffers of its own, so the new weights are copied back after each update.
        self._weights = {name: store.tensors[name] for bucket in store.buckets.values() for name in bucket.spans}
        self._weights = {name: weights for name, weights in self._weights.items() if weights.numel()}
        self._weights = self._weights or {_PLACEHOLDER: torch.zeros(1, device=world.device)}
        self._parameters = {name: nn.Parameter(weights.detach()) for name, weights in self._weights.items()}
        # DeepSpeed makes one tensor of each group. A group for each parameter lets it keep its own step count.
        groups = [
            parameter_groups(config, [(parameter, parameter.dim())])[0] for parameter in self._parameters.values()
        ]
        sizes = [parameter.numel() for parameter in self._parameters.values()]
        self._engine = deepspeed.initialize(
            model=nn.ParameterList(self._parameters.values()),
            optimizer=build_optimizer(config, groups, **{"fused": True} if fused else {}),
            mpu=_parallel_groups(world),
            config=_settings(config, sum(sizes)),
            dist_init_required=False,
        )[0]
        self._zero = self._engine.optimizer
        self._optimizer = self._zero.optimizer
        self._parts = {name: group["params"][0] for name, group in zip(self._parameters, self._optimizer.param_groups)}
        self._hidden: dict[torch.Tensor, torch.Tensor | None] = {}
        self._untouched: set[torch.Tensor] = set()
        self._optimizer.register_step_pre_hook(self._hide_untouched)
        self._optimizer.register_step_post_hook(self._restore_untouched)
        self._has_weights = False
        pieces = {}
        for (name, part), size in zip(self._parts.items(), sizes):
            if name != _PLACEHOLDER and (start := world.coordinate.dp * len(part)) < size:
                first_holder = min(plan.stages[stage].pp_rank for stage in store.holdings[name].stages)
                saves = store.speaks_for(name, split=True) and world.coordinate.pp == first_holder
                pieces[name] = Piece(start, part, saves, max(0, start + len(part) - size))
        self._state = OptimizerState(store, self._optimizer, pieces, fused=fused)

    @torch.no_grad()
    def step(self, lr: float, divisor: float, trained: Container[str]) -> None:
        if not self._has_weights:  # they are set, or restored, only after the engine is made
            for name, parameter in self._parameters.items():
                parameter.copy_(self._weights[name])
            self._zero.refresh_fp32_params()
            self._has_weights = True
        for group in self._optimizer.param_groups:
            if group.get("lr") is not None:
                group["lr"] = lr
        self._untouched = {part for name, part in self._parts.items() if name not in trained}
        self._hand_over_gradients(divisor)
        self._engine.step()
        if not self._engine.was_step_applied():
            raise RunError("DeepSpeed skipped an update whose gradients were finite, so the ranks no longer agree.")
        for name, parameter in self._parameters.items():
            self._weights[name].copy_(parameter)

    def _hand_over_gradients(self, divisor: float) -> None:
        """Does for DeepSpeed what its hooks do in a backward pass."""
        places = {name: place for place, name in enumerate(self._parameters)}

        def hand_over(name: str, gradient: torch.Tensor) -> None:
            self._parameters[name].grad = gradient.view_as(self._parameters[name])
            self._zero.process_gradients(self._parameters[name], places[name])

        self._zero.set_gradient_accumulation_boundary(True)
        for bucket in self._store.buckets.values():
            gradients = self._to_average(bucket).div_(divisor)
            for name in filter(places.__contains__, bucket.spans):
                hand_over(name, gradients[bucket.spans[name].start : bucket.spans[name].stop])
        if _PLACEHOLDER in places:
            hand_over(_PLACEHOLDER, torch.zeros_like(self._weights[_PLACEHOLDER]))
        self._engine.allreduce_gradients()

    def _to_average(self, bucket: FlatBucket) -> torch.Tensor:
        """A tensor whose mean over the replicas, which DeepSpeed takes, is the bucket's reduced gradient."""
        if not bucket.split:
            return bucket.owned_gradients
        whole = torch.zeros_like(bucket.weights)
        whole[bucket.owned.start : bucket.owned.stop] = bucket.owned_gradients
        if len(bucket.group.ranks) == self._replicas:
            return whole.mul_(self._replicas)
        bucket.group.all_gather(whole)()  # some parts of a tied weight are on another stage, outside DeepSpeed's group
        return whole

    def _hide_untouched(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        """DeepSpeed gives zeros to what had no gradient, which would decay it and count as a step."""
        for part in self._untouched.intersection(part for group in optimizer.param_groups for part in group["params"]):
            self._hidden[part], part.grad = part.grad, None

    def _restore_untouched(self, *_: Any) -> None:
        while self._hidden:
            part, gradient = self._hidden.popitem()
            part.grad = gradient

    def evaluating(self) -> AbstractContextManager[None]:
        return nullcontext()

    def state_shards(self) -> dict[str, Shard]:
        return self._state.shards()

    def load(self, checkpoint: Checkpoint) -> None:
        self._state.load(checkpoint)


def _check_types(plan: Plan, store: Store) -> None:
    for name in (bucket.parameters[0] for bucket in plan.buckets):
        if (dtype := store.holdings[name].dtype) != torch.float32:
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


def _settings(config: Config, elements: int) -> dict[str, Any]:
    bucket = max(1, min(elements, int(config.mesh.bucket_mb * 2**20) // 4))
    zero = {"stage": max(1, config.mesh.zero), "reduce_bucket_size": bucket, "overlap_comm": False}
    # Its norm is not used, but offload cannot do without it.
    offload = {"offload_optimizer": {"device": "cpu"}}
    extra = offload if config.deepspeed.offload_optimizer else {"compute_grad_norm": False}
    return {
        "train_micro_batch_size_per_gpu": 1,  # it sees only each step's finished gradient
        "gradient_accumulation_steps": 1,
        "gradient_clipping": 0.0,
        "zero_optimization": zero | extra,
        "zero_allow_untested_optimizer": True,  # the planner has tried it on pieces of matrices
        "zero_force_ds_cpu_optimizer": False,
    }


def _parallel_groups(world: World) -> SimpleNamespace:
    """DeepSpeed's `mpu`. Without it, it would average the gradients of different stages.

    Each rank is a whole model to it: it would otherwise meet the other stages once for each parameter group, and
    they have different numbers of those.
    """
    mesh, at = world.mesh, world.coordinate
    parts = [(pp, tp) for pp in range(mesh.pp) for tp in range(mesh.tp)]
    copies = {(pp, tp): world.new_group([mesh.rank(pp, dp, tp) for dp in range(mesh.dp)]) for pp, tp in parts}
    alone = [world.new_group([rank]) for rank in range(mesh.size)][world.rank]
    return SimpleNamespace(
        get_data_parallel_group=lambda: copies[at.pp, at.tp],
        get_data_parallel_rank=lambda: at.dp,
        get_data_parallel_world_size=lambda: mesh.dp,
        get_model_parallel_group=lambda: alone,
        get_model_parallel_rank=lambda: 0,
        get_model_parallel_world_size=lambda: 1,
        get_tensor_model_parallel_rank=lambda: 0,
    )
