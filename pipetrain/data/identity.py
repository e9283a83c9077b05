"""What tells one set of training samples from another, whatever the files are called."""

from collections.abc import Mapping
from typing import Any

from pipetrain.config import given
from pipetrain.config.schema import DataConfig
from pipetrain.data.checksums import agree, checksum_of, combined
from pipetrain.data.dataset import Data
from pipetrain.data.streams.stream import Stream
from pipetrain.data.survey import survey

_SAMPLES = "the training samples"


def identify(data: Data, config: DataConfig) -> dict[str, Any]:
    """Each aspect of the data, named in words for a message, with a value that JSON can hold."""
    if isinstance(data.train, Stream):
        checksums = data.train.head.checksums
    else:
        checksums = () if data.digest else survey(data, config).checksums
    held: dict[str, Any] = {}
    if given.is_object(config.train) and isinstance(data.train, list | tuple):  # a survey may miss an edited sample
        held["the list given as train_data"] = [list(combined([*map(checksum_of, data.train)]))]
    return held | {
        "the number of training samples": stated_length(data),
        _SAMPLES: data.digest or [list(part) for part in checksums],
        "the classes": ", ".join(data.info.class_names or ()),
    }


def stated_length(data: Data) -> str:
    if isinstance(data.train, Stream):
        return f"a stream of {data.train.length or 'unknown length'}"
    return str(len(data.train))


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """The aspects in which two results of `identify` differ."""
    return [aspect for aspect in now if aspect in before and not _agree(before[aspect], now[aspect])]


def _agree(before: Any, now: Any) -> bool:
    if not (isinstance(before, list) and isinstance(now, list)):
        return before == now
    return agree(before, now)  # one survey may have read further than the other
