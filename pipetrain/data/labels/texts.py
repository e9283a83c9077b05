"""A record's text, or its pair of texts."""

import inspect
import itertools
import re
from collections.abc import Iterator
from typing import Any

from pipetrain.data.context import SourceContext
from pipetrain.data.io.columns import Columns, plain
from pipetrain.data.io.records import Record
from pipetrain.data.token_rows import fit
from pipetrain.data.tokenizers.tokenizer import Tokenizer
from pipetrain.utils.errors import RefusedError

ROLES = ("text", "text_pair")
LOOKED_AT = 50  # records of a file, to tell what its columns hold
_PAIRS = (
    *((f"{word}{a}", f"{word}{b}") for word in ("text", "sentence", "question") for a, b in ("12", "ab")),
    ("premise", "hypothesis"),
    ("claim", "evidence"),
    *itertools.product(("question", "query"), ("sentence", "passage", "context", "document", "answer")),
)
_FURTHER_TEXT = re.compile(
    r"(text|sentence|question)(pair|[ab123])|question|query|premise|hypothesis|claim|context|passage|title|aspect"
)


def text_columns(*label_names: str) -> Columns:
    return Columns(
        forms=(("text", "label"),),
        aliases={"text": ("sentence", "review", "content"), "text_pair": (), "label": label_names},
        optional=("text_pair",),
        together=tuple(dict(zip(ROLES, names)) for names in _PAIRS),
        predicted=("label",),
    )


def without_further_text(records: Iterator[Record], context: SourceContext) -> Iterator[Record]:
    """The label may be about a text that is left out, and the rest would train without a sign of trouble."""
    first = list(itertools.islice(records, LOOKED_AT))
    is_open = context.rules.version > 1 and "text" not in context.data.columns
    for name in dict.fromkeys(name for record in first for name in record.unused) if is_open else ():
        cells = {cell: at for at in first if isinstance(cell := at.unused.get(name), str) and cell.strip()}
        if "text_pair" in first[0].values:  # such data sets come with parse trees and explanations
            ordinal, is_text = "third", any(plain(name) in pair for pair in (ROLES, *_PAIRS))
        else:  # a column of class names repeats itself
            ordinal, is_text = "second", sum(map(_is_prose, cells)) > len(first) / 2
        if cells and (is_text or _FURTHER_TEXT.fullmatch(plain(name))):
            cell, record = next(iter(cells.items()))
            raise RefusedError(
                f"{record.where}: the column {name!r} holds a {ordinal} text ({cell[:40]!r}). Say what to train on: "
                "one text with data.columns.text=NAME, or two with 'data.columns={text:NAME,text_pair:NAME}'."
            )
    return itertools.chain(first, records)


def _is_prose(cell: str) -> bool:
    """Unlike an id, a name, a date or an address."""
    words = cell.split()
    spelt = [word for word in words if re.fullmatch(r"\W*[^\W\d_]+(\W[^\W\d_]+)?\W*", word)]
    has_no_spaces = len(re.findall(r"[\u0e00-\u0e7f\u3040-\u30ff\u4e00-\u9fff]", cell)) >= 6  # Thai, Japanese, Chinese
    is_name = len(words) <= 4 and cell.istitle()
    return has_no_spaces or (len(spelt) >= 3 and len(spelt) > len(words) / 2 and not is_name)


def encode(
    context: SourceContext, tokenizer: Tokenizer, inputs: list[dict[str, Any]]
) -> Iterator[tuple[dict[str, Any], bool]]:
    firsts = [each["text"] for each in inputs]
    if "text_pair" in inputs[0]:
        yield from tokenizer.encode_pairs(firsts, [each["text_pair"] for each in inputs], context.max_tokens)
        return
    for whole in tokenizer.encode(firsts):
        ids, cut = fit(whole, tokenizer.prefix, tokenizer.suffix, context.max_tokens)
        yield {"input_ids": ids}, cut


def takes_token_types(context: SourceContext) -> bool:
    """False where a transformers classifier is known to have no use for them, whatever its tokenizer gives."""
    from transformers import CONFIG_MAPPING, MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING

    settings = context.model_settings()
    if (family := str(settings.get("model_type"))) not in CONFIG_MAPPING:
        return True
    model: Any = MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING.get(CONFIG_MAPPING[family], None)
    has_argument = model is None or "token_type_ids" in inspect.signature(model.forward).parameters
    return has_argument and settings.get("type_vocab_size") not in (0, 1)
