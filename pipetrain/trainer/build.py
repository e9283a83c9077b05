"""From a config to a compiled step, which needs no ranks and no weights."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import torch
from torch import nn

from pipetrain.codegen.microbatch_weight import given_weight
from pipetrain.compiler.capture.capture import Capturer
from pipetrain.compiler.capture.gpu_attention import gpu_attention
from pipetrain.compiler.capture.side_effects.data_loading import watch_loading
from pipetrain.compiler.compile import plan
from pipetrain.compiler.context import Hardware, PlanSettings
from pipetrain.compiler.variant_cache import VariantCache
from pipetrain.config.schema import Config
from pipetrain.config.typed import SECTIONS
from pipetrain.data import Data, DataRules, SourceContext, load_data
from pipetrain.data.info import DataInfo
from pipetrain.data.loader import Loader
from pipetrain.data.survey import Survey, microbatch_of, survey
from pipetrain.distributed.devices import resolve_device, resolve_mesh
from pipetrain.distributed.exchange import all_gather_json
from pipetrain.distributed.world import World
from pipetrain.ir.batch import FlatBatch
from pipetrain.ir.mesh import Mesh
from pipetrain.ir.plan import Plan
from pipetrain.models import Model, build_model
from pipetrain.models.objective import Objective
from pipetrain.models.quantization import describe_nf4, nf4_weights
from pipetrain.optim.optimizer import state_ratio
from pipetrain.optim.optimizer_probe import check_optimizer
from pipetrain.optim.settings import OptimizerSettings
from pipetrain.profile.profiler import Profiler
from pipetrain.trainer.hardware import check_precision, has_bf16, memory_limit


def check_model_config(config: Config) -> None:
    """Refuses a slip in `model.config`. It runs before the fork, so must not download or run a model's own code."""
    model = config.model
    if model.config and not model.trust_remote_code and (not model.name or Path(model.name).expanduser().is_dir()):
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
) -> tuple[Data, Model, VariantCache]:
    """`device` is the one to trace for. Without a `world`, no rank is spoken to.

    `rules` are those by which a resumed run began to make its samples. What is `built` is not built again.
    """

    def begin(activity: str) -> None:
        if world:
            world.activity = activity

    check_precision(config, device)
    memory = memory_limit(config, mesh, device, world)
    optimizer = OptimizerSettings(config.optim, config.train.decay)
    check_optimizer(optimizer, config.lr_schedule, mesh, config.mesh.zero, config.train.engine)
    data, model = built or _build(config, rules or DataRules(), begin)
    begin("planning")
    objective = build_objective(model.module, config, device, dropout=dropout)
    quantized = nf4_weights(model, config.model.quantize, objective.precision.kept, mesh.size("tp"))
    if config.data.kind == "custom" or config.data.collate is not None:
        watch_loading(data, objective)
    samples = min(config.train.microbatch_size, config.train.batch_size, len(data.train))
    example = FlatBatch.of(Loader(data, config.data, config.train).example(), samples)
    # Searching a user's dataset takes seconds, which a run spends only where memory may decide its plan.
    is_bound = device.type == "cuda" or config.hardware.memory_gib or config.pipeline.recompute == "auto"
    if data.digest is None and not data.longest and (is_bound or world is None):
        data.longest = _find_longest(data, config, world)
    rows = list(itertools.islice(itertools.cycle(data.longest), samples))
    largest = FlatBatch.of(microbatch_of(data, config.data, rows, config.launch.timeout), samples) if rows else None
    given_weight(example.batch, config.train.loss_weight)  # refuses a wrong key before capture does
    capture = Capturer(
        objective,
        device,
        fold_masks="causal_mask" not in config.pipeline.disabled_passes,
        evaluates=data.eval is not None and len(data.eval) > 0,
        trains_after_evaluation=bool(config.train.eval_every),
    )
    graph = capture(example, True)
    largest_graph = capture(largest, True) if largest and largest.shapes() != example.shapes() else None
    wanted = resolve_device(config)
    can_profile = config.pipeline.cost_model == "profile" and device.type == wanted
    settings = dataclasses.replace(plan_settings(config, state_ratio(optimizer)), quantized=quantized)
    profiler = Profiler(settings, mesh, world, config.launch.nodes, config.checkpoint.resume) if can_profile else None
    compiled = plan(graph, Hardware(wanted, profiler, memory, config.amp.tf32), mesh, settings, largest_graph)
    notes = *data.notes, *model.notes, *describe_nf4(model, quantized), *compiled.plan.notes
    noted = dataclasses.replace(compiled.plan, notes=notes)
    return data, model, VariantCache(dataclasses.replace(compiled, plan=noted), capture)


def plan_settings(config: Config, state_ratio: float) -> PlanSettings:
    sections = {name: getattr(config, name) for name in PlanSettings.__annotations__ if name in SECTIONS}
    return PlanSettings(**sections, state_ratio=state_ratio)


def build_objective(module: nn.Module, config: Config, device: torch.device, *, dropout: bool = True) -> Objective:
    return Objective(module, device, config.loss, config.amp, config.train.loss_weight, config.log.outputs, dropout)


def _build(config: Config, rules: DataRules, begin: Callable[[str], None]) -> tuple[Data, Model]:
    """`model=hf` takes its vocabulary and classes from the data. A user's builder does not, so it can come first."""

    @functools.cache
    def own_model() -> Model:
        begin("building the model")
        model = build_model(config.model, config.train, DataInfo())
        begin("loading the data")
        return model

    begin("loading the data")
    context = SourceContext(config.data, config.model, config.loss, config.train.seed, rules)
    if config.model.kind == "hf":
        from pipetrain.models.hf.builder import max_length

        data = load_data(dataclasses.replace(context, positions=functools.partial(max_length, config.model)))
        begin("building the model")
        model = build_model(config.model, config.train, data.info)
    else:
        asking = dataclasses.replace(
            context,
            positions=lambda: own_model().max_length,
            pretrained=lambda: own_model().pretrained,
            built_config=lambda: own_model().built_config,
        )
        data = load_data(asking)
        model = own_model()
    data.check_fits(model.vocab_size, model.max_length)
    return data, model


def _find_longest(data: Data, config: Config, world: World | None) -> tuple[int, ...]:
    """The search is bounded by the clock, so rank 0's counts. Without a fork all read, to advance a generator alike."""
    found = survey(data, config.data) if not (world and world.rank and config.data.prefetch) else Survey()
    own = found.samples, *found.largest
    read, elements, index = all_gather_json(own, world.control)[0] if world else own
    if read < len(data.train):
        data.notes.append(
            f"Memory is planned for the largest of {read:,} samples that were read, of {len(data.train):,}"
        )
    return (index,) if elements else ()


@contextmanager
def tracing_device(config: Config) -> Iterator[torch.device]:
    """For planning without ranks. Without a GPU, a GPU plan is traced for the CPU."""
    wanted = resolve_device(config)
    # An old card would choose other kernels than the named one.
    has_gpu = wanted == "cuda" and torch.cuda.is_available() and (not config.hardware.gpu or has_bf16())
    device = torch.device("cuda", 0) if has_gpu else torch.device("cpu")
    with nullcontext() if device.type == wanted else gpu_attention():
        yield device


def preview(config: Config) -> tuple[Data, Model, Plan]:
    with tracing_device(config) as device:
        data, model, variants = plan_job(config, resolve_mesh(config), device)
    found = variants.compiled.plan
    if device.type == resolve_device(config):
        return data, model, found
    note = "This GPU plan is an estimate: without a GPU the model was traced for the CPU, whose ops differ."
    note += " Nothing could be timed." if config.pipeline.cost_model == "profile" else ""
    return data, model, dataclasses.replace(found, notes=(*found.notes, note))
