"""The data of `pipetrain eval` and `pipetrain predict`."""

import json

import numpy as np
import pytest

from pipetrain.config.schema import DataConfig, ModelConfig, SourceConfig
from pipetrain.data import SourceContext, load_data
from pipetrain.data.model_name import saved_classes
from pipetrain.utils.errors import RefusedError

MOODS = ("sad", "calm", "glad")


def read(command, kind, classes=None, model=None, **settings):
    task = {"labelled": "text_classification", "images": "image_classification"}.get(kind, "causal_lm")
    paths = {key: str(settings[key]) for key in ("path", "eval_path") if key in settings}
    data, model = DataConfig(kind=kind, **settings | paths), ModelConfig(task=task, **(model or {}))
    return load_data(SourceContext(data, model, command=command, class_names=classes))


def rows(samples, key="labels"):
    return [samples[index][key].tolist() for index in range(len(samples))]


def table(labels):
    return "text,label\n" + "".join(f"t{at},{label}\n" for at, label in enumerate(labels))


@pytest.mark.parametrize("command", ["eval", "predict"])
@pytest.mark.parametrize("kind", ["text", "tokens", "instruct", "preference", "labelled"])
def test_the_evaluation_samples_are_those_of_training(write, tmp_path, command, kind):
    record = {"prompt": "p", "response": "r", "chosen": "a", "rejected": "b"} if kind != "labelled" else {}
    lines = (json.dumps(record | {"text": f"t{at}", "label": at % 3} if kind[0] in "tl" else record) for at in range(9))
    path = write("a.jsonl", "\n".join(lines))
    if kind == "tokens":
        np.save(path := tmp_path / "a.npy", np.arange(90))
    for files in ({"path": path, "eval_fraction": 0.3}, {"path": path, "eval_path": path}):
        trained = read("train", kind, seq_len=5, **files)
        for given in (files, {"eval_path": path, "max_samples": 1})[: 1 + ("eval_path" in files)]:
            data = read(command, kind, trained.info.class_names, seq_len=5, **given)
            assert data.info.class_names == trained.info.class_names
            assert all(rows(data.eval, key) == rows(trained.eval, key) for key in trained.eval[0])


@pytest.mark.parametrize(
    ("labels", "classes", "expected"),
    [
        (["glad"], MOODS, [2]),
        (["Glad", "calm", -1], MOODS, [2, 1]),
        ([2, 1], MOODS, [2, 1]),
        ([1, 0], MOODS, [1, 0]),
        ([3, 1], ("1", "2", "3", "4"), [2, 0]),
        ([1, -1], ("-1", "0", "1"), [2, 0]),
        ([2, 0], ("LABEL_0", "LABEL_1", "LABEL_2"), [2, 0]),
    ],
)
def test_a_file_with_some_classes_keeps_the_models_numbers(write, labels, classes, expected):
    config = write("model/config.json", json.dumps({"model_type": "bert", "id2label": dict(enumerate(classes))}))
    assert saved_classes(str(config.parent)) == classes
    for weights in ({"classes": classes}, {"model": {"name": str(config.parent)}, "tokenizer": "bytes"}):
        data = read("eval", "labelled", eval_path=write("a.csv", table(labels)), **weights)
        assert (data.info.class_names, rows(data.eval)) == (classes, expected)


@pytest.mark.parametrize("command", ["eval", "predict"])
@pytest.mark.parametrize(("labels", "classes"), [(["sad", "mad"], MOODS), ([0, 3], MOODS), ([1, 3], ("1", "2"))])
def test_an_unknown_class_is_refused(write, command, labels, classes):
    with pytest.raises(RefusedError, match=f"line 3: the label '{labels[1]}' is none of the model's"):
        read(command, "labelled", classes, eval_path=write("a.csv", table(labels)))


@pytest.mark.parametrize("has_path", [False, True])
@pytest.mark.parametrize(
    ("content", "labels"),
    [("text,label\nb,glad\n,calm\na,\nb,-1\n", [2, 1, 0, 0]), ('text\nb\n""\na\nb\n', [0] * 4)],
)
def test_each_record_to_predict_on_is_a_sample(write, has_path, content, labels):
    files = {"path": write("train.csv", table(MOODS) + "dropped,\n")} if has_path else {}
    data = read("predict", "labelled", MOODS, eval_path=write("a.csv", content), columns={"label": "label"}, **files)
    assert (rows(data.eval), rows(data.eval, "input_ids")) == (labels, [[98], [0], [97], [98]])
    assert [data.eval_record(index)["text"] for index in range(4)] == ["b", "", "a", "b"]


def test_a_held_out_sample_of_a_mixture_has_its_text(write):
    sources = [SourceConfig(str(write(f"{name}.csv", table("abab").replace("\nt", f"\n{name}")))) for name in "xy"]
    data = read("predict", "labelled", sources=sources)
    texts = [bytes(ids).decode() for ids in rows(data.eval, "input_ids")]
    assert [data.eval_record(index)["text"] for index in range(4)] == texts == ["x2", "x3", "y2", "y3"]


def test_images_to_predict_on_need_no_class(tmp_path):
    image = pytest.importorskip("PIL.Image").new("RGB", (4, 4))
    for name in ("set/glad/1.png", "set/sad/2.png", "loose/b.png", "loose/a.png"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        image.save(tmp_path / name)
    assert rows(read("eval", "images", MOODS, eval_path=tmp_path / "set", image_size=4).eval) == [0, 2]
    for pattern, names, labels in (("set", "12", [2, 0]), ("loose", "ab", [0, 0]), ("loose/b.*", "b", [0])):
        data = read("predict", "images", MOODS, eval_path=tmp_path / pattern, image_size=4)
        assert rows(data.eval) == labels
        assert "".join(data.eval_record(index)["path"][-5] for index in range(len(labels))) == names


def test_a_users_evaluation_set_needs_no_training_set():
    own = {"eval": {"_target_": "builtins.range", "_args_": [3]}}
    assert list(read("predict", "custom", max_samples=1, **own).eval) == [0, 1, 2]
    with pytest.raises(RefusedError, match=r"to train, it needs data.train"):
        read("train", "text", **own)


def test_what_cannot_be_evaluated_is_refused(write):
    path, chats = write("a.csv", table("ab")), write("b.csv", "prompt,response\np,r\np,\n")
    for command, kind, settings, cause in (
        ("eval", "labelled", {}, "needs files"),
        ("train", "labelled", {"eval_path": path}, "data.path: data=labelled needs files"),
        ("eval", "labelled", {"path": path, "eval_fraction": 0}, "needs evaluation samples"),
        ("eval", "labelled", {"eval_path": path, "tokenizer": "char"}, "made from the training files"),
        ("eval", "labelled", {"eval_path": write("c.csv", "text\nt\n")}, "needs the columns"),
        ("predict", "labelled", {"eval_path": write("c.csv", "text\nt\n")}, "does not name its classes"),
        ("predict", "labelled", {"path": write("c.csv", "text\nt\n")}, "belongs in data.eval_path"),
        ("predict", "instruct", {"eval_path": chats}, r"a line for each record, but:\n.*line 3"),
    ):
        with pytest.raises(RefusedError, match=cause):
            read(command, kind, **settings)
