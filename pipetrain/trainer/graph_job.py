"""Plans a job from a captured graph, on the given mesh or on the one that a search picks."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import torch

from pipetrain.codegen.microbatch_weight import given_weight
from pipetrain.compiler.cache.plan_cache import CachingCapturer, PlanCache
from pipetrain.compiler.cache.search import CachedSearch
from pipetrain.compiler.capture.capture import CapturedStep, Capturer
from pipetrain.compiler.capture.guards import serves
from pipetrain.compiler.compile import GraphStep, LargestNotServed, plan
from pipetrain.compiler.context import PlanContext
from pipetrain.compiler.passes.fetch import with_rows
from pipetrain.compiler.search.search import SearchJob
from pipetrain.config.schema import Config
from pipetrain.data import Data
from pipetrain.distributed.world import World
from pipetrain.ir.nodes import value
from pipetrain.ir.search import Candidate
from pipetrain.objectives.dpo import check_pairs
from pipetrain.objectives.objective import Objective
from pipetrain.profile.profiler import Profiler
from pipetrain.trainer.auto_grouping import decide_grouping
from pipetrain.trainer.examples import example_microbatches, find_varying, may_survey, with_one_more
from pipetrain.utils.errors import RefusedError, RunError
from pipetrain.utils.garbage import collected_seldom


class SearchRequest(NamedTuple):
    keys: Sequence[str]  # the settings to pick. With none there is no search
    earlier: Candidate | None  # a resumed run's choice
    check: Callable[[Candidate], None]  # refuses what the optimizer or the weights do not allow
    progress: Callable[[], None]
    takes_any: bool  # only whether something fits is of interest


@collected_seldom()
def plan_graph_job(
    config: Config,
    data: Data,
    objective: Objective,
    context: PlanContext,
    device: torch.device,
    world: World | None,
    request: SearchRequest,
    *,
    training: bool,
) -> tuple[GraphStep, Capturer]:
    """With what captures the run's further graphs."""
    surveys, varying = may_survey(config, device, world), find_varying(config, data, world)
    cache = PlanCache(enabled=config.pipeline.cache, speaks=not (world and world.rank) and not request.takes_any)
    parts = config, data, objective, device, world, surveys
    capture = functools.partial(capture_step, *parts, training=training, cache=cache, varying=varying)
    planned = functools.partial(_plan, config, data, context, device, world, request, cache)
    with suppress(LargestNotServed):
        return planned(capture)
    return planned(functools.partial(capture, may_share=False))


def _plan(
    config: Config,
    data: Data,
    context: PlanContext,
    device: torch.device,
    world: World | None,
    request: SearchRequest,
    cache: PlanCache,
    capture: Callable[[int], CapturedStep],
) -> tuple[GraphStep, Capturer]:
    hardware, searched, report = context.hardware, bool(request.keys), None
    if searched:
        job = SearchJob(capture, request.check, request.progress, request.takes_any)
        compiled, captured = CachedSearch(cache, job, context, request.keys).run(request.earlier)
        context, report = compiled.context, compiled.plan.search
    else:
        captured = capture(config.train.microbatch_samples)
    mesh, settings = context.mesh, context.settings
    if settings.predicts:
        settings = dataclasses.replace(settings, predicted=_predicted(config, data, captured))
    can_profile = config.pipeline.cost_model == "profile" and device.type == hardware.device
    if can_profile:
        ranks = world and dataclasses.replace(world, mesh=mesh)
        profiler = Profiler(settings, mesh, ranks, config.launch.nodes, config.checkpoint.resume)
        compiled = plan(captured.graph, hardware, mesh, settings, captured.largest, profiler)
    elif settings.predicts or not searched:
        compiled = cache.plan(captured.graph, captured.largest, PlanContext(hardware, mesh, settings))
    grouping = [] if request.takes_any else decide_grouping(config, data, captured, compiled)
    noted = dataclasses.replace(compiled.plan, search=report, notes=(*compiled.plan.notes, *grouping))
    return dataclasses.replace(compiled, plan=noted), captured.capturer


def capture_step(
    config: Config,
    data: Data,
    objective: Objective,
    device: torch.device,
    world: World | None,
    surveys: bool,
    size: int,
    training: bool = True,
    cache: PlanCache | None = None,
    varying: frozenset[tuple[str, int]] = frozenset(),
    may_share: bool = True,
) -> CapturedStep:
    """For microbatches of `size` samples. The largest `may_share` the first one's graph."""
    example, largest = example_microbatches(config, data, world, surveys, size)
    given_weight(example.batch, config.train.loss_weight)  # refuses a wrong key before capture does
    if config.objective.kind == "dpo":
        check_pairs(example.batch, example.samples)
    capturer = CachingCapturer(
        objective,
        device,
        cache or PlanCache(enabled=False),
        fold_masks="causal_mask" not in config.pipeline.disabled_passes,
        replay_blocks="block_replay" not in config.pipeline.disabled_passes,
        evaluates=data.has_eval,
        trains_after_evaluation=bool(config.train.eval_every),
    )
    graph = capturer(dataclasses.replace(example, varying=varying), training)
    if largest is None or largest.shapes() == example.shapes():
        return CapturedStep(capturer, graph, None)
    if may_share and serves(graph, largest):
        return CapturedStep(capturer, graph, dataclasses.replace(graph, batch=largest))
    return CapturedStep(capturer, graph, capturer(largest, training))


def _predicted(config: Config, data: Data, captured: CapturedStep) -> frozenset[str]:
    graph, example = captured.graph, captured.graph.batch
    names = with_rows(graph)
    if example.samples == 1:
        return frozenset(name for name in names if name == "loss" or value(graph.outputs[name]).dim())
    with suppress(RefusedError, RunError):  # a model may take only one size
        names &= with_rows(captured.capturer(with_one_more(config, data, example), False))
    return names
