"""`data=labelled`: a text and its class."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pipetrain.data import class_labels
from pipetrain.data.context import SourceContext
from pipetrain.data.dataset import Batch, Data, Subset
from pipetrain.data.io.cache import Writer, digest
from pipetrain.data.io.columns import Columns, plain
from pipetrain.data.io.read_stats import ReadStats
from pipetrain.data.io.records import Record, declared_classes, find_record_files, read_records
from pipetrain.data.splits import hold_out
from pipetrain.data.token_rows import Rows, fit, padded_data, read_rows, write_row
from pipetrain.data.tokenizers.choice import choose_tokenizer
from pipetrain.data.tokenizers.tokenizer import Tokenizer, in_groups
from pipetrain.utils.errors import RefusedError

TASKS = ("text_classification",)
NEEDS_PATH = True
KEYS = ("split", "subset")
_COLUMNS = Columns(
    forms=(("text", "label"),),
    aliases={
        "text": ("sentence", "review", "content"),
        "label": ("labels", "class", "category", "sentiment", "target"),
    },
)
_NO_LABEL = {"", "nan", "null", "n/a", "#n/a"}  # how tools write a missing value; "none" and "NA" can be classes
_MAX_CLASSES = 100_000
_SECOND_TEXT = re.compile(
    r"(text|sentence|question)(pair|[ab12])|question|query|premise|hypothesis|claim|context|passage|title|aspect"
)
_RECORDS_LOOKED_AT = 50  # of each file, for a second text


@dataclass(frozen=True)
class _Labelled(Rows):
    labels: np.ndarray

    def __getitem__(self, index: int) -> Batch:
        return {"input_ids": self.sequence("input_ids", index), "labels": torch.tensor(int(self.labels[index]))}


def load(context: SourceContext) -> Data:
    stats, notes = ReadStats(), list[str]()
    files = find_record_files(context, _COLUMNS, stats)
    texts = (text for _, text, _ in _read(context, files.all, ReadStats()))
    tokenizer = choose_tokenizer(context, files.all, texts, notes)
    parts = read_rows(context, files, tokenizer.fingerprint, functools.partial(_tokenise, context, tokenizer))
    met = [part.entry.metadata["classes"] for part in parts]
    declared = [_declared(context, paths) for paths in files.parts]
    names, numbers = class_labels.common_classes(context, list(map(class_labels.Labels, met, declared)))

    def samples(rows: Rows, met: dict[str, str], numbers: dict[str, int]) -> tuple[Subset, np.ndarray]:
        """Those that have a class, and their classes."""
        labels = np.array([numbers[name] for name in met], np.int64)[rows.entry.arrays.get("classes", [])]
        kept = np.flatnonzero(labels != class_labels.UNLABELLED)
        if marks := [name for name in met if numbers[name] == class_labels.UNLABELLED]:
            count = len(labels) - len(kept)
            notes.append(f"Records dropped because the label {marks[0]} means none: {count:,} (first: {met[marks[0]]})")
        return Subset(_Labelled(rows.entry, labels), kept), labels[kept]

    count = sum(map(len, parts))
    notes += [f"{context.all_read}: {count:,} records in {class_labels.describe(names)} (tokenizer: {tokenizer.name})"]
    notes += stats.notes() + [note for part in parts for note in part.entry.metadata["notes"]]
    labelled, labels = zip(*map(samples, parts, met, numbers))
    by_class = labels[0] if context.rules.version > 1 else None
    splits = hold_out(labelled, context.data.eval_fraction, notes, classes=by_class)
    info = dataclasses.replace(tokenizer.info(), pad_token_id=tokenizer.padding_id(), class_names=names)
    identity = digest([parts[0].entry.digest, [numbers[0][name] for name in met[0]]])
    return padded_data(context, parts, splits, tokenizer, notes=notes, info=info, digest=identity)


def _declared(context: SourceContext, files: Sequence[Path]) -> tuple[str, ...]:
    """The names of the class numbers. Files that are read as one must agree on them."""
    looked_at = files if context.rules.version > 3 else files[:1]
    found = {names: path for path in looked_at if (names := declared_classes(path, _COLUMNS, context, "label"))}
    if len(found) > 1:
        both = " and ".join(f"{path} has {class_labels.describe(names)}" for names, path in list(found.items())[:2])
        raise RefusedError(
            f"{both}, so a class number differs in meaning. Save them alike, or make each one of data.sources, which "
            "matches classes by name."
        )
    return next(iter(found), ())


def _read(context: SourceContext, files: Sequence[Path], stats: ReadStats) -> Iterator[tuple[str, str, str]]:
    for path in files:
        records = read_records(path, _COLUMNS, context, stats)
        first = list(itertools.islice(records, _RECORDS_LOOKED_AT))
        if context.rules.version > 1 and "text" not in context.data.columns:
            _refuse_second_text(first)
        for record in itertools.chain(first, records):
            text, label = record.text("text").strip(), class_labels.class_name(record.text("label"))
            if not text:
                stats.add("records dropped because they have no text", record.where)
            elif label.casefold() in _NO_LABEL:
                stats.add("records dropped because they have no label", record.where)
            elif re.fullmatch(r"[+-]?([0-9]*[.,][0-9]+|inf|Infinity)|#[A-Z/0]+[!?]", label):
                raise RefusedError(
                    f"{record.where}: the label {label} is not a class. Use names or whole numbers; for a regression, "
                    "give a dataset of your own in data.train."
                )
            else:
                yield record.where, text, label


def _refuse_second_text(records: Sequence[Record]) -> None:
    """The label may be about both texts, and half of a pair would train without a sign of trouble."""
    for name in dict.fromkeys(name for record in records for name in record.unused):
        cells = {cell: at for at in records if isinstance(cell := at.unused.get(name), str) and cell.strip()}
        is_prose = sum(map(_is_prose, cells)) > len(records) / 2  # a column of class names repeats itself
        if cells and (is_prose or _SECOND_TEXT.fullmatch(plain(name))):
            cell, record = next(iter(cells.items()))
            raise RefusedError(
                f"{record.where}: the column {name!r} holds a second text ({cell[:40]!r}), but data=labelled trains "
                "on one. If one is enough, name it, as in data.columns.text=NAME. To train on both, join them in one "
                "column, or give a dataset of your own in data.train."
            )


def _is_prose(cell: str) -> bool:
    """Unlike an id, a name, a date or an address."""
    words = cell.split()
    spelt = [word for word in words if re.fullmatch(r"\W*[^\W\d_]+(\W[^\W\d_]+)?\W*", word)]
    has_no_spaces = len(re.findall(r"[\u0e00-\u0e7f\u3040-\u30ff\u4e00-\u9fff]", cell)) >= 6  # Thai, Japanese, Chinese
    is_name = len(words) <= 4 and cell.istitle()
    return has_no_spaces or (len(spelt) >= 3 and len(spelt) > len(words) / 2 and not is_name)


def _tokenise(context: SourceContext, tokenizer: Tokenizer, files: Sequence[Path], writer: Writer) -> dict[str, Any]:
    met: dict[str, tuple[int, str, str]] = {}
    for group in in_groups(_read(context, files, writer.stats), lambda record: len(record[1])):
        for (where, text, label), ids in zip(group, tokenizer.encode([text for _, text, _ in group])):
            number, name, _ = met.setdefault(label.casefold(), (len(met), label, where))
            if name != label:
                writer.stats.add("labels merged with one that differs only in case", f"{where}, {label!r} as {name!r}")
            if number >= _MAX_CLASSES:
                raise RefusedError(f"{where}: more than {_MAX_CLASSES:,} classes. Is data.columns.label right?")
            ids, cut = fit(ids, tokenizer.prefix, tokenizer.suffix, context.max_tokens)
            if cut:
                writer.stats.add(f"records cut to {context.name_limit()}", where)
            write_row(writer, input_ids=ids)
            writer.append("classes", [number], "int32")
            writer.advance(len(text))
    return {"classes": {name: where for _, name, where in met.values()}}
