"""`pipetrain.load_config` with a mapping, and the quickstart beside a model object."""

import random
from pathlib import Path

import numpy as np
import pytest
import yaml
from omegaconf import OmegaConf

from pipetrain import RefusedError, load_config
from pipetrain.cli.job import without_quickstart
from pipetrain.config.schema import Config

PARTS = [
    {"amp": "bf16"},
    {"mesh": "pp4"},
    {"mesh.dp": 2},
    {"optim": {"kind": "sgd", "lr": 0.5, "momentum": "${optim.lr}"}},
    {"defaults": ["quickstart"]},
    {"train": {"epochs": 3, "clip_norm": None}},
    {"lr_schedule": {"kind": "cosine", "warmup_steps": 2}},
    {"model": {"_target_": "my_task.build", "sizes": [1, 2], "note": "${oc.env:NOTE}"}},
]


@pytest.mark.parametrize("seed", range(4))
def test_a_mapping_is_a_recipe(tmp_path, monkeypatch, seed):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NOTE", "from the environment")
    mapping = {key: value for part in random.Random(seed).sample(PARTS, 5) for key, value in part.items()}
    Path("mine.yaml").write_text(yaml.safe_dump(mapping, sort_keys=False))
    expected, config = (
        load_config(["recipe=mine.yaml"]),
        load_config(OmegaConf.create(mapping) if seed % 2 else mapping),
    )
    assert (config, config.from_environment) == (expected, expected.from_environment)


def test_python_values_and_a_part_of_a_larger_config():
    config = load_config({"optim": {"betas": (0.5, np.float32(0.25))}, "data": {"path": Path("${a}.txt")}})
    assert (config.optim.target["betas"], config.data.path) == ([0.5, 0.25], "${a}.txt")
    whole = OmegaConf.create({"train": {"rate": 0.5}, "job": {"optim": {"lr": "${train.rate}"}, "train": {"steps": 2}}})
    assert load_config(whole.job).optim.target["lr"] == 0.5


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"train": {"step": 3}}, r"Did you mean 'train.steps'\? \(load_config's mapping\)"),
        ({"data": {"collate": len}}, "data.collate: found a builtin_function_or_method.*pipetrain.train"),
        ("recipe=mine.yaml", "takes a mapping, or a list"),
    ],
)
def test_refusals(given, message):
    with pytest.raises(RefusedError, match=message):
        load_config(given)


def test_the_quickstart_stays_out_of_a_run_with_a_model_object():
    plain = load_config({})
    assert plain == Config(import_paths=plain.import_paths)
    config = load_config(["train.batch_size=4"])
    config.optim.target["weight_decay"], config.train.steps = 0.5, 7
    assert without_quickstart(config) == load_config(
        {"train": {"batch_size": 4, "steps": 7}, "optim.weight_decay": 0.5}
    )
    named = load_config(["recipe=quickstart"])
    assert without_quickstart(named) == named
