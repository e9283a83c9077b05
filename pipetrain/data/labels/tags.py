"""`model.task=token_classification`: a tag for each word."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pipetrain.data.class_labels import UNLABELLED, class_name
from pipetrain.data.context import SourceContext
from pipetrain.data.dataset import IGNORED
from pipetrain.data.io import conll
from pipetrain.data.io.cache import Writer
from pipetrain.data.io.columns import Columns
from pipetrain.data.io.read_stats import ReadStats
from pipetrain.data.io.records import Record, as_text, find_record_files
from pipetrain.data.labels.lists import as_list
from pipetrain.data.labels.task import NO_LABEL, Example, MetClasses, Numbered, Stored, Task
from pipetrain.data.labels.texts import LOOKED_AT
from pipetrain.data.splits import Splits
from pipetrain.data.token_rows import Rows, fit
from pipetrain.data.tokenizers.tokenizer import Tokenizer
from pipetrain.utils.errors import RefusedError
from pipetrain.utils.formatting import counted

_FEWEST_ROWS = 10  # of one word each that cannot be sentences


class Tags(Task):
    columns = Columns(
        forms=(("text", "label"),),
        aliases={
            "text": ("sentence", "word", "token"),
            "label": ("labels", "tags", "tag", "ner_tags", "ner_tag", "ner", "word_labels"),
            "sentence_id": ("sentence #", "sent_id", "sentence_idx"),
        },
        optional=("sentence_id",),
        together=({"text": "tokens"}, {"text": "words"}),  # which win over a `text` beside them
        predicted=("label",),
    )

    def find_files(self, stats: ReadStats) -> Splits:
        return find_record_files(self.context, self.columns, stats, conll.read_any, conll.is_readable)

    def records(self, context: SourceContext, path: Path, stats: ReadStats) -> Iterator[Record]:
        records = conll.read_any(path, self.columns, context, stats)
        first = list(itertools.islice(records, LOOKED_AT))
        records = itertools.chain(first, records)
        # Some words have a space in them, as 10 000 may.
        if sum(map(_is_one_word, first)) <= 0.9 * len(first):
            return records
        if "sentence_id" in first[0].values:
            return _sentences(records)
        if len(first) >= _FEWEST_ROWS and not context.keeps_all:
            raise RefusedError(
                f"{first[0].where}: each record has one word, and nothing says where a sentence ends. Name the column "
                "that does in data.columns.sentence_id, or save the file with tabs and blank lines, as CoNLL."
            )
        return records

    def inputs(self, record: Record) -> dict[str, Any]:
        if (words := as_list(record.values.get("text"), record.where, bare=False)) is None:
            words = record.text("text").split()
        return {"words": [as_text(word, f"{record.where}: a word").strip() for word in words]}

    def label(self, record: Record, stats: ReadStats) -> list[str | None] | None:
        count = len(self.inputs(record)["words"])
        if (tags := as_list(record.values.get("label"), record.where)) is None:
            cell = record.text("label").strip()
            by_comma = [tag.strip() for tag in cell.split(",")]
            has_commas = len(by_comma) == count and all(len(tag.split()) == 1 for tag in by_comma)
            tags = [] if cell.casefold() in NO_LABEL else by_comma if has_commas else cell.split()
        if tags and len(tags) != count:
            raise RefusedError(
                f"{record.where}: the record has {counted(count, 'word')} but {counted(len(tags), 'tag')}. Give each "
                "word one tag, and write the words as a list if one of them holds a space."
            )
        names = (class_name(as_text(tag, f"{record.where}: a tag")) for tag in tags)
        return [None if name.casefold() in NO_LABEL else name for name in names] or None

    def encode(self, tokenizer: Tokenizer, inputs: list[dict[str, Any]]) -> Iterator[tuple[dict[str, Any], bool]]:
        before, after = len(tokenizer.prefix), len(tokenizer.suffix)
        for whole, starts in tokenizer.encode_words([each["words"] for each in inputs]):
            ids, cut = fit(whole, tokenizer.prefix, tokenizer.suffix, self.context.max_tokens)
            kept = len(ids) - before - after
            positions = [None if start is None or start >= kept else before + start for start in starts]
            yield {"input_ids": ids, "positions": positions, "vanished": None in starts}, cut

    def write(self, example: Example, row: dict[str, Any], writer: Writer, met: MetClasses) -> None:
        labels, where = np.full(len(row["input_ids"]), IGNORED), example.where
        for position, tag in zip(row["positions"], example.label or itertools.repeat(None)):
            number = UNLABELLED if tag is None else met.number(tag, where)
            if position is not None:
                labels[position] = number
        if row["vanished"]:
            writer.stats.add("records with a word of which the tokenizer keeps nothing", where)
        if None in (example.label or ()):
            writer.stats.add("records in which a word has no tag", where)
        writer.append("tags", labels, "int32")

    def number(self, parts: Sequence[Rows], notes: list[str]) -> Numbered:
        names, numbers = self.classes(parts, notes)

        def stored(context: SourceContext, part: Rows, own: np.ndarray) -> Stored:
            table = np.append(own, UNLABELLED)
            table[table == UNLABELLED] = 0 if context.keeps_all else IGNORED

            def label(index: int) -> np.ndarray:
                found = part.entry.run("tags", "input_ids.ends", index)
                return np.where(found == IGNORED, IGNORED, table[np.maximum(found, UNLABELLED)])

            return Stored(label, range(len(part)))

        readers = (reader for reader, _ in self.context.readers(self.files.parts))
        return Numbered(list(map(stored, readers, parts, numbers)), numbers[0].tolist(), names)


def _is_one_word(record: Record) -> bool:
    value = record.values.get("text")
    return not isinstance(value, list) and len(str(value).split()) == 1 and not str(value).startswith(("['", '["'))


def _sentences(words: Iterator[Record]) -> Iterator[Record]:
    """A spreadsheet may give a sentence's id only beside its first word."""
    latest = ""

    def sentence_of(record: Record) -> str:
        nonlocal latest
        latest = record.text("sentence_id").strip() or latest
        return latest

    for _, run in itertools.groupby(words, sentence_of):
        rows = list(run)
        tags = [row.values.get("label") for row in rows]
        has_tags = any(row.text("label") for row in rows)
        yield Record(rows[0].where, {"text": [row.values["text"] for row in rows], "label": tags if has_tags else None})
