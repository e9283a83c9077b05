"""Splits each job's program into the longest regions that a CUDA graph can capture, and says why each one ends."""

import dataclasses
import itertools
import operator
from collections.abc import Collection, Iterable, Iterator, Sequence

import torch
from torch.fx import Node

from pipetrain.ir.fetch import FETCH
from pipetrain.ir.graph import origin
from pipetrain.ir.nodes import (
    depends_on_values,
    has_side_effect,
    is_collective,
    is_random,
    is_view,
    leaves,
    op_name,
    tensors,
    with_results,
)
from pipetrain.ir.plan import Kind, Plan, assign_slots
from pipetrain.ir.program import Program, Region, StagePrograms
from pipetrain.utils.errors import RefusedError, suggest

# Their CUDA kernels read a value on the host, which torch's tags do not say.
_WAITING_OVERLOADS = {
    "aten.masked_fill.Tensor",
    "aten.index_fill.int_Tensor",
    "aten.normal.Tensor_Tensor",
    "aten.normal.float_Tensor",
    "aten.repeat_interleave.Tensor",
}
_WAITING_FAMILIES = ("linalg_", "ctc_loss", "cudnn_ctc_loss", "grouped_mm", "histc", "fused_moving_avg_obs_fq")
_PLAIN_LINALG = ("linalg_vector_norm", "linalg_cross")
_INDEXING = ("index", "index_put", "index_put_impl")
_ONLY_VIEWS = "nothing to launch"


def mark_regions(stage: StagePrograms, blacklist: Collection[str], device: torch.device) -> StagePrograms:
    banned = set(map(_plain, blacklist))
    kinds = (kind for kind in stage.programs if kind is not Kind.PREPARE)
    regions: dict[Kind, tuple[Region, ...]] = {kind: _split(stage.programs[kind], banned, device) for kind in kinds}
    return dataclasses.replace(stage, regions=regions)


def check_blacklist(blacklist: Iterable[str], ops: Iterable[Node]) -> Iterator[str]:
    """Refuses a name that is no op, and yields a note for an op that this model does not use."""
    used = {op_name(node) for node in ops if node.target is not operator.getitem}
    for name in blacklist:
        plain = _plain(name)
        if plain in map(_plain, used):
            continue
        if not (plain.isidentifier() and callable(getattr(getattr(torch.ops.aten, plain, None), "overloads", None))):
            raise RefusedError(
                f"cuda_graph.blacklist: there is no op '{name}'.{suggest(plain, used)} plan.json lists the model's ops."
            )
        yield f"cuda_graph.blacklist: the model as captured has no op '{name}'.{suggest(plain, used)}"


def describe_regions(plan: Plan, stages: Sequence[StagePrograms]) -> Plan:
    """The plan, with a line in each stage for each region and each break of the jobs that it runs."""
    described = []
    for index, (stage, programs) in enumerate(zip(plan.stages, stages)):
        jobs = [job for job in plan.jobs[stage.pp_rank] if job.stage == index]
        kinds = dict.fromkeys(job.kind for job in jobs if job.kind in programs.regions)
        if Kind.BACKWARD in kinds and stage.cost.sends_early:
            kinds = dict.fromkeys([Kind.FORWARD, Kind.BACKWARD_INPUT, Kind.BACKWARD_WEIGHT])
        lines = [f"{kind}: {line}" for kind in kinds for line in _lines(programs.regions[kind])]
        slots = len(set(assign_slots(jobs).values()))
        lines.append(f"buffers and graphs for {slots} microbatch{'es' * (slots != 1)} in flight")
        described.append(dataclasses.replace(stage, regions=tuple(lines)))
    return dataclasses.replace(plan, stages=tuple(described))


def _lines(regions: Iterable[Region]) -> Iterator[str]:
    for region in regions:
        ops = [node for node in region.program.nodes if node.target is not operator.getitem]
        if ops:
            names, modules = dict.fromkeys(map(op_name, ops)), [origin(node).module for node in ops]
            ends = [module for module in modules if module] or ["the model"]
            place = " to ".join(dict.fromkeys([ends[0], ends[-1]]))
            if region.reason is None:
                yield f"graph of {len(ops)} op{'s' * (len(ops) != 1)}, {place}"
            else:
                listed = ", ".join([*names][:3]) + ", ..." * (len(names) > 3)
                yield f"break at {listed} in {place}: {region.reason}"


def _split(program: Program, banned: set[str], device: torch.device) -> tuple[Region, ...]:
    results = with_results(program.nodes)
    runs = [
        (reason, [member for node in run for member in results[node]])
        for reason, run in itertools.groupby(results, lambda node: _reason(node, banned, device))
    ] or [(None, [])]
    return tuple(
        Region(part, reason or (_ONLY_VIEWS if all(map(_launches_nothing, run)) else None))
        for part, (reason, run) in zip(program.split([run for _, run in runs]), runs)
    )


def _launches_nothing(node: Node) -> bool:
    return is_view(node) or "empty" in op_name(node)


def _reason(node: Node, banned: set[str], device: torch.device) -> str | None:
    """Why the op must stay outside a graph."""
    name = _plain(op_name(node))
    # Attention hands its random state to its backward op, on the device only if it was captured.
    twins = {name.removesuffix("_backward"), f"{name}_backward"} if name.startswith("scaled_dot_product") else set()
    if name in banned or twins & banned:
        return "in cuda_graph.blacklist"
    if is_collective(node):
        return "communication"
    if node.target is FETCH:
        return "the host waits for the device"
    if node.meta.get("own_randomness"):
        return "the host seeds it for this tp rank"
    if depends_on_values(node) and tensors(node):
        return "its shape or arguments depend on values"
    if depends_on_values(node) or _waits_for_device(node, name):
        return "the host waits for the device"
    if is_random(node) and getattr(node.target, "namespace", None) != "aten":
        return "it sets the random generator on the host"
    nearby = [tensor for item in (node, *node.all_input_nodes) for tensor in tensors(item)]
    is_on_device = {tensor.device.type for tensor in nearby} == {device.type}
    if not (is_on_device and (tensors(node) or has_side_effect(node))):
        return "it works on the host"
    if any(tensor.layout != torch.strided for tensor in nearby):
        return "a sparse tensor has no fixed size"
    if node.target is operator.getitem:
        return "it unpacks an earlier job's results"
    return None


def _waits_for_device(node: Node, name: str) -> bool:
    tags = getattr(node.target, "tags", ())
    if torch.Tag.data_dependent_output in tags or torch.Tag.cudagraph_unsafe in tags:
        return True
    if name in _INDEXING:  # a mask is turned into positions first
        indices = filter(None, leaves(node.args[1]))
        return any(tensor.dtype in (torch.bool, torch.uint8) for item in indices for tensor in tensors(item))
    return str(node.target) in _WAITING_OVERLOADS or (name.startswith(_WAITING_FAMILIES) and name not in _PLAIN_LINALG)


def _plain(name: str) -> str:
    """`aten.native_layer_norm.default` is `layer_norm`, and `_softmax` is `softmax`."""
    for prefix in ("torch.", "ops.", "aten.", "aten::"):
        name = name.removeprefix(prefix)
    return name.partition(".")[0].strip("_").removeprefix("native_")
