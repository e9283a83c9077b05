import json

import pytest


@pytest.fixture
def labelled(load, write):
    """The data of a file, and its samples as lists."""

    def read(task, name, content, **settings):
        if isinstance(content, list):
            content = "".join(json.dumps(record) + "\n" for record in content)
        path = write(name, content) if content else name
        if command := settings.pop("command", None):
            settings["context"] = {"command": command, "class_names": settings.pop("classes", None)}
            path, settings["eval_path"] = [], str(path)
        data = load("labelled", path, task=task, **settings)
        samples = map(data.train.__getitem__, range(len(data.train)))
        return data, [{key: value.tolist() for key, value in sample.items()} for sample in samples]

    return read


@pytest.fixture
def subwords(tmp_path):
    """Saves a BERT or RoBERTa tokenizer that cuts most words into several tokens."""

    def save(family):
        import transformers

        if family == "bert":
            words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abc.", "##a", "##b", "##c", "ab"]
            tokenizer = transformers.BertTokenizer({word: at for at, word in enumerate(words)})
        else:
            words = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", *"abc.Ġ", "Ġa", "Ġb", "Ġc", "Ġ."]
            merges = [tuple(word) for word in words[-4:]]
            tokenizer = transformers.RobertaTokenizer({word: at for at, word in enumerate(words)}, merges)
        tokenizer.save_pretrained(tmp_path / family)
        return str(tmp_path / family), tokenizer

    return save
