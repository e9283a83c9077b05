"""`data=instruct`: prompts with responses, or chats. Only the answers count in the loss."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pipetrain.config.schema import Config
from pipetrain.data import conversations
from pipetrain.data.cache import Writer, cached
from pipetrain.data.collate import Pad
from pipetrain.data.columns import Columns
from pipetrain.data.dataset import IGNORED, Data, Extent, split
from pipetrain.data.files import describe
from pipetrain.data.preparing import Rows, RowWriter, find_alphabet, fit, in_groups, reading_settings
from pipetrain.data.progress import progress
from pipetrain.data.records import find_record_files, read_records
from pipetrain.data.tally import Tally
from pipetrain.data.tokenizer import Tokenizer, choose_tokenizer

_COLUMNS = Columns(
    forms=(("messages",), ("prompt", "response")),
    optional=("context", "system"),
    aliases={
        "messages": ("conversations", "conversation"),
        "prompt": ("instruction", "question", "input", "source"),
        "response": ("completion", "output", "answer", "target"),
        "context": ("input",),
        "system": ("system_prompt",),
    },
)


def load(config: Config) -> Data:
    tally, notes = Tally(), list[str]()
    files = find_record_files(config.data, _COLUMNS, tally)
    texts = (turn["content"] + "\n" for _, messages in _read(config, files, Tally()) for turn in messages)
    tokenizer = choose_tokenizer(config, lambda: find_alphabet(config.data, files, texts), notes)
    settings = [reading_settings(config.data), config.model.task, config.data.seq_len, tokenizer.fingerprint]
    entry = cached(files, settings, functools.partial(_tokenise, config, files, tokenizer))
    source, rows = describe(config.data), Rows(entry)
    style = "its chat template" if _uses_template(config, tokenizer) else "no chat template"
    notes += [f"{source}: {len(rows):,} records (tokenizer: {tokenizer.name}, {style})"]
    notes += tally.notes() + entry.facts["notes"]
    return Data(
        *split(rows, config.data.eval_fraction, notes),
        collate=Pad(tokenizer.padding_id(), config.data.seq_len),
        notes=notes,
        facts=tokenizer.facts(),
        extent=Extent(source, max(entry.facts["max_id"], tokenizer.padding_id()), config.data.seq_len),
        save=tokenizer.save,
        thread_safe=True,
    )


def _uses_template(config: Config, tokenizer: Tokenizer) -> bool:
    return tokenizer.has_chat_template and config.model.task != "seq2seq"


def _read(config: Config, files: Sequence[Path], tally: Tally) -> Iterator[tuple[str, conversations.Messages]]:
    for path in files:
        for record in read_records(path, _COLUMNS, config.data, tally):
            messages = conversations.read_messages(record)
            if not conversations.answer_numbers(messages):
                tally.add("records dropped because they have no response", record.where)
            elif not any(turn["content"].strip() for turn in messages if turn["role"] != "assistant"):
                tally.add("records dropped because they have no prompt", record.where)
            else:
                yield record.where, messages


def _tokenise(config: Config, files: Sequence[Path], tokenizer: Tokenizer, writer: Writer) -> dict[str, Any]:
    tally, rows, seq_len = Tally(), RowWriter(writer), config.data.seq_len
    templated, pairs = _uses_template(config, tokenizer), config.model.task == "seq2seq"

    def segments(where: str, messages: conversations.Messages) -> list[str]:
        if templated:
            return conversations.template_segments(messages, tokenizer, where, tally)
        parts = conversations.plain_segments(messages)
        return ["\n".join(part.removesuffix("\n") for part in parts[:-1]), parts[-1]] if pairs else parts

    records = ((where, segments(where, messages)) for where, messages in _read(config, files, tally))
    with progress("Tokenising", files) as advance:
        for group in in_groups((record for record in records if record[1]), lambda record: sum(map(len, record[1]))):
            encoded = iter(tokenizer.encode([text for _, texts in group for text in texts]))
            for where, texts in group:
                parts = [next(encoded) for _ in texts]
                ids, labels, cut = _pair(parts, tokenizer, seq_len) if pairs else _joined(parts, tokenizer, seq_len)
                if (labels[0 if pairs else 1 :] == IGNORED).all():
                    tally.add(f"records dropped because the prompt alone fills data.seq_len={seq_len}", where)
                    continue
                if cut:
                    tally.add(f"records truncated to data.seq_len={seq_len}", where)
                rows.add(input_ids=ids, labels=labels)
            advance(sum(len(text) for _, texts in group for text in texts))
    return rows.finish(describe(config.data), tally)


def _joined(parts: list[np.ndarray], tokenizer: Tokenizer, seq_len: int) -> tuple[np.ndarray, np.ndarray, bool]:
    """One sequence for a causal model. A chat template writes its own special tokens."""
    if not tokenizer.has_chat_template:
        parts[0] = np.concatenate([tokenizer.prefix, parts[0]])
        parts[1::2] = [np.concatenate([answer, tokenizer.ending()]) for answer in parts[1::2]]
    ids = np.concatenate(parts).astype(np.int32)
    counted = np.repeat(np.arange(len(parts)) % 2, [len(part) for part in parts])
    return ids[:seq_len], np.where(counted, ids, IGNORED)[:seq_len], len(ids) > seq_len


def _pair(parts: list[np.ndarray], tokenizer: Tokenizer, seq_len: int) -> tuple[np.ndarray, np.ndarray, bool]:
    """The last answer for the decoder, and all before it for the encoder."""
    ids, prompt_cut = fit(parts[0], tokenizer.prefix, tokenizer.suffix, seq_len)
    labels, answer_cut = fit(parts[1], tokenizer.prefix, tokenizer.suffix or tokenizer.ending(), seq_len)
    return ids, labels, prompt_cut or answer_cut
