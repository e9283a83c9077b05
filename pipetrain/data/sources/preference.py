"""`data=preference`: a prompt with a chosen and a rejected answer, each formatted as `data=instruct` formats it."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pipetrain.data.chat.choice import choose_samples
from pipetrain.data.chat.pairs import SIDES, read_pair
from pipetrain.data.chat.parsing import EXTRAS, Chat
from pipetrain.data.chat.samples import ChatSamples, Sample
from pipetrain.data.context import SourceContext
from pipetrain.data.dataset import Batch, Data
from pipetrain.data.io.cache import Writer
from pipetrain.data.io.columns import Columns
from pipetrain.data.io.read_stats import ReadStats
from pipetrain.data.io.record_template import with_template
from pipetrain.data.io.records import find_record_files, read_records
from pipetrain.data.splits import hold_out
from pipetrain.data.token_rows import Rows, padded_data, read_rows, write_row
from pipetrain.data.tokenizers.tokenizer import in_groups
from pipetrain.utils.errors import RefusedError

TASKS = ("causal_lm", "seq2seq")
NEEDS_PATH = True
KEYS = ("template", "chat_template", "split", "subset")
_COLUMNS = Columns(
    forms=(SIDES,),
    optional=("prompt", "messages", *EXTRAS),
    aliases={
        "chosen": ("chosen_response", "response_chosen"),
        "rejected": ("rejected_response", "response_rejected"),
        "prompt": ("instruction", "question", "input"),
        "messages": ("conversations", "conversation"),
        **EXTRAS,
    },
)
_KEYS, _PREFIXES = ("input_ids", "labels"), ("", "rejected_")


@dataclass(frozen=True)
class _Pairs(Rows):
    is_packed: bool

    def __getitem__(self, index: int) -> Batch:
        return {prefix + key: self.sequence(prefix + key, index) for prefix in _PREFIXES for key in _KEYS}

    def lengths(self) -> np.ndarray:
        """Both sides are padded to the longer one, unless they are laid end to end."""
        sides = super().lengths().reshape(len(_PREFIXES), len(_KEYS), -1)
        return sides.sum(0) if self.is_packed else sides.max(0)


@dataclass(frozen=True)
class CollatePairs:
    """The rows of all chosen sides, then those of all rejected sides in the same order."""

    collate: Callable[[list[Batch]], Batch]

    def __call__(self, pairs: Sequence[Batch]) -> Batch:
        return self.collate([{key: pair[prefix + key] for key in _KEYS} for prefix in _PREFIXES for pair in pairs])


def load(context: SourceContext) -> Data:
    stats, notes = ReadStats(), list[str]()
    files = find_record_files(context, with_template(_COLUMNS, context.data), stats)
    texts = (chat.text() for pair in _read(context, files.all, ReadStats()) for chat in pair)
    samples = choose_samples(context, files.all, texts, notes)
    tokenizer = samples.tokenizer
    rows = read_rows(context, files, samples.fingerprint, functools.partial(_tokenise, samples))
    parts: list[Rows] = [_Pairs(part.entry, context.data.packing) for part in rows]
    notes += [f"{context.all_read}: {sum(map(len, parts)):,} pairs (tokenizer: {tokenizer.name}, {samples.style})"]
    notes += stats.notes() + [note for part in parts for note in part.entry.metadata["notes"]]
    splits = hold_out(parts, context.data.eval_fraction, notes)
    data = padded_data(context, parts, splits, tokenizer, notes=notes, info=samples.info(), digest=rows[0].entry.digest)
    return dataclasses.replace(data, collate=CollatePairs(data.collate))


def _read(context: SourceContext, files: Sequence[Path], stats: ReadStats) -> Iterator[tuple[Chat, Chat]]:
    columns = with_template(_COLUMNS, context.data)
    for path in files:
        for record in read_records(path, columns, context, stats):
            if pair := read_pair(record, stats):
                yield pair


def _tokenise(samples: ChatSamples, context: SourceContext, files: Sequence[Path], writer: Writer) -> None:
    stats = writer.stats
    for group in in_groups(_read(context, files, stats), lambda pair: sum(map(Chat.characters, pair))):
        chosen, rejected = zip(*group)
        for whole in zip(_encode(samples, chosen, stats), _encode(samples, rejected, ReadStats())):
            where = whole[0].where
            first, second = (samples.cut(side, context.max_tokens) for side in whole)
            if _are_alike(*whole):
                stats.add("pairs dropped because both sides are the same", where)
            elif first is None or second is None:
                stats.add(f"pairs dropped because the prompt alone fills {context.name_limit()}", where)
            elif _are_alike(first, second):
                stats.add(f"pairs dropped because their sides differ only beyond {context.name_limit()}", where)
            else:
                if first is not whole[0] or second is not whole[1]:
                    stats.add(f"pairs cut to {context.name_limit()}", where)
                write_row(writer, input_ids=first.ids, labels=first.labels)
                write_row(writer, rejected_input_ids=second.ids, rejected_labels=second.labels)
        writer.advance(sum(map(Chat.characters, chosen + rejected)))


def _encode(samples: ChatSamples, chats: Sequence[Chat], stats: ReadStats) -> list[Sample]:
    """One sample for each chat."""
    encoded = list(samples.encode(chats, stats))
    for sample, following in itertools.pairwise(encoded):
        if sample.where == following.where:
            raise RefusedError(
                f"{sample.where}: a side has several answers, which do not make one sequence for seq2seq or for a chat "
                "template that cuts reasoning. Give each side one answer."
            )
    return encoded


def _are_alike(first: Sample, second: Sample) -> bool:
    return np.array_equal(first.ids, second.ids) and np.array_equal(first.labels, second.labels)
