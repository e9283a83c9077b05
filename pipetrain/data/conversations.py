"""Chat records: reading their turns, and finding the answers in the rendered text."""

import json
from typing import Any

from pipetrain.data.records import Record, as_text
from pipetrain.data.tally import Tally
from pipetrain.data.tokenizer import Tokenizer
from pipetrain.errors import RefusedError

Messages = list[dict[str, str]]
_SPEAKERS = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "bot", "model"), "assistant"),
    "tool": "tool",
}


def read_messages(record: Record) -> Messages:
    """Any record as a conversation."""
    system = [{"role": "system", "content": text}] if (text := record.text("system")).strip() else []
    if "messages" in record.values:
        return system + _turns(record.values["messages"], record.where)
    prompt = "\n\n".join(text for role in ("prompt", "context") if (text := record.text(role)).strip())
    return [*system, {"role": "user", "content": prompt}, {"role": "assistant", "content": record.text("response")}]


def _turns(value: Any, where: str) -> Messages:
    expected = "a list of turns like {'role': 'user', 'content': '...'}"
    try:
        turns = json.loads(value) if isinstance(value, str) and value.strip() else value or []  # a cell of a table
    except (ValueError, RecursionError):
        turns = None
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise RefusedError(f"{where}: the messages must be {expected}, not {str(value)[:60]!r}.")
    messages = []
    for number, turn in enumerate(turns, 1):
        turn = {key.strip().lower(): item for key, item in turn.items()}
        speaker = _SPEAKERS.get(str(turn.get("role", turn.get("from"))).strip().lower())
        if speaker is None or not {"content", "value"} & turn.keys() or turn.get("tool_calls"):
            raise RefusedError(
                f"{where}: turn {number} is {str(turn)[:80]}. The messages must be {expected}, with the roles "
                "system, user, assistant or tool, and tool calls written out in the content."
            )
        content = turn.get("content", turn.get("value"))
        if isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content):
            content = "".join(as_text(part["text"], f"{where}: turn {number}") for part in content)
        messages.append({"role": speaker, "content": as_text(content, f"{where}: turn {number}")})
    return messages


def answer_numbers(messages: Messages) -> list[int]:
    return [number for number, turn in enumerate(messages) if turn["role"] == "assistant" and turn["content"].strip()]


def plain_segments(messages: Messages) -> list[str]:
    """For a tokenizer with no chat template: the text before each answer, then that answer, in turn."""
    segments = [""]
    answers = answer_numbers(messages)
    for number, turn in enumerate(messages[: answers[-1] + 1]):
        if number in answers:
            segments += [turn["content"], ""]
        else:
            segments[-1] += turn["content"] + "\n"
    return segments[:-1]


def template_segments(messages: Messages, tokenizer: Tokenizer, where: str, tally: Tally) -> list[str]:
    """The same, as the tokenizer's chat template writes them. An answer includes its end-of-turn marks."""

    def render(count: int, open_answer: bool) -> str:
        try:
            return tokenizer.render_chat(messages[:count], open_answer)
        except Exception as error:
            raise RefusedError(f"{where}: the chat template of {tokenizer.name} rejects this record: {error}") from None

    answers = answer_numbers(messages)
    whole, segments, done = render(answers[-1] + 1, False), [], 0
    for number in answers:
        before, after = render(number, True) if number else None, render(number + 1, False)
        if before is not None and len(before) >= done and after.startswith(before) and whole.startswith(after):
            segments += [whole[done : len(before)], after[len(before) :]]
            done = len(after)
        else:
            tally.add("answers left out of the loss because the chat template does not mark where they begin", where)
    return segments
