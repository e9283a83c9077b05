"""What a plan says of tensor parallelism."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from torch import nn

from pipetrain.ir.graph import StepGraph
from pipetrain.ir.nodes import has_side_effect, is_collective, result_bytes
from pipetrain.ir.plan import Kind
from pipetrain.ir.program import Program
from pipetrain.utils.formatting import collapse, counted, size, some

_NAMES_SHOWN = 8


def placement_notes(module: nn.Module, dims: Mapping[str, int], reasons: Mapping[str, str], tp: int) -> Iterator[str]:
    sizes = {name: parameter.numel() for name, parameter in module.named_parameters()}
    if dims:
        share = sum(sizes[name] for name in dims) / sum(sizes.values())
        yield f"Tensor parallelism divides {share:.0%} of the weights among {tp} ranks."
    else:
        yield f"Tensor parallelism divides no weight, so {tp} ranks do the same work. Set mesh.placements."
    groups: dict[str, list[str]] = defaultdict(list)
    for name in sizes:
        if name not in dims:
            groups[f", as {reasons[name]}" if name in reasons else ""].append(name)
    for reason, names in sorted(groups.items()):
        yield f"Left replicated along tp{reason}: {some(collapse(names), _NAMES_SHOWN)}."


def label_new_ops(step: StepGraph) -> None:
    """The ops that later passes add have no placement. One that reads a part is `local`: it differs between ranks."""
    for node in step.ops():
        if "placement" not in node.meta:
            given = [item.meta.get("placement", "replicate") for item in node.all_input_nodes]
            is_whole = set(given) <= {"replicate"}
            node.meta["placement"] = "replicate" if is_whole else given[0] if has_side_effect(node) else "local"


def collective_lines(programs: Mapping[Kind, Program]) -> tuple[str, ...]:
    sizes: dict[tuple[Kind, str], list[int]] = defaultdict(list)
    for kind in (Kind.PREPARE, Kind.FORWARD, Kind.BACKWARD_INPUT, Kind.BACKWARD_WEIGHT):
        for node in filter(is_collective, programs[kind].nodes):
            sizes[kind, node.meta["collective"]].append(result_bytes(node))
    return tuple(
        f"{kind}: {counted(len(each), name)} along tp, {size(sum(each))} per "
        + ("step" if kind is Kind.PREPARE else "microbatch")
        for (kind, name), each in sizes.items()
    )
