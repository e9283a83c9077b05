"""From a config to a compiled step, which needs no ranks and no weights."""

import dataclasses
import functools
import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

import torch
from torch import nn

from pipetrain.compiler.capture.side_effects.data_loading import watch_loading
from pipetrain.compiler.compile import CompiledStep
from pipetrain.compiler.context import PlanContext, PlanSettings
from pipetrain.compiler.eager.planning import EagerVariants
from pipetrain.compiler.variant_cache import VariantCache
from pipetrain.config.metric_names import asked_metrics
from pipetrain.config.schema import Config
from pipetrain.config.search import open_keys
from pipetrain.config.typed import SECTIONS
from pipetrain.data import Data, DataRules, SourceContext, load_data
from pipetrain.data.info import DataInfo
from pipetrain.data.model_name import ADAPTER_CONFIG, saved_classes
from pipetrain.data.streams.stream import Stream
from pipetrain.distributed.world import World
from pipetrain.ir.hardware import Hardware
from pipetrain.ir.mesh import AXES, Mesh
from pipetrain.ir.plan import Plan
from pipetrain.ir.search import Candidate
from pipetrain.models import Model, build_model
from pipetrain.models.export.structure import check_export
from pipetrain.models.python_state.reachable import PythonState
from pipetrain.models.quantization import check_nf4_mesh, describe_nf4, nf4_weights
from pipetrain.objectives.choice import choose_function
from pipetrain.objectives.frozen_models import add_frozen_models, wanted_by
from pipetrain.objectives.objective import Objective
from pipetrain.optim.optimizer import group_notes, state_ratio
from pipetrain.optim.optimizer_probe import check_optimizer
from pipetrain.optim.settings import OptimizerSettings
from pipetrain.trainer.eager_job import plan_eager_job
from pipetrain.trainer.graph_job import SearchRequest, plan_graph_job
from pipetrain.trainer.hardware import check_precision, resolve_hardware
from pipetrain.trainer.run_size import run_size
from pipetrain.utils.errors import NoCut, NoGraph, RefusedError

Command = Literal["train", "eval", "predict"]
Step = TypeVar("Step", bound=CompiledStep)


class KnownCause(NamedTuple):
    """Why no graph holds the model, from a checkpoint or a later batch."""

    text: str
    rows: Sequence[int] = ()  # the training samples that have shown it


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
    no_graph: KnownCause | None = None,
) -> tuple[Data, Model, VariantCache | EagerVariants]:
    """`device` is the one to trace for. Without a `world`, no rank is spoken to.

    `rules` are those by which a resumed run began to make its samples. What is `built` is not built again.
    A search keeps only the size of `mesh` and its fixed axes. It starts from the `earlier` record of a resumed run's
    choice, and if it `takes_any` it stops at the first plan that fits. Its result may be a nearest miss.
    `no_graph` is a cause that is already known. With it, `pipeline.capture=auto` tries no graph.
    """

    def begin(activity: str) -> None:
        if world:
            world.activity = activity

    check_precision(config, device)
    hardware, searched = resolve_hardware(config, mesh.size(), device, world), open_keys(config)
    optimizer = OptimizerSettings.of(config)
    check = functools.cache(functools.partial(_check_optimizer, config, optimizer))
    if not searched:
        check(*map(mesh.size, AXES), config.mesh.zero)
    data, model = built or build_job(config, rules or DataRules(), begin, command, class_names)
    training, predicts = command == "train", command == "predict"
    groups = group_notes(config, model.module) if training else []
    if training:
        check_export(model.module, config.export)
    options = {"dropout": dropout, "predicts": predicts, "download": world is not None}
    model, objective = _with_objective(config, data, model, device, begin, **options)
    quantized = nf4_weights(model, config.model.quantize, objective.precision.kept)
    check_nf4_mesh(quantized, 1 if "mesh.tp" in searched else mesh.size("tp"))
    settings = plan_settings(config, state_ratio(optimizer))
    context = PlanContext(hardware, mesh, dataclasses.replace(settings, quantized=quantized, predicts=predicts))

    def check_candidate(candidate: Candidate) -> None:
        check(*(min(2, degree) for degree in candidate[:3]), min(1, candidate.zero))  # as the probes take time
        check_nf4_mesh(quantized, candidate.tp)

    def completed(step: Step) -> Step:
        of_model = *model.notes, *groups, *objective.notes, *describe_nf4(model, quantized)
        notes = *data.notes, *of_model, *hardware.notes, *step.plan.notes
        whole = dataclasses.replace(
            step.plan, notes=notes, run=run_size(config, data, model, step), choice=_choice(step)
        )
        return dataclasses.replace(step, plan=whole)

    progress = functools.partial(begin, "searching for a mesh")
    request = SearchRequest(searched, earlier_choice(earlier, hardware), check_candidate, progress, takes_any)
    capture, no_cut = config.pipeline.capture, None
    cause = no_graph.text if no_graph and capture == "auto" else None
    if no_graph and training and not isinstance(data.train, Stream):
        data.unusual = tuple(row for row in no_graph.rows if row < len(data.train))
    if capture != "eager" and not cause:
        try:
            graph, capturer = plan_graph_job(
                config, data, objective, context, device, world, request, training=training
            )
            return data, model, VariantCache(completed(graph), capturer)
        except NoGraph as refusal:
            check_may_leave_graph(config, refusal)
            cause, spent = refusal.cause, refusal.spent
            no_cut = str(refusal) if isinstance(refusal, NoCut) else None
        if spent:
            begin("building the model")
            again = build_model(config.model, config.train, data.info)
            model, objective = _with_objective(config, data, again, device, begin, **options)
            check_none_is_spent(PythonState.of_model(objective.module, objective.loss), spent, cause)
    try:
        eager = plan_eager_job(
            config, data, model, objective, context, device, world, request, cause, training=training
        )
    except RefusedError:
        if no_cut:  # a graph does hold the model, so fewer stages are the nearer way out
            raise RefusedError(no_cut) from None
        raise
    eager = dataclasses.replace(eager, plan=dataclasses.replace(eager.plan, no_graph=cause))
    return data, model, EagerVariants(completed(eager))


def check_may_leave_graph(config: Config, refusal: NoGraph) -> None:
    if config.pipeline.capture == "graph":
        raise RefusedError(f"{refusal}\npipeline.capture=auto would try eager stages instead.") from refusal.__cause__


def _check_optimizer(config: Config, optimizer: OptimizerSettings, pp: int, dp: int, tp: int, zero: int) -> None:
    check_optimizer(optimizer, config.lr_schedule, Mesh({"pp": pp, "dp": dp, "tp": tp}), zero, config.train.engine)


def _with_objective(
    config: Config,
    data: Data,
    model: Model,
    device: torch.device,
    begin: Callable[[str], None],
    *,
    dropout: bool,
    predicts: bool,
    download: bool,
) -> tuple[Model, Objective]:
    """The model gets the frozen ones that the objective names."""
    function, loss = choose_function(config, device, predicts=predicts)
    if wanted := wanted_by(function):
        begin(f"building the {' and the '.join(wanted)}")
        model = add_frozen_models(model, wanted, config, data, download=download)
    begin("planning")
    frozen = {name: each.module for name, each in model.frozen.items()}
    objective = Objective(function, loss, model.module, frozen, config.amp, device, dropout)
    if config.data.kind == "custom" or config.data.collate is not None:
        watch_loading(data, objective, "A graph" if config.pipeline.capture == "graph" else "The stages")
    return model, objective


def check_none_is_spent(state: PythonState, spent: Sequence[object], cause: str) -> None:
    """`state` is that of a model which is built again. That does not renew a global iterator."""
    if any(isinstance(each, Iterator) and not isinstance(each, io.IOBase) and each in state for each in spent):
        raise RefusedError(
            f"{cause}. Planning has advanced an iterator that outlives the model, and cannot put it back. Make the "
            "iterator in the model's constructor, or count with a number."
        )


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
