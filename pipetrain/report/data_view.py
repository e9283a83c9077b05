"""What `pipetrain data` prints.

A sample's text has its line breaks escaped, so a mark in the margin cannot come from it, and needs no colour.
"""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from rich.cells import cell_len, chop_cells
from rich.console import Console

from pipetrain.config.schema import Config
from pipetrain.data import Data
from pipetrain.data.column_roles import ColumnRoles
from pipetrain.data.dataset import IGNORED, Batch
from pipetrain.data.streams.stream import Stream
from pipetrain.utils.formatting import counted, some
from pipetrain.utils.redaction import conceal

_MOST_CELLS = 220  # that are shown of one run
_MOST_RUNS = 7  # of counted or uncounted tokens that are shown of one sequence
_MOST_VALUES = 8  # that are shown of a tensor
_COUNTS, _IS_READ = "  + ", "    "
_Line = tuple[str, str]  # its margin and its text


class _Row(NamedTuple):
    """One sequence without its padding."""

    ids: np.ndarray
    labels: np.ndarray | None  # unless they are not tokens
    is_target: bool  # they are a decoder's sequence

    @property
    def tokens(self) -> int:
        return len(self.ids) + self.counted * self.is_target

    @property
    def counted(self) -> int:
        return 0 if self.labels is None else int((self.labels != IGNORED).sum())


@dataclass
class DataView:
    config: Config
    data: Data
    columns: Sequence[ColumnRoles]
    tokenizer: Callable[[], Any]  # transformers', or None
    measured: int = 0
    is_whole: bool = False  # every training sample was measured
    _shown: list[_Line] = field(default_factory=list)
    _sizes: list[tuple[int, int, int | None]] = field(default_factory=list)  # each row's ids, tokens and counted ones
    _classes: Counter[str] = field(default_factory=Counter)
    _numbers: list[list[float]] = field(default_factory=list)
    _longest: int = 0

    def measure(self, batch: Batch) -> None:
        """Like `show`, it takes one sample, collated."""
        self.measured += 1
        rows = self._rows(batch)
        self._sizes += [(len(row.ids), row.tokens, None if row.labels is None else row.counted) for row in rows]
        self._classes.update(self._classes_of(batch))
        self._numbers += [batch[self._target].flatten().tolist()] if self._is_regression(batch) else []

    def measure_longest(self, batch: Batch) -> None:
        self._longest = max((len(row.ids) for row in self._rows(batch)), default=0)

    def show(self, title: str, batch: Batch) -> None:
        rows, answer = self._rows(batch), self._answer(batch)
        is_pair = len(rows) == 2 and (self.config.data.kind == "preference" or self.config.objective.kind == "dpo")
        sides = ["chosen", "rejected"] if is_pair else [f"row {number + 1}" for number in range(len(rows))]
        for row, side in zip(rows[:2], sides):
            size = counted(row.tokens, "token") + ("" if row.labels is None else f", {row.counted:,} counted")
            self._shown += [("", f"{title}{f', {side}' if len(rows) > 1 else ''}: {size}"), *self._text(row)]
        told = {"input_ids", "attention_mask"} if rows else set()
        told |= {self._target} if answer or (rows and rows[0].labels is not None) else set()
        self._shown += [] if rows else [("", f"{title}:")]
        self._shown += [(_IS_READ, f"{key}: {_describe(value)}") for key, value in batch.items() if key not in told]
        self._shown += [(_COUNTS, answer)] if answer else []

    def print(self) -> None:
        console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
        width = console.width - len(_COUNTS) if console.is_terminal else _MOST_CELLS
        has_marks = any(margin == _COUNTS for margin, _ in self._shown)
        legend = ["The loss counts what is on the lines with a +."] * has_marks
        for line in (*self.data.notes, *self._columns(), *self._figures(), "", *legend):
            console.print(_inert(conceal(line)))
        for margin, text in self._shown:
            for line in chop_cells(_shortened(_inert(conceal(text))), width) or [""]:
                console.print(margin + line, style={"": "bold", _COUNTS: "green"}.get(margin))

    @property
    def _target(self) -> str:
        return self.config.loss.target_key

    def _is_regression(self, batch: Batch) -> bool:
        return bool(self.data.info.target_names) and isinstance(batch.get(self._target), torch.Tensor)

    def _classes_of(self, batch: Batch) -> list[str]:
        """The sample's class, all its classes, or those of its words."""
        label, names, task = batch.get(self._target), self.data.info.class_names or (), self.config.model.task
        if not isinstance(label, torch.Tensor):
            return []
        if task == "multi_label":
            return list(itertools.compress(names, label.flatten().tolist()))
        if label.is_floating_point() or (label.numel() != 1 and task != "token_classification"):
            return []
        return [names[number] for number in label.flatten().long().tolist() if 0 <= number < len(names)]

    def _answer(self, batch: Batch) -> str | None:
        """What the model is to say of the whole sample."""
        if self._is_regression(batch):
            numbers = zip(self.data.info.target_names or (), batch[self._target].flatten().tolist())
            return ", ".join(f"{name} {number:g}" for name, number in numbers)
        names, task = self._classes_of(batch), self.config.model.task
        if task == "multi_label" and self.data.info.class_names:
            return f"classes {', '.join(names)}" if names else "no class"
        return f"class {names[0]}" if names and task != "token_classification" else None

    def _rows(self, batch: Batch) -> list[_Row]:
        ids, mask, labels = (_integers(batch.get(key)) for key in ("input_ids", "attention_mask", self._target))
        if ids is None:
            return []
        kept = mask != 0 if mask is not None and mask.shape == ids.shape else np.ones(ids.shape, bool)
        if labels is None or len(labels) != len(ids):
            return [_Row(row[keep], None, False) for row, keep in zip(ids, kept)]
        if labels.shape != ids.shape or self.config.model.task == "seq2seq":
            return [_Row(row[keep], target, True) for row, keep, target in zip(ids, kept, labels)]
        kept |= labels != IGNORED  # a user's collate function may leave labels on its padding
        return [_Row(row[keep], own[keep], False) for row, keep, own in zip(ids, kept, labels)]

    def _text(self, row: _Row) -> Iterator[_Line]:
        """Labels that are not the input's own tokens, such as masked ones, get a line below it."""
        if row.labels is None:
            yield _IS_READ, self._decode(row.ids)
            return
        counts = row.labels != IGNORED
        if self.config.model.task == "token_classification":
            names = dict(enumerate(self.data.info.class_names or ()))
            tags = ((self._decode(row.ids[at : at + 1]).strip(), int(row.labels[at])) for at in np.flatnonzero(counts))
            yield _IS_READ, self._decode(row.ids)
            yield _COUNTS, " ".join(f"{token}/{names.get(tag, tag)}" for token, tag in tags)
            return
        ends = list(itertools.accumulate(len(list(run)) for _, run in itertools.groupby(counts)))
        runs = [slice(start, end) for start, end in itertools.pairwise([0, *ends])]
        if row.is_target or (row.labels != row.ids)[counts].any():
            yield _IS_READ, self._decode(row.ids)
            yield _COUNTS, " | ".join(self._decode(row.labels[run]) for run in runs if counts[run.start])
            return
        before = ""
        for run in runs[:_MOST_RUNS]:
            text = self._decode(row.ids[: run.stop])  # a run alone may lose the space that it begins with
            own = text.removeprefix(before) if text.startswith(before) else self._decode(row.ids[run])
            yield _COUNTS if counts[run.start] else _IS_READ, own
            before = text
        if len(runs) > _MOST_RUNS:
            yield "", f"  and {counted(len(row.ids) - runs[_MOST_RUNS].start, 'more token')}"

    def _decode(self, ids: np.ndarray) -> str:
        tokenizer = self.tokenizer()
        if tokenizer is None or ids.min(initial=0) < 0 or ids.max(initial=0) >= len(tokenizer):
            return " ".join(map(str, ids))
        return tokenizer.decode(ids.tolist(), clean_up_tokenization_spaces=False).replace("\\", "\\\\")

    def _columns(self) -> Iterator[str]:
        for file, used, unused in self.columns:
            roles = ", ".join(
                repr(name) + (f" as {role or 'a template field'}" if role != name else "") for name, role in used
            )
            yield f"Columns of {file}: uses {roles}; leaves {some(list(map(repr, unused)), 12) or 'none'}"
        has_losses = any(re.search("dropped|cut to|skipped|left unused", note) for note in self.data.notes)
        if self.data.digest and not has_losses and not self.config.data.max_samples:
            yield "Nothing is dropped or cut"

    def _figures(self) -> Iterator[str]:
        part = "the first" if isinstance(self.data.train, Stream) else "a random"
        if self._sizes or self._classes:
            yield from ("", f"In {'all' if self.is_whole else part} {counted(self.measured, 'training sample')}:")
        if self._sizes:
            yield f"  Tokens in a sequence: {_spread([length for length, _, _ in self._sizes])}"
            if self._longest and not self.is_whole:
                yield f"  The largest sample of all has {counted(self._longest, 'token')}"
        if counts := [count for _, _, count in self._sizes if count is not None]:
            total = sum(tokens for _, tokens, _ in self._sizes)
            yield f"  Counted in a sequence: {_spread(counts)}"
            yield f"  Counted in all: {sum(counts):,} of {counted(total, 'token')} ({sum(counts) / (total or 1):.1%})"
            yield from [f"  Sequences in which nothing counts: {counts.count(0):,}"] * (0 in counts)
        if self._classes:
            yield f"  Classes: {some([f'{name} {count:,}' for name, count in self._classes.most_common()], 12)}"
        for name, values in list(zip(self.data.info.target_names or (), zip(*self._numbers)))[:12]:
            spread = f"mean {np.mean(values):.4g}, standard deviation {np.std(values):.4g}"
            yield f"  {name}: from {min(values):g} to {max(values):g}, {spread}"


def _integers(value: Any) -> np.ndarray | None:
    is_rows = isinstance(value, torch.Tensor) and value.ndim == 2 and not value.is_floating_point()
    return value.cpu().long().numpy() if is_rows else None


def _spread(sizes: Sequence[int]) -> str:
    if min(sizes) == max(sizes):
        return f"{sizes[0]:,}"
    least, median, ninety, most, top = np.quantile(sizes, [0, 0.5, 0.9, 0.99, 1], method="inverted_cdf").tolist()
    return f"fewest {least:,}, median {median:,}, 90% up to {ninety:,}, 99% up to {most:,}, most {top:,}"


def _describe(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key}: {_describe(item)}" for key, item in value.items()) + "}"
    if not isinstance(value, torch.Tensor):
        return repr(value)
    values = value.detach().to_dense().flatten()[: _MOST_VALUES + 1].tolist()
    shown = [f"{item:.4g}" if isinstance(item, float) else str(item) for item in values[:_MOST_VALUES]]
    kind = str(value.dtype).removeprefix("torch.")
    return f"{kind} {list(value.shape)}: {' '.join(shown)}{' ...' * (len(values) > _MOST_VALUES)}"


def _inert(text: str) -> str:
    """Control characters, a terminal's escape among them, are written as Python writes them."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def _shortened(text: str) -> str:
    """Its start and its end, where the special tokens are."""
    halves = (f"{text[:half]} [...] {text[-half:]}" for half in range(_MOST_CELLS // 2, 0, -1))
    return next(each for each in itertools.chain([text], halves) if cell_len(each) <= _MOST_CELLS)
