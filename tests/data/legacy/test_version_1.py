"""A resumed run keeps the samples of the release that began it. The digests are those that release 6a176f7 gave."""

import hashlib
import io
import json
from datetime import date
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from pipetrain.data import DataRules
from pipetrain.trainer.resuming import record_rules, recorded_rules
from pipetrain.utils.errors import RefusedError

TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }} {% if loop.last and m.role == 'assistant' %}z {% endif %}"
    "{{ m.content }} [SEP] {% endfor %}{% if add_generation_prompt %}a {% endif %}"
)
WORDS = " ".join("abcdefghijklmnopqrstuvwxyz"[number * number % 26] for number in range(20_000))
TURNS = [("system", "s"), ("human", "a b"), ("gpt", "c"), ("user", "d"), ("assistant", WORDS[:400])]
RECORDS = [
    {"instruction": "a", "question": "q", "input": "b", "output": WORDS[:400], "history": [["c", "d"]]},
    {"instruction": WORDS[:400], "output": "e"},
    {"source": "f", "problem": "g", "answer": "h", "label": False},
    {"conversations": [{"from": role, "value": text, "weight": 0} for role, text in TURNS]},
    {"messages": [{"role": "user", "content": [{"text": "i"}]}, {"role": "assistant", "content": "j"}]},
]


def saved(save):
    stream = io.BytesIO()
    save(stream)
    return stream.getvalue()


def image(value):
    return saved(lambda stream: Image.fromarray(np.arange(4, dtype="u2").reshape(2, 2) * value).save(stream, "png"))


CHATS = {"train.jsonl": "\n".join(map(json.dumps, RECORDS)), "test.jsonl": json.dumps(RECORDS[0])}
TEXT = {"train.txt": WORDS, "test.txt": "t e s t " * 100}
LABELS = "question,sentence,label,more\n" + "".join(f"q,{WORDS[: 90 * n]}x,{n // 2 - 1}\n" for n in range(8))
WIDE = np.arange(99_000, 99_300, dtype="u4")
CASES = {
    "chats": ("instruct", CHATS, {}),
    "chats in characters": ("instruct", CHATS, {"tokenizer": "char"}),
    "chats in words": ("instruct", CHATS, {"tokenizer": None}),
    "chats with a template": ("instruct", CHATS, {"tokenizer": TEMPLATE}),
    "chats as pairs": ("instruct", CHATS, {"tokenizer": None, "task": "seq2seq"}),
    "text": ("text", TEXT, {}),
    "text in words": ("text", TEXT, {"tokenizer": None}),
    "text as pairs": ("text", TEXT, {"tokenizer": None, "task": "seq2seq"}),
    "labels": ("labelled", {"train.csv": LABELS, "dev.csv": LABELS}, {}),
    "rows": ("tokens", {"a.npy": saved(lambda stream: np.save(stream, np.arange(800).reshape(4, 200)))}, {}),
    "bare ids": ("tokens", {"train.bin": WIDE.tobytes(), "val.bin": (WIDE - 90_000).tobytes()}, {}),
    "images": (
        "images",
        {f"{name}/{n}.png": image(300 * n) for name in ("train", "test") for n in (1, 2)},
        {"image_size": 2},
    ),
}
DIGESTS = {
    "chats": "54c524f9c12b069a",
    "chats in characters": "a70b4e95f9a305dd",
    "chats in words": "100caeda871e3436",
    "chats with a template": "eedc9d327f8c57fe",
    "chats as pairs": "6c8bdf0c47d0ac9a",
    "text": "4dd7ea327cb47214",
    "text in words": "ec5c59b890c8d8e8",
    "text as pairs": "e01fa12a89b827ff",
    "labels": "a0dfabe12588383b",
    "rows": "686344761d8627db",
    "bare ids": "1a6a805a10f42597",
    "images": "159caf3e3875007c",
}


def digest_of(name, load, write, word_tokenizer, **more):
    kind, files, settings = CASES[name]
    for file, content in files.items():
        folder = write(f"set/{file}", content).parents[file.count("/")]
    if settings.get("tokenizer", "char") != "char":
        settings = settings | {"tokenizer": word_tokenizer(chat_template=settings["tokenizer"], padding_side="left")}
    data = load(kind, folder, eval_fraction=0.25, **settings, **more)
    batches = [[data.collate([part[index]]) for index in range(len(part))] for part in (data.train, data.eval)]
    text = json.dumps([batches, data.info.class_names, data.info.vocab_size], default=lambda tensor: tensor.tolist())
    return hashlib.sha256(text.encode()).hexdigest()[:16]


@pytest.mark.parametrize("name", CASES)
def test_version_1_makes_the_samples_that_it_made(name, load, write, word_tokenizer):
    assert digest_of(name, load, write, word_tokenizer, context={"rules": DataRules(version=1)}) == DIGESTS[name]


@pytest.mark.parametrize("version", [2, 3, 5])
def test_rules_that_this_release_lacks_are_refused(version):
    index = SimpleNamespace(settings={"data.kind": "text"})
    with pytest.raises(RefusedError, match=f"step_3 made its samples by version {version}.*train.init_from"):
        recorded_rules(SimpleNamespace(path="step_3", state={"data_version": version}, index=index), date.today())


def test_an_old_run_keeps_the_length_that_its_recipe_no_longer_sets(load, write):
    first = SimpleNamespace(state={}, index=SimpleNamespace(settings={"data.seq_len": 200}))
    later = SimpleNamespace(state=record_rules(recorded_rules(first, date.today())), index=SimpleNamespace(settings={}))
    path = write("a.jsonl", json.dumps(RECORDS[0]))
    for checkpoint in (first, later):
        assert (
            len(load("instruct", path, context={"rules": recorded_rules(checkpoint, date.today())}).train[0]["labels"])
            == 200
        )
