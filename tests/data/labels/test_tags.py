import functools
import random

import pytest

from pipetrain.utils.errors import RefusedError

SENTENCES = [
    {"tokens": ["#Al", "ran", ","], "ner_tags": ["B", "O", "O"]},
    {"tokens": ["[", "Bo's", "]"], "ner_tags": ["O", "B", "O"]},
]
SPELT = [("#Al ran ,", "B O O"), ("[ Bo's ]", "O B O")]
UNIVERSAL = "".join(
    f"# text = {words}\n1-2\tboth"
    + "\t_" * 8
    + "\n"
    + "".join(f"{at}\t{word}\t_\t{tag}" + "\t_" * 6 + "\n" for at, word, tag in zip("123", words.split(), tags.split()))
    + "\n"
    for words, tags in SPELT
)
FILES = {
    "a.jsonl": SENTENCES,
    "text.jsonl": [record | {"text": "as written", "pos_tags": [1, 2, 3]} for record in SENTENCES],
    "spaces.csv": "text;labels\n#Al ran ,;B O O\n[ Bo's ];O B O\n",
    "commas.tsv": "sentence\tword_labels\n#Al ran ,\tB,O,O\n\n[ Bo's ]\tO, B, O\n",
    "python.tsv": "words\ttags\n" + "".join(f"{at['tokens']}\t{at['ner_tags']}\n" for at in SENTENCES),
    "numpy.csv": "words;tags\n['#Al' 'ran' ','];['B' 'O' 'O']\n['[' \"Bo's\" ']'];[O B O]\n",
    "rows.csv": "Sentence #;Word;Tag\nS 1;#Al;B\n;ran;O\n;,;O\nS 2;[;O\n;Bo's;B\n;];O\n",
    "a.conll": "-DOCSTART- -X- O\n\n#Al N B\nran  V O\n, , O\n\n\n[ ( O\nBo's N B\n] ) O",
    "a.txt": "# id 7\r\n#Al\tB\r\nran\tO\r\n,\tO\t\r\n\t\r\n[\tO\r\nBo's\tB\r\n]\tO\r\n",
    "header.tsv": "tag\ttoken\nB\t#Al\nO\tran\nO\t,\n\nO\t[\nB\tBo's\nO\t]\n",
    "a.conllu": UNIVERSAL,
}


@pytest.fixture
def tagged(labelled):
    return functools.partial(labelled, "token_classification")


def spelt(data, samples):
    names = data.info.class_names
    return [(bytes(at["input_ids"]).decode(), " ".join(names[n] for n in at["labels"] if n >= 0)) for at in samples]


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_samples(tagged, name):
    data, samples = tagged(name, FILES[name])
    assert spelt(data, samples) == SPELT
    assert [at for at, label in enumerate(samples[0]["labels"]) if label != -100] == [0, 4, 8]


def test_a_parquet_file_names_its_tags(tagged, tmp_path):
    datasets = pytest.importorskip("datasets")
    tags = datasets.List(datasets.ClassLabel(names=["O", "unused", "B"]))
    features = datasets.Features(tokens=datasets.List(datasets.Value("string")), ner_tags=tags)
    columns = {"tokens": [at["tokens"] for at in SENTENCES], "ner_tags": [[2, 0, 0], [0, 2, 0]]}
    datasets.Dataset.from_dict(columns, features).to_parquet(tmp_path / "a.parquet")
    data, samples = tagged(tmp_path / "a.parquet", None)
    assert (data.info.class_names, spelt(data, samples)) == (("O", "unused", "B"), SPELT)


def test_a_folder_of_column_files_is_split_and_a_column_can_be_chosen(tagged, write):
    write("set/dev.txt", "z V O\n")
    data, samples = tagged(write("set/train.txt", FILES["a.conll"]).parent, None, columns={"label": "2"})
    assert (spelt(data, samples)[0][1], len(data.eval)) == ("N V ,", 1)


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_only_a_words_first_token_counts(tagged, subwords, family):
    draw, (folder, tokenizer) = random.Random(0), subwords(family)
    sentences = [["".join(draw.choices("abc.", k=draw.randint(1, 3))) for _ in range(n % 7 + 2)] for n in range(30)]
    records = [{"words": words, "tags": [len(word) - 1 for word in words]} for words in sentences]
    _, samples = tagged("a.jsonl", records, tokenizer=folder, seq_len=10)
    for record, sample in zip(records, samples, strict=True):
        text = " ".join(record["words"])
        found = tokenizer(text, truncation=True, max_length=10)
        starts = [at for at in range(len(text)) if at == 0 or text[at - 1] == " "]
        tags = dict(zip(map(found.char_to_token, starts), record["tags"]))
        assert sample == {
            "input_ids": found.input_ids,
            "labels": [tags.get(at, -100) for at in range(len(found.input_ids))],
        }


def test_words_to_predict_on_need_no_tags(tagged, subwords):
    settings = {"command": "predict", "classes": ("O", "B"), "tokenizer": subwords("bert")[0], "seq_len": 6}
    data, samples = tagged("a.jsonl", [{"words": ["cc", "\u200b", "b", "aa", "c"]}, {"words": []}], **settings)
    assert [sample["labels"] for sample in samples] == [[-100, 0, -100, 0, 0, -100], [-100, -100]]
    assert data.eval_record(0) == {"words": ["cc", "\u200b", "b", "aa", "c"], "positions": [1, None, 3, 4, None]}
    assert tagged("a.txt", "a\nb\n\nc\n", **settings)[0].eval_record(1)["words"] == ["c"]
    assert tagged("b.txt", "a B\nb B\n", **settings | {"command": "eval"})[1][0]["labels"] == [-100, 1, 1, -100]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "words,tags\na b,O B\na b c,O B\n", "line 3: the record has 3 words but 2 tags"),
        ("a.csv", "words,tags\na b,[0 ... 1]\n", "line 2: .*was shortened"),
        ("a.csv", "words,tags\n" + "a,O\nb,B\n" * 6, "each record has one word"),
        ("a.conll", "a O\nb B\nNew York B\n", "line 3: the line has 3 columns, but most have 2"),
        ("a.conll", "a\nb\n", "none is known to hold the tags"),
        ("a.conll", "1 a O x\n2 b B y\n", "none is known to hold the tags"),
    ],
)
def test_broken_files_are_refused(tagged, name, content, cause):
    with pytest.raises(RefusedError, match=cause):
        tagged(name, content)
