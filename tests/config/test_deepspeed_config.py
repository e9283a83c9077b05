import json
from types import SimpleNamespace

import pytest

from pipetrain import RefusedError
from pipetrain.config.composer import Composer
from pipetrain.config.load import checked
from pipetrain.optim.rate_curves import rate

BATCH, SIZE, COUNT = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"


def load(overrides):
    composition = Composer().compose(overrides)
    return SimpleNamespace(config=checked(composition), notes=composition.notes)


@pytest.fixture
def translate(tmp_path):
    def translate(values, *overrides):
        path = tmp_path / "ds é.json"
        path.write_bytes(values if isinstance(values, bytes) else json.dumps(values).encode())
        return load(["model=hf", f"deepspeed.config={path}", *overrides])

    return translate


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({BATCH: 24, SIZE: 3, COUNT: 4}, (24, 3)),
        ({BATCH: 24, SIZE: 3}, (24, 3)),
        ({BATCH: 24, COUNT: 4}, (24, 3)),
        ({SIZE: 3, COUNT: 4}, (24, 3)),
        ({BATCH: 24}, (24, 12)),
        ({SIZE: 3}, (6, 3)),
        ({BATCH: "auto", SIZE: 3, COUNT: 4}, (24, 3)),
        ({BATCH: "auto", SIZE: 4, COUNT: "auto"}, (16, 4)),
        ({BATCH: "auto", SIZE: "auto", COUNT: "auto"}, (16, 2)),
        ({BATCH: "auto", SIZE: "auto", COUNT: 8}, (32, 2)),
    ],
)
def test_batch_sizes_with_two_replicas(translate, values, expected):
    train = translate(values, "mesh.dp=2").config.train
    assert (train.batch_size, train.microbatch_size) == expected


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["train.microbatch_size=3"], (24, 3)),
        (["train.batch_size=40"], (40, 5)),
        (["train.batch_size=40", "train.microbatch_size=2"], (40, 2)),
    ],
)
def test_accumulation_steps_complete_the_users_sizes(translate, overrides, expected):
    loaded = translate({BATCH: "auto", SIZE: "auto", COUNT: 4}, "mesh.dp=2", *overrides)
    assert (loaded.config.train.batch_size, loaded.config.train.microbatch_size) == expected
    assert any(COUNT in note for note in loaded.notes) == (len(overrides) == 2)


def test_keys_with_an_equivalent(translate):
    values = {
        "pipeline": {"stages": 4, "activation_checkpoint_interval": 1},
        "tensorboard": {"enabled": True},
        "compile": {"deepcompile": True},
        "tensor_parallel": {"tp": {"tp_size": 2}},
        "zero_optimization": {"stage": 1, "reduce_bucket_size": 2**21},
    }
    loaded = translate(values)
    config = loaded.config
    assert (config.mesh.pp, config.mesh.tp, config.mesh.bucket_mb, config.pipeline.recompute) == (4, 2, 8, "full")
    assert config.log.tensorboard and config.compile.enabled and not loaded.notes
    for wanted, expected in ((True, "full"), (False, "none")):
        section = {"activation_checkpointing": {"partition_activations": wanted, "number_checkpoints": None}}
        assert translate(section).config.pipeline.recompute == expected


def test_none_of_deepspeeds_own_keys_is_taken_for_a_misspelling(translate):
    from deepspeed.runtime.precision_config import DeepSpeedBF16Config, DeepSpeedFP16Config
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

    sections = {"fp16": DeepSpeedFP16Config, "bf16": DeepSpeedBF16Config, "zero_optimization": DeepSpeedZeroConfig}
    values = {name: dict.fromkeys(schema.model_fields) for name, schema in sections.items()}
    values["fp16"] |= {"enabled": True, "loss_scale": 8}
    values["zero_optimization"]["stage"] = 2
    assert translate(values).config.amp.init_scale == 8


@pytest.mark.parametrize(
    ("remedy", "kept", "lost"),
    [
        ("optim=adamw", {"betas": [0.8, 0.9], "eps": 1e-6}, []),
        ("optim._target_=torch.optim.RAdam", {"betas": [0.8, 0.9], "eps": 1e-6}, []),
        ("optim=sgd", {}, ["betas", "eps"]),
        ("optim._target_=torch.optim.Adagrad", {"eps": 1e-6}, ["betas"]),
    ],
)
def test_a_replaced_optimizer_keeps_what_it_shares(translate, remedy, kept, lost):
    params = {"lr": 0.007, "weight_decay": 0.1, "betas": [0.8, 0.9], "eps": 1e-6, "max_coeff": 0.3}
    loaded = translate({"optimizer": {"type": "Lamb", "params": params}}, remedy)
    del loaded.config.optim.target["_target_"]
    assert loaded.config.optim.target == {"lr": 0.007, "weight_decay": 0.1} | kept
    assert loaded.notes[0].endswith(f": {', '.join(f'optimizer.params.{key}' for key in [*lost, 'max_coeff'])}.")


def test_a_replaced_scheduler_keeps_its_peak(translate):
    params = {"cycle_min_lr": 0.001, "cycle_max_lr": 0.02, "decay_lr_rate": 0.1}
    values = {"optimizer": {"type": "Adam"}, "scheduler": {"type": "OneCycle", "params": params}}
    config = translate(values, "lr_schedule=cosine").config
    assert (config.optim.target["lr"], config.lr_schedule.min_lr) == (0.02, 0.001)
    params = {"warmup_max_lr": 0.02, "warmup_num_steps": 7, "total_num_steps": 90}
    config = translate({"scheduler": {"type": "WarmupDecayLR", "params": params}}, "lr_schedule=linear").config
    assert (config.optim.target["lr"], config.lr_schedule.warmup_steps, config.lr_schedule.total_steps) == (0.02, 7, 90)


def test_a_torch_scheduler_becomes_a_target_unless_the_user_names_another(translate):
    values = {"scheduler": {"type": "StepLR", "params": {"step_size": 5, "gamma": 0.5}}}
    target = translate(values, "lr_schedule.gamma=0.25").config.lr_schedule.target
    assert target == {"_target_": "torch.optim.lr_scheduler.StepLR", "step_size": 5, "gamma": 0.25}
    for each in (values, {"scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 7}}}):
        loaded = translate(each, "lr_schedule._target_=my.Scheduler")
        assert loaded.config.lr_schedule.target == {"_target_": "my.Scheduler"}
        assert "scheduler.params." in loaded.notes[0]


def test_a_whole_config(translate):
    loaded = translate(
        {
            "optimizer": {"type": "Adam", "params": {"lr": 3e-5, "betas": [0.8, 0.99], "eps": "auto"}},
            "fp16": {"enabled": True, "loss_scale": 0, "initial_scale_power": 12},
            "gradient_clipping": 0,
            "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}, "overlap_comm": True},
            "steps_per_print": 10,
        }
    )
    config = loaded.config
    adamw = {"_target_": "torch.optim.AdamW", "lr": 3e-5, "weight_decay": 0.0, "betas": [0.8, 0.99]}
    assert config.optim.target == adamw
    amp = config.amp
    assert (amp.kind, amp.init_scale, amp.growth_interval, amp.hysteresis) == ("fp16", 4096, 1000, 2)
    assert (config.train.clip_norm, config.mesh.zero) == (None, 2)
    assert (config.train.engine, config.deepspeed.offload_optimizer) == ("deepspeed", True)
    (note,) = loaded.notes
    assert note.endswith("no effect: zero_optimization.overlap_comm, steps_per_print.")


def test_silence_means_deepspeeds_defaults_and_auto_means_ours(translate):
    from deepspeed.runtime.constants import GRADIENT_CLIPPING_DEFAULT

    config = translate({"optimizer": {"type": "AdamW"}}).config
    assert (config.optim.target["lr"], config.optim.target["weight_decay"]) == (1e-3, 0)
    assert config.train.clip_norm == GRADIENT_CLIPPING_DEFAULT
    auto = {
        "optimizer": {"type": "AdamW", "params": dict.fromkeys(["lr", "betas", "weight_decay"], "auto")},
        "fp16": {"enabled": "auto", "initial_scale_power": 8},
        "bf16": {"enabled": "auto"},
        "gradient_clipping": "auto",
    }
    assert translate(auto).config.optim == load(["model=hf"]).config.optim
    assert translate(auto).config.amp.kind == "fp32"
    assert translate(auto, "amp=fp16").config.amp.init_scale == 256


def test_coupled_decay_and_a_fixed_scale(translate):
    values = {"optimizer": {"type": "adam", "params": {"adam_w_mode": False}}}
    config = translate(values | {"fp16": {"enabled": True, "loss_scale": 128}}).config
    assert config.optim.target["_target_"] == "torch.optim.Adam"
    assert (config.amp.init_scale, config.amp.growth_factor, config.amp.backoff_factor) == (128, 1, 1)


def test_the_recipe_and_the_command_line_win_but_an_unasked_quickstart_does_not(tmp_path):
    values = {BATCH: 24, SIZE: 3, "gradient_clipping": 0.5, "bf16": {"enabled": True}}
    (tmp_path / "ds.json").write_text(json.dumps(values))
    (tmp_path / "mine.yaml").write_text("deepspeed: {config: ds.json}\ntrain: {batch_size: 12, clip_norm: 2}")
    config = load([f"recipe={tmp_path / 'mine.yaml'}", "train.clip_norm=3"]).config
    train = config.train
    assert (train.batch_size, train.microbatch_size, train.clip_norm, config.amp.kind) == (12, 3, 3, "bf16")
    assert load([f"deepspeed.config={tmp_path / 'ds.json'}"]).config.train.batch_size == 24


def test_stage_3_shards_the_weights(tmp_path):
    zero = {"stage": 3, "offload_optimizer": {"device": "cpu"}, "stage3_prefetch_bucket_size": "auto"}
    (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": zero}))
    config = load([f"deepspeed.config={tmp_path / 'ds.json'}"]).config
    assert (config.mesh.zero, config.train.engine, config.deepspeed.offload_optimizer) == (3, "deepspeed", True)


@pytest.mark.parametrize(
    ("values", "words", "remedy"),
    [
        ({"optimizer": {"type": "Lamb", "params": {"lr": 1}}}, "Lamb", "optim=adamw"),
        ({"scheduler": {"type": "OneCycle"}}, "OneCycle", "lr_schedule=cosine"),
        ({"fp16": {"enabled": True}, "bf16": {"enabled": True}}, "bf16 is enabled too", "amp=bf16"),
        ({BATCH: 10, COUNT: 4}, "does not divide", "train.microbatch_size=2"),
        ({"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "nvme"}}}, "nvme", None),
        ({"elasticity": {"enabled": True, "max_train_batch_size": 64}}, "elasticity", "train.batch_size=64"),
        ({"fp16": {"enabled": True, "consecutive_hysteresis": True}}, "consecutive_hysteresis", "amp=bf16"),
        ({"optimizer": {"type": "Adam", "params": {"max_grad_norm": 2}}}, "gradient_clipping", "train.clip_norm=2"),
        ({"optimizer": {"type": "Adam", "params": {"bias_correction": False}}}, "bias_correction", "optim=adamw"),
        ({"scheduler": {"type": "WarmupLR", "params": {"warmup_steps": 5}}}, "params.warmup_steps", None),
        ({"gradient_clipping": None}, "Write 0", "train.clip_norm=null"),
        ({"dataloader_drop_last": True}, "dataloader_drop_last", None),
        ({"gradient_allreduce_op": "sum"}, "gradient_allreduce_op", None),
        ({"zero_optimization": {"stage": 2, "zenflow": {}}}, "zenflow", None),
        ({"zero_optimization": {"zero_quantized_gradients": True}}, "zero_quantized_gradients", None),
        ({"data_efficiency": {"enabled": "true"}}, "data_efficiency", None),
        ({"bf16": {"enable": True}}, "bf16.enable: .*'enabled'", None),
        ({BATCH: 10, SIZE: 2, COUNT: 2}, "not a multiple", None),
        ({BATCH: "many"}, "whole number", None),
        ({"fp16": True}, "JSON object", None),
        ({"gradient_cliping": 1}, "'gradient_clipping'", None),
        ({"optimizer": {"type": "AdamW", "params": {"weight_deacy": 1}}}, "weight_decay.*ds é.json", None),
        ({"progressive_layer_drop": {"enabled": True}}, "progressive_layer_drop", None),
        (b'{\n"a": }', "line 2", None),
        (b'{"a": 1, "a": 2}', "twice", None),
    ],
)
def test_what_cannot_be_honoured_is_refused_unless_replaced(translate, values, words, remedy):
    with pytest.raises(RefusedError, match=words):
        translate(values)
    if remedy:
        translate(values, remedy)


def test_offload_yields_to_the_native_engine(translate):
    loaded = translate({"zero_optimization": {"stage": 1, "cpu_offload": True}}, "train.engine=native")
    assert not loaded.config.deepspeed.offload_optimizer
    assert "cpu_offload" in loaded.notes[0]


def test_comments_trailing_commas_and_utf16(translate):
    text = '{\r\n // ours\r\n "train_batch_size": 8, /* x */ "name": "a//b,}",\r\n}'
    assert translate(text.encode("utf-16")).config.train.batch_size == 8


@pytest.mark.parametrize("warmup", [1, 5])
@pytest.mark.parametrize("shape", [{}, {"warmup_type": "linear"}])
@pytest.mark.parametrize(
    ("name", "params"),
    [
        ("WarmupLR", {}),
        ("WarmupLR", {"warmup_min_lr": 0.001, "warmup_max_lr": 0.02}),
        ("WarmupDecayLR", {"total_num_steps": 12}),
        ("WarmupDecayLR", {"total_num_steps": 12, "warmup_min_lr": 0.001, "warmup_max_lr": 0.02}),
        ("WarmupCosineLR", {"total_num_steps": 12}),
        ("WarmupCosineLR", {"total_num_steps": 12, "warmup_min_ratio": 0.2, "cos_min_ratio": 0.1}),
    ],
)
def test_rates_are_those_of_deepspeeds_schedulers(translate, name, params, shape, warmup):
    import torch
    from deepspeed.runtime import lr_schedules

    params = params | shape | {"warmup_num_steps": warmup}
    values = {"optimizer": {"type": "SGD", "params": {"lr": 0.5}}, "scheduler": {"type": name, "params": params}}
    config = translate(values).config
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.5)
    scheduler = getattr(lr_schedules, name)(optimizer, **params)
    for step in range(1, 18):
        ours = rate(config.lr_schedule, config.optim.target["lr"], step, 17)
        assert ours == pytest.approx(optimizer.param_groups[0]["lr"], rel=1e-12, abs=1e-15), step
        scheduler.step()  # the engine does this after each update
