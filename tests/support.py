"""Trains a job on real ranks, and in a plain PyTorch loop that shares no code with pipetrain, and compares them.

    assert_equals_plain(tmp_path, build_model, samples, "mesh.pp=4", "pipeline.schedule=zb_v")

Builders, samples, collate functions and losses are ordinary Python objects; closures work too.
"""

import copy
import json
import math
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.data import default_collate

from pipetrain import load_config
from pipetrain.launch import launch
from tests import gpus

# SGD without clipping, because Adam and clipping both hide a wrongly scaled gradient.
DEFAULTS = ("optim=sgd", "optim.lr=0.1", "train.clip_norm=null", "train.steps=2", "train.batch_size=8", "mesh.pp=2")

HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}

_GIVEN = {}

torch.set_num_threads(1)  # the models are tiny, and threads that wait for a busy core make them crawl


def slow_among(cases, *slow):
    """Parameters for a test, of which CI leaves out those that are named."""
    assert set(slow) <= set(cases)
    return [pytest.param(case, marks=[pytest.mark.slow] * (case in slow)) for case in cases]


def given(name):
    return _GIVEN[name]() if name == "model" else _GIVEN[name]


def _with_given(objects, task, config, world):
    from pipetrain.report import run_logger
    from pipetrain.trainer import loop

    run_logger.draw_curves = lambda lines: b""  # a tenth of a short run; the command line's tests draw them
    _GIVEN.update(objects)
    return (task or loop.train)(config, world)


@dataclass
class Scenario:
    model: object  # a function that builds it
    samples: list
    collate: object = None
    eval_samples: list | None = None
    loss: object = None

    def objects(self):
        parts = {"model": self.model, "data.train": self.samples, "data.collate": self.collate}
        parts |= {"data.eval": self.eval_samples, "loss": self.loss}
        return {name: part for name, part in parts.items() if part is not None}

    def config(self, *overrides):
        keys = {override.lstrip("+").partition("=")[0] for override in overrides}
        keys |= {"train.steps"} if "train.epochs" in keys else {"optim"} if "optim._target_" in keys else set()
        defaults = [default for default in (*DEFAULTS, "data.shuffle=false") if default.partition("=")[0] not in keys]
        targets = [
            line for name in self.objects() for line in (f"{name}._target_=tests.support.given", f"+{name}.name={name}")
        ]
        overrides = sorted([*defaults, *overrides], key=lambda override: "." in override.partition("=")[0])
        return load_config([*targets, *overrides])

    def launch(self, run_dir, *overrides, task=None):
        """Rank 0's result of `task(config, world)`, which is training unless given."""
        Path(run_dir).mkdir(parents=True, exist_ok=True)
        work = partial(_with_given, self.objects(), task)
        has_device = any(override.startswith("launch.device=") for override in overrides)
        # Sooner than pytest's own limit, so that a stall shows where each rank is.
        config = self.config("launch.timeout=120", *overrides, *(() if has_device else gpus.DEFAULTS))
        with gpus.shown_to(config) as preload:
            return launch(work, config, Path(run_dir), preload=["pipetrain.trainer.loop", "tests.warm_up", *preload])

    def train(self, run_dir, *overrides, task=None):
        self.launch(run_dir, *overrides, task=task)
        return Result.read(run_dir)

    def plan(self, *overrides):
        from pipetrain.trainer.preview import preview

        _GIVEN.update(self.objects())
        return preview(self.config("data.prefetch=false", *overrides))[2]


@dataclass
class Result:
    metrics: list
    weights: dict
    start: dict | None = None

    @classmethod
    def read(cls, run_dir):
        lines = (Path(run_dir) / "metrics.jsonl").read_text().splitlines()
        return cls([json.loads(line) for line in lines], load_file(Path(run_dir) / "model" / "model.safetensors"))


class _Denominators(TorchFunctionMode):
    """Notes what each mean cross-entropy divides by."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function in (functional.cross_entropy, functional.nll_loss) and kwargs["reduction"] == "mean":
            counted = args[1][args[1] != kwargs["ignore_index"]]
            self.found.append(len(counted) if kwargs["weight"] is None else float(kwargs["weight"][counted].sum()))
        return function(*args, **kwargs)


def _plain_losses(job, config, model, samples):
    """The loss and weight of each microbatch that counts. One of weight 0 adds nothing, to the buffers either."""
    half = HALVES.get(config.amp.kind)
    size, key = config.train.microbatch_size, config.train.loss_weight
    for first in range(0, len(samples), size):
        rows = samples[first : first + size]
        batch = dict((job.collate or default_collate)(rows))
        weight = float(torch.as_tensor(batch.pop(key)).sum()) if key in batch else len(rows)
        before = {name: buffer.clone() for name, buffer in model.named_buffers()}
        with (
            torch.autocast("cpu", half, enabled=bool(half) and config.amp.level == "O1"),
            _Denominators() as denominators,
        ):
            if job.loss:
                target = batch.pop(config.loss.target_key)
                loss = job.loss(model(*batch.values()) if len(batch) == 1 else model(**batch), target)
            else:
                output = model(**batch)
                loss = output["loss"] if isinstance(output, dict) else getattr(output, "loss", output)
        if weight := denominators.found[0] if key == "auto" and len(denominators.found) == 1 else weight:
            yield loss, weight
        else:
            for name, buffer in model.named_buffers():
                buffer.data.copy_(before[name])


def _halve(model, half):
    """Casts the parameters but not the buffers, and returns the fp32 masters of those that are trained."""
    masters = {at: at.detach().clone().requires_grad_() for at in model.parameters() if at.requires_grad}
    for parameter in model.parameters():
        parameter.data = parameter.data.to(half)
    return masters


def train_plain(job, config):
    torch.manual_seed(config.train.seed)
    model = job.model().train()
    start = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    settings = dict(config.optim.target)
    make = getattr(torch.optim, settings.pop("_target_").rpartition(".")[2])
    masters = _halve(model, HALVES[config.amp.kind]) if config.amp.level == "O2" else {}
    trained = [masters.get(parameter, parameter) for parameter in model.parameters() if parameter.requires_grad]
    exempt = [parameter for parameter in trained if config.train.decay == "matrices" and parameter.dim() < 2]
    groups = [{"params": [parameter for parameter in trained if not any(parameter is other for other in exempt)]}]
    optimizer = make(groups + [{"params": exempt, "weight_decay": 0.0}] * bool(exempt), **settings)
    size, metrics = config.train.batch_size, []
    steps = [job.samples[first : first + size] for first in range(0, len(job.samples), size)]
    for step in range(config.train.steps or len(steps) * config.train.epochs):
        pairs = list(_plain_losses(job, config, model, steps[step % len(steps)]))
        if not pairs:
            metrics.append({"skipped": True})
            continue
        total = sum(weight for _, weight in pairs)
        scale = config.amp.init_scale if config.amp.kind == "fp16" else 1.0
        optimizer.zero_grad()
        for loss, weight in pairs:
            (loss.float() * (scale * weight / total)).backward()
            for half, master in ((half, master) for half, master in masters.items() if half.grad is not None):
                master.grad, half.grad = half.grad.float() + (0 if master.grad is None else master.grad), None
        for parameter in trained:
            if parameter.grad is not None:
                parameter.grad /= scale
        norm = float(torch.nn.utils.clip_grad_norm_(trained, config.train.clip_norm or math.inf))
        if math.isfinite(norm):
            optimizer.step()
        for half, master in masters.items():
            half.data.copy_(master.detach())
        loss = sum(loss.item() * weight for loss, weight in pairs) / total
        metrics.append(
            {"loss": loss, "grad_norm": norm, "skipped": False} if math.isfinite(norm) else {"skipped": True}
        )
    if job.eval_samples:
        if isinstance(job.loss, torch.nn.Module):
            job = replace(job, loss=copy.deepcopy(job.loss).eval())
        with torch.no_grad():
            pairs = list(_plain_losses(job, config, model.eval(), job.eval_samples))
        metrics[-1]["eval_loss"] = sum(loss.item() * weight for loss, weight in pairs) / sum(at for _, at in pairs)
    weights = {name: masters.get(at, at).detach() for name, at in model.state_dict(keep_vars=True).items()}
    return Result(metrics, weights, {name: tensor.to(weights[name].dtype) for name, tensor in start.items()})


def assert_same(ours, plain, tolerance):
    assert len(ours.metrics) == len(plain.metrics)
    for line, expected in zip(ours.metrics, plain.metrics):
        assert {name: line[name] for name in expected} == pytest.approx(expected, rel=tolerance)
    saved = {plain.weights[name].data_ptr() for name in ours.weights}
    assert all(tensor.data_ptr() in saved for tensor in plain.weights.values()), "a tensor is missing from model/"
    updates = {name: plain.weights[name].double() - plain.start[name].double() for name in ours.weights}
    floats = [update.flatten() for name, update in updates.items() if plain.start[name].is_floating_point()]
    typical = torch.cat(floats).square().mean().sqrt()
    for name, update in updates.items():
        if not update.any() and torch.equal(ours.weights[name], plain.start[name]):
            continue
        # An update far below the typical one, or below the weight's last digit, is only rounding noise.
        noise = typical * update.numel() ** 0.5 * tolerance**2 + 2e-7 * plain.start[name].double().norm()
        error = (ours.weights[name].double() - plain.weights[name].double()).norm()
        assert error <= tolerance * update.norm() + noise, f"{name}: off by {error:.3g} of {update.norm():.3g}"


def _train_once(config, world):
    """Skips the second capture, a fifth of a short run, by which a resumed run would know its model."""
    from pipetrain.trainer import loop, model_identity

    model_identity._computation = lambda *_: {}
    return loop.train(config, world)


def assert_equals_plain(run_dir, model, samples, *overrides, collate=None, eval_samples=None, loss=None):
    job = Scenario(model, samples, collate, eval_samples, loss)
    config = job.config(*overrides)
    ours, plain = job.train(run_dir, *overrides, task=_train_once), train_plain(job, config)
    if not ours.weights.keys() <= plain.weights.keys():  # the names are those of save_pretrained
        ours.weights = type(model()).from_pretrained(Path(run_dir) / "model").state_dict()
    assert_same(ours, plain, 1e-3 if config.amp.kind == "fp32" else 5e-2)
    ours.start = plain.start
    return ours
