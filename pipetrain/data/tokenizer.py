"""Tokenizers: bytes, characters, or one from transformers."""

import functools
import hashlib
import json
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pipetrain.config.schema import Config, ModelConfig
from pipetrain.data.facts import DataFacts
from pipetrain.data.vocabulary import OWN_MARK, keep_class, save_vocabulary
from pipetrain.errors import RefusedError

_VOCABULARY_FILES = ("tokenizer*", "vocab.*", "*.model")
_MAX_BYTES_VOCABULARY = 1024  # models of bytes round 256 up and add special tokens; vocabularies of subwords are larger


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
    has_chat_template = False

    @abstractmethod
    def encode(self, texts: list[str]) -> list[np.ndarray]:
        """Each text's ids, with no special tokens added."""

    @abstractmethod
    def save(self, folder: Path) -> None: ...

    def encode_targets(self, texts: list[str]) -> list[np.ndarray]:
        """The same for what a decoder writes, which may be in another language."""
        return self.encode(texts)

    @property
    def target_prefix(self) -> Sequence[int]:
        return self.prefix

    @property
    def target_suffix(self) -> Sequence[int]:
        return self.suffix

    def encode_passages(self, passages: list[Passage]) -> list[tuple[np.ndarray, np.ndarray]]:
        """The ids of each whole text, and which of them lie in a span, be it only in part.

        Without offsets, a place in the text is found by encoding the text up to it.
        """
        encoded = []
        for (text, spans), ids in zip(passages, self.encode([passage.text for passage in passages])):
            counted = np.zeros(len(ids), bool)
            for start, end in spans:
                before, through = self.encode([text[:start], text[:end]])
                counted[_shared(before, ids) : min(_shared(through, ids) + 1, len(through))] = True
            encoded.append((ids, counted))
        return encoded

    def chat_template(self, *, with_tools: bool) -> str:
        raise TypeError(f"{self.name} has no chat template")

    def render_chat(self, messages: list[dict[str, Any]], open_answer: bool, /, **settings: Any) -> str:
        """A conversation as text; with `open_answer`, up to where the next answer begins."""
        raise TypeError(f"{self.name} has no chat template")

    def control_tokens(self, text: str) -> list[str]:
        """The tokens in `text` that were added to the vocabulary whole, such as the marks of a chat."""
        return []

    def ending(self) -> list[int]:
        return [] if self.eos_id is None else [self.eos_id]

    def padding_id(self) -> int:
        """Padding is masked out, so any token will do where the tokenizer has none for it."""
        return (self.eos_id or 0) if self.pad_id is None else self.pad_id

    def facts(self) -> DataFacts:
        return DataFacts(self.vocab_size, self.pad_id, end_token_ids=tuple(self.ending()))


def _shared(first: np.ndarray, second: np.ndarray) -> int:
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
        save_vocabulary(folder, tokens, self.special_ids, byte_fallback=True)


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
        save_vocabulary(folder, self._tokens, self.special_ids, byte_fallback=False)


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

    def _special_tokens(self, side: str) -> tuple[list[int], list[int]]:
        """Those before and after a `text` or a `text_target`."""
        # A text that this tokenizer surely knows, even if it has only a few characters.
        ordinary = [index for index in range(min(self.vocab_size, 200)) if index not in self.special_ids]
        probe = self._inner(
            **{side: self._inner.decode(ordinary[-20:])}, return_special_tokens_mask=True, verbose=False
        )
        ids, added = probe["input_ids"], probe["special_tokens_mask"]
        return (ids[: added.index(0)], ids[len(ids) - added[::-1].index(0) :]) if 0 in added else ([], [])

    @functools.cached_property
    def _around_targets(self) -> tuple[list[int], list[int]]:
        try:
            return self._special_tokens("text_target")
        except (KeyError, ValueError, TypeError) as error:
            raise RefusedError(
                f"The tokenizer of {self.name} cannot encode a target, which may be for want of a target language: "
                f"{error!r}. Save it with its src_lang and tgt_lang set, and name that folder in data.tokenizer."
            ) from None

    @property
    def target_prefix(self) -> Sequence[int]:
        return self._around_targets[0]

    @property
    def target_suffix(self) -> Sequence[int]:
        return self._around_targets[1]

    def _call(self, **arguments: Any) -> Any:
        try:
            return self._inner(**arguments, add_special_tokens=False, return_attention_mask=False, verbose=False)
        except Exception as error:
            raise RefusedError(
                f"The tokenizer of {self.name} cannot encode the data, which may have characters that it has never "
                f"seen: {error}. Remove them, or choose another data.tokenizer."
            ) from None

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        return [np.array(ids, np.int32) for ids in self._call(text=texts)["input_ids"]]

    def encode_targets(self, texts: list[str]) -> list[np.ndarray]:
        return [np.array(ids, np.int32) for ids in self._call(text_target=texts)["input_ids"]]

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

    def chat_template(self, *, with_tools: bool) -> str:
        return self._inner.get_chat_template(tools=[] if with_tools else None)

    def render_chat(self, messages: list[dict[str, Any]], open_answer: bool, /, **settings: Any) -> str:
        text = self._inner.apply_chat_template(messages, tokenize=False, add_generation_prompt=open_answer, **settings)
        # Such a tokenizer encodes a control token in a turn as ordinary text, and gives no offsets when it does.
        if self._inner.sanitize_control_tokens:
            ids = self._inner.apply_chat_template(messages, add_generation_prompt=open_answer, **settings)["input_ids"]
            if ids != self.encode([text])[0].tolist():
                raise ValueError("a turn holds one of the template's control tokens")
        return text

    def control_tokens(self, text: str) -> list[str]:
        added = [token for token in self._inner.get_added_vocab() if token.strip() and token in text]
        return re.findall("|".join(map(re.escape, sorted(added, key=len, reverse=True))), text) if added else []

    def save(self, folder: Path) -> None:
        self._inner.save_pretrained(folder)
        keep_class(folder)


def known_tokenizer(config: Config, pretrained: tuple[str, ...] = ()) -> Tokenizer | None:
    """The tokenizer that the config names or the model brings, if that is settled without reading any text.

    `pretrained` says where the transformers models inside a `model._target_` were loaded from.
    """
    setting, model = config.data.tokenizer, config.model
    if setting == "char":
        return None
    if setting == "bytes":
        return Bytes()
    if setting != "auto":
        tokenizer = _open("data.tokenizer", setting, model.trust_remote_code)
        if tokenizer is None:
            raise RefusedError(
                f"data.tokenizer={setting} has no tokenizer files. Use bytes, char, a hub name or a folder."
            )
        return tokenizer
    key = "model.name" if model.kind == "hf" else "model"
    opened = (_open(key, name, model.trust_remote_code) for name in _model_names(config, pretrained))
    found = list({tokenizer.fingerprint: tokenizer for tokenizer in opened if tokenizer}.values())
    if len(found) > 1:
        raise RefusedError(
            f"The model is built from {' and '.join(tokenizer.name for tokenizer in found)}, whose tokenizers differ. "
            f"Say which one reads the text, as in data.tokenizer={found[0].name}."
        )
    return found[0] if found else None


def choose_tokenizer(
    config: Config, alphabet: Callable[[], str], notes: list[str], pretrained: tuple[str, ...] = ()
) -> Tokenizer:
    """`alphabet` reads the data for its characters, and is called only for `char`."""
    tokenizer = _choose(config, alphabet, notes, pretrained)
    if config.model.task == "text_classification" and (reads_last := _reads_last_position(config.model)) is not None:
        tokenizer.pads_left = reads_last
    return tokenizer


def _reads_last_position(model: ModelConfig) -> bool | None:
    """Whether a classifier needs its padding on the left; None for one that is not transformers' own.

    The others read the first token or the last that is not padding. Many have absolute positions, which padding on
    the left would shift, although their tokenizers ask for it for the sake of generating.
    """
    if model.kind != "hf":
        return None
    from transformers import CONFIG_MAPPING

    settings = (_stored_config(model.name) if model.name else {}) | dict(model.config)
    if (family := str(settings.get("model_type"))) not in CONFIG_MAPPING:
        return None
    return settings.get("summary_type", getattr(CONFIG_MAPPING[family], "summary_type", None)) == "last"


def _choose(config: Config, alphabet: Callable[[], str], notes: list[str], pretrained: tuple[str, ...]) -> Tokenizer:
    if config.data.tokenizer == "char":
        plain = config.data.kind == "text" and config.model.task == "causal_lm"
        return Characters(alphabet(), specials=not plain)
    if tokenizer := known_tokenizer(config, pretrained):
        return tokenizer
    for name in _model_names(config, pretrained):
        stored = _stored_config(name)
        size = (stored.get("text_config") or stored).get("vocab_size") or 0
        if (pretrained or config.model.pretrained) and size > _MAX_BYTES_VOCABULARY:
            raise RefusedError(
                f"{name} was trained with a vocabulary of {size:,} tokens, but has no tokenizer files. Name the "
                "tokenizer that it was trained with in data.tokenizer, or set data.tokenizer=bytes."
            )
        notes.append(f"{name} has no tokenizer, so the text is read as bytes; data.tokenizer names one")
    return Bytes()


def _model_names(config: Config, pretrained: tuple[str, ...]) -> list[str]:
    model = config.model
    return [model.name] if model.kind == "hf" and model.name else list(dict.fromkeys(pretrained))


def _stored_config(name: str) -> dict[str, Any]:
    """Empty if config.json cannot be read: building the model says why."""
    from transformers import PreTrainedConfig

    try:
        return PreTrainedConfig.get_config_dict(os.path.expanduser(name))[0]
    except (OSError, ValueError):
        return {}


def _open(key: str, name: str, trust_remote_code: bool) -> Pretrained | None:
    """None for a model that comes without a tokenizer."""
    path = Path(name).expanduser()
    if path.is_file():
        path = path.parent
    if path.is_dir() and not any(any(path.glob(pattern)) for pattern in _VOCABULARY_FILES):
        return None
    from transformers import AutoConfig, AutoTokenizer, PreTrainedTokenizerFast
    from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING, get_tokenizer_config

    source = str(path) if path.is_dir() else name
    try:
        try:
            # For a few families AutoTokenizer forces their usual class, which would misread bytes and char.
            opener: Any = PreTrainedTokenizerFast if OWN_MARK in get_tokenizer_config(source) else AutoTokenizer
            inner = opener.from_pretrained(source, trust_remote_code=trust_remote_code)
        except (ValueError, KeyError):
            if type(AutoConfig.from_pretrained(source, trust_remote_code=False)) not in TOKENIZER_MAPPING:
                return None  # not a model of text
            raise
    except Exception as error:
        raise RefusedError(
            f"{key}={name}: its tokenizer cannot be loaded. Check the name or the folder, or set data.tokenizer to "
            f"bytes, char or another model.\n{type(error).__name__}: {error}"
        ) from None
    # Without vocabulary files, transformers makes up a tokenizer that has only special tokens.
    return Pretrained(name, inner) if len(inner) > len(inner.all_special_ids) + 1 else None
