"""Packed tokens as samples of one length, for each language-modelling task."""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from pipetrain.data.collate import stack
from pipetrain.data.context import SourceContext
from pipetrain.data.dataset import IGNORED, Batch, Data, Extent
from pipetrain.data.info import DataInfo
from pipetrain.data.io.cache import digest
from pipetrain.data.splits import hold_out
from pipetrain.data.tokenizers.tokenizer import Tokenizer
from pipetrain.utils.errors import RefusedError

_MASKED_SHARE = 0.15
_RUNNING_TEXT = 128  # tokens in a sample, without data.seq_len


@dataclass(frozen=True)
class Tokens:
    arrays: Sequence[np.ndarray]  # running text in one dimension, or a sample in each row
    max_id: int
    digest: str


class Windows:
    """Consecutive runs of `width` tokens from each array, or from each of its rows. The task makes a sample of each."""

    def __init__(self, arrays: Sequence[np.ndarray], task: "_Task") -> None:
        self._arrays, self._task = list(map(np.atleast_2d, arrays)), task
        counts = (len(array) * (array.shape[1] // task.width) for array in self._arrays)
        self._starts = [0, *itertools.accumulate(counts)]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Batch:
        which, width = bisect.bisect_right(self._starts, index) - 1, self._task.width
        row, column = divmod(index - self._starts[which], self._arrays[which].shape[1] // width)
        sample = self._task.sample(self._arrays[which][row, column * width : (column + 1) * width].astype(np.int64))
        return {key: torch.from_numpy(value) for key, value in sample.items()}


@dataclass(frozen=True)
class _Task:
    """Causal modelling. The labels are the inputs: by transformers' convention the model shifts them."""

    width: int
    prefix: Sequence[int] = ()
    suffix: Sequence[int] = ()
    pad_id: int | None = None  # that rows were filled up with

    def sample(self, ids: np.ndarray) -> dict[str, np.ndarray]:
        return self._unpadded(ids, ids.copy())

    def _unpadded(self, ids: np.ndarray, labels: np.ndarray) -> dict[str, np.ndarray]:
        if self.pad_id is None:
            return {"input_ids": ids, "labels": labels}
        labels = np.where(labels == self.pad_id, IGNORED, labels)
        return {"input_ids": ids, "attention_mask": (ids != self.pad_id).astype(np.int64), "labels": labels}

    def _wrap(self, ids: np.ndarray) -> np.ndarray:
        return np.concatenate([self.prefix, ids, self.suffix]).astype(np.int64)


@dataclass(frozen=True, kw_only=True)
class _Continuation(_Task):
    """The encoder reads the first half of the window, and the decoder predicts the second."""

    target: _Task  # has the special tokens of the second half

    def sample(self, ids: np.ndarray) -> dict[str, np.ndarray]:
        source, target = np.split(ids, 2)
        return self._unpadded(self._wrap(source), self.target._wrap(target))


@dataclass(frozen=True, kw_only=True)
class _Masking(_Task):
    """BERT's objective: of the chosen tokens, 80% are masked, 10% replaced at random and 10% left."""

    tokenizer: Tokenizer

    def sample(self, ids: np.ndarray) -> dict[str, np.ndarray]:
        ids = self._wrap(ids)
        ordinary = np.flatnonzero(~np.isin(ids, self.tokenizer.special_ids))
        chosen = np.random.permutation(ordinary)[: max(round(len(ordinary) * _MASKED_SHARE), 1)]
        labels = np.full_like(ids, IGNORED)
        labels[chosen] = ids[chosen]
        draw, others = np.random.random(len(chosen)), np.random.randint(self.tokenizer.vocab_size, size=len(chosen))
        ids[chosen] = np.where(draw < 0.8, self.tokenizer.mask_id or 0, np.where(draw < 0.9, others, ids[chosen]))
        return self._unpadded(ids, labels)


def _choose_task(context: SourceContext, seq_len: int, row: int | None, tokenizer: Tokenizer | None) -> _Task:
    """Rows, of `row` tokens, are samples already: they have their special tokens, and may be padded."""
    task = context.model.task
    prefix, suffix = (tokenizer.prefix, tokenizer.suffix) if tokenizer and not row else ((), ())
    pad_id = tokenizer.pad_id if tokenizer and row and tokenizer.pad_id != tokenizer.eos_id else None
    target = _Task(0, prefix, suffix)
    if task == "seq2seq" and tokenizer and not row and context.rules.version > 1:
        target = _Task(0, *tokenizer.target_specials())
    specials = max(len(prefix) + len(suffix), len(target.prefix) + len(target.suffix))
    room = seq_len - specials if task in ("masked_lm", "seq2seq") else seq_len
    if room < 2:
        raise RefusedError(f"data.seq_len={seq_len} leaves nothing to predict. Set it to {seq_len - room + 2} or more.")
    if task == "seq2seq":
        return _Continuation(2 * (min(room, row // 2) if row else room), prefix, suffix, pad_id, target=target)
    if task != "masked_lm":
        return _Task(room, pad_id=pad_id)
    if tokenizer is None or tokenizer.mask_id is None:
        raise RefusedError(
            "model.task=masked_lm needs a tokenizer with a mask token. Set data.tokenizer to the one of a masked model."
        )
    return _Masking(room, prefix, suffix, pad_id, tokenizer=tokenizer)


def _sample_length(context: SourceContext, arrays: Sequence[np.ndarray]) -> tuple[int, int | None]:
    """The tokens in a sample, and those in the arrays' shortest row if they have rows."""
    rows, limit = {array.shape[1] for array in arrays if array.ndim == 2}, context.max_tokens
    if not rows:
        return context.data.seq_len or min(_RUNNING_TEXT, limit or _RUNNING_TEXT), None
    lengths = {min(row, limit or row) for row in rows}
    if len(lengths) > 1:
        raise RefusedError(
            f"{context.source} has rows of {min(rows):,} and of {max(rows):,} tokens, but samples must be of "
            f"one length. Save the arrays alike, or cut the longer rows with data.seq_len={min(rows)}."
        )
    return lengths.pop(), min(rows)


def packed_data(context: SourceContext, parts: list[Tokens], tokenizer: Tokenizer | None, notes: list[str]) -> Data:
    """`parts` are the tokens to train on, then those to evaluate on if there are any."""
    train, source = parts[0], context.source
    seq_len, row = _sample_length(context, [array for part in parts for array in part.arrays])
    task = _choose_task(context, seq_len, row, tokenizer)
    windows, total = [Windows(part.arrays, task) for part in parts], sum(array.size for array in train.arrays)
    if not len(windows[0]):
        raise RefusedError(
            f"{source} has {max(array.size for array in train.arrays):,} tokens in a row, too few for one sample of "
            f"data.seq_len={seq_len}. Give more data, or lower data.seq_len."
        )
    notes.append(f"{source}: {total:,} tokens" + (f" (tokenizer: {tokenizer.name})" if tokenizer else ""))
    if left := total - len(windows[0]) * task.width:
        notes.append(f"Tokens dropped at the end{' of rows' if row else ''}, too few to fill a sample: {left:,}")
    if context.command == "predict" and not row:
        notes.append(f"Each prediction is for the next {task.width:,} tokens of the running text, not for a record")
    if context.loss.target is not None and type(task) is _Task:
        notes.append("The labels equal the inputs: to predict the next token, the loss must shift them by one")
    masks = isinstance(task, _Masking)
    ids = [part.max_id for part in parts]
    max_id = max([*ids, *task.prefix, *task.suffix, tokenizer.vocab_size - 1 if tokenizer and masks else 0])
    return Data(
        *hold_out(windows, context.data.eval_fraction, notes),
        collate=stack,
        notes=notes,
        info=tokenizer.info() if tokenizer else DataInfo(max_id + 1),
        extent=Extent(source, max_id, seq_len),
        save=tokenizer.save if tokenizer else None,
        thread_safe=not masks,
        digest=digest([train.digest, type(task).__name__, task.width]),
    )
