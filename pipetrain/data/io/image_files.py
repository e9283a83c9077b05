"""Reading an image file of any depth as 8-bit pixels."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pipetrain.data.io.cache import Writer
from pipetrain.utils.errors import RefusedError

try:
    from PIL import Image as Image
    from PIL import ImageOps
except ImportError:
    raise RefusedError("data=images needs Pillow. Run: pip install 'pipetrain[images]'") from None

_FEWEST_GREYS = 16  # that a typical deep image must still span in 8 bits
_COLOUR = "colour"  # Pillow gives only the upper 8 of its 16 bits


class _Range(NamedTuple):
    path: Path
    low: float
    high: float


def survey(files: Sequence[Path], version: int, writer: Writer) -> dict[str, Any]:
    """The value of white for each kind of deep image, and notes. Of other images only the headers are read."""
    ranges: dict[str, list[_Range]] = {}
    for path in files:
        with _opened(path) as image:
            if kind := _deep_kind(image):
                values = np.asarray(image.convert("RGB") if kind == _COLOUR else image)
                ranges.setdefault(kind, []).append(_Range(path, float(values.min()), float(values.max())))
            if getattr(image, "is_animated", False) and image.format != "MPO":  # a photo with its thumbnail
                writer.stats.add("images with several frames, of which the first is used", path)
        writer.advance(path.stat().st_size)
    if version == 1:
        return {"white": {"integer": 2**16 - 1, "float": 2**8 - 1}}
    white = {kind: _white(kind, found) for kind, found in ranges.items()}
    notes = [
        f"Deep {kind} images, read with {value:,} as white: {len(ranges[kind]):,} (first: {ranges[kind][0].path})"
        for kind, value in white.items()
        if kind != _COLOUR
    ]
    return {"white": white, "notes": writer.stats.notes() + notes}


def _deep_kind(image: Any) -> str | None:
    if image.mode[0] in "IF":
        return "float" if image.mode == "F" else "integer"
    return _COLOUR if any(";16" in str(tile[3]) and "BGR" not in str(tile[3]) for tile in image.tile) else None


def _white(kind: str, ranges: Sequence[_Range]) -> int:
    """A camera's 10 or 12 bits are stored in 16, so the depth is the least that holds every image's brightest value."""
    for path, low, high in ranges:
        if not 0 <= low <= high < 2**32:
            raise _unclear(path, f"has values from {low:g} to {high:g}")
    top = max(found.high for found in ranges)
    white = 1 if kind == "float" and top <= 1 else 2 ** max(int(top).bit_length(), 8) - 1
    spans = [(found.high - found.low, found.path) for found in ranges if found.high > found.low]
    if spans:
        span, path = statistics.median_high(spans)
        if span / white * 2**8 < _FEWEST_GREYS:
            raise _unclear(path, f"is a deep {kind} image that spans only {span / white:.1%} of its range")
    return white


def _unclear(path: Path, fault: str) -> RefusedError:
    return RefusedError(
        f"{path} {fault}, so it is not clear which value is black and which is white. Save the images with 8 bits, "
        "or read them in a dataset of your own in data.train."
    )


def open_image(path: Path, mode: str, white: Mapping[str, float]) -> Image.Image:
    """Upright, 8 bits deep, and on white where it is transparent."""
    with _opened(path) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode[0] in "IF":  # converting would clip them at 255
            top = white["float" if image.mode == "F" else "integer"]
            levels = np.asarray(image, np.float64) * (255 if top == 1 else 2**8 / (top + 1))
            image = Image.fromarray(levels.clip(0, 255).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert(mode)


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except Exception as error:
        raise RefusedError(f"{path} cannot be read as an image: {error}. Replace or remove it.") from None
