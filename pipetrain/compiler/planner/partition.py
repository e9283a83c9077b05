"""Makes each stage's programs, and finds the values that cross each cut."""

from collections.abc import Mapping, Sequence

from torch.fx import Node

from pipetrain.compiler.planner.op_positions import Locations
from pipetrain.ir.graph import StepGraph, ancestors, fingerprints
from pipetrain.ir.nodes import Source, source
from pipetrain.ir.plan import Kind, Role
from pipetrain.ir.program import Program, StagePrograms, in_sequence


def partition(step: StepGraph, locations: Locations, stage_of: Mapping[Node, int], count: int) -> list[StagePrograms]:
    # Named by content, so that all variants share one copy of each prepared value.
    for node, name in fingerprints(sorted(locations.invariant)).items():
        node.meta["key"] = name if source(node) else f"prepared:{name}"
    members: list[list[Node]] = [[] for _ in range(count)]
    # Entry s is what crosses the cut before stage s. A value that skips a stage is relayed by it.
    ahead: list[list[Node]] = [[] for _ in range(count + 1)]
    back: list[list[Node]] = [[] for _ in range(count + 1)]
    for node, stage in stage_of.items():
        members[stage].append(node)
        reach = [stage, *(stage_of[user] for user in node.users)]
        for cut in range(stage + 1, max(reach) + 1):
            ahead[cut].append(node)
        for cut in range(min(reach) + 1, stage + 1):
            back[cut].append(node)
    lasting = {node for node in step.inputs.values() if source(node) not in (Source.BATCH, Source.SCALAR)}
    resident = locations.invariant | lasting

    def make_programs(jobs: Mapping[Kind, tuple[Sequence[Node], Sequence[Node]]]) -> dict[Kind, Program]:
        """From the ops and sends of jobs that follow one another. A duplicated op goes to the first that needs it."""
        done: set[Node] = set()

        def is_duplicated(_: Node, item: Node) -> bool:
            return not (source(item) or item in locations.positions or item in resident or item in done)

        parts = []
        for own, sends in jobs.values():
            nodes = ancestors(own, is_duplicated)
            done.update(nodes)
            parts.append((sorted(nodes), sends))  # nodes sort into the graph's order
        return dict(zip(jobs, in_sequence(parts, resident)))

    stages = []
    for stage, nodes in enumerate(members):
        forward, inputs, weights = (
            [node for node in nodes if locations.roles[node] is role]
            for role in (Role.FORWARD, Role.BACKWARD_INPUT, Role.BACKWARD_WEIGHT)
        )
        first = {Kind.FORWARD: (forward, ahead[stage + 1])}
        programs = make_programs({**first, Kind.BACKWARD: (inputs + weights, back[stage])})
        halves = {Kind.BACKWARD_INPUT: (inputs, back[stage]), Kind.BACKWARD_WEIGHT: (weights, [])}
        programs |= make_programs({**first, **halves})
        prepared = frozenset(node for program in programs.values() for node in program.resident if not source(node))
        needed = ancestors(prepared)
        given = frozenset(filter(source, needed))
        programs[Kind.PREPARE] = Program(tuple(sorted(needed - given)), given, prepared)
        receives = {Kind.FORWARD: tuple(ahead[stage]), Kind.BACKWARD: tuple(back[stage + 1])}
        stages.append(StagePrograms(programs, receives, statistics=step.statistics))
    return stages
