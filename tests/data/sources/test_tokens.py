import io
import json

import numpy as np
import pytest

from pipetrain.utils.errors import RefusedError


def samples(dataset, key="input_ids"):
    return [dataset[index][key].tolist() for index in range(len(dataset))]


def tokens(dataset):
    return [token for sample in samples(dataset) for token in sample]


def npy(array):
    stream = io.BytesIO()
    np.save(stream, array)
    return stream.getvalue()


@pytest.mark.parametrize("top", [4, 65, 50257])
@pytest.mark.parametrize("dtype", ["uint16", "uint32", "int64"])
def test_token_files(load, write, dtype, top):
    ids = np.random.default_rng(0).integers(top, size=400).astype(dtype)
    for name, content in [("a.bin", ids.tobytes()), ("a.npy", npy(ids)), ("b.npy", npy(ids.reshape(-1, 8)))]:
        data = load("tokens", write(name, content), seq_len=8)
        assert tokens(data.train) == ids.tolist()
        assert data.info.vocab_size == ids.max() + 1
        with pytest.raises(RefusedError, match="beyond the model's vocabulary"):
            data.check_fits(int(ids.max()), None)


def test_token_shards_are_read_in_order(load, write, tmp_path):
    for number, ids in enumerate([[1, 2, 3], [4], [5, 6]]):
        write(f"shards/{number}.bin", bytes(ids))
    data = load("tokens", tmp_path / "shards", seq_len=2, token_dtype="uint8")
    assert tokens(data.train) == [1, 2, 5, 6]
    assert "Tokens dropped at the end, too few to fill a sample: 2" in data.notes


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.bin", b"", "is empty"),
        ("a.bin", b"\x01\x02\x03\x04\x05", "not a whole number of uint16"),
        ("a.npy", npy(np.ones(8)), "holds float64"),
        ("a.npy", npy(np.array([1, 2, -100, 3])), "token 2 is -100"),
        ("a.npy", npy(np.array([[1], None], object)), "not a whole .npy array"),
        ("a.npy", npy(np.arange(100))[:-8], "not a whole .npy array"),
    ],
    ids=["empty", "odd", "float", "negative", "pickled", "cut"],
)
def test_unusable_token_files_are_refused(load, write, name, content, message):
    with pytest.raises(RefusedError, match=message):
        load("tokens", write(name, content), seq_len=2)


@pytest.mark.parametrize("seed", range(40))
def test_bare_ids_are_read_at_their_width_or_refused(load, write, seed):
    draw = np.random.default_rng(seed)
    dtype, top = [("u1", 65), ("u2", 12), ("u2", 300), ("u2", 65536), ("u4", 151936), ("u4", 300), ("i8", 262144)][
        seed % 7
    ]
    low = draw.choice([0, top * 2 // 3])  # as a script whose tokens were added last
    ids = draw.integers(low, top, 2 * draw.choice([4, 64, 1000])).astype(dtype)
    try:
        assert tokens(load("tokens", write("a.bin", ids.tobytes()), seq_len=2).train) == ids.tolist()
    except RefusedError as error:
        assert "data.token_dtype" in str(error)
        assert len(ids) < 16 or dtype == "u1"


def test_bare_ids_under_the_suffix_npy_need_their_type(load, write):
    path = write("a.npy", np.arange(100, 132, dtype="u4").tobytes())
    assert tokens(load("tokens", path, seq_len=4, token_dtype="uint32").train) == list(range(100, 132))
    with pytest.raises(RefusedError, match=r"no header.*data.token_dtype"):
        load("tokens", path, seq_len=4)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", json.dumps({"input_ids": [1, 2]}).encode("utf-16"), "not token ids"),
        ("a.bin", b"17 4 1021 9 33 812 5 77 ", "not token ids"),
        ("a.bin", b"PK\x03\x04" + bytes(range(60)), "not token ids"),
        ("a.bin", np.arange(300, 400, dtype="u4").tobytes()[:-2], "not a whole number of uint32"),
        ("a.bin", np.array([*range(300, 400), -100], "i4").tobytes(), "token 100 is -100"),
    ],
    ids=["json", "digits", "torch", "cut", "ignored"],
)
def test_bytes_that_are_no_ids_are_refused(load, write, name, content, message):
    with pytest.raises(RefusedError, match=message):
        load("tokens", write(name, content), seq_len=2)


@pytest.mark.parametrize(
    ("seq_len", "positions", "expected"),
    [
        (None, None, [[0, 1, 2, 3, 4], [5, 6, 7, 8, 9]]),
        (8, None, [[0, 1, 2, 3, 4], [5, 6, 7, 8, 9]]),
        (2, None, [[0, 1], [2, 3], [5, 6], [7, 8]]),
        (None, 4, [[0, 1, 2, 3], [5, 6, 7, 8]]),
    ],
)
def test_a_sample_never_joins_two_rows(load, write, seq_len, positions, expected):
    path = write("a.npy", npy(np.arange(10).reshape(2, 5)))
    assert samples(load("tokens", path, seq_len=seq_len, context={"positions": lambda: positions}).train) == expected


def test_one_row_is_running_text_and_rows_must_be_alike(load, write):
    assert len(load("tokens", write("a.npy", npy(np.arange(300)[None]))).train) == 2
    paths = [write(f"{width}.npy", npy(np.ones((2, width), int))) for width in (4, 6)]
    with pytest.raises(RefusedError, match=r"rows of 4 and of 6 tokens.*data.seq_len=4"):
        load("tokens", paths)


def test_the_padding_of_rows_is_not_trained_on(load, write, word_tokenizer):
    data = load("tokens", write("a.npy", npy(np.array([[2, 5, 3, 0], [0, 2, 6, 3]]))), tokenizer=word_tokenizer())
    assert samples(data.train, "labels") == [[2, 5, 3, -100], [-100, 2, 6, 3]]
    assert samples(data.train, "attention_mask") == [[1, 1, 1, 0], [0, 1, 1, 1]]
