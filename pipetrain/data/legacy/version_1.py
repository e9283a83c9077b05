"""How version 1 of the data rules made samples. A run that began under them keeps them when it is resumed.

With other samples, its place in the epoch would mean nothing, and it would evaluate on what it has trained on.
"""

import dataclasses
from pathlib import Path

import numpy as np

from pipetrain.data.context import SourceContext
from pipetrain.data.io import token_files
from pipetrain.data.io.files import visible
from pipetrain.data.io.read_stats import ReadStats
from pipetrain.data.splits import Splits

NOTE = (
    "This run keeps the samples that an earlier release made for it, with records cut at data.seq_len and every file "
    "trained on. A new run, with train.init_from, gets today's"
)


def context(now: SourceContext) -> SourceContext:
    """With that version's length written out. It asked a built model nothing."""
    data = dataclasses.replace(now.data, seq_len=now.data.seq_len or now.rules.old_seq_len)
    return SourceContext(
        data, now.model, now.loss, now.seed, now.rules, command=now.command, class_names=now.class_names
    )


def image_folders(folders: list[Path]) -> Splits:
    """Only a folder called train made the others splits, and one of them was evaluated on."""
    named = {folder.name.lower(): folder for folder in folders}
    if "train" not in named or not any(entry.is_dir() for entry in visible(named["train"])):
        return Splits([], [])
    held = [named[name] for name in ("val", "valid", "validation", "eval", "dev", "test") if name in named]
    return Splits([named["train"]], held[:1])


def open_tokens(path: Path, setting: str, stats: ReadStats) -> np.ndarray:
    """Rows were joined, and the width of bare ids was the widest that left most of them small."""
    head = token_files.read_head(path)[: 2**16]
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        return token_files.map_npy(path).reshape(-1)
    for dtype, bound in (("int64", 2**24), ("uint32", 2**19)) if setting == "auto" else ():
        ids = np.frombuffer(head, dtype, len(head) // np.dtype(dtype).itemsize)
        if ids.any() and ids.min() >= 0 and ids.max() < bound and np.mean(ids < 2**16) > 0.5:
            return token_files.map_bare(path, dtype)
    return token_files.map_bare(path, "uint16" if setting == "auto" else setting)
