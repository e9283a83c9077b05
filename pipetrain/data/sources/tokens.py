"""`data=tokens`: token ids that are already in .bin or .npy files, mapped where they lie."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pipetrain.data.context import SourceContext
from pipetrain.data.dataset import Data
from pipetrain.data.io import token_files
from pipetrain.data.io.cache import Writer, cached, contents, digest
from pipetrain.data.io.files import find_files, reading
from pipetrain.data.io.read_stats import ReadStats
from pipetrain.data.legacy import version_1
from pipetrain.data.token_windows import Tokens, packed_data
from pipetrain.data.tokenizers.choice import known_tokenizer
from pipetrain.utils.errors import RefusedError

TASKS = ("causal_lm", "masked_lm", "seq2seq")
NEEDS_PATH = True
_BLOCK = 2**22  # tokens
_MAX_ID = 2**24  # far above any vocabulary
_NOT_IDS = re.compile(r"(?<![a-z])(masks?|labels?|token_type_ids|position_ids|offsets|lengths)(?![a-z])")


def load(context: SourceContext) -> Data:
    if context.data.tokenizer == "char":
        raise RefusedError(
            "data.tokenizer=char needs text, and data=tokens has only ids. Name their tokenizer instead."
        )
    stats = ReadStats()
    files = find_files(context, lambda path: path.suffix.lower() in (".bin", ".npy"), ".bin or .npy files", stats)
    others = [path for path in files.all if _NOT_IDS.search(path.stem.lower())] if context.rules.version > 1 else []
    if others and len(others) < len(files.all):
        raise RefusedError(
            f"{others[0]} seems to go with the token ids, but data=tokens would train on it as more of them. Name "
            "only the files of ids in data.path. To use masks or labels, give a dataset of your own in data.train."
        )

    def read(paths: Sequence[Path]) -> Tokens:
        opener = version_1.open_tokens if context.rules.version == 1 else token_files.open_tokens
        with reading(paths[0]):
            arrays = [opener(path, context.data.token_dtype, stats) for path in paths]
        layout = [(array.dtype.str, array.shape) for array in arrays]
        scanned = cached(paths, ["tokens", layout], lambda writer: _scan(paths, arrays, writer), "Checking")
        return Tokens(arrays, scanned.metadata["max_id"], digest([contents(paths), layout]))

    parts = list(map(read, files.parts))
    tokenizer = known_tokenizer(context.data, context.model, context.pretrained())
    return packed_data(context, parts, tokenizer, stats.notes())


def _scan(files: Sequence[Path], arrays: Sequence[np.ndarray], writer: Writer) -> None:
    """Reads the files rather than their maps, which would keep every page in this process."""
    for path, array in zip(files, arrays):
        mapped: Any = array
        while not isinstance(mapped, np.memmap):
            mapped = mapped.base
        for start in range(0, array.size, _BLOCK):
            count = min(_BLOCK, array.size - start)
            ids = np.fromfile(path, array.dtype, count, offset=mapped.offset + start * array.itemsize)
            if int(ids.min()) < 0 or int(ids.max()) >= _MAX_ID:
                index = int(ids.argmin() if int(ids.min()) < 0 else ids.argmax())
                raise RefusedError(
                    f"{path}: token {start + index:,} is {ids[index]}, which is in no vocabulary. Remove padding "
                    f"and ignored labels from the file; if it does not hold {array.dtype}, set data.token_dtype."
                )
            writer.max_id = max(writer.max_id, int(ids.max()))
            writer.advance(ids.nbytes)
