"""Decides which stages hold each parameter and buffer, and which parameters share a flat buffer."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from torch.fx import Node

from pipetrain.compiler.context import PlanSettings
from pipetrain.compiler.planner.op_positions import Locations
from pipetrain.ir.bucket_policy import BucketPolicy, bucket_policy
from pipetrain.ir.graph import StepGraph, changed_buffers, origin
from pipetrain.ir.mesh import Mesh
from pipetrain.ir.nodes import Source, input_name, value
from pipetrain.ir.plan import Bucket
from pipetrain.ir.program import ParamSpec, ParamSpecs

_COPIED_BUFFER_BYTES = 1 << 20


def placed_buffers(step: StepGraph) -> set[str]:
    """Buffers that change or are large. Every stage holds the rest, and so can recompute what follows from them."""
    large = {name for name, buffer in step.model.named_buffers() if buffer.nbytes > _COPIED_BUFFER_BYTES}
    return large | {input_name(node) for node in changed_buffers(step)}


def find_param_specs(step: StepGraph, locations: Locations, stage_of: Mapping[Node, int], count: int) -> ParamSpecs:
    users: dict[str, set[int]] = {}
    blocks: dict[str, str] = {}
    for node, stage in stage_of.items():
        for name in locations.holds[node]:
            users.setdefault(name, set()).add(stage)
            blocks.setdefault(name, origin(node).block)
    placed, changing = placed_buffers(step), {input_name(node) for node in changed_buffers(step)}
    param_specs = ParamSpecs({}, {})
    stages: tuple[int, ...] = (0,)
    for prefix, member in step.model.named_modules():
        for kind, table, own in (
            (Source.PARAMETER, param_specs.parameters, member.named_parameters(prefix, recurse=False)),
            (Source.BUFFER, param_specs.buffers, member.named_buffers(prefix, recurse=False)),
        ):
            parts = ((name, rows, tensor) for name, tensor in own for rows in step.rows.get(name, [None]))
            for whole_name, rows, tensor in parts:
                name = rows.name if rows else whole_name
                if (given := step.inputs.get(kind.key(name))) is None:
                    continue  # another name for a tied tensor
                if kind is Source.BUFFER and name not in placed:
                    table[name] = ParamSpec(tuple(tensor.shape), tensor.dtype, tuple(range(count)))
                    continue
                # What this graph does not use stays beside its neighbour, where another graph will likely want it.
                stages = tuple(sorted(users[name])) if name in users else stages[-1:]
                is_trained = tensor.requires_grad and step.training
                placements, statistic = given.meta.get("placements", {}), step.statistics.get(name)
                nf4, dtype = given.meta.get("nf4", (None, value(given).dtype))
                shape, changes = tuple(tensor.shape), is_trained or name in changing
                has_master = is_trained and dtype != tensor.dtype and tensor.numel() > 0
                spec = ParamSpec(shape, dtype, stages, changes, placements, statistic, nf4, rows, has_master)
                is_partial = name in step.partial_gradients
                table[name] = replace(spec, partial_gradient=is_partial, block=blocks.get(name, ""))
    return param_specs


def policy_for(settings: PlanSettings, mesh: Mesh, pp_ranks: Sequence[int] = (0,)) -> BucketPolicy:
    elementwise = settings.optim.kind != "custom" and settings.train.engine == "native"
    graphs = settings.cuda_graph.enabled
    return bucket_policy(mesh, settings.mesh.zero, pp_ranks, elementwise=elementwise, cuda_graphs=graphs)


def make_buckets(
    param_specs: ParamSpecs, placement: Sequence[int], mesh: Mesh, settings: PlanSettings
) -> tuple[Bucket, ...]:
    buckets: list[Bucket] = []
    latest: dict[object, int] = {}
    limit = settings.mesh.bucket_mb * 2**20
    blocks = _blocks(param_specs, mesh, limit)
    for name, spec in param_specs.parameters.items():
        # Nothing is summed for a frozen weight, so each pipeline rank shards its own copy.
        ranks = sorted({placement[stage] for stage in spec.stages})
        copies = [tuple(stage for stage in spec.stages if placement[stage] == rank) for rank in ranks]
        for stages in [spec.stages] if spec.changes else copies:
            policy = policy_for(settings, mesh, [placement[stage] for stage in stages])
            if not (spec.changes or policy.shard_weights):
                continue
            block = blocks[name] if policy.shard_gradients else ""
            kind = stages, block, spec.changes, spec.dtype, bool(spec.nf4), spec.partial_gradient, *spec.placements
            size, weight_bytes = spec.gradient_bytes(mesh) * spec.changes, spec.local_bytes(mesh)
            last = buckets[latest[kind]] if kind in latest else None
            if not last or max(last.bytes + size, last.weight_bytes + weight_bytes) > limit:
                latest[kind], last = len(buckets), Bucket(stages, (), 0, policy, 0, spec.changes, block)
                buckets.append(last)
            buckets[latest[kind]] = replace(
                last,
                parameters=(*last.parameters, name),
                bytes=last.bytes + size,
                weight_bytes=last.weight_bytes + weight_bytes,
            )
    return tuple(buckets)


def _blocks(param_specs: ParamSpecs, mesh: Mesh, limit: float) -> dict[str, str]:
    """Neighbours outside the repeated blocks, such as a last norm and the head, count as one until they are large."""
    blocks, first, size = {}, "", 0
    for name, spec in param_specs.parameters.items():
        if spec.block or size >= limit:
            first, size = "", 0
        if not spec.block:
            first, size = first or name, size + spec.local_bytes(mesh)
        blocks[name] = spec.block or first
    return blocks
