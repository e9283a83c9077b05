"""Makes each stage's programs, and finds the values that cross each cut."""

from collections.abc import Iterable, Mapping, Sequence

from torch.fx import Node

from pipetrain.compiler.planner.op_positions import Locations
from pipetrain.ir.graph import StepGraph, ancestors, fingerprints
from pipetrain.ir.nodes import Source, source
from pipetrain.ir.plan import Kind, Role
from pipetrain.ir.program import Program, StagePrograms

_Contents = tuple[Kind, Sequence[Node], Sequence[Node]]  # a job's ops that have a position, and what it sends


def partition(step: StepGraph, locations: Locations, stage_of: Mapping[Node, int], count: int) -> list[StagePrograms]:
    # Named by content, so that all variants share one copy of each prepared value.
    for node, name in fingerprints(node for node in step.graph.nodes if node in locations.invariant).items():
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
    builder = _Builder(step, locations)
    stages = []
    for stage, nodes in enumerate(members):
        forward, inputs, weights = (
            [node for node in nodes if locations.roles[node] is role]
            for role in (Role.FORWARD, Role.BACKWARD_INPUT, Role.BACKWARD_WEIGHT)
        )
        first = Kind.FORWARD, forward, ahead[stage + 1]
        programs = builder.sequence([first, (Kind.BACKWARD, inputs + weights, back[stage])])
        programs |= builder.sequence(
            [first, (Kind.BACKWARD_INPUT, inputs, back[stage]), (Kind.BACKWARD_WEIGHT, weights, ())]
        )
        programs[Kind.PREPARE] = builder.preparation(programs.values())
        receives = {Kind.FORWARD: tuple(ahead[stage]), Kind.BACKWARD: tuple(back[stage + 1])}
        stages.append(StagePrograms(programs, receives, statistics=step.statistics))
    return stages


class _Builder:
    def __init__(self, step: StepGraph, locations: Locations) -> None:
        self._order = {node: index for index, node in enumerate(step.graph.nodes)}
        self._positions = locations.positions
        passing = (Source.BATCH, Source.SCALAR)
        self._resident = locations.invariant | {node for node in step.inputs.values() if source(node) not in passing}

    def _sorted(self, nodes: Iterable[Node]) -> tuple[Node, ...]:
        return tuple(sorted(nodes, key=self._order.__getitem__))

    def sequence(self, jobs: Sequence[_Contents]) -> dict[Kind, Program]:
        """Programs for jobs that follow one another. A duplicated op goes to the first that needs it."""
        done: set[Node] = set()

        def is_duplicated(_: Node, item: Node) -> bool:
            return not (source(item) or item in self._positions or item in self._resident or item in done)

        contents = []
        for _, own, _ in jobs:
            contents.append(ancestors(own, is_duplicated))
            done.update(contents[-1])
        programs: dict[Kind, Program] = {}
        needed_later: set[Node] = set()
        for (kind, _, sends), nodes in reversed(list(zip(jobs, contents))):
            inputs = {item for node in nodes for item in node.all_input_nodes}.union(sends) - nodes
            resident = frozenset(inputs & self._resident)
            programs[kind] = Program(
                self._sorted(nodes), resident, frozenset(needed_later & (nodes | inputs)), tuple(sends)
            )
            needed_later |= inputs - resident
        return programs

    def preparation(self, programs: Iterable[Program]) -> Program:
        wanted = {node for program in programs for node in program.resident if not source(node)}
        needed = ancestors(wanted)
        inputs = frozenset(filter(source, needed))
        return Program(self._sorted(needed - inputs), inputs, frozenset(wanted))
