"""A source is one module in data/sources/."""

import shutil
import sys

import pytest
import torch

from pipetrain.config import data_sources
from pipetrain.config.paths import check_paths
from pipetrain.config.rules import check_trainable
from pipetrain.config.schema import Config, DataConfig, ModelConfig
from pipetrain.data import sources
from pipetrain.data.loader import Loader
from pipetrain.ir.mesh import Mesh
from pipetrain.trainer.build import plan_job
from pipetrain.utils.errors import RefusedError
from tests.models.helpers import GPT2

COUNTING = """
import torch

from pipetrain.data.collate import stack
from pipetrain.data.dataset import Data


def load(context):
    rows = torch.arange(20 * context.data.seq_len).view(20, -1)
    return Data([{"input_ids": row, "labels": row} for row in rows], None, stack)
"""


@pytest.fixture
def add_source(tmp_path, monkeypatch):
    folder = shutil.copytree(data_sources.FOLDER, tmp_path / "sources")
    monkeypatch.setattr(data_sources, "FOLDER", folder)
    monkeypatch.setattr(sources, "__path__", [str(folder)])
    yield (folder / "counting.py").write_text
    sys.modules.pop("pipetrain.data.sources.counting", None)


@pytest.mark.parametrize("path", [None, "counting:upwards"])
def test_a_source_needs_files_only_if_it_says_so(add_source, path):
    add_source(COUNTING)
    config = Config(data=DataConfig(kind="counting", path=path), model=ModelConfig(name="gpt2"))
    check_trainable(config)
    check_paths(config)
    add_source(COUNTING + "NEEDS_PATH: bool = True\n")
    with pytest.raises(RefusedError, match="data=counting needs files"):
        check_trainable(Config(data=DataConfig(kind="counting"), model=config.model))


def test_a_source_with_only_load_is_planned_and_loaded(add_source):
    add_source(COUNTING)
    config = Config(data=DataConfig(kind="counting", seq_len=4, shuffle=False), model=ModelConfig(config=GPT2))
    data = plan_job(config, Mesh({"pp": 1, "dp": 1, "tp": 1}), torch.device("cpu"))[0]
    step = next(Loader(data, config.data, config.train))
    assert step.microbatches[0].batch["input_ids"].tolist() == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_a_source_may_name_its_tasks(add_source, load):
    add_source(COUNTING + 'TASKS = ("text_classification",)\n')
    with pytest.raises(
        RefusedError, match=r"data=counting does not fit model.task=causal_lm.*or use data=instruct .*or data=text"
    ):
        load("counting", "any")
    with pytest.raises(RefusedError, match="or use data=counting"):
        load("text", "any", task="text_classification")
