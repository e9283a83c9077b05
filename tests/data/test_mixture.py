"""data.sources, data.eval_path and data.max_samples, for every source."""

import json
import random
from collections import Counter

import numpy as np
import pytest
from PIL import Image

from pipetrain.config.schema import DataConfig, ModelConfig, SourceConfig, TemplateConfig, TrainConfig
from pipetrain.data import SourceContext, load_data
from pipetrain.data.identity import identify
from pipetrain.data.loader import Loader
from pipetrain.utils.errors import RefusedError

TASKS = {"labelled": "text_classification", "images": "image_classification"}
KINDS = ["text", "tokens", "instruct", "preference", "labelled", "images"]


def loaded(kind, **settings):
    for key in settings.keys() & {"path", "eval_path"}:
        settings[key] = str(settings[key])
    settings |= {"text": {"seq_len": 4}, "images": {"image_size": 2}}.get(kind, {})
    return load_data(SourceContext(DataConfig(kind=kind, **settings), ModelConfig(task=TASKS.get(kind, "causal_lm"))))


def mixed(kind, weights, **settings):
    return loaded(kind, sources=[SourceConfig(str(path), weight) for path, weight in weights.items()], **settings)


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.fixture
def make(tmp_path, write):
    """Writes a source whose samples are called a000, a001 and so on."""

    def make(kind, letter, count):
        names = [f"{letter}{number:03}" for number in range(count)]
        if kind == "text":
            return write(f"{letter}.txt", "".join(names))
        if kind == "tokens":
            np.save(tmp_path / letter, np.array([list(name.encode()) for name in names]))
            return tmp_path / f"{letter}.npy"
        if kind == "images":
            for number, name in enumerate(names):
                (folder := tmp_path / letter / "xy"[number % 2]).mkdir(parents=True, exist_ok=True)
                Image.frombytes("L", (2, 2), name.encode()).save(folder / f"{name}.png")
            return tmp_path / letter
        rest = {
            "instruct": lambda at: {"response": "r" * (1 + at * ord(letter) % 37)},
            "preference": lambda at: {"chosen": "c" * (1 + at * ord(letter) % 37), "rejected": "r" * (1 + at % 5)},
            "labelled": lambda at: {"label": "xy"[at % 2]},
        }[kind]
        key = "text" if kind == "labelled" else "prompt"
        return write(f"{letter}.jsonl", lines({key: name} | rest(at) for at, name in enumerate(names)))

    return make


def names(dataset):
    def name(sample):
        if "pixel_values" in sample:
            return bytes(((sample["pixel_values"][0].flatten() + 1) * 127.5).round().astype(np.uint8)).decode()
        return bytes(sample["input_ids"][:4].tolist()).decode()

    return [name(dataset[index]) for index in range(len(dataset or ()))]


@pytest.mark.parametrize("kind", KINDS)
def test_sources_are_mixed_by_weight_and_hold_out_their_own_ends(make, kind):
    data = mixed(kind, {make(kind, "a", 20): 1, make(kind, "b", 10): 3}, eval_fraction=0.2)
    train, held = names(data.train), names(data.eval)
    assert sorted(held) == ["a016", "a017", "a018", "a019", "b008", "b009"]
    assert Counter(train) == {f"a{at:03}": 1 for at in range(16)} | {f"b{at:03}": 6 for at in range(8)}
    assert all(sum(name[0] == "a" for name in train[start : start + 4]) == 1 for start in range(0, 64, 4))
    assert data.notes[-3].endswith("gives 16 samples of an epoch (25.0%): each once")
    assert data.notes[-2].endswith("gives 48 samples of an epoch (75.0%): its 8 repeated 6.00 times")
    assert [note for note in data.notes if "to train on" in note] == [
        "64 samples to train on, 6 held out for evaluation"
    ]


@pytest.mark.parametrize("kind", KINDS)
def test_with_eval_path_nothing_is_held_out(make, kind):
    first, second, held = make(kind, "a", 10), make(kind, "b", 10), make(kind, "e", 4)
    alone, both = loaded(kind, path=first, eval_path=held), mixed(kind, {first: 1, second: 1}, eval_path=held)
    assert len(set(names(alone.train))) == 10 and len(set(names(both.train))) == 20
    assert sorted(names(alone.eval)) == sorted(names(both.eval)) == ["e000", "e001", "e002", "e003"]
    assert not any(note.startswith(f"{first}: 14 ") for note in alone.notes + both.notes)
    with pytest.raises(RefusedError, match="nothing is left to train on"):
        mixed(kind, {first: 1, second: 1}, eval_path=first)


def test_the_same_file_in_both_keys_is_trained_and_evaluated_on(make):
    path = make("instruct", "a", 3)
    data = loaded("instruct", path=path, eval_path=path)
    assert names(data.train) == names(data.eval) == ["a000", "a001", "a002"]
    assert any("samples that are trained on" in note for note in data.notes)


@pytest.mark.parametrize("kind", KINDS)
def test_max_samples_leaves_what_is_held_out(make, kind):
    path = make(kind, "a", 40)
    whole, part = loaded(kind, path=path), loaded(kind, path=path, max_samples=8)
    assert names(part.eval) == names(whole.eval)
    assert len(part.train) == 8 and len(set(names(part.train)) & set(names(whole.train))) == 8
    assert part.digest not in (whole.digest, loaded(kind, path=path, max_samples=8, eval_fraction=0.5).digest)
    assert loaded(kind, path=path, max_samples=1000).digest == whole.digest


def test_max_samples_takes_every_class_of_a_sorted_file(write):
    path = write("a.csv", "text,label\n" + "".join(f"t{at},{'xyz'[at // 30]}\n" for at in range(90)))
    data = loaded("labelled", path=path, max_samples=9, eval_fraction=0)
    assert Counter(int(sample["labels"]) for sample in data.train) == {0: 3, 1: 3, 2: 3}


def test_max_samples_limits_a_users_dataset():
    rows = {"_target_": "builtins.list", "_args_": [[{"x": at} for at in range(20)]]}
    data = loaded("custom", train=rows, eval=rows, max_samples=4)
    assert [sample["x"] // 5 for sample in data.train] == [0, 1, 2, 3] and len(data.eval) == 20


@pytest.mark.parametrize("seed", range(8))
def test_a_random_mixture_keeps_its_shares_finds_its_longest_and_resumes(make, seed):
    rng, kind = random.Random(seed), ["instruct", "preference"][seed % 2]
    weights = {make(kind, letter, rng.randint(2, 30)): rng.uniform(0.2, 3) for letter in "abc"}
    most = rng.choice([None, rng.randint(1, 40)])
    data = mixed(kind, weights, max_samples=most, eval_fraction=0.1)
    train = names(data.train)
    assert len(train) <= (most or len(train)) and not set(train) & set(names(data.eval))
    for letter, weight in zip("abc", weights.values()):
        assert abs(sum(name[0] == letter for name in train) - len(train) * weight / sum(weights.values())) < 2
    widths = [max(map(len, sample.values())) for sample in data.train]
    assert widths[data.longest[0]] == max(widths) <= data.extent.longest
    assert int(data.collate(list(data.train))["attention_mask"].sum(1).max()) == max(widths)

    config, settings = DataConfig(shuffle=seed < 4, prefetch=False), TrainConfig(batch_size=5, microbatch_size=5)
    unbroken, again = Loader(data, config, settings), mixed(kind, weights, max_samples=most, eval_fraction=0.1)
    assert identify(again, config) == identify(data, config)
    next(unbroken)
    resumed = Loader(again, config, settings)
    resumed.load_state_dict(unbroken.state_dict())
    for _, one, other in zip(range(12), unbroken, resumed):
        assert one.microbatches[0].batch["input_ids"].equal(other.microbatches[0].batch["input_ids"])


def test_the_digest_follows_weights_order_and_contents_but_not_names(make, write):
    a, b = make("instruct", "a", 6), make("instruct", "b", 6)
    mixtures = {a: 1, b: 1}, {a: 1, b: 2}, {a: 2, b: 1}, {b: 1, a: 1}, {a: 1, make("instruct", "c", 6): 1}
    digests = [mixed("instruct", weights).digest for weights in mixtures]
    assert len(set(digests)) == 5
    assert mixed("instruct", {write("moved.jsonl", a.read_text()): 5, b: 5}).digest == digests[0]


def test_sources_share_classes_and_characters_but_not_columns(write):
    good = write("good.csv", "review,sentiment\nab,Good\nba,Good\n")
    bad = write("bad.jsonl", lines([{"Comment": "xy", "Verdict": "bad"}, {"Comment": "yé", "Verdict": "good"}]))
    sources = [SourceConfig(str(bad), columns={"text": "Comment", "label": "Verdict"}), SourceConfig(str(good))]
    held = write("held.csv", "text,label\nz,bad\n")
    data = loaded("labelled", sources=sources, tokenizer="char", eval_path=held)
    assert data.info.class_names == ("bad", "good")

    def read(dataset):
        return [("".join("abxyzé"[at] for at in row["input_ids"]), int(row["labels"])) for row in dataset]

    assert read(data.train) == [("xy", 0), ("ab", 1), ("yé", 1), ("ba", 1)] and read(data.eval) == [("z", 0)]


def test_a_sources_template_wins_over_the_common_columns(write):
    first, second = write("a.csv", "q,a\na000,x\n"), write("b.csv", "n,a\n7,y\n")
    sources = [SourceConfig(str(first)), SourceConfig(str(second), template=TemplateConfig("b00{{ n }}"))]
    data = loaded("instruct", sources=sources, columns={"prompt": "q", "response": "a"})
    assert sorted(names(data.train)) == ["a000", "b007"]


def test_class_numbers_are_matched_by_their_names(tmp_path, write):
    from datasets import ClassLabel, Dataset

    for name, order in (("a", ["neg", "pos"]), ("b", ["pos", "neg"])):
        rows = Dataset.from_dict({"text": order, "label": [0, 1]}).cast_column("label", ClassLabel(names=order))
        rows.to_parquet(tmp_path / f"{name}.parquet")
    a, b, words = tmp_path / "a.parquet", tmp_path / "b.parquet", write("c.csv", "text,label\npos,pos\n")
    for data in mixed("labelled", {a: 1, b: 1, words: 1}, eval_fraction=0), loaded("labelled", path=a, eval_path=b):
        for sample in [*data.train, *(data.eval or ())]:
            assert data.info.class_names[sample["labels"]] == bytes(sample["input_ids"].tolist()).decode()
    with pytest.raises(RefusedError, match=r"\(neg, pos\) and .*\(pos, neg\), so a class number differs"):
        loaded("labelled", path=tmp_path / "*.parquet")
    with pytest.raises(RefusedError, match=r"d\.csv, line 2: the label is '1', but that of .*c\.csv, line 2 is 'pos'"):
        mixed("labelled", {words: 1, write("d.csv", "text,label\nt,1\nu,0\n"): 1})


def test_a_file_in_both_is_left_out_of_training_with_a_note(write, tmp_path):
    for name in ("train", "validation", "test", "mine"):
        write(f"set/{name}.txt", name[:4])
    (tmp_path / "link.txt").symlink_to(tmp_path / "set/mine.txt")
    data = loaded("text", path=tmp_path / "set", eval_path=tmp_path / "link.txt")
    assert (names(data.train), names(data.eval)) == (["trai"], ["mine"])
    assert any("unused because data.eval_path is set" in note and "validation.txt" in note for note in data.notes)
    write("books/one.txt", "1111")
    data = loaded("text", path=tmp_path / "books", eval_path=write("books/two.txt", "2222"))
    assert (names(data.train), names(data.eval)) == (["1111"], ["2222"])
    assert any("not trained on because data.eval_path" in note and "two.txt" in note for note in data.notes)
    (tmp_path / "set/mine.txt").unlink()
    data = loaded("text", path=tmp_path / "set", eval_path=tmp_path / "set")
    assert (names(data.train), names(data.eval)) == (["trai"], ["vali"])


def test_the_built_in_text_takes_an_eval_path(write):
    data = loaded("text", path="python:docs", eval_path=write("mine.txt", "mine"))
    assert names(data.eval) == ["mine"] and len(data.train) == len(
        loaded("text", path="python:docs", eval_fraction=0).train
    )


@pytest.mark.parametrize(
    ("content", "cause"),
    [("", " has no sample to evaluate on.*without records"), ('{"prompt": "p"}\n', ", record 1: .*needs the columns")],
)
def test_an_eval_path_without_samples_is_refused(make, write, content, cause):
    with pytest.raises(RefusedError, match=rf"(?s)held\.jsonl{cause}"):
        loaded("instruct", path=make("instruct", "a", 9), eval_path=write("held.jsonl", content))


def test_one_source_may_not_train_on_what_another_holds_out(write, tmp_path):
    first, _ = write("books/a.txt", "a" * 40), write("books/b.txt", "b" * 40)
    with pytest.raises(RefusedError, match=r"both have .*a\.txt"):
        mixed("text", {tmp_path / "books": 1, first: 1})
    assert len(mixed("text", {tmp_path / "books": 1, first: 1}, eval_fraction=0).train) == 40
    _, test = write("set/train.txt", "a" * 40), write("set/test.txt", "b" * 40)
    with pytest.raises(RefusedError, match=r"both have .*test\.txt"):
        mixed("text", {tmp_path / "set": 1, test: 1}, eval_fraction=0)


def test_rows_of_two_lengths_are_refused(make, tmp_path):
    np.save(tmp_path / "wide.npy", np.ones((4, 8), int))
    with pytest.raises(RefusedError, match=r"those of .*wide\.npy are .*8.*must be alike"):
        mixed("tokens", {make("tokens", "a", 4): 1, tmp_path / "wide.npy": 1})
