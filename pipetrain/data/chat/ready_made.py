"""Records that are formatted already: token ids, or segments of text that say which of them count."""

from typing import Any, NamedTuple

import numpy as np

from pipetrain.data.chat.parsing import flag, is_missing, structure
from pipetrain.data.chat.samples import ChatSamples, Sample
from pipetrain.data.dataset import IGNORED
from pipetrain.data.io.read_stats import ReadStats
from pipetrain.data.io.records import Record, as_text
from pipetrain.utils.errors import RefusedError

# The roles that go with `input_ids`, each with its columns' other names.
BESIDE_IDS: dict[str, tuple[str, ...]] = {
    "labels": (),
    "attention_mask": (),
    "completion_mask": (),
    "assistant_masks": ("assistant_mask", "assistant_tokens_mask"),
    "loss_mask": (),
    "position_ids": (),
    "seq_lengths": (),
}
_ROLES = ("input_ids", *BESIDE_IDS)
_LOSS_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
_SEGMENTS = "a list like [{'label': true, 'text': '...'}]"


class Segments(NamedTuple):
    where: str
    texts: list[str]
    counted: list[bool]


def read_segments(record: Record) -> Segments:
    segments = Segments(record.where, [], [])
    listed = structure(record.values["segments"], list, f"{record.where}: the segments", _SEGMENTS)
    for number, given in enumerate(listed):
        where = f"{record.where}: segment {number + 1}"
        if not isinstance(given, dict) or "text" not in given or is_missing(given.get("label")):
            raise RefusedError(f"{where} is {str(given)[:80]}, but the segments must be {_SEGMENTS}.")
        segments.texts.append(as_text(given["text"], where))
        segments.counted.append(bool(flag(given["label"], "label", where)))
    return segments


def encode_segments(segments: Segments, samples: ChatSamples) -> Sample:
    """As axolotl does: each segment is tokenised alone, and no special token is added."""
    if samples.pairs:
        raise RefusedError(f"{segments.where}: segments make one sequence, but seq2seq needs a prompt and a response.")
    encoded = samples.tokenizer.encode(segments.texts or [""])
    ids = np.concatenate(encoded).astype(np.int32)
    counted = np.repeat(segments.counted or [False], list(map(len, encoded))) | samples.counts_prompts
    return Sample(segments.where, ids, np.where(counted, ids, np.int32(IGNORED)))


def read_ids(record: Record, samples: ChatSamples, stats: ReadStats) -> Sample:
    """Without the padding that an attention mask marks."""
    where = record.where
    given = {role: _numbers(value, role, where) for role, value in record.values.items() if role in _ROLES}
    ids = given.pop("input_ids")
    if not len(ids):
        return Sample(where, ids, ids)
    if len(given.pop("seq_lengths", ())) > 1:
        raise _packed(where)
    target = given.pop("labels", None) if samples.pairs else None
    for role, values in given.items():
        if len(values) != len(ids):
            raise RefusedError(f"{where} has {len(ids):,} input_ids but {len(values):,} {role}. Give one for each id.")
    kept = np.flatnonzero(given.get("attention_mask", np.ones(len(ids))))
    if (np.diff(kept) != 1).any():
        raise RefusedError(f"{where}: the attention_mask has a gap, but may mark padding only at the two ends.")
    if (np.diff(given.get("position_ids", np.arange(len(ids)))[kept]) != 1).any():
        raise _packed(where)
    masks = [given[role] for role in _LOSS_MASKS if role in given]
    if samples.pairs:
        if target is None or masks:
            raise RefusedError(f"{where}: for seq2seq, input_ids need the target in labels, and take no loss mask.")
        return Sample(where, ids[kept], target[: _counted_length(target) if len(kept) else 0])

    labels = given.get("labels", ids)
    _check_unshifted(ids, labels, where, stats)
    counted = np.logical_and.reduce([labels != IGNORED, *masks])
    ids, labels = ids[kept], np.where(counted, labels, np.int32(IGNORED))[kept]
    if samples.counts_prompts:  # what follows the last counted token may be padding
        labels = np.where(np.arange(len(ids)) < _counted_length(labels), ids, labels)
    return Sample(where, ids, labels)


def _numbers(value: Any, role: str, where: str) -> np.ndarray:
    is_mask = "mask" in role
    expected = f"a list of {'0 and 1' if is_mask else 'whole numbers from 0'}{' or -100' if role == 'labels' else ''}"
    given = structure(value, list, f"{where}: the {role}", expected)
    if others := set(map(type, given)) - {int, float, bool}:
        raise RefusedError(f"{where}: the {role} must be {expected}, but one is a {others.pop().__name__}.")
    numbers = np.array(given, np.float64)
    is_valid = (numbers >= 0) & (numbers <= (1 if is_mask else 2**31 - 1)) & (numbers == numbers.round())
    if not (is_valid := is_valid | ((numbers == IGNORED) & (role == "labels"))).all():
        advice = " If it numbers packed rows, save them unpacked, and set data.packing." * (role == "attention_mask")
        raise RefusedError(f"{where}: the {role} must be {expected}, but one is {given[is_valid.argmin()]}.{advice}")
    return numbers.astype(np.int32)


def _counted_length(labels: np.ndarray) -> int:
    return int(np.flatnonzero(labels != IGNORED).max(initial=-1)) + 1


def _check_unshifted(ids: np.ndarray, labels: np.ndarray, where: str, stats: ReadStats) -> None:
    counted = labels != IGNORED
    if (labels == ids)[counted].all():
        return
    if counted[:-1].any() and (labels[:-1] == ids[1:])[counted[:-1]].all():
        raise RefusedError(
            f"{where}: each label is the next input id, but the model shifts the labels itself. Save them unshifted."
        )
    stats.add("records whose labels differ from their input_ids", where)


def _packed(where: str) -> RefusedError:
    return RefusedError(
        f"{where} holds several packed rows, which would attend to each other. Save them apart, and set data.packing."
    )
