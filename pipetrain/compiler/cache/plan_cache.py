"""Looks up each capture, plan and search under a key of all that it depends on, and stores those that are missing."""

import dataclasses
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch.fx import Graph

from pipetrain.compiler.cache import NotCached, codec
from pipetrain.compiler.cache.conditions import machine
from pipetrain.compiler.cache.outside import OutsideReads, variable_digest
from pipetrain.compiler.cache.state import StateDigest, tensor_digest
from pipetrain.compiler.capture.capture import Capturer
from pipetrain.compiler.capture.fake_run import ModelCall
from pipetrain.compiler.compile import GraphStep, GuardedVariant, plan, plan_variant
from pipetrain.compiler.context import PlanContext
from pipetrain.compiler.parallel.packing import Chances
from pipetrain.compiler.planner.variant_stages import StageAssignment
from pipetrain.config.schema import OptimConfig, TrainConfig
from pipetrain.data.io import cache as store
from pipetrain.ir.batch import FlatBatch, rebuild
from pipetrain.ir.graph import StepGraph
from pipetrain.objectives.objective import Objective
from pipetrain.utils import run_log
from pipetrain.utils.run_folder import notice

T = TypeVar("T")

SWITCH = "PIPETRAIN_PLAN_CACHE"
_FOLDER, _FILES, _MOST_BYTES = "plans", ("table.json", "tensors.safetensors"), 1 << 30
# Planning does not read these keys of `train`. Of `optim`, it reads only which optimizer it is.
UNPLANNED = ("seed", "steps", "epochs", "clip_norm", "init_from", "eval_every", "patience", "callbacks", "groups")
_KNOWN_OPS = ("aten", "prims", "pipetrain", "transformers")  # the versions and the source cover their kernels


class PlanCache:
    """For one job. No lock is held while something is made, and a hit makes the same collective calls as a miss."""

    def __init__(self, *, enabled: bool = True, speaks: bool = True) -> None:
        self._enabled = enabled and os.environ.get(SWITCH, "").lower() not in ("0", "off", "false")
        self._speaks, self._may_write = speaks, True
        self._said: set[str] = set()
        self._conditions: str | None = None
        self._reads = OutsideReads()  # of all captures, since the model may remember what an earlier one has read
        self._keys: weakref.WeakKeyDictionary[Graph, str] = weakref.WeakKeyDictionary()

    def plan(self, graph: StepGraph, largest: StepGraph | None, context: PlanContext) -> GraphStep:
        if found := self.load_plan(graph, largest, context):
            return found
        compiled = plan(graph, context.hardware, context.mesh, context.settings, largest)
        self.save_plan(graph, largest, compiled)
        return compiled

    def load_plan(self, graph: StepGraph, largest: StepGraph | None, context: PlanContext) -> GraphStep | None:
        graphs = [graph, *filter(None, [largest])]
        if found := self.load(self.key("plan", graphs, context), _given(graphs, context)):
            self._say("The plan is from the cache.")
        return found

    def save_plan(self, graph: StepGraph, largest: StepGraph | None, compiled: GraphStep) -> None:
        graphs, context = [graph, *filter(None, [largest])], compiled.context
        self.save(self.key("plan", graphs, context), compiled, _given(graphs, context), "A plan")

    def plan_variant(self, step: StepGraph, context: PlanContext, assignment: StageAssignment) -> GuardedVariant:
        return self.remember("plan", step, context, lambda: plan_variant(step, context, assignment), assignment)

    def remember(self, what: str, step: StepGraph, context: PlanContext, make: Callable[[], T], *more: Any) -> T:
        """For a result that follows from a captured graph, the context and `more`."""
        key, given = self.key(what, [step], context, *more), _given([step], context)
        if (found := self.load(key, given)) is None:
            self.save(key, found := (make(),), given, f"A {what}")
        return found[0]

    def key(self, what: str, graphs: Sequence[StepGraph], context: PlanContext, *more: Any) -> str | None:
        """None unless the graphs are cached too."""
        keys = [self._keys.get(step.graph) for step in graphs]
        if not self._enabled or None in keys:
            return None
        read = [at.hex() for step in graphs for at in step.read.values()]  # a stored guard compares these very bytes
        shapes = [step.batch.describe() for step in graphs]  # one graph may stand for two batches
        return store.digest([what, keys, shapes, read, _values(graphs, context), _as_json((context, more))])

    def load(self, key: str | None, given: Sequence[Any] = ()) -> Any:
        """None for a miss."""
        try:
            if key is None or (files := store.read_files(_FOLDER, key, _FILES)) is None:
                return None
            variables, value = codec.loads(files[0], files[1], given)
            if any(variable_digest(name) != before for name, before in variables.items()):
                return None
        except Exception as error:  # whatever a damaged entry leads to
            self._say(f"An entry of the plan cache cannot be read, so it is made again: {error!s:.200}", always=True)
            return None
        self._reads.variables.update(variables)
        return value

    def save(self, key: str | None, value: Any, given: Sequence[Any], what: str) -> None:
        if key is None or not self._may_write:
            return
        variables = {name: variable_digest(name) for name in sorted(self._reads.variables)}
        try:
            store.write_files(_FOLDER, key, dict(zip(_FILES, codec.dumps((variables, value), given))), _MOST_BYTES)
        except OSError as error:
            self._may_write = False
            self._say(f"Graphs and plans are not cached, because the cache cannot be written: {error}", always=True)
        except Exception as error:
            self._say(f"{what} is not cached, because {_reason(error)}.", by=run_log.add)

    def capture(self, capturer: "CachingCapturer", call: ModelCall, make: Callable[[], StepGraph]) -> StepGraph:
        objective, key = capturer.objective, self._capture_key(capturer, call)
        if key is None:
            return make()
        given = objective.module, call.batch
        if found := self.load(key, given):
            step, record, notes = found
            step.read = {path: call.batch.content(path) for path in step.read}
            capturer.adopt(call, record)
            objective.add_notes(notes)
        else:
            with self._reads.noted():
                step = make()
            spaces = {node.target.namespace for node in step.ops() if hasattr(node.target, "namespace")}
            others = [f"the model uses torch.ops.{at}, whose kernels no key covers" for at in spaces - {*_KNOWN_OPS}]
            if reason := self._reads.other or min(others, default=None):
                self._give_up(reason)
                return step
            self.save(key, (step, capturer.record(), objective.notes), given, "A graph")
        self._keys[step.graph] = key
        return step

    def _capture_key(self, capturer: "CachingCapturer", call: ModelCall) -> str | None:
        """The model is read anew each time, as a callback may change it. Capture itself changes the libraries."""
        if not self._enabled:
            return None
        try:
            state = StateDigest(capturer.objective, _outline(call.batch))
            self._conditions = self._conditions or store.digest([state.libraries(), machine(capturer.device)])
        except Exception as error:  # any object of the user's may be among them
            self._give_up(_reason(error))
            return None
        settings = capturer.options, capturer.conditions(call.batch), str(capturer.device), call.training
        return store.digest([self._conditions, state.own, settings])

    def _give_up(self, reason: str) -> None:
        self._enabled = False
        self._say(f"Graphs and plans are not cached, because {reason}.")

    def _say(self, line: str, *, always: bool = False, by: Callable[[str], None] = notice) -> None:
        if (self._speaks or always) and line not in self._said:
            self._said.add(line)
            by(line)


class CachingCapturer(Capturer):
    def __init__(self, objective: Objective, device: torch.device, cache: PlanCache, **options: bool) -> None:
        super().__init__(objective, device, **options)
        self.cache, self.device, self.options = cache, device, options

    def __call__(self, batch: FlatBatch, training: bool) -> StepGraph:
        return self.cache.capture(self, ModelCall(batch, training), lambda: Capturer.__call__(self, batch, training))


def cache_of(capturer: Capturer) -> PlanCache:
    return capturer.cache if isinstance(capturer, CachingCapturer) else PlanCache(enabled=False)


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, NotCached) else f"reading it failed with {type(error).__name__}: {error}"


def _outline(batch: FlatBatch) -> Any:
    """The batch with no tensor's values."""

    def form(path: Any, leaf: Any) -> Any:
        return (leaf.dtype, leaf.shape) if path in batch.tensors else leaf

    return batch.samples, tuple(batch.tensors), rebuild(dict(batch.batch), form)


def _values(graphs: Sequence[StepGraph], context: PlanContext) -> list[str]:
    """Those of the batches, if planning reads them. It does so only to leave padding or uncounted rows out."""
    has_chance = any(Chances.of(step, context).in_batch(step.batch) for step in graphs)
    is_read = has_chance or context.settings.packing or context.leaves_out
    return [tensor_digest(tensor) for step in graphs for tensor in step.batch.tensors.values() if is_read]


def _given(graphs: Sequence[StepGraph], context: PlanContext) -> list[Any]:
    return [context.hardware, context.mesh, context.settings, graphs[0].model, *(step.batch for step in graphs)]


def _as_json(item: Any) -> Any:
    if isinstance(item, OptimConfig):
        return item.kind, item.target["_target_"]
    if dataclasses.is_dataclass(item):
        names = [at.name for at in dataclasses.fields(item)]
        left_out = UNPLANNED if isinstance(item, TrainConfig) else ()
        return {name: _as_json(getattr(item, name)) for name in names if name not in left_out}
    if isinstance(item, Mapping):
        return list(map(_as_json, item.items()))
    if isinstance(item, list | tuple):
        return list(map(_as_json, item))
    return sorted(repr(_as_json(at)) for at in item) if isinstance(item, set | frozenset) else repr(item)
