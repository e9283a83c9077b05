"""`data=instruct`: prompts with responses, or chats. Only the answers count in the loss."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pipetrain.config.schema import Config
from pipetrain.data.cache import Writer, cached
from pipetrain.data.chat_samples import ChatSamples, Sample
from pipetrain.data.collate import Pad
from pipetrain.data.columns import Columns
from pipetrain.data.conversations import MEDIA, Chat, read_chat
from pipetrain.data.dataset import IGNORED, Data, Extent, split
from pipetrain.data.files import describe
from pipetrain.data.preparing import Rows, RowWriter, find_alphabet, fit, in_groups, reading_settings
from pipetrain.data.progress import progress
from pipetrain.data.records import find_record_files, read_records
from pipetrain.data.tally import Tally
from pipetrain.data.tokenizer import Tokenizer, choose_tokenizer

_EXTRAS: dict[str, tuple[str, ...]] = {
    "history": (),
    "tools": ("functions",),
    "documents": (),
    "chat_template_kwargs": (),
    "label": ("kto_tag",),
    "weight": (),
    "train": ("training",),
    "masked": (),
    **MEDIA,
}
_COLUMNS = Columns(
    forms=(("messages",), ("prompt", "response")),
    optional=("context", "system", *_EXTRAS),
    pairs=(("source", "target"),),
    aliases={
        "messages": ("conversations", "conversation"),
        "prompt": ("instruction", "question", "input", "source"),
        "response": ("completion", "output", "answer", "target"),
        "context": ("input",),
        "system": ("system_prompt",),
        **_EXTRAS,
    },
)


def load(config: Config) -> Data:
    tally, notes = Tally(), list[str]()
    files = find_record_files(config.data, _COLUMNS, tally)
    texts = (turn.get("content", "") + "\n" for chat in _read(config, files, Tally()) for turn in chat.turns)
    tokenizer = choose_tokenizer(config, lambda: find_alphabet(config.data, files, texts), notes)
    settings = [reading_settings(config.data), config.model.task, config.data.seq_len, tokenizer.fingerprint]
    samples = ChatSamples(tokenizer, pairs=config.model.task == "seq2seq")
    entry = cached(files, settings, functools.partial(_tokenise, config, files, samples))
    source, rows = describe(config.data), Rows(entry)
    notes += [f"{source}: {len(rows):,} records (tokenizer: {tokenizer.name}, {samples.style})"]
    notes += tally.notes() + entry.facts["notes"]
    return Data(
        *split(rows, config.data.eval_fraction, notes),
        collate=Pad(tokenizer.padding_id(), config.data.seq_len),
        notes=notes,
        facts=samples.facts(),
        extent=Extent(source, max(entry.facts["max_id"], tokenizer.padding_id()), config.data.seq_len),
        save=tokenizer.save,
        thread_safe=True,
    )


def _read(config: Config, files: Sequence[Path], tally: Tally) -> Iterator[Chat]:
    for path in files:
        for record in read_records(path, _COLUMNS, config.data, tally):
            if chat := read_chat(record, tally):
                yield chat


def _tokenise(config: Config, files: Sequence[Path], samples: ChatSamples, writer: Writer) -> dict[str, Any]:
    tally, rows, seq_len = Tally(), RowWriter(writer), config.data.seq_len
    with progress("Tokenising", files) as advance:
        for group in in_groups(_read(config, files, tally), Chat.characters):
            for sample in samples.encode(group, tally):
                ids, labels, cut = (
                    _cut_pair(sample, samples.tokenizer, seq_len) if samples.pairs else _cut(sample, seq_len)
                )
                if (labels[0 if samples.pairs else 1 :] == IGNORED).all():
                    tally.add(f"records dropped because the prompt alone fills data.seq_len={seq_len}", sample.where)
                    continue
                if cut:
                    tally.add(f"records truncated to data.seq_len={seq_len}", sample.where)
                rows.add(input_ids=ids, labels=labels)
            advance(sum(map(Chat.characters, group)))
    return rows.finish(describe(config.data), tally)


def _cut(sample: Sample, seq_len: int) -> tuple[np.ndarray, np.ndarray, bool]:
    return sample.ids[:seq_len], sample.labels[:seq_len], len(sample.ids) > seq_len


def _cut_pair(sample: Sample, tokenizer: Tokenizer, seq_len: int) -> tuple[np.ndarray, np.ndarray, bool]:
    def refit(ids: np.ndarray, prefix: Sequence[int], suffix: Sequence[int]) -> tuple[np.ndarray, bool]:
        return fit(ids[len(prefix) : len(ids) - len(suffix)], prefix, suffix, seq_len)

    ids, prompt_cut = refit(sample.ids, tokenizer.prefix, tokenizer.suffix)
    labels, answer_cut = refit(sample.labels, tokenizer.target_prefix, tokenizer.target_suffix or tokenizer.ending())
    return ids, labels, prompt_cut or answer_cut
