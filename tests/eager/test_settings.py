"""Precision, adapters, NF4, ZeRO, DeepSpeed and the objectives in eager stages, each against a plain loop."""

from functools import partial
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.nn import functional

from pipetrain.trainer.check import check
from tests import support, toys
from tests.compiler import memory
from tests.eager.jobs import Trained
from tests.objectives import test_distill
from tests.objectives.plain import pad_pairs, pairs, with_dpo, with_teacher
from tests.optim.test_deepspeed_engine import Awkward
from tests.runtime.test_nf4 import NF4, O2, adapted, dequantized
from tests.runtime.test_overflow import Spiking, spiked, watch_steps
from tests.support import Scenario

EAGER = "pipeline.capture=eager"
FP16 = "amp=fp16", "amp.init_scale=256"
ADAMW = "optim=adamw", "optim.lr=0.01", "optim.weight_decay=0.3", "train.steps=3"
REPLICAS = "mesh.pp=1", "mesh.dp=2", "pipeline.schedule=interleaved", "pipeline.chunks=2"
TOKENS = toys.tokens(counted=[1, 7, 3])
# `sometimes` is used by one replica in the first step, by none in the second, and by the other in the third.
UNEVEN = toys.tokens(24, length=[4] * 2 + [8] * 20 + [4] * 2, counted=[1, 3, 4])


class Case(NamedTuple):
    job: Scenario
    settings: tuple
    plain: object = None  # the plain loop's model, if it is another


class Large(toys.TinyLM):
    """`large` and `square` overflow in fp16 unless they are kept in fp32."""

    def __init__(self, *, by_hand=False):
        super().__init__(layers=2)
        self.by_hand, self.large = by_hand, nn.Linear(16, 16)
        self.large.weight.data *= 1e6

    def forward(self, input_ids, labels):
        x = self.hidden(input_ids)
        with torch.autocast("cpu", torch.float16, enabled=not self.by_hand and torch.is_autocast_enabled("cpu")):
            y = self.large(x) / 1e6
            z = torch.bmm(1e3 * x, 1e3 * x.mT).mean(2, keepdim=True) / 1e7
        return self.score(x + y + z, labels)


def frozen_first_stage():
    model = toys.TinyLM()
    for part in (model.embed, *model.blocks[:3]):
        part.requires_grad_(False)
    return model


class Transposing(toys.TinyLM):
    """Reads its frozen weights in other ways than through their modules."""

    def __init__(self):
        super().__init__(layers=2)
        for block in self.blocks:
            block.up.weight.requires_grad_(False)
            block.down.weight.requires_grad_(False)

    def hidden(self, input_ids):
        x = self.embed(input_ids)
        for block in self.blocks:
            x = block(x) + functional.linear(x @ block.up.weight.T, block.down.weight.to(x.dtype)).tanh()
        return x


def checkpointing(build):
    model = build()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return model


def tiny(model=toys.TinyLM):
    return Scenario(model, TOKENS, None, TOKENS[:3])


def distilled(name, *settings):
    samples, model = toys.tokens(11, length=[16, 5, 20], counted=[15, 1, 1, 4]), test_distill.MODELS[name]
    plain = with_teacher(model, partial(test_distill.teacher_of, name), 2, 0.7)
    settings = *test_distill.DISTILL, test_distill.teacher(name), *settings
    return Case(Scenario(model, samples, toys.pad, samples[:3]), settings, plain)


def preferred(model, *settings):
    return Case(Scenario(model, pairs(13), pad_pairs, pairs(3)), settings, with_dpo(model))


def quantized(model, *settings):
    return Case(tiny(model), (NF4, *settings), partial(dequantized, model))


QUICK = {
    "bf16": Case(tiny(), ("amp=bf16", "pipeline.recompute=full")),
    "fp16 O2": Case(tiny(partial(toys.TinyLM, tied=True)), (*FP16, "amp.level=O2")),
    "keep_fp32": Case(tiny(Large), (*FP16, "amp.keep_fp32=[large,bmm]"), partial(Large, by_hand=True)),
    "zero2": Case(Scenario(Awkward, UNEVEN), (*REPLICAS, *ADAMW, "mesh.zero=2")),
    "nf4": quantized(Transposing),
    "distill": distilled("own code"),
}
SLOW = {
    "fp16": Case(tiny(), FP16),
    "bf16 O2": Case(tiny(), (*O2, "pipeline.recompute=full")),
    "bf16 O2 keep_fp32": Case(tiny(), (*O2, "amp.keep_fp32=[blocks.1,norm,gelu]")),
    "frozen first stage": Case(tiny(frozen_first_stage), (*ADAMW, "pipeline.split=[blocks.2]")),
    "lora": Case(tiny(adapted), (*ADAMW, "pipeline.recompute=full")),
    "zero1": Case(Scenario(Awkward, UNEVEN), (*REPLICAS, *ADAMW, "mesh.zero=1")),
    "deepspeed": Case(Scenario(Awkward, UNEVEN), (*ADAMW, "train.engine=deepspeed")),
    "deepspeed zero2": Case(Scenario(Awkward, UNEVEN), (*REPLICAS, *ADAMW, "mesh.zero=2", "train.engine=deepspeed")),
    "deepspeed O2": Case(tiny(), (*REPLICAS, *O2, "mesh.zero=1", "train.engine=deepspeed")),
    "qlora": quantized(adapted, "pipeline.schedule=zb_v", "pipeline.recompute=full", "amp=bf16"),
    "qlora O2": quantized(partial(checkpointing, adapted), *O2),
    "qdora": quantized(partial(adapted, dora=True)),
    "dpo": preferred(partial(toys.llama, attention_dropout=0.5), "objective=dpo"),
    "dpo lora": preferred(adapted, "objective=dpo", "optim.lr=2", "pipeline.recompute=full"),
    "own objective": preferred(toys.llama, "objective._target_=tests.objectives.test_own_objective.InFourCalls"),
    "distill few words": distilled("few words"),
    "distill soft cap": distilled("soft cap", "pipeline.recompute=full"),
}


def _trained(cases, folders):
    jobs = {name: (case.job, *case.settings) for name, case in cases.items()}
    return Trained(folders.mktemp("settings"), jobs, EAGER)


@pytest.fixture(scope="module")
def quick(tmp_path_factory):
    return _trained(QUICK, tmp_path_factory)


@pytest.fixture(scope="module")
def slow(tmp_path_factory):
    return _trained(SLOW, tmp_path_factory)


@pytest.mark.parametrize("name", support.slow_among([*QUICK, *SLOW], *SLOW))
def test_equals_a_plain_loop(request, name):
    request.getfixturevalue("quick" if name in QUICK else "slow").assert_equals_plain(name, (QUICK | SLOW)[name].plain)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lora", "frozen first stage"])
def test_frozen_weights_keep_their_bits(slow, name):
    torch.manual_seed(0)
    start, weights = SLOW[name].job.model(), support.Result.read(slow.folder / name).weights
    frozen = {key: parameter for key, parameter in start.named_parameters() if not parameter.requires_grad}
    assert frozen and all(torch.equal(weights[key], parameter) for key, parameter in frozen.items())


@pytest.mark.slow
def test_an_overflow_in_each_stage_in_turn(tmp_path):
    settings = EAGER, "pipeline.split=[blocks.2]", "train.batch_size=2", "train.steps=4", *FP16, "optim=adamw"
    everyone = Scenario(Spiking, spiked([-1, 0, 3, -1])).launch(tmp_path, *settings, task=watch_steps)
    assert everyone == [[(False, True, 256), (True, False, 128), (True, False, 64), (False, True, 64)]] * 2


@pytest.mark.slow
def test_no_weight_is_stored_dequantised(tmp_path):
    job = Scenario(partial(adapted, hidden_size=512, intermediate_size=1024, num_hidden_layers=8), toys.tokens())
    linear = sum(at.numel() for name, at in job.model().named_parameters() if "proj" in name and "lora" not in name)
    configs = [job.config(EAGER, NF4, "mesh.pp=1", *more) for more in (O2, ("amp=bf16",))]
    for ((predicted, measured, _),) in job.launch(
        tmp_path, "mesh.pp=1", task=partial(memory.each, memory.weigh, configs)
    ):
        assert max(predicted, measured) < 1.2 * linear, (predicted, measured, linear)  # a copy in bf16 would be 2


@pytest.mark.slow
def test_check_compares_with_the_dequantised_weights(tmp_path):
    assert Scenario(Transposing, toys.tokens()).launch(tmp_path, EAGER, NF4, task=check)
