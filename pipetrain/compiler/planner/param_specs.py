"""Decides which stages hold each parameter and buffer, and which parameters share a flat buffer."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from torch.fx import Node

from pipetrain.compiler.context import PlanSettings
from pipetrain.compiler.planner.op_positions import Locations
from pipetrain.ir.bucket_policy import bucket_policy
from pipetrain.ir.graph import StepGraph, changed_buffers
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
    for node, stage in stage_of.items():
        for name in locations.holds[node]:
            users.setdefault(name, set()).add(stage)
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
                changes = tensor.requires_grad or name in changing
                placements, statistic = given.meta.get("placements", {}), step.statistics.get(name)
                nf4, dtype = given.meta.get("nf4", (None, value(given).dtype))
                shape, has_master = (
                    tuple(tensor.shape),
                    tensor.requires_grad and dtype != tensor.dtype and tensor.numel() > 0,
                )
                table[name] = ParamSpec(shape, dtype, stages, changes, placements, statistic, nf4, rows, has_master)
    return param_specs


def make_buckets(
    param_specs: ParamSpecs, placement: Sequence[int], mesh: Mesh, settings: PlanSettings
) -> tuple[Bucket, ...]:
    groups: dict[object, list[Bucket]] = {}
    elementwise = settings.optim.kind != "custom" and settings.train.engine == "native"
    for name, spec in param_specs.parameters.items():
        if spec.changes:
            size = spec.gradient_bytes(mesh)
            group = groups.setdefault((spec.stages, spec.dtype, *spec.placements), [])
            if not group or group[-1].bytes + size > settings.mesh.bucket_mb * 2**20:
                pp_ranks = [placement[stage] for stage in spec.stages]
                policy = bucket_policy(mesh, settings.mesh.zero, pp_ranks, elementwise=elementwise)
                group.append(Bucket(spec.stages, (), 0, policy))
            group[-1] = replace(group[-1], parameters=(*group[-1].parameters, name), bytes=group[-1].bytes + size)
    return tuple(bucket for group in groups.values() for bucket in group)
