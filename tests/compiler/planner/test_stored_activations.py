"""What a layer keeps for its backward pass by default."""

from functools import partial

import pytest
import torch

from tests import toys
from tests.compiler.memory import each
from tests.compiler.planner.test_recompute import two_steps
from tests.support import Scenario

TOKENS, WIDTH, INNER = 2048, 1024, 3072
SIZES = {"hidden_size": WIDTH, "intermediate_size": INNER, "num_attention_heads": 8, "num_key_value_heads": 2}
O2 = "amp=bf16", "amp.level=O2"


def stored(layers, *settings, collate=None):
    job = Scenario(partial(toys.llama, num_hidden_layers=layers, **SIZES), toys.tokens(length=TOKENS), collate)
    return job.plan("mesh.pp=1", "train.microbatch_size=1", *settings).stages[0].cost.activation_bytes


@pytest.mark.parametrize(
    ("passes", "collate", "normed"),
    [("", None, 0), ("", toys.pad, 0), ("rms_norm", None, 1)],
    ids=["flash", "masked", "unfused norms"],
)
def test_a_llama_layer_keeps_only_the_results_of_its_matmuls_and_attention(passes, collate, normed):
    """Twice the residual stream, the queries, a quarter as many keys and values, attention's result, gate and up.

    A norm of many ops is dearer to redo, so its result is kept too, in half precision.
    """
    settings = *O2, "launch.device=cuda", f"pipeline.disabled_passes=[{passes}]"
    one, two = (stored(layers, *settings, collate=collate) for layers in (1, 2))
    needed = 2 * TOKENS * ((4.5 + 2 * normed) * WIDTH + 2 * INNER)
    assert two - one == pytest.approx(needed, rel=0.02)
    assert one - needed < 2 * TOKENS * ((1 + normed) * WIDTH + TOKENS / 2)  # the last norm's, and no dense mask


def test_what_runs_again_gives_the_same_bits(tmp_path):
    model = partial(toys.llama, hidden_size=128, intermediate_size=384, attention_dropout=0.1)
    job = Scenario(model, toys.tokens(length=[384, 300]), toys.pad)
    settings = [(), (*O2, "pipeline.schedule=zb_h1")]
    configs = [
        job.config(*more, "pipeline.split=[model.layers.1]", f"pipeline.disabled_passes=[{name}]")
        for more in settings
        for name in ("", "cheap_recompute")
    ]
    results = job.launch(tmp_path, task=partial(each, two_steps, configs))
    for (figures, weights, ops), (kept_figures, kept_weights, kept_ops) in zip(results[::2], results[1::2]):
        assert figures == kept_figures and ops > kept_ops
        torch.testing.assert_close(weights, kept_weights, rtol=0, atol=0)
