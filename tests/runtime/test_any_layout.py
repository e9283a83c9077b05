"""The mesh, the ZeRO level, the schedule, the precision and the model, drawn together."""

import random
from functools import partial

import pytest

from tests import toys
from tests.compiler.parallel.test_families import MODELS
from tests.runtime.test_equal_to_plain import SCHEDULES, Reusing
from tests.support import assert_equals_plain

IN_CI = 11, 14, 15, 21, 45, 47, 49  # at most four ranks each; together, every axis with ZeRO-3, and both levels
PRECISIONS = [
    ["amp=fp32"],
    ["amp=bf16", "amp.level=O2"],
    ["amp=fp16", "amp.init_scale=256", "amp.level=O2"],
    ["amp=bf16"],
    ["amp=fp16", "amp.init_scale=256"],
]
MESHES = [(2, 2, 1), (1, 2, 2), (2, 1, 2), (1, 3, 1), (1, 1, 3), (2, 2, 2)]


def partly_frozen():
    model = toys.TinyLM(layers=3, vocabulary=37)
    model.embed.requires_grad_(False), model.blocks[1].requires_grad_(False)
    return model


TOYS = [Reusing, partly_frozen, partial(toys.TinyLM, layers=2, tied=True, vocabulary=35)]


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=() if seed in IN_CI else pytest.mark.slow) for seed in range(60)]
)
def test_it_equals_plain_with_clipping(tmp_path, seed):
    draw = random.Random(seed).choice
    mesh = draw(MESHES)
    name = draw([*MODELS, *TOYS])
    # In half precision, rounding may send a token to another expert.
    precision = PRECISIONS[0 if name == "mixtral" else seed % len(PRECISIONS)]
    settings = [
        *(f"mesh.{axis}={size}" for axis, size in zip(("pp", "dp", "tp"), mesh)),
        f"mesh.zero={draw([0, 1, 2, 3, 3, 3])}",
        f"mesh.keep_gathered={draw(['auto', 'true', 'false'])}",
        f"mesh.sequence_parallel={draw(['true', 'true', 'false'])}",
        f"mesh.bucket_mb={draw([0.004, 64])}",
        f"pipeline.schedule={SCHEDULES[seed % len(SCHEDULES)]}",
        f"pipeline.recompute={draw(['none', 'selective', 'full'])}",
        f"launch.blocking={draw(['true', 'false'])}",
        *("train.batch_size=5", "train.microbatch_size=1", "train.clip_norm=0.2", "+optim.momentum=0.9"),
    ]
    print(name, *settings, *precision)
    rows = toys.tokens(6, length=7, counted=[1, 6, 3, 0, 5])  # the last batch reaches only one replica
    ours = assert_equals_plain(tmp_path, MODELS.get(name, name), rows, *settings, *precision, eval_samples=rows[:3])
    assert ours.metrics[0]["grad_norm"] > 0.2
