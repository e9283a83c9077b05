"""`model.task=text_classification`: one class for each text."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pipetrain.data.class_labels import UNLABELLED, class_name
from pipetrain.data.io.cache import Writer
from pipetrain.data.io.read_stats import ReadStats
from pipetrain.data.io.records import Record
from pipetrain.data.labels.task import NO_LABEL, NOT_A_CLASS, Example, MetClasses, Numbered, Stored, Task
from pipetrain.data.labels.texts import text_columns
from pipetrain.data.token_rows import Rows
from pipetrain.utils.errors import RefusedError


class Classes(Task):
    columns = text_columns("labels", "class", "category", "sentiment", "target")

    def label(self, record: Record, stats: ReadStats) -> str | None:
        if isinstance(value := record.values.get("label"), list):
            raise RefusedError(
                f"{record.where}: the label is a list ({str(value)[:60]}), but must be one class. For several, set "
                "model.task=multi_label."
            )
        if NOT_A_CLASS.fullmatch(label := class_name(record.text("label"))):
            raise RefusedError(
                f"{record.where}: the label {label} is not a class. Use names or whole numbers, or set "
                "model.task=regression."
            )
        return None if label.casefold() in NO_LABEL else label

    def write(self, example: Example, row: dict[str, Any], writer: Writer, met: MetClasses) -> None:
        number = UNLABELLED if example.label is None else met.number(example.label, example.where)
        writer.append("classes", [number], "int32")

    def number(self, parts: Sequence[Rows], notes: list[str]) -> Numbered:
        names, numbers = self.classes(parts, notes)
        stored = []
        for (context, _), part, own in zip(self.context.readers(self.files.parts), parts, numbers):
            labels = np.append(own, UNLABELLED)[part.entry.arrays.get("classes", [])]
            labels = np.maximum(labels, 0) if context.keeps_all else labels
            if count := int((labels == UNLABELLED).sum()):
                mark, where = list(part.entry.metadata["classes"].items())[int(own.argmin())]
                notes.append(f"Records dropped because the label {mark} means none: {count:,} (first: {where})")
            kept = np.flatnonzero(labels != UNLABELLED)
            stored.append(Stored(labels.__getitem__, kept, labels[kept] if context.rules.version > 1 else None))
        return Numbered(stored, numbers[0].tolist(), names)
