"""All the tensors that last on one rank: its parameters, gradients and buffers."""

from collections.abc import Container, Iterable, Mapping
from typing import Any, NamedTuple

import torch

from pipetrain.checkpoint.reader import MODEL_PREFIX, NF4_PREFIX, Checkpoint
from pipetrain.distributed.groups import Groups
from pipetrain.distributed.world import World
from pipetrain.ir.nodes import Source
from pipetrain.ir.plan import Plan
from pipetrain.ir.program import ParamSpec, ParamSpecs
from pipetrain.ir.shard import Shard, Shards, slices
from pipetrain.models.weights import Stored
from pipetrain.runtime.buckets import FlatBucket
from pipetrain.runtime.statistics import SharedBuffers


class MasterShard(NamedTuple):
    """An optimizer's own copy of the range of a parameter that this rank updates."""

    data: torch.Tensor
    start: int
    saves: bool


class ParamStore:
    def __init__(self, plan: Plan, param_specs: ParamSpecs, world: World, groups: Groups) -> None:
        self.param_specs = param_specs.parameters | param_specs.buffers
        self.resident: dict[str, Any] = {}
        self.buckets: dict[int, FlatBucket] = {}
        self.masters: dict[str, MasterShard] = {}  # the optimizer adds them, before any weight is set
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
                        shape = (held.local_bytes(mesh),) if held.nf4 else held.local_shape(mesh)
                        dtype = torch.uint8 if held.nf4 else held.dtype
                        self.resident[kind.key(name)] = torch.empty(shape, dtype=dtype, device=world.device)
                    self.tensors[name] = self.resident[kind.key(name)]
        changing = [name for name, held in param_specs.buffers.items() if held.changes]
        replicas = [groups.copies([pp]) for pp in range(mesh.size("pp"))] if changing and mesh.size("dp") > 1 else None
        own = {name: self.tensors[name] for name in changing if name in self.tensors}
        self.shared_buffers = SharedBuffers(own, self.param_specs, replicas[here]) if replicas and own else None

    def _pp_ranks(self, stages: Iterable[int]) -> list[int]:
        return sorted({self.plan.stages[stage].pp_rank for stage in stages})

    def whole_name(self, name: str) -> str:
        return self.param_specs[name].whole_name(name)

    def fill(self, values: Mapping[str, Stored]) -> None:
        """Sets those of this rank's tensors that `values` has. It reads one at a time."""
        parts: dict[str, list[str]] = {}
        for name in self.tensors:
            parts.setdefault(self.whole_name(name), []).append(name)
        for whole_name in filter(values.__contains__, parts):
            self.world.activity = "loading the weights"
            if form := self.param_specs[parts[whole_name][0]].nf4:
                self.tensors[whole_name].copy_(values[whole_name].in_nf4(form, self.world.device))
            else:
                self._set(parts[whole_name], values[whole_name].read())

    def _set(self, names: list[str], whole: torch.Tensor) -> None:
        for name in names:
            part = whole[slices(*self.param_specs[name].local_box(self.world.mesh, self.world.rank))]
            self.tensors[name].copy_(part)
            if master := self.masters.get(name):
                master.data.view(-1).copy_(part.reshape(-1)[master.start :][: master.data.numel()])

    def load(self, checkpoint: Checkpoint, values: Mapping[str, Stored]) -> None:
        """`values` are all the checkpoint's weights. Where it can, a rank reads only its own part of one."""
        names = {
            name: MODEL_PREFIX + self.whole_name(name)
            for name in self.tensors
            if MODEL_PREFIX + self.whole_name(name) in checkpoint.tensors and not self.param_specs[name].nf4
        }
        checkpoint.load((key, self.shard(name, self.tensors[name])) for name, key in names.items())
        checkpoint.load((names[name], self.shard(name, *at[:2])) for name, at in self.masters.items() if name in names)
        loaded = set(map(self.whole_name, names))
        self.fill({name: stored for name, stored in values.items() if name not in loaded})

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

    def weight_shards(self, without: Container[str] = ()) -> Shards:
        """Under their keys in a checkpoint. Master weights stand for the half-precision ones that they give."""
        shards = []
        for name, tensor in self.tensors.items():
            spec, whole_name = self.param_specs[name], self.whole_name(name)
            if spec.has_master:
                if (master := self.masters.get(name)) and master.saves:
                    shards.append((MODEL_PREFIX + whole_name, self.shard(name, master.data, master.start)))
            elif spec.nf4 and self.speaks_for(name) and whole_name not in without:
                shards.append((NF4_PREFIX + whole_name, Shard.whole(tensor)))
            elif self.speaks_for(name) and whole_name not in without:
                shards.append((MODEL_PREFIX + whole_name, self.shard(name, tensor)))
        return shards

    def gradient_shards(self, trained: Container[str]) -> Shards:
        """Valid between the reduction and the update."""
        return [
            (self.whole_name(name), self.shard(name, gradient, start))
            for bucket in self.buckets.values()
            for name, start, _, gradient in bucket.pieces()
            if name in trained and self.speaks_for(name, sharded=bucket.policy.shard_optimizer)
        ]
