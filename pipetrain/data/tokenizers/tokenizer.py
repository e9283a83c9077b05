"""Tokenizers: bytes, characters, or one from transformers."""

import functools
import hashlib
import itertools
import json
import os
import re
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from pipetrain.data.info import DataInfo
from pipetrain.utils.errors import RefusedError

OWN_MARK = "made_by_pipetrain"  # in the saved settings of bytes and char
T = TypeVar("T")
Pair = dict[str, list[int]]  # input_ids, and token_type_ids if the tokenizer gives them
_GROUP_CHARACTERS = 2**18
_GROUP_ITEMS = 1024


class Passage(NamedTuple):
    text: str
    spans: list[tuple[int, int]]  # the characters that count in the loss


class Tokenizer(ABC):
    name: str
    fingerprint: str
    vocab_size: int
    pad_id: int | None = None
    eos_id: int | None = None
    mask_id: int | None = None
    separator: Sequence[int] = ()  # between packed documents
    prefix: Sequence[int] = ()  # what the model expects before and after one text, such as [CLS] and [SEP]
    suffix: Sequence[int] = ()
    special_ids: Sequence[int] = ()
    end_text = ""  # the end token as a text spells it, if one can
    pads_left = False

    @abstractmethod
    def encode(self, texts: list[str]) -> list[np.ndarray]:
        """Each text's ids, with no special tokens added."""

    @abstractmethod
    def save(self, folder: Path) -> None: ...

    def encode_targets(self, texts: list[str]) -> list[np.ndarray]:
        """The same for what a decoder writes, which may be in another language."""
        return self.encode(texts)

    def target_specials(self) -> tuple[Sequence[int], Sequence[int]]:
        """The prefix and the suffix of what a decoder writes."""
        return self.prefix, self.suffix

    def encode_passages(self, passages: list[Passage]) -> list[tuple[np.ndarray, np.ndarray]]:
        """The ids of each whole text, and which of them lie in a span, be it only in part.

        Without offsets, a place in the text is found by encoding the text up to it.
        """
        encoded = []
        for (text, spans), ids in zip(passages, self.encode([passage.text for passage in passages])):
            counted = np.zeros(len(ids), bool)
            for start, end in spans:
                before, through = self.encode([text[:start], text[:end]])
                counted[shared_length(before, ids) : min(shared_length(through, ids) + 1, len(through))] = True
            encoded.append((ids, counted))
        return encoded

    def with_chat_template(self, template: str) -> "Pretrained":
        return self._as_saved(chat_template=template)

    def encode_pairs(self, firsts: list[str], seconds: list[str], limit: int | None) -> list[tuple[Pair, bool]]:
        """Each pair with its special tokens, and whether it had to be cut to `limit`, the longer text first."""
        return self._for_pairs.encode_pairs(firsts, seconds, limit)

    def encode_words(self, sentences: list[list[str]]) -> Iterator[tuple[np.ndarray, list[int | None]]]:
        """Each sentence's ids, and where each word's first token is. A word may have none, as a control code may.

        The ids are those of the words as running text, which is what the model will be given when it is used.
        """
        gap = " " if self.keeps_spaces else ""
        spelt = [[gap + word if at and word else word for at, word in enumerate(words)] for words in sentences]
        distinct = list(dict.fromkeys([gap, *itertools.chain.from_iterable(spelt)]))
        found = dict(zip(distinct, (ids.tolist() for ids in self.encode(distinct))))
        for words in spelt:
            ids, starts = list[int](), list[int | None]()
            for word in words:
                own = found[word]
                is_after_gap = bool(gap) and len(own) > 1 and own[:1] == found[gap]  # which says nothing of the word
                starts.append(len(ids) + is_after_gap if own else None)
                ids += own
            yield np.array(ids, np.int32), starts

    @functools.cached_property
    def keeps_spaces(self) -> bool:
        """Whether a word has other ids after a space than alone."""
        return True

    @functools.cached_property
    def _for_pairs(self) -> "Pretrained":
        return self._as_saved()

    def _as_saved(self, **settings: Any) -> "Pretrained":
        """Only transformers writes chats and pairs, so it opens this tokenizer as it would the saved one."""
        from transformers import PreTrainedTokenizerFast

        with tempfile.TemporaryDirectory() as folder:
            self.save(Path(folder))
            return Pretrained(self.name, PreTrainedTokenizerFast.from_pretrained(folder, **settings))

    def ending(self) -> list[int]:
        return [] if self.eos_id is None else [self.eos_id]

    def padding_id(self) -> int:
        """Padding is masked out, so any token will do where the tokenizer has none for it."""
        return (self.eos_id or 0) if self.pad_id is None else self.pad_id

    def info(self) -> DataInfo:
        return DataInfo(self.vocab_size, self.pad_id, end_token_ids=tuple(self.ending()))


def in_groups(items: Iterable[T], characters: Callable[[T], int]) -> Iterator[list[T]]:
    """Enough at a time for a tokenizer's threads, and little enough for memory to stay flat."""
    group: list[T] = []
    size = 0
    for item in items:
        group.append(item)
        size += characters(item)
        if size >= _GROUP_CHARACTERS or len(group) >= _GROUP_ITEMS:
            yield group
            group, size = [], 0
    if group:
        yield group


def shared_length(first: np.ndarray, second: np.ndarray) -> int:
    """How many ids at the start are the same."""
    size = min(len(first), len(second))
    return int(np.append(first[:size] != second[:size], True).argmax())


class Bytes(Tokenizer):
    """UTF-8 bytes. The control codes NUL, ETX and SUB are the special tokens, so 256 ids are enough."""

    name = fingerprint = "bytes"
    vocab_size = 256
    pad_id, eos_id, mask_id = 0x00, 0x03, 0x1A
    special_ids = (0x00, 0x03, 0x1A)

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def save(self, folder: Path) -> None:
        # Decoding gives up a whole run of <0x..> tokens if one is not UTF-8, so ASCII is kept out of the runs.
        plain = set(range(128)) - set(self.special_ids)
        tokens = [chr(byte) if byte in plain else f"<0x{byte:02X}>" for byte in range(256)]
        _save_vocabulary(folder, tokens, self.special_ids, byte_fallback=True)


class Characters(Tokenizer):
    """The characters of the data, in order, then special tokens if the task needs any."""

    name = "char"

    def __init__(self, alphabet: Iterable[str], specials: bool) -> None:
        self._tokens = sorted(alphabet)
        points = [ord(character) for character in self._tokens]
        self._ids = np.zeros(max(points, default=0) + 1, np.int32)
        self._ids[points] = range(len(points))
        if specials:
            self.pad_id, self.eos_id, self.mask_id = self.special_ids = range(len(points), len(points) + 3)
            self._tokens += ["<pad>", "</s>", "<mask>"]
        self.vocab_size = len(self._tokens)
        self.fingerprint = json.dumps(self._tokens)

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        return [self._ids[np.frombuffer(text.encode("utf-32-le"), "<u4")] for text in texts]

    def save(self, folder: Path) -> None:
        _save_vocabulary(folder, self._tokens, self.special_ids, byte_fallback=False)


def _save_vocabulary(folder: Path, tokens: list[str], special_ids: Sequence[int], *, byte_fallback: bool) -> None:
    """In the form that transformers opens. `special_ids` are those of the padding, the end and the mask, or none."""
    import tokenizers
    from tokenizers import decoders

    # The unknown token is in no vocabulary, so an unseen character is an error, where BPE would drop it.
    vocabulary = {token: index for index, token in enumerate(tokens)}
    saved = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="<unk>", byte_fallback=byte_fallback))
    saved.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    if special_ids:  # the end token stands between two texts
        end = tokens[special_ids[1]], special_ids[1]
        saved.post_processor = tokenizers.processors.TemplateProcessing("$A", f"$A {end[0]} $B:1", [end])
    saved.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        OWN_MARK: True,
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
        **{role: tokens[index] for role, index in zip(("pad_token", "eos_token", "mask_token"), special_ids)},
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2))


class Pretrained(Tokenizer):
    def __init__(self, name: str, inner: Any) -> None:
        self.name, self._inner = name, inner
        self.vocab_size = max(inner.get_vocab().values()) + 1
        self.pad_id, self.mask_id = inner.pad_token_id, inner.mask_token_id
        self.eos_id = inner.sep_token_id if inner.eos_token_id is None else inner.eos_token_id
        self.separator = self.ending()
        self.special_ids = inner.all_special_ids
        self.pads_left = inner.padding_side == "left"
        self.has_chat_template = bool(inner.chat_template)
        self.prefix, self.suffix = self._special_tokens("text")
        if self.eos_id is not None and self.encode([spelt := inner.decode([self.eos_id])])[0].tolist() == [self.eos_id]:
            self.end_text = spelt
        settings = ("chat_template", "special_tokens_map", "split_special_tokens", "src_lang", "tgt_lang")
        described = [type(inner).__name__, self._rules(), self.prefix, self.suffix]
        described += [getattr(inner, setting, None) for setting in settings]
        self.fingerprint = hashlib.blake2b(repr(described).encode()).hexdigest()

    def words(self) -> dict[int, str | None]:
        """Each id's token. None for an added one, as a chat model may name tokens that its base only reserves."""
        added = dict.fromkeys(self._inner.get_added_vocab().values())
        return {number: word for word, number in self._inner.get_vocab().items()} | added

    def _rules(self) -> Any:
        """What turns text into ids. A tokenizer written in Python has them in its files and its arguments."""
        inner = self._inner
        if inner.is_fast:
            return inner.backend_tokenizer.to_str()
        rules: list[Any] = [sorted(inner.get_vocab().items())]
        for key, value in sorted(inner.init_kwargs.items()):
            if key in inner.vocab_files_names and value and os.path.isfile(value):
                rules.append(hashlib.blake2b(Path(value).read_bytes()).hexdigest())
            elif isinstance(value, bool | int | str) and not re.search("file|path|local|hash|revision", key):
                rules.append((key, value))
        return rules

    def _ordinary_text(self) -> str:
        """One that this tokenizer surely knows, even if it has only a few characters."""
        ordinary = [index for index in range(min(self.vocab_size, 200)) if index not in self.special_ids]
        return self._inner.decode(ordinary[-20:])

    def _special_tokens(self, side: str) -> tuple[list[int], list[int]]:
        """Those before and after a `text` or a `text_target`."""
        probe = self._inner(**{side: self._ordinary_text()}, return_special_tokens_mask=True, verbose=False)
        ids, added = probe["input_ids"], probe["special_tokens_mask"]
        return (ids[: added.index(0)], ids[len(ids) - added[::-1].index(0) :]) if 0 in added else ([], [])

    def target_specials(self) -> tuple[list[int], list[int]]:
        try:
            return self._special_tokens("text_target")
        except (KeyError, ValueError, TypeError) as error:
            raise RefusedError(
                f"The tokenizer of {self.name} cannot encode a target, which may be for want of a target language: "
                f"{error!r}. Save it with its src_lang and tgt_lang set, and name that folder in data.tokenizer."
            ) from None

    def _call(self, specials: bool = False, **arguments: Any) -> Any:
        try:
            return self._inner(**arguments, add_special_tokens=specials, return_attention_mask=False, verbose=False)
        except Exception as error:
            raise RefusedError(
                f"The tokenizer of {self.name} cannot encode the data, which may have characters that it has never "
                f"seen: {error}. Remove them, or choose another data.tokenizer."
            ) from None

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        return [np.array(ids, np.int32) for ids in self._call(text=texts)["input_ids"]]

    @functools.cached_property
    def keeps_spaces(self) -> bool:
        word = "a" if "a" in self._inner.get_vocab() else self._ordinary_text().split()[-1]
        alone, twice = self.encode([word, f"{word} {word}"])
        return twice.tolist() != 2 * alone.tolist()

    def encode_targets(self, texts: list[str]) -> list[np.ndarray]:
        return [np.array(ids, np.int32) for ids in self._call(text_target=texts)["input_ids"]]

    def encode_pairs(self, firsts: list[str], seconds: list[str], limit: int | None) -> list[tuple[Pair, bool]]:
        if limit is not None and limit < self._inner.num_special_tokens_to_add(pair=True) + 2:
            raise RefusedError(f"data.seq_len={limit} leaves no room beside the tokenizer's special tokens. Raise it.")
        cut = self._call(True, text=firsts, text_pair=seconds, truncation=limit is not None, max_length=limit)
        # This call comes last, as a tokenizer keeps its latest call's truncation and would be saved with it.
        whole = self._call(True, text=firsts, text_pair=seconds)["input_ids"]
        rows = [{name: values[at] for name, values in cut.items()} for at in range(len(firsts))]
        return [(row, len(ids) > len(row["input_ids"])) for row, ids in zip(rows, whole)]

    def encode_passages(self, passages: list[Passage]) -> list[tuple[np.ndarray, np.ndarray]]:
        if not self._inner.is_fast:
            return super().encode_passages(passages)
        found = self._call(text=[passage.text for passage in passages], return_offsets_mapping=True)
        encoded = []
        for (text, spans), ids, offsets in zip(passages, found["input_ids"], found["offset_mapping"]):
            starts, ends = np.array(offsets, np.int64).reshape(-1, 2).T
            counted = np.zeros(len(ids), bool)
            for start, end in spans:
                inside = np.flatnonzero((ends > start) & (starts < end))
                # A header's last token may swallow the space after it.
                if len(inside) > 1 and starts[inside[0]] < start and text[start : ends[inside[0]]].isspace():
                    inside = inside[1:]
                counted[inside] = True
            encoded.append((np.array(ids, np.int32), counted))
        return encoded

    def with_chat_template(self, template: str) -> "Pretrained":
        self._inner.chat_template = template
        return Pretrained(self.name, self._inner)

    def chat_template(self, *, with_tools: bool) -> str:
        return self._inner.get_chat_template(tools=[] if with_tools else None)

    def render_chat(self, messages: list[dict[str, Any]], open_answer: bool, /, **settings: Any) -> str:
        """A conversation as text; with `open_answer`, up to where the next answer begins."""
        text = self._inner.apply_chat_template(messages, tokenize=False, add_generation_prompt=open_answer, **settings)
        # Such a tokenizer encodes a control token in a turn as ordinary text, and gives no offsets when it does.
        if self._inner.sanitize_control_tokens:
            ids = self._inner.apply_chat_template(messages, add_generation_prompt=open_answer, **settings)["input_ids"]
            if ids != self.encode([text])[0].tolist():
                raise ValueError("a turn holds one of the template's control tokens")
        return text

    def control_tokens(self, text: str) -> list[str]:
        """The tokens in `text` that were added to the vocabulary whole, such as the marks of a chat."""
        added = [token for token in self._inner.get_added_vocab() if token.strip() and token in text]
        return re.findall("|".join(map(re.escape, sorted(added, key=len, reverse=True))), text) if added else []

    def save(self, folder: Path) -> None:
        self._inner.save_pretrained(folder)
