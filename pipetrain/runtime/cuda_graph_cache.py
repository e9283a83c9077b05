"""The life cycle of CUDA graphs: each shape of microbatch warms up, is captured once per slot, and is replayed."""

import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from pipetrain.codegen.codegen import Build, Function
from pipetrain.config.schema import CudaGraphConfig
from pipetrain.distributed.world import World
from pipetrain.ir.plan import Job, Kind, assign_slots
from pipetrain.ir.program import BoundMicrobatch, Region, Variant
from pipetrain.runtime import cuda_graph
from pipetrain.runtime.cuda_graph import CapturedRegion, GraphBuffers, copy_into, detached_copy
from pipetrain.runtime.param_store import ParamStore
from pipetrain.utils.run_folder import notice


@dataclass
class _Shape:
    """What is kept for microbatches of one variant and size, each by stage and slot."""

    graphs: dict[Hashable, CapturedRegion] = field(default_factory=dict)
    receive_buffers: dict[Hashable, torch.Tensor] = field(default_factory=dict)


@dataclass
class _Loaded:
    """A variant's functions by stage and kind, and the number of steps in which each of its sizes has run."""

    functions: dict[tuple[int, Kind], list[tuple[Region, Function]]] = field(default_factory=dict)
    steps: Counter[Hashable] = field(default_factory=Counter)


def start_graphs(config: CudaGraphConfig, store: ParamStore, build: Build) -> "CudaGraphCache | None":
    if not config.enabled:
        return None
    if not cuda_graph.can_capture(store.world.device):
        if store.world.rank == 0:
            notice("cuda_graph.enabled: CUDA graphs are off, because this run is not on a CUDA device.")
        return None
    return CudaGraphCache(config, store.world, store.resident, build)


class CudaGraphCache:
    def __init__(self, config: CudaGraphConfig, world: World, resident: dict[str, Any], build: Build) -> None:
        self._config, self._world, self._resident, self._build = config, world, resident, build
        self._loaded: weakref.WeakKeyDictionary[Variant, _Loaded] = weakref.WeakKeyDictionary()
        self._shapes: dict[bool, dict[Hashable, _Shape]] = {True: {}, False: {}}  # by whether it is training
        self._slots: dict[tuple[int, int], GraphBuffers] = defaultdict(GraphBuffers)  # by stage and number
        self._prepared: dict[str, torch.Tensor] = {}
        self._said: set[str] = set()
        self._slot_numbers: dict[tuple[int, int], int] = {}
        self._microbatches: list[tuple[Variant, _Shape | None]] = []

    def begin(self, jobs: Sequence[Job], microbatches: Sequence[BoundMicrobatch]) -> None:
        """Decides which microbatches of a step, or of a batch of evaluation, run as graphs."""
        self._slot_numbers = assign_slots(jobs)
        shapes = self._shapes[any(job.kind is Kind.OPTIMIZE for job in jobs)]
        kinds = [(at.variant, tuple(n for n in at.values.values() if isinstance(n, int))) for at in microbatches]
        for variant, sizes in dict.fromkeys(kinds):
            steps = self._loaded.setdefault(variant, _Loaded()).steps
            steps[sizes] += 1
            if steps[sizes] <= self._config.warmup_steps or (variant, sizes) in shapes:
                continue
            if len(shapes) < self._config.max_shapes:
                shapes[variant, sizes] = _Shape()
            elif self._world.coordinate["pp"] == self._world.coordinate["tp"] == 0:
                self._say_once(
                    "shapes",
                    f"Microbatches come in more than cuda_graph.max_shapes={len(shapes)} shapes. "
                    "The others run without CUDA graphs. Pad to fewer lengths, or raise it.",
                )
        self._microbatches = [(variant, shapes.get((variant, sizes))) for variant, sizes in kinds]

    def fix_prepared(self, names: Iterable[str]) -> None:
        """Moves this step's prepared values to where the first step's were."""
        for name in names:
            fresh = self._resident[name]
            self._resident[name] = fixed = self._prepared.setdefault(name, fresh)
            if fixed.data_ptr() != fresh.data_ptr():
                copy_into(fixed, fresh)

    def receive_buffer(self, job: Job, make: Callable[[], torch.Tensor]) -> torch.Tensor:
        """Where to receive a message: for a graph, the memory that it reads."""
        _, shape, slot = self._find(job)
        if shape is None:
            return make()
        if (slot, job.peer) not in shape.receive_buffers:
            shape.receive_buffers[slot, job.peer] = self._slots[slot].adopt(make())
        return shape.receive_buffers[slot, job.peer]

    def run(self, job: Job, values: dict[str, Any]) -> Sequence[Any]:
        variant, shape, slot = self._find(job)
        for number, (region, function) in enumerate(self._functions(variant, slot[0], job.kind)):
            if shape is None or region.reason:
                sends = function(values, self._resident)
                continue
            place = slot, job.kind, number
            if place not in shape.graphs:
                captured = CapturedRegion(region.program, function, self._slots[slot], values, self._resident)
                shape.graphs[place] = captured
            sends = shape.graphs[place].replay(values, self._resident, self._warn_moved)
        # The slot's next microbatch may come before the receiver has finished with these.
        return [detached_copy(tensor) if self._slots[slot].owns(tensor) else tensor for tensor in sends]

    def _find(self, job: Job) -> tuple[Variant, _Shape | None, tuple[int, int]]:
        assert job.stage is not None and job.microbatch is not None
        return *self._microbatches[job.microbatch], (job.stage, self._slot_numbers[job.stage, job.microbatch])

    def _functions(self, variant: Variant, stage: int, kind: Kind) -> list[tuple[Region, Function]]:
        """Warm-up calls the same functions as capture, so that nothing is compiled or tuned during it."""
        functions = self._loaded[variant].functions
        if (stage, kind) not in functions:
            regions = variant.stages[stage].regions[kind]
            functions[stage, kind] = [(at, self._build(at.program, f"stage {stage} {kind}")) for at in regions]
        return functions[stage, kind]

    def _warn_moved(self, name: str) -> None:
        self._say_once(
            "moved",
            f"Warning: on rank {self._world.rank}, {name} has moved since its CUDA graph was captured. "
            "Inputs that move are copied in before each replay, which costs time and memory.",
        )

    def _say_once(self, topic: str, message: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            notice(message)
