"""Packed tokens as samples of one length, for each language-modelling task."""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from pipetrain.config.schema import Config
from pipetrain.data.collate import stack
from pipetrain.data.dataset import IGNORED, Batch, Data, Extent, split
from pipetrain.data.facts import DataFacts
from pipetrain.data.files import describe
from pipetrain.data.tokenizer import Tokenizer
from pipetrain.errors import RefusedError

_MASKED_SHARE = 0.15


class Windows:
    """Consecutive runs of `width` tokens from each array. The task makes a sample of each."""

    def __init__(self, arrays: Sequence[np.ndarray], task: "_Task") -> None:
        self._arrays, self._task = arrays, task
        self._starts = [0, *itertools.accumulate(len(array) // task.width for array in arrays)]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Batch:
        which = bisect.bisect_right(self._starts, index) - 1
        start = (index - self._starts[which]) * self._task.width
        sample = self._task.sample(self._arrays[which][start : start + self._task.width].astype(np.int64))
        return {key: torch.from_numpy(value) for key, value in sample.items()}


@dataclass(frozen=True)
class _Task:
    """Causal modelling. The labels are the inputs: by transformers' convention the model shifts them."""

    width: int
    prefix: Sequence[int] = ()
    suffix: Sequence[int] = ()

    def sample(self, ids: np.ndarray) -> dict[str, np.ndarray]:
        return {"input_ids": ids, "labels": ids.copy()}

    def _wrap(self, ids: np.ndarray) -> np.ndarray:
        return np.concatenate([self.prefix, ids, self.suffix]).astype(np.int64)


class _Continuation(_Task):
    """The encoder reads the first half of the window, and the decoder predicts the second."""

    def sample(self, ids: np.ndarray) -> dict[str, np.ndarray]:
        source, target = np.split(ids, 2)
        return {"input_ids": self._wrap(source), "labels": self._wrap(target)}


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
        return {"input_ids": ids, "labels": labels}


def _choose_task(config: Config, tokenizer: Tokenizer | None) -> _Task:
    task, seq_len = config.model.task, config.data.seq_len
    prefix, suffix = (tokenizer.prefix, tokenizer.suffix) if tokenizer else ((), ())
    room = seq_len - len(prefix) - len(suffix) if task in ("masked_lm", "seq2seq") else seq_len
    if room < 2:
        raise RefusedError(f"data.seq_len={seq_len} leaves nothing to predict. Set it to {seq_len - room + 2} or more.")
    if task == "seq2seq":
        return _Continuation(2 * room, prefix, suffix)
    if task != "masked_lm":
        return _Task(room)
    if tokenizer is None or tokenizer.mask_id is None:
        raise RefusedError(
            "model.task=masked_lm needs a tokenizer with a mask token. Set data.tokenizer to the one of a masked model."
        )
    return _Masking(room, prefix, suffix, tokenizer=tokenizer)


def packed_data(
    config: Config, arrays: Sequence[np.ndarray], max_id: int, tokenizer: Tokenizer | None, notes: list[str]
) -> Data:
    task, source = _choose_task(config, tokenizer), describe(config.data)
    windows, total = Windows(arrays, task), sum(len(array) for array in arrays)
    if not len(windows):
        raise RefusedError(
            f"{source} has {max(len(array) for array in arrays):,} tokens in a row, too few for one sample of "
            f"data.seq_len={config.data.seq_len}. Give more data, or lower data.seq_len."
        )
    notes.append(f"{source}: {total:,} tokens" + (f" (tokenizer: {tokenizer.name})" if tokenizer else ""))
    if left := total - len(windows) * task.width:
        notes.append(f"Tokens dropped at the end, too few to fill a sample: {left:,}")
    if config.loss.target is not None and type(task) is _Task:
        notes.append("The labels equal the inputs: to predict the next token, the loss must shift them by one")
    masks = isinstance(task, _Masking)
    max_id = max([max_id, *task.prefix, *task.suffix, tokenizer.vocab_size - 1 if tokenizer and masks else 0])
    return Data(
        *split(windows, config.data.eval_fraction, notes),
        collate=stack,
        notes=notes,
        facts=tokenizer.facts() if tokenizer else DataFacts(max_id + 1),
        extent=Extent(source, max_id, config.data.seq_len),
        save=tokenizer.save if tokenizer else None,
        thread_safe=not masks,
    )
