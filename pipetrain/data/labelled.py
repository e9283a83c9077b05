"""`data=labelled`: a text and its class."""

import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pipetrain.config.schema import Config, DataConfig
from pipetrain.data.cache import Writer, cached
from pipetrain.data.classes import class_name, describe_classes, model_settings, order_classes
from pipetrain.data.collate import Pad
from pipetrain.data.columns import Columns
from pipetrain.data.dataset import Batch, Data, Extent, split
from pipetrain.data.facts import DataFacts
from pipetrain.data.files import describe
from pipetrain.data.preparing import Rows, RowWriter, find_alphabet, fit, in_groups, reading_settings
from pipetrain.data.progress import progress
from pipetrain.data.records import find_record_files, read_records
from pipetrain.data.tally import Tally
from pipetrain.data.tokenizer import Tokenizer, choose_tokenizer
from pipetrain.errors import RefusedError

_COLUMNS = Columns(
    forms=(("text", "label"),),
    aliases={
        "text": ("sentence", "review", "content"),
        "label": ("labels", "class", "category", "sentiment", "target"),
    },
)
_NO_LABEL = {"", "nan", "null", "n/a", "#n/a"}  # how tools write a missing value; "none" and "NA" can be classes
_MAX_CLASSES = 100_000


@dataclass(frozen=True)
class _Labelled:
    rows: Rows
    numbers: list[int]  # the cache numbers the classes as it meets them

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Batch:
        label = self.numbers[self.rows.entry.arrays["classes"][index]]
        return {"input_ids": self.rows.sequence("input_ids", index), "labels": torch.tensor(label)}


def load(config: Config) -> Data:
    tally, notes = Tally(), list[str]()
    files = find_record_files(config.data, _COLUMNS, tally)
    texts = (text for _, text, _ in _read(config.data, files, Tally()))
    tokenizer = choose_tokenizer(config, lambda: find_alphabet(config.data, files, texts), notes)
    settings = [reading_settings(config.data), config.data.seq_len, tokenizer.fingerprint]
    entry = cached(files, settings, functools.partial(_tokenise, config.data, files, tokenizer))

    source, met = describe(config.data), entry.facts["classes"]
    names = order_classes(met, model_settings(config), source)
    numbers = {name: number for number, name in enumerate(names)}
    dataset = _Labelled(Rows(entry), [numbers[name] for name in met])
    notes += [f"{source}: {len(dataset):,} records in {describe_classes(names)} (tokenizer: {tokenizer.name})"]
    notes += tally.notes() + entry.facts["notes"]
    train, evaluation = split(dataset, config.data.eval_fraction, notes)
    classes = entry.arrays["classes"]
    if evaluation and np.count_nonzero(classes[1:] != classes[:-1]) < len(names) < len(classes):
        notes.append("The records are sorted by label, so those held out from the end are no fair test: shuffle them")
    return Data(
        train,
        evaluation,
        collate=Pad(tokenizer.padding_id(), config.data.seq_len),
        notes=notes,
        facts=DataFacts(tokenizer.vocab_size, tokenizer.padding_id(), names),
        extent=Extent(source, max(entry.facts["max_id"], tokenizer.padding_id()), config.data.seq_len),
        save=tokenizer.save,
        thread_safe=True,
    )


def _read(config: DataConfig, files: Sequence[Path], tally: Tally) -> Iterator[tuple[str, str, str]]:
    for path in files:
        for record in read_records(path, _COLUMNS, config, tally):
            text, label = record.text("text").strip(), class_name(record.text("label"))
            if not text:
                tally.add("records dropped because they have no text", record.where)
            elif label.casefold() in _NO_LABEL:
                tally.add("records dropped because they have no label", record.where)
            elif re.fullmatch(r"[+-]?([0-9]*[.,][0-9]+|inf|Infinity)|#[A-Z/0]+[!?]", label):
                raise RefusedError(
                    f"{record.where}: the label {label} is not a class. Use names or whole numbers; for a regression, "
                    "give a dataset of your own in data.train."
                )
            else:
                yield record.where, text, label


def _tokenise(config: DataConfig, files: Sequence[Path], tokenizer: Tokenizer, writer: Writer) -> dict[str, Any]:
    tally, rows = Tally(), RowWriter(writer)
    classes: dict[str, tuple[int, str]] = {}
    with progress("Tokenising", files) as advance:
        for group in in_groups(_read(config, files, tally), lambda record: len(record[1])):
            for (where, text, label), ids in zip(group, tokenizer.encode([text for _, text, _ in group])):
                number, name = classes.setdefault(label.casefold(), (len(classes), label))
                if name != label:
                    tally.add("labels merged with one that differs only in case", f"{where}, {label!r} as {name!r}")
                if number >= _MAX_CLASSES:
                    raise RefusedError(f"{where}: more than {_MAX_CLASSES:,} classes. Is data.columns.label right?")
                ids, cut = fit(ids, tokenizer.prefix, tokenizer.suffix, config.seq_len)
                if cut:
                    tally.add(f"records truncated to data.seq_len={config.seq_len}", where)
                rows.add(input_ids=ids)
                writer.append("classes", [number], "int32")
                advance(len(text))
    return {**rows.finish(describe(config), tally), "classes": [name for _, name in classes.values()]}
