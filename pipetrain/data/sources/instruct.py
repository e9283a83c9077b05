"""`data=instruct`: prompts with responses, or chats. Only the answers count in the loss."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

from pipetrain.data.chat.parsing import EXTRAS, Chat, read_chat
from pipetrain.data.chat.samples import ChatSamples
from pipetrain.data.context import SourceContext
from pipetrain.data.dataset import Data
from pipetrain.data.io.cache import Writer
from pipetrain.data.io.columns import Columns
from pipetrain.data.io.read_stats import ReadStats
from pipetrain.data.io.records import find_record_files, read_records
from pipetrain.data.legacy import version_1_chats
from pipetrain.data.splits import hold_out
from pipetrain.data.token_rows import padded_data, read_rows, write_row
from pipetrain.data.tokenizers.choice import choose_tokenizer
from pipetrain.data.tokenizers.tokenizer import in_groups

TASKS = ("causal_lm", "seq2seq")
NEEDS_PATH = True
_COLUMNS = Columns(
    forms=(("messages",), ("prompt", "response")),
    optional=("response", "label", *EXTRAS),
    pairs=(("source", "target"),),
    aliases={
        "messages": ("conversations", "conversation"),
        "prompt": ("instruction", "question", "input", "source"),
        "response": ("completion", "output", "answer", "target"),
        "label": ("kto_tag",),
        **EXTRAS,
    },
)


def load(context: SourceContext) -> Data:
    stats, notes, is_old = ReadStats(), list[str](), context.rules.version == 1
    files = find_record_files(context, version_1_chats.COLUMNS if is_old else _COLUMNS, stats)
    texts = (version_1_chats.texts if is_old else _texts)(context, files.all)
    tokenizer = choose_tokenizer(context, files.all, texts, notes)
    samples = ChatSamples(tokenizer, pairs=context.model.task == "seq2seq", day=context.rules.day)
    tokenise = functools.partial(version_1_chats.tokenise if is_old else _tokenise, context, samples)
    parts = read_rows(context, files, samples.fingerprint, tokenise)
    notes += [f"{context.source}: {sum(map(len, parts)):,} samples (tokenizer: {tokenizer.name}, {samples.style})"]
    notes += stats.notes() + [note for part in parts for note in part.entry.metadata["notes"]]
    train = parts[0].entry
    splits = hold_out(parts, context.data.eval_fraction, notes, records=train.arrays.get("records"))
    return padded_data(context, parts, splits, tokenizer, notes=notes, info=samples.info(), digest=train.digest)


def _texts(context: SourceContext, files: Sequence[Path]) -> Iterator[str]:
    return map(Chat.text, _read(context, files, ReadStats()))


def _read(context: SourceContext, files: Sequence[Path], stats: ReadStats) -> Iterator[Chat]:
    for path in files:
        for record in read_records(path, _COLUMNS, context, stats):
            if chat := read_chat(record, stats):
                yield chat


def _tokenise(context: SourceContext, samples: ChatSamples, files: Sequence[Path], writer: Writer) -> None:
    stats, record, last = writer.stats, -1, None
    for group in in_groups(_read(context, files, stats), Chat.characters):
        for whole in samples.encode(group, stats):
            where = whole.where
            if (sample := samples.cut(whole, context.max_tokens)) is None:
                stats.add(f"records dropped because the prompt alone fills {context.name_limit()}", where)
                continue
            if sample is not whole:
                stats.add(f"records cut to {context.name_limit()}", where)
            record, last = record + (where != last), where
            write_row(writer, input_ids=sample.ids, labels=sample.labels)
            writer.append("records", [record], "int64")
        writer.advance(sum(map(Chat.characters, group)))
