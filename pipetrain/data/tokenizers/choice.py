"""Which tokenizer a config means, and opening it."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pipetrain.config.schema import DataConfig, ModelConfig
from pipetrain.config.tasks import OF_WHOLE_TEXTS
from pipetrain.data.context import SourceContext
from pipetrain.data.io.cache import Writer, cached
from pipetrain.data.model_name import Location, NamedModel, resolve_name, stored_config
from pipetrain.data.tokenizers.tokenizer import OWN_MARK, Bytes, Characters, Pretrained, Tokenizer
from pipetrain.utils.errors import RefusedError

_VOCABULARY_FILES = ("tokenizer*", "vocab.*", "*.model")
_MAX_BYTES_VOCABULARY = 1024  # models of bytes round 256 up and add special tokens; vocabularies of subwords are larger


def known_tokenizer(data: DataConfig, model: ModelConfig, pretrained: tuple[str, ...] = ()) -> Tokenizer | None:
    """The tokenizer that the config names or the model brings, if that is settled without reading any text.

    `pretrained` says where the transformers models inside a `model._target_` were loaded from.
    """
    setting = data.tokenizer
    if setting == "char":
        return None
    if setting == "bytes":
        return Bytes()
    if setting != "auto":
        tokenizer = _open("data.tokenizer", Location(setting), model.trust_remote_code)
        if tokenizer is None:
            raise RefusedError(
                f"data.tokenizer={setting} has no tokenizer files. Use bytes, char, a hub name or a folder."
            )
        return tokenizer
    key = "model.name" if model.kind == "hf" else "model"
    opened = (_open(key, named.tokenizer, model.trust_remote_code) for named in _models(model, pretrained))
    found = list({tokenizer.fingerprint: tokenizer for tokenizer in opened if tokenizer}.values())
    if len(found) > 1:
        raise RefusedError(
            f"The model is built from {' and '.join(tokenizer.name for tokenizer in found)}, whose tokenizers differ. "
            f"Say which one reads the text, as in data.tokenizer={found[0].name}."
        )
    return found[0] if found else None


def choose_tokenizer(
    context: SourceContext, files: Sequence[Path], texts: Iterable[str], notes: list[str], *, specials: bool = True
) -> Tokenizer:
    """Only `char` reads `texts`, those of `files`. It has padding, end and mask tokens only with `specials`."""
    tokenizer: Tokenizer
    if context.data.tokenizer == "char":
        tokenizer = Characters(
            set("".join(context.pooled("alphabet", _find_alphabet(context, files, texts)))), specials
        )
    else:
        tokenizer = known_tokenizer(context.data, context.model, context.pretrained()) or _bytes(context, notes)
    if context.model.task in OF_WHOLE_TEXTS and (reads_last := _reads_last_position(context)) is not None:
        tokenizer.pads_left = reads_last
    return tokenizer


def _find_alphabet(context: SourceContext, files: Sequence[Path], texts: Iterable[str]) -> str:
    def build(writer: Writer) -> dict[str, Any]:
        alphabet: set[str] = set()
        for text in texts:
            alphabet.update(text)
            writer.advance(len(text))
        return {"alphabet": "".join(sorted(alphabet))}

    entry = cached(
        files,
        ["alphabet", context.of_eval_files().reading_settings(), context.model.task],
        build,
        "Finding the characters of",
    )
    return entry.metadata["alphabet"]


def _reads_last_position(context: SourceContext) -> bool | None:
    """Whether a classifier needs its padding on the left; None for one that is not transformers' own.

    The others read the first token or the last that is not padding. Many have absolute positions, which padding on
    the left would shift, although their tokenizers ask for it for the sake of generating.
    """
    if context.model.kind != "hf":
        return None
    from transformers import CONFIG_MAPPING

    settings = context.model_settings()
    if (family := str(settings.get("model_type"))) not in CONFIG_MAPPING:
        return None
    return settings.get("summary_type", getattr(CONFIG_MAPPING[family], "summary_type", None)) == "last"


def _bytes(context: SourceContext, notes: list[str]) -> Bytes:
    """For a model without a tokenizer, unless it was trained with one."""
    pretrained = context.pretrained()
    for named in _models(context.model, pretrained) if context.rules.version > 1 else ():
        name, stored = named.base.name, {}
        with suppress(RefusedError):  # a builder may give its model any name
            stored = stored_config(named.base)
        size = (stored.get("text_config") or stored).get("vocab_size") or 0
        if (pretrained or context.model.pretrained) and size > _MAX_BYTES_VOCABULARY:
            raise RefusedError(
                f"{name} was trained with a vocabulary of {size:,} tokens, but has no tokenizer files. Name the "
                "tokenizer that it was trained with in data.tokenizer, or set data.tokenizer=bytes."
            )
        notes.append(f"{name} has no tokenizer, so the text is read as bytes; data.tokenizer names one")
    return Bytes()


def _models(model: ModelConfig, pretrained: tuple[str, ...]) -> list[NamedModel]:
    if model.kind == "hf" and model.name:
        return [resolve_name(model)]
    return [NamedModel(Location(name)) for name in dict.fromkeys(pretrained)]


def _open(key: str, source: Location, trust_remote_code: bool) -> Pretrained | None:
    inner = open_tokenizer(key, source.name, trust_remote_code, source.revision)
    return None if inner is None else Pretrained(source.name, inner)


def open_tokenizer(key: str, name: str, trust_remote_code: bool, revision: str | None = None) -> Any:
    """One of transformers, or None for a model that comes without a tokenizer."""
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
            is_own = OWN_MARK in get_tokenizer_config(source, revision=revision)
            opener: Any = PreTrainedTokenizerFast if is_own else AutoTokenizer
            inner = opener.from_pretrained(source, revision=revision, trust_remote_code=trust_remote_code)
        except (ValueError, KeyError):
            config = AutoConfig.from_pretrained(source, revision=revision, trust_remote_code=False)
            if type(config) not in TOKENIZER_MAPPING:
                return None  # not a model of text
            raise
    except Exception as error:
        raise RefusedError(
            f"{key}={name}: its tokenizer cannot be loaded. Check the name or the folder, or set data.tokenizer to "
            f"bytes, char or another model.\n{type(error).__name__}: {error}"
        ) from None
    # Without vocabulary files, transformers makes up a tokenizer that has only special tokens.
    return inner if len(inner) > len(inner.all_special_ids) + 1 else None
