"""`data=images`: a folder of images for each class."""

import json
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pipetrain.config.paths import missing
from pipetrain.config.schema import Config
from pipetrain.data.cache import cached
from pipetrain.data.classes import describe_classes, model_settings, order_classes
from pipetrain.data.collate import stack
from pipetrain.data.dataset import Batch, Data, held_out
from pipetrain.data.facts import DataFacts
from pipetrain.data.files import describe, patterns, unreadable, visible, walk
from pipetrain.data.progress import progress
from pipetrain.data.tally import Tally
from pipetrain.errors import RefusedError

try:
    from PIL import Image, ImageOps
except ImportError:
    raise RefusedError("data=images needs Pillow. Run: pip install 'pipetrain[images]'") from None

_SUFFIXES = {".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
_EVALUATION_FOLDERS = ("val", "valid", "validation", "eval", "dev", "test")
_DEFAULT_SIZE = 224
_ByClass = dict[str, list[Path]]


@dataclass(frozen=True)
class _Resize:
    """For a model that brings no image processor: a fixed size, and values from -1 to 1."""

    height: int
    width: int

    def __call__(self, image: Image.Image) -> np.ndarray:
        pixels = np.asarray(image.resize((self.width, self.height), Image.Resampling.BILINEAR), np.float32)
        return np.atleast_3d(pixels).transpose(2, 0, 1) / 127.5 - 1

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
class _Processor:
    inner: Any

    def __call__(self, image: Image.Image) -> np.ndarray:
        return np.asarray(self.inner(images=image)["pixel_values"][0], np.float32)

    def save(self, folder: Path) -> None:
        self.inner.save_pretrained(folder)


@dataclass(frozen=True)
class _Images:
    items: list[tuple[Path, int]]
    mode: str
    prepare: _Resize | _Processor

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> Batch:
        path, label = self.items[index]
        return {"pixel_values": self.prepare(_open(path, self.mode)), "labels": torch.tensor(label)}


def load(config: Config) -> Data:
    tally, source, settings = Tally(), describe(config.data), model_settings(config)
    train, evaluation = _find(config, tally)
    names = order_classes(train, settings, source)
    if unknown := sorted(evaluation.keys() - train.keys()):
        raise RefusedError(f"{source}: the classes {unknown} have images to evaluate on but none to train on.")
    files = [path for images in (train, evaluation) for paths in images.values() for path in paths]
    cached(files, "images", lambda _: _check(files))

    mode, prepare = "L" if settings.get("num_channels") == 1 else "RGB", _choose_preparation(config, settings)
    train_set, eval_set = (
        _Images([(path, label) for label, name in enumerate(names) for path in images.get(name, ())], mode, prepare)
        for images in (train, evaluation)
    )
    notes = [
        f"{source}: {len(files):,} images in {describe_classes(names)}",
        *tally.notes(),
        f"{len(train_set):,} samples to train on, {len(eval_set):,} held out for evaluation",
    ]
    # Not marked thread-safe: decoding is heavy, so it belongs in the worker process.
    return Data(train_set, eval_set or None, stack, notes, DataFacts(class_names=names), save=prepare.save)


def _find(config: Config, tally: Tally) -> tuple[_ByClass, _ByClass]:
    """Evaluation images are a folder beside train/ if there is one, and otherwise the end of each class."""
    train: _ByClass = defaultdict(list)
    evaluation: _ByClass = defaultdict(list)
    for root in (Path(pattern).expanduser() for pattern in patterns(config.data)):
        if not root.is_dir():
            raise _no_classes(root) if root.exists() else missing("data.path", root)
        try:
            folders = {entry.name.lower(): entry for entry in visible(root) if entry.is_dir()}
            if "train" not in folders or not any(entry.is_dir() for entry in visible(folders["train"])):
                _add_classes(root, train, tally)
                continue
            _add_classes(folders.pop("train"), train, tally)
            if name := next((name for name in _EVALUATION_FOLDERS if name in folders), None):
                _add_classes(folders.pop(name), evaluation, tally)
            for folder in folders.values():
                tally.add("folders beside train/ left unused", folder)
        except OSError as error:
            raise unreadable(error.filename or root, error) from None
    if not evaluation:
        for name, paths in train.items():
            cut = len(paths) - held_out(len(paths), config.data.eval_fraction)
            train[name], evaluation[name] = paths[:cut], paths[cut:]
    return train, evaluation


def _add_classes(root: Path, images: _ByClass, tally: Tally) -> None:
    found = False
    for entry in visible(root):
        for path in walk(entry):
            if path.suffix.lower() not in _SUFFIXES or not path.is_file():
                tally.add("files skipped because they are not images", path)
            elif path == entry:
                tally.add("images skipped because they are in no class's folder", path)
            else:
                images[entry.name].append(path)
                found = True
        if entry.is_dir() and entry.name not in images:
            tally.add("folders without images skipped", entry)
    if not found:
        raise _no_classes(root)


def _no_classes(root: Path) -> RefusedError:
    return RefusedError(
        f"data.path: found no classes of images in {root}. Name a folder with a folder for each class: cats/1.jpg."
    )


def _check(files: list[Path]) -> dict[str, Any]:
    """Finds a file that is no image before the run, at the cost of reading only headers."""
    with progress("Checking", files) as advance:
        for path in files:
            try:
                Image.open(path).close()
            except Exception as error:
                raise _broken(path, error) from None
            advance(path.stat().st_size)
    return {}


def _open(path: Path, mode: str) -> Image.Image:
    """Upright, 8 bits deep, and on white where it is transparent."""
    try:
        with Image.open(path) as stored:
            image = ImageOps.exif_transpose(stored)
            if image.mode.startswith("I"):  # converting 16 bits would clip them
                image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
            if image.has_transparency_data:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            return image.convert(mode)
    except Exception as error:
        raise _broken(path, error) from None


def _broken(path: Path, error: Exception) -> RefusedError:
    return RefusedError(f"{path} cannot be read as an image: {error}. Replace or remove it.")


def _choose_preparation(config: Config, settings: dict[str, Any]) -> _Resize | _Processor:
    size = config.data.image_size or config.model.config.get("image_size")
    name = config.model.name if config.model.kind == "hf" else None
    if name and settings.get("num_channels") != 1 and (inner := _open_processor(name, config.model.trust_remote_code)):
        if size:
            _resize_to(inner, size)
        return _Processor(inner)
    size = size or settings.get("image_size") or _DEFAULT_SIZE
    return _Resize(*([size, size] if isinstance(size, int) else size))


def _open_processor(name: str, trust_remote_code: bool) -> Any:
    from transformers.models.auto.image_processing_auto import AutoImageProcessor, get_image_processor_config

    try:
        if not get_image_processor_config(name):
            return None
        return AutoImageProcessor.from_pretrained(name, trust_remote_code=trust_remote_code)
    except Exception as error:
        raise RefusedError(f"model.name={name}: its image processor cannot be loaded: {error}") from None


def _resize_to(processor: Any, size: int) -> None:
    """Scales the processor's sizes together, so that it still crops the same share."""
    sizes = {key: dict(value) for key in ("size", "crop_size") if (value := getattr(processor, key, None))}
    final = sizes["crop_size" if getattr(processor, "do_center_crop", False) and "crop_size" in sizes else "size"]
    factor = size / min(length for length in final.values() if length)
    for key, lengths in sizes.items():
        scaled = {side: round(length * factor) for side, length in lengths.items() if length}
        setattr(processor, key, type(getattr(processor, key))(**scaled))
