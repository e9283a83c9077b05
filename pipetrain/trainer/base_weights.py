"""The frozen weights of a LoRA run that files already hold, and that its checkpoints therefore leave out."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from pipetrain.checkpoint import Checkpoint
from pipetrain.checkpoint.ranks import Ranks
from pipetrain.checkpoint.weights import Base, bases_of
from pipetrain.models.hf.modules import has_adapters, loaded_parts, locate, unwrapped
from pipetrain.models.hf.pretrained import open_pretrained
from pipetrain.models.weights import Stored, WeightFiles
from pipetrain.trainer.engine import TrainEngine
from pipetrain.trainer.model_identity import read_digest
from pipetrain.utils.errors import RefusedError


class BaseWeights(NamedTuple):
    bases: list[Base]  # for checkpoints to record
    values: Mapping[str, Stored]


def find_base_weights(engine: TrainEngine, ranks: Ranks, checkpoint: Checkpoint | None) -> BaseWeights:
    """Collective. A resumed run takes them as its checkpoint says, and is refused if the files are others."""
    module, run_dir = engine.model.module, engine.world.run_dir.resolve()
    if not (bases_of(checkpoint) if checkpoint else has_adapters(module)):
        return BaseWeights([], {})
    sources = [*engine.model.files, *_loaded_by_builder(engine, ranks)]
    for files in sources:
        read_digest(engine, ranks, files)
    if checkpoint is None:
        pairs = [(_match(engine, ranks, files), files) for files in sources]
    else:
        pairs = [(base, _present_files(engine, ranks, base, sources)) for base in bases_of(checkpoint)]
    frozen = {name for name, parameter in module.named_parameters() if not parameter.requires_grad}
    bases, values = list[Base](), dict[str, Stored]()
    for base, files in pairs:
        values |= base.weights(files)
        keys, converted = ({name: at[name] for name in at if name in frozen} for at in (base.keys, base.converted))
        if (keys or converted) and run_dir not in Path(files.place).parents:  # the run may replace its own files
            bases.append(replace(base, place=files.place, revision=files.revision, keys=keys, converted=converted))
    return BaseWeights(bases, values)


def _loaded_by_builder(engine: TrainEngine, ranks: Ranks) -> list[WeightFiles]:
    """Those whose files every rank has."""
    found = {}
    for name in engine.model.pretrained if engine.config.model.kind == "custom" else ():
        with suppress(RefusedError):
            if files := open_pretrained("model._target_", locate(name), download=False):
                found[name] = files
    everyone = ranks.on_all(lambda: list(found))
    return [files for name, files in found.items() if all(name in names for names in everyone)]


def _present_files(engine: TrainEngine, ranks: Ranks, base: Base, sources: list[WeightFiles]) -> WeightFiles:
    """The base may have moved. If the run names none in its place, it must be where it was."""
    named = [files for files in sources if files.setting == base.setting]
    files = next((files for files in sources if files.digest == base.digest), None) or (named or [base.open()])[0]
    read_digest(engine, ranks, files)
    return files


def _match(engine: TrainEngine, ranks: Ranks, files: WeightFiles) -> Base:
    """Most weights are known to be read from the files. The others are compared with what loading those gives."""
    model, world = engine.model, engine.world
    base = Base(files.setting, files.place, files.revision, files.digest)
    keys = {id(stored): key for key, stored in files.tensors.items()}
    frozen = {name: model.values[name] for name, at in model.module.named_parameters() if not at.requires_grad}
    base.keys = {name: keys[id(stored)] for name, stored in frozen.items() if id(stored) in keys}
    read = {id(stored) for each in model.files for stored in each.tensors.values()}
    path, part = next((at for at in loaded_parts(model.module) if locate(at[1].name_or_path) == files.place), ("", 0))
    rest = {name: unwrapped(name.removeprefix(path)) for name, stored in frozen.items() if id(stored) not in read}
    if not (part and rest):
        return base
    from pipetrain.models.hf.tensor_conversion import describe_conversion, outline_from, own_names

    try:
        conversion = describe_conversion(part)
        loaded = own_names(outline_from(conversion), files.tensors)
    except Exception:  # a class of the user's own; its weights are then saved with the rest
        return base

    def same_ones() -> Iterator[str]:
        for name in [name for name, key in rest.items() if key in loaded][world.rank :: world.mesh.size()]:
            world.activity = "comparing the starting weights with their files"
            ours = frozen[name].read()
            if torch.equal(ours, loaded[rest[name]].read().to(ours.dtype)):
                yield name

    for name in sorted(name for names in ranks.on_all(lambda: list(same_ones())) for name in names):
        if id(loaded[rest[name]]) in keys:
            base.keys[name] = keys[id(loaded[rest[name]])]
        else:
            base.converted[name], base.conversion = rest[name], conversion
    return base
