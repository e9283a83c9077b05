"""`model.task=multi_label`: any number of classes for each text."""

import dataclasses
import itertools
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pipetrain.data.class_labels import UNLABELLED, class_name, trained_classes
from pipetrain.data.context import SourceContext
from pipetrain.data.io.cache import Writer, cached
from pipetrain.data.io.columns import plain
from pipetrain.data.io.files import find_files
from pipetrain.data.io.read_stats import ReadStats
from pipetrain.data.io.records import NOUN, Record, as_text, is_records, read_records
from pipetrain.data.labels.lists import as_list
from pipetrain.data.labels.task import NO_LABEL, NOT_A_CLASS, Example, MetClasses, Numbered, Stored, Task
from pipetrain.data.labels.texts import LOOKED_AT, text_columns
from pipetrain.data.token_rows import Rows
from pipetrain.utils.errors import RefusedError

_DELIMITERS = "|;,"  # the first that a file has, as a class's name may hold a later one
_FLAGS = {"0": False, "false": False, "no": False, "1": True, "true": True, "yes": True}
_BLANK = {*NO_LABEL, "none", "-1"}  # in place of a flag
_ROW_NUMBERS = re.compile(r"|id|idx|index|unnamed.*|indexlevel.*")
_MOST_CELLS = 10_000  # that are compared to tell whether spaces separate classes


class ClassSets(Task):
    """A label is read as the names of its classes, or as a flag for each class."""

    columns = text_columns(
        "labels", "classes", "tags", "categories", "genres", "topics", "targets", "category", "class"
    )
    takes_several_columns = True

    def __init__(self, context: SourceContext, stats: ReadStats) -> None:
        super().__init__(context, stats)
        if not self.label_columns:
            key = ["labels", context.of_eval_files().reading_settings(), trained_classes(context)]
            found = cached(self.files.all, key, self._survey, "Checking the labels of").metadata
            self.settings = self._delimiter, self._has_flags = found["delimiter"], found["has_flags"]
            if self._delimiter and not self._has_flags:
                stats.tell(f"A record's classes are separated by {self._delimiter!r}")

    def find_label_columns(self) -> tuple[str, ...]:
        """Without a column of labels, those that hold mostly 0 and 1."""
        context = self.context
        if "label" in context.data.columns:
            return super().find_label_columns()
        path = find_files(context, is_records, NOUN, ReadStats()).train[0]
        records = read_records(path, self.columns, dataclasses.replace(context, keeps_all=True), ReadStats())
        first = list(itertools.islice(records, LOOKED_AT))
        if any("label" in record.values for record in first):
            return ()
        names = []
        for name in dict.fromkeys(name for record in first for name in record.unused):
            cells = [cell for at in first if (cell := class_name(str(at.unused.get(name))).casefold()) not in _BLANK]
            if sum(cell in _FLAGS for cell in cells) > len(cells) / 2 and not _ROW_NUMBERS.fullmatch(plain(name)):
                names.append(name)
        if context.only_evaluates and context.command == "predict":  # whose other flags need not be classes
            return tuple(name for name in names if name.casefold() in map(str.casefold, trained_classes(context)))
        return tuple(names)

    def _survey(self, writer: Writer) -> dict[str, Any]:
        """What separates the classes in a cell, and whether [0, 1] is two flags or two classes."""
        known, readers = trained_classes(self.context), self.context.readers(self.files.parts)
        marks, cells, sizes, has_repeat = set[str](), set[str](), dict[int, str](), False
        only_flags = not any(itertools.starmap(self.declared, readers))
        files = (self.records(reader, path, ReadStats()) for reader, paths in readers for path in paths)
        for record in itertools.chain.from_iterable(files):
            items = as_list(value := record.values.get("label"), record.where)
            if items is None and (cell := class_name(record.text("label"))) not in known:
                marks.update(mark for mark in _DELIMITERS if mark in str(value))
                cells.update([cell] if len(cells) < _MOST_CELLS else ())
            if only_flags and (names := _names(_pieces(value) if items is None else items, record.where)):
                only_flags = all(name.casefold() in _FLAGS for name in names)
                has_repeat |= len(set(names)) < len(names)
                sizes.setdefault(len(names), record.where)
            writer.advance(len(record.text("text")))
        has_flags = only_flags and (has_repeat or (list(sizes) == [2] and len(known) in (0, 2)))
        if has_flags and len(sizes) > 1:
            each = (f"{where} has {size}" for size, where in list(sizes.items())[:2])
            raise RefusedError(f"The labels are a 0 or 1 for each class, but {', and '.join(each)}. Give all as many.")
        # A word of several different cells is a class of its own, unlike a half of "science fiction".
        words = Counter(word for cell in cells for word in set(cell.split()))
        has_spaces = any(" " in cell for cell in cells) and (max(words.values()) > 1 or words.keys() <= set(known))
        has_spaces |= any(re.fullmatch("[0-9]+( [0-9]+)+", cell) for cell in cells)
        delimiter = next((mark for mark in _DELIMITERS if mark in marks), " " if has_spaces else None)
        return {"delimiter": delimiter, "has_flags": has_flags}

    def label(self, record: Record, stats: ReadStats) -> list[str] | list[bool] | None:
        value, where = record.values.get("label"), record.where
        if self.label_columns:
            return _flags({f"the column {name!r}": record.values.get(name) for name in self.label_columns}, where)
        if (items := as_list(value, where)) is None:
            cell = record.text("label").strip()
            if cell.casefold() in NO_LABEL and (cell or not isinstance(value, str)):  # an empty cell has no class
                return None
            items = _pieces(value) if self._has_flags else cell.split(self._delimiter) if self._delimiter else [cell]
        if self._has_flags:
            return _flags({f"number {at} of the label": item for at, item in enumerate(items, 1)}, where)
        names = _names(items, where)
        for name in filter(NOT_A_CLASS.fullmatch, names):
            raise RefusedError(f"{where}: the label {name} is not a class. For numbers, set model.task=regression.")
        if not names:
            stats.add("records that are in none of the classes", where)
        return names

    def write(self, example: Example, row: dict[str, Any], writer: Writer, met: MetClasses) -> None:
        label, where = example.label or [], example.where
        if label and isinstance(label[0], bool):  # a class that no record is in is a class all the same
            numbers = list(itertools.compress([met.number(str(at), where) for at in range(len(label))], label))
        else:
            numbers = [met.number(name, where) for name in label]
        writer.append("classes.stops", [writer.append("classes", numbers, "int32")], "int64")

    def declared(self, context: SourceContext, paths: Sequence[Path]) -> tuple[str, ...]:
        return self.label_columns or super().declared(context, paths)

    def number(self, parts: Sequence[Rows], notes: list[str]) -> Numbered:
        names, numbers = self.classes(parts, notes)
        for name, where in (place for part in parts for place in part.entry.metadata["classes"].items()):
            if len(pieces := re.split(f" ?[{_DELIMITERS}] ?", name)) > 1 and set(pieces) & set(names):
                raise RefusedError(f"{where}: {name!r} seems to be several classes. Separate all classes alike.")
        if absent := sorted(set(names) - {names[at] for at in numbers[0]}) if self.label_columns else None:
            notes.append(f"No record is taken to be in the classes that have no column: {', '.join(absent)}")

        def stored(part: Rows, own: np.ndarray) -> Stored:
            def label(index: int) -> np.ndarray:
                found, flags = own[part.entry.run("classes", "classes.stops", index)], np.zeros(len(names), np.float32)
                flags[found[found != UNLABELLED]] = 1
                return flags

            return Stored(label, range(len(part)))

        return Numbered(list(map(stored, parts, numbers)), numbers[0].tolist(), names)


def _pieces(value: Any) -> list[str]:
    return re.split(rf"[{_DELIMITERS}\s]+", "" if value is None else str(value).strip())


def _names(items: Sequence[Any], where: str) -> list[str]:
    names = (class_name(as_text(item, f"{where}: a class")) for item in items)
    return [name for name in names if name.casefold() not in NO_LABEL]


def _flags(values: dict[str, Any], where: str) -> list[bool] | None:
    """`values` are by their description."""
    cells = {what: class_name(as_text(value, f"{where}: {what}")) for what, value in values.items()}
    if all(cell.casefold() in _BLANK for cell in cells.values()):
        return None
    for what, cell in cells.items():
        if cell.casefold() not in _FLAGS:
            raise RefusedError(
                f"{where}: {what} is {repr(cell[:40]) if cell else 'empty'}, but must be 0 or 1. Correct it, or list "
                "the columns of the classes, as in 'data.columns.label=[A,B]'."
            )
    return [_FLAGS[cell.casefold()] for cell in cells.values()]
