"""What tells one model from another, whatever its files are called and however it is run.

All of it is digests, so no value from the environment reaches a checkpoint this way.
"""

import ast
import inspect
import json
import sys
import types
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any, TypedDict

import torch

from pipetrain.checkpoint.ranks import Ranks
from pipetrain.checkpoint.reader import Checkpoint
from pipetrain.checkpoint.weights import digest_of
from pipetrain.compiler.cache.plan_cache import CachingCapturer, cache_of
from pipetrain.compiler.variant_cache import VariantCache
from pipetrain.config import given
from pipetrain.config.schema import AmpConfig, LogConfig
from pipetrain.distributed.world import World
from pipetrain.ir.batch import FlatBatch, describe, rebuild
from pipetrain.ir.graph import StepGraph, fingerprints
from pipetrain.ir.nodes import has_side_effect
from pipetrain.models import Model, lora
from pipetrain.models.deferred_init.tape import Step, View
from pipetrain.models.saved_adapter import ADAPTER_FILE, ADAPTER_PICKLE, NAMED_ADAPTER
from pipetrain.models.weights import Stored, WeightFiles, checksum
from pipetrain.trainer.build import build_objective
from pipetrain.trainer.engine import TrainEngine
from pipetrain.trainer.given_model import began_with
from pipetrain.utils.bundled import PACKAGE
from pipetrain.utils.errors import RefusedError
from pipetrain.utils.run_folder import digest
from pipetrain.utils.torch_private import tree_map_only

# These keys of a transformers config do not change what the model computes.
_BOOKKEEPING = {"architectures", "dtype", "torch_dtype", "transformers_version", "use_cache", "gradient_checkpointing"}


class ModelIdentity(TypedDict, total=False):
    pretrained: str | None  # the tensors of model.name
    init_from: str | None  # those of train.init_from; left out if that is gone
    adapter: str | None  # those of an adapter in model.name
    scales: str  # of LoRA's layers, which an adapter's own config may set
    config: dict[str, str]  # each key of a transformers config
    trained: str  # which parameters are
    frozen: dict[str, str]  # the weights of each of the objective's frozen models
    object: str  # the weights with which a model that was given to `pipetrain.train` began the run
    # The rest is only for a model or loss with code of the user's own.
    built: str | None  # how the builder makes the starting weights, and those that it loads
    graph: str | None  # one microbatch's forward and backward pass in fp32; None if they cannot be captured so
    shapes: dict[str, list[int]]  # of that microbatch. A resumed run uses them again, whatever its own are.
    code: str  # the source of the user's classes, without comments
    conditions: str  # all else that `built` and `graph` may depend on, such as library versions


def identify_model(engine: TrainEngine, ranks: Ranks, earlier: ModelIdentity) -> ModelIdentity:
    """Collective. The ranks share the reading of weights, so that each is read once."""
    config, model = engine.config, engine.model
    digests = {files.setting: read_digest(engine, ranks, files) for files in model.files}
    identity = ModelIdentity(
        pretrained=digests.get("model.name"),
        init_from=digests.get("train.init_from"),
        adapter=digests.get(NAMED_ADAPTER),
        scales=digest(lora.scales(model.module)),
        config={key: digest(item) for key, item in _leaves(model.hf_config.to_dict() if model.hf_config else {})},
        trained=_trained(model),
    )
    if model.frozen:
        identity["frozen"] = {name: _frozen_weights(engine, ranks, each) for name, each in model.frozen.items()}
    if given.is_object(config.model.target):
        identity["config"].pop("problem_type", None)  # a call with labels fills it in, and `graph` has the loss
        if (weights := given.weights()) and not any(map(_replaces_all, model.files)):
            # After a restart, the program has made its model anew, perhaps from another seed.
            weights = earlier.get("object", weights) if engine.world.restarts else weights
            start = partial(began_with, engine.world.run_dir, config.checkpoint.resume, weights, earlier.get("object"))
            identity["object"] = ranks.on_first(start)
    elif config.model.kind == "custom":
        identity["built"] = None if config.train.init_from else built_weights(engine, ranks, model)
    if config.model.kind == "custom" or config.model.trust_remote_code or config.loss.target or config.objective.target:
        identity |= ranks.on_first(partial(_computation, engine, earlier.get("shapes", {})))
    return identity


def _replaces_all(files: WeightFiles) -> bool:
    return Path(files.place).name not in (ADAPTER_FILE, ADAPTER_PICKLE)


def _trained(model: Model) -> str:
    return digest(sorted(name for name, each in model.module.named_parameters() if each.requires_grad))


def check_shared_weights(model: Model, checkpoint: Checkpoint) -> None:
    """A copy of the starting weights shares the model's frozen ones, so the checkpoint must not have trained those."""
    before = checkpoint.state.get("identity", {}).get("model", {}).get("trained")
    if before in (None, _trained(model)) or all(each.requires_grad for each in model.module.parameters()):
        return
    for name in (name for name, each in model.frozen.items() if each.is_copy):
        raise RefusedError(
            f"The objective's {name} shares the model's frozen weights, but {checkpoint.path} trained other "
            f"parameters than this run would. Undo the change, such as one to train.freeze, or name the {name}."
        )


def _frozen_weights(engine: TrainEngine, ranks: Ranks, model: Model) -> str:
    """Files decide where they can, because another version of a library may load them by other ops."""
    if model.is_copy and given.is_object(engine.config.model.target):
        return shared_digest(engine.world, ranks, model.values, Stored.checksum)
    is_built = not model.files or model.new_weights
    digests = [read_digest(engine, ranks, files) for files in model.files]
    seeds = {name: found for name, source in model.sources.items() if (found := _seeds(source))}
    return digest(digests, sorted(seeds.items()), built_weights(engine, ranks, model) if is_built else None)


def built_weights(engine: TrainEngine, ranks: Ranks, model: Model) -> str:
    """Weights that were not made yet are told by the ops that will make them, so none has to be."""
    return shared_digest(engine.world, ranks, model.sources, _source)


def read_digest(engine: TrainEngine, ranks: Ranks, files: WeightFiles) -> str:
    files.digest = files.digest or shared_digest(engine.world, ranks, files.tensors, Stored.checksum)
    return files.digest


def shared_digest(world: World, ranks: Ranks, parts: Mapping[str, Any], read: Callable[[Any], str]) -> str:
    def share() -> Iterator[tuple[str, str]]:
        for name in sorted(parts)[world.rank :: world.mesh.size()]:
            world.activity = "reading the starting weights"
            yield name, read(parts[name])

    return digest_of(pair for pairs in ranks.on_all(lambda: list(share())) for pair in pairs)


def _seeds(source: View | torch.Tensor) -> list[str]:
    """A draw mostly goes on from another tensor's, so its own ops do not show the seed."""
    seeds = set()
    for step in _steps(source) if isinstance(source, View) else ():
        start = step.draws_from
        while isinstance(start, Step):
            start = start.draws_from
        seeds |= set() if start is None else {checksum(start)}
    return sorted(seeds)


def _steps(source: View) -> list[Step]:
    steps: set[Step] = set()
    waiting = [source.block.writer] if source.block.writer else []
    while waiting:
        if (step := waiting.pop()) not in steps:
            steps.add(step)
            waiting += step.needs
    return sorted(steps, key=lambda step: step.index)


def _source(source: View | torch.Tensor) -> str:
    if isinstance(source, torch.Tensor):
        return checksum(source)
    lines = []
    for step in _steps(source):
        start = step.draws_from if isinstance(step.draws_from, torch.Tensor) else None
        inputs = tree_map_only(View, attrgetter("shape", "stride", "offset"), (step.args, step.kwargs, start))
        name = getattr(step.function, "__name__", "")
        lines.append((name, tree_map_only(torch.Tensor, checksum, inputs)))
    return digest(lines)


def _leaves(settings: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, item in settings.items():
        if key in (*_BOOKKEEPING, "id2label", "label2id") or str(key).startswith("_"):
            continue  # the classes are compared with the data
        if isinstance(item, dict):
            yield from _leaves(item, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", json.dumps(item, default=str)


def _digest_of(step: StepGraph) -> str:
    names, inputs = fingerprints(step.graph.nodes), set(step.inputs.values())
    # Assertions have side effects too, but store nothing.
    stores = (node for node in filter(has_side_effect, step.ops()) if inputs & {*node.all_input_nodes[:1]})
    return digest(names[step.outputs["loss"]], sorted(names[node] for node in stores))


def _computation(engine: TrainEngine, shapes: Mapping[str, list[int]]) -> ModelIdentity:
    config, module, device = engine.config, engine.model.module, engine.world.device
    engine.world.activity = "identifying the model"
    batch = _reshaped(engine.compiled.example, shapes)
    frozen = {name: each.module for name, each in engine.model.frozen.items()}
    objective, graph = build_objective(module, replace(config, amp=AmpConfig(), log=LogConfig()), device, frozen), None
    with suppress(RefusedError):  # as when the model runs only under autocast
        if isinstance(variants := engine.variants, VariantCache):
            graph = _digest_of(CachingCapturer(objective, device, cache_of(variants.capturer))(batch, True))
    parts = [*module.modules(), *([getattr(objective.loss, "func", objective.loss)] if objective.loss else [])]
    kinds = {part if inspect.isfunction(part) else type(part) for part in parts}
    kinds |= {base for kind in kinds for base in getattr(kind, "__mro__", ())}
    packages = {"torch", *(str(kind.__module__).partition(".")[0] for kind in kinds)}
    folders = "compiler/capture", "models", "objectives"
    tracing = [file for part in folders for file in sorted((PACKAGE / part).rglob("*.py"))]
    conditions = (
        sorted((name, str(getattr(sys.modules.get(name), "__version__", ""))) for name in packages),
        [zlib.crc32(file.read_bytes()) for file in tracing],
        (device.type, torch.cuda.is_available(), torch.backends.cpu.get_cpu_capability()),
        (config.train.seed, config.train.loss_weight),
        [(describe(path), tensor.dtype, tuple(tensor.shape)) for path, tensor in batch.tensors.items()],
        [(describe(path), _shown(item)) for path, item in batch.others.items()],
    )
    return ModelIdentity(
        graph=graph,
        shapes={describe(path): list(tensor.shape) for path, tensor in batch.tensors.items()},
        code=digest(sorted([*map(_syntax, {file for kind in kinds if (file := _own_file(kind))}), *_sent(kinds)])),
        conditions=digest(conditions),
    )


def _reshaped(example: FlatBatch, shapes: Mapping[str, list[int]]) -> FlatBatch:
    if shapes.keys() != set(map(describe, example.tensors)):
        return FlatBatch.of(example.batch, example.samples)  # with no varying size, whatever the data is

    def replace(path: Any, leaf: Any) -> Any:
        return leaf.new_zeros(shapes[describe(path)]) if path in example.tensors else leaf

    return FlatBatch.of(rebuild(dict(example.batch), replace), example.samples)


def _shown(item: Any) -> str:
    return json.dumps(item, skipkeys=True, default=lambda other: type(other).__name__)


def _own_file(kind: Any) -> Path | None:
    """Where a class or function is defined, unless that is in an installed library."""
    file = Path(getattr(sys.modules.get(kind.__module__), "__file__", None) or "")
    is_library = kind.__module__ in sys.stdlib_module_names or {"site-packages", "dist-packages"} & {*file.parts}
    return file if file.suffix == ".py" and not is_library and PACKAGE not in file.parents else None


def _sent(kinds: Iterable[Any]) -> Iterator[str]:
    """A script's or notebook's code reaches the ranks in no file, and with the global variables that it uses."""
    waiting, seen = list(kinds), set()
    while waiting:
        item = inspect.unwrap(waiting.pop())
        if getattr(item, "__module__", None) != "__main__" or item in seen:
            continue
        seen.add(item)
        if inspect.isfunction(item):
            used, code = dict[str, Any](), _instructions(item.__code__, item.__doc__)
            with suppress(ValueError):  # a variable of its closure has no value yet
                found = inspect.getclosurevars(item)
                used = {**found.globals, **found.nonlocals}
        else:
            used, code = dict(vars(item)), None
        waiting += [each for each in used.values() if inspect.isfunction(each) or isinstance(each, staticmethod)]
        numbers = {name: each for name, each in used.items() if isinstance(each, int | float) and name[:2] != "__"}
        yield digest(item.__qualname__, code, sorted(numbers.items()))


def _instructions(value: Any, docstring: str | None) -> Any:
    """Without line numbers or the file's name, which a cell changes each time that it is run."""
    if isinstance(value, types.CodeType):
        return value.co_code.hex(), value.co_names, [_instructions(each, docstring) for each in value.co_consts]
    return sorted(map(repr, value)) if isinstance(value, frozenset) else repr(None if value == docstring else value)


def _syntax(file: Path) -> str:
    try:
        tree = ast.parse(file.read_bytes())
    except (OSError, SyntaxError):  # it was imported from an archive, or is being edited
        return ""
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node) is not None:
            del node.body[0]
    return ast.unparse(tree)
