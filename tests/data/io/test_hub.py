"""No test reaches the hub: `datasets` opens a folder called OWNER/NAME as it would that repository."""

import sys
from pathlib import Path

import datasets
import huggingface_hub
import pytest

from pipetrain.config.schema import DataConfig, SourceConfig
from pipetrain.data import SourceContext, load_data
from pipetrain.utils.errors import RefusedError

NAME = "hf://datasets/owner/name"
CARD = """---
configs:
- config_name: main
  default: true
  data_files:
  - {split: train, path: data/train-*}
  - {split: validation, path: data/validation-*}
  - {split: test, path: data/test-*}
- config_name: chat
  data_files:
  - {split: train_gen, path: chat/train_gen-*}
  - {split: train_sft, path: chat/train_sft-*}
  - {split: test_gen, path: chat/test_gen-*}
  - {split: test_sft, path: chat/test_sft-*}
---
"""


def rows(name, count=2):
    return datasets.Dataset.from_dict({"prompt": [name] * count, "response": ["r"] * count})


@pytest.fixture(autouse=True)
def repository(tmp_path, monkeypatch, write):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    write("owner/name/README.md", CARD)
    chats = [f"chat/{split}_{use}" for split in ("train", "test") for use in ("gen", "sft")]
    for name in ("data/train", "data/validation", "data/test", *chats):
        rows(Path(name).name).to_parquet(f"owner/name/{name}-00000-of-00001.parquet")


def prompts(**settings):
    data = load_data(SourceContext(DataConfig(kind="instruct", **settings)))
    parts = data.train, data.eval or ()
    return [{bytes(sample["input_ids"].tolist()).decode().split()[0] for sample in part} for part in parts]


@pytest.mark.parametrize(
    ("settings", "trained", "evaluated"),
    [
        ({"path": NAME}, "train", "validation"),
        ({"path": NAME, "split": "validation"}, "validation", "test"),
        ({"path": NAME, "subset": "chat", "split": "train_sft"}, "train_sft", "test_sft"),
        ({"path": "owner/name", "subset": "chat", "split": "train_gen"}, "train_gen", "test_gen"),
        ({"path": [f"{NAME}:train", f"{NAME}:validation"]}, "train validation", "test"),
        ({"path": NAME, "eval_path": NAME}, "train", "validation"),
        ({"path": NAME, "eval_path": f"{NAME}:chat/test_sft"}, "train", "test_sft"),
        ({"path": f"{NAME}:train_sft", "subset": "chat", "eval_path": f"{NAME}:test_gen"}, "train_sft", "test_gen"),
        (
            {"sources": [SourceConfig(NAME), SourceConfig(f"{NAME}:chat/train_sft")]},
            "train train_sft",
            "validation test_sft",
        ),
    ],
)
def test_splits_and_subsets(settings, trained, evaluated):
    assert prompts(**settings) == [set(trained.split()), set(evaluated.split())]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"path": NAME, "split": "trian"}, "no split 'trian', only train, validation, test. Did you mean 'train'"),
        ({"path": NAME, "split": "train[:1]"}, "no split 'train.:1.'"),
        ({"path": NAME, "subset": "chat"}, "train_gen, train_sft, .*Name the one to train on in data.split"),
        ({"path": NAME, "subset": "other"}, "cannot be loaded.*'other' not found"),
        ({"path": "hf://datasets/owner/absent"}, "owner/absent cannot be loaded"),
        ({"path": NAME, "eval_path": f"{NAME}:train"}, "nothing is left to train on"),
        ({"sources": [SourceConfig(NAME), SourceConfig(f"{NAME}:validation")]}, "train on what the other holds out"),
    ],
)
def test_refusals(settings, message):
    with pytest.raises(RefusedError, match=message):
        prompts(**settings)


def test_the_missing_library_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(RefusedError, match=r"pip install 'pipetrain\[datasets\]'"):
        prompts(path=NAME)


def test_a_saved_dataset_is_read_without_what_a_later_map_left_beside_it():
    rows("saved", 4).save_to_disk("saved", num_shards=2)
    datasets.load_from_disk("saved").map(lambda row: {"prompt": "mapped"})
    assert list(Path("saved").glob("cache-*.arrow"))
    assert prompts(path="saved", eval_fraction=0) == [{"saved"}, set()]
    Path("saved/data-00001-of-00002.arrow").unlink()
    with pytest.raises(RefusedError, match=r"data-00001-of-00002\.arrow is missing"):
        prompts(path="saved")


def test_a_saved_dataset_dict_is_split_as_it_says():
    datasets.DatasetDict({name: rows(name) for name in ("train", "test", "unsupervised")}).save_to_disk("saved")
    assert prompts(path="saved") == [{"train"}, {"test"}]
    assert prompts(path="saved", split="unsupervised") == [{"unsupervised"}, {"test"}]
    assert prompts(path="saved/train", eval_path="saved/unsupervised") == [{"train"}, {"unsupervised"}]


def test_a_hub_name_without_its_scheme_gets_a_hint(load):
    with pytest.raises(RefusedError, match="write hf://datasets/some-owner/some_name"):
        load("instruct", "some-owner/some_name")
