import codecs
import pickle
import re
from functools import reduce
from pathlib import Path

import pytest
import yaml

from pipetrain import RefusedError, load_config
from pipetrain.config import limits
from pipetrain.config.load import as_recipe
from pipetrain.config.lora_options import OPTIONS
from pipetrain.config.other_trainers import _ADVICE, advice_for
from pipetrain.config.schema import Config
from pipetrain.config.search import SEARCH_KEYS
from pipetrain.config.typed import all_keys, to_settings
from pipetrain.utils import bundled

RECIPE = """\
model: {_target_: my_task.build_model, width: 256, name: café}
data:
  train: {_target_: my_task.load_rows, split: train}
  eval: {_target_: my_task.load_rows, split: dev}
  collate: {_target_: my_task.pad_batch, _partial_: true}
  shuffle: false
mesh: {pp: 2, bucket_mb: 8}
amp: bf16
optim: {kind: sgd, lr: 1e-1, momentum: 0.9}
train: {steps: 100, batch_size: 32, microbatch_size: 4}
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(*overrides, text=RECIPE):
        Path("mine.yaml").write_bytes(text.encode() if isinstance(text, str) else text)
        return load_config(["recipe=mine.yaml", *overrides])

    return load


def test_the_groups_default_to_what_the_schema_does():
    config = load_config(["model=hf"])
    assert config == Config(import_paths=config.import_paths)


def test_a_recipe_becomes_typed_picklable_data(load):
    config = load()
    assert config.model.kind == config.data.kind == "custom"
    assert config.model.target == {"_target_": "my_task.build_model", "width": 256, "name": "café"}
    assert config.model.name is None
    assert config.optim.target == {"_target_": "torch.optim.SGD", "lr": 0.1, "weight_decay": 0.0, "momentum": 0.9}
    assert (config.amp.kind, config.mesh.pp, config.train.steps) == ("bf16", 2, 100)
    assert pickle.loads(pickle.dumps(config)) == config


def test_a_choice_may_be_in_any_letter_case(load):
    config = load("amp=bf16", "amp.level=o2", "model.quantize=NF4", "mesh.pp=Auto", "pipeline.split=[Auto]")
    assert (config.amp.level, config.model.quantize, config.mesh.pp) == ("O2", "nf4", "auto")
    assert config.pipeline.split == ["Auto"]  # a module's name


def test_the_command_line_wins(load):
    config = load("train.batch_size=8", "amp=fp16", "model.width=3", "data.train.split=all", "data.eval=null")
    assert (config.train.batch_size, config.amp.kind, config.model.target["width"]) == (8, "fp16", 3)
    assert (config.data.train["split"], config.data.eval) == ("all", None)


@pytest.mark.parametrize("switch", ["optim=adamw", "optim.kind=adamw"])
def test_switching_a_group_keeps_the_keys_that_both_options_have(load, switch):
    assert load(switch).optim.target == {"_target_": "torch.optim.AdamW", "lr": 0.1, "weight_decay": 0.01}
    assert load("optim.eps=1e-6", switch).optim.target["eps"] == 1e-6
    assert load("optim=sgd").optim.target["momentum"] == 0.9


def test_switching_from_a_users_model_and_data_drops_their_arguments(load):
    config = load("model=hf", "model.name=gpt2", "data=text", "data.path=a.txt")
    assert (config.model.kind, config.model.target, config.model.name) == ("hf", None, "gpt2")
    assert (config.data.kind, config.data.train, config.data.collate, config.data.shuffle) == (
        "text",
        None,
        None,
        False,
    )


def test_a_preset_sets_its_own_keys_only(load):
    mesh = load("mesh.dp=3", "mesh=pp4").mesh
    assert (mesh.pp, mesh.dp, mesh.bucket_mb) == (4, 3, 8)


@pytest.mark.parametrize(
    ("overrides", "text"),
    [
        (["pipeline=low_memory", "pipeline=zb_v"], "log: {}"),
        (["pipeline=zb_v"], "pipeline: low_memory"),
        (["pipeline=zb_v"], "defaults: [override /pipeline: low_memory]"),
        ([], "defaults: [pipeline: low_memory]\npipeline: zb_v"),
    ],
)
def test_a_later_preset_leaves_the_other_keys_of_an_earlier_one(load, overrides, text):
    pipeline = load(*overrides, text=text).pipeline
    assert (pipeline.schedule, pipeline.recompute) == ("zb_v", "full")


def test_the_last_choice_of_a_kind_wins_however_it_is_written(load):
    assert load("amp.kind=fp16", "amp=fp32").amp.kind == load("amp=fp16", "amp.kind=fp32").amp.kind == "fp32"
    assert load("optim.kind=adamw", "optim._target_=a.B").optim.target == {"_target_": "a.B", "lr": 0.1}
    assert "momentum" not in load("optim=adamw", "optim=sgd").optim.target


@pytest.mark.parametrize("group", bundled.groups())
def test_every_option_loads(group):
    defaults = as_recipe(Config())[group]
    for name in bundled.groups()[group]:
        file = bundled.CONF / group / f"{name}.yaml"
        written = {"kind": name} if group == "data" else yaml.safe_load(file.read_text())
        written |= {"search": list(SEARCH_KEYS)} if name == "search" else {}
        expected = written if group in ("optim", "lr_schedule") else defaults | written
        assert as_recipe(load_config(["model=hf", f"{group}={name}"]))[group] == expected


def test_a_new_source_module_is_an_option(tmp_path, monkeypatch):
    (tmp_path / "data" / "sources").mkdir(parents=True)
    for name in ("__init__", "text", "audio"):
        (tmp_path / "data" / "sources" / f"{name}.py").write_text("raise ImportError")
    monkeypatch.setattr(bundled, "PACKAGE", tmp_path)
    options = bundled.groups.__wrapped__()
    monkeypatch.setattr(bundled, "groups", lambda: options)
    assert options["data"] == ["audio", "text"] and load_config(["data=audio"]).data.kind == "audio"


@pytest.mark.parametrize("name", bundled.recipes())
def test_every_bundled_recipe_loads(name):
    assert str(bundled.RECIPES) in load_config([f"recipe={name}"]).import_paths


def test_steps_and_epochs_clear_each_other(load):
    assert (load("train.epochs=2").train.steps, load("train.epochs=2").train.epochs) == (None, 2)
    assert load("train.steps=5", text="train: {epochs: 3}").train.epochs is None
    assert load("train.epochs=null").train.steps == 100


def test_warmup_steps_and_ratio_clear_each_other(load):
    def warmup(text, *overrides):
        config = load(*overrides, text=f"lr_schedule: {{{text}}}")
        assert load(text=yaml.safe_dump(as_recipe(config))).lr_schedule == config.lr_schedule
        return config.lr_schedule.warmup_steps, config.lr_schedule.warmup_ratio

    assert warmup("warmup_steps: 9", "lr_schedule.warmup_ratio=0.1", "lr_schedule=wsd") == (0, 0.1)
    assert warmup("warmup_ratio: 0.1", "lr_schedule.warmup_steps=0") == (0, None)
    assert warmup("warmup_ratio: 0.1, warmup_steps: 0", "lr_schedule=deepspeed_decay") == (0, 0.1)
    with pytest.raises(RefusedError, match="Keep one"):
        warmup("warmup_steps: 9, warmup_ratio: 0.1")


def test_a_scheduler_and_a_bundled_schedule_replace_each_other(load):
    own = load("lr_schedule._target_=a.B", "+lr_schedule.gamma=0.5", text="lr_schedule: {kind: wsd, warmup_steps: 9}")
    assert (own.lr_schedule.kind, own.lr_schedule.target) == ("custom", {"_target_": "a.B", "gamma": 0.5})
    text = yaml.safe_dump(as_recipe(own))
    assert load(text=text).lr_schedule == own.lr_schedule
    assert load("lr_schedule=constant", text=text).lr_schedule == Config().lr_schedule


def test_groups_are_typed_and_one_key_can_be_changed(load):
    config = load("train.groups.1.lr=1", text="train: {groups: [{match: a.*, eps: 1e-6}, {match: [b, c], lr: 2}]}")
    assert config.train.groups == [{"match": "a.*", "eps": 1e-6}, {"match": ["b", "c"], "lr": 1.0}]


@pytest.mark.parametrize(
    ("overrides", "applies"),
    [
        ([], True),
        (["mesh.dp=2", "model.config.num_hidden_layers=2", "model.lora.rank=2", "data.path=a.txt"], True),
        (["model=hf"], False),
        (["model.name=gpt2"], False),
        (["model._target_=a.b"], False),
        (["model.config={model_type: gpt2}"], False),
        (["model.config.model_type=gpt2"], False),
    ],
)
def test_the_quickstart_applies_only_without_a_model(overrides, applies):
    config = load_config(overrides)
    assert (config.data.tokenizer == "bytes") == ("hidden_size" in config.model.config) == applies


def test_targets_on_the_command_line():
    config = load_config(
        [
            *("+model.width=4", "model._target_=a.model", "data.train._target_=a.rows", "+data.train.size=9"),
            *("optim._target_=torch.optim.RMSprop", "optim.lr=0.5", "+optim.alpha=0.9"),
            *("loss._target_=a.loss", "loss.target_key=y", "log.loggers=[{_target_: a.Log}]"),
        ]
    )
    assert config.model.target == {"_target_": "a.model", "width": 4}
    assert (config.data.kind, config.data.train) == ("custom", {"_target_": "a.rows", "size": 9})
    assert config.optim.target == {"_target_": "torch.optim.RMSprop", "lr": 0.5, "alpha": 0.9}
    assert (config.loss.target, config.loss.target_key) == ({"_target_": "a.loss"}, "y")
    assert config.log.loggers == [{"_target_": "a.Log"}]


def test_a_targets_arguments_may_share_names_with_settings(load):
    text = "model: {_target_: a.b, kind: unet, config: {_target_: a.C, depth: 2}, lora: {rank: 4}}"
    model = load("model.kind=vit", "model.config.depth=3", text=text).model
    assert model.target == {"_target_": "a.b", "kind": "vit", "config": {"_target_": "a.C", "depth": 3}}
    assert (model.kind, model.lora.rank) == ("custom", 4)
    assert load("+model.kind=vit").model.target["kind"] == "vit"


def test_mappings_and_awkward_text_need_no_quotes():
    config = load_config(
        [
            "mesh.placements={'*.q_proj.weight': 'shard:0'}",
            "mesh.placements.layers.*.up.weight=shard:1",
            "data.columns.text=Review (full)",
            "data.path=/tmp/mes données/a=1.txt",
            "pipeline.split=[3]",
        ]
    )
    assert config.mesh.placements == {"*.q_proj.weight": "shard:0", "layers.*.up.weight": "shard:1"}
    assert (config.data.columns, config.data.path) == ({"text": "Review (full)"}, "/tmp/mes données/a=1.txt")
    assert config.pipeline.split == ["3"]


def test_removing_a_key(load):
    assert "momentum" not in load("~optim.momentum").optim.target
    assert load("~train.batch_size").train.batch_size == 16


def test_interpolation(load, monkeypatch):
    monkeypatch.setenv("STEPS", "7")
    config = load("model.width=${checkpoint.every}", "train.steps=${oc.env:STEPS}")
    assert (config.model.target["width"], config.train.steps) == (500, 7)


def test_a_recipe_builds_on_another_and_finds_its_files(tmp_path):
    folder = tmp_path / "mes recettes é"
    folder.mkdir()
    (folder / "words.txt").write_text("words")
    (folder / "base.yaml").write_text("defaults: [quickstart]\ndata: {path: words.txt}\ntrain: {seed: 1, steps: 2}")
    (folder / "top.yaml").write_text("defaults: [base, override /amp: bf16, _self_]\ntrain.seed: 2")
    config = load_config([f"recipe={folder / 'top.yaml'}"])
    assert (config.train.seed, config.train.steps, config.amp.kind) == (2, 2, "bf16")
    assert config.data.path == str(folder / "words.txt")
    assert config.import_paths == [str(folder), str(bundled.RECIPES), str(Path.cwd())]


@pytest.mark.parametrize("overrides", [[], ["optim._target_=a.B", "loss._target_=a.c", "lr_schedule=deepspeed_cosine"]])
def test_the_saved_form_loads_to_the_same_config(load, overrides):
    for config in (load(*overrides), load_config(overrides)):
        assert load(text=yaml.safe_dump(as_recipe(config))) == config


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_a_recipe_saved_on_windows_reads_the_same(load, encoding):
    assert load(text=RECIPE.replace("\n", "\r\n").encode(encoding)) == load()


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("trian.steps=1", "trian: .* 'train'"),
        ("train.bacth_size=1", "train.bacth_size: .* 'train.batch_size'"),
        ("+train.bacth_size=1", "'train.batch_size'"),
        ("train.lr=1", "'optim.lr'"),
        ("train.eval_delay=1", "no such key. The keys here are steps, "),
        ("+learning_rate=1", "optim.lr"),
        ("+experiment=a", "--config-dir"),
        ("model=hf model.target=a", "model.target: there is no such key"),
        ("data.tokenizer=1.10", "data.tokenizer: found 1.1, but it must be text"),
        ("pipeline.split=[[1]]", "pipeline.split.0: found \\[1\\], but it must be text"),
        ("log.loggers.0.a=1", "log.loggers"),
        ("model.widht=1", r"'model.width'.*\+model.widht"),
        ("data.train.spilt=a", "'data.train.split'"),
        ("optim.momentun=0.9", "'optim.momentum'"),
        ("optim=adamw optim.momentum=0.9", "optim.momentum: .*AdamW takes"),
        ("optim=adam", "'adamw'"),
        ("pipeline.schedule=zbv", r"'zb_v'.*\(command line\)"),
        ("train=fast", "train: .*mapping"),
        ("train.steps=many", "train.steps: found 'many'.*whole number"),
        ("train.steps=1.5", "whole number"),
        ("train.steps=true", "whole number"),
        ("train.steps.x=1", "train.steps: "),
        ("train.steps=0", "at least 1"),
        ("train.steps=1,2", "Add -m"),
        ("train.steps", "KEY=VALUE"),
        ("train.clip_norm=0", "null"),
        ("optim.lr=nan", "optim.lr"),
        ("optim.lr=-1", "at least 0"),
        ("optim.lr=${nothing}", "optim.lr: .*nothing"),
        ("optim.lr=${optim.lr}", "loop"),
        ("mesh.zero=4", "0, 1, 2 or 3"),
        ("mesh.zero=true", "mesh.zero: found True"),
        ("mesh.placements.a.b=shard", "shard:DIM"),
        ("data.eval_fraction=1", "below 1"),
        ("optim._target_=a.B optim=adamw", "Keep one"),
        ("data.train._target_=a.b data=text", "data.train: data=text is chosen too"),
        ("mesh=nothing mesh=pp2", "no option 'nothing'"),
        ("data.path=a.txt", "data.train is set too"),
        ("data.train._target_=rows", "dotted name"),
        ("pipeline.split=[a", "not valid"),
        ("model.lora.alpha=8", "model.lora.rank"),
        ("model.lora.use_dora=true", "use_dora: LoRA is off"),
        ("model.lora.rank=2 model.lora.use_dorra=true", "Did you mean 'model.lora.use_dora'"),
        ("model=hf model.lora.rnak=2", "Did you mean 'model.lora.rank'"),
        ("model=hf model.lora.r=2", "Set model.lora.rank"),
        ("model.lora.rank=2 model.lora.target_modules=[a]", "Set model.lora.targets"),
        ("model.lora.rank=2 model.lora.use_dora=maybe", "true or false"),
        ("model.lora.rank=2 model.lora.init_lora_weights=pissa", "changes the base"),
        ("model.lora.rank=2 model.lora.layer_replication=[[0,1]]", "cannot be set"),
        ("model=hf model.name=. model.revision=v1", "only a model on the hub"),
        ("lr_schedule=cosine lr_schedule.min_lr=1", "above optim.lr"),
        ("train.groups=[{lr:1}]", "train.groups.0.match: it is missing"),
        ("train.groups=[{match:a,weight_deacy:1}]", "train.groups.0.weight_deacy: .*'weight_decay'"),
        ("train.groups=[{match:a},{match:b,lr:-1}]", "train.groups.1.lr: .*at least 0"),
        ("optim=adamw train.groups=[{match:a,betas:[0.5]}]", "train.groups.0.betas: .*two numbers"),
        ("lr_schedule.warmup_type=log", "constant has only"),
        ("launch.node_rank=1", "launch.nodes"),
        ("launch.address=host", "host:port"),
        ("launch.address=127.0.0.1:99999", "host:port"),
        ("launch.device=cpu launch.backend=nccl", "gloo"),
        ("deepspeed.offload_optimizer=true", "train.engine=deepspeed"),
        ("train.batch_size=1000000000", f"limit of {limits.MICROBATCHES}"),
        ("mesh.pp=1000000", "limit"),
        ("simulate.costs=[1,2]", "backward_weight"),
        ("~optim.betas", "can be removed"),
        ("recipe=quikstart", "'quickstart'"),
        ("recipe=mien.yaml", "'mine.yaml'"),
    ],
)
def test_refused_overrides(load, overrides, words):
    with pytest.raises(RefusedError, match=words):
        load(*overrides.split())


@pytest.mark.parametrize(
    ("key", "advice"),
    [
        ("train.gradient_accumulation_steps", "train.batch_size .* train.microbatch_size"),
        ("learning_rate", "optim.lr"),
        ("optim.learning_rate", "optim.lr"),
        ("data.per_device_train_batch_size", "train.microbatch_size"),
        ("trainer.max_steps", "train.steps"),
        ("model.gradient_checkpointing", "pipeline.recompute"),
        ("amp.bf16", "amp=bf16"),
        ("parallelism.tensor_parallel_degree", "mesh.tp"),
    ],
)
def test_another_trainers_key_gets_the_way_to_say_it(load, key, advice):
    recipe = "log: {}\n" + key.replace(".", ":\n  ") + ": 4"
    for overrides, text, place in (([f"{key}=4"], "log: {}", "command line"), ([], recipe, "mine.yaml, line [23]")):
        with pytest.raises(RefusedError, match=rf"^{key}: pipetrain has no such key.*{advice}.*\({place}\)"):
            load(*overrides, text=text)


def test_all_advice_names_real_keys_and_hides_none():
    named = {key for advice in _ADVICE.values() for key in re.findall(r"\b\w+(?:\.\w+)+", advice)}
    others = {"optim.betas", "optim.eps", "data.train._target_", "hydra.run.dir", "metrics.jsonl", "0.9", "0.95"}
    assert named - {*all_keys(), *(f"model.lora.{name}" for name in OPTIONS)} == others
    assert [key for key in all_keys() if advice_for(key)] == []


def doubling(first, later):
    return (
        "model:\n  _target_: a.b\n"
        + first
        + "".join(later.replace("N", str(n + 1)).replace("M", str(n)) for n in range(25))
    )


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("amp: bf16\ntrain:\n  stepz: 3", r"'train.steps'.*mine.yaml, line 3"),
        ("train: {steps: 1, epochs: 1}", "Keep one"),
        ("train: {freeze: [*.bias]}", "quotes around a glob"),
        ("train: {steps: 1}\ntrain: {seed: 1}", "line 2: train is given twice"),
        ("train:\n\tsteps: 1", "line 2.*tabs"),
        ("train:\n  steps: ???", "Set it on the command line"),
        ("train:\n  - steps", "mapping"),
        ("model: gpt2", "no option 'gpt2'"),
        ("model: {build: a.b}", "model.build: there is no such key"),
        ("data: {train: {split: a}}", "data.train._target_: it is missing"),
        ("optim: {kind: custom}", "optim._target_"),
        ("- a", "holds a list"),
        ("", "holds nothing"),
        ("a: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("defaults: [mine]", "builds on itself"),
        (b"# caf\xe9\namp: bf16", "line 1: .*UTF-8"),
        (codecs.BOM_UTF16_LE + b"a", "not valid utf-16"),
        (RECIPE.replace("  shuffle: ", "\xa0\xa0shuffle:\xa0"), "no-break space"),
        ("model: {_target_: a.b, width:\xa08}", "line 1 holds a no-break space"),
        ("model:\n  _target_: a.b\n  width: \xa08", "line 3 holds a no-break space"),
        ("amp: bf16\n\x1a", "line 2: .*control character"),
        pytest.param("#" * (limits.FILE_BYTES + 1), "KiB", id="size"),
        pytest.param("a: " + "[" * 2000 + "]" * 2000, "nested", id="depth"),
        ("model: &a {again: *a}", "nested"),
        pytest.param(doubling("  k0: &k0 x\n", "  kN: &kN [*kM, *kM]\n"), "aliases", id="aliases"),
        pytest.param(doubling("  k0: x\n", "  kN: ${.kM}${model.kM}\n"), "expand", id="references"),
    ],
)
def test_refused_recipes(load, text, words):
    with pytest.raises(RefusedError, match=words):
        load(text=text)


def test_the_manual_has_the_schemas_keys_and_defaults():
    manual = (Path(__file__).parents[2] / "docs" / "configuration.md").read_text()
    documented = {}
    for keys, defaults in re.findall(r"(?m)^\| (`.*?) \| (.*?) \|", manual.split("\n## Keys\n")[1].split("\n## ")[0]):
        documented.update(
            zip(re.findall("`(.*?)`", keys), map(yaml.safe_load, re.findall("`(.*?)`", defaults)), strict=True)
        )
    settings = to_settings(Config())
    keys = [key for key in all_keys() if not key.endswith(".kind")]  # these are the groups
    assert documented == {key: reduce(dict.get, key.split("."), settings) for key in keys}
    listed = {group: set(re.findall(r"`(\w+)`", text)) for group, text in re.findall(r"\| `(\w+)=` \|(.*)", manual)}
    listed["pipeline"] = set(bundled.groups()["pipeline"])  # which the manual gives as "each schedule"
    assert listed == {group: set(options) for group, options in bundled.groups().items()}
