import json

import pytest

from pipetrain.utils.errors import RefusedError

MOODS = ("sad", "calm", "glad")


@pytest.fixture
def classes(load, write):
    """The classes, and each record's class, for a model with the classes `known`."""

    def find(labels, known=None, **config):
        stored = {"model_type": "bert"} | ({"id2label": dict(enumerate(known))} if known else {})
        model = {"name": str(write("model/config.json", json.dumps(stored)).parent), "config": config}
        path = write("a.csv", "text,label\n" + "".join(f"t,{label}\n" for label in labels))
        data = load("labelled", path, model=model, tokenizer="bytes")
        return data.info.class_names, [int(data.train[index]["labels"]) for index in range(len(data.train))]

    return find


@pytest.mark.parametrize(
    ("labels", "known", "config", "expected"),
    [
        ([2, 0, 1], MOODS, {}, (MOODS, [2, 0, 1])),
        ([2, 0], MOODS, {}, (MOODS, [2, 0])),
        ([1, 0], MOODS, {}, (("0", "1"), [1, 0])),
        ([1, 0], ("LABEL_0", "LABEL_1"), {}, (("0", "1"), [1, 0])),
        ([2, -1, 0, 1], MOODS, {}, (MOODS, [2, 0, 1])),
        ([2, -1, 0, 1], None, {}, (("0", "1", "2"), [2, 0, 1])),
        (["b", -1, "a", -100], None, {}, (("a", "b"), [1, 0])),
        ([1, -1], None, {}, (("-1", "1"), [1, 0])),
        ([1, -1, 0, -2], None, {}, (("-2", "-1", "0", "1"), [3, 1, 2, 0])),
        ([1, -1, 0], None, {"num_labels": 2}, (("0", "1"), [1, 0])),
        ([1, -1, 0], None, {"num_labels": 3}, (("-1", "0", "1"), [2, 0, 1])),
        ([1, -1, 0], ("1", "0", "-1"), {}, (("1", "0", "-1"), [0, 2, 1])),
        ([1, -1, 0], None, {"id2label": dict(enumerate(MOODS))}, (MOODS, [2, 0, 1])),
        (["glad", "sad"], None, {"id2label": dict(enumerate(MOODS))}, (MOODS, [2, 0])),
    ],
)
def test_classes_keep_their_meaning(classes, labels, known, config, expected):
    assert classes(labels, known, **config) == expected


def test_names_that_the_data_does_not_use_are_refused(classes):
    with pytest.raises(RefusedError, match=r"line 3: the label 'neg' is none of .*id2label"):
        classes(["pos", "neg"], id2label={0: "good", 1: "bad"})


def test_a_class_that_is_only_in_the_test_file_is_refused(load, write):
    write("set/test.csv", "text,label\nt,A\nt,c\n")
    with pytest.raises(RefusedError, match=r"test.csv, line 3: the class 'c' has samples to evaluate on but none"):
        load("labelled", write("set/train.csv", "text,label\nt,a\nt,b\n").parent)


@pytest.mark.parametrize(("known", "expected"), [(None, [2, 0]), (("glad", "calm", "sad"), [0, 2])])
def test_the_class_names_of_a_parquet_file_are_used(load, write, tmp_path, known, expected):
    datasets = pytest.importorskip("datasets")
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=list(MOODS)))
    datasets.Dataset.from_dict({"text": list("abc"), "label": [2, -1, 0]}, features).to_parquet(tmp_path / "a.parquet")
    model = {"config": {"model_type": "bert"} | ({"id2label": dict(enumerate(known))} if known else {})}
    data = load("labelled", tmp_path / "a.parquet", model=model)
    assert data.info.class_names == (known or MOODS)
    assert [int(data.train[index]["labels"]) for index in range(len(data.train))] == expected


@pytest.mark.parametrize("labels", [["glad", "calm", "sad"], ["glad", "calm"], [2, 1]])
def test_the_classes_of_a_builders_model_keep_their_outputs(load, write, labels):
    path = write("a.csv", "text,label\n" + "".join(f"t,{label}\n" for label in labels))
    context = {"built_config": lambda: {"id2label": dict(enumerate(MOODS))}}
    data = load("labelled", path, model={"kind": "custom"}, context=context)
    assert (data.info.class_names, [int(data.train[index]["labels"]) for index in (0, 1)]) == (MOODS, [2, 1])


def test_a_column_of_names_is_no_second_text(load, write):
    assert len(load("labelled", write("a.csv", "text,label,by\nt,a,Mary Ann Evans\nt,b,John Stuart Mill\n")).train) == 2
