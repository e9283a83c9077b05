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
from pipetrain.runtime.buckets import FlatBucket, FlatWeights, LocalShape
from pipetrain.runtime.statistics import SharedBuffers, Sharing
from pipetrain.utils.phases import phase


class MasterShard(NamedTuple):
    """An optimizer's own copy of the range of a parameter that this rank updates."""

    data: torch.Tensor
    start: int
    saves: bool


class ParamStore:
    def __init__(self, plan: Plan, param_specs: ParamSpecs, world: World, groups: Groups) -> None:
        self.specs, self.param_specs = param_specs, param_specs.parameters | param_specs.buffers
        self.resident: dict[str, Any] = {}
        self.weights: dict[int, FlatWeights] = {}  # all this rank's buckets
        self.buckets: dict[int, FlatBucket] = {}  # those that are trained
        self.masters: dict[str, MasterShard] = {}  # the optimizer adds them, before any weight is set
        self.plan, self.world = plan, world
        mesh, here = world.mesh, world.coordinate["pp"]
        for index, bucket in enumerate(plan.buckets):
            group = groups.copies(self._pp_ranks(bucket.stages))
            if here in self._pp_ranks(bucket.stages):
                shapes = {name: self._local_shape(name) for name in bucket.parameters}
                given = shapes, self._dtype(bucket.parameters[0]), world.device, group, self.resident, bucket.policy
                if bucket.is_trained:
                    self.weights[index] = self.buckets[index] = FlatBucket(*given)
                else:
                    self.weights[index] = FlatWeights(*given)
        in_buckets = {name: flat for flat in self.weights.values() for name in flat.spans}
        self.tensors: dict[str, torch.Tensor] = {}  # without padding, and only a range where weights are sharded
        self._starts: dict[str, int] = {}  # of those ranges
        for kind, table in ((Source.PARAMETER, param_specs.parameters), (Source.BUFFER, param_specs.buffers)):
            for name, held in table.items():
                if name in in_buckets:
                    self.tensors[name], start = in_buckets[name].held(name)
                    self._starts |= {name: start} if in_buckets[name].policy.shard_weights else {}
                elif here in self._pp_ranks(held.stages):
                    padded, real = self._local_shape(name)
                    allocate = torch.empty if padded == real else torch.zeros  # loading sets all but the padding
                    tensor = allocate(padded, dtype=self._dtype(name), device=world.device)
                    self.resident[kind.key(name)], self.tensors[name] = tensor, tensor[tuple(map(slice, real))]
        changing = [name for name, held in param_specs.buffers.items() if held.changes]
        is_shared = mesh.size("dp") > 1 and (changing or plan.capture == "eager")
        self.replicas = [groups.copies([pp]) for pp in range(mesh.size("pp"))][here] if is_shared else None
        own = {name: self.tensors[name] for name in changing if name in self.tensors and plan.capture != "eager"}
        self.shared_buffers = SharedBuffers(own, self.param_specs, self.replicas) if self.replicas and own else None
        self.sharing: Sharing | None = self.shared_buffers  # eager stages set their own

    def _pp_ranks(self, stages: Iterable[int]) -> list[int]:
        return sorted({self.plan.stages[stage].pp_rank for stage in stages})

    def _local_shape(self, name: str) -> LocalShape:
        spec, mesh = self.param_specs[name], self.world.mesh
        if spec.nf4:
            return LocalShape((spec.local_bytes(mesh),), (spec.local_bytes(mesh),))
        return LocalShape(spec.local_shape(mesh), spec.local_box(mesh, self.world.rank)[1])

    def _dtype(self, name: str) -> torch.dtype:
        return torch.uint8 if self.param_specs[name].nf4 else self.param_specs[name].dtype

    def whole_name(self, name: str) -> str:
        return self.param_specs[name].whole_name(name)

    def fill(self, values: Mapping[str, Stored]) -> None:
        """Sets those of this rank's tensors that `values` has. It reads one at a time."""
        parts: dict[str, list[str]] = {}
        for name in (name for name, tensor in self.tensors.items() if tensor.numel()):
            parts.setdefault(self.whole_name(name), []).append(name)
        given = list(filter(values.__contains__, parts))
        with phase("loading the weights", len(given)) as loading:
            for whole_name in given:
                self.world.activity = "loading the weights"
                if form := self.param_specs[parts[whole_name][0]].nf4:
                    self._set_local(whole_name, values[whole_name].in_nf4(form, self.world.device))
                else:
                    self._set(parts[whole_name], values[whole_name].read())
                loading.advance()

    def _set(self, names: list[str], whole: torch.Tensor) -> None:
        for name in names:
            self._set_local(name, whole[slices(*self.param_specs[name].local_box(self.world.mesh, self.world.rank))])

    def _set_local(self, name: str, part: torch.Tensor) -> None:
        tensor, flat = self.tensors[name], part.reshape(-1)
        tensor.view(-1).copy_(flat[self._starts.get(name, 0) :][: tensor.numel()])
        if master := self.masters.get(name):
            master.data.view(-1).copy_(flat[master.start :][: master.data.numel()])

    def load(self, checkpoint: Checkpoint, values: Mapping[str, Stored]) -> None:
        """`values` are all the checkpoint's weights. Where it can, a rank reads only its own part of one."""
        names = {
            name: MODEL_PREFIX + self.whole_name(name)
            for name in self.tensors
            if MODEL_PREFIX + self.whole_name(name) in checkpoint.tensors and not self.param_specs[name].nf4
        }
        checkpoint.load((key, self._held_shard(name)) for name, key in names.items())
        checkpoint.load((names[name], self.shard(name, *at[:2])) for name, at in self.masters.items() if name in names)
        loaded = set(map(self.whole_name, names))
        self.fill({name: stored for name, stored in values.items() if name not in loaded})

    def shard(self, name: str, data: torch.Tensor, start: int) -> Shard:
        """`data` as a range of this rank's part of a tensor that is laid out like `name`."""
        held: ParamSpec = self.param_specs[name]
        offsets, sizes = held.local_box(self.world.mesh, self.world.rank)
        return Shard(data.view(-1), held.shape, offsets, sizes, start)

    def _held_shard(self, name: str) -> Shard:
        tensor, start = self.tensors[name], self._starts.get(name, 0)
        if self.param_specs[name].nf4:
            return Shard(tensor, packed := self._local_shape(name).real, (0,), packed, start)
        return self.shard(name, tensor, start)

    def speaks_for(self, name: str, *, sharded: bool) -> bool:
        """Whether this rank is the one to save a tensor, of all that hold it. The parts of a `sharded` one differ."""
        held, at = self.param_specs[name], self.world.coordinate
        # Of eager stages, only the last sees all that a call does to a buffer.
        is_state = self.plan.capture == "eager" and name in self.specs.buffers
        first = dict.fromkeys(at, 0) | {"pp": self._pp_ranks([max(held.stages)] if is_state else held.stages)[0]}
        # The pipeline ranks of a tied weight divide its update among them, but each has all of a frozen one.
        differing = {*held.placements, *["dp"] * sharded, *["pp"] * (sharded and held.changes)}
        return all(at[axis] == first[axis] for axis in at if axis not in differing)

    def weight_shards(self, without: Container[str] = ()) -> Shards:
        """Under their keys in a checkpoint. Master weights stand for the half-precision ones that they give."""
        shards = []
        for name in self.tensors:
            spec, whole_name = self.param_specs[name], self.whole_name(name)
            if spec.has_master:
                if (master := self.masters.get(name)) and master.saves:
                    shards.append((MODEL_PREFIX + whole_name, self.shard(name, master.data, master.start)))
            elif self.speaks_for(name, sharded=name in self._starts) and whole_name not in without:
                shards.append(((NF4_PREFIX if spec.nf4 else MODEL_PREFIX) + whole_name, self._held_shard(name)))
        return shards

    def gradient_shards(self, trained: Container[str]) -> Shards:
        """Valid between the reduction and the update."""
        return [
            (self.whole_name(name), self.shard(name, gradient, start))
            for bucket in self.buckets.values()
            for name, start, _, gradient in bucket.pieces()
            if name in trained and self.speaks_for(name, sharded=bucket.policy.shard_optimizer)
        ]
