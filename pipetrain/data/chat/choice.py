"""The tokenizer and the chat template that a config means for its chats."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path

from jinja2 import TemplateSyntaxError

from pipetrain.config.paths import missing
from pipetrain.data.chat.samples import ChatSamples
from pipetrain.data.context import SourceContext
from pipetrain.data.io.files import reading
from pipetrain.data.tokenizers.choice import choose_tokenizer
from pipetrain.data.tokenizers.tokenizer import Pretrained, Tokenizer
from pipetrain.utils.encoding import decode
from pipetrain.utils.errors import RefusedError, refusing


def choose_samples(
    context: SourceContext, files: Sequence[Path], texts: Iterable[str], notes: list[str]
) -> ChatSamples:
    """The arguments are those of `choose_tokenizer`."""
    data, pairs = context.data, context.model.task == "seq2seq"
    for key in ("chat_template", "train_on_prompts"):
        if pairs and getattr(data, key):
            raise RefusedError(f"data.{key} is for causal models: with seq2seq, the prompt is the encoder's input.")
    tokenizer = choose_tokenizer(context, files, texts, notes)
    if data.chat_template is not None:
        tokenizer = _with_template(tokenizer, data.chat_template)
    samples = ChatSamples(tokenizer, pairs=pairs, day=context.rules.day, counts_prompts=data.train_on_prompts)
    if data.chat_template is not None:
        samples.style = "data.chat_template"
        if not samples.template_has_end_token:
            notes.append(
                f"data.chat_template ends an answer with none of the special tokens of {tokenizer.name}, so the model "
                "will not learn to stop. {{ eos_token }} writes the end token"
            )
    return samples


def _with_template(tokenizer: Tokenizer, setting: str) -> Pretrained:
    if tokenizer.name == "char":
        raise RefusedError("data.chat_template writes characters that data.tokenizer=char may lack. Use bytes instead.")
    source, text = ("data.chat_template", setting) if _is_jinja(setting) else (setting, _read(setting))
    templated = tokenizer.with_chat_template(text)
    try:
        templated.render_chat([{"role": "user", "content": "?"}], True)
    except TemplateSyntaxError as error:
        raise RefusedError(f"{source}, line {error.lineno}: not valid Jinja: {error.message}") from None
    except Exception:  # it may ask more of a chat, and each record will tell
        pass
    return templated


def _is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text


def _read(name: str) -> str:
    path = Path(name).expanduser()
    with reading(path):
        if not path.exists():
            raise RefusedError(f"{missing('data.chat_template', path)} Give a Jinja file, or text that has {{{{ }}}}.")
        text = decode(path.read_bytes(), path)
    if path.suffix.lower() == ".json":  # such as another model's tokenizer_config.json
        with refusing(f"data.chat_template: {path} must be an object with one template under chat_template"):
            text = "" + json.loads(text)["chat_template"]
    if not _is_jinja(text):
        raise RefusedError(f"data.chat_template: {path} is not a Jinja template, as it has no {{{{ }}}}.")
    return text
