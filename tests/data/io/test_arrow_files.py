import pytest

from pipetrain.utils.errors import RefusedError

pyarrow, ipc = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.ipc")
ROWS = [{"text": f"t{number}", "label": number % 2, "image": b"\xff"} for number in range(1500)]


def rows(data):
    samples = map(data.train.__getitem__, range(len(data.train)))
    return [(bytes(row["input_ids"].tolist()).decode(), data.info.class_names[row["labels"]]) for row in samples]


def save(path, new):
    table = pyarrow.Table.from_pylist(ROWS)
    with new(path, table.schema) as writer:
        writer.write_table(table, max_chunksize=1100)
    return path


@pytest.mark.parametrize("new", [ipc.new_stream, ipc.new_file])
def test_every_row_of_every_batch_is_read_and_a_cut_file_is_refused(load, write, tmp_path, new):
    path = save(tmp_path / "a.arrow", new)
    assert rows(load("labelled", path)) == [(row["text"], str(row["label"])) for row in ROWS]
    for size in (0, 100, -8):
        with pytest.raises(RefusedError, match=r"cut.arrow cannot be read"):
            load("labelled", write("cut.arrow", path.read_bytes()[:size]))


def test_classes_and_turns_as_datasets_saves_them(load, tmp_path):
    datasets = pytest.importorskip("datasets")
    turns = [{"role": "user", "content": "q", "name": "Ann"}, {"role": "assistant", "content": "a"}]
    saved = datasets.Dataset.from_list([{"text": "x", "class": label, "messages": turns} for label in (1, 0)])
    saved.cast_column("class", datasets.ClassLabel(names=["poor", "fine"])).save_to_disk(tmp_path / "saved")
    (path,) = (tmp_path / "saved").glob("*.arrow")
    assert rows(load("labelled", path)) == [("x", "fine"), ("x", "poor")]
    assert bytes(load("instruct", path).train[0]["input_ids"].tolist()) == b"q\na\3"
