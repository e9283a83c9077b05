"""`pipetrain data`, in this process."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from pipetrain.cli.main import main
from pipetrain.trainer import data_preview

ROWS = """
import itertools


def rows():
    return [{"input_ids": [104, 105, 33], "labels": [-100, 105, 33], "weight": 0.5}] * 5


def stream(count=None):
    for at in itertools.islice(itertools.count(), count):
        yield {"input_ids": [97 + at % 26] * 2, "labels": [-100, 97 + at % 26]}
"""


@pytest.fixture
def show(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(data_preview, "_MEASURED", 30)
    Path("shown_rows.py").write_text(ROWS)

    def show(arguments, status=0, **files):
        for name, records in files.items():
            Path(f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        assert main(["data", *arguments.split()]) == status
        assert not Path("outputs").exists()
        return capsys.readouterr()[bool(status)]

    return show


def test_it_shows_counted_tokens_columns_lengths_and_losses(show):
    records = [{"question": "q" * size, "answer": "yes", "id": 1} for size in (1, 3, 13, 20)]
    shown = show("data=instruct data.path=a.jsonl data.seq_len=16 data.eval_fraction=0", a=records)
    assert "Sample 1: 6 tokens, 4 counted\n    q\\n\n  + yes\\x03\n" in shown
    assert "Columns of a.jsonl: uses 'question' as prompt, 'answer' as response; leaves 'id'" in shown
    assert "In all 3 training samples:\n  Tokens in a sequence: fewest 6, median 8, " in shown
    assert "Counted in all: 10 of 30 tokens (33.3%)" in shown
    assert (
        "cut to data.seq_len=16: 1 (a.jsonl, line 3)" in shown and "fills data.seq_len=16: 1 (a.jsonl, line 4)" in shown
    )
    assert "Nothing is dropped" not in shown


def test_text_stays_text(show):
    record = {"prompt": "\x1b[2J[bold]:smile:\n  + \u202e\\n", "response": "x" * 500 + "end", "\x1b]0;": 1}
    shown = show("data=instruct data.path=a.jsonl data.seq_len=null", a=[record])
    assert "\n    \\x1b[2J[bold]:smile:\\n  + \\u202e\\\\n\\n\n" in shown
    assert shown.replace("\n", "").isprintable() and "x [...] x" in shown and "xend\\x03\n" in shown


def test_a_mixture_of_pairs_shows_both_sides_of_each_source(show):
    a, b = ([{"prompt": name, "chosen": "good", "rejected": "bad"}] * 40 for name in "ab")
    shown = show("data=preference data.sources=[{path:a.jsonl},{path:b.jsonl}] data.packing=true", a=a, b=b)
    assert "Sample 1 of a.jsonl, chosen: 7 tokens, 5 counted\n    a\\n\n  + good\\x03\n" in shown
    assert "Sample 1 of b.jsonl, rejected: 6 tokens, 4 counted\n    b\\n\n  + bad\\x03\n" in shown
    assert "In a random 30 training samples" in shown and "The largest sample of all has 7 tokens" in shown
    assert "Nothing is dropped or cut" in shown and len(shown.splitlines()) < 30


def test_classes(show):
    records = [{"text": "fine", "label": "good"}] * 2 + [{"text": "poor", "label": "bad"}]
    shown = show("data=labelled data.path=a.jsonl model.task=text_classification data.eval_fraction=0", a=records)
    assert "Classes: good 2, bad 1" in shown and "Sample 3: 4 tokens\n    poor\n  + class bad\n" in shown
    for name in ("cat", "dog"):
        Path("photos", name).mkdir(parents=True)
        Image.new("RGB", (4, 4)).save(f"photos/{name}/1.png")
    shown = show("data=images data.path=photos model.task=image_classification data.image_size=2")
    assert "Sample 2:\n    pixel_values: float32 [1, 3, 2, 2]: -1 -1 -1 -1 -1 -1 -1 -1 ...\n  + class dog\n" in shown


def test_running_text_and_ids(show):
    Path("a.txt").write_text("abcdefgh")
    assert "4 counted\n  + abcd\n" in show("data.path=a.txt data.seq_len=4 data.tokenizer=char")
    assert "8 tokens, 4 counted\n    abcd\n  + efgh\n" in show("data.path=a.txt data.seq_len=4 model.task=seq2seq")
    assert "Counted in all: 1 of 8 tokens" in show("data.path=a.txt data.seq_len=8 model.task=masked_lm")
    np.save("ids.npy", [[7, 300, 9]] * 2)
    assert "3 counted\n  + 7 300 9\n" in show("data=tokens data.path=ids.npy data.tokenizer=auto")


def test_a_users_dataset(show):
    shown = show("data.train={_target_:shown_rows.rows} data.max_samples=2")
    assert "Sample 2: 3 tokens, 2 counted\n    h\n  + i!\n    weight: float32 [1]: 0.5\n" in shown
    assert "In all 2 training samples" in shown


@pytest.mark.parametrize(("count", "read"), [("null", "the first 30"), (2, "all 2")])
def test_a_stream(show, count, read):
    shown = show(f"data.train={{_target_:shown_rows.stream,count:{count}}}")
    assert f"In {read} training samples" in shown and "Sample 2: 2 tokens, 1 counted\n    b\n  + b\n" in shown


def test_a_models_folder_needs_no_weights(show):
    Path("model").mkdir()
    Path("model/config.json").write_text('{"model_type": "gpt2", "n_positions": 8, "n_layer": 1, "vocab_size": 256}')
    records = [{"prompt": "q", "response": "a long answer"}]
    shown = show("model.name=model train.init_from=absent data=instruct data.path=a.jsonl", a=records)
    assert "Records cut to the model's 8 positions: 1" in shown


def test_refusals(show):
    assert "a.jsonl does not exist" in show("data.path=a.jsonl", status=2)
    assert "takes no -m" in show("-m data.seq_len=8,9", status=2)
