import json
import random

import pytest
import transformers

from pipetrain.config.schema import SourceConfig
from pipetrain.utils.errors import RefusedError


@pytest.mark.parametrize("family", ["bert", "roberta", "bytes"])
def test_a_pair_has_the_tokens_that_the_saved_tokenizer_gives(labelled, subwords, tmp_path, family):
    draw = random.Random(0)
    pairs = [[" ".join(draw.choices("abc", k=draw.randint(1, 8))) for _ in "12"] for _ in range(20)]
    records = [{"hypothesis": b, "premise": a, "label": at % 2} for at, (a, b) in enumerate(pairs)]
    tokenizer = family if family == "bytes" else subwords(family)[0]
    data, samples = labelled("text_classification", "a.jsonl", records, tokenizer=tokenizer, seq_len=12)
    data.save_tokenizer(tmp_path / "saved")
    assert json.loads((tmp_path / "saved/tokenizer.json").read_text())["truncation"] is None
    saved = transformers.AutoTokenizer.from_pretrained(tmp_path / "saved")
    for at, (pair, sample) in enumerate(zip(pairs, samples, strict=True)):
        assert sample == {**saved(*pair, truncation=True, max_length=12, return_attention_mask=False), "labels": at % 2}
    assert ("token_type_ids" in samples[0]) == (family == "bert")
    assert any(note.startswith("Records cut to data.seq_len=12") for note in data.notes)


def test_a_model_without_token_types_gets_none(labelled, subwords):
    settings = {"tokenizer": subwords("bert")[0], "model": {"config": {"model_type": "distilbert"}}}
    assert "token_type_ids" not in labelled("regression", "a.csv", "text,text_pair,label\na,b,1\n", **settings)[1][0]


@pytest.mark.parametrize(
    ("header", "columns", "expected"),
    [
        ("Sentence 1,sentence2", {}, b"a\3b"),
        ("sentence,question", {}, b"b\3a"),
        ("x,y", {"text": "y", "text_pair": "x"}, b"b\3a"),
        ("question1,question2", {"text": "question2"}, b"b"),
    ],
)
def test_the_columns_of_a_pair_are_found(labelled, header, columns, expected):
    samples = labelled("regression", "a.csv", f"{header},label\na,b,1\n", columns=columns)[1]
    assert bytes(samples[0]["input_ids"]) == expected


def test_a_text_is_never_left_out_unasked(labelled, load, write):
    with pytest.raises(RefusedError, match="the column 'answer' holds a third text"):
        labelled("regression", "a.csv", "question,context,answer,label\na,b,c,1\n")
    paths = write("a.csv", "text,text_pair,label\na,b,1\n"), write("b.csv", "text,label\na,1\n")
    for files in ({"path": list(paths)}, {"path": [], "sources": [SourceConfig(str(path)) for path in paths]}):
        with pytest.raises(RefusedError, match=r"a.csv, line 2 has a pair of texts, but .*b.csv, line 2 has one"):
            load("labelled", task="regression", **files)


@pytest.mark.parametrize(
    ("task", "files", "expected"),
    [
        ("token_classification", ["words,tags\na b,O X\n", "words,tags\na b,B O\n"], [[1, -100, 2], [0, -100, 1]]),
        ("multi_label", ["text,b,c\nt,1,0\n", "text,labels\nt,a;c\n"], [[0, 1, 0], [1, 0, 1]]),
        ("regression", ["text,score\nt,0.5\n", "text;label\nt;1,5\n"], [0.5, 1.5]),
    ],
)
def test_the_sources_of_a_mixture_share_their_labels(load, write, task, files, expected):
    sources = [SourceConfig(str(write(f"{at}.csv", content))) for at, content in enumerate(files)]
    data = load("labelled", [], task=task, sources=sources)
    assert data.collate([data.train[0], data.train[1]])["labels"].tolist() == expected
