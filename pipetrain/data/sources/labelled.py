"""`data=labelled`: a text, a pair of texts or a sentence's words, with the labels that `model.task` asks for."""

import dataclasses
import functools
import itertools
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pipetrain.data.class_labels import describe
from pipetrain.data.context import SourceContext
from pipetrain.data.dataset import Batch, Data, Subset
from pipetrain.data.io.cache import Writer, digest
from pipetrain.data.io.columns import Columns
from pipetrain.data.io.read_stats import ReadStats
from pipetrain.data.labels.class_sets import ClassSets
from pipetrain.data.labels.classes import Classes
from pipetrain.data.labels.numbers import Numbers
from pipetrain.data.labels.tags import Tags
from pipetrain.data.labels.task import Example, MetClasses, Task
from pipetrain.data.labels.texts import takes_token_types
from pipetrain.data.splits import hold_out
from pipetrain.data.token_rows import Rows, padded_data, read_rows, write_row
from pipetrain.data.tokenizers.choice import choose_tokenizer
from pipetrain.data.tokenizers.tokenizer import Tokenizer, in_groups
from pipetrain.utils.errors import RefusedError
from pipetrain.utils.formatting import counted

TASKS = ("text_classification", "token_classification", "regression", "multi_label")
NEEDS_PATH = True
KEYS = ("split", "subset")
_BY_TASK: dict[str, type[Task]] = {"token_classification": Tags, "regression": Numbers, "multi_label": ClassSets}


@dataclass(frozen=True)
class _Labelled(Rows):
    label: Callable[[int], np.ndarray]
    has_types: bool

    def __getitem__(self, index: int) -> Batch:
        names = ("input_ids", "token_type_ids") if self.has_types else ("input_ids",)
        sample = {name: self.sequence(name, index, like="input_ids") for name in names}
        return sample | {"labels": torch.tensor(self.label(index))}


def columns(context: SourceContext) -> Columns:
    return _task(context, ReadStats()).columns


def load(context: SourceContext) -> Data:
    stats, notes = ReadStats(), list[str]()
    task = _task(context, stats)
    readers = context.readers(task.files.parts)
    texts = (_text(example) for reader, paths in readers for example in task.examples(reader, paths, ReadStats()))
    tokenizer = choose_tokenizer(context, task.files.all, texts, notes)
    settings = [tokenizer.fingerprint, type(task).__name__, task.label_columns, task.settings, context.stores_records]
    parts = read_rows(context, task.files, settings, functools.partial(_tokenise, task, tokenizer))
    are_pairs = _are_pairs(context, parts)
    found = stats.notes() + [note for part in parts for note in part.entry.metadata["notes"]]
    numbered = task.number(parts, found)
    names, targets = numbered.class_names, numbered.target_names or ()
    labels = f"in {describe(names)}" if names else f"with {counted(len(targets), 'number')} each"
    count = f"{sum(map(len, parts)):,} {'pairs' if are_pairs else 'records'}"
    notes += [f"{context.all_read}: {count} {labels} (tokenizer: {tokenizer.name})", *found]
    has_types = "token_type_ids" in parts[0].entry.arrays and takes_token_types(context)
    samples = [Subset(_Labelled(part.entry, at.label, has_types), at.kept) for part, at in zip(parts, numbered.parts)]
    if not len(samples[0]):
        raise RefusedError("\n".join([f"{context.source} has no record with a label.", *found]))
    splits = hold_out(samples, context.data.eval_fraction, notes, classes=numbered.parts[0].classes)
    info = dataclasses.replace(
        tokenizer.info(), pad_token_id=tokenizer.padding_id(), class_names=names, target_names=numbered.target_names
    )
    identity = digest([parts[0].entry.digest, numbered.identity])
    data = padded_data(context, parts, splits, tokenizer, notes=notes, info=info, digest=identity)
    if context.stores_records:
        data.eval_record = functools.partial(_record, data.eval or data.train)
    return data


def _task(context: SourceContext, stats: ReadStats) -> Task:
    """A user's own model has no task, and gets classes."""
    return _BY_TASK.get(context.model.task, Classes)(context, stats)


def _text(example: Example) -> str:
    return "".join(value if isinstance(value, str) else " ".join([*value, ""]) for value in example.inputs.values())


def _tokenise(
    task: Task, tokenizer: Tokenizer, context: SourceContext, files: Sequence[Path], writer: Writer
) -> dict[str, Any]:
    met, kinds = MetClasses(writer.stats), dict[int, str]()
    by_kind = itertools.groupby(task.examples(context, files, writer.stats), lambda example: len(example.inputs))
    for group in (group for _, run in by_kind for group in in_groups(run, lambda example: len(_text(example)))):
        kinds.setdefault(len(group[0].inputs), group[0].where)
        for example, (row, cut) in zip(group, task.encode(tokenizer, [example.inputs for example in group])):
            if cut:
                writer.stats.add(f"records cut to {context.name_limit()}", example.where)
            if not len(row["input_ids"]):  # a model needs a token to read
                row = {name: [tokenizer.padding_id()] if name == "input_ids" else at for name, at in row.items()}
            write_row(writer, input_ids=row["input_ids"])
            if "token_type_ids" in row:
                writer.append("token_type_ids", row["token_type_ids"], "int8")
            task.write(example, row, writer, met)
            if context.stores_records:
                record = example.inputs | ({"positions": row["positions"]} if "positions" in row else {})
                stop = writer.append("records", np.frombuffer(json.dumps(record).encode(), np.uint8), "uint8")
                writer.append("records.stops", [stop], "int64")
            writer.advance(len(_text(example)))
    return {"classes": met.places(), "texts": list(kinds.items())}


def _are_pairs(context: SourceContext, parts: Sequence[Rows]) -> bool:
    own = [kind for part in parts for kind in part.entry.metadata["texts"]]
    kinds = dict(kind for source in context.pooled("texts", own) for kind in source)
    if len(kinds) > 1:
        raise RefusedError(f"{kinds[2]} has a pair of texts, but {kinds[1]} has one text. Give all the same columns.")
    return 2 in kinds


def _record(samples: Any, index: int) -> dict[str, Any]:
    if isinstance(samples, Subset):
        return _record(samples.dataset, int(samples.indices[index]))
    return json.loads(samples.entry.run("records", "records.stops", index).tobytes())
