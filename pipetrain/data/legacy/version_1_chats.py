"""How version 1 of the data rules made a sample of an `instruct` record: turn by turn, each tokenised alone."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pipetrain.data.chat.samples import ChatSamples
from pipetrain.data.context import SourceContext
from pipetrain.data.dataset import IGNORED
from pipetrain.data.io.cache import Writer
from pipetrain.data.io.columns import Columns
from pipetrain.data.io.read_stats import ReadStats
from pipetrain.data.io.records import Record, as_text, read_records
from pipetrain.data.token_rows import fit, write_row
from pipetrain.data.tokenizers.tokenizer import Pretrained, Tokenizer
from pipetrain.utils.errors import RefusedError

COLUMNS = Columns(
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
_SPEAKERS = {"developer": "system", "human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
_Messages = list[dict[str, str]]


def texts(context: SourceContext, files: Sequence[Path]) -> Iterator[str]:
    return (turn["content"] + "\n" for messages in _chats(context, files) for turn in messages)


def tokenise(samples: ChatSamples, context: SourceContext, files: Sequence[Path], writer: Writer) -> None:
    tokenizer, pairs, limit = samples.tokenizer, samples.pairs, context.max_tokens
    templated = tokenizer if isinstance(tokenizer, Pretrained) and tokenizer.has_chat_template and not pairs else None
    for messages in _chats(context, files):
        parts = _template_parts(messages, templated) if templated else _plain_parts(messages)
        writer.advance(sum(map(len, parts)))
        if pairs:
            source, target = tokenizer.encode(["\n".join(part.removesuffix("\n") for part in parts[:-1]), parts[-1]])
            ids = fit(source, tokenizer.prefix, tokenizer.suffix, limit)[0]
            labels = fit(target, tokenizer.prefix, tokenizer.suffix or tokenizer.ending(), limit)[0]
            write_row(writer, input_ids=ids, labels=labels)
        elif parts:
            ids, labels = _joined(tokenizer.encode(parts), tokenizer, is_plain=not templated)
            if (labels[1:limit] != IGNORED).any():
                write_row(writer, input_ids=ids[:limit], labels=labels[:limit])


def _chats(context: SourceContext, files: Sequence[Path]) -> Iterator[_Messages]:
    for path in files:
        for messages in map(_messages, read_records(path, COLUMNS, context, ReadStats())):
            if _answers(messages) and any(turn["content"].strip() for turn in messages if turn["role"] != "assistant"):
                yield messages


def _messages(record: Record) -> _Messages:
    turns = [("system", text)] if (text := record.text("system")).strip() else []
    if "messages" in record.values:
        value = record.values["messages"]
        try:
            turns += map(_turn, json.loads(value) if isinstance(value, str) and value.strip() else value or [])
        except (ValueError, TypeError, KeyError, AttributeError):
            raise RefusedError(f"{record.where}: these are not the messages that the run began with.") from None
    else:
        prompt = "\n\n".join(text for role in ("prompt", "context") if (text := record.text(role)).strip())
        turns += [("user", prompt), ("assistant", record.text("response"))]
    return [{"role": role, "content": content} for role, content in turns]


def _turn(turn: dict[str, Any]) -> tuple[str, str]:
    turn = {key.strip().lower(): item for key, item in turn.items()}
    role, content = str(turn.get("role", turn.get("from"))).strip().lower(), turn.get("content", turn.get("value"))
    parts = [part["text"] for part in content] if isinstance(content, list) else [content]
    return _SPEAKERS.get(role, role), "".join(as_text(part, "A turn").replace("\r\n", "\n") for part in parts)


def _answers(messages: _Messages) -> list[int]:
    return [number for number, turn in enumerate(messages) if turn["role"] == "assistant" and turn["content"].strip()]


def _plain_parts(messages: _Messages) -> list[str]:
    """The text before each answer, then that answer, in turn."""
    parts, answers = [""], _answers(messages)
    for number, turn in enumerate(messages[: answers[-1] + 1]):
        if number in answers:
            parts += [turn["content"], ""]
        else:
            parts[-1] += turn["content"] + "\n"
    return parts[:-1]


def _template_parts(messages: _Messages, tokenizer: Pretrained) -> list[str]:
    answers, parts, done = _answers(messages), [], 0
    whole = tokenizer.render_chat(messages[: answers[-1] + 1], False)
    for number in filter(None, answers):
        before = tokenizer.render_chat(messages[:number], True)
        after = tokenizer.render_chat(messages[: number + 1], False)
        if len(before) >= done and after.startswith(before) and whole.startswith(after):
            parts += [whole[done : len(before)], after[len(before) :]]
            done = len(after)
    return parts


def _joined(parts: list[np.ndarray], tokenizer: Tokenizer, *, is_plain: bool) -> tuple[np.ndarray, np.ndarray]:
    if is_plain:
        parts[0] = np.concatenate([tokenizer.prefix, parts[0]])
        parts[1::2] = [np.concatenate([answer, tokenizer.ending()]) for answer in parts[1::2]]
    ids = np.concatenate(parts).astype(np.int32)
    return ids, np.where(np.repeat(np.arange(len(parts)) % 2, list(map(len, parts))), ids, IGNORED)
