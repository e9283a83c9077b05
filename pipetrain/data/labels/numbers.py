"""`model.task=regression`: one number for each text, or several."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pipetrain.data.class_labels import are_named, trained_classes
from pipetrain.data.context import SourceContext
from pipetrain.data.io.cache import Writer
from pipetrain.data.io.read_stats import ReadStats
from pipetrain.data.io.records import Record, as_text
from pipetrain.data.labels.lists import as_list
from pipetrain.data.labels.task import NO_LABEL, Example, MetClasses, Numbered, Stored, Task
from pipetrain.data.labels.texts import text_columns
from pipetrain.data.model_name import classes_in
from pipetrain.data.token_rows import Rows
from pipetrain.utils.errors import RefusedError
from pipetrain.utils.formatting import counted

_NUMBER = re.compile(r"[+-]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][+-]?[0-9]+)?")
_MAY_BE_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2},[0-9]{3}")
_TOTAL = re.compile(r"(grand )?(totals?|totale|sum|summe|suma|somme|gesamt|average|avg|mean)[.:]?", re.IGNORECASE)
_LARGEST = 1e18  # whose square fp32 still holds


class Numbers(Task):
    columns = text_columns("labels", "score", "scores", "target", "targets", "rating", "value", "similarity")
    takes_several_columns = True

    def records(self, context: SourceContext, path: Path, stats: ReadStats) -> Iterator[Record]:
        """Only the whole file tells whether 1,234 is near one or above a thousand."""
        marks: dict[str, str] = {}
        records = super().records(context, path, stats)
        for record in records if context.keeps_all else self._without_totals(records, stats):
            for cell in self._cells(record):
                if _NUMBER.fullmatch(cell) and (mark := re.search("[.,]", cell)):
                    kind = "open" if _MAY_BE_THOUSANDS.fullmatch(cell) else mark[0]
                    marks.setdefault(kind, f"{record.where} has {cell}")
            yield record
        comma = marks.get(",") or marks.get("open")
        if comma and ("." in marks or "," not in marks):
            other = f", and {marks['.']}" if "." in marks else ""
            raise RefusedError(
                f"{comma}{other}, so the comma may mark decimals or thousands. Write the numbers with a decimal "
                "point and no other separator."
            )
        if comma:
            stats.add("files whose numbers have a decimal comma", marks[","])

    def _without_totals(self, records: Iterator[Record], stats: ReadStats) -> Iterator[Record]:
        """A spreadsheet's row of sums or means. Its numbers must agree, as "total" may be a text to rate."""
        sums: Any = Counter()
        counts = Counter[int]()
        for record in records:
            cells = {
                at: cell.replace(",", ".") for at, cell in enumerate(self._cells(record)) if _NUMBER.fullmatch(cell)
            }
            is_named = cells and _TOTAL.fullmatch(record.text("text").strip())
            if is_named and all(_sums_up(cell, sums[at], counts[at]) for at, cell in cells.items()):
                stats.add("rows dropped because they sum up the rows above", record.where)
                continue
            sums.update({at: float(cell) for at, cell in cells.items()})
            counts.update(cells.keys())
            yield record

    def _cells(self, record: Record) -> list[str]:
        value = record.values.get("label")
        values = [record.values.get(name) for name in self.label_columns] or as_list(value, record.where) or [value]
        cells = (as_text(None if value == [] else value, f"{record.where}: the label") for value in values)
        return [unicodedata.normalize("NFKC", cell).strip().replace("\N{MINUS SIGN}", "-") for cell in cells]

    def label(self, record: Record, stats: ReadStats) -> list[float] | None:
        numbers = []
        for cell in self._cells(record):
            if cell.casefold() in (*NO_LABEL, "na", "none", "[]"):
                return None
            numbers.append(float(cell.replace(",", ".")) if _NUMBER.fullmatch(cell) else math.inf)
            if abs(numbers[-1]) > _LARGEST:
                raise RefusedError(
                    f"{record.where}: the label {cell[:40]!r} is not a number below {_LARGEST:g}. Write it without a "
                    "unit or a thousands separator. For classes, set model.task=text_classification."
                )
        return numbers

    def write(self, example: Example, row: dict[str, Any], writer: Writer, met: MetClasses) -> None:
        if example.label:
            met.number(str(len(example.label)), example.where)  # for `number` to compare the counts
        writer.append("numbers.stops", [writer.append("numbers", example.label or [], "float32")], "int64")

    def number(self, parts: Sequence[Rows], notes: list[str]) -> Numbered:
        context, known = self.context, _trained_targets(self.context)
        own = [place for part in parts for place in part.entry.metadata["classes"].items()]
        counts = {int(count): where for source in context.pooled("counts", own) for count, where in source}
        if len(counts) > 1:
            each = (f"{where} has {counted(count, 'number')}" for count, where in list(counts.items())[:2])
            raise RefusedError(f"{', but '.join(each)}. Every label must have as many.")
        count = next(iter(counts), len(self.label_columns) or len(known) or 1)
        if known and len(known) != count:
            raise RefusedError(f"{context.source} has {counted(count, 'number')} to a record, the model {len(known)}.")
        names = self.label_columns or known
        if names != known and sorted(names) == sorted(known):
            raise RefusedError(f"data.columns.label: the model predicts them in the order {list(known)}. List them so.")

        def stored(part: Rows) -> Stored:
            def label(index: int) -> np.ndarray:
                found = part.entry.run("numbers", "numbers.stops", index)
                return (found if len(found) else np.zeros(count, np.float32)).reshape(() if count == 1 else count)

            return Stored(label, range(len(part)))

        usual = ("score",) if count == 1 else tuple(f"score_{number}" for number in range(count))
        return Numbered(list(map(stored, parts)), count, target_names=names or usual)


def _sums_up(cell: str, total: float, count: int) -> bool:
    """Each of the `count` numbers may have been rounded as `cell` is."""
    if count < 2:
        return False
    rounding = 0.5 * 10 ** -len(cell.partition(".")[2])
    is_sum = math.isclose(float(cell), total, rel_tol=1e-3, abs_tol=rounding * math.sqrt(count) * ("." in cell))
    return is_sum or math.isclose(float(cell), total / count, rel_tol=1e-6, abs_tol=rounding * ("." in cell))


def _trained_targets(context: SourceContext) -> tuple[str, ...]:
    """For `eval` and `predict`. The classes of a classifier that a regression began from say nothing of it."""
    known, settings = trained_classes(context), context.model_settings()
    is_given = context.class_names or context.model.config.keys() & {"num_labels", "id2label"}
    is_the_bases = known == classes_in(settings) or not are_named(known)
    return known if is_given or settings.get("problem_type") == "regression" or not is_the_bases else ()
