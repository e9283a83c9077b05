import csv
import datetime
import json
import sys

import pytest

from pipetrain.data import DataRules
from pipetrain.data.io.text_files import MAX_RECORD
from pipetrain.utils.errors import RefusedError

ROWS = [("Très bon, café", "1"), ('He said "no"', "0"), ("two\nlines", "1")]
OBJECTS = [{"text": text, "label": int(label)} for text, label in ROWS]
CSV = 'text,label\n"Très bon, café",1\n"He said ""no""",0\n"two\nlines",1\n'
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in OBJECTS)
SAVED = {
    "clean.csv": CSV,
    "bom.csv": CSV.encode("utf-8-sig"),
    "utf16.csv": CSV.replace("\n", "\r\n").encode("utf-16"),
    "windows.CSV": CSV.replace("\n", "\r\n").encode("cp1252"),
    "mac.csv": CSV.replace("\n", "\r"),
    "semicolons.csv": 'sep=;\ntext;label\nTrès bon, café;1,0\n"He said ""no""";0,0\n"two\nlines";1,0\n',
    "title.csv": "Reviews, exported in March\n,\n" + CSV + "\n,\n  \n",
    "case.csv": CSV.replace("text,label", " TEXT , Label"),
    "spaces.csv": 'label, text\n1, "Très bon, café"\n0, "He said ""no"""\n1, "two\nlines"\n',
    "pandas.csv": ',text,label\n0,"Très bon, café",1.0\n1,"He said ""no""",0.0\n2,"two\nlines",1e+00\n',
    "joined.csv": CSV.replace('"two', '\ufefftext,label\n"two'),
    "excel.tsv": 'text\tlabel\nTrès bon, café\t1\n"He said ""no"""\t0\n"two\nlines"\t1\n',
    "unicode.txt": 'text\tlabel\r\nTrès bon, café\t1\r\nHe said "no"\t0\r\n"two\nlines"\t1\r\n'.encode("utf-16"),
    "clean.jsonl": JSONL,
    "powershell.jsonl": JSONL.replace("\n", "\r\n\r\n").replace("text", "Text").encode("utf-16"),
    "lines.json": JSONL,
    "array.jsonl": json.dumps(OBJECTS),
    "pretty.json": json.dumps(OBJECTS, indent=2).encode("utf-8-sig"),
    "wrapped.json": json.dumps({"version": 1, "data": OBJECTS}, indent=2),
    "wrapped_flat.json": json.dumps({"data": OBJECTS}) + "\n",
    "jq.jsonl": "\n".join(json.dumps(row, indent=2) for row in OBJECTS),
}


def rows(data):
    samples = [data.train[index] for index in range(len(data.train))]
    return [(bytes(row["input_ids"].tolist()).decode(), data.info.class_names[row["labels"]]) for row in samples]


@pytest.mark.parametrize("name", SAVED)
def test_records_read_the_same_however_they_were_saved(load, write, name):
    assert rows(load("labelled", write(name, SAVED[name]))) == ROWS


def test_parquet(load, write, tmp_path, monkeypatch):
    parquet, pyarrow = pytest.importorskip("pyarrow.parquet"), pytest.importorskip("pyarrow")
    parquet.write_table(pyarrow.Table.from_pylist(OBJECTS), tmp_path / "a.parquet")
    assert rows(load("labelled", tmp_path / "a.parquet")) == ROWS
    with pytest.raises(RefusedError, match=r"cut.parquet cannot be read"):
        load("labelled", write("cut.parquet", (tmp_path / "a.parquet").read_bytes()[:-9]))
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(RefusedError, match=r"pipetrain\[parquet\]"):
        load("labelled", tmp_path / "cut.parquet")


@pytest.mark.parametrize("texts", [['"Great" film', "dull"], ['"open', 'shut"'], ["fine", '"never shut']])
def test_stray_quotes_in_tsv_are_text(load, write, texts):
    path = write("a.tsv", f"sentence\tlabel\n{texts[0]}\ta\n{texts[1]}\tb\n")
    assert rows(load("labelled", path)) == list(zip(texts, "ab"))


@pytest.mark.parametrize("texts", [["def f():\n\treturn 1", "x"], ["a\tb\nc\nd", "x"], ["a\tb\nc", 'Say "hi"']])
def test_a_quoted_value_in_tsv_may_hold_tabs_and_lines(load, tmp_path, texts):
    with (tmp_path / "a.tsv").open("w", newline="") as file:
        csv.writer(file, delimiter="\t").writerows([("text", "label"), *zip(texts, "ab")])
    assert rows(load("labelled", tmp_path / "a.tsv")) == list(zip(texts, "ab"))


def test_columns_that_hold_no_text_are_listed_and_left(load, write):
    lines = [
        f"{n},Mon Apr 06 22:1{n}:45 2009,Ann Lee,https://a.example/{n},not so bad,t{n},{n % 2}\n" for n in range(4)
    ]
    path = write("a.csv", "id,date,author,url,label_text,text,label\n" + "".join(lines))
    data = load("labelled", path)
    assert rows(data) == [(f"t{n}", str(n % 2)) for n in range(4)]
    assert f"Files with unused columns 'id', 'date', 'author', 'url', 'label_text': 1 ({path})" in data.notes


def test_columns_can_be_named(load, write):
    path = write("a.csv", "text,Full Comment,verdict\nno,one,b\nno,two,a\n")
    data = load("labelled", path, columns={"text": "full_comment", "label": "Verdict"})
    assert rows(data) == [("one", "b"), ("two", "a")]
    with pytest.raises(RefusedError, match="Did you mean 'label'"):
        load("labelled", path, columns={"lable": "verdict"})


BROKEN = {
    "comma.csv": ('text,label\n"a\nb",1\nwell, no,0\n', "line 4: the row has 3 fields.*header on line 1 has 2"),
    "footer.csv": ("text,label\na,1\nb,0\n2 rows\n", "line 4: the row has 1 fields"),
    "short.csv": ("text,label,source\ngood,a,web\nwell, no\n", "line 3: the row has 2 fields"),
    "aliases.csv": ("text,class,category\na,1,x\n", "line 1: .*'class' and 'category' could each be the label"),
    "pair.csv": ("title,sentence,label\nWhy?,So.,1\n", "line 2: the column 'title' holds a second text"),
    "reply.jsonl": ('{"text": "Hi", "then": "How are you today?", "label": 1}', "the column 'then' holds a second"),
    "chinese.csv": ("text,甲,label\n好,今天天气很好啊,1\n", "the column '甲' holds a second text"),
    "minus.csv": ("text,label\na,0\nb,1\nc,-1\n", "line 4: the label -1 may be a class"),
    "quote.csv": ('text,label\na,1\n"open,0\nc,1\n', "line 3: a quoted value does not end"),
    "columns.csv": ("Title\nwords,verdict\na,1\n", r"line 2: .*found \['words', 'verdict'\].*data.columns"),
    "twice.csv": ("Text,TEXT,label\na,b,1\n", "line 1: .*could each be the text"),
    "fraction.csv": ("text,label\na,1\nb,0.5\n", "line 3: the label 0.5 is not a class"),
    "one.csv": ("text,label\na,1\nb,1\n", "at least two"),
    "header.csv": ("text,label\n", "is empty"),
    "sheet.xlsx": (b"PK\x03\x04", "Save a document or a spreadsheet as text or CSV"),
    "cut.jsonl": (JSONL[:-5], "line 3: not valid JSON"),
    "first.jsonl": (JSONL[:20] + "\n" + JSONL, "line 1: not valid JSON"),
    "key.jsonl": (JSONL + '{"text": "a"}', r"line 4: .*found \['text'\]"),
    "repeat.jsonl": (JSONL + '{"text": "a", "label": 0, "label": 1}', "line 4: .*two different values"),
    "list.jsonl": (JSONL + '{"text": "a", "label": [0, 1]}', "line 4: the label is a list"),
    "emoji.jsonl": (JSONL + '{"text": "\\ud83d", "label": 0}', "line 4: the text has half of a character"),
    "deep.json": ("[" * 100_000, "nested too deeply"),
    "comma.json": (json.dumps(OBJECTS, indent=1)[:-2] + ",\n]", r"line 1[34]: not valid JSON"),
    "numbers.json": ("[1, 2]", "record 1: a record must be a JSON object"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_broken_records_are_refused_with_their_place(load, write, name):
    content, message = BROKEN[name]
    with pytest.raises(RefusedError, match=f"{name}.*{message}"):
        load("labelled", write(name, content))


def test_record_length_has_a_limit_far_above_the_csv_modules(load, write):
    assert len(load("labelled", write("a.csv", CSV + "x" * 200_000 + ",0\n")).train) == 4
    with pytest.raises(RefusedError, match="line 6: a record is longer than the limit"):
        load("labelled", write("b.csv", CSV + "x" * MAX_RECORD + ",0\n"))


def test_all_that_is_left_out_is_counted_also_from_the_cache(load, write):
    path = write("a.csv", "Title\ntext,label\nlong text,Good\n\n,bad\nno label,\nok,good\nlonger text,bad\n")
    for _ in range(2):
        data = load("labelled", path, seq_len=4)
        assert rows(data) == [("long", "Good"), ("ok", "Good"), ("long", "bad")]
        assert {
            f"Lines above the header skipped: 1 ({path}, line 1)",
            f"Blank rows skipped: 1 ({path}, line 4)",
            f"Records dropped because they have no text: 1 ({path}, line 5)",
            f"Records dropped because they have no label: 1 ({path}, line 6)",
            f"Records cut to data.seq_len=4: 2 (first: {path}, line 3)",
        } <= set(data.notes)


def test_class_order(load, write):
    assert load("labelled", write("a.csv", "text,label\na,10\nb,2\nc,-3\n")).info.class_names == ("-3", "2", "10")
    folder = write("model/config.json", '{"model_type": "bert", "id2label": {"0": "YES", "1": "NO"}}').parent
    data = load("labelled", write("b.csv", "text,label\na,no\nb,yes\n"), model={"name": str(folder)})
    assert data.info.class_names == ("yes", "no")


def test_labelled_text_keeps_its_special_tokens_and_is_padded(load, write, word_tokenizer):
    data = load("labelled", write("a.csv", "text,label\na b c d,y\ne,x\n"), seq_len=5, tokenizer=word_tokenizer())
    assert {key: value.tolist() for key, value in data.collate([data.train[0], data.train[1]]).items()} == {
        "input_ids": [[2, 5, 6, 7, 3], [2, 9, 3, 0, 0]],
        "attention_mask": [[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]],
        "labels": [1, 0],
    }


def counted(sample):
    """The sample's bytes, and the same with _ where the loss does not count them."""
    labels = [ord("_") if label == -100 else label for label in sample["labels"].tolist()]
    return bytes(sample["input_ids"].tolist()), bytes(labels)


def chat(*turns):
    return {"messages": [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(turns)]}


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"prompt": "hi", "response": "yo"}, (b"hi\nyo\3", b"___yo\3")),
        ({"instruction": "add", "input": "1 2", "output": 3}, (b"add\n\n1 2\n3\3", b"_________3\3")),
        ({"input": "hi", "output": "yo", "system": "s"}, (b"s\nhi\nyo\3", b"_____yo\3")),
        (chat("a", "b", "c", "d", "e"), (b"a\nb\3c\nd\3", b"__b\3__d\3")),
        ({"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]}, (b"a\nb\3", b"__b\3")),
    ],
)
def test_only_answers_count(load, write, record, expected):
    assert counted(load("instruct", write("a.jsonl", json.dumps(record))).train[0]) == expected


def test_long_and_empty_instructions_are_counted(load, write):
    path = write("a.csv", "prompt,response\nhi,a long answer\na long prompt,no\nnothing,\nhi,yo\n")
    data = load("instruct", path, seq_len=8)
    batch = data.collate([data.train[0], data.train[1]])
    assert batch["labels"].tolist() == [[-100] * 3 + list(b"a lon"), [-100] * 3 + list(b"yo\3") + [-100] * 2]
    assert {
        f"Records cut to data.seq_len=8: 1 ({path}, line 2)",
        f"Records dropped because the prompt alone fills data.seq_len=8: 1 ({path}, line 3)",
        f"Records dropped because they have no response: 1 ({path}, line 4)",
    } <= set(data.notes)
    with pytest.raises(RefusedError, match=r"(?s)no record to train on.*prompt alone fills"):
        load("instruct", path, seq_len=2)


def test_a_chat_template_is_followed(load, write, word_tokenizer):
    from transformers import AutoTokenizer

    template = (
        "[CLS] {% for m in messages %}{{ m.role[0] }} {{ m.content }} [SEP] {% endfor %}"
        "{% if add_generation_prompt %}a {% endif %}"
    )
    folder, record = word_tokenizer(chat_template=template), chat("b c", "d", "e", "f g")
    sample = load("instruct", write("a.jsonl", json.dumps(record)), tokenizer=folder).train[0]
    tokenizer = AutoTokenizer.from_pretrained(folder)
    assert sample["input_ids"].tolist() == tokenizer.apply_chat_template(record["messages"], return_dict=False)
    assert tokenizer.decode(sample["labels"][sample["labels"] != -100]) == "d [SEP] f g [SEP]"


def test_pairs_for_seq2seq(load, write, word_tokenizer):
    path = write("a.tsv", "source\ttarget\na b c\td\n")
    sample = load("instruct", path, task="seq2seq", seq_len=4, tokenizer=word_tokenizer()).train[0]
    assert (sample["input_ids"].tolist(), sample["labels"].tolist()) == ([2, 5, 6, 3], [2, 8, 3])


def test_characters_get_special_tokens_for_instructions(load, write):
    data = load("instruct", write("a.csv", "prompt,response\na,b\n"), tokenizer="char")
    assert (data.train[0]["input_ids"].tolist(), data.info.vocab_size) == ([1, 0, 2, 4], 6)


def test_an_unknown_speaker_is_refused(load, write):
    with pytest.raises(RefusedError, match=r"turn 1 is .*narrator"):
        load("instruct", write("a.jsonl", '{"messages": [{"role": "narrator", "content": "a"}]}'))


@pytest.mark.parametrize(
    ("positions", "expected"),
    [(None, b"x" * 300 + b"\3"), (304, b"x" * 300 + b"\3"), (303, b"x" * 300), (20, b"x" * 17)],
)
def test_records_stay_whole_up_to_the_models_positions(load, write, positions, expected):
    path = write("a.csv", f"prompt,response\nhi,{'x' * 300}\n")
    data = load("instruct", path, context={"positions": lambda: positions})
    data.check_fits(256, positions)
    assert data.collate([data.train[0]])["labels"].tolist() == [[-100] * 3 + list(expected)]
    assert any(f"cut to the model's {positions} positions" in note for note in data.notes) == (len(expected) < 301)


def test_a_target_that_is_cut_gets_no_end_token(load, write, word_tokenizer):
    path = write("a.tsv", "source\ttarget\na\tb c d e\n")
    assert load("instruct", path, task="seq2seq", seq_len=4, tokenizer=word_tokenizer()).train[0][
        "labels"
    ].tolist() == [2, 6, 7, 8]


def test_the_samples_of_one_record_are_held_out_together(load, write):
    path = write("a.jsonl", "\n".join(json.dumps(chat(*turns)) for turns in ("ab", "cdefgh")))
    data = load("instruct", path, task="seq2seq", eval_fraction=0.25)
    assert (len(data.train), len(data.eval)) == (1, 3)


def test_the_longest_training_samples_are_known(load, write):
    path = write(
        "a.csv", "prompt,response\na,b\nlong prompt,b\na,long answer\nrather long,too long\n" + "held out" * 9 + ",b\n"
    )
    assert load("instruct", path, task="seq2seq", eval_fraction=0.2).longest == (3, 1, 2)


def test_a_template_is_told_the_day_on_which_the_run_began(load, write, word_tokenizer):
    template = "{{ strftime_now('%a')[0] | lower }} {% for m in messages %}{{ m.content }} [SEP] {% endfor %}"
    path, folder = write("a.jsonl", json.dumps(chat("a", "b"))), word_tokenizer(chat_template=template)
    for day, letter in [(5, "m"), (9, "f")]:
        data = load("instruct", path, tokenizer=folder, context={"rules": DataRules(day=datetime.date(2026, 1, day))})
        assert data.train[0]["input_ids"][0] == 5 + ord(letter) - ord("a")
