"""The user's own datasets and collate function."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch.utils.data import IterableDataset

from pipetrain.config import instantiate
from pipetrain.config.schema import Target
from pipetrain.data.collate import stack
from pipetrain.data.context import SourceContext
from pipetrain.data.dataset import Data, Dataset
from pipetrain.data.seeding import globals_kept, seed_globals
from pipetrain.data.tokenizers.choice import known_tokenizer
from pipetrain.utils.errors import RefusedError


def load(context: SourceContext) -> Data:
    if context.data.train is None:
        raise RefusedError("data.train is not set. Give it a `_target_` that returns the dataset to train on.")
    train = _build_dataset("data.train", context.data.train, context.seed)
    if not len(train):
        raise RefusedError(f"data.train ({context.data.train['_target_']}) is empty: there is nothing to train on.")
    data = Data(train, None, stack, save=functools.partial(_save_tokenizer, context))
    if context.data.eval is not None:
        data.eval = _build_dataset("data.eval", context.data.eval, context.seed)
        if not len(data.eval):
            raise RefusedError(f"data.eval ({context.data.eval['_target_']}) is empty. Set data.eval=null for none.")
    if context.data.tokenizer != "auto" and (tokenizer := known_tokenizer(context.data, context.model)):
        data.info = tokenizer.info()
    classes = getattr(train, "classes", None)  # torchvision's convention
    if isinstance(classes, list | tuple) and all(isinstance(name, str) for name in classes):
        data.info = dataclasses.replace(data.info, class_names=tuple(classes) or None)
    return data


def build_collate(spec: Target, seed: int) -> Callable[[list[Any]], Any]:
    try:
        collate = _build_seeded("data.collate", spec, seed)
    except RefusedError as error:
        if isinstance(error.__cause__, TypeError) and not spec.get("_partial_"):
            raise RefusedError(f"{error}\nIf it is the collate function itself, add `_partial_: true`.") from error
        raise
    if not callable(collate):
        raise RefusedError(
            f"data.collate ({spec['_target_']}) gave a {type(collate).__name__}, which cannot be called. "
            "If it is the collate function itself, add `_partial_: true`."
        )
    return collate


def _build_seeded(key: str, spec: Target, seed: int) -> Any:
    """A dataset that draws random numbers while it is built must come out the same on every rank."""
    with globals_kept():
        seed_globals(seed, key)
        return instantiate.build(key, spec)


def _build_dataset(key: str, spec: Target, seed: int) -> Dataset:
    dataset = _build_seeded(key, spec, seed)
    found = f"{key} ({spec['_target_']}) gave a {type(dataset).__name__}"
    if isinstance(dataset, Mapping) and 0 not in dataset:
        raise RefusedError(f"{found} with the keys {list(dataset)[:5]}. Return one split, indexed by number.")
    if isinstance(dataset, IterableDataset) or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise RefusedError(
            f"{found}, not a map-style dataset. Shuffling and resuming need __len__ and __getitem__: "
            "return a list or a torch Dataset, not a stream or a DataLoader."
        )
    return dataset


def _save_tokenizer(context: SourceContext, folder: Path) -> None:
    """The dataset did its own tokenising, so a model of several pretrained ones is saved with no tokenizer."""
    pretrained = context.pretrained()
    if tokenizer := known_tokenizer(context.data, context.model, pretrained if len(pretrained) == 1 else ()):
        tokenizer.save(folder)
