"""The user's own datasets and collate function."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Set
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from pipetrain.config import instantiate
from pipetrain.config.schema import Target
from pipetrain.data.collate import stack
from pipetrain.data.context import SourceContext
from pipetrain.data.dataset import Data, Dataset
from pipetrain.data.seeding import globals_kept, seed_globals
from pipetrain.data.streams.stream import Stream
from pipetrain.data.tokenizers.choice import known_tokenizer
from pipetrain.utils.errors import RefusedError


def load(context: SourceContext) -> Data:
    train = held_out = None
    if context.data.train is not None:
        train = _build_dataset("data.train", context.data.train, context.seed, context.data.max_samples)
        if not isinstance(train, Stream) and not len(train):
            raise RefusedError(f"data.train ({context.data.train['_target_']}) is empty: there is nothing to train on.")
    if context.data.eval is not None:
        held_out = _build_dataset("data.eval", context.data.eval, context.seed)
        if not isinstance(held_out, Stream) and not len(held_out):
            raise RefusedError(f"data.eval ({context.data.eval['_target_']}) is empty. Set data.eval=null for none.")
    if train is None and context.command != "train":
        train = held_out
    if train is None:
        raise RefusedError("data.train is not set. Give it a `_target_` that returns the dataset to train on.")
    data = Data(train, held_out, stack, save=functools.partial(_save_tokenizer, context))
    if context.data.tokenizer != "auto" and (tokenizer := known_tokenizer(context.data, context.model)):
        data.info = tokenizer.info()
    if isinstance(train, Stream) and context.command == "train":
        data.notes.append("data.train is a stream, so it keeps its own order, and every rank reads all of it.")
    own = train.dataset if isinstance(train, Stream) else train
    classes = getattr(own, "classes", None)  # torchvision's convention
    if isinstance(classes, list | tuple) and all(isinstance(name, str) for name in classes):
        data.info = dataclasses.replace(data.info, class_names=tuple(classes) or None)
    if context.class_names and not data.info.class_names:
        data.info = dataclasses.replace(data.info, class_names=context.class_names)
    return data


def build_collate(spec: Target, seed: int) -> Callable[[list[Any]], Any]:
    hint = "If it is the collate function itself, add `_partial_: true`."
    try:
        collate = _build_seeded("data.collate", spec, seed)
    except RefusedError as error:
        if isinstance(error.__cause__, TypeError) and not spec.get("_partial_"):
            raise RefusedError(f"{error}\n{hint}") from error
        raise
    if not callable(collate):
        raise RefusedError(
            f"data.collate ({spec['_target_']}) gave a {type(collate).__name__}, which cannot be called. {hint}"
        )
    return collate


def _build_seeded(key: str, spec: Target, seed: int) -> Any:
    """A dataset that draws random numbers while it is built must come out the same on every rank."""
    with globals_kept():
        seed_globals(seed, key)
        return instantiate.build(key, spec)


def _build_dataset(key: str, spec: Target, seed: int, limit: int | None = None) -> Dataset:
    """`limit` is for a stream."""
    build = functools.partial(_build_seeded, key, spec, seed)
    dataset = build()
    found = f"{key} ({spec['_target_']}) gave a {type(dataset).__name__}"
    if isinstance(dataset, Mapping) and 0 not in dataset:
        raise RefusedError(f"{found} with the keys {list(dataset)[:5]}. Return one split, indexed by number.")
    is_iterable = isinstance(dataset, Iterable) and not isinstance(dataset, DataLoader | Set)
    if isinstance(dataset, IterableDataset) or (is_iterable and not hasattr(dataset, "__getitem__")):
        return Stream(key, dataset, build, limit)
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise RefusedError(
            f"{found}, which is neither a map-style dataset nor a stream of samples. Return a list, a torch Dataset "
            "or an IterableDataset, not a DataLoader."
        )
    return dataset


def _save_tokenizer(context: SourceContext, folder: Path) -> None:
    """The dataset did its own tokenising, so a model of several pretrained ones is saved with no tokenizer."""
    pretrained = context.pretrained()
    if tokenizer := known_tokenizer(context.data, context.model, pretrained if len(pretrained) == 1 else ()):
        tokenizer.save(folder)
