"""`data=images`: a folder of images for each class."""

import functools
import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pipetrain.config.paths import missing
from pipetrain.config.schema import ModelConfig
from pipetrain.data import class_labels
from pipetrain.data.collate import stack
from pipetrain.data.context import SourceContext
from pipetrain.data.dataset import Batch, Data
from pipetrain.data.info import DataInfo
from pipetrain.data.io import image_files
from pipetrain.data.io.cache import cached, contents, digest
from pipetrain.data.io.files import expand, keep_apart, reading, visible, walk
from pipetrain.data.io.image_files import Image
from pipetrain.data.io.read_stats import ReadStats
from pipetrain.data.legacy import version_1
from pipetrain.data.model_name import Location, resolve_name
from pipetrain.data.splits import Splits, describe_split, held_out, is_split_name, split_named, split_of_folder
from pipetrain.utils.errors import RefusedError, refusing

TASKS = ("image_classification",)
NEEDS_PATH = True
_SUFFIXES = {".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
_DEFAULT_SIZE = 224
_Prepare = Callable[[Image.Image], np.ndarray]
_Found = list[tuple[str, Path]]  # images, each after its class, which is empty if it has none


@dataclass(frozen=True)
class _Resize:
    """For a model that brings no image processor: a fixed size, and values from -1 to 1."""

    height: int
    width: int

    def __call__(self, image: Image.Image) -> np.ndarray:
        values = np.asarray(image.resize((self.width, self.height), Image.Resampling.BILINEAR), np.float32)
        return np.atleast_3d(values).transpose(2, 0, 1) / 127.5 - 1

    def save(self, folder: Path) -> None:
        settings = {
            "image_processor_type": "ViTImageProcessor",
            "size": {"height": self.height, "width": self.width},
            "resample": int(Image.Resampling.BILINEAR),
            "image_mean": 0.5,
            "image_std": 0.5,
        }
        (folder / "preprocessor_config.json").write_text(json.dumps(settings, indent=2))


@dataclass(frozen=True)
class _Images:
    items: list[tuple[Path, int]]
    mode: str
    white: dict[str, float]
    prepare: _Prepare

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> Batch:
        path, label = self.items[index]
        image = image_files.open_image(path, self.mode, self.white)
        return {"pixel_values": self.prepare(image), "labels": torch.tensor(label)}


def load(context: SourceContext) -> Data:
    stats, settings, version = ReadStats(), context.model_settings(), context.rules.version
    parts, told = _find(context, stats), list[str]()
    places: list[dict[str, str]] = [{}, {}]
    for own, images in zip(places, parts):
        for name, path in filter(all, images):
            own.setdefault(name, str(path))
    names, numbers = class_labels.common_classes(context, list(map(class_labels.Labels, places)), told)
    readers = context.of_eval_files() if context.only_evaluates else context, context.of_eval_files()
    train_items, eval_items = map(_items, readers, parts, numbers)
    files = [path for path, _ in train_items + eval_items]
    survey = cached(files, ["images", version], functools.partial(image_files.survey, files, version), "Checking")
    notes = [f"{context.all_read}: {len(files):,} images in {class_labels.describe(names)}"]
    notes += told + stats.notes() + survey.metadata["notes"]
    mode, white = "L" if settings.get("num_channels") == 1 else "RGB", survey.metadata["white"]
    prepare, save = _choose_preparation(context, settings)
    train_set, eval_set = (
        _Images([item for item in items if item[1] != class_labels.UNLABELLED], mode, white, prepare)
        for items in (train_items, eval_items)
    )
    if unlabelled := len(files) - len(train_set) - len(eval_set):
        notes.append(f"Images dropped because their folder's name, -1, means no label: {unlabelled:,}")
    notes.append(describe_split(len(train_set), len(eval_set)))
    samples = [contents(files)[: len(train_items)], [label for _, label in train_items], context.data.image_size]
    # Not marked thread-safe: decoding is heavy, so it belongs in the worker process.
    info = DataInfo(class_names=names)
    data = Data(train_set, eval_set or None, stack, notes, info, save=save, digest=digest(samples))
    if context.stores_records:
        data.eval_record = lambda index: {"path": str((eval_set or train_set).items[index][0])}
    return data


def _items(context: SourceContext, images: _Found, numbers: dict[str, int]) -> list[tuple[Path, int]]:
    """By class, but those to predict on as they were found."""
    if context.keeps_all:
        return [(path, max(numbers.get(name, 0), 0)) for name, path in images]
    return sorted(((path, numbers[name]) for name, path in images), key=lambda item: item[1])


def _find(context: SourceContext, stats: ReadStats) -> tuple[_Found, _Found]:
    """Evaluation images are data.eval_path's, else a folder beside train/, and otherwise the end of each class."""
    own = [_in_folder(context, context.key, pattern, stats) for pattern in context.paths]
    others = [_to_evaluate(context, pattern, stats) for pattern in context.eval_paths]
    trained, evaluated = ([image for found in own for image in found[part]] for part in (0, 1))
    named = list(dict.fromkeys(image for found in others for image in found))
    if context.only_evaluates:
        return named, []
    train_files, eval_files, named_files = ([path for _, path in found] for found in (trained, evaluated, named))
    files = keep_apart(context, Splits(train_files, eval_files), named_files, stats)
    classes = {path: name for name, path in trained + evaluated + named}
    if not files.eval:
        by_class: dict[str, list[Path]] = defaultdict(list)
        for path in files.train:
            by_class[classes[path]].append(path)
        cuts = [(own, len(own) - held_out(len(own), context.data.eval_fraction)) for own in by_class.values()]
        files = Splits([at for own, cut in cuts for at in own[:cut]], [at for own, cut in cuts for at in own[cut:]])
    return [(classes[path], path) for path in files.train], [(classes[path], path) for path in files.eval]


def _to_evaluate(context: SourceContext, pattern: str, stats: ReadStats) -> _Found:
    """Images to predict on need no class, so they may be a file, a glob, or lie loose in a folder."""
    root = Path(pattern).expanduser()
    if context.command == "predict":
        with reading(root):
            has_classes = root.is_dir() and not any(map(_is_image, visible(root)))
        if not has_classes:
            return [("", path) for path in expand("data.eval_path", pattern, _is_image, "images", stats)]
    whole, held = _in_folder(context, "data.eval_path", pattern, stats)
    return held or whole


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES and path.is_file()


def _in_folder(context: SourceContext, key: str, pattern: str, stats: ReadStats) -> tuple[_Found, _Found]:
    """The images that the folder has for training, and for evaluation."""
    root = Path(pattern).expanduser()
    if not root.is_dir():
        raise _no_classes(key, root) if root.exists() else missing(key, root)
    with reading(root):
        folders = [entry for entry in visible(root) if entry.is_dir()]
        splits = version_1.image_folders(folders) if context.rules.version == 1 else _split_folders(key, root, folders)
        trained, evaluated = ([*_in_classes(key, each, stats)] for each in (splits.train or [root], splits.eval))
    for folder in folders if splits.train else ():
        if folder not in splits.all:
            stats.add(f"folders beside {splits.train[0].name}/ left unused", folder)
    if not splits.train and context.rules.version > 1:
        return _split_within_classes(root, trained, stats)
    return trained, evaluated


def _split_folders(key: str, root: Path, folders: list[Path]) -> Splits:
    """No folders if they are classes, one of which may be trains."""
    nested = [folder for folder in folders if any(entry.is_dir() for entry in visible(folder))]
    train, validation, test = (
        [folder for folder in nested if split_named(folder.name) == split] for split in ("train", "validation", "test")
    )
    if train and (validation or test or any(is_split_name(folder.name) for folder in train)):
        return Splits(train, validation or test)
    if any(is_split_name(folder.name) and split_named(folder.name) != "train" for folder in folders):
        raise RefusedError(
            f"{key}: {root} has a folder of held-out images, which would become a class. Give it a train folder "
            "beside it, and each of them a folder for each class: train/cats/1.jpg."
        )
    return Splits([], [])


def _split_within_classes(root: Path, found: _Found, stats: ReadStats) -> tuple[_Found, _Found]:
    """For cats/train/1.jpg beside cats/test/2.jpg."""
    by_split: dict[str, _Found] = defaultdict(list)
    for name, path in found:
        by_split[split_of_folder(path.relative_to(root / name)) or "train"].append((name, path))
    for _, path in by_split["test"] if by_split["validation"] else ():
        stats.add("test images left unused", path)
    return by_split["train"], by_split["validation"] or by_split["test"]


def _in_classes(key: str, roots: list[Path], stats: ReadStats) -> Iterator[tuple[str, Path]]:
    for root in roots:
        names = set()
        for entry in visible(root):
            for path in walk(entry):
                if not _is_image(path):
                    stats.add("files skipped because they are not images", path)
                elif path == entry:
                    stats.add("images skipped because they are in no class's folder", path)
                else:
                    names.add(entry.name)
                    yield entry.name, path
            if entry.is_dir() and entry.name not in names:
                stats.add("folders without images skipped", entry)
        if not names:
            raise _no_classes(key, root)


def _no_classes(key: str, root: Path) -> RefusedError:
    return RefusedError(
        f"{key}: found no classes of images in {root}. Name a folder with a folder for each class: cats/1.jpg."
    )


def _choose_preparation(context: SourceContext, settings: dict[str, Any]) -> tuple[_Prepare, Callable[[Path], None]]:
    """What turns an image into pixel values, and what saves its settings."""
    size = context.data.image_size or context.model.config.get("image_size")
    name = context.model.name if context.model.kind == "hf" else next(iter(context.pretrained()), None)
    if name and settings.get("num_channels") != 1 and (inner := _open_processor(name, context.model)):
        if size:
            _resize_to(inner, size)
        return lambda image: np.asarray(inner(images=image)["pixel_values"][0], np.float32), inner.save_pretrained
    size = size or settings.get("image_size") or _DEFAULT_SIZE
    resize = _Resize(*([size, size] if isinstance(size, int) else size))
    return resize, resize.save


def _open_processor(name: str, model: ModelConfig) -> Any:
    from transformers.models.auto.image_processing_auto import AutoImageProcessor, get_image_processor_config

    name, revision = resolve_name(model).processor if model.kind == "hf" else Location(name)
    with refusing(f"model.name={name}: its image processor cannot be loaded"):
        if not get_image_processor_config(name, revision=revision):
            return None
        return AutoImageProcessor.from_pretrained(name, revision=revision, trust_remote_code=model.trust_remote_code)


def _resize_to(processor: Any, size: int) -> None:
    """Scales the processor's sizes together, so that it still crops the same share."""
    sizes = {key: dict(value) for key in ("size", "crop_size") if (value := getattr(processor, key, None))}
    final = sizes["crop_size" if getattr(processor, "do_center_crop", False) and "crop_size" in sizes else "size"]
    factor = size / min(length for length in final.values() if length)
    for key, lengths in sizes.items():
        scaled = {side: round(length * factor) for side, length in lengths.items() if length}
        setattr(processor, key, type(getattr(processor, key))(**scaled))
