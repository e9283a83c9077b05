import pytest

from pipetrain.utils.errors import RefusedError

FLAGS = [[1, 0, 1], [0, 1, 0], [0, 0, 0], [1, 0, 0]]


def records(*labels):
    return [{"text": "t", "labels": label} for label in labels]


@pytest.mark.parametrize(
    ("name", "content", "classes"),
    [
        ("a.jsonl", records(["c", "a"], ["b"], [], None, ["a", "a"]), "abc"),
        ("a.jsonl", records([0, 2], [1], [], [0]), "012"),
        ("a.jsonl", records(*FLAGS), "012"),
        ("a.jsonl", records("1 0 1", "0,1,0", "[0. 0. 0.]", [True, False, False]), "012"),
        ("a.jsonl", records("a, c", "b", "", "a,"), "abc"),
        ("a.jsonl", records("a c", "b", "", "a"), "abc"),
        ("a.jsonl", records("0,2", 1, "[]", "0"), "012"),
        ("a.jsonl", records("['a' 'c']", "['b']", "[]", '["a"]'), "abc"),
        ("a.jsonl", records("x, y|z z", "y b", "", "x, y"), ("x, y", "y b", "z z")),
        ("a.csv", "id,text,z,a,m\n0,t,1,0,1\n1,t,0,1.0,0\n2,t,0,0,FALSE\n3,t,,,\n4,t,1,0,0\n", "zam"),
    ],
)
def test_every_form_gives_the_same_flags(labelled, name, content, classes):
    data, samples = labelled("multi_label", name, content)
    assert (data.info.class_names, [sample["labels"] for sample in samples]) == (tuple(classes), FLAGS)
    labels = data.collate([data.train[0], data.train[1]])["labels"]
    assert (str(labels.dtype), labels.tolist()) == ("torch.float32", FLAGS[:2])


def test_parquet_files_name_their_classes(labelled, tmp_path):
    datasets = pytest.importorskip("datasets")
    labels = datasets.List(datasets.ClassLabel(names=list("zam")))
    features = datasets.Features(text=datasets.Value("string"), labels=labels)
    datasets.Dataset.from_list(records([0, 1], [1, 0]), features).to_parquet(tmp_path / "a.parquet")
    datasets.Dataset.from_list([{"text": "t", "z": 1, "a": True, "m": 0.0}] * 2).to_parquet(tmp_path / "b.parquet")
    for name in ("a.parquet", "b.parquet"):
        data, samples = labelled("multi_label", tmp_path / name, None)
        assert (data.info.class_names, [at["labels"] for at in samples]) == (tuple("zam"), [[1, 1, 0]] * 2)


def test_the_columns_of_the_classes_can_be_listed_and_a_test_file_may_lack_them(labelled, write):
    write("set/test.csv", "text\nt\n")
    folder = write("set/train.csv", "text,a,seen,b\nt,1,1,0\nt,0,1,0\n").parent
    data, samples = labelled("multi_label", folder, None, columns={"label": ["b", "a"]})
    assert (data.info.class_names, samples[0]["labels"], data.eval) == (("b", "a"), [0, 1], None)


@pytest.mark.parametrize(
    ("command", "name", "content", "expected"),
    [
        ("eval", "a.csv", "text,a,z\nt,1,0\n", [0, 1, 0]),
        ("eval", "a.jsonl", records([0, 1]), [1, 1, 0]),
        ("eval", "a.jsonl", records("m m"), [0, 0, 1]),
        ("eval", "a.jsonl", records("a z"), [1, 1, 0]),
        ("predict", "a.csv", "text,seen\nt,1\n", [0, 0, 0]),
    ],
)
def test_an_evaluation_keeps_the_models_classes(labelled, command, name, content, expected):
    assert (
        labelled("multi_label", name, content, command=command, classes=("z", "a", "m m"))[1][0]["labels"] == expected
    )


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "text,a,b\nt,1,0\nt,0,1\nt,1,2\n", "line 4: the column 'b' is '2', but must be 0 or 1"),
        ("a.csv", "text,a,b\nt,1,0\nt,,1\n", "line 3: the column 'a' is empty"),
        ("a.jsonl", records([1, 0, 1], [1, 0]), "line 1 has 3, and .*line 2 has 2"),
        ("a.jsonl", records("a;b", "a,b"), "line 2: 'a,b' seems to be several classes"),
        ("a.jsonl", records([0.3, 0.7]), "the label 0.3 is not a class"),
    ],
)
def test_doubtful_labels_are_refused(labelled, name, content, cause):
    with pytest.raises(RefusedError, match=cause):
        labelled("multi_label", name, content)
