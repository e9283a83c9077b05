"""The model that was given to `pipetrain.train`: telling it again, and putting the trained weights into it."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from pipetrain.checkpoint import Checkpoint
from pipetrain.checkpoint.saved_model import saved_model
from pipetrain.checkpoint.weights import bases_of, digest_of, read_bases, trained_model
from pipetrain.config.schema import Config
from pipetrain.data.info import DataInfo
from pipetrain.distributed.exchange import all_gather_json
from pipetrain.distributed.world import World
from pipetrain.models.export.files import CONFIG, unpack
from pipetrain.models.export.merging import with_merged
from pipetrain.models.export.structure import PEFT_WRAPPER, ModelState, Structure
from pipetrain.models.hf.modules import adapted_base, has_adapters, is_transformers, unwrapped
from pipetrain.models.model import build_model
from pipetrain.models.module_tensors import named_tensors, state_keys
from pipetrain.models.saved_adapter import adapter_at
from pipetrain.models.weights import checksum
from pipetrain.utils.errors import RefusedError, RunError
from pipetrain.utils.files import write_whole, writing
from pipetrain.utils.formatting import some
from pipetrain.utils.run_folder import resume_path

# Pairs of digests: the weights that the run began with, and some that it left in the object.
RECORD = "model_object.json"
_OWN_ADAPTERS = "Give the model that peft.get_peft_model returns, and leave model.lora out."


def checksums(module: nn.Module) -> dict[str, str]:
    """Empty for a model with no values yet, which the ranks refuse."""
    tensors = named_tensors(module)
    if any(nn.parameter.is_lazy(tensor) or tensor.is_meta for tensor in tensors.values()):
        return {}
    return {name: checksum(tensor) for name, tensor in tensors.items()}


def differing_weights(own: Mapping[str, str], world: World) -> tuple[list[str], str]:
    """Collective. The tensors in which some launcher's model is not rank 0's, and the digest of that one."""
    first, *others = everyone = all_gather_json(own, world.control)
    for rank, theirs in enumerate(everyone):
        forms = [{(name, value.partition("]")[0]) for name, value in each.items()} for each in (first, theirs)]
        if names := sorted({name for name, _ in forms[0] ^ forms[1]}):
            raise RefusedError(f"Ranks 0 and {rank} were given different models: they differ in {some(names)}.")
    return [name for name in first if any(theirs[name] != first[name] for theirs in others)], digest_of(first.items())


def broadcast_weights(module: nn.Module, names: list[str], world: World) -> None:
    """Collective. As under DDP, all start from rank 0's."""
    tensors = named_tensors(module)
    for name in names:
        world.activity = "sharing rank 0's starting weights"
        value = tensors[name].detach().clone(memory_format=torch.contiguous_format)
        dist.broadcast(value.view(-1).view(torch.uint8), 0, group=world.control)
        tensors[name].detach().copy_(value)
    dist.barrier(world.control)


def began_with(run_dir: Path, resume: str, now: str, earlier: str | None) -> str:
    """An object that holds what a run left in it is still the model that the run began with."""
    named = resume_path(resume)  # a run folder, or a checkpoint in one
    folders = [run_dir, named, *named.resolve().parents[:2]] if named else [run_dir]
    return earlier if earlier and any([earlier, now] in _recorded(folder) for folder in folders) else now


def _record(run_dir: Path, checkpoint: Checkpoint, left: Mapping[str, str]) -> None:
    pairs = _recorded(run_dir)
    pair = [checkpoint.state["identity"]["model"].get("object"), digest_of(left.items())]
    if pair[0] and pair not in pairs:
        with writing(run_dir / RECORD):
            write_whole(run_dir / RECORD, json.dumps([*pairs, pair]))


def _recorded(run_dir: Path) -> list[Any]:
    with suppress(OSError, ValueError, TypeError):
        return list(json.loads((run_dir / RECORD).read_bytes()))
    return []


def gets_adapters(module: nn.Module, config: Config) -> bool:
    """Whether the ranks will add some to their copies."""
    start = config.train.init_from
    if has_adapters(module) and config.model.lora.rank:
        raise RefusedError("model.lora: the model has adapters already. Leave model.lora out to train those.")
    return not has_adapters(module) and bool(config.model.lora.rank or (start and adapter_at(Path(start).expanduser())))


def check_mergeable(module: nn.Module, config: Config) -> None:
    """Refuses adapters that could not be merged into the object once they are trained."""
    _merged_names(module, Structure.of(ModelState(build_model(config.model, config.train, DataInfo()).module)))


def _merged_names(module: nn.Module, structure: Structure) -> dict[str, str]:
    """For each saved tensor of the object, the name that it has once the ranks' adapters are merged."""
    problem = "The adapters cannot be merged into the model object, because"
    if structure.obstacle:
        raise RefusedError(f"{problem} {structure.obstacle}. {_OWN_ADAPTERS}")
    names = {}
    for name, (first, *others) in state_keys(module).items():
        names[name] = structure.merged[first]
        if untied := [key for key in others if structure.merged[key] != names[name]]:
            raise RefusedError(f"{problem} it ties {first} to {untied[0]}, whose adapters differ. {_OWN_ADAPTERS}")
    return names


@torch.no_grad()
def load_trained(module: nn.Module, checkpoint: Checkpoint, run_dir: Path | None) -> None:
    """In place, a tensor at a time, and only once all have been read and their digest is recorded in `run_dir`."""
    saved, tensors = saved_model(checkpoint), named_tensors(module)
    bases = read_bases(bases_of(checkpoint), lambda: None)
    trained = trained_model(checkpoint, bases, torch.device("cpu"), lambda: None)
    if saved.structure.updates and not tensors.keys() <= trained.keys():  # the ranks added adapters
        merged = with_merged(trained, saved.structure.updates)
        trained = {unwrapped(name).removeprefix(PEFT_WRAPPER): stored for name, stored in trained.items()}
        trained |= {name: merged[source] for name, source in _merged_names(module, saved.structure).items()}
    if missing := [name for name in tensors if name not in trained]:
        raise RunError(f"The model object keeps its weights, because {checkpoint.path} lacks {some(missing)}.")
    changed, left = [], {}
    for name, tensor in tensors.items():
        value = trained[name].read()
        # One that the ranks only held in half precision keeps its other digits.
        is_same = torch.equal(tensor.to("cpu", value.dtype), value)
        changed += [] if is_same else [name]
        left[name] = checksum(tensor if is_same else value.to(tensor.dtype))
    if run_dir:
        _record(run_dir, checkpoint, left)
    for name in changed:
        _overwrite(tensors[name], trained[name].read())
    if is_transformers(base := adapted_base(module)) and CONFIG in saved.files:
        _name_classes(base.config, json.loads(unpack(saved.files[CONFIG])).get("id2label", {}))


def _overwrite(tensor: torch.Tensor, value: torch.Tensor) -> None:
    with torch.inference_mode(tensor.is_inference()):
        if 0 in tensor.stride():  # it is expanded, and has no room for different values
            tensor.data = value.to(tensor)
        else:
            tensor.detach().copy_(value)


def _name_classes(config: Any, saved: Mapping[str, str]) -> None:
    """As in `model/`, so that the outputs do not go by names that they were not trained for."""
    names = {int(number): name for number, name in saved.items()}
    if names and names != config.id2label:
        config.id2label, config.label2id = names, {name: number for number, name in names.items()}
