"""Groups and freezing give a plain loop's result on any mesh, or are refused before the first step."""

import dataclasses
import random
from fnmatch import fnmatchcase
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import default_collate

from pipetrain import RefusedError, load_config
from pipetrain.checkpoint.reader import MODEL_PREFIX, Checkpoint
from pipetrain.config.schema import Config, TrainConfig
from pipetrain.ir.mesh import Mesh
from pipetrain.models.freezing import check_freezing, freeze
from pipetrain.optim.optimizer import group_notes, inspect_optimizer, make_updater, state_ratio
from pipetrain.optim.optimizer_probe import check_optimizer
from pipetrain.optim.settings import OptimizerSettings
from pipetrain.trainer import check, loop
from tests import toys
from tests.support import Result, Scenario, assert_same

MODEL = partial(toys.TinyLM, layers=2, tied=True)
JOB = Scenario(MODEL, toys.tokens(), eval_samples=toys.tokens(4, seed=1))
GROUPS = "train.groups=[{match:head.*,lr:0.3,momentum:0.0},{match:[*.up.*,embed.*],lr:0.02,weight_decay:0.5}]"
COMMON = (
    f"{GROUPS} train.freeze=[blocks.0.down.*,*.norm.bias] optim.weight_decay=0.1 +optim.momentum=0.8 "
    "train.decay=matrices train.steps=4 train.microbatch_size=4 checkpoint.every=2"
)
SCHEDULER = "lr_schedule._target_=torch.optim.lr_scheduler."
ONE_CYCLE = f"{SCHEDULER}OneCycleLR +lr_schedule.pct_start=0.5"
PLATEAU = f"{SCHEDULER}ReduceLROnPlateau +lr_schedule.patience=0 +lr_schedule.threshold=0.5 train.eval_every=1"
SCHEDULERS = {
    "lr_schedule=linear": lambda at: lr_scheduler.LinearLR(at, 1.0, 0.0, 4),
    ONE_CYCLE: lambda at: lr_scheduler.OneCycleLR(at, [each["lr"] for each in at.param_groups], 4, pct_start=0.5),
    PLATEAU: lambda at: lr_scheduler.ReduceLROnPlateau(at, patience=0, threshold=0.5),
}


def train_plain(schedule):
    torch.manual_seed(0)
    model = MODEL()
    start = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    first, second = model.blocks
    for frozen in (first.down.weight, first.down.bias, first.norm.bias, second.norm.bias):
        frozen.requires_grad_(False)
    groups = [
        {"params": [model.embed.weight], "lr": 0.3, "momentum": 0.0},
        {"params": [first.up.weight, second.up.weight], "lr": 0.02, "weight_decay": 0.5},
        {"params": [first.up.bias, second.up.bias], "lr": 0.02, "weight_decay": 0.0},
        {"params": [second.down.weight]},
        {"params": [second.down.bias, first.norm.weight, second.norm.weight], "weight_decay": 0.0},
    ]
    optimizer, metrics = torch.optim.SGD(groups, lr=0.1, momentum=0.8, weight_decay=0.1), []
    scheduler = SCHEDULERS[schedule](optimizer)
    for step in range(4):
        optimizer.zero_grad()
        (loss := model(**default_collate(JOB.samples[step % 2 * 8 :][:8]))).backward()
        metrics.append({"loss": loss.item(), "lr": optimizer.param_groups[-1]["lr"]})
        optimizer.step()
        scheduler.step(*[model(**default_collate(JOB.eval_samples)).item()] * (schedule == PLATEAU))
    return Result(metrics, model.state_dict(), start)


def assert_as_plain(folder, schedule, tolerance=1e-3):
    ours, plain = Result.read(folder), train_plain(schedule)
    assert_same(ours, plain, tolerance)
    for name in ("blocks.0.down.weight", "blocks.0.down.bias"):
        assert torch.equal(ours.weights[name], plain.start[name].to(ours.weights[name].dtype))


def in_turn(runs, _, world):
    """Each run's refusal, or each check's verdict. Starting ranks takes longer than these do."""
    outcomes = {}
    for name, config in runs:
        (world.run_dir / name).mkdir(exist_ok=True)
        own = dataclasses.replace(world, run_dir=world.run_dir / name)
        try:
            outcomes[name] = check.check(config, own) if name == "check" else loop.train(config, own)
        except RefusedError as error:
            outcomes[name] = str(error)
    return outcomes


def launch(folder, mesh, runs):
    def config_of(settings):
        return JOB.config(*{at.partition("=")[0]: at for at in f"{COMMON} {mesh} {settings}".split()}.values())

    return JOB.launch(folder, *mesh.split(), task=partial(in_turn, [(name, config_of(at)) for name, at in runs]))


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory):
    folder = tmp_path_factory.mktemp("groups")
    resume = f"{ONE_CYCLE} checkpoint.resume={folder}/cycle/checkpoints/step_2"
    runs = [
        ("cycle", ONE_CYCLE),
        ("resumed", resume),
        ("changed", f"{resume} train.groups=[{{match:*.up.*,lr:0.0}}] train.freeze=[embed.*]"),
        ("plateau", f"{PLATEAU} train.steps=2"),
        ("plateau", PLATEAU),
        ("cycle", f"{ONE_CYCLE} train.steps=6 train.freeze=[]"),
        ("check", ONE_CYCLE),
    ]
    return folder, launch(folder, "mesh.pp=2", runs)


def test_a_scheduler_sets_each_groups_rate_and_momentum_and_resumes_bit_for_bit(pipeline):
    assert_as_plain(pipeline[0] / "cycle", ONE_CYCLE)
    whole, resumed = (Result.read(pipeline[0] / name).weights for name in ("cycle", "resumed"))
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


def test_a_plateau_is_remembered_when_a_finished_run_goes_on(pipeline):
    assert_as_plain(pipeline[0] / "plateau", PLATEAU)


def test_a_resume_takes_the_new_groups_and_freezing_or_refuses_them(pipeline):
    folder, outcomes = pipeline
    saved, weights = Checkpoint(folder / "cycle/checkpoints/step_2"), Result.read(folder / "changed").weights
    kept = {name for name, tensor in weights.items() if torch.equal(tensor, saved.read(MODEL_PREFIX + name))}
    assert kept == {name for name in weights if ".up." in name or name.startswith(("embed", "head"))}
    assert "which parameters are trained" in outcomes["cycle"]


def test_check_honours_them(pipeline):
    assert pipeline[1]["check"] is True


@pytest.mark.parametrize(
    ("mesh", "variants"),
    [
        ("mesh.pp=1 mesh.dp=2", ["mesh.zero=3"]),
        pytest.param("mesh.pp=1 mesh.tp=2", ["mesh.zero=0"], marks=pytest.mark.slow),
        pytest.param(
            "mesh.pp=2 mesh.dp=2",
            ["mesh.zero=1", "mesh.zero=2", "train.engine=deepspeed", "train.engine=deepspeed mesh.zero=3"],
            marks=pytest.mark.slow,
        ),
    ],
)
def test_other_meshes(tmp_path, mesh, variants):
    runs = [(variant, schedule) for variant in variants for schedule in ("lr_schedule=linear", ONE_CYCLE)]
    launch(tmp_path, mesh, [(str(index), " ".join(run)) for index, run in enumerate(runs)])
    for index, (_, schedule) in enumerate(runs):
        assert_as_plain(tmp_path / str(index), schedule)


@pytest.mark.slow
def test_check_passes_with_master_weights(tmp_path):
    assert (
        launch(tmp_path, "mesh.pp=1 mesh.dp=2", [("check", f"amp=bf16 amp.level=O2 mesh.zero=2 {ONE_CYCLE}")])["check"]
        is True
    )


def prepared(model, groups=(), frozen=(), **train):
    freeze(model, frozen)
    config = Config(train=TrainConfig(groups=list(groups), freeze=list(frozen), **train))
    return config, [*check_freezing(model, frozen), *group_notes(config, model)]


def test_any_globs_give_each_tensor_the_first_matchs_rate_or_a_refusal():
    draw, trained = random.Random(0), 0
    globs = ["*", "head.*", "embed.weight", "*.bias", "blocks.0.*", "blocks.[01].up.*", "*norm*", "blocks.1.*.weight"]
    for _ in range(100):
        model, names = toys.TinyLM(layers=2, width=2, tied=draw.random() < 0.5), {}
        for name, parameter in model.named_parameters(remove_duplicate=False):
            names.setdefault(parameter, []).append(name)
        frozen, matches = draw.sample(globs, draw.randint(0, 2)), draw.sample(globs, draw.randint(1, 3))
        rates = [*[-1] * len(frozen), *range(len(matches)), 1e-4]
        expected = {
            own[0]: next(
                rate for glob, rate in zip([*frozen, *matches, "*"], rates) if any(fnmatchcase(at, glob) for at in own)
            )
            for own in names.values()
        }
        groups = [{"match": glob, "lr": float(rate)} for rate, glob in enumerate(matches)]
        if not set(range(len(matches))) <= set(expected.values()):
            with pytest.raises(RefusedError, match="no parameter"):
                prepared(model, groups, frozen)
            continue
        settings, trained = OptimizerSettings.of(prepared(model, groups, frozen)[0], model), trained + 1
        weights = {name: torch.zeros(1) for name, at in model.named_parameters() if at.requires_grad}
        peak = inspect_optimizer(settings).peak_lr
        updater = make_updater(settings, weights, dict.fromkeys(weights, (1,)))
        updater.step({name: -torch.ones(1) for name in weights}, peak / 2, peak)  # Adam's first step is the rate
        moved = {name: 2 * weights[name].item() if name in weights else -1 for name in expected}
        assert moved == pytest.approx(expected, rel=1e-4)
    assert trained > 30


def test_the_notes_give_sizes_rates_and_ties():
    assert prepared(MODEL(), [{"match": "head.*", "lr": 1}, {"match": "*.bias", "eps": 0.1}], ["*.norm.*"])[1] == [
        "train.freeze matches 64 parameters in 4 tensors.",
        "Group 0, 'head.*': 512 parameters in 1 tensor, lr 1. It also has embed.weight, which is tied to head.weight.",
        "Group 1, '*.bias': 96 parameters in 4 tensors, lr 0.0001, eps 0.1.",
        "In no group: 2,048 parameters in 4 tensors, lr 0.0001.",
    ]


@pytest.mark.parametrize(
    ("matches", "frozen", "words"),
    [
        ([], ["blocks.0"], r"train.freeze: 'blocks.0' matches no parameter. Did you mean 'blocks.0.\*'"),
        ([], ["blocks.[0-11].*"], r"train.freeze: \[0-11\] in .* one character"),
        (["*.[1, 10].*"], [], r"train.groups.0.match: \[1, 10\] in .* one character"),
        ([], ["*.bais"], r"Did you mean '\*.bias'"),
        (["*.bias", "haed.weight"], [], r"train.groups.1.match: .* Did you mean 'head.weight'"),
        ([["*.bias", "block.*"]], [], r"Did you mean 'blocks.\*'"),
        ([], ["blocks.*", "head.*"], "leaves no parameter to train. It also freezes embed.weight, which is tied"),
        (["blocks.*", "*.bias"], [], r"train.groups.1: .*'blocks.\*' comes before it"),
        (["embed.*", "head.*"], [], "takes head.weight, which is tied to embed.weight"),
        (["head.*"], ["embed.*"], "train.freeze takes head.weight, which is tied to embed.weight"),
        (["*.bias"], [], "train.decay=matrices decays none of it"),
    ],
)
def test_what_would_have_no_effect_is_refused_with_the_cause(matches, frozen, words):
    groups = [{"match": glob, "weight_decay": 0.1} for glob in matches]
    with pytest.raises(RefusedError, match=words):
        prepared(MODEL(), groups, frozen, decay="matrices" if "decay" in words else "all")


def test_one_glob_needs_no_list():
    config = load_config(["train.freeze=*.bias", "train.groups=[{match:head.*}]"])
    assert (config.train.freeze, config.train.groups) == (["*.bias"], [{"match": "head.*"}])


class FirstGroupsRate(torch.optim.SGD):
    def step(self):
        for weight in (weight for group in self.param_groups for weight in group["params"]):
            weight.data -= self.param_groups[0]["lr"] * weight.grad


@pytest.mark.parametrize(
    ("name", "group", "words"),
    [
        ("torch.optim.RMSprop", "lr:0.5,momentum:0.5", None),
        ("tests.optim.optimizers.Lookahead", "lr:0.5", None),
        ("torch.optim.RMSprop", "alhpa:0.5", "train.groups.0.alhpa: .*'alpha'"),
        ("torch.optim.RMSprop", "momentum:-1", "train.groups.0: .*Invalid momentum"),
        ("tests.optim.optimizers.Paired", "lr:0.5", "does not take lr from each"),
        (f"{__name__}.FirstGroupsRate", "lr:0.5", "does not take lr from each"),
    ],
)
def test_an_optimizer_of_the_users_must_honour_the_groups(name, group, words):
    config = load_config(["model=hf", f"optim._target_={name}", "optim.lr=0.1", f"train.groups=[{{match:a,{group}}}]"])
    settings = OptimizerSettings.of(config)
    probe = partial(check_optimizer, settings, config.lr_schedule, Mesh({}), 0, "native")
    if words:
        with pytest.raises(RefusedError, match=words):
            probe()
    else:
        probe()
        assert state_ratio(settings) == 2


def test_a_rate_of_zero_outside_the_groups_leaves_them_scheduled():
    config = load_config(["model=hf", "optim=sgd", "optim.lr=0", "train.groups=[{match:weight,lr:0.5}]"])
    settings = OptimizerSettings.of(config, nn.Linear(1, 1))
    weights, peak = {"weight": torch.zeros(1), "bias": torch.zeros(1)}, inspect_optimizer(settings).peak_lr
    make_updater(settings, weights, dict.fromkeys(weights, (1,))).step(
        dict.fromkeys(weights, torch.ones(1)), peak / 4, peak
    )
    assert [tensor.item() for tensor in weights.values()] == [-0.125, 0]


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": toys.VOCABULARY, "n_positions": 8, "n_embd": 16, "n_layer": 2, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, initializer_range=0.1))


@pytest.mark.slow
def test_a_group_reaches_every_part_of_a_fused_projection(tmp_path):
    job, group = Scenario(gpt2, toys.tokens()), "train.groups=[{match:*.c_attn.*,lr:0.0}]"
    weights = job.train(tmp_path, "mesh.pp=1", "mesh.tp=2", group, "train.freeze=[lm_head.*]").weights
    torch.manual_seed(0)
    start = gpt2().state_dict()
    kept = {name for name, tensor in weights.items() if torch.equal(tensor, start[name])}
    assert kept == {name for name in weights if ".c_attn." in name or ".wte." in name}


@pytest.mark.slow
def test_adapters_are_grouped_frozen_and_saved_under_the_models_own_names(tmp_path):
    import peft

    toys.llama().save_pretrained(tmp_path / "base")
    job = Scenario(partial(type(toys.llama()).from_pretrained, tmp_path / "base"), toys.tokens())
    settings = "model.lora.rank=2", "model.lora.modules_to_save=[norm]", "mesh.pp=2"
    frozen = "train.freeze=[model.layers.0.*.lora_A.weight,model.norm.weight]"
    job.launch(tmp_path / "run", *settings, frozen, "train.groups=[{match:model.layers.1.*.lora_B.*,lr:1.6}]")
    torch.manual_seed(0)
    plain = peft.get_peft_model(job.model(), peft.LoraConfig(r=2, modules_to_save=["norm"]))
    start = {name: tensor.clone() for name, tensor in plain.state_dict().items()}
    trained = {
        name: at
        for name, at in plain.named_parameters()
        if at.requires_grad and ".model.norm." not in name and not (".0." in name and "lora_A" in name)
    }
    groups = [
        {"params": [at], "lr": 1.6 if ".1." in name and "lora_B" in name else 0.1} for name, at in trained.items()
    ]
    optimizer = torch.optim.SGD(groups)
    for first in (0, 8):
        optimizer.zero_grad()
        plain(**default_collate(job.samples[first : first + 8])).loss.backward()
        optimizer.step()
    ours = peft.PeftModel.from_pretrained(job.model(), tmp_path / "run" / "model").state_dict()
    for name, tensor in plain.state_dict().items():
        assert (ours[name] - tensor).norm() <= 1e-3 * (tensor - start[name]).norm(), name


@pytest.mark.slow
def test_state_that_new_groups_would_misread_is_refused_and_thawed_weights_carry_over(tmp_path):
    def resuming(name):
        return f"checkpoint.resume={tmp_path / name}/checkpoints/step_2"

    def config_of(settings):
        return JOB.config("mesh.pp=1", "train.steps=3", "checkpoint.every=2", *settings.split())

    own, half = "optim._target_=tests.optim.optimizers.Hoarding", "amp=bf16 amp.level=O2"
    runs = {
        "own": f"{own} train.groups=[{{match:head.*,lr:0.01}}]",
        "faster": f"{own} train.groups=[{{match:head.*,lr:0.02}}] {resuming('own')}",
        "regrouped": f"{own} train.groups=[{{match:*.bias,lr:0.01}}] {resuming('own')}",
        "adamw": "optim=adamw",
        "amsgrad": f"optim=adamw train.groups=[{{match:*.bias,amsgrad:true}}] {resuming('adamw')}",
        "half": f"{half} train.freeze=[blocks.*]",
        "thawed": f"{half} train.groups=[{{match:blocks.*,lr:0.0}}] {resuming('half')}",
    }
    task = partial(in_turn, [(name, config_of(settings)) for name, settings in runs.items()])
    refusals = {name: at for name, at in JOB.launch(tmp_path, "mesh.pp=1", task=task).items() if isinstance(at, str)}
    assert list(refusals) == ["regrouped", "amsgrad"]
    assert "for each group" in refusals["regrouped"] and "max_exp_avg_sq" in refusals["amsgrad"]
    before, after = (Result.read(tmp_path / name).weights for name in ("half", "thawed"))
    assert all(torch.equal(after[name], before[name].float()) for name in before if name.startswith("blocks."))
