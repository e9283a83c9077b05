"""The model that was given to `pipetrain.train`: telling it again, and putting the trained weights into it."""

import json
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from pipetrain.checkpoint import Checkpoint
from pipetrain.checkpoint.saved_model import without_start
from pipetrain.checkpoint.weights import bases_of, digest_of, read_bases, trained_model
from pipetrain.config.schema import Config
from pipetrain.data.info import DataInfo
from pipetrain.distributed.exchange import all_gather_json
from pipetrain.distributed.world import World
from pipetrain.models.hf.modules import has_adapters
from pipetrain.models.model import build_model, build_whole
from pipetrain.models.module_tensors import named_tensors
from pipetrain.models.saved_adapter import adapter_at
from pipetrain.models.weights import checksum
from pipetrain.utils.errors import RefusedError, RunError
from pipetrain.utils.files import write_whole, writing
from pipetrain.utils.formatting import some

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


def began_with(run_dir: Path, now: str, earlier: str | None) -> str:
    """An object that holds what this run left in it is still the model that the run began with."""
    return earlier if earlier and [earlier, now] in _recorded(run_dir) else now


def record(run_dir: Path, checkpoint: Checkpoint, module: nn.Module) -> None:
    pairs = _recorded(run_dir)
    pair = [checkpoint.state["identity"]["model"].get("object"), digest_of(checksums(module).items())]
    if pair[0] and pair not in pairs:
        with writing(run_dir / RECORD):
            write_whole(run_dir / RECORD, json.dumps([*pairs, pair]))


def _recorded(run_dir: Path) -> list[Any]:
    with suppress(OSError, ValueError, TypeError):
        return list(json.loads((run_dir / RECORD).read_bytes()))
    return []


def check_mergeable(module: nn.Module, config: Config) -> None:
    """Refuses adapters that could not be merged into the object once they are trained."""
    start = config.train.init_from
    if has_adapters(module) and config.model.lora.rank:
        raise RefusedError("model.lora: the model has adapters already. Leave model.lora out to train those.")
    if has_adapters(module) or not (config.model.lora.rank or (start and adapter_at(Path(start).expanduser()))):
        return
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import ModulesToSaveWrapper

    adapted = build_model(config.model, config.train, DataInfo()).module
    holders = Counter(tensor for part in adapted.modules() for tensor in part.parameters(recurse=False))
    for name, part in adapted.named_modules():
        layer = part.original_module if isinstance(part, ModulesToSaveWrapper) else None
        layer = part.get_base_layer() if isinstance(part, BaseTunerLayer) else layer
        if layer is not None and any(holders[tensor] > 1 for tensor in layer.parameters()):
            raise RefusedError(
                f"The adapter of {name.removeprefix('base_model.model.')} cannot be merged into the model object, "
                f"because that layer's weight is tied to another's. {_OWN_ADAPTERS}"
            )


def load_trained(module: nn.Module, config: Config, checkpoint: Checkpoint) -> None:
    """In place, a tensor at a time."""
    bases = read_bases(bases_of(checkpoint), lambda: None)
    trained = trained_model(checkpoint, bases, torch.device("cpu"), lambda: None)
    readers = {name: stored.read for name, stored in trained.items()}
    if not named_tensors(module).keys() <= readers.keys():  # the ranks added adapters
        config = without_start(config, checkpoint)
        adapted: Any = build_whole(config.model, config.train, DataInfo())
        _fill(adapted, readers, checkpoint)
        merged = named_tensors(adapted.merge_and_unload())
        readers = {name: partial(Tensor.detach, tensor) for name, tensor in merged.items()}
    _fill(module, readers, checkpoint)


@torch.no_grad()
def _fill(module: nn.Module, readers: Mapping[str, Any], checkpoint: Checkpoint) -> None:
    tensors = named_tensors(module)
    if missing := [name for name in tensors if name not in readers]:
        raise RunError(f"The model object keeps its weights, because {checkpoint.path} lacks {some(missing)}.")
    for name, tensor in tensors.items():
        value = readers[name]().to(tensor.device)
        # One that the ranks only held in half precision keeps its other digits.
        if not torch.equal(tensor.to(value.dtype), value):
            tensor.copy_(value)
