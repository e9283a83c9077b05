"""What the tasks of `data=labelled` have in common."""

import dataclasses
import itertools
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pipetrain.data import class_labels
from pipetrain.data.context import SourceContext
from pipetrain.data.io.cache import Writer
from pipetrain.data.io.columns import Columns, plain
from pipetrain.data.io.read_stats import ReadStats
from pipetrain.data.io.records import Record, declared_classes, find_record_files, read_records
from pipetrain.data.labels import texts
from pipetrain.data.splits import Splits
from pipetrain.data.token_rows import Rows
from pipetrain.data.tokenizers.tokenizer import Tokenizer
from pipetrain.utils.errors import RefusedError

NO_LABEL = {"", "nan", "null", "n/a", "#n/a"}  # how tools write a missing value; "none" and "NA" can be classes
NOT_A_CLASS = re.compile(r"[+-]?([0-9]*[.,][0-9]+|inf|Infinity)|#[A-Z/0]+[!?]")
_MAX_CLASSES = 100_000


class Example(NamedTuple):
    where: str
    inputs: dict[str, Any]  # by role: the text and any second one, or the words
    label: Any  # as its task reads it. None if it has none, which only a record to predict on may


class Stored(NamedTuple):
    """The labels of some files' rows."""

    label: Callable[[int], np.ndarray]  # of a row
    kept: range | np.ndarray  # the rows that are samples
    classes: np.ndarray | None = None  # of those, if the end of each class is held out


class Numbered(NamedTuple):
    parts: list[Stored]
    identity: Any  # what the training labels depend on besides the cache's arrays
    class_names: tuple[str, ...] | None = None
    target_names: tuple[str, ...] | None = None


class MetClasses:
    """Numbers the classes as they are met. Their true numbers are known only once all files are read."""

    def __init__(self, stats: ReadStats) -> None:
        self._stats, self._met = stats, dict[str, tuple[int, str, str]]()

    def number(self, label: str, where: str) -> int:
        number, name, _ = self._met.setdefault(label.casefold(), (len(self._met), label, where))
        if name != label:
            self._stats.add("labels merged with one that differs only in case", f"{where}, {label!r} as {name!r}")
        if number >= _MAX_CLASSES:
            raise RefusedError(f"{where}: more than {_MAX_CLASSES:,} classes. Is data.columns.label right?")
        return number

    def places(self) -> dict[str, str]:
        return {name: where for _, name, where in self._met.values()}


class Task(ABC):
    """Unless a subclass says otherwise, a record has a text or a pair of texts."""

    columns: Columns
    takes_several_columns = False  # for its label
    settings: Any = None  # what else decides how labels are read, for the cache key

    def __init__(self, context: SourceContext, stats: ReadStats) -> None:
        self.context = context
        self.label_columns = names = self.find_label_columns() if self.takes_several_columns else ()
        if names:  # each is then a role of its own
            if len({*map(plain, names), *map(plain, texts.ROLES)}) < len(names) + len(texts.ROLES):
                raise RefusedError(f"data.columns.label: {list(names)} names a column twice, or that of a text.")
            aliases = {**self.columns.aliases, **dict.fromkeys(names, ())}
            self.columns = dataclasses.replace(
                self.columns, forms=(("text", *names),), aliases=aliases, predicted=names
            )
        self.files = self.find_files(stats)

    def find_label_columns(self) -> tuple[str, ...]:
        given = self.context.data.columns.get("label")
        return tuple(given) if isinstance(given, list) else ()

    def find_files(self, stats: ReadStats) -> Splits:
        return find_record_files(self.context, self.columns, stats)

    @abstractmethod
    def label(self, record: Record, stats: ReadStats) -> Any:
        """None if it has none."""

    @abstractmethod
    def write(self, example: Example, row: dict[str, Any], writer: Writer, met: MetClasses) -> None:
        """Stores the label of an example, which `encode` made this `row` of."""

    @abstractmethod
    def number(self, parts: Sequence[Rows], notes: list[str]) -> Numbered: ...

    def examples(self, context: SourceContext, paths: Sequence[Path], stats: ReadStats) -> Iterator[Example]:
        for record in itertools.chain.from_iterable(self.records(context, path, stats) for path in paths):
            inputs = self.inputs(record)
            if not all(inputs.values()) and not context.keeps_all:
                stats.add("records dropped because they have no text", record.where)
            elif (label := self.label(record, stats)) is None and not context.keeps_all:
                stats.add("records dropped because they have no label", record.where)
            else:
                yield Example(record.where, inputs, label)

    def records(self, context: SourceContext, path: Path, stats: ReadStats) -> Iterator[Record]:
        return texts.without_further_text(read_records(path, self.columns, context, stats), context)

    def inputs(self, record: Record) -> dict[str, Any]:
        return {role: record.text(role).strip() for role in texts.ROLES if role in record.values}

    def encode(self, tokenizer: Tokenizer, inputs: list[dict[str, Any]]) -> Iterator[tuple[dict[str, Any], bool]]:
        """Each one's row, and whether it was cut."""
        return texts.encode(self.context, tokenizer, inputs)

    def classes(self, parts: Sequence[Rows], notes: list[str]) -> tuple[tuple[str, ...], list[np.ndarray]]:
        """Their names, and for each part the true number of each that it met."""
        met = [part.entry.metadata["classes"] for part in parts]
        declared = itertools.starmap(self.declared, self.context.readers(self.files.parts))
        labels = list(map(class_labels.Labels, met, declared))
        names, numbers = class_labels.common_classes(self.context, labels, notes)
        return names, [np.array([found[name] for name in own], np.int64) for own, found in zip(met, numbers)]

    def declared(self, context: SourceContext, paths: Sequence[Path]) -> tuple[str, ...]:
        """The names of the class numbers. Files that are read as one must agree on them."""
        looked_at = paths if context.rules.version > 1 else paths[:1]
        found = {names: path for path in looked_at if (names := declared_classes(path, self.columns, context, "label"))}
        if len(found) > 1:
            each = (f"{path} has {class_labels.describe(names)}" for names, path in list(found.items())[:2])
            raise RefusedError(
                f"{' and '.join(each)}, so a class number differs in meaning. Save them alike, or make each one of "
                "data.sources, which matches classes by name."
            )
        return next(iter(found), ())
