"""Mapping one file of token ids."""

from pathlib import Path

import numpy as np

from pipetrain.data.io.read_stats import ReadStats
from pipetrain.data.io.records import is_records
from pipetrain.utils.errors import RefusedError

_HEAD_BYTES = 2**20
_LARGEST_VOCABULARY = 2**20
_FEWEST_IDS = 16  # from which a file's width can be told
_PACKED = (b"PK\x03\x04", b"\x1f\x8b\x08", b"\x28\xb5\x2f\xfd")  # zip, as torch.save and savez write; gzip; zstd


def read_head(path: Path) -> bytes:
    with path.open("rb") as stream:
        head = stream.read(_HEAD_BYTES)
    if not head:
        raise RefusedError(f"{path} is empty: there are no tokens to train on.")
    return head


def open_tokens(path: Path, setting: str, stats: ReadStats) -> np.ndarray:
    """Running text in one dimension, or a sample in each row. `setting` is `data.token_dtype`."""
    head = read_head(path)
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        array = map_npy(path)
        return array.reshape(-1) if 1 in array.shape else array
    is_other = is_records(path) or path.suffix.lower() in (".safetensors", ".arrow", ".pt", ".pkl", ".h5")
    if is_other or head.startswith(_PACKED) or (setting != "uint8" and _is_text(head)):
        raise RefusedError(
            f"{path} is text or a container, and its bytes are not token ids. Save the ids with numpy.save, as one "
            "array or a row for each sample. If each byte is an id, set data.token_dtype=uint8. For records "
            "with input_ids, use data=instruct."
        )
    if setting != "auto":
        return map_bare(path, setting)
    dtype = None if path.suffix.lower() == ".npy" else _only_dtype(head)
    if dtype is None:
        raise RefusedError(
            f"{path} has no header, and its contents do not settle how wide its ids are. Set data.token_dtype to "
            "uint8, uint16, uint32 or int64."
        )
    stats.add(f"files read as {dtype}; data.token_dtype names another type", path)
    return map_bare(path, dtype)


def _is_text(head: bytes) -> bool:
    text = head.decode(errors="replace")[:-1]  # the head may end inside a character
    return len(text) >= _FEWEST_IDS and "\ufffd" not in text and "".join(text.split()).isprintable()


def _only_dtype(head: bytes) -> str | None:
    """The one width at which the bytes make sense as ids, if there is just one.

    Read at half their width, ids alternate between any value and one near 0, as no text does. Read at twice their
    width, they are beyond every vocabulary, unless theirs is tiny: then both halves stay tiny.
    """
    for dtype, signed, half in (("int64", "i8", "u4"), ("uint32", "i4", "u2")):
        ids = np.frombuffer(head, signed, len(head) // np.dtype(signed).itemsize)
        if len(ids) and (ids.min() > -_LARGEST_VOCABULARY and ids.max() < _LARGEST_VOCABULARY):
            low, high = ids.view(half).reshape(-1, 2).T
            if len(ids) < _FEWEST_IDS or not ids.any():
                return None
            if not high.any() or low.max() >= 2**8:
                return "int32" if dtype == "uint32" and ids.min() < 0 else dtype
            if low.max() >= _LARGEST_VOCABULARY >> 16:
                return None
    low, high = map(np.unique, np.frombuffer(head, "u1", len(head) // 2 * 2).reshape(-1, 2).T)
    # The low byte of a uint16 id takes any value. Two bytes that keep to the same few are two ids.
    could_be_bytes = len(head) < 2 or (low.max() < 2**7 and np.isin(low, high).mean() > 0.5)
    return None if could_be_bytes else "uint16"


def map_bare(path: Path, dtype: str) -> np.ndarray:
    if (size := path.stat().st_size) % np.dtype(dtype).itemsize:
        raise RefusedError(
            f"{path} has {size:,} bytes, which is not a whole number of {dtype} ids. It may be cut short; "
            "if it holds another type, set data.token_dtype."
        )
    return np.asarray(np.memmap(path, dtype, "r"))


def map_npy(path: Path) -> np.ndarray:
    try:
        array = np.lib.format.open_memmap(path, "r")
    except (ValueError, EOFError) as error:
        raise RefusedError(f"{path} is not a whole .npy array of integers: {error}. Save it with numpy.save.") from None
    if array.dtype.kind not in "iu" or array.ndim not in (1, 2) or not array.flags.c_contiguous or not array.size:
        raise RefusedError(
            f"{path} holds {array.dtype} of shape {array.shape}, but token ids must be a non-empty integer array of "
            "one or two dimensions, in C order."
        )
    return np.asarray(array)
