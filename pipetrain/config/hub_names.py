"""The names of data sets on the Hugging Face hub."""

import re
from typing import NamedTuple

from pipetrain.utils.errors import RefusedError

_NAME = re.compile(
    r"hf://datasets/(?P<repository>[\w.-]+(/[\w.-]+)?)/?(@(?P<revision>[\w./-]+))?"
    r"(:((?P<subset>[^/]+)/)?(?P<split>[\w.-]+))?"
)


class HubName(NamedTuple):
    repository: str
    revision: str | None = None
    subset: str | None = None
    split: str | None = None


def is_hub_name(path: str) -> bool:
    return path.startswith("hf:")


def parse_hub_name(key: str, path: str) -> HubName:
    if not (match := _NAME.fullmatch(path)):
        raise RefusedError(
            f"{key}: {path} is not the name of a hub data set. Write hf://datasets/OWNER/NAME, which may end in "
            "@REVISION, and in :SPLIT or :SUBSET/SPLIT. For a part of a split, set data.max_samples."
        )
    return HubName(**match.groupdict())
