"""What a Hydra user expects: their own groups, options and experiments, and `${hydra:...}`."""

import os
import sys
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import hydra
import pytest
from hydra.core.hydra_config import HydraConfig

from pipetrain import RefusedError, load_config
from pipetrain.config.composer import Composer
from pipetrain.config.load import checked

FILES = {
    "optim/mine": "_target_: torch.optim.RMSprop\nlr: 0.02",
    "optim/heavy": "defaults: [sgd]\nmomentum: 0.99",
    "mesh/mine": "pp: 3\nbucket_mb: 8",
    "model/mine": "_target_: a.Net\ndepth: 2",
    "model/nested": "defaults: [backbone: small]\n_target_: a.Net",
    "model/backbone/small": "width: 1",
    "model/backbone/large": "width: 9",
    "recipe/nested": "model: nested",
    "train/short": "steps: 2",
    "train/slip": "seed: 1\nstepz: 2",
    "paths/local": "root: /data\nunused: ${oc.env:NO_SUCH_VARIABLE}",
    "paths/secret": "root: /data/${oc.env:CLIENT}",
    "experiment/half": """# @package _global_
defaults:
  - /paths: local
  - override /amp: bf16
  - override /mesh: mine
data: {path: "${paths.root}/a.txt"}
train: {epochs: 2}
""",
    "experiment/own": "# @package _global_\nwidth: 5\nmodel: {_target_: a.b, width: '${width}'}\noptim: heavy",
    "experiment/char": "# A comment.\n\n# @package _global_\ndefaults: [override /recipe: char_gpt]\ntrain: {seed: 3}",
    "experiment/headless": "train: {seed: 3}",
    "experiment/loop": "# @package _global_\ndefaults: [loop]",
    "experiment/slip": "# @package _global_\n\namp: BF16",
    "recipe/slip": "train: {seed: 1}\ndefaults: [override /mesh: pp3]",
    "recipe/base": "model: {_target_: a.Old, width: 1}\nmesh: {pp: 2}\namp: fp16\ntrain: {steps: 7}",
}


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        Path("conf", name).parent.mkdir(parents=True, exist_ok=True)
        Path("conf", f"{name}.yaml").write_text(text)
    return lambda line: load_config(line.split(), "conf")


def test_the_users_options_beat_the_recipe_and_yield_to_single_keys(load):
    config = load("recipe=base optim=mine mesh=mine model=mine train=short model.depth=4")
    assert config.optim.target == {"_target_": "torch.optim.RMSprop", "lr": 0.02}
    assert config.model.target == {"_target_": "a.Net", "depth": 4}
    assert (config.mesh.pp, config.mesh.bucket_mb, config.train.steps) == (3, 8, 2)
    sgd = {"_target_": "torch.optim.SGD", "lr": 1e-3, "weight_decay": 0, "momentum": 0.99}
    assert load("optim.kind=heavy model=mine").optim.target == sgd


@pytest.mark.parametrize("choice", ["model=nested", "recipe=base model=nested", "recipe=nested"])
def test_an_option_keeps_the_groups_inside_it(load, choice):
    assert load(choice).model.target == {"_target_": "a.Net", "backbone": {"width": 1}}
    assert load(f"{choice} model/backbone=large").model.target["backbone"] == {"width": 9}


def test_a_slip_in_a_defaults_list_is_refused_with_its_file(load):
    with pytest.raises(RefusedError, match=r"mesh: there is no option 'pp3'.*slip\.yaml, line 2"):
        load("recipe=slip")


def test_an_experiment_stands_between_the_recipe_and_the_command_line(load):
    config = load("recipe=base +experiment=half")
    assert (config.amp.kind, config.mesh.pp, config.data.path) == ("bf16", 3, "/data/a.txt")
    assert (config.train.steps, config.train.epochs) == (None, 2)
    config = load("+experiment=half amp=fp32 mesh=dp2 paths.root=/other")
    assert (config.amp.kind, config.mesh.pp, config.mesh.bucket_mb) == ("fp32", 1, 64)
    assert config.data.path == "/other/a.txt" and config.model.config["model_type"] == "llama"


def test_an_experiment_with_a_model_or_a_recipe_replaces_the_quickstart(load):
    config = load("+experiment=own width=6")
    assert (config.model.target["width"], config.optim.target["momentum"], config.train.steps) == (6, 0.99, None)
    assert load("+experiment=own model.width=7").model.target["width"] == 7
    config = load("+experiment=char")
    assert (config.data.tokenizer, config.train.seed) == ("char", 3)


def test_hydras_own_keys_can_be_referred_to(load):
    keys = "runtime.cwd", "runtime.output_dir", "runtime.choices.amp", "runtime.choices.optim", "job.override_dirname"
    Path("mine.yaml").write_text(f"model: {{_target_: a.b, seen: {[f'${{hydra:{key}}}' for key in keys]}}}\namp: fp16")
    seen = load("recipe=mine.yaml optim.kind=sgd hydra.run.dir=runs/${optim.lr}").model.target["seen"]
    assert seen == [os.getcwd(), os.path.abspath("runs/0.001"), "fp16", "sgd", "optim.kind=sgd,recipe=mine.yaml"]


@pytest.mark.parametrize(
    ("name", "overrides", "expected"),
    [
        ("${optim.weight_decay}", ["optim.weight_decay=0"], "0.0"),
        ("${train.steps}", ["train.steps=1e3"], "1000"),
        ("${optim.lr}", ["optim.lr=${train.steps}"], "150.0"),
        ("${optim.lr}", ["optim.lr=${oc.env:LR}"], "1e-3"),
        ("${mesh.bucket_mb}", ["mesh.bucket_mb=8"], "8.0"),
        ("${mesh.bucket_mb}", [], "64"),
    ],
)
def test_a_folder_has_the_name_that_the_first_release_gave_it(monkeypatch, name, overrides, expected):
    monkeypatch.setenv("LR", "1e-3")
    composition = Composer().compose(
        [f"hydra.run.dir={name}", "train.init_from=${hydra:runtime.output_dir}", *overrides]
    )
    assert checked(composition).train.init_from == os.path.abspath(expected)
    assert composition.run_dir == Path(expected)


def test_a_mapping_in_yaml_counts_in_the_override_dirname():
    composition = Composer().compose(["hydra.run.dir=${hydra.job.override_dirname}", 'data.columns={"text": body}'])
    assert composition.resolve_run_dir().run_dir == Path("data.columns={text:'body'}")


def test_the_run_folder_is_named_after_the_time_of_each_load(load, monkeypatch):
    load("")
    monkeypatch.setattr("hydra.core.utils.datetime", SimpleNamespace(now=lambda: datetime(2001, 2, 3, 4, 5, 6)))
    assert load("train.init_from=${hydra:run.dir}").train.init_from == "outputs/2001-02-03/04-05-06"


def test_a_secret_stays_a_reference_through_the_users_keys(load, monkeypatch):
    monkeypatch.setenv("CLIENT", "acme")
    found = load("+experiment=half paths=secret").from_environment.references
    assert found == {("data", "path"): ("/data/${oc.env:CLIENT}/a.txt", "/data/acme/a.txt")}


def test_a_group_that_nothing_uses_gets_a_note(load):
    composition = Composer().compose([f"hydra.searchpath=[{Path('conf').absolute()}]", "+paths=local"])
    checked(composition)
    assert composition.notes == ["Nothing refers to ${paths}, so that group has no effect."]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("train=slip", r"'train.steps'.*conf/train/slip.yaml, line 2"),
        ("+experiment=slip", r"'bf16'.*slip.yaml, line 3"),
        ("optim=mien", "'mine'"),
        ("+experiment=headless", "@package _global_"),
        ("+experiment=loop", "builds on itself"),
        ("+experiment=hlaf", "half"),
        ("experiment=half", r"\+experiment=half"),
        ("+experiment=half paths.rot=a", "paths.rot"),
        ("data.path=${hydra:runtime.cdw}/a.txt", "data.path: .*'runtime.cwd'"),
        ("+width=3", r"\$\{width\}"),
    ],
)
def test_slips(load, line, words):
    with pytest.raises(RefusedError, match=f"(?s){words}"):
        load(line)


@pytest.mark.filterwarnings("ignore:Future Hydra versions")
@pytest.mark.parametrize("base", ["1.1", "1.2"])
def test_inside_the_users_own_hydra_program(load, monkeypatch, base):
    seen = []

    @hydra.main(config_path=os.path.abspath("conf"), version_base=base)
    def program(own):
        seen.extend(load(f"train.seed={own.data} train.init_from=${{hydra:job.name}}").train for _ in range(2))
        seen.extend([HydraConfig.get().job.name, hydra.compose(overrides=["+data=3"]), str(hydra.version.getbase())])

    quiet = ["hydra/job_logging=none", "hydra/hydra_logging=none", "hydra.job.name=theirs", "hydra.job.chdir=false"]
    monkeypatch.setattr(sys, "argv", ["theirs.py", "+data=5", *quiet])
    program()
    assert (seen[0].seed, seen[0].init_from) == (5, "pipetrain") and seen[1] == seen[0]
    assert seen[2:] == ["theirs", {"data": 3}, base]
