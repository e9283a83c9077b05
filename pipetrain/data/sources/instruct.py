"""`data=instruct`: prompts with responses, chats, or records that are formatted already. Only the answers count."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pipetrain.data.chat.choice import choose_samples
from pipetrain.data.chat.parsing import EXTRAS, MEDIA, Chat, is_wanted, read_chat
from pipetrain.data.chat.ready_made import BESIDE_IDS, Segments, encode_segments, read_ids, read_segments
from pipetrain.data.chat.samples import ChatSamples, Sample
from pipetrain.data.context import SourceContext
from pipetrain.data.dataset import Data
from pipetrain.data.info import DataInfo
from pipetrain.data.io.cache import Writer
from pipetrain.data.io.columns import Columns
from pipetrain.data.io.read_stats import ReadStats
from pipetrain.data.io.record_template import with_template
from pipetrain.data.io.records import Record, find_record_files, read_records
from pipetrain.data.legacy import version_1_chats
from pipetrain.data.splits import hold_out
from pipetrain.data.token_rows import padded_data, read_rows, write_row
from pipetrain.data.tokenizers.tokenizer import Pretrained, in_groups
from pipetrain.utils.errors import RefusedError

TASKS = ("causal_lm", "seq2seq")
NEEDS_PATH = True
KEYS = ("template", "chat_template", "train_on_prompts", "split", "subset")
_OF_ANY_RECORD = ("label", "weight", "train", "masked", *MEDIA)
_COLUMNS = Columns(
    forms=(("messages",), ("prompt", "response"), ("segments",), ("input_ids",)),
    optional=("response", "label", *EXTRAS),
    beside={"segments": _OF_ANY_RECORD, "input_ids": (*BESIDE_IDS, *_OF_ANY_RECORD)},
    pairs=(("source", "target"),),
    aliases={
        "messages": ("conversations", "conversation"),
        "prompt": ("instruction", "question", "input", "source"),
        "response": ("completion", "output", "answer", "target"),
        "label": ("kto_tag",),
        **EXTRAS,
        "segments": (),
        "input_ids": (),
        **BESIDE_IDS,
    },
)
_Item = Chat | Segments | Record  # the last has token ids


def load(context: SourceContext) -> Data:
    stats, notes, is_old = ReadStats(), list[str](), context.rules.version == 1
    if is_old and (context.data.template or context.data.chat_template or context.data.train_on_prompts):
        raise RefusedError(
            "This run keeps the samples that an earlier release made for it, so it cannot take data.template, "
            "data.chat_template or data.train_on_prompts. Begin a new run, with train.init_from."
        )
    files = find_record_files(context, version_1_chats.COLUMNS if is_old else _columns(context), stats)
    texts = version_1_chats.texts(context, files.all) if is_old else map(_text, _read(context, files.all, ReadStats()))
    samples = choose_samples(context, files.all, texts, notes)
    tokenise = functools.partial(version_1_chats.tokenise if is_old else _tokenise, samples)
    parts = read_rows(context, files, samples.fingerprint, tokenise)
    tokenizer, train, found = samples.tokenizer, parts[0].entry, [part.entry.metadata for part in parts]
    count, max_id = sum(map(len, parts)), max(one["max_id"] for one in found)
    # Ids were not made with the bytes that a model without a tokenizer gets.
    has_tokenizer = isinstance(tokenizer, Pretrained) or not all(one.get("only_ids") for one in found)
    if has_tokenizer:
        style = "ready-made ids" if train.metadata.get("only_ids") else samples.style
        notes += [f"{context.all_read}: {count:,} samples (tokenizer: {tokenizer.name}, {style})"]
    else:
        notes = [f"{context.all_read}: {count:,} samples (ready-made ids)"]
    notes += stats.notes() + [note for one in found for note in one["notes"]]
    splits = hold_out(parts, context.data.eval_fraction, notes, records=train.arrays.get("records"))
    data = padded_data(context, parts, splits, tokenizer, notes=notes, info=samples.info(), digest=train.digest)
    return data if has_tokenizer else dataclasses.replace(data, info=DataInfo(max_id + 1), save=None)


def _columns(context: SourceContext) -> Columns:
    return with_template(_COLUMNS, context.data)


def _read(context: SourceContext, files: Sequence[Path], stats: ReadStats) -> Iterator[_Item]:
    columns = _columns(context)
    for path in files:
        for record in read_records(path, columns, context, stats):
            if not record.values.keys() & columns.beside.keys():
                if chat := read_chat(record, stats):
                    yield chat
            elif is_wanted(record, stats):
                yield read_segments(record) if "segments" in record.values else record


def _text(item: _Item) -> str:
    return item.text() if isinstance(item, Chat) else "".join(item.texts) if isinstance(item, Segments) else ""


def _size(item: _Item) -> int:
    """About as many bytes as it takes in its file."""
    if isinstance(item, Record):
        return sum(4 * len(value) for value in item.values.values() if isinstance(value, list))
    return item.characters() if isinstance(item, Chat) else len(_text(item))


def _encode(items: Sequence[Any], samples: ChatSamples, stats: ReadStats) -> Iterator[Sample]:
    for kind, run in itertools.groupby(items, type):
        if kind is Chat:
            yield from samples.encode(list(run), stats)
            continue
        for item in run:
            sample = encode_segments(item, samples) if kind is Segments else read_ids(item, samples, stats)
            if samples.teaches(sample):
                yield sample
            else:
                stats.add("records dropped because none of their tokens counts", sample.where)


def _tokenise(samples: ChatSamples, context: SourceContext, files: Sequence[Path], writer: Writer) -> dict[str, Any]:
    stats, record, last, only_ids = writer.stats, -1, None, True
    for group in in_groups(_read(context, files, stats), _size):
        only_ids &= all(isinstance(item, Record) for item in group)
        for whole in _encode(group, samples, stats):
            where = whole.where
            if (sample := samples.cut(whole, context.max_tokens)) is None:
                stats.add(f"records dropped because the prompt alone fills {context.name_limit()}", where)
                continue
            if sample is not whole:
                stats.add(f"records cut to {context.name_limit()}", where)
            if where == last and context.keeps_all:
                raise RefusedError(
                    f"{where}: the record makes a sample of each answer, but `pipetrain predict` writes a line for "
                    "each record. Give each record one answer."
                )
            record, last = record + (where != last), where
            write_row(writer, input_ids=sample.ids, labels=sample.labels)
            writer.append("records", [record], "int64")
        writer.advance(sum(map(_size, group)))
    return {"only_ids": only_ids}
