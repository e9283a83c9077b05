"""What a plan says of tensor parallelism."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from pipetrain.ir.graph import StepGraph
from pipetrain.ir.mesh import Placement
from pipetrain.ir.nodes import Source, has_side_effect, is_collective, is_view, result_bytes, value
from pipetrain.ir.plan import Kind
from pipetrain.ir.program import Program
from pipetrain.utils.formatting import collapse, counted, size, some

_NAMES_SHOWN = 8


def placement_notes(
    step: StepGraph, placements: Mapping[str, Placement], reasons: Mapping[str, str], tp: int
) -> Iterator[str]:
    """For a graph that is not yet divided."""
    sizes = {
        part: value(step.inputs[Source.PARAMETER.key(part)]).numel()
        for name, _ in step.model.named_parameters()
        for part in [rows.name for rows in step.rows.get(name, ())] or [name]
    }
    if placements:
        percent = 100 * sum(sizes[name] for name in placements) // sum(sizes.values())
        yield f"Tensor parallelism divides {percent}% of the weights among {tp} ranks."
    else:
        yield f"Tensor parallelism divides no weight, so {tp} ranks do the same work. Set mesh.placements."
    groups: dict[str, list[str]] = defaultdict(list)
    for name in sizes:
        if name not in placements:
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
        for node in (node for node in programs[kind].nodes if is_collective(node) and not is_view(node)):
            sizes[kind, node.meta["collective"]].append(result_bytes(node))
    return tuple(
        f"{kind}: {counted(len(each), name)} along tp, {size(sum(each))} per "
        + ("step" if kind is Kind.PREPARE else "microbatch")
        for (kind, name), each in sizes.items()
    )
