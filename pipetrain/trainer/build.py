"""From a config to a compiled step, which needs no ranks and no weights."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

from pipetrain.codegen.microbatch_weight import given_weight
from pipetrain.compiler.capture.capture import CapturedStep, Capturer, NoGraph
from pipetrain.compiler.capture.side_effects.data_loading import watch_loading
from pipetrain.compiler.compile import CompiledStep, GraphStep, plan
from pipetrain.compiler.context import PlanContext, PlanSettings
from pipetrain.compiler.eager.planning import EagerStep, EagerVariants
from pipetrain.compiler.passes.fetch import with_rows
from pipetrain.compiler.search.search import Search, SearchJob
from pipetrain.compiler.variant_cache import VariantCache
from pipetrain.config.metric_names import asked_metrics
from pipetrain.config.schema import Config
from pipetrain.config.search import open_keys
from pipetrain.config.typed import SECTIONS
from pipetrain.data import Data, DataRules, SourceContext, load_data
from pipetrain.data.info import DataInfo
from pipetrain.data.model_name import ADAPTER_CONFIG, saved_classes
from pipetrain.distributed.world import World
from pipetrain.ir.hardware import Hardware
from pipetrain.ir.mesh import AXES, Mesh
from pipetrain.ir.nodes import value
from pipetrain.ir.plan import Plan
from pipetrain.ir.search import Candidate
from pipetrain.models import Model, build_model
from pipetrain.models.export.structure import check_export
from pipetrain.models.quantization import check_nf4_mesh, describe_nf4, nf4_weights
from pipetrain.objectives.choice import choose_function
from pipetrain.objectives.dpo import check_pairs
from pipetrain.objectives.frozen_models import add_frozen_models, wanted_by
from pipetrain.objectives.objective import Objective
from pipetrain.optim.optimizer import group_notes, state_ratio
from pipetrain.optim.optimizer_probe import check_optimizer
from pipetrain.optim.settings import OptimizerSettings
from pipetrain.profile.profiler import Profiler
from pipetrain.trainer.auto_grouping import decide_grouping
from pipetrain.trainer.eager_job import plan_eager_job
from pipetrain.trainer.examples import example_microbatches, with_one_more
from pipetrain.trainer.hardware import check_precision, resolve_hardware
from pipetrain.trainer.run_size import run_size
from pipetrain.utils.errors import RefusedError, RunError

Command = Literal["train", "eval", "predict"]


def check_model_config(config: Config) -> None:
    """Refuses a slip in `model.config`. It runs before the fork, so must not download or run a model's own code."""
    model = config.model
    folder = Path(model.name or "").expanduser()
    is_local = not model.name or (folder.is_dir() and not (folder / ADAPTER_CONFIG).exists())
    if model.config and not model.trust_remote_code and is_local:
        from pipetrain.models.hf.config import load_config

        load_config(model, DataInfo())


def plan_job(
    config: Config,
    mesh: Mesh,
    device: torch.device,
    world: World | None = None,
    *,
    dropout: bool = True,
    rules: DataRules | None = None,
    built: tuple[Data, Model] | None = None,
    earlier: Mapping[str, Any] | None = None,
    takes_any: bool = False,
    command: Command = "train",
    class_names: tuple[str, ...] | None = None,
) -> tuple[Data, Model, VariantCache | EagerVariants]:
    """`device` is the one to trace for. Without a `world`, no rank is spoken to.

    `rules` are those by which a resumed run began to make its samples. What is `built` is not built again.
    A search keeps only the size of `mesh` and its fixed axes. It starts from the `earlier` record of a resumed run's
    choice, and if it `takes_any` it stops at the first plan that fits. Its result may be a nearest miss.
    """

    def begin(activity: str) -> None:
        if world:
            world.activity = activity

    @functools.cache
    def check(pp: int, dp: int, tp: int, zero: int) -> None:
        check_optimizer(optimizer, config.lr_schedule, Mesh({"pp": pp, "dp": dp, "tp": tp}), zero, config.train.engine)

    def check_candidate(candidate: Candidate) -> None:
        check(*(min(2, degree) for degree in candidate[:3]), min(1, candidate.zero))  # as the probes take time
        check_nf4_mesh(quantized, candidate.tp)

    check_precision(config, device)
    hardware, searched = resolve_hardware(config, mesh.size(), device, world), open_keys(config)
    optimizer = OptimizerSettings.of(config)
    if not searched:
        check(*map(mesh.size, AXES), config.mesh.zero)
    data, model = built or build_job(config, rules or DataRules(), begin, command, class_names)
    training, predicts = command == "train", command == "predict"
    groups = group_notes(config, model.module) if training else []
    if training:
        check_export(model.module, config.export)
    function, loss = choose_function(config, device, predicts=predicts)
    if wanted := wanted_by(function):
        begin(f"building the {' and the '.join(wanted)}")
        model = add_frozen_models(model, wanted, config, data, download=world is not None)
    begin("planning")
    frozen = {name: each.module for name, each in model.frozen.items()}
    objective = Objective(function, loss, model.module, frozen, config.amp, device, dropout)
    quantized = nf4_weights(model, config.model.quantize, objective.precision.kept)
    check_nf4_mesh(quantized, 1 if "mesh.tp" in searched else mesh.size("tp"))
    if config.data.kind == "custom" or config.data.collate is not None:
        watch_loading(data, objective)
    # Searching a user's dataset takes seconds, which a run spends only where memory may decide its plan.
    is_bound = device.type == "cuda" or config.hardware.memory_gib or config.pipeline.recomputes_to_fit or searched
    surveys = bool(is_bound or world is None)
    capture = functools.partial(capture_step, config, data, objective, device, world, surveys, training=training)
    settings = dataclasses.replace(
        plan_settings(config, state_ratio(optimizer)), quantized=quantized, predicts=predicts
    )
    context, cause, capturer = PlanContext(hardware, mesh, settings), None, None

    def as_graph() -> tuple[CompiledStep, Capturer, list[str]]:
        can_profile = config.pipeline.cost_model == "profile" and device.type == hardware.device
        chosen, report = context, None
        if searched:
            job = SearchJob(capture, check_candidate, functools.partial(begin, "searching for a mesh"), takes_any)
            search = Search(job, hardware, mesh, settings, searched)
            compiled, captured = search.run(earlier_choice(earlier, hardware))
            chosen, report = compiled.context, compiled.plan.search
        else:
            captured = capture(config.train.microbatch_samples)
        final = chosen.settings
        if predicts:
            final = dataclasses.replace(final, predicted=_predicted(config, data, captured, bool(searched)))
        if can_profile or predicts or not searched:
            ranks = world and dataclasses.replace(world, mesh=chosen.mesh)
            profiler = Profiler(final, chosen.mesh, ranks, config.launch.nodes, config.checkpoint.resume)
            timing = profiler if can_profile else None
            compiled = plan(captured.graph, hardware, chosen.mesh, final, captured.largest, timing)
        grouping = [] if takes_any else decide_grouping(config, data, captured.capturer, compiled)
        searched_plan = dataclasses.replace(compiled.plan, search=report)
        return dataclasses.replace(compiled, plan=searched_plan), captured.capturer, grouping

    if config.pipeline.capture != "eager":
        try:
            compiled, capturer, grouping = as_graph()
        except NoGraph as refusal:
            if config.pipeline.capture == "graph":
                raise
            cause = str(refusal)
    if capturer is None:
        compiled, grouping = (
            plan_eager_job(config, data, model, objective, context, device, cause, training=training),
            [],
        )
    of_model = *model.notes, *groups, *objective.notes, *describe_nf4(model, quantized)
    notes = *data.notes, *of_model, *hardware.notes, *compiled.plan.notes, *grouping
    choice, run = _choice(compiled), run_size(config, data, model, compiled)
    compiled = dataclasses.replace(
        compiled, plan=dataclasses.replace(compiled.plan, notes=notes, run=run, choice=choice)
    )
    if isinstance(compiled, EagerStep):
        return data, model, EagerVariants(compiled)
    assert isinstance(compiled, GraphStep) and capturer
    return data, model, VariantCache(compiled, capturer)


def capture_step(
    config: Config,
    data: Data,
    objective: Objective,
    device: torch.device,
    world: World | None,
    surveys: bool,
    size: int,
    training: bool = True,
) -> CapturedStep:
    """For microbatches of `size` samples."""
    example, largest = example_microbatches(config, data, world, surveys, size)
    given_weight(example.batch, config.train.loss_weight)  # refuses a wrong key before capture does
    if config.objective.kind == "dpo":
        check_pairs(example.batch, example.samples)
    capturer = Capturer(
        objective,
        device,
        fold_masks="causal_mask" not in config.pipeline.disabled_passes,
        evaluates=data.has_eval,
        trains_after_evaluation=bool(config.train.eval_every),
    )
    graph = capturer(example, training)
    is_larger = largest and (config.data.packing or largest.shapes() != example.shapes())  # it may have more tokens
    return CapturedStep(capturer, graph, capturer(largest, training) if largest and is_larger else None)


def _predicted(config: Config, data: Data, captured: CapturedStep, searched: bool) -> frozenset[str]:
    example = captured.graph.batch
    graph = captured.capturer(example, False) if searched else captured.graph  # a search has rewritten its own
    names = with_rows(graph)
    if example.samples == 1:
        return frozenset(name for name in names if name == "loss" or value(graph.outputs[name]).dim())
    with suppress(RefusedError, RunError):  # a model may take only one size
        names &= with_rows(captured.capturer(with_one_more(config, data, example), False))
    return names


def _choice(compiled: CompiledStep) -> Candidate:
    mesh, settings = compiled.context.mesh, compiled.context.settings
    pipeline, size = settings.pipeline, settings.train.microbatch_samples
    pp, dp, tp = map(mesh.size, AXES)
    return Candidate(pp, dp, tp, settings.mesh.zero, pipeline.schedule, pipeline.chunks, pipeline.recompute, size)


def record_choice(plan: Plan) -> dict[str, Any] | None:
    """What a search chose and for which hardware, for a checkpoint's state."""
    if not (plan.search and plan.choice and plan.hardware):
        return None
    return {"hardware": vars(plan.hardware), "choice": plan.choice._asdict()}


def earlier_choice(record: Mapping[str, Any] | None, hardware: Hardware) -> Candidate | None:
    """The devices' number and kind count. What is detected of their speed and memory may vary a little."""
    same = ("name", "devices", "devices_per_node")
    if record and all(record["hardware"][name] == getattr(hardware, name) for name in same):
        return Candidate(**record["choice"])
    return None


def plan_settings(config: Config, state_ratio: float) -> PlanSettings:
    sections = {name: getattr(config, name) for name in PlanSettings.__annotations__ if name in SECTIONS}
    return PlanSettings(**sections, state_ratio=state_ratio, packing=config.data.packing, metrics=asked_metrics(config))


def build_objective(
    module: nn.Module, config: Config, device: torch.device, frozen: Mapping[str, nn.Module] = {}
) -> Objective:
    return Objective(*choose_function(config, device), module, frozen, config.amp, device)


def build_job(
    config: Config,
    rules: DataRules,
    begin: Callable[[str], None] = lambda _: None,
    command: Command = "train",
    class_names: tuple[str, ...] | None = None,
) -> tuple[Data, Model]:
    """`model=hf` takes its vocabulary and classes from the data. A user's builder does not, so it can come first."""
    begin("loading the data")
    context, own_model = source_context(config, rules, begin)
    if command != "train" and config.train.init_from:
        class_names = class_names or saved_classes(config.train.init_from)
    data = load_data(dataclasses.replace(context, command=command, class_names=class_names))
    if command != "train":
        assert data.eval is not None
        data.train, data.longest, data.digest = data.eval, (), None  # a plan is made for the training samples
    if config.model.kind == "hf":
        begin("building the model")
        model = build_model(config.model, config.train, data.info)
    else:
        model = own_model()
    data.check_fits(model.vocab_size, model.max_length)
    return data, model


def source_context(
    config: Config, rules: DataRules, begin: Callable[[str], None] = lambda _: None
) -> tuple[SourceContext, Callable[[], Model]]:
    """And a user's model, which is built once: when a source asks about it, or the caller does."""

    @functools.cache
    def own_model() -> Model:
        begin("building the model")
        model = build_model(config.model, config.train, DataInfo())
        begin("loading the data")
        return model

    context = SourceContext(config.data, config.model, config.loss, config.train.seed, rules)
    if config.model.kind == "hf":
        from pipetrain.models.hf.builder import max_length

        return dataclasses.replace(context, positions=functools.cache(lambda: max_length(config.model))), own_model
    asking = dataclasses.replace(
        context,
        positions=lambda: own_model().max_length,
        pretrained=lambda: own_model().pretrained,
        built_config=lambda: own_model().built_config,
    )
    return asking, own_model
