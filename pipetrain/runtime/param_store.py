"""All the tensors that last on one rank: its parameters, gradients and buffers."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from pipetrain.distributed.groups import Groups
from pipetrain.distributed.world import World
from pipetrain.ir.nodes import Source
from pipetrain.ir.plan import Plan
from pipetrain.ir.program import ParamSpec, ParamSpecs
from pipetrain.ir.shard import Shard, slices
from pipetrain.runtime.buckets import FlatBucket
from pipetrain.runtime.statistics import SharedBuffers


class ParamStore:
    def __init__(self, plan: Plan, param_specs: ParamSpecs, world: World, groups: Groups) -> None:
        self.param_specs = param_specs.parameters | param_specs.buffers
        self.resident: dict[str, Any] = {}
        self.buckets: dict[int, FlatBucket] = {}
        self.plan, self.world = plan, world
        mesh, here = world.mesh, world.coordinate["pp"]
        for index, bucket in enumerate(plan.buckets):
            group = groups.copies(self._pp_ranks(bucket.stages))
            if here in self._pp_ranks(bucket.stages):
                shapes = {name: self.param_specs[name].local_shape(mesh) for name in bucket.parameters}
                dtype = self.param_specs[bucket.parameters[0]].dtype
                self.buckets[index] = FlatBucket(shapes, dtype, world.device, group, self.resident, bucket.policy)
        self.tensors: dict[str, torch.Tensor] = {}
        for kind, table in ((Source.PARAMETER, param_specs.parameters), (Source.BUFFER, param_specs.buffers)):
            for name, held in table.items():
                if here in self._pp_ranks(held.stages):
                    if kind.key(name) not in self.resident:
                        shape = held.local_shape(mesh)
                        self.resident[kind.key(name)] = torch.empty(shape, dtype=held.dtype, device=world.device)
                    self.tensors[name] = self.resident[kind.key(name)]
        changing = [name for name, held in param_specs.buffers.items() if held.changes]
        replicas = [groups.copies([pp]) for pp in range(mesh.size("pp"))] if changing and mesh.size("dp") > 1 else None
        own = {name: self.tensors[name] for name in changing if name in self.tensors}
        self.shared_buffers = SharedBuffers(own, self.param_specs, replicas[here]) if replicas and own else None

    def _pp_ranks(self, stages: Iterable[int]) -> list[int]:
        return sorted({self.plan.stages[stage].pp_rank for stage in stages})

    def fill(self, materialize: Callable[[Iterable[str]], Iterator[tuple[str, torch.Tensor]]]) -> None:
        for name, whole in materialize(list(self.tensors)):
            box = self.param_specs[name].local_box(self.world.mesh, self.world.rank)
            self.tensors[name].copy_(whole[slices(*box)])

    def shard(self, name: str, data: torch.Tensor, start: int = 0) -> Shard:
        """`data` as a range of this rank's part of a tensor that is laid out like `name`."""
        held: ParamSpec = self.param_specs[name]
        offsets, sizes = held.local_box(self.world.mesh, self.world.rank)
        return Shard(data.view(-1), held.shape, offsets, sizes, start)

    def speaks_for(self, name: str, *, sharded: bool = False) -> bool:
        """Whether this rank is the one to save a tensor, of all that hold it. The parts of a `sharded` one differ."""
        held, at = self.param_specs[name], self.world.coordinate
        first = dict.fromkeys(at, 0) | {"pp": self._pp_ranks(held.stages)[0]}
        differing = {*held.placements, *(("pp", "dp") if sharded else ())}
        return all(at[axis] == first[axis] for axis in at if axis not in differing)

    def weight_shards(self) -> dict[str, Shard]:
        return {name: self.shard(name, tensor) for name, tensor in self.tensors.items() if self.speaks_for(name)}

    def gradient_shards(self) -> dict[str, Shard]:
        """Valid between the reduction and the update."""
        return {
            name: self.shard(name, gradient, start)
            for bucket in self.buckets.values()
            for name, start, _, gradient in bucket.pieces()
            if self.speaks_for(name, sharded=bucket.policy.shard_optimizer)
        }
