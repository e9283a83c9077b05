"""What tells one set of training samples from another, whatever the files are called."""

import math
from collections.abc import Mapping
from typing import Any

from pipetrain.config.schema import DataConfig
from pipetrain.data.dataset import Data
from pipetrain.data.survey import survey

_SAMPLES = "the training samples"
_ROUNDING = 1e-5  # another CPU or library may compute a sample's floats with other last digits


def identify(data: Data, config: DataConfig) -> dict[str, Any]:
    """Each aspect of the data, named in words for a message, with a value that JSON can hold."""
    return {
        "the number of training samples": str(len(data.train)),
        _SAMPLES: data.digest or [list(part) for part in survey(data, config).checksums],
        "the classes": ", ".join(data.info.class_names or ()),
    }


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """The aspects in which two results of `identify` differ."""
    return [aspect for aspect in now if aspect in before and not _agree(before[aspect], now[aspect])]


def _agree(before: Any, now: Any) -> bool:
    if not (isinstance(before, list) and isinstance(now, list)):
        return before == now
    # One survey may have read further than the other.
    return all(
        exact == other_exact and math.isclose(total, other_total, abs_tol=_ROUNDING * size, rel_tol=0)
        for (exact, total, size), (other_exact, other_total, _) in zip(before, now)
    )
