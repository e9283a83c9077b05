"""Writing a chat with its tokenizer's template, and finding the answers in the text.

A template is a program that may trim, move or leave out what it is given, so an answer cannot be searched for.
The chat is written a second time with numbered marks in its turns, and the marks show where each turn went.
"""

import contextlib
import dataclasses
import datetime
import json
import re
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from pipetrain.data.chat.parsing import REASONING, Chat, Turn, reasoning
from pipetrain.data.io.read_stats import ReadStats
from pipetrain.data.tokenizers.tokenizer import Passage, Pretrained
from pipetrain.utils.errors import RefusedError

_OPEN, _CLOSE = "<think>", "</think>"
_SIGN = "\ufdd0"  # Unicode keeps this code point for a program's own use, so that no text has it
_MARK = re.compile(f"{_SIGN}([0-9]+):([a-z ]+):([0-9]+){_SIGN}", re.IGNORECASE)
# A template can be given only plain values, so the clock that stands still is written in Jinja.
_CLOCK = (
    "{% macro strftime_now(format) %}{% set date = namespace(text=format) %}{% for code in date_codes %}"
    "{% set date.text = date.text.replace(code, date_codes[code]) %}{% endfor %}{{ date.text }}{% endmacro %}\n"
)


class _Mark(NamedTuple):
    turn: int
    part: str  # text, reasoning or tool calls
    number: int  # an answer's pieces have one at each end

    def __str__(self) -> str:
        return f"{_SIGN}{self.turn}:{self.part}:{self.number}{_SIGN}"


class _Written:
    """A template's output without its marks, and where each mark first stood."""

    def __init__(self, marked: str) -> None:
        self.text = _MARK.sub("", marked)
        self.places: dict[_Mark, int] = {}
        removed = 0
        for found in _MARK.finditer(marked):
            self.places.setdefault(_Mark(int(found[1]), found[2].lower(), int(found[3])), found.start() - removed)
            removed += len(found[0])

    def shared_with(self, other: "_Written", last_turn: int) -> tuple[int, int, bool]:
        """The place of the last mark up to `last_turn`, how far both agree from there, and if `other` ends there."""
        marks = [mark for mark in self.places if mark.turn <= last_turn and mark in other.places]
        mark = max(reversed(marks), key=lambda mark: mark.turn, default=None)
        start, rest = (self.places[mark], other.text[other.places[mark] :]) if mark else (0, other.text)
        if self.text.startswith(rest, start):
            return start, start + len(rest), True
        size = next(size for size, character in enumerate(rest) if not self.text.startswith(character, start + size))
        # Two different tags may begin alike.
        return start, start + len(re.sub(r"[<\[][^<>\[\]\s]*\Z", "", rest[:size])), False


class ChatTemplate:
    def __init__(self, tokenizer: Pretrained, day: datetime.date) -> None:
        """`day` is what a template that prints today's date is told."""
        self._tokenizer = tokenizer
        self._date_codes = {f"%{code}": day.strftime(f"%{code}") for code in "aAbBcdHIjmMpSuwxXyYzZ"}
        self._date_codes |= {"%F": day.isoformat(), "%e": f"{day.day:2}", "%-d": str(day.day), "%-m": str(day.month)}
        self.prints_date = False
        with contextlib.suppress(ValueError):  # of several templates, none may be the default
            for with_tools in (True, False):
                self.prints_date |= "strftime_now" in tokenizer.chat_template(with_tools=with_tools)
        self._header = self._separator = ""
        self.end_tokens: list[str] = []
        with contextlib.suppress(RefusedError, ValueError, IndexError):  # a template may ask more of a chat
            self._probe()
        ends = "|".join(re.escape(token) for token in (*self.end_tokens, tokenizer.end_text) if token) or "(?!)"
        self._to_end = re.compile(rf".*?(?:{ends})(?:\s|{ends})*", re.DOTALL)

    def passages(self, chat: Chat, stats: ReadStats) -> list[Passage]:
        """The whole chat. An answer that the template does not keep whole there gets a passage of its own."""
        chat, text = self._accepted(chat)
        turns, marks = self._marked(chat, text)
        whole = _Written(self._render(chat, turns))
        for mark in marks:
            # An answer that is only context may be shortened, as it will be in use.
            is_needed = turns[mark.turn]["role"] != "assistant" or mark.part == "tool calls"
            if is_needed and mark not in whole.places and mark.turn not in chat.answers:
                raise self._leaves_out(chat, f"the {mark.part} of turn {mark.turn + 1} ({turns[mark.turn]['role']})")
        spans, own = [], []
        for number in chat.answers:
            needed = [mark for mark in marks if mark.turn == number]
            so_far = whole if number == len(turns) - 1 else _Written(self._render(chat, turns[: number + 1]))
            lost = [mark for mark in needed if mark not in so_far.places]
            if all(mark in whole.places for mark in needed):
                spans.append(self._span(chat, turns, number, whole, so_far))
            elif not lost:
                own.append(Passage(so_far.text, [self._span(chat, turns, number, so_far, so_far)]))
            elif lost[0].part == "reasoning" and _CLOSE in self._source(chat):
                return self.passages(dataclasses.replace(chat, turns=list(map(_reasoning_in_text, chat.turns))), stats)
            else:
                own.append(self._as_generated(chat, turns, needed, lost, so_far))
        self._check_rest(chat, text, stats)
        if chat.answers[-1] == len(turns) - 1 and marks and not text[whole.places.get(marks[-1], 0) :].strip():
            stats.add("records whose last answer the chat template closes with no end token", chat.where)
        for _ in own:
            stats.add("answers given a sample of their own, to keep reasoning that the chat template cuts", chat.where)
        return [Passage(text, spans)] * bool(spans) + own[::-1]

    def _probe(self) -> None:
        """Learns from a small chat how the template begins and ends an answer."""
        chat = Chat("", [{"role": role, "content": _SIGN} for role in ("user", "assistant") * 2], [])
        _, to_answer, to_user, _, last = self._render(chat, chat.turns).split(_SIGN)
        after_user, between, ends = map(self._tokenizer.control_tokens, (to_answer, to_user, last))
        if between and between[:1] == after_user[:1]:
            self._separator = between[0]  # it stands between any two turns
        # Before the end of its turn, an answer may have a closing tag of its own.
        turn_ends = [token for token in ends if token in (self._tokenizer.end_text, *after_user[:1])]
        self.end_tokens = (turn_ends or ends)[:1]

        closed, opened = (self._render(chat, chat.turns[:1], opens).split(_SIGN)[1] for opens in (False, True))
        if opened == closed and to_answer.startswith(closed) and to_answer[len(closed) :].strip():
            self._header = to_answer[len(closed) :]  # the template has no generation prompt to write it

        # A separator that also closes the reasoning does not mean that the model is done.
        thinks = [chat.turns[0], chat.turns[1] | dict.fromkeys(REASONING, _SIGN)]
        if self._separator not in "".join(self._render(chat, thinks).split(_SIGN)[2:-1]):
            self.end_tokens.append(self._separator)

    def _source(self, chat: Chat) -> str:
        return self._tokenizer.chat_template(with_tools="tools" in chat.settings)

    def _render(self, chat: Chat, turns: list[Turn], open_answer: bool = False) -> str:
        try:
            settings = chat.settings
            if "strftime_now" in (source := self._source(chat)):
                settings = {**settings, "chat_template": _CLOCK + source, "date_codes": self._date_codes}
            return self._tokenizer.render_chat(turns, open_answer, **settings)
        except Exception as error:
            raise RefusedError(
                f"{chat.where}: the chat template of {self._tokenizer.name} rejects this record: {error}"
            ) from None

    def _accepted(self, chat: Chat) -> tuple[Chat, str]:
        """The chat as the template wants it spelt, and its text.

        Templates disagree on whether a call's arguments are an object or JSON text, and its content absent or empty.
        """
        turns = [turn | dict.fromkeys(REASONING, reasoning(turn)) if reasoning(turn) else turn for turn in chat.turns]
        if "developer" not in self._source(chat):
            turns = [turn | {"role": "system"} if turn["role"] == "developer" else turn for turn in turns]
        if any("tool_calls" in turn for turn in turns):
            filled = [{"content": ""} | turn for turn in turns]
            turns = self._with_arguments(chat, turns) or self._with_arguments(chat, filled) or filled
        return dataclasses.replace(chat, turns=turns), self._render(chat, turns)

    def _with_arguments(self, chat: Chat, turns: list[Turn]) -> list[Turn] | None:
        """None if the template takes arguments in neither form."""
        objects = _convert_arguments(turns, _parsed)
        texts = _convert_arguments(objects, _as_json)
        from_objects, from_texts = self._attempt(chat, objects), self._attempt(chat, texts)
        if from_objects == from_texts:
            return None if from_objects is None else turns
        if from_objects is None:
            return _convert_arguments(turns, _as_json)
        # A template that expects objects quotes JSON text a second time. One that expects text prints Python's.
        arguments = [_function(call).get("arguments") for turn in objects for call in turn.get("tool_calls", ())]
        expects_text = from_texts is not None and any(one and repr(one) in from_objects for one in arguments)
        return turns if expects_text else objects

    def _attempt(self, chat: Chat, turns: list[Turn]) -> str | None:
        try:
            return self._render(chat, turns)
        except RefusedError:
            return None

    def _marked(self, chat: Chat, text: str) -> tuple[list[Turn], list[_Mark]]:
        """The turns with marks, except in parts that the template looks into and would write differently with them."""
        if _SIGN in text:
            raise RefusedError(f"{chat.where} has U+FDD0, which is not a character. Remove it.")

        def is_harmless(turns: list[Turn]) -> bool:
            return _MARK.sub("", self._attempt(chat, turns) or "") == text

        turns, marks = _add_marks(chat.turns)
        if is_harmless(turns):
            return turns, marks
        parts: list[tuple[int, str]] = []
        for part in dict.fromkeys((mark.turn, mark.part) for mark in marks):
            if is_harmless(_add_marks(chat.turns, [*parts, part])[0]):
                parts.append(part)
        return _add_marks(chat.turns, parts)

    def _prompt(self, chat: Chat, turns: list[Turn]) -> _Written:
        return _Written(self._render(chat, turns, open_answer=True) + self._header)

    def _span(self, chat: Chat, turns: list[Turn], number: int, written: _Written, so_far: _Written) -> tuple[int, int]:
        """What the model writes in this turn: from the end of its generation prompt to the end of the turn."""
        own = [(place, mark.part) for mark, place in written.places.items() if mark.turn == number]
        try:
            _, start, follows_prompt = written.shared_with(self._prompt(chat, turns[:number]), number - 1)
        except RefusedError:  # a chat may open with an answer, before which there is no prompt to write
            if not own:
                raise
            start, follows_prompt = own[0][0], False
        if own and (start > own[0][0] or (not follows_prompt and own[0][1] == "text")):
            start = own[0][0]

        last, end, _ = written.shared_with(so_far, number)
        if closed := self._to_end.match(written.text, max(last, start), end):
            end = closed.end()
        elif self._separator and written.text.startswith(self._separator, end):
            end += len(self._separator)

        others = [place for mark, place in written.places.items() if turns[mark.turn]["role"] != "assistant"]
        unmarked = "" if own else chat.turns[number].get("content", "").strip()
        if start >= end or any(start < place <= end for place in others) or unmarked not in written.text[start:end]:
            raise RefusedError(
                f"{chat.where}: the chat template of {self._tokenizer.name} does not set the answer in turn "
                f"{number + 1} apart from the prompts, so it is not known which tokens count. Set data.chat_template."
            )
        return start, end

    def _as_generated(
        self, chat: Chat, turns: list[Turn], needed: list[_Mark], lost: list[_Mark], so_far: _Written
    ) -> Passage:
        """For a template that cuts the reasoning off every answer: its prompt, then all that the model writes."""
        number, texts = needed[0].turn, [mark for mark in needed if mark.part == "text"]
        for mark in lost:
            if mark.part != "text" or mark == texts[-1]:
                raise self._leaves_out(chat, f"the {mark.part} of turn {number + 1}")
        prompt, answer = self._prompt(chat, turns[:number]).text, chat.turns[number]["content"].strip()
        if prompt.rstrip().endswith(_CLOSE):
            raise RefusedError(
                f"{chat.where}: the chat template of {self._tokenizer.name} drops the reasoning of turn {number + 1}, "
                "and its prompt leaves no room for any. Turn thinking on in the record's chat_template_kwargs, or "
                "remove the reasoning."
            )
        if prompt.rstrip().endswith(_OPEN):
            answer = answer.removeprefix(_OPEN).lstrip()
        closing = so_far.text[so_far.places[texts[-1]] :]
        end = closed.end() if (closed := self._to_end.match(closing)) else len(closing)
        return Passage(prompt + answer + closing, [(len(prompt), len(prompt) + len(answer) + end)])

    def _check_rest(self, chat: Chat, text: str, stats: ReadStats) -> None:
        """What has no marks: the tools, the documents and the turns' other keys."""
        for key in ("tools", "documents"):
            others = {name: value for name, value in chat.settings.items() if name != key}
            if key in chat.settings and self._attempt(dataclasses.replace(chat, settings=others), chat.turns) == text:
                raise self._leaves_out(chat, f"the {key}")
        source = self._source(chat)
        for key in sorted({key for turn in chat.turns for key in turn} - {"role", "content", "tool_calls", *REASONING}):
            if not re.search(rf"[.'\"]{re.escape(key)}\b", source):
                stats.add(f"records with a turn whose {key[:40]!r} the chat template does not use", chat.where)

    def _leaves_out(self, chat: Chat, what: str) -> RefusedError:
        return RefusedError(
            f"{chat.where}: the chat template of {self._tokenizer.name} drops {what}. Move that into the content of "
            "a user's turn or an answer, remove it, or set data.chat_template to one that writes it."
        )


def _add_marks(turns: list[Turn], only: Collection[tuple[int, str]] | None = None) -> tuple[list[Turn], list[_Mark]]:
    """Marks go inside the spaces and the reasoning tags around a text, as templates trim and split at those."""
    marks: list[_Mark] = []

    def mark(text: str, number: int, part: str, *, both_ends: bool) -> str:
        if not text.strip() or text in (_OPEN, _CLOSE) or (only is not None and (number, part) not in only):
            return text
        start, end = len(text) - len(text.lstrip()), len(text.rstrip())
        new = [_Mark(number, part, len(marks) + count) for count in range(1 + both_ends)]
        marks.extend(new)
        return f"{text[:start]}{new[0] if both_ends else ''}{text[start:end]}{new[-1]}{text[end:]}"

    marked = []
    for number, given in enumerate(turns):
        turn, is_answer = dict(given), given["role"] == "assistant"
        if thought := reasoning(turn):
            turn |= dict.fromkeys(REASONING, mark(thought, number, "reasoning", both_ends=True))
        if "content" in turn:
            pieces = re.split(f"({_OPEN}|{_CLOSE})", turn["content"]) if is_answer else [turn["content"]]
            turn["content"] = "".join(mark(piece, number, "text", both_ends=is_answer) for piece in pieces)
        if "tool_calls" in turn:
            turn["tool_calls"] = [
                _with(call, name=mark(_function(call)["name"], number, "tool calls", both_ends=False))
                for call in turn["tool_calls"]
            ]
        marked.append(turn)
    return marked, marks


def _function(call: dict[str, Any]) -> dict[str, Any]:
    return call.get("function", call)


def _with(call: dict[str, Any], **values: Any) -> dict[str, Any]:
    return call | {"function": call["function"] | values} if "function" in call else call | values


def _convert_arguments(turns: list[Turn], convert: Callable[[Any], Any]) -> list[Turn]:
    def converted(call: dict[str, Any]) -> dict[str, Any]:
        return _with(call, arguments=convert(_function(call)["arguments"])) if "arguments" in _function(call) else call

    return [
        turn | {"tool_calls": list(map(converted, turn["tool_calls"]))} if "tool_calls" in turn else turn
        for turn in turns
    ]


def _parsed(arguments: Any) -> Any:
    try:
        return json.loads(arguments)
    except (TypeError, ValueError, RecursionError):
        return arguments


def _as_json(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def _reasoning_in_text(turn: Turn) -> Turn:
    """For a template that knows reasoning only between its tags in the content."""
    if not (thought := reasoning(turn).strip()):
        return turn
    content = turn.get("content", "")
    if thought not in content.rpartition(_CLOSE)[0]:
        content = f"{_OPEN}\n{thought}\n{_CLOSE}\n\n{content}"
    return {key: value for key, value in turn.items() if key not in REASONING} | {"content": content}
