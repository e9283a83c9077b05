"""Tokenizers: bytes, characters, or one from transformers."""

import hashlib
import json
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pipetrain.config.schema import Config
from pipetrain.data.facts import DataFacts
from pipetrain.errors import RefusedError

_VOCABULARY_FILES = ("tokenizer*", "vocab.*", "*.model")
_OWN_MARK = "made_by_pipetrain"
_MAX_BYTES_VOCABULARY = 1024  # models of bytes round 256 up and add special tokens; vocabularies of subwords are larger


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
    has_chat_template = False

    @abstractmethod
    def encode(self, texts: list[str]) -> list[np.ndarray]:
        """Each text's ids, with no special tokens added."""

    @abstractmethod
    def save(self, folder: Path) -> None: ...

    def render_chat(self, messages: list[dict[str, str]], open_answer: bool) -> str:
        """A conversation as text; with `open_answer`, up to where the next answer begins."""
        raise TypeError(f"{self.name} has no chat template")

    def ending(self) -> list[int]:
        return [] if self.eos_id is None else [self.eos_id]

    def padding_id(self) -> int:
        """Padding is masked out, so any token will do where the tokenizer has none for it."""
        return (self.eos_id or 0) if self.pad_id is None else self.pad_id

    def facts(self) -> DataFacts:
        return DataFacts(self.vocab_size, self.pad_id)


class Bytes(Tokenizer):
    """UTF-8 bytes. The control codes NUL, ETX and SUB are the special tokens, so 256 ids are enough."""

    name = fingerprint = "bytes"
    vocab_size = 256
    pad_id, eos_id, mask_id = 0x00, 0x03, 0x1A
    special_ids = (0x00, 0x03, 0x1A)

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def save(self, folder: Path) -> None:
        _save_vocabulary(self, [f"<0x{byte:02X}>" for byte in range(256)], folder, byte_fallback=True)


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
        _save_vocabulary(self, self._tokens, folder, byte_fallback=False)


def _save_vocabulary(tokenizer: Tokenizer, tokens: list[str], folder: Path, *, byte_fallback: bool) -> None:
    import tokenizers
    from tokenizers import decoders

    # The unknown token is in no vocabulary, so an unseen character is an error, where BPE would drop it.
    vocabulary = {token: index for index, token in enumerate(tokens)}
    saved = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="<unk>", byte_fallback=byte_fallback))
    saved.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    saved.save(str(folder / "tokenizer.json"))
    ids = {"pad_token": tokenizer.pad_id, "eos_token": tokenizer.eos_id, "mask_token": tokenizer.mask_id}
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        _OWN_MARK: True,
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
        **{role: tokens[index] for role, index in ids.items() if index is not None},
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
        self.has_chat_template = bool(inner.chat_template)
        # A text that this tokenizer surely knows, even if it has only a few characters.
        known = inner.decode(
            [index for index in range(min(self.vocab_size, 200)) if index not in self.special_ids][-20:]
        )
        probe = inner(known, return_special_tokens_mask=True, verbose=False)
        ids, added = probe["input_ids"], probe["special_tokens_mask"]
        if 0 in added:
            self.prefix, self.suffix = ids[: added.index(0)], ids[len(ids) - added[::-1].index(0) :]
        rules = inner.backend_tokenizer.to_str() if inner.is_fast else sorted(inner.get_vocab().items())
        described = [type(inner).__name__, rules, inner.chat_template, inner.special_tokens_map]
        self.fingerprint = hashlib.blake2b(repr(described).encode()).hexdigest()

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        try:
            encoded = self._inner(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
        except Exception as error:
            raise RefusedError(
                f"The tokenizer of {self.name} cannot encode the data, which may have characters that it has never "
                f"seen: {error}. Remove them, or choose another data.tokenizer."
            ) from None
        return [np.array(ids, np.int32) for ids in encoded["input_ids"]]

    def render_chat(self, messages: list[dict[str, str]], open_answer: bool) -> str:
        return self._inner.apply_chat_template(messages, tokenize=False, add_generation_prompt=open_answer)

    def save(self, folder: Path) -> None:
        self._inner.save_pretrained(folder)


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
    if config.data.tokenizer == "char":
        plain = config.data.kind == "text" and config.model.task == "causal_lm"
        return Characters(alphabet(), specials=not plain)
    if tokenizer := known_tokenizer(config, pretrained):
        return tokenizer
    for name in _model_names(config, pretrained):
        if (pretrained or config.model.pretrained) and (size := _stored_vocab_size(name)) > _MAX_BYTES_VOCABULARY:
            raise RefusedError(
                f"{name} was trained with a vocabulary of {size:,} tokens, but has no tokenizer files. Name the "
                "tokenizer that it was trained with in data.tokenizer, or set data.tokenizer=bytes."
            )
        notes.append(f"{name} has no tokenizer, so the text is read as bytes; data.tokenizer names one")
    return Bytes()


def _model_names(config: Config, pretrained: tuple[str, ...]) -> list[str]:
    model = config.model
    return [model.name] if model.kind == "hf" and model.name else list(dict.fromkeys(pretrained))


def _stored_vocab_size(name: str) -> int:
    """0 if config.json states none, or cannot be read: building the model says why."""
    from transformers import PreTrainedConfig

    try:
        stored, _ = PreTrainedConfig.get_config_dict(os.path.expanduser(name))
    except (OSError, ValueError):
        return 0
    return (stored.get("text_config") or stored).get("vocab_size") or 0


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
            opener: Any = PreTrainedTokenizerFast if _OWN_MARK in get_tokenizer_config(source) else AutoTokenizer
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
