import json
import random
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from pipetrain.data.io import arrow_files, conll
from pipetrain.data.io.read_stats import ReadStats
from pipetrain.data.splits import Splits, sort_files
from pipetrain.utils.errors import RefusedError


def texts(dataset):
    return [bytes(dataset[index]["input_ids"].tolist()).decode() for index in range(len(dataset or ()))]


@pytest.fixture
def folder(write, tmp_path):
    """Each file holds its own name as the text of two records."""

    def fill(names):
        for name in names.split():
            write(f"set/{name}", "".join(json.dumps({"text": name, "label": label}) + "\n" for label in "ab"))
        return tmp_path / "set"

    return fill


@pytest.mark.parametrize(
    ("trained", "evaluated", "unused"),
    [
        ("train.jsonl", "test.jsonl", ""),
        ("data/train-00000-of-00002.json data/train-00001-of-00002.json", "data/validation-0.json", "data/test-0.json"),
        ("Train/a.jsonl Train/b.jsonl", "Dev/a.jsonl", "dataset_info.json sample_submission.json"),
        ("wiki.train.jsonl", "wiki.valid.jsonl", "wiki.test.jsonl"),
        ("train_sft-1.jsonl", "test_sft-1.jsonl", ""),
        ("trainset.jsonl", "TestData.jsonl", ""),
        ("train.jsonl", "validation_matched.jsonl validation_other.jsonl", "test_matched.jsonl"),
        ("reviews.jsonl", "reviews_test.jsonl", ""),
        ("a.jsonl b.jsonl", "test.jsonl", "dataset_info.json"),
        ("more.jsonl train.jsonl", "", ""),
        ("train/a.jsonl train/the_test_of_time.jsonl", "test/night_train.jsonl", ""),
        ("train/a_train.jsonl", "train/a_valid.jsonl", "test/b.jsonl"),
        ("license_plates_train.jsonl", "license_plates_test.jsonl", ""),
        ("contest.jsonl emma.jsonl the_test_of_time.jsonl the_train_robbery.jsonl", "", ""),
    ],
)
@pytest.mark.parametrize("pattern", ["", "**/*.json*"])
def test_a_folder_is_split_as_its_names_say(load, folder, trained, evaluated, unused, pattern):
    data = load("labelled", folder(f"{trained} {evaluated} {unused}") / pattern)
    assert (texts(data.train)[::2], texts(data.eval)[::2]) == (trained.split(), evaluated.split())
    assert not unused or any(name in note for note in data.notes for name in unused.split())


def test_files_that_the_user_names_are_trained_on(load, folder):
    root = folder("train.jsonl test.jsonl dev/test-1.jsonl")
    assert texts(load("labelled", [root / "train.jsonl", root / "test.jsonl"]).train)[::2] == [
        "train.jsonl",
        "test.jsonl",
    ]
    assert texts(load("labelled", root / "test*").train)[::2] == ["test.jsonl"]
    assert texts(load("labelled", [root / "train*", root / "test*"]).eval)[::2] == ["test.jsonl"]


@pytest.mark.parametrize(
    ("names", "message"),
    [("train.jsonl test.jsonl all.jsonl", "all.jsonl, which may be either"), ("test.jsonl", "only")],
)
def test_an_unclear_folder_is_refused(load, folder, names, message):
    with pytest.raises(RefusedError, match=message):
        load("labelled", folder(names))


@pytest.mark.parametrize("test", ["id,text\n1,secret\n", "text,label\nsecret,-1\n", "text,label\n"])
def test_a_test_file_without_answers_gives_way_to_a_share_of_the_training_file(load, write, test):
    write("set/test.csv", test)
    data = load("labelled", write("set/train.csv", "text,label\na,0\nb,1\nc,0\nd,1\n").parent, eval_fraction=0.5)
    assert (texts(data.train), texts(data.eval)) == (["a", "b"], ["c", "d"])


def test_text_and_tokens_are_split_too(load, write, tmp_path):
    for name, text in {"train.txt": "aaaa", "valid.txt": "bb", "test.txt": "cc", "README.md": "dd"}.items():
        write(f"text/{name}", text)
        write(f"tokens/{name.replace('txt', 'bin')}", np.array(list(text.encode()), "u2").tobytes())
    for kind in ("text", "tokens"):
        data = load(kind, tmp_path / kind, seq_len=2, eval_fraction=0.5, token_dtype="uint16")
        assert (texts(data.train), texts(data.eval)) == (["aa", "aa"], ["bb"])
    data = load("text", tmp_path / "text", seq_len=2, tokenizer="char")
    assert data.eval[0]["input_ids"].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("trained", "evaluated"),
    [("train.de", "test.de"), ("train/a.md train/b.txt", "test/c.md"), ("train/a.py", "test/a.py")],
)
def test_text_is_split_whatever_its_suffix(load, write, tmp_path, trained, evaluated):
    for name in (*trained.split(), evaluated, "train.log"):
        write(f"set/{name}", "e\n" if name == evaluated else "t\n")
    data = load("text", tmp_path / "set", seq_len=2)
    assert (texts(data.train), texts(data.eval)) == (["t\n"] * len(trained.split()), ["e\n"])


@pytest.mark.parametrize("suffix", [*arrow_files.SUFFIXES, *conll._SUFFIXES])
def test_a_test_file_of_any_format_is_held_out_beside_a_file_of_no_split(suffix):
    train, test, other = (Path(name + suffix) for name in ("train", "test", "corpus"))
    assert sort_files({path: path for path in (other, test)}, ReadStats()) == Splits([other], [test])
    with pytest.raises(RefusedError, match="which may be either"):
        sort_files({path: path for path in (train, test, other)}, ReadStats())


def test_a_file_whose_records_are_of_several_splits_is_refused(load, write):
    rows = "text,label,split\na,0,train\nb,1,train\n"
    assert texts(load("labelled", write("a.csv", rows)).train) == ["a", "b"]
    with pytest.raises(RefusedError, match="line 4: the column 'split' marks records as test, train"):
        load("labelled", write("b.csv", rows + "c,0,test\n"))


def test_masks_beside_token_ids_are_not_trained_on(load, tmp_path):
    for name in ("input_ids", "attention_mask"):
        np.save(tmp_path / f"{name}.npy", np.ones((2, 4), int))
    with pytest.raises(RefusedError, match=r"attention_mask.npy seems to go with the token ids"):
        load("tokens", tmp_path / "*.npy")


def test_source_code_has_no_splits(load, write):
    write("code/train.py", "a\n")
    assert texts(load("text", write("code/test.py", "b\n").parent, seq_len=2).train) == ["b\n", "a\n"]


@pytest.mark.parametrize("seed", range(5))
def test_the_end_of_each_class_is_held_out(load, write, seed):
    draw = random.Random(seed)
    sizes = {name: draw.choice([1, 2, 10, 40]) for name in "abcd"}
    classes = [name for name, size in sizes.items() for _ in range(size)]
    if seed % 2:
        draw.shuffle(classes)
    seen, rows = Counter(), []
    for name in classes:
        rows.append(f"{name}{seen[name]}")
        seen[name] += 1
    data = load(
        "labelled", write("a.csv", "text,label\n" + "".join(f"{row},{row[0]}\n" for row in rows)), eval_fraction=0.1
    )
    kept = {1: 1, 2: 1, 10: 9, 40: 36}
    assert texts(data.train) == [row for row in rows if int(row[1:]) < kept[sizes[row[0]]]]
    assert texts(data.eval) == [row for row in rows if int(row[1:]) >= kept[sizes[row[0]]]]
