import pytest

from pipetrain.config.schema import DataConfig, ModelConfig
from pipetrain.data import SourceContext, load_data


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PIPETRAIN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.fixture
def load():
    def load(kind, path, *, task=None, model=None, eval_fraction=0, context=None, **settings):
        task = task or {"labelled": "text_classification", "images": "image_classification"}.get(kind, "causal_lm")
        path = [str(one) for one in path] if isinstance(path, list) else str(path)
        data = DataConfig(kind=kind, path=path, eval_fraction=eval_fraction, **settings)
        return load_data(SourceContext(data, ModelConfig(task=task, **(model or {})), **(context or {})))

    return load


@pytest.fixture
def word_tokenizer(tmp_path):
    """Saves a BERT-like tokenizer: [PAD] 0, [UNK] 1, [CLS] 2, [SEP] 3, [MASK] 4, then a to z from 5."""

    def save(name="words", letters="abcdefghijklmnopqrstuvwxyz", **settings):
        import tokenizers
        from transformers import PreTrainedTokenizerFast

        specials = {f"{role}_token": f"[{role.upper()}]" for role in ("pad", "unk", "cls", "sep", "mask")}
        vocabulary = {token: index for index, token in enumerate([*specials.values(), *letters])}
        inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[UNK]"))
        inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        inner.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
        PreTrainedTokenizerFast(tokenizer_object=inner, **specials, **settings).save_pretrained(tmp_path / name)
        return str(tmp_path / name)

    return save
