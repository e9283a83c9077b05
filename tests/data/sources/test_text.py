import gzip
import json
import os
import random
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from pipetrain.config.schema import Config
from pipetrain.data.context import VERSION, DataRules
from pipetrain.data.io.cache import cached
from pipetrain.data.loader import Loader
from pipetrain.utils.errors import RefusedError

TEXT = "Un café très naïf,\nfor 5 € — “cheap”.\n\nThe end.\n" * 4


def tokens(dataset):
    return [token for index in range(len(dataset)) for token in dataset[index]["input_ids"].tolist()]


def test_text_is_packed_and_its_end_held_out(load, write):
    data = load("text", write("a.txt", "0123456789" * 4 + "xyz"), seq_len=4, eval_fraction=0.2)
    assert bytes(tokens(data.train)) == b"0123456789" * 3 + b"01"
    assert bytes(tokens(data.eval)) == b"23456789"
    assert torch.equal(data.train[1]["labels"], data.train[1]["input_ids"])
    assert "Tokens dropped at the end, too few to fill a sample: 3" in data.notes


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_text_reads_the_same_however_it_was_saved(load, write, encoding, newline):
    data = load("text", write("é b.txt", TEXT.replace("\n", newline).encode(encoding)), seq_len=4)
    assert bytes(tokens(data.train)) == TEXT.encode()
    assert any("Files read as cp1252" in note for note in data.notes) == (encoding == "cp1252")


def test_a_code_page_is_detected_and_announced_also_from_the_cache(load, write):
    text = "ok\nПривет, большой мир!\n"  # noqa: RUF001
    path = write("a.txt", text.encode("cp1251"))
    for _ in range(2):
        data = load("text", path, seq_len=2)
        assert bytes(tokens(data.train)) == text.encode()
        (note,) = (note for note in data.notes if "cp1251" in note)
        assert "data.encoding" in note and "a.txt, line 2: 'Привет, большой мир!'" in note
    assert bytes(tokens(load("text", path, seq_len=2, encoding="cp1252").train)).startswith("ok\nÏðèâåò".encode())


def test_damaged_utf_8_is_refused_and_not_read_as_a_code_page(load, write):
    path = write("a.txt", b"caf\xe9\n" + "Un café très naïf.\n".encode() * 4)
    with pytest.raises(RefusedError, match=r"a.txt, line 1: byte 0xE9 is not valid utf-8.*data.encoding"):
        load("text", path, seq_len=2)


def test_a_byte_beyond_the_head_that_does_not_decode_is_refused(load, write, monkeypatch):
    monkeypatch.setattr("pipetrain.data.io.text_files.HEAD_BYTES", 100)
    with pytest.raises(RefusedError, match=r"a.txt.gz, line 20001: byte 0xE9 is not valid utf-8.*data.encoding"):
        load("text", write("a.txt.gz", gzip.compress(b"plain\n" * 20_000 + b"caf\xe9\n")))


def test_a_byte_order_mark_wins_over_the_setting(load, write):
    path = write("a.txt", TEXT.encode("utf-16"))
    assert bytes(tokens(load("text", path, seq_len=4, encoding="cp1251").train)) == TEXT.encode()
    with pytest.raises(RefusedError, match=r"data.encoding=hex is not an encoding"):
        load("text", write("b.txt", TEXT), encoding="hex")


@pytest.mark.parametrize(("version", "encoding"), [(1, "cp1252"), (VERSION, "cp1250")])
def test_a_run_that_began_with_windows_1252_keeps_it(load, write, version, encoding):
    raw = "Dziękuję, proszę usiąść. Właśnie skończyłem pracę.\n".encode("cp1250") * 2
    data = load("text", write("a.txt", raw), seq_len=2, context={"rules": DataRules(version)})
    assert bytes(tokens(data.train)) == raw.decode(encoding).encode()


def test_folders_globs_records_and_archives(load, write, tmp_path):
    write("in/b.txt.gz", gzip.compress(b"two\n"))
    write("in/a.txt", "one")
    write("in/deep/c.jsonl", '{"Text": "three"}\n{"Text": ""}\n{"Text": "fours"}\n')
    write("in/.hidden", "no")
    write("in/photo.png", bytes(range(256)))
    data = load("text", tmp_path / "in", seq_len=19)
    assert bytes(tokens(data.train)) == b"one\ntwo\nthree\nfours"
    assert any("not text files: 1" in note and "photo.png" in note for note in data.notes)
    assert any("no text: 1" in note and "line 2" in note for note in data.notes)
    assert bytes(tokens(load("text", [tmp_path / "in/b*", tmp_path / "**/a.txt"], seq_len=7).train)) == b"two\none"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b" \n\n" * 100, "is empty"),
        (b"short", "5 tokens.*data.seq_len=128"),
        (bytes(range(256)), "not a text file"),
        (b"%PDF-1.4\n" + b"1 0 obj\n" * 50, "not a text file"),
        (TEXT.encode("utf-16")[:-1], "line 16: byte 0x0A is not valid utf-16.*data.encoding"),
    ],
)
def test_unusable_text_is_refused(load, write, cache, content, message):
    with pytest.raises(RefusedError, match=message):
        load("text", write("a.txt", content))
    assert not list(cache.rglob("*.partial"))


def test_a_missing_file_is_refused_with_the_nearest_name(load, write):
    with pytest.raises(RefusedError, match=r"corpos.txt does not exist. Did you mean 'corpus.txt'"):
        load("text", write("corpus.txt", TEXT).with_name("corpos.txt"))


def test_tokens_that_do_not_fit_the_model_are_refused(load, write):
    data = load("text", write("a.txt", "abcz" * 4), seq_len=8)
    data.check_fits(123, 8)
    with pytest.raises(RefusedError, match=r"id 122 in .*a.txt is beyond the model's vocabulary of 122"):
        data.check_fits(122, 8)
    with pytest.raises(RefusedError, match=r"data.seq_len=7"):
        data.check_fits(256, 7)


def test_a_source_that_does_not_fit_the_task_is_refused(load):
    with pytest.raises(RefusedError, match="use data=labelled"):
        load("text", "python:docs", task="text_classification")


def test_pythons_own_documentation(load):
    text = bytes(tokens(load("text", "python:docs", seq_len=1024).train))
    assert len(text) > 200_000
    assert b"Assignment statements" in text


def test_the_cache_is_reused_until_the_file_changes(load, write, capsys):
    path = write("a.txt", "abcdefgh")
    old = load("text", path, seq_len=4)
    assert "Tokenising a.txt" in capsys.readouterr().err
    load("text", path, seq_len=2)
    assert not capsys.readouterr().err
    stat = path.stat()
    while path.stat().st_ctime_ns == stat.st_ctime_ns:  # until the file system's clock ticks
        path.write_text("ABCDEFGH")
        os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert bytes(tokens(load("text", path, seq_len=4).train)) == b"ABCDEFGH"
    assert bytes(tokens(old.train)) == b"abcdefgh"


def test_a_copy_of_a_file_leaves_its_entry_as_it_is(load, write, cache, capsys, monkeypatch):
    monkeypatch.setattr("pipetrain.data.io.cache._CLOCK_TICK_SECONDS", 0)
    load("text", write("a.txt", "abcdefgh"), seq_len=4)
    (array,) = cache.rglob("tokens")
    before = array.stat()
    capsys.readouterr()
    for text in ("other text", "abcdefgh"):  # as another node's copy, at the same path
        write("copy", text).replace(cache.parent / "a.txt")
        assert bytes(tokens(load("text", cache.parent / "a.txt", seq_len=2).train)) == text.encode()
    assert capsys.readouterr().err.count("Tokenising") == 1
    assert (array.stat().st_ino, array.stat().st_ctime_ns) == (before.st_ino, before.st_ctime_ns)


def test_a_file_that_changes_while_it_is_read_is_not_cached(write):
    path = write("a.txt", "abc")
    with pytest.raises(RefusedError, match="changed while it was being read"):
        cached([path], "settings", lambda _: {"wrote": path.write_text("longer")})


@pytest.mark.parametrize("exists", [False, True])
def test_the_cache_is_private(load, write, cache, exists):
    if exists:  # a scratch folder that others use too, with an entry of the first format
        write(f"cache/{'0f' * 16}/index.json", "{}").parent.chmod(0o755)
        cache.chmod(0o777)
    load("text", write("a.txt", "abcdefgh"), seq_len=4)
    assert cache.stat().st_mode & 0o777 == (0o777 if exists else 0o700)
    ours = [*cache.iterdir(), *cache.glob("user-*/**/*")]
    assert {path.stat().st_mode & 0o777 for path in ours} == {0o700, 0o600}


def test_a_link_in_place_of_the_users_cache_is_refused(load, write, cache, tmp_path):
    cache.mkdir()
    (cache / f"user-{os.getuid()}").symlink_to(tmp_path)
    with pytest.raises(RefusedError, match="not a folder of this user's"):
        load("text", write("a.txt", "abcdefgh"), seq_len=4)


def test_the_cache_notices_a_changed_tokenizer(load, write, word_tokenizer):
    path = write("a.txt", "a b")
    assert tokens(load("text", path, seq_len=2, tokenizer=word_tokenizer(letters="ab")).train) == [2, 5, 6, 3]
    assert tokens(load("text", path, seq_len=2, tokenizer=word_tokenizer(letters="ba")).train) == [2, 6, 5, 3]


def test_a_damaged_cache_is_rebuilt(load, write, cache):
    path = write("a.txt", "abcdefgh")
    load("text", path, seq_len=4)
    next(cache.rglob("tokens")).write_bytes(b"abc")
    assert bytes(tokens(load("text", path, seq_len=4).train)) == b"abcdefgh"


def test_an_unwritable_cache_names_the_variable(load, write, monkeypatch):
    path = write("a.txt", TEXT)
    monkeypatch.setenv("PIPETRAIN_CACHE", str(path / "cache"))
    with pytest.raises(RefusedError, match="PIPETRAIN_CACHE"):
        load("text", path)


def test_ranks_that_arrive_together_build_once(write):
    path, builds = write("a.txt", TEXT), []

    def build(writer):
        builds.append(writer.append("ids", [1, 2], "int32"))
        time.sleep(0.2)
        return {}

    with ThreadPoolExecutor(4) as ranks:
        entries = list(ranks.map(lambda _: cached([path], "settings", build), range(4)))
    assert len(builds) == 1
    assert [entry.arrays["ids"].tolist() for entry in entries] == [[1, 2]] * 4


def test_memory_does_not_grow_with_the_corpus(load, write):
    load("text", write("first.txt", TEXT))  # what a first load imports would count as the smaller corpus's
    peaks = []
    for megabytes in (3, 15):
        path = write(f"{megabytes}.txt", "one long line " * (megabytes * 2**20 // 14))
        tracemalloc.start()
        load("text", path)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


def test_a_long_text_has_the_tokens_of_the_whole(load, write, tmp_path):
    from pydoc_data.topics import topics

    from transformers import GPT2Tokenizer

    text = "".join(topics.values())[:150_000]
    tokenizer = GPT2Tokenizer().train_new_from_iterator([text], 600, show_progress=False)
    tokenizer.save_pretrained(tmp_path / "model")
    expected = [*tokenizer(text)["input_ids"], tokenizer.eos_token_id, *tokenizer("the end")["input_ids"]]
    paths = [write("a.txt", text), write("b.txt", "the end")]
    assert tokens(load("text", paths, seq_len=len(expected), model={"name": str(tmp_path / "model")}).train) == expected


@pytest.mark.parametrize("adds_end", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_documents_have_the_ids_that_sentencepiece_gives_them(load, write, tmp_path, monkeypatch, seed, adds_end):
    from transformers import LlamaTokenizer

    draw = random.Random(seed)
    words = ["ab", "abab", "ba", "b", " ", " ", "  ", "\n", "\n\n", "abba" * 20]
    documents = ["a" + "".join(draw.choices(words, k=draw.choice([3, 400]))) for _ in range(5)]
    merges = [("a", "b"), ("▁", "ab"), ("ab", "ab"), ("▁", "▁"), ("\n", "\n"), ("b", "a"), ("\n", "b")]
    pieces = ["<unk>", "<s>", "</s>", "▁", "\n", "a", "b", *map("".join, merges)]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    tokenizer = LlamaTokenizer(vocab=vocabulary, merges=merges, add_bos_token=True, add_eos_token=adds_end)
    tokenizer.save_pretrained(tmp_path / "llama")
    expected = [token for text in documents for token in [*tokenizer(text)["input_ids"], *[2] * (not adds_end)]]
    expected = expected if adds_end else expected[:-1]
    assert expected.count(1) == 5
    monkeypatch.setattr("pipetrain.data.sources.text._PIECE", 150)
    path = write("a.jsonl", "".join(json.dumps({"text": text}) + "\n" for text in documents))
    assert tokens(load("text", path, seq_len=len(expected), tokenizer=str(tmp_path / "llama")).train) == expected


@pytest.mark.parametrize(("positions", "length"), [(None, 128), (1024, 128), (48, 48)])
def test_running_text_is_cut_into_128_tokens_or_the_models_positions(load, write, positions, length):
    data = load("text", write("a.txt", "a" * 300), context={"positions": lambda: positions})
    assert len(data.train[0]["input_ids"]) == length


@pytest.mark.parametrize("model_type", ["gpt2", "llama", "bert", "t5", "qwen2"])
@pytest.mark.parametrize("name", ["bytes", "char"])
def test_saved_tokenizers_open_with_transformers_and_again_here(load, write, tmp_path, name, model_type):
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    path, folder = write("a.txt", TEXT), write("model/config.json", json.dumps({"model_type": model_type})).parent
    data = load("text", path, seq_len=4, tokenizer=name)
    assert data.info.vocab_size == (256 if name == "bytes" else len(set(TEXT)))
    data.save_tokenizer(folder)
    opened = (PreTrainedTokenizerFast if model_type == "qwen2" else AutoTokenizer).from_pretrained(folder)
    assert opened(TEXT)["input_ids"] == tokens(data.train)
    assert opened.decode(tokens(data.train)) == TEXT
    assert len(opened) == data.info.vocab_size
    assert tokens(load("text", path, seq_len=4, model={"name": str(folder)}).train) == tokens(data.train)
    if name == "char":
        with pytest.raises(RefusedError, match="never seen"):
            load("text", write("b.txt", "ZZZZ"), seq_len=4, model={"name": str(folder)})


def test_a_model_without_a_tokenizer_gets_bytes_and_a_note(load, write):
    folder = write("model/config.json", '{"model_type": "gpt2"}').parent
    data = load("text", write("a.txt", "abcd"), seq_len=4, model={"name": str(folder)})
    assert bytes(tokens(data.train)) == b"abcd"
    assert "has no tokenizer" in data.notes[0]
    with pytest.raises(RefusedError, match="no tokenizer files"):
        load("text", write("a.txt", "abcd"), tokenizer=str(folder))


def test_masked_lm_hides_a_share_of_the_ordinary_tokens(load, write, word_tokenizer):
    data = load("text", write("a.txt", "a b c d " * 2500), task="masked_lm", seq_len=102, tokenizer=word_tokenizer())
    config = Config()
    config.train.batch_size = config.train.microbatch_size = 100
    batch = Loader(data, config.data, config.train).example()
    ids, labels = batch["input_ids"], batch["labels"]
    chosen, original = labels != -100, torch.tensor([2, *[5, 6, 7, 8] * 25, 3]).expand(100, -1)
    assert torch.equal(torch.where(chosen, labels, ids), original)
    assert chosen.sum(1).tolist() == [15] * 100
    assert not chosen[:, [0, -1]].any()
    assert 0.75 < (ids[chosen] == 4).float().mean() < 0.85
    assert torch.equal(Loader(data, config.data, config.train).example()["input_ids"], ids)


def test_seq2seq_continues_the_text(load, write, word_tokenizer):
    sample = load("text", write("a.txt", "a b c d"), task="seq2seq", seq_len=4, tokenizer=word_tokenizer()).train[0]
    assert (sample["input_ids"].tolist(), sample["labels"].tolist()) == ([2, 5, 6, 3], [2, 7, 8, 3])
