"""`data=tokens`: token ids that are already in .bin or .npy files, mapped where they lie."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pipetrain.config.schema import Config
from pipetrain.data.cache import cached
from pipetrain.data.dataset import Data
from pipetrain.data.files import find_files, unreadable
from pipetrain.data.progress import progress
from pipetrain.data.tally import Tally
from pipetrain.data.tokenizer import known_tokenizer
from pipetrain.data.windows import packed_data
from pipetrain.errors import RefusedError

_BLOCK = 2**22  # tokens
_MAX_ID = 2**24  # far above any vocabulary


def load(config: Config) -> Data:
    if config.data.tokenizer == "char":
        raise RefusedError(
            "data.tokenizer=char needs text, and data=tokens has only ids. Name their tokenizer instead."
        )
    tally = Tally()
    files = find_files(config.data, lambda path: path.suffix.lower() in (".bin", ".npy"), ".bin or .npy files", tally)
    arrays = [_open(path, config, tally) for path in files]
    settings = ["tokens", [array.dtype.str for array in arrays]]
    max_id = cached(files, settings, lambda _: _scan(files, arrays)).facts["max_id"]
    return packed_data(config, arrays, max_id, known_tokenizer(config), tally.notes())


def _open(path: Path, config: Config, tally: Tally) -> np.ndarray:
    try:
        size = path.stat().st_size
        if not size:
            raise RefusedError(f"{path} is empty: there are no tokens to train on.")
        with path.open("rb") as stream:
            head = stream.read(2**16)
        if head.startswith(np.lib.format.MAGIC_PREFIX) or path.suffix.lower() == ".npy":
            return _open_npy(path, config.data.seq_len, tally)
        dtype = np.dtype(config.data.token_dtype if config.data.token_dtype != "auto" else _guess_dtype(head))
        if size % dtype.itemsize:
            raise RefusedError(
                f"{path} has {size:,} bytes, which is not a whole number of {dtype} ids. It may be cut short; "
                "if it holds another type, set data.token_dtype."
            )
        if config.data.token_dtype == "auto":
            tally.add(f"files read as {dtype}; data.token_dtype names another type", path)
        return np.asarray(np.memmap(path, dtype, "r"))
    except OSError as error:
        raise unreadable(path, error) from None


def _guess_dtype(head: bytes) -> str:
    """A .bin file does not state its type, but ids are small: the upper bytes of wide ones are zero."""
    for dtype, bound in (("int64", _MAX_ID), ("uint32", 2**19)):
        ids = np.frombuffer(head, dtype, len(head) // np.dtype(dtype).itemsize)
        # Pairs of uint16 ids from a tiny vocabulary are small too, but then hardly ever below 2**16.
        if ids.any() and ids.min() >= 0 and ids.max() < bound and np.mean(ids < 2**16) > 0.5:
            return dtype
    return "uint16"


def _open_npy(path: Path, seq_len: int, tally: Tally) -> np.ndarray:
    try:
        array = np.lib.format.open_memmap(path, "r")
    except (ValueError, EOFError) as error:
        raise RefusedError(f"{path} is not a whole .npy array of integers: {error}. Save it with numpy.save.") from None
    if array.dtype.kind not in "iu" or array.ndim not in (1, 2) or not array.flags.c_contiguous or not array.size:
        raise RefusedError(
            f"{path} holds {array.dtype} of shape {array.shape}, but token ids must be a non-empty integer array of "
            "one or two dimensions, in C order."
        )
    if array.ndim == 2 and array.shape[1] != seq_len:
        tally.add("arrays whose rows were joined and cut again at data.seq_len", f"{path}, rows of {array.shape[1]}")
    return np.asarray(array).reshape(-1)


def _scan(files: Sequence[Path], arrays: Sequence[np.ndarray]) -> dict[str, Any]:
    """Reads the files rather than their maps, which would keep every page in this process."""
    max_id = 0
    with progress("Checking", files) as advance:
        for path, array in zip(files, arrays):
            mapped: Any = array
            while not isinstance(mapped, np.memmap):
                mapped = mapped.base
            for start in range(0, len(array), _BLOCK):
                count = min(_BLOCK, len(array) - start)
                ids = np.fromfile(path, array.dtype, count, offset=mapped.offset + start * array.itemsize)
                if int(ids.min()) < 0 or int(ids.max()) >= _MAX_ID:
                    index = int(ids.argmin() if int(ids.min()) < 0 else ids.argmax())
                    raise RefusedError(
                        f"{path}: token {start + index:,} is {ids[index]}, which is in no vocabulary. Remove padding "
                        f"and ignored labels from the file; if it does not hold {array.dtype}, set data.token_dtype."
                    )
                max_id = max(max_id, int(ids.max()))
                advance(ids.nbytes)
    return {"max_id": max_id}
