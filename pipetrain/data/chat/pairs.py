"""Reading a record of `data=preference` as two chats that differ only after their prompt."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

from pipetrain.data.chat.parsing import Chat, Turn, is_answer, read_chat, read_turn, text_or_turns
from pipetrain.data.io.read_stats import ReadStats
from pipetrain.data.io.records import Record
from pipetrain.utils.errors import RefusedError

SIDES = ("chosen", "rejected")
_PROMPTS = ("messages", "prompt")
_Given = str | list[Any]  # a text, or turns
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")


def read_pair(record: Record, stats: ReadStats) -> tuple[Chat, Chat] | None:
    """The chosen chat and the rejected one. None for a record with nothing to train on; `stats` says why."""
    values = {role: value for role, value in record.values.items() if role not in SIDES}
    stated = [text_or_turns(values.pop(role), f"{record.where}: the {role}") for role in _PROMPTS if role in values]
    prompt, sides = _split(record, list(filter(None, stated)) or stated, stats)
    # What is said of the prompt would be counted twice.
    chosen, rejected = (
        _read_side(Record(record.where, values | {"prompt": prompt}), side, name, noted)
        for side, name, noted in zip(sides, SIDES, (stats, ReadStats()))
    )
    return (chosen, rejected) if chosen and rejected else None


def _split(record: Record, prompts: list[_Given], stats: ReadStats) -> tuple[_Given, list[list[Any]]]:
    """The prompt, and each side's turns after it. `prompts` are those that the record has apart from its sides."""
    where = record.where
    given = [text_or_turns(record.values[name], f"{where}: the {name}") for name in SIDES]
    for name, side in zip(SIDES, given):
        if not (side.strip() if isinstance(side, str) else side):
            raise _lacks(where, name)
    if not prompts and isinstance(given[0], str) and isinstance(given[1], str):
        given = _as_conversations(given[0], given[1], where, stats)
    sides = [[{"role": "assistant", "content": side}] if isinstance(side, str) else side for side in given]
    read = [_read_turns(side, f"{where}: {name}") for name, side in zip(SIDES, sides)]
    if prompts and all(turns[0]["role"] == "assistant" for turns in read):
        if any(prompts[1:]):
            stats.add("pairs whose prompt is not used, because they have messages", where)
        if isinstance(prompts[0], str) and prompts[0] and all(str(side).startswith(prompts[0]) for side in given):
            stats.add("pairs whose answers both begin by repeating the prompt", where)
        asked = _read_turns(prompts[0], f"{where}: prompt") if isinstance(prompts[0], list) else []
        if asked and asked[-1]["role"] == "assistant":
            raise RefusedError(f"{where}: the prompt ends with an answer. Move that into chosen and rejected.")
        return prompts[0], sides

    shared = _shared_length(read[0][:-1], read[1][:-1])
    for name, turns in zip(SIDES, read):
        if all(turn["role"] != "assistant" for turn in turns[shared:]):
            raise _lacks(where, name)
    if any(turns[shared]["role"] != "assistant" for turns in read):
        raise RefusedError(
            f"{where}: chosen and rejected differ in turn {shared + 1}, which is not an answer in both. Give each as "
            "an answer alone, or as a whole conversation with the same prompt."
        )
    if not shared:
        raise _no_prompt(where)
    opening, stated = sides[0][:shared], prompts[-1] if prompts else ""
    if isinstance(stated, str):
        is_other = not any(stated.strip() in turn.get("content", "") for turn in read[0][:shared])
    else:
        asked = _read_turns(stated, f"{where}: prompt")
        is_other = asked != read[0][: len(asked)]
        if is_other and asked[-1]["role"] != "user":  # a system turn or a history, before both sides
            opening, is_other = stated + opening, False
    if is_other:
        stats.add("pairs whose prompt is not used, because their conversations have another", where)
    return opening, [side[shared:] for side in sides]


def _read_turns(given: list[Any], where: str) -> list[Turn]:
    return [read_turn(turn, f"{where} turn {number}")[0] for number, turn in enumerate(given, 1)]


def _shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    return next(
        (at for at, (one, other) in enumerate(zip(first, second)) if one != other), min(len(first), len(second))
    )


def _as_conversations(chosen: str, rejected: str, where: str, stats: ReadStats) -> list[_Given]:
    """Whole texts are transcripts with `Human:` and `Assistant:`, or else begin with the words of their prompt."""
    if _SPEAKER.match(chosen) and _SPEAKER.match(rejected):
        parts = (_SPEAKER.split(text) for text in (chosen, rejected))
        return [[{"role": role, "content": text} for role, text in zip(one[1::2], one[2::2])] for one in parts]
    shared = chosen[: _shared_length(chosen, rejected)]
    if not (words := re.match(r"(.*\S)\s", shared, re.DOTALL)):
        raise _no_prompt(where)
    stats.add("pairs whose prompt is taken to be the words that both sides begin with", where)
    prompt = {"role": "user", "content": words[1]}
    return [[prompt, {"role": "assistant", "content": text[words.end(1) :]}] for text in (chosen, rejected)]


def _read_side(prompt: Record, side: list[Any], name: str, stats: ReadStats) -> Chat | None:
    """Answers in the prompt are context."""
    where = prompt.where
    turns = [read_turn(turn, f"{where}: {name} turn {number}") for number, turn in enumerate(side, 1)]
    if not any(is_answer(turn) and wanted is not False for turn, wanted in turns):
        raise _lacks(where, name)
    chat = read_chat(Record(where, prompt.values | {"response": side}), stats)
    if chat is None:
        return None
    return dataclasses.replace(chat, answers=[at for at in chat.answers if at >= len(chat.turns) - len(side)])


def _lacks(where: str, name: str) -> RefusedError:
    return RefusedError(f"{where}: the pair has no {name} answer to train on. Add one, or remove the record.")


def _no_prompt(where: str) -> RefusedError:
    return RefusedError(
        f"{where}: the pair has no prompt, and chosen and rejected do not begin with the same one. Add it, or name "
        "its column in data.columns.prompt."
    )
