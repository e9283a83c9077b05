"""Reading a record as a chat: its turns, the answers that count, and what else its template takes."""

import json
import math
import re
from dataclasses import dataclass, field
from typing import Any

from pipetrain.data.io.read_stats import ReadStats
from pipetrain.data.io.records import Record, as_text
from pipetrain.utils.errors import RefusedError

Turn = dict[str, Any]  # as `apply_chat_template` takes it
REASONING = ("reasoning_content", "thinking", "reasoning")
MEDIA: dict[str, tuple[str, ...]] = {"images": ("image", "image_url"), "videos": ("video",), "audios": ("audio",)}
# The roles that a record may have beside its prompt and its answers, each with its columns' other names.
EXTRAS: dict[str, tuple[str, ...]] = {
    "context": ("input",),
    "system": ("system_prompt",),
    "history": (),
    "tools": ("functions",),
    "documents": (),
    "chat_template_kwargs": (),
    "weight": (),
    "train": ("training",),
    "masked": (),
    **MEDIA,
}
_SPEAKERS = {
    "system": "system",
    "developer": "developer",
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}
# The keys that say whether to train on an answer, each with the value that means yes.
_FLAGS = {
    **dict.fromkeys(("weight", "loss_weight", "loss_mask", "loss", "train", "training", "trainable", "label"), True),
    "masked": False,
}
_MAY_MEAN_BAD = ("0", "0.0", "-1", "-1.0", "bad", "rejected", "undesirable", "incorrect", "wrong")
_TURNS = "a list of turns like {'role': 'user', 'content': '...'}"
_TURNS_AS_TEXT = re.compile(  # as a table holds them
    r"""\s*\[\s*\{(?=.*?['"](role|from)['"]\s*:)(?=.*?['"](content|value|tool_calls)['"]\s*:)""", re.DOTALL
)


@dataclass(frozen=True)
class Chat:
    where: str
    turns: list[Turn]
    answers: list[int]  # the turns that count in the loss
    settings: dict[str, Any] = field(default_factory=dict)  # for the template: tools, documents and its own arguments
    has_unwanted_answer: bool = False

    def characters(self) -> int:
        return sum(len(turn.get("content", "")) + len(reasoning(turn)) for turn in self.turns)

    def text(self) -> str:
        return "".join(turn.get("content", "") + "\n" for turn in self.turns)


def read_chat(record: Record, stats: ReadStats) -> Chat | None:
    """None for a record with nothing to train on; `stats` says why."""
    if not is_wanted(record, stats):
        return None
    record = _with_turns_parsed(record, stats)
    where, values = record.where, record.values
    turns, answers, marked, all_given = [], [], False, _given_turns(record, stats)
    first_counted = 0  # of a prompt and a completion that are turns, only the completion counts, as in TRL
    if isinstance(values.get("prompt"), list):
        first_counted = len(all_given) - (len(values["response"]) if isinstance(values["response"], list) else 1)
    for number, given in enumerate(all_given):
        turn, wanted = read_turn(given, f"{where}: turn {number + 1}")
        turns.append(turn)
        if turn["role"] != "assistant":
            if wanted:
                stats.add("prompts left out of the loss although they are marked to be trained on", where)
        elif wanted is False:
            stats.add("answers left out of the loss because they are marked so", where)
            marked = True
        elif number < first_counted and not wanted:
            continue
        elif is_answer(turn):
            answers.append(number)
        elif "messages" in values:
            stats.add("empty answers left out of the loss", where)
    if not answers:
        reason = "are marked not to be trained on" if marked else "have no response"
        stats.add(f"records dropped because they {reason}", where)
        return None
    if not any(turn["content"].strip() for turn in turns if turn["role"] != "assistant"):
        stats.add("records dropped because they have no prompt", where)
        return None
    settings = _settings(record)
    if "tools" in settings and any("from" in turn for turn in all_given):
        # ShareGPT lists bare functions, but a template takes them as OpenAI's API does.
        settings["tools"] = [{"type": "function", "function": at} if "name" in at else at for at in settings["tools"]]
    return Chat(where, turns, answers, settings, marked)


def is_answer(turn: Turn) -> bool:
    says_something = turn.get("content", "").strip() or turn.get("tool_calls") or reasoning(turn)
    return turn["role"] == "assistant" and bool(says_something)


def reasoning(turn: Turn) -> str:
    return next((turn[key] for key in REASONING if turn.get(key, "").strip()), "")


def text_or_turns(value: Any, what: str) -> str | list[Any]:
    if isinstance(value, list | dict):
        return value if isinstance(value, list) else [value]
    text = as_text(value, what)
    return structure(text, list, what, f"text, or {_TURNS} in JSON") if _TURNS_AS_TEXT.match(text) else text


def _with_turns_parsed(record: Record, stats: ReadStats) -> Record:
    """Both the prompt and the response must be turns: either alone may be a text that quotes a chat."""
    given = {role: record.values.get(role) for role in ("prompt", "response")}
    as_json = [role for role, value in given.items() if isinstance(value, str) and _TURNS_AS_TEXT.match(value)]
    if all(role in as_json or isinstance(value, list | dict) for role, value in given.items()):
        parsed = {role: text_or_turns(value, f"{record.where}: the {role}") for role, value in given.items()}
        return Record(record.where, record.values | parsed)
    for role in as_json:
        stats.add(f"records whose {role} is read as text, although it looks like a list of turns", record.where)
    return record


def _given_turns(record: Record, stats: ReadStats) -> list[Any]:
    values, where = record.values, record.where
    if "messages" in values or isinstance(values["prompt"], list):
        turns = structure(values.get("messages", values.get("prompt")), list, f"{where}: the messages", _TURNS)
        if not is_missing(values.get("context")):
            stats.add("records whose context is not used, because they have messages", where)
    else:
        prompt = "\n\n".join(text for role in ("prompt", "context") if (text := record.text(role)).strip())
        turns = [{"role": "user", "content": prompt}]
    response = values.get("response")
    if "messages" in values and (
        not turns or read_turn(turns[-1], f"{where}: turn {len(turns)}")[0]["role"] == "assistant"
    ):
        if not is_missing(response):
            stats.add("records whose response is not used, because their messages end with an answer", where)
    elif isinstance(response, list):
        turns = [*turns, *response]
    elif "response" in values:
        turns = [*turns, {"role": "assistant", "content": record.text("response")}]
    opening = [at for at in turns[:1] if isinstance(at, dict) and "system" in (at.get("role"), at.get("from"))]
    rest, system = turns[len(opening) :], record.text("system")
    if system.strip() and not any(system in turn.values() for turn in opening):
        opening.insert(0, {"role": "system", "content": system})
    return [*opening, *_history(record), *rest]


def _history(record: Record) -> list[Any]:
    what, expected = f"{record.where}: the history", "a list of [prompt, response] pairs or of turns"
    turns = []
    for item in structure(record.values.get("history"), list, what, expected):
        if isinstance(item, dict):
            turns.append(item)
        elif isinstance(item, list) and len(item) == 2:
            turns += [{"role": "user", "content": item[0]}, {"role": "assistant", "content": item[1]}]
        else:
            raise RefusedError(f"{what} must be {expected}, but holds {str(item)[:60]!r}.")
    return turns


def read_turn(given: Any, where: str) -> tuple[Turn, bool | None]:
    """The turn, and whether it is marked to be trained on. Keys that mean nothing here go on to the template."""
    turn = {key.strip().lower(): item for key, item in given.items()} if isinstance(given, dict) else {}
    has_content = bool({"content", "value", "tool_calls", "function_call"} & turn.keys()) or len(turn) == 1
    turn = {key: item for key, item in turn.items() if item is not None}
    role = _SPEAKERS.get(speaker := str(turn.pop("role" if "role" in turn else "from", None)).strip().lower())
    if role is None or not has_content:
        raise RefusedError(
            f"{where} is {str(given)[:80]}. The messages must be {_TURNS}, with the roles system, user, assistant "
            "or tool."
        )
    _refuse_media(turn, where)
    flags = [flag(turn.pop(key), key, where) for key in _FLAGS if key in turn]
    wanted = {flag for flag in flags if flag is not None}
    if len(wanted) > 1:
        raise RefusedError(f"{where} is marked both to be trained on and not to be. Keep one of the marks.")
    if speaker == "function_call":
        turn["tool_calls"] = _sharegpt_calls(turn.pop("content" if "content" in turn else "value", None), where)
    if calls := _tool_calls(turn, where):
        turn["tool_calls"] = calls
    content = turn.pop("content" if "content" in turn else "value", None)
    if content is not None or not calls or role != "assistant":
        turn["content"] = _content(content, where)
    turn |= {key: as_text(turn[key], f"{where}: the {key}") for key in REASONING if key in turn}
    if len({turn[key].strip() for key in REASONING if key in turn} - {""}) > 1:
        raise RefusedError(f"{where} has different texts under two of {', '.join(REASONING)}. Keep one.")
    return {"role": role, **turn}, wanted.pop() if wanted else None


def _content(content: Any, where: str) -> str:
    if not isinstance(content, list):
        return as_text(content, where)
    for part in content:
        is_text = isinstance(part, dict) and "text" in part and str(part.get("type") or "text").endswith("text")
        if not is_text:
            raise RefusedError(
                f"{where} has a part that is not text: {str(part)[:60]}. Only text is trained on. "
                "Remove the part, or give a dataset of your own in data.train."
            )
        _refuse_media(part, where)
    return "".join(as_text(part["text"], where) for part in content)


def _sharegpt_calls(value: Any, where: str) -> list[dict[str, Any]]:
    """One call or a list of them, as JSON text."""
    expected = 'JSON like {"name": "...", "arguments": {...}}, or a list of such'
    is_list = value.lstrip().startswith("[") if isinstance(value, str) else isinstance(value, list)
    calls = structure(value, list if is_list else dict, f"{where}: the function call", expected)
    return [{"type": "function", "function": call} for call in (calls if is_list else [calls])]


def _tool_calls(turn: Turn, where: str) -> list[dict[str, Any]]:
    """Takes the calls out of the turn. `function_call` is the older form, with one call."""
    what, expected = f"{where}: the tool calls", "a list like [{'function': {'name': '...', 'arguments': {...}}}]"
    calls = structure(turn.pop("tool_calls", None), list, what, expected)
    if single := structure(turn.pop("function_call", None), dict, what, expected):
        calls = [*calls, {"type": "function", "function": single}]
    for call in calls:
        function = call.get("function", call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise RefusedError(f"{what} must be {expected}, but one is {str(call)[:60]}.")
    return calls


def _settings(record: Record) -> dict[str, Any]:
    what = f"{record.where}: the"
    given = record.values.get("chat_template_kwargs")
    settings = structure(given, dict, f"{what} chat_template_kwargs", "an object")
    settings = {key: value for key, value in settings.items() if value is not None}
    if "chat_template" in settings:  # transformers would run it in place of the tokenizer's
        raise RefusedError(f"{what} chat_template_kwargs may not bring a chat_template. Set data.chat_template.")
    for role in ("tools", "documents"):
        if items := structure(record.values.get(role), list, f"{what} {role}", "a list of objects"):
            settings[role] = [structure(item, dict, f"{what} {role}", "a list of objects") for item in items]
    return settings


def is_wanted(record: Record, stats: ReadStats) -> bool:
    """A `label` is a verdict on the response only when it is true or false: a number or a name may be a class."""
    _refuse_media(record.values, record.where)
    flags = [flag(record.values.get(role), role, record.where) for role in ("weight", "train", "masked")]
    label = "" if is_missing(record.values.get("label")) else str(record.values["label"]).strip().lower()
    if label in _MAY_MEAN_BAD:
        raise RefusedError(
            f"{record.where}: the label {label} may mark a bad response, or be a class. Write true and false to say "
            "which responses to train on, or rename the column to train on all."
        )
    if label not in ("", "true", "false", "1", "1.0"):
        stats.add("records whose label is not used, because it is neither true nor false", record.where)
    if label == "false" or False in flags:
        stats.add("records dropped because they are marked not to be trained on", record.where)
        return False
    return True


def flag(value: Any, key: str, where: str) -> bool | None:
    """Whether a mark asks for training. A table gives it as text."""
    if is_missing(value):
        return None
    meanings = {**dict.fromkeys(("true", "1", "1.0"), True), **dict.fromkeys(("false", "0", "0.0"), False)}
    if (meaning := meanings.get(str(value).strip().lower())) is None:
        raise RefusedError(
            f"{where} has the {key} {str(value)[:40]}, but an answer either counts in the loss or does not. Write 1 "
            f"or 0, true or false, or remove the {key}."
        )
    return meaning == _FLAGS[key]


def _refuse_media(values: dict[str, Any], where: str) -> None:
    for kind, aliases in MEDIA.items():
        if any(not is_missing(values.get(key)) for key in (kind, *aliases)):
            raise RefusedError(
                f"{where} has {kind}, and only text is trained on. Remove them, or give a dataset of your "
                "own in data.train."
            )


def is_missing(value: Any) -> bool:
    if isinstance(value, str):
        return value.strip() in ("", "[]", "null")
    return value is None or value == [] or (isinstance(value, float) and math.isnan(value))


def structure(value: Any, kind: type, what: str, expected: str) -> Any:
    """A list or an object, which a table holds as JSON text."""
    if is_missing(value):
        return kind()
    try:
        parsed = json.loads(value, strict=False) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        parsed = None
    if not isinstance(parsed, kind):
        raise RefusedError(f"{what} must be {expected}, not {str(value)[:60]!r}.")
    return parsed
