import pytest

from pipetrain.utils.errors import RefusedError


@pytest.mark.parametrize(
    ("name", "content", "columns", "expected"),
    [
        ("a.csv", "text,score\na,1.5\nb,\nc, -2\nd,1.25E+02\ne,NaN\n", {}, [1.5, -2, 125]),
        ("a.csv", "text;label\na;1,125\nb;\N{MINUS SIGN}0,5\nc;3\n", {}, [1.125, -0.5, 3]),
        ("a.jsonl", [{"text": "a", "label": -1}, {"text": "b", "label": [0.5]}], {}, [-1, 0.5]),
        ("a.jsonl", [{"text": "a", "labels": [1, 2]}, {"text": "b", "labels": "[3.  4.5]"}], {}, [[1, 2], [3, 4.5]]),
        ("a.csv", "text;score\na;1,5\nb;2\nTotal;3,5\nAverage:;1,75\n", {}, [1.5, 2]),
        ("a.csv", "text,score\na,1\nb,2\ntotal,2\nc,5\n", {}, [1, 2, 2, 5]),
        ("a.csv", "x,text,y\n1,a,2\n3,b,\n", {"label": ["y", "x"]}, [[2, 1]]),
    ],
)
def test_numbers_are_read_as_written(labelled, name, content, columns, expected):
    data, samples = labelled("regression", name, content, columns=columns)
    assert [sample["labels"] for sample in samples] == expected
    labels = data.collate([data.train[0]] * 3)["labels"]
    assert (str(labels.dtype), labels.tolist(), data.info.class_names) == ("torch.float32", expected[:1] * 3, None)


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        (["7", "1,234"], "line 3 has 1,234, so the comma may mark decimals or thousands"),
        (["0,5", "1.234"], "line 2 has 0,5, and .*line 3 has 1.234"),
        (["1", "1,234.5"], "line 3: the label '1,234.5' is not a number"),
        (["inf"], "line 2: the label 'inf' is not a number"),
        (["[1, 2]", "3"], "line 2 has 2 numbers, but .*line 3 has 1 number"),
    ],
)
def test_doubtful_numbers_are_refused(labelled, cells, cause):
    with pytest.raises(RefusedError, match=cause):
        labelled("regression", "a.csv", "text;label\n" + "".join(f"t;{cell}\n" for cell in cells))


def test_the_model_says_how_many_numbers_to_predict(labelled):
    settings = {"command": "predict", "classes": ("x", "y")}
    assert labelled("regression", "a.csv", "text\nt\n", **settings)[1][0]["labels"] == [0, 0]
    with pytest.raises(RefusedError, match=r"in the order \['x', 'y'\]"):
        labelled("regression", "a.csv", "text,x,y\nt,1,2\n", columns={"label": ["y", "x"]}, **settings)
